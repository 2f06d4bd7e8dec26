"""Faiss's GPU classes. Any index here is on the GPU if there is one, so these add only Faiss's ways to make one."""

import copy
import warnings
from typing import Any, ClassVar

import numpy as np

from warpbook.faiss.base import Index, NativeBacked
from warpbook.faiss.binary import IndexBinaryFlat
from warpbook.faiss.conventions import (
    METRIC_INNER_PRODUCT,
    METRIC_L2,
    DefaultOnly,
    Strict,
    Vector,
    refusal,
    runtime_errors,
)
from warpbook.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from warpbook.faiss.ivf import IndexIVF, IndexIVFFlat, IndexIVFPQ, IndexIVFScalarQuantizer
from warpbook.runtime.devices import choose_card
from warpbook.runtime.lazy import cp

INDICES_CPU, INDICES_IVF, INDICES_32_BIT, INDICES_64_BIT = 0, 1, 2, 3
ID_STORAGES = {INDICES_CPU: "host", INDICES_32_BIT: "int32", INDICES_64_BIT: "int64"}


def get_num_gpus() -> int:
    """How many GPUs warpbook can use."""
    return 0 if choose_card(None) is None else int(cp.cuda.runtime.getDeviceCount())


def device_name(number: int) -> str | None:
    """Without a GPU the same program runs on the CPU."""
    return f"cuda:{number}" if number >= 0 and get_num_gpus() else None


def id_storage_for(option: int) -> str:
    if option not in ID_STORAGES:
        raise refusal(f"indicesOptions = {option!r}", "INDICES_CPU, which also keeps no ids on the GPU")
    return ID_STORAGES[option]


class StandardGpuResources(Strict):
    """Holds nothing: each call takes its memory and stream as it runs, and has finished when it returns."""

    def _needs_nothing(self, *arguments: object) -> None:
        """Has no effect."""

    noTempMemory = setTempMemory = setPinnedMemory = setLogMemoryAllocations = _needs_nothing
    setDefaultNullStreamAllDevices = syncDefaultStream = syncDefaultStreamCurrentDevice = _needs_nothing


class GpuOptions(Strict):
    use_cuvs = False

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name.startswith("useFloat16") and value:
            warnings.warn(f"{name} has no effect: warpbook.faiss keeps and returns float32 distances", stacklevel=2)


class GpuIndexConfig(GpuOptions):
    """`device` is the number of the card for a GPU index."""

    device = 0
    memorySpace = DefaultOnly(1, "the card's own memory")


class GpuIndexFlatConfig(GpuIndexConfig):
    """The `device` of a `GpuIndexFlat`. Asking for float16 gives a warning, and float32."""

    useFloat16 = False
    storeTransposed = False


class GpuIndexIVFConfig(GpuIndexConfig):
    """The `device`, and in `indicesOptions` where ids are kept: `INDICES_64_BIT`, `INDICES_32_BIT` or `INDICES_CPU`."""

    indicesOptions = INDICES_64_BIT
    allowCpuCoarseQuantizer = False
    interleavedLayout = True

    def __init__(self) -> None:
        self._declare(flatConfig=GpuIndexFlatConfig())


class GpuIndexIVFFlatConfig(GpuIndexIVFConfig):
    """The `device` and `indicesOptions` of a `GpuIndexIVFFlat`."""


class GpuIndexIVFScalarQuantizerConfig(GpuIndexIVFConfig):
    """The `device` and `indicesOptions` of a `GpuIndexIVFScalarQuantizer`."""


class GpuIndexIVFPQConfig(GpuIndexIVFConfig):
    """The `device` and `indicesOptions` of a `GpuIndexIVFPQ`. The settings of Faiss's tables have no effect."""

    interleavedLayout = False
    useFloat16LookupTables = False
    usePrecomputedTables = False
    useMMCodeDistance = False


