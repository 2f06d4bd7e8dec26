"""The sizes of a search at a recall: pure functions of shapes and the card."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from warpbook.index.slabs import Slabs, cut_into_slabs
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import TILE_BYTES, TILE_ROWS, ceil_div, round_up

BUCKETS, BUCKET_ROWS, NO_SCORE = 256, 4, -(1 << 28)  # as in lists.cu

LISTS_PER_ROOT = 4  # times √rows
MOST_PROBED_SHARE = 1 / 4  # of the lists or the rows; with more, exact search is about as quick
NEAREST_SHARE, LEAST_NEAREST = 1 / 12, 8  # of the probes, whose rows set a query's threshold
SPARE_CANDIDATES = 0.2  # as a share of k; measuring these too makes up for rounding
MOST_TILES = 8  # of a task
LEAST_ROUNDS = 4  # that rows go through all buckets, so that near ones seldom share one
TASK_VISITS = 8192  # enough to pay for loading the tiles, few enough to share out a popular list
BLOCK_QUERIES_PER_LIST = 16  # more queries at a time would not stay in L2
ROW_BYTES = 40  # beside its values: its bias and place, and its label while it is sorted


class Costs(NamedTuple):
    """In the pairs of a query and a row that an exact search takes in the same time."""

    least: float  # of a search that repays planning
    cluster_queries: int  # the fewest that repay a search of their own
    search: float  # starting one
    row: float  # readying a row of its region
    masked_row: float  # passing over any other


ON_CPU = Costs(2e9, 500, 3e5, 200, 20)
ON_GPU = Costs(2e11, 8000, 2e9, 1500, 30)
STREAMED = Costs(2e11, 200_000, 2e9, 1500, 40_000)  # every search uploads or converts all rows
LEAST_CLUSTERS, CLUSTERS_PER_ROOT = 4, 1 / 3
MOST_COST = 0.8  # of regions, as a share of an exact search's


def cluster_count(costs: Costs, queries: int) -> int:
    return min(queries // costs.cluster_queries, round(CLUSTERS_PER_ROOT * math.sqrt(queries)))


def suits_lists(rows: int, k: int, metric: str) -> bool:
    return metric != "inner_product" and k <= BUCKETS // 2 and list_count(rows) <= rows < 2**31


def list_count(rows: int) -> int:
    return round_up(max(1, int(LISTS_PER_ROOT * math.sqrt(rows))), TILE_ROWS)


def most_probes(lists: int) -> int:
    return int(MOST_PROBED_SHARE * lists)


def fewest_probes(suffices: Callable[[int], bool], guess: int, most: int, closeness: float) -> int | None:
    """Steps away from the guess, and then bisects until at most that share of the probes could still be saved."""
    step, too_few, enough = max(1, guess // 14), 0, most + 1
    probes = guess + step
    while too_few < most and (enough > most or enough - too_few > max(1, closeness * enough)):
        probes = min(max(probes, too_few + 1), enough - 1)
        too_few, enough = (too_few, probes) if suffices(probes) else (probes, enough)
        probes = too_few + step if enough > most else (too_few + enough) // 2 if too_few else enough - step
        step *= 3
    return enough if enough <= most else None


def centre_stride(probes: int) -> int:
    """Buckets cannot rank many more centres than they are, so a threshold for many is read off a sample."""
    return ceil_div(probes, BUCKETS)


def bucket_rank(nearest: float, centres: int) -> int:
    """How many buckets the nearest of some centres fall into."""
    buckets = min(BUCKETS, centres // BUCKET_ROWS)
    return math.ceil(buckets * (1 - math.exp(-nearest / buckets)))


def bucket_shift(tiles: int, rounds: int) -> int:
    """`Join.bucket_shift`, with which so many tiles still go through all buckets so often."""
    return min(MOST_TILES, max(1, tiles * TILE_ROWS // (rounds * BUCKETS * BUCKET_ROWS))).bit_length() - 1


def nearest_probes(probes: int) -> int:
    return min(probes, max(LEAST_NEAREST, round(NEAREST_SHARE * probes)))


def capacity(k: int) -> int:
    """For a query's candidates. Most have under 2 k."""
    return max(256, 12 * k)


@dataclass(frozen=True)
class Tiling(Slabs):
    tiles: int  # that a task has at most

    @property
    def shared(self) -> int:
        return self.tiles * (self.slabs * TILE_BYTES + 4 * TILE_ROWS)

    def kernel(self, reading: str) -> str:
        return f"join<{reading}, {self.held}, {self.passes}>"

    @property
    def kernels(self) -> list[str]:
        others = ("round_vectors<>", "find_thresholds<>", "list_visitors<>", "keep_best<>")
        return [*map(self.kernel, ("MAXIMA", "MARKS", "CANDIDATES")), *others]


def tiling(card: Card, dim: int) -> Tiling | None:
    """None if shared memory has no room for a tile of such rows."""
    held, passes = cut_into_slabs(dim)
    tiles = min(MOST_TILES, card.max_shared // Tiling(held, passes, 1).shared)
    return Tiling(held, passes, tiles) if tiles else None


def block_queries(budget: int, query_bytes: int, tiling: Tiling, lists: int, probes: int, k: int) -> int:
    copies, visits = 3 * query_bytes + 5 * tiling.packed_bytes, lists // 4 + 5 * probes
    fitting = budget // (copies + visits + 4 * BUCKETS + 8 * capacity(k))
    return max(1, min(fitting, BLOCK_QUERIES_PER_LIST * lists, (2**31 - 1) // lists))


def _cut(totals: Array, most: int) -> tuple[Array, Array, Array]:
    """Cuts each total into pieces of at most so many. For each piece: whose it is, its start in that, and its size."""
    pieces = -(-totals // most)
    owners = np.arange(len(totals)).repeat(pieces)
    starts = (np.arange(len(owners)) - (pieces.cumsum() - pieces)[owners]) * most
    return owners, starts, np.minimum(totals[owners] - starts, most)


class Spans(NamedTuple):
    """The lists, cut into as many rows as a task takes."""

    lists: Array
    fields: Array  # the first three of a `Task`


def spans(sizes: Array, tiling: Tiling) -> Spans:
    lists, starts, rows = _cut(sizes, tiling.tiles * TILE_ROWS)
    tiles, by_size = -(-rows // TILE_ROWS), np.argsort(-rows, kind="stable")  # so that short tasks come last
    fields = np.column_stack([(sizes.cumsum() - sizes)[lists] + starts, rows, tiles.cumsum() - tiles])
    return Spans(lists[by_size], fields[by_size].astype(np.int32))


def tasks(spans: Spans, visits: Array, most_visits: int) -> Array:
    """A row for each `Task`, from the number of each list's visitors."""
    owners, starts, counts = _cut(visits[spans.lists], most_visits)
    listed = np.empty((len(owners), 5), np.int32)
    listed[:, :3], listed[:, 4] = spans.fields.take(owners, axis=0), counts
    listed[:, 3] = (visits.cumsum() - visits)[spans.lists[owners]] + starts
    return listed


@lru_cache(maxsize=16)
def centre_tasks(card: Card, tiling: Tiling, centres: int, queries: int) -> Array:
    """Every query visits all centres. The tasks are of equal length, and fill the card nearly four times."""
    runs = max(1, 4 * card.sm_count // len((cut := spans(np.array([centres]), tiling)).lists))
    return tasks(cut, np.array([queries]), max(ceil_div(queries, runs), 3 * TILE_ROWS))
