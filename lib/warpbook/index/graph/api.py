"""`knn_graph`, and `knn` at a recall. Each is exact unless lists or regions are quicker, and reach the recall."""

from typing import Any

from warpbook.index.base import IndexCall, as_recall
from warpbook.index.graph import plan
from warpbook.index.graph.lists import search_lists
from warpbook.index.graph.regions import search_regions
from warpbook.index.graph.search import Answers, Search
from warpbook.ops import knn as exact
from warpbook.runtime.arrays import Array, ArrayLike, is_cupy
from warpbook.runtime.checks import whole_number
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import available_bytes, scratch_budget
from warpbook.search.options import check_options
from warpbook.search.results import Results, outputs
from warpbook.search.vectors import METRICS, Blocks, as_vectors, distance_type, naming_bad_rows


def knn_graph(
    x: ArrayLike,
    k: int,
    metric: str = "l2",
    recall: float = 1.0,
    *,
    return_distances: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """The k other rows of `x` nearest to each of its rows, as (distances, ids) or as ids alone.

    A row is never its own neighbour, but its duplicates are. With a `recall` below 1, at least that share of the
    neighbours are true ones, as measured on a sample, and the rest are a little farther. Distances are always exact.
    The other arguments are as in `knn`.

    >>> wb.knn_graph(np.float32([[0], [0], [5]]), 1)[1].tolist()
    [[1], [0], [0]]
    """
    options: dict[str, Any] = {"return_distances": return_distances, "out": out, "max_memory": max_memory}
    if as_recall(recall) < 1 and metric in METRICS:
        k = whole_number(k, "k", at_least=1)
        with IndexCall("knn_graph", device, x, *outputs(out)) as call:
            check_options(call, "knn_graph", max_memory)
            with naming_bad_rows(x=(rows := call.reach(as_vectors(x, "x")))):
                if (found := _approximately(call, None, rows, k, metric, recall, progress, **options)) is not None:
                    return found
    return exact.knn_graph(x, k, metric, device=device, progress=progress, **options)


def knn_at_recall(queries: Array, database: Array, k: int, metric: str, recall: float, device: str | None) -> Any:
    """`knn` of finite NumPy arrays, whose recall is measured on a sample of these queries."""
    if recall < 1:
        with IndexCall("knn", device) as call:
            if (found := _approximately(call, queries, database, k, metric, recall)) is not None:
                return found
    return exact.knn(queries, database, k, metric, device=device)


def _approximately(
    call: IndexCall,
    queries: Array | None,
    rows: Array,
    k: int,
    metric: str,
    recall: float,
    progress: bool = False,
    return_distances: bool = True,
    out: ArrayLike | None = None,
    max_memory: int | None = None,
) -> Any:
    """The call's result, or None where exact search would be as quick. Without `queries`, it is the rows' graph."""
    costs, given = plan.ON_CPU if call.card is None else plan.ON_GPU, rows if queries is None else queries
    is_small = len(given) * len(rows) < costs.least or plan.cluster_count(costs, len(given)) < plan.LEAST_CLUSTERS
    if is_small or not rows.size or k > plan.MOST_PROBED_SHARE * len(rows) / 4:
        return None
    results = Results(call, (given,), k, metric, distance_type(given.dtype, rows.dtype), return_distances, out)
    if call.card and not is_cupy(rows) and max_memory is None and 2 * rows.nbytes <= available_bytes(2 * rows.nbytes):
        rows = call.place(rows)
    max_memory = max_memory and int(max_memory) // 2
    budget, is_graph = scratch_budget(call.card, max_memory), queries is None
    search = Search(call, rows if is_graph else given, rows, k, metric, is_graph, recall, budget, max_memory)
    truth = search.truth()
    if not (answers := search_lists(search, truth) or search_regions(search, truth)):
        return None
    answers, needed = search.completed(answers, progress), 16 * k * len(given) + 2 * budget
    if call.card and not is_cupy(given) and max_memory is None and needed <= available_bytes(needed):
        return results.collect(_in_order(answers, len(given)))
    return results.collect(answers)


def _in_order(answers: Answers, queries: int) -> Blocks:
    """As one block on the card, which sorts them far sooner than the host."""
    whole: list[Array] = []
    for numbers, found in answers:
        whole = whole or [cp.empty((queries, part.shape[1]), part.dtype) for part in found]
        for array, part in zip(whole, found, strict=True):
            array[numbers] = part
    yield slice(queries), (whole[0], whole[1])
