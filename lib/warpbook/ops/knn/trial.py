"""Chooses between int8 and float16 tiles, by counting the candidates that int8 leaves in a sample of the rows."""

import numpy as np

from warpbook.ops.knn import packing, plan
from warpbook.ops.knn.nominating import nominate
from warpbook.ops.knn.request import QueryBlock, Request
from warpbook.runtime.arrays import Array, is_cupy
from warpbook.runtime.streaming import upload
from warpbook.runtime.workspace import Workspace
from warpbook.search.vectors import PREPARING_BYTES, distance_type, prepare


def choose_value_bytes(request: Request, database: Array, query_count: int, rows: int, k: int, budget: int) -> int:
    """1 if int8 pays when that many queries search `rows` of the `database`, or else 2 for float16."""
    card, queries, _, metric = request[:4]
    dim = database.shape[1]
    if metric == "hamming":
        return 1
    if not plan.worth_trying_int8(query_count, rows, dim):
        return 2
    fit = budget // 4 // (dim * PREPARING_BYTES) if not is_cupy(database) else budget // 4 // plan.packed_bytes(dim, 1)
    count = min(max(len(database) // plan.TRIAL_SHARE, plan.MIN_SCANNED_ROWS), plan.MAX_TRIAL_ROWS, len(database), fit)
    capacity = plan.MAX_SPANS * plan.SPAN_CANDIDATES
    if count < plan.MIN_SCANNED_ROWS or plan.capacity_in(budget // 2, plan.TRIAL_QUERIES, dim, 0) < capacity:
        return 2
    # The queries start one row on, so that a database that is searched with its own rows does not find them.
    some = (
        queries[len(queries) > 1 :: plan.trial_step(len(queries), plan.TRIAL_QUERIES)][: plan.TRIAL_QUERIES],
        database[:: plan.trial_step(len(database), count)][:count],
    )
    queries, sampled = (prepare(x if is_cupy(x) else upload(x), metric) for x in some)
    block = QueryBlock(card, queries, metric, Workspace(), budget // 2)
    packed = packing.pack(card, sampled, metric, distance_type(queries.dtype, sampled.dtype), 1, block.workspace)
    sample = plan.Sample(0, plan.TRIAL_RANK, plan.int8_slack_share(dim))
    growth = float(np.median(nominate(block, packed, sample, capacity).counts())) / plan.TRIAL_RANK
    return 1 if plan.int8_pays(growth, rows, k or plan.TYPICAL_K) else 2