class GpuIndex(NativeBacked):
    """An index on a chosen card. It is also an index of the class that it has in Faiss on the CPU."""

    _cpu_class: ClassVar[type[Index]]

    def getDevice(self) -> int:
        """The number of its card, or 0 without a GPU."""
        return int(self._native.device.partition(":")[2] or 0)

    def getResources(self) -> StandardGpuResources:
        """Resources that hold nothing."""
        return StandardGpuResources()

    def copyFrom(self, index: Index) -> None:
        """Becomes a copy of `index`, which is of the same kind, and stays on its own card."""
        self._become(index, self._native.device)

    def copyTo(self, index: Any) -> None:
        """Makes `index`, which is of the same kind, a copy of this one."""
        self._require_same_kind(index)
        vars(index).update(vars(copy.deepcopy(self)))

    def reclaimMemory(self) -> int:
        """Has no effect, and returns that no bytes were freed."""
        return 0

    def _tensor_device(self) -> str:
        return str(self._native.device)

    def _become(self, index: Any, device: str | None, shared: object = None) -> None:
        """All of `index` is copied, except for the object `shared`."""
        self._require_same_kind(index)
        memo: dict[Any, Any] = {"device": device, id(shared): shared}
        with runtime_errors:
            vars(self).update(vars(copy.deepcopy(index, memo)))

    def _require_same_kind(self, index: object) -> None:
        if not isinstance(index, self._cpu_class):
            raise TypeError(f"index is a {type(index).__name__}; it must be an {self._cpu_class.__name__}")


class GpuIndexFlat(GpuIndex, IndexFlat):
    """An `IndexFlat` on the card that `config.device` names. `GpuIndexFlat(res, index, config)` copies an index."""

    _cpu_class = IndexFlat

    def __init__(self, res: object, d: Any, metric: Any = METRIC_L2, config: GpuIndexConfig | None = None) -> None:
        if isinstance(metric, GpuIndexConfig):
            config = metric
        self._become(d if isinstance(d, Index) else IndexFlat(d, metric), _device_of(config))

    def getNumVecs(self) -> int:
        """The same as `ntotal`."""
        return self.ntotal


class GpuIndexFlatL2(GpuIndexFlat, IndexFlatL2):
    """An `IndexFlatL2` on the card that `config.device` names. `d` may also be an index to copy."""

    def __init__(self, res: object, d: Any, config: GpuIndexConfig | None = None) -> None:
        super().__init__(res, d, METRIC_L2, config)


class GpuIndexFlatIP(GpuIndexFlat, IndexFlatIP):
    """An `IndexFlatIP` on the card that `config.device` names. `d` may also be an index to copy."""

    def __init__(self, res: object, d: Any, config: GpuIndexConfig | None = None) -> None:
        super().__init__(res, d, METRIC_INNER_PRODUCT, config)


class GpuIndexBinaryFlat(GpuIndex, IndexBinaryFlat):
    """An `IndexBinaryFlat` on the card that `config.device` names. `d` may also be an index to copy."""

    _cpu_class = IndexBinaryFlat

    def __init__(self, res: object, d: Any, config: GpuIndexConfig | None = None) -> None:
        self._become(d if isinstance(d, Index) else IndexBinaryFlat(d), _device_of(config))


