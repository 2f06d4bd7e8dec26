"""The two indexes that keep inverted lists. They differ in how a vector is coded."""

import os
from typing import Self, cast

from warpbook.index.codecs import STORAGES, ProductCodec
from warpbook.index.files import reading
from warpbook.index.ivf.inverted import InvertedIndex
from warpbook.runtime.checks import one_of, whole_number


class IVFIndex(InvertedIndex):
    """Approximate nearest neighbours: the best stored vectors of the lists that a search probes.

    Each vector of `dim` values is kept in the list of its nearest of `nlist` centres, and a search reads the nearest
    lists. `metric` is "l2", "inner_product" or "cosine". `storage` is "float32", or "float16" or "int8" to round
    each vector's difference from its centre. Distances are those of the vectors as stored. With "rabitq" it keeps
    1 to 8 `bits` of each value, 4 by default, and distances are estimates without bias.
    `id_storage` is "int64" or "int32" to keep ids beside the vectors, or "host" to keep them off the GPU.
    With `refine`, the full vectors are kept too, and a search orders its best `refine` × k by their distances.
    `refine_storage` is "float32", "float16" or "int8", and `refine_on` is "device" or "host".

    >>> x = np.random.default_rng(0).standard_normal((500, 16))
    >>> index = wb.IVFIndex(16, nlist=8, storage="int8")
    >>> index.train(x)
    >>> ids = index.add(x)
    >>> index.search(x[:3], 1, nprobe=2)[1].tolist()
    [[0], [1], [2]]
    """

    def __init__(
        self,
        dim: int,
        nlist: int,
        metric: str = "l2",
        storage: str = "float32",
        *,
        bits: int | None = None,
        id_storage: str = "int64",
        device: str | None = None,
        refine: float = 0,
        refine_storage: str = "float32",
        refine_on: str = "device",
    ) -> None:
        super().__init__(dim, metric, device)
        full = self._refining(refine, refine_storage, refine_on)
        codec = STORAGES[one_of(storage, "storage", [*STORAGES])].of(self.dim, self.metric, bits)
        self._begin(nlist, codec, id_storage, rotates=codec.needs_rotation, **full)

    @property
    def storage(self) -> str:
        """One of "float32", "float16", "int8" and "rabitq"."""
        return self._store.design.codec.storage

    @property
    def bits(self) -> int | None:
        """How many bits "rabitq" keeps for each value, or None for any other storage."""
        return self._store.design.codec.bits

    def __repr__(self) -> str:
        return self._described("", f"storage={self.storage!r}, " + f"bits={self.bits}, " * bool(self.bits))


class IVFPQIndex(InvertedIndex):
    """Approximate nearest neighbours among vectors that are compressed to `m` codes of `nbits` bits each.

    Each vector of `dim` values is kept in the list of its nearest of `nlist` centres, and a search reads the nearest
    lists. `metric` is "l2", "inner_product" or "cosine". With `rotate`, training also learns a rotation that makes
    the codes more exact (OPQ). `refine`, `refine_storage` and `refine_on` are as for `IVFIndex`.
    `id_storage` is "int64" or "int32" to keep ids beside the codes, or "host" to keep them off the GPU.

    >>> x = np.random.default_rng(0).standard_normal((500, 16))
    >>> index = wb.IVFPQIndex(16, nlist=8, m=4, nbits=4, refine=10)
    >>> index.train(x)
    >>> ids = index.add(x)
    >>> distances, ids = index.search(x[:2], 1, nprobe=2)
    >>> distances.tolist(), ids.tolist()
    ([[0.0], [0.0]], [[0], [1]])
    """

    def __init__(
        self,
        dim: int,
        nlist: int,
        m: int,
        nbits: int = 8,
        *,
        metric: str = "l2",
        id_storage: str = "int64",
        device: str | None = None,
        rotate: bool = False,
        refine: float = 0,
        refine_storage: str = "float32",
        refine_on: str = "device",
    ) -> None:
        super().__init__(dim, metric, device)
        m, nbits = whole_number(m, "m", at_least=1), one_of(whole_number(nbits, "nbits"), "nbits", range(4, 9))
        if self.dim % m:
            raise ValueError(f"m is {m}; it must divide dim, which is {dim}")
        full, rotates = self._refining(refine, refine_storage, refine_on), one_of(rotate, "rotate", (False, True))
        self._begin(nlist, ProductCodec(self.dim, m, nbits), id_storage, rotates=bool(rotates), **full)

    @property
    def _codec(self) -> ProductCodec:
        return cast(ProductCodec, self._store.design.codec)

    @property
    def m(self) -> int:
        """How many codes a vector has."""
        return self._codec.m

    @property
    def nbits(self) -> int:
        """How many bits a code has."""
        return self._codec.nbits

    @property
    def rotate(self) -> bool:
        """Whether vectors are rotated before they are coded."""
        return self._store.design.rotates

    def __repr__(self) -> str:
        return self._described(f"{self.m}, {self.nbits}, ", "rotate=True, " * self.rotate)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        metric: str | None = None,
        id_storage: str | None = None,
        device: str | None = None,
    ) -> Self:
        """Opens the file at `path` as `load_index` does, but refuses any that does not hold an IVF-PQ index.

        Other programs store cosine as inner product, and `metric="cosine"` restores it.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     wb.IVFPQIndex(16, nlist=8, m=4).save(f"{folder}/vectors.index")
        ...     wb.IVFPQIndex.load(f"{folder}/vectors.index").m
        4
        """
        return cls._opened(reading.read(path, metric=metric, kind="IVFPQIndex"), os.fspath(path), id_storage, device)
