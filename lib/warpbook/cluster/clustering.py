"""k-means of a Dask array: a start from a sample, then Lloyd's steps over all rows, each one call to each worker.

Rows are summed as whole numbers, so the centroids do not depend on which worker holds which block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array
import distributed
import numpy as np

import warpbook
from warpbook.cluster import tasks
from warpbook.cluster.workers import Plugin, Workers, surviving_losses
from warpbook.ops.kmeans import ROWS_PER_CENTRE, sample_rows, steps_for
from warpbook.runtime.arrays import Array, ArrayLike, array_module, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.streaming import chunk_slices
from warpbook.search.vectors import as_vectors, require_finite

CHUNK_VALUES = 1 << 24  # on the device at a time, where each takes about 40 bytes


def kmeans(
    vectors: Any,
    k: int,
    *,
    iterations: int = 10,
    seed: int = 0,
    init: str | ArrayLike = "k-means++",
    weights: Any = None,
    metric: str = "l2",
    client: Any = None,
    timeout: float = tasks.DEFAULT_TIMEOUT,
    device: str | None = None,
) -> tuple[Any, Any]:
    """Clusters the rows of a Dask array, which the workers hold until it returns.

    Returns the centroids as a NumPy array, and each row's nearest centroid as a lazy Dask array. The options are those
    of `warpbook.kmeans`; `weights` may be a Dask array. `client`, `timeout` and `device` are as for `cluster.knn`.

    >>> import dask.array as da
    >>> from distributed import Client
    >>> from warpbook import cluster
    >>> with Client(processes=False, dashboard_address="127.0.0.1:0", worker_dashboard_address="127.0.0.1:0"):
    ...     centroids, labels = cluster.kmeans(da.from_array([[0], [2], [10], [12]], chunks=3), 2)
    ...     centroids[labels.compute()].tolist()
    [[1.0], [1.0], [11.0], [11.0]]
    """
    k, iterations = whole_number(k, "k", at_least=1), whole_number(iterations, "iterations")
    vectors, client = tasks.whole_rows(vectors, "vectors"), client or distributed.get_client()
    tasks.row_blocks(vectors, "vectors")
    rows, dim = vectors.shape
    if k > rows:
        raise ValueError(f"k is {k}, but vectors has only {rows} rows; each centroid needs one")
    reader = Reader(dim, weights is not None, one_of(metric, "metric", ("l2", "cosine")) == "cosine", device)
    held = client.persist(vectors if weights is None else _with_weights(vectors, weights))
    blocks = tasks.row_blocks(held, "vectors")

    def on_workers(function: Callable[..., Array]) -> list[Array]:
        def attempt(lost: set[str]) -> Any:
            resident = tasks.resident_blocks(client, held, blocks, timeout) or {}
            return Workers.of(client).call({worker: partial(function, own) for worker, own in resident.items()})

        return list(surviving_losses(attempt))

    with tasks.naming_the_lost(tasks.labelled(blocks, "vectors")):
        largest = np.max(on_workers(reader.largest), axis=0)
        if not largest[-1]:
            raise ValueError("weights are all 0; at least one row must count")
        # Powers of two, so that scaling is exact, and so small that no sum overflows.
        scales = np.ldexp(1.0, 62 - rows.bit_length() - np.frexp(largest)[1])
        if isinstance(init, str):
            sample = tasks.rows_at(blocks, held.shape[1], sample_rows(rows, ROWS_PER_CENTRE * k, seed))
            (centres,) = tasks.gather(client, [dask.delayed(reader.start)(sample, k, init, seed)], timeout)
        else:
            centres = _given_centres(init, k, dim, reader.unit_length)
        for _ in range(iterations):
            sums = np.sum(on_workers(partial(reader.sums, centres, scales)), axis=0) / scales
            moved = sums[:, :-1] / np.maximum(sums[:, -1:], np.finfo(np.float64).tiny)
            moved = (_of_unit_length(moved) if reader.unit_length else moved).astype(np.float32)
            moved = np.where(sums[:, -1:] > 0, moved, centres)  # an empty cluster stays where it is
            if np.array_equal(moved, centres):
                break
            centres = moved
    return centres, vectors.map_blocks(partial(reader.labels, centres), drop_axis=1, meta=np.empty(0, np.int64))


@dataclass(frozen=True)
class Reader:
    """What workers do with a block. With weights, those are its last column."""

    dim: int
    has_weights: bool
    unit_length: bool
    device: str | None

    def start(self, sample: list[Array], k: int, init: str, seed: int) -> Array:
        x = np.concatenate(sample)
        options: dict[str, Any] = {"weights": x[:, -1]} if self.has_weights and x[:, -1].any() else {}
        options |= {"metric": "cosine"} if self.unit_length else {}
        return warpbook.kmeans(x[:, : self.dim], k, init=init, seed=seed, device=self.device, **options)[0]

    def largest(self, own: list[tuple[range, Any]], plugin: Plugin) -> Array:
        """The largest size of each column of what is summed. It refuses values that cannot be."""
        largest = np.zeros(self.dim + 1)
        with Call(self.device) as call:
            for rows, key in own:
                tasks.require_shape(block := plugin.block(key), rows, (self.dim + self.has_weights,), "vectors")
                for span, x, weights in self._chunks(call, block):
                    with tasks.counting_rows_from(rows.start + span.start):
                        require_finite(x, "vectors")
                    if weights is not None and not ((weights >= 0) & (weights < np.inf)).all():
                        raise ValueError("weights holds a value that is negative, NaN or infinite")
                    largest = np.maximum(largest, to_host(abs(_terms(x, weights)).max(axis=0)))
        return largest

    def sums(self, centres: Array, scales: Array, own: list[tuple[range, Any]], plugin: Plugin) -> Array:
        """For each centre, the weighted sum of its rows and then the sum of their weights, times `scales`."""
        with Call(self.device) as call:
            centres, scales = call.place(centres), call.place(scales)
            xp, nearest = array_module(centres), steps_for(centres).Centres(centres, self.unit_length).nearest
            sums, edges = xp.zeros((len(centres), self.dim + 1), np.int64), xp.arange(len(centres) + 1, dtype=np.int32)
            for _, key in own:
                for _, x, weights in self._chunks(call, plugin.block(key)):
                    order = xp.argsort(labels := nearest(x))
                    running = xp.zeros((len(x) + 1, self.dim + 1), np.int64)
                    running[1:] = xp.rint(_terms(x, weights)[order] * scales).astype(np.int64).cumsum(axis=0)
                    sums += xp.diff(running[xp.searchsorted(labels[order], edges)], axis=0)
            return to_host(sums)

    def labels(self, centres: Array, block: Array) -> Array:
        with Call(self.device) as call:
            centres, labels = call.place(centres), np.empty(len(block), np.int64)
            nearest = steps_for(centres).Centres(centres, self.unit_length).nearest
            for span, x, _ in self._chunks(call, block):
                labels[span] = to_host(nearest(x))
            return labels

    def _chunks(self, call: Call, block: Array) -> Iterator[tuple[slice, Array, Array | None]]:
        for span in chunk_slices(len(block), max(1, CHUNK_VALUES // self.dim)):
            chunk = call.place(as_vectors(block[span], "vectors"))
            with np.errstate(over="ignore", invalid="ignore"):  # `largest` reports the infinity
                x = array_module(chunk).ascontiguousarray(chunk[:, : self.dim], np.float32)
                x = _of_unit_length(x).astype(np.float32) if self.unit_length else x
            yield span, x, chunk[:, self.dim :] if self.has_weights else None


def _terms(x: Array, weights: Array | None) -> Array:
    terms = array_module(x).ones((len(x), x.shape[1] + 1))
    terms[:, :-1] = x
    return terms if weights is None else terms * weights


def _of_unit_length(x: Array) -> Array:
    """In float64. A row of zeros stays one."""
    xp, x = array_module(x), x.astype(np.float64)
    return x / xp.maximum(xp.linalg.norm(x, axis=1, keepdims=True), np.finfo(np.float64).tiny)


def _with_weights(vectors: Any, weights: Any) -> Any:
    """As a last column, so that each lies on the worker that holds its row."""
    weights = dask.array.asarray(weights)
    if weights.shape != vectors.shape[:1]:
        raise ValueError(f"weights has shape {weights.shape}; it must have a value for each of the {len(vectors)} rows")
    column = weights.rechunk(vectors.chunks[:1])[:, None]
    return tasks.whole_rows(dask.array.concatenate([vectors, column], axis=1), "vectors")


def _given_centres(init: ArrayLike, k: int, dim: int, unit_length: bool) -> Array:
    centres = to_host(as_vectors(init, "init", dim)).astype(np.float32)
    if len(centres) != k:
        raise ValueError(f"init has {len(centres)} rows; it must have k, which is {k}")
    require_finite(centres, "init")
    return _of_unit_length(centres).astype(np.float32) if unit_length else centres
