"""Faiss's GPU helpers. An index is on the GPU whenever there is one, so they only copy it or choose the card."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from warpbook.faiss.base import Found, Index
from warpbook.faiss.conventions import FARTHEST, METRIC_L2, into_output, metric_name, runtime_errors
from warpbook.faiss.functions import pairwise_distances
from warpbook.faiss.gpu_indexes import GPU_CLASSES, INDICES_64_BIT, GpuIndexIVF, GpuOptions, device_name, id_storage_for
from warpbook.faiss.wrappers import innermost
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, ArrayLike, as_array, is_cupy, is_torch
from warpbook.runtime.call import Call

AnyIndex = TypeVar("AnyIndex", bound=Index)
CPU_CLASSES = {gpu: cpu for cpu, gpu in GPU_CLASSES.items()}


class GpuClonerOptions(GpuOptions):
    """The `indicesOptions` and `reserveVecs` of `index_cpu_to_gpu`. Asking for float16 gives a warning, and float32."""

    indicesOptions = INDICES_64_BIT
    useFloat16 = False
    storeTransposed = False
    useFloat16CoarseQuantizer = False
    usePrecomputed = False
    reserveVecs = 0
    verbose = False
    allowCpuCoarseQuantizer = False


class GpuMultipleClonerOptions(GpuClonerOptions):
    """Taken by `index_cpu_to_all_gpus`. Whatever `shard` says, one card holds the index and gives the same answers."""

    shard = False
    shard_type = 1
    common_ivf_quantizer = False


def index_cpu_to_gpu(
    provider: object, device: int, index: AnyIndex, options: GpuClonerOptions | None = None
) -> AnyIndex:
    """A copy of `index` on the card with that number, or on the CPU if there is no GPU.

    The index that holds the vectors is of its GPU class, where it has one.

    >>> faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), 0, faiss.IndexFlatL2(8)).d
    8
    """
    memo: dict[Any, Any] = {"device": device_name(device)}
    with runtime_errors:
        inner = innermost(moved := copy.deepcopy(index, memo))
    inner.__class__ = GPU_CLASSES.get(type(inner), type(inner))
    if options is not None and isinstance(inner, GpuIndexIVF):
        inner._store_ids(id_storage_for(options.indicesOptions))
        inner.reserveMemory(options.reserveVecs)
    return moved


def index_cpu_to_gpus_list(
    index: AnyIndex, co: GpuClonerOptions | None = None, gpus: Sequence[int] | None = None, ngpu: int = -1
) -> AnyIndex:
    """A copy of `index` on the first of the `gpus`. `warpbook.cluster` spreads an index over several."""
    return index_cpu_to_gpu(None, gpus[0] if gpus else -1, index, co)


def index_cpu_to_all_gpus(index: AnyIndex, co: GpuClonerOptions | None = None, ngpu: int = -1) -> AnyIndex:
    """A copy of `index` on the current GPU."""
    return index_cpu_to_gpus_list(index, co)


def index_cpu_to_gpu_multiple_py(
    resources: object, index: AnyIndex, co: GpuClonerOptions | None = None, gpus: Sequence[int] | None = None
) -> AnyIndex:
    """As `index_cpu_to_gpus_list`."""
    return index_cpu_to_gpus_list(index, co, gpus)


def index_gpu_to_cpu(gpu_index: AnyIndex) -> AnyIndex:
    """A copy of the index, of its CPU class. It stays where it is, since every index can be saved from there."""
    inner = innermost(copied := copy.deepcopy(gpu_index))
    if isinstance(inner, GpuIndexIVF):
        inner._store_ids("int64")
    inner.__class__ = CPU_CLASSES.get(type(inner), type(inner))
    return copied


def pairwise_distance_gpu(
    res: object, xq: ArrayLike, xb: ArrayLike, D: Array | None = None, metric: int = METRIC_L2, device: int = -1
) -> Array:
    """As `pairwise_distances`, into `D` if it is given."""
    with Call(device_name(device), xq, xb):  # which makes that card the current one
        return into_output(pairwise_distances(xq, xb, metric), D, "D")


def knn_gpu(
    res: object,
    xq: ArrayLike,
    xb: ArrayLike,
    k: int,
    D: Array | None = None,
    I: Array | None = None,  # noqa: E741
    metric: int = METRIC_L2,
    device: int = -1,
    use_cuvs: bool = False,
    vectorsMemoryLimit: int = 0,
    queriesMemoryLimit: int = 0,
) -> Found:
    """As `knn`, into `D` and `I` if they are given. Tensors give tensors, also on the CPU."""
    if not (is_torch(xq) or is_cupy(xq)):
        xq, xb = (x if x.dtype == np.float16 else np.asarray(x, np.float32) for x in (np.asarray(xq), np.asarray(xb)))
    limit = vectorsMemoryLimit + queriesMemoryLimit or None
    with runtime_errors:
        distances, ids = knn(xq, xb, k, metric=metric_name(metric), device=device_name(device), max_memory=limit)
    if k > len(as_array(xb, "xb")):
        distances[ids == -1] = float(FARTHEST[metric])
    if isinstance(I, np.ndarray) and I.dtype == np.int32:
        ids = ids.astype(np.int32)
    return into_output(distances, D, "D"), into_output(ids, I, "I")
