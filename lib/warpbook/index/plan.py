"""Which indexes `build_index` can choose from, for data of some size."""

import math
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import STORAGES, ProductCodec
from warpbook.index.ivf.plan import kept_bytes
from warpbook.runtime.kernels import TILE_K, TILE_ROWS, round_up

FEW_ROWS = 20_000  # below this an exact search is about as quick as choosing probes
LISTS_PER_ROOT = 4  # times √rows: on sentence embeddings, choosing among more lists costs what their shorter scan saves
LEAST_LIST_ROWS = 64  # on average; shorter lists are mostly padding
LIST_PADDING = 15  # unused slots at the end of a list: 15.5 on average
MOST_REFINED_BITS = 4  # with these a shortlist is already hardly longer than k
TRAINING_BYTES = 2_000_000_000  # beyond this, the sample is only as large as it must be
INT8_RECALL = 0.96  # eight bits lose about 0.01, and above this the probes to make up for it cost more than they save
# What a code is off by, as a share of the residual's length.
ERRORS = {"flat": 0, "float32": 0, "float16": 3e-4, "int8": 0.02}
ONE_BIT_ERROR, ERROR_PER_BIT = 0.756, 0.52


class Design(NamedTuple):
    """`storage` is "flat", "pq" or one of `IVFIndex`'s. With `on_host`, it refines from full rows of that storage."""

    storage: str
    nlist: int = 0
    m: int = 0
    bits: int | None = None
    on_host: str | None = None

    def code_error(self, dim: int) -> float:
        """Product codes are taken to be as exact as RaBitQ's of the same size."""
        if not (bits := self.bits or 8 * self.m / dim):
            return ERRORS[self.storage]
        return float(ONE_BIT_ERROR * (ERROR_PER_BIT ** (bits - 1) if bits > 1 else bits**-0.5))

    def error(self, dim: int) -> float:
        """Of its most exact storage."""
        return ERRORS[self.on_host] if self.on_host else self.code_error(dim)

    def estimated_bytes(self, rows: int, dim: int, on_gpu: bool) -> int:
        """A little low, so that nothing that fits is passed over. The built index has the last word."""
        if self.storage == "flat":
            return rows * dim
        codec = ProductCodec(dim, self.m, 8) if self.m else STORAGES[self.storage].of(dim, "l2", self.bits)
        code_bytes = codec.empty_pool(np).row_bytes
        slots, row_number, rotates = rows + LIST_PADDING * self.nlist, 4 * bool(self.on_host), bool(self.bits)
        # Centres are also kept ready for multiplying, and for full rows without the rotation.
        ready = 2 * round_up(self.nlist, TILE_ROWS) * round_up(dim, TILE_K) if on_gpu else 4 * self.nlist * dim
        ready += on_gpu * kept_bytes(codec, self.nlist, slots)
        vectors = self.nlist * (1 + (rotates and bool(self.on_host))) + 256 * bool(self.m) + dim * rotates
        return int(slots * (code_bytes + 8.25 + row_number) + ready + 4 * dim * vectors)

    def host_bytes(self, rows: int, dim: int) -> int:
        return 0 if self.on_host is None else rows * STORAGES[self.on_host](dim).empty_pool(np).row_bytes


def list_count(rows: int) -> int:
    """A power of two, which fills the tiles in which centres are multiplied."""
    wanted = min(LISTS_PER_ROOT * math.sqrt(rows), rows / LEAST_LIST_ROWS)
    return 1 << max(0, round(math.log2(max(wanted, 1))))


def training(centres: int, dim: int, on_gpu: bool) -> tuple[int, int]:
    """The rows to train on, and the steps of k-means. A GPU can afford more, which saves an eighth of the probes."""
    if not on_gpu:
        return 64 * centres, 10
    return max(64 * centres, min(256 * centres, TRAINING_BYTES // (4 * dim))), 20


def whole_values(recall: float, on_gpu: bool, knows_queries: bool) -> list[str]:
    """The storages that keep each value, the best first."""
    # Tensor cores are fastest on the fewest bytes, while NumPy multiplies only float32 quickly.
    if not on_gpu:
        return ["float32", "float16", "int8"]
    # Eight bits cannot tell closely spaced neighbours apart, such as those left when a filter denies the nearest.
    if recall > INT8_RECALL or not knows_queries:
        return ["float16", "float32", "int8"]
    return ["int8", "float16", "float32"]


def first_choices(rows: int, recall: float, storages: list[str]) -> list[Design]:
    """In order. Where there is room for one of these, nothing smaller is faster."""
    return [Design("flat")] * (rows < FEW_ROWS or recall == 1) + [
        Design(storage, list_count(rows)) for storage in storages if rows
    ]


def other_choices(rows: int, dim: int, storages: list[str]) -> list[Design]:
    """In no order: fewer lists, whose centres take less room, and short codes with and without full rows."""
    lists = sorted({max(1, list_count(rows) // fewer) for fewer in (1, 2, 8)}, reverse=True)
    codes = [Design("rabitq", bits=bits) for bits in range(1, 9)]
    codes += [Design("pq", m=m) for m in range(1, dim // 2 + 1) if dim % m == 0 and rows >= 256]  # a row a codeword
    alone = [code._replace(nlist=nlist) for code in (*map(Design, storages), *codes) for nlist in lists]
    scanned = [design for design in alone if design.m or 0 < (design.bits or 0) <= MOST_REFINED_BITS]
    return [Design("flat"), *alone, *(design._replace(on_host=storage) for storage in storages for design in scanned)]