class GpuIndexIVF(GpuIndex, IndexIVF):
    """After `res` comes an index to copy, or the CPU class's arguments with or without a quantizer; then any config."""

    def __init__(self, res: object, *arguments: Any, config: GpuIndexIVFConfig | None = None) -> None:
        if arguments and isinstance(arguments[-1], GpuIndexIVFConfig):
            *arguments, config = arguments  # type: ignore[assignment]
        kind: Any = self._cpu_class
        if len(arguments) == 1:
            self._become(arguments[0], _device_of(config))
        elif arguments and isinstance(arguments[0], Index):
            self._become(kind(*arguments), _device_of(config), shared=arguments[0])
        else:
            index = kind(IndexFlatL2(*arguments[:1]), *arguments)
            index.quantizer = IndexFlat(index.d, index.metric_type)
            self._become(index, _device_of(config))
        self._store_ids(id_storage_for(config.indicesOptions if config else INDICES_64_BIT))

    def copyFrom(self, index: Index) -> None:
        copied = object.__new__(type(self))  # so that ids which do not fit leave this index as it was
        copied._become(index, self._native.device)
        copied._store_ids(self._native.id_storage)
        vars(self).update(vars(copied))

    def copyTo(self, index: Any) -> None:
        super().copyTo(index)
        index._store_ids("int64")

    def reserveMemory(self, numVecs: int) -> None:
        """Makes room for that many vectors in all, now or once it is trained."""
        with self._lock, runtime_errors:
            self._flushed().reserve(numVecs)
            self._reserved = numVecs

    def getNumLists(self) -> int:
        """The same as `nlist`."""
        return self.nlist

    def getListLength(self, listId: int) -> int:
        """How many vectors that list holds."""
        return self.get_list_size(listId)

    def getListIndices(self, listId: int) -> Vector:
        """The ids in that list."""
        return Vector(self.invlists.get_ids(listId), np.int64)

    def getNumProbes(self) -> int:
        """The same as `nprobe`."""
        return self.nprobe

    def setNumProbes(self, nprobe: int) -> None:
        """Sets `nprobe`."""
        self.nprobe = nprobe


class GpuIndexIVFFlat(GpuIndexIVF, IndexIVFFlat):
    """`GpuIndexIVFFlat(res, d, nlist, metric, config)`. A quantizer may stand before `d`, or an index for the three."""

    _cpu_class = IndexIVFFlat


class GpuIndexIVFScalarQuantizer(GpuIndexIVF, IndexIVFScalarQuantizer):
    """`GpuIndexIVFScalarQuantizer(res, d, nlist, qtype, metric, encodeResidual, config)`, or as `GpuIndexIVFFlat`."""

    _cpu_class = IndexIVFScalarQuantizer


class GpuIndexIVFPQ(GpuIndexIVF, IndexIVFPQ):
    """`GpuIndexIVFPQ(res, d, nlist, subQuantizers, bitsPerCode, metric, config)`, or as `GpuIndexIVFFlat`.

    >>> config = faiss.GpuIndexIVFPQConfig()
    >>> config.indicesOptions = faiss.INDICES_32_BIT
    >>> index = faiss.GpuIndexIVFPQ(faiss.StandardGpuResources(), 8, 4, 2, 4, faiss.METRIC_L2, config)
    >>> index.train(x := faiss.rand((200, 8)))
    >>> index.reserveMemory(1000)
    >>> index.add(x)
    >>> index.ntotal
    200
    """

    _cpu_class = IndexIVFPQ

    def getNumSubQuantizers(self) -> int:
        """The same as `pq.M`."""
        return int(self.pq.M)

    def getBitsPerCode(self) -> int:
        """The same as `pq.nbits`."""
        return int(self.pq.nbits)

    def setPrecomputedCodes(self, enable: bool) -> None:
        """Has no effect, since a search needs no table."""


# Each class on the CPU and its twin on a GPU.
GPU_CLASSES: dict[type[Index], type[Index]] = {
    IndexFlat: GpuIndexFlat,
    IndexFlatL2: GpuIndexFlatL2,
    IndexFlatIP: GpuIndexFlatIP,
    IndexBinaryFlat: GpuIndexBinaryFlat,
    IndexIVFFlat: GpuIndexIVFFlat,
    IndexIVFScalarQuantizer: GpuIndexIVFScalarQuantizer,
    IndexIVFPQ: GpuIndexIVFPQ,
}


def _device_of(config: GpuIndexConfig | None) -> str | None:
    return None if config is None else device_name(config.device)
