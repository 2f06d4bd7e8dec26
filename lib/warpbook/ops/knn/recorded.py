"""Searches that take Python nearly as long as the card. Their launches are recorded once, and then repeated."""

from warpbook.ops.knn import exact, packing, plan, scanning
from warpbook.ops.knn.chunks import is_small
from warpbook.ops.knn.collectors import BestK
from warpbook.ops.knn.request import QueryBlock, Request
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.matrix import layout
from warpbook.runtime.streaming import upload
from warpbook.runtime.workspace import Recording, Workspace, alarm_raised
from warpbook.search.gpu_select import select
from warpbook.search.vectors import Found

MOST_RECORDINGS = 64  # for one packed segment, and for all others
MOST_UPLOADED_BYTES = 4 << 20
ALIGNMENT = 16  # the most that a layout depends on

_of_unpacked_rows: dict[object, Recording | None] = {}


def nearest(request: Request, k: int) -> Found | None:
    """The nearest k, if the search is small and its first pass settles it. Else None, for the ordinary search."""
    card, queries, ((rows, packed), *others), metric, _, max_memory, progress = request
    if others or max_memory or progress or not is_cupy(rows):
        return None
    if not is_cupy(queries):
        if queries.nbytes > MOST_UPLOADED_BYTES:
            return None
        queries = upload(queries)
    rows, known = (packed.rows, packed.recordings) if packed else (rows, _of_unpacked_rows)
    key = card, metric, k, *((x.shape, x.strides, x.dtype, x.data.ptr % ALIGNMENT) for x in (queries, rows))
    try:
        recording = known[key]
    except KeyError:
        if len(known) >= MOST_RECORDINGS:
            known.clear()
        recording = known[key] = _record(request._replace(queries=queries), rows, k)
    if recording is None:
        return None
    distances, ids = recording.run(queries, rows)
    return None if alarm_raised() else (distances, ids)


def _record(request: Request, rows: Array, k: int) -> Recording | None:
    card, queries, ((_, packed),), metric = request[:4]
    sizes = card, len(queries), len(rows), rows.shape[1], k
    roundable = metric != "hamming" and rows.itemsize <= 4 and layout(rows) == "ALIGNED_ROWS"
    unpacked_scan = packed is None and roundable and plan.scans_unpacked(*sizes)

    def first_pass(workspace: Workspace, queries: Array, rows: Array) -> Found:
        block = QueryBlock(card, queries, metric, workspace, plan.SMALL_BYTES)
        scanned = packing.without_tiles(card, rows, metric, request.dtype, workspace) if unpacked_scan else packed
        if not (scanned and plan.worth_scanning(*sizes, packed=True)):
            return select(card, workspace, exact.measure_all(block, rows, None, workspace.alarm()), None, k, metric)
        collector = BestK(block, k, request.dtype)
        return collector.launch(scanning.first_candidates(block, scanned, collector))

    return Recording(first_pass, queries, rows) if is_small(request, k, unpacked_scan) else None
