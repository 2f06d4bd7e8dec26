"""Which indexes `build_index` tries for data of some size, and in what order."""

import math
from typing import NamedTuple

from warpbook.index.codecs import STORAGES

FEW_ROWS = 20_000  # below this an exact search is about as quick as choosing probes
LISTS_PER_ROOT = 4  # times √rows: on sentence embeddings, choosing among more lists costs what their shorter scan saves
LEAST_LIST_ROWS = 64  # on average; shorter lists are mostly padding
TRAINING_BYTES = 2_000_000_000  # beyond this, the sample is only as large as it must be
INT8_RECALL = 0.96  # eight bits lose about 0.01, and above this the probes to make up for it cost more than they save


class Design(NamedTuple):
    """`storage` is "flat", "pq" or one of `IVFIndex`'s."""

    storage: str
    nlist: int = 0
    m: int = 0

    def estimated_bytes(self, rows: int, dim: int) -> int:
        """A little low, so that nothing that fits is passed over. The built index has the last word."""
        if self.storage == "flat":
            return rows * dim
        code_bytes = self.m or STORAGES[self.storage](dim).code_size
        return rows * (code_bytes + 8) + 4 * dim * (self.nlist + 256 * bool(self.m))


def list_count(rows: int) -> int:
    """A power of two, which fills the tiles in which centres are multiplied."""
    wanted = min(LISTS_PER_ROOT * math.sqrt(rows), rows / LEAST_LIST_ROWS)
    return 1 << max(0, round(math.log2(max(wanted, 1))))


def training(centres: int, dim: int, on_gpu: bool) -> tuple[int, int]:
    """The rows to train on, and the steps of k-means. A GPU can afford more, which saves an eighth of the probes."""
    if not on_gpu:
        return 64 * centres, 10
    return max(64 * centres, min(256 * centres, TRAINING_BYTES // (4 * dim))), 20


def designs(rows: int, dim: int, recall: float, max_bytes: int | None, on_gpu: bool) -> list[Design]:
    """Those that may fit, fastest first, but for the PQ indexes. These come last, from the most exact down."""
    nlist, flat = list_count(rows), Design("flat")
    # Tensor cores are fastest on the fewest bytes, while NumPy multiplies only float32 quickly.
    storages = ["int8", "float16", "float32"] if on_gpu else ["float32", "float16", "int8"]
    if on_gpu and recall > INT8_RECALL:
        storages = ["float16", "float32", "int8"]
    chosen = [Design(storage, nlist) for storage in storages] if rows else []
    chosen = [flat, *chosen] if rows < FEW_ROWS or recall == 1 else [*chosen, flat]
    if max_bytes is None:
        return chosen
    if rows >= 256:  # one for each codeword
        chosen += [Design("pq", nlist, m) for m in range(dim // 2, 0, -1) if dim % m == 0]
    few_lists = max(1, nlist // 8)  # whose centres and padding take less room
    chosen = [variant for design in chosen for variant in _with_fewer_lists(design, few_lists)]
    return [design for design in chosen if design.estimated_bytes(rows, dim) <= max_bytes]


def _with_fewer_lists(design: Design, nlist: int) -> list[Design]:
    return [design, design._replace(nlist=nlist)] if design.nlist > nlist else [design]
