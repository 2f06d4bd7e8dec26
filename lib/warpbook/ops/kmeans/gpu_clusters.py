"""Distances and sums of labelled rows on the GPU, in float64."""

import numpy as np

from warpbook.ops.kmeans import plan
from warpbook.ops.kmeans.gpu_nearest import KERNELS, card_of
from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import ceil_div, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.matrix import Matrix, layout, matrix
from warpbook.runtime.streaming import upload
from warpbook.runtime.structs import Pointer, Struct, i64

CLUSTERS = KERNELS / "clusters.cu"


class Distances(Struct, source=CLUSTERS):
    rows: Matrix
    centres: Matrix
    labels: Pointer
    squares: Pointer


class Summing(Struct, source=CLUSTERS):
    rows: Matrix
    weights: Pointer
    order: Pointer
    labels: Pointer
    starts: Pointer
    partial_sums: Pointer
    sums: Pointer
    k: i64


class Pairing(Struct, source=CLUSTERS):
    distances: Pointer
    near: Pointer
    weights: Pointer
    cheapest: Pointer
    groups: i64
    width: i64


def cheapest_partners(distances: Array, near: Array, weights: Array) -> Array:
    pairing = Pairing(
        distances=cp.ascontiguousarray(distances),
        near=cp.ascontiguousarray(near),
        weights=weights,
        cheapest=cp.empty((2, len(near)), np.float64),
        groups=len(near),
        width=near.shape[1],
    )
    launch(card_of(near), CLUSTERS, "cheapest_partners<>", len(near), pairing)
    return pairing.cheapest


def joined_means(means: Array, labels: Array, shares: Array) -> Array:
    count, dim = means.shape
    order, starts = np.sort(labels * count + np.arange(count)) % count, np.bincount(labels + 1).cumsum()
    joined, listed = (
        cp.empty((len(starts) - 1, dim), np.float64),
        upload(np.concatenate([shares[order], order, starts])),
    )
    launch(card_of(means), CLUSTERS, "join_means<>", joined.size, matrix(means), listed, joined, joined.size)
    return joined


def squared_distances(x: Array, centres: Array, labels: Array | None) -> Array:
    squares = cp.empty(len(x), np.float64)
    both = "ALIGNED_ROWS" if layout(x) == layout(centres) == "ALIGNED_ROWS" else "ROWS"
    arguments = Distances(rows=matrix(x), centres=matrix(centres), labels=labels, squares=squares)
    launch(card_of(x), CLUSTERS, f"squared_distances<{both}>", plan.DISTANCE_LANES * len(x), arguments)
    return squares


def cluster_sums(x: Array, labels: Array, k: int, weights: Array | None) -> Array:
    card, dim, spans = card_of(x), x.shape[1], ceil_div(len(x), plan.SUM_SPAN)
    order = cp.argsort(labels)  # which is stable
    in_order = labels.take(order)
    arguments = Summing(
        rows=matrix(x),
        weights=weights,
        order=order,
        labels=in_order,
        starts=cp.searchsorted(in_order, cp.arange(k + 1, dtype=np.int32)),
        partial_sums=cp.empty((spans + k, dim + 1), np.float64),
        sums=cp.empty((k, dim + 1), np.float64),
        k=k,
    )
    launch(card, CLUSTERS, "sum_spans<>", spans * dim, arguments)
    launch(card, CLUSTERS, "sum_clusters<>", k * (dim + 1), arguments)
    return arguments.sums
