"""Faiss's GPU helpers. An index is on the GPU whenever there is one, so they only copy it or choose the card."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from warpbook.faiss.base import Found, Index
from warpbook.faiss.conventions import (
    FARTHEST,
    METRIC_INNER_PRODUCT,
    METRIC_L2,
    Strict,
    into_output,
    metric_name,
    runtime_errors,
)
from warpbook.faiss.flat import IndexFlat
from warpbook.index import FlatIndex
from warpbook.ops.knn import knn
from warpbook.runtime.arrays import Array, ArrayLike, as_array
from warpbook.runtime.devices import choose_card
from warpbook.runtime.lazy import cp

AnyIndex = TypeVar("AnyIndex", bound=Index)
LOWER_PRECISION = ("useFloat16", "useFloat16CoarseQuantizer")


def get_num_gpus() -> int:
    """How many GPUs warpbook can use."""
    return 0 if choose_card(None) is None else int(cp.cuda.runtime.getDeviceCount())


def _device(number: int) -> str | None:
    """Without a GPU the same program runs on the CPU."""
    return f"cuda:{number}" if number >= 0 and get_num_gpus() else None


class StandardGpuResources(Strict):
    """Holds nothing: each call takes its memory and stream as it runs, and has finished when it returns."""

    def _needs_nothing(self, *arguments: object) -> None:
        """Has no effect."""

    noTempMemory = setTempMemory = setPinnedMemory = setLogMemoryAllocations = _needs_nothing
    setDefaultNullStreamAllDevices = syncDefaultStreamCurrentDevice = _needs_nothing


class _GpuOptions(Strict):
    useFloat16 = False
    storeTransposed = False
    use_cuvs = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in LOWER_PRECISION and value:
            warnings.warn(f"{name} has no effect: warpbook.faiss keeps and returns float32 distances", stacklevel=2)
        super().__setattr__(name, value)


class GpuIndexFlatConfig(_GpuOptions):
    """`device` is the number of the card for a `GpuIndexFlatL2` or `GpuIndexFlatIP`."""

    device = 0


class GpuClonerOptions(_GpuOptions):
    """Taken by `index_cpu_to_gpu`, and not needed. Asking for float16 gives a warning, and float32."""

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


class GpuIndexFlat(IndexFlat):
    """An `IndexFlat` on the card that `config.device` names."""

    def __init__(self, res: object, d: int, metric: int = METRIC_L2, config: GpuIndexFlatConfig | None = None) -> None:
        super().__init__(d, metric)
        if config is not None:
            self._set_native(FlatIndex(d, metric=metric_name(metric), device=_device(config.device)))


class GpuIndexFlatL2(GpuIndexFlat):
    """An `IndexFlatL2` on the card that `config.device` names."""

    def __init__(self, res: object, d: int, config: GpuIndexFlatConfig | None = None) -> None:
        super().__init__(res, d, METRIC_L2, config)


class GpuIndexFlatIP(GpuIndexFlat):
    """An `IndexFlatIP` on the card that `config.device` names."""

    def __init__(self, res: object, d: int, config: GpuIndexFlatConfig | None = None) -> None:
        super().__init__(res, d, METRIC_INNER_PRODUCT, config)


def index_cpu_to_gpu(provider: object, device: int, index: AnyIndex, options: object = None) -> AnyIndex:
    """A copy of `index` on the card with that number, or on the CPU if there is no GPU.

    >>> faiss.index_cpu_to_gpu(faiss.StandardGpuResources(), 0, faiss.IndexFlatL2(8)).d
    8
    """
    memo: dict[Any, Any] = {"device": _device(device)}
    with runtime_errors:
        return copy.deepcopy(index, memo)


def index_cpu_to_gpus_list(
    index: AnyIndex, co: object = None, gpus: Sequence[int] | None = None, ngpu: int = -1
) -> AnyIndex:
    """A copy of `index` on the first of the `gpus`. `warpbook.cluster` spreads an index over several."""
    return index_cpu_to_gpu(None, gpus[0] if gpus else -1, index)


def index_cpu_to_all_gpus(index: AnyIndex, co: object = None, ngpu: int = -1) -> AnyIndex:
    """A copy of `index` on the current GPU."""
    return index_cpu_to_gpus_list(index)


def index_cpu_to_gpu_multiple_py(
    resources: object, index: AnyIndex, co: object = None, gpus: Sequence[int] | None = None
) -> AnyIndex:
    """As `index_cpu_to_gpus_list`."""
    return index_cpu_to_gpus_list(index, co, gpus)


def index_gpu_to_cpu(gpu_index: AnyIndex) -> AnyIndex:
    """A copy of the index. It stays where it is, since every index can be saved from there."""
    return copy.deepcopy(gpu_index)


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
    """As `knn`, into `D` and `I` if they are given. It also takes tensors, and then gives tensors."""
    if not hasattr(xq, "is_cuda"):
        xq, xb = (x if x.dtype == np.float16 else np.asarray(x, np.float32) for x in (np.asarray(xq), np.asarray(xb)))
    limit = vectorsMemoryLimit + queriesMemoryLimit or None
    with runtime_errors:
        distances, ids = knn(xq, xb, k, metric=metric_name(metric), device=_device(device), max_memory=limit)
    if k > len(as_array(xb, "xb")):
        distances[ids == -1] = float(FARTHEST[metric])
    if isinstance(I, np.ndarray) and I.dtype == np.int32:
        ids = ids.astype(np.int32)
    return into_output(distances, D, "D"), into_output(ids, I, "I")
