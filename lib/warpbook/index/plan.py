"""Which indexes `build_index` tries for data of some size, and in what order."""

import math
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import STORAGES

FEW_ROWS = 20_000  # below this an exact search is about as quick as choosing probes
LISTS_PER_ROOT = 4  # times √rows: on sentence embeddings, choosing among more lists costs what their shorter scan saves
LEAST_LIST_ROWS = 64  # on average; shorter lists are mostly padding
LIST_PADDING = 12  # unused slots at the end of a list: 15.5 on average
MOST_REFINED_BITS = 4  # with these a shortlist is already hardly longer than k
TRAINING_BYTES = 2_000_000_000  # beyond this, the sample is only as large as it must be
INT8_RECALL = 0.96  # eight bits lose about 0.01, and above this the probes to make up for it cost more than they save


class Design(NamedTuple):
    """`storage` is "flat", "pq" or one of `IVFIndex`'s. With `on_host`, it refines from full rows of that storage."""

    storage: str
    nlist: int = 0
    m: int = 0
    bits: int | None = None
    on_host: str | None = None

    @property
    def is_short(self) -> bool:
        return bool(self.m or self.bits)

    def estimated_bytes(self, rows: int, dim: int) -> int:
        """A little low, so that nothing that fits is passed over. The built index has the last word."""
        if self.storage == "flat":
            return rows * dim
        code_bytes = self.m or STORAGES[self.storage].of(dim, "l2", self.bits).empty_pool(np).row_bytes
        slots, row_number = rows + LIST_PADDING * self.nlist, 4 * bool(self.on_host)
        return slots * (code_bytes + 8 + row_number) + 4 * dim * (self.nlist + 256 * bool(self.m))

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


def designs(
    rows: int,
    dim: int,
    recall: float,
    max_bytes: int | None,
    on_gpu: bool,
    max_host_bytes: int = 0,
    knows_queries: bool = False,
) -> list[Design]:
    """Those that may fit, fastest first: whole values, short codes that refine from the host, and short codes alone."""
    nlist, flat = list_count(rows), Design("flat")
    # Tensor cores are fastest on the fewest bytes, while NumPy multiplies only float32 quickly.
    storages = ["int8", "float16", "float32"] if on_gpu else ["float32", "float16", "int8"]
    # Eight bits cannot tell closely spaced neighbours apart, such as those left when a filter denies the nearest.
    if on_gpu and (recall > INT8_RECALL or not knows_queries):
        storages = ["float16", "float32", "int8"]
    lists = sorted({max(1, nlist // fewer) for fewer in (1, 2, 8)}, reverse=True)  # whose centres take less room
    chosen = [Design(storage, own) for storage in storages for own in (lists if max_bytes else lists[:1]) if rows]
    chosen = [flat, *chosen] if rows < FEW_ROWS or recall == 1 else [*chosen, flat]
    if max_bytes is None:
        return chosen
    if rows:
        codes = [Design("rabitq", bits=bits) for bits in range(8, 0, -1)]
        codes += [Design("pq", m=m) for m in range(dim // 2, 0, -1) if dim % m == 0 and rows >= 256]  # one a codeword
        # With full rows to make up for them, shorter codes cost less than fewer lists do.
        scanned = [code._replace(nlist=own) for own in lists for code in codes if (code.bits or 0) <= MOST_REFINED_BITS]
        scanned.sort(key=lambda design: design.m > 0)  # product codes are far slower to scan
        chosen += [design._replace(on_host=storage) for storage in storages for design in scanned]
        chosen += [code._replace(nlist=own) for code in codes for own in lists]
    return [
        design
        for design in chosen
        if design.estimated_bytes(rows, dim) <= max_bytes and design.host_bytes(rows, dim) <= max_host_bytes
    ]
