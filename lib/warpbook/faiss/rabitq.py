"""RaBitQ under Faiss's names, and the random rotation that goes in front of it."""

import numpy as np

from warpbook.faiss.base import Index
from warpbook.faiss.conventions import METRIC_L2, DefaultOnly, Strict, as_seed, metric_name, refusal
from warpbook.faiss.ivf import IndexIVF
from warpbook.faiss.selectors import SearchParametersIVF
from warpbook.faiss.transforms import LinearTransform
from warpbook.index.codecs import RabitqCodec
from warpbook.runtime.arrays import ArrayLike


class RandomRotationMatrix(LinearTransform):
    """A random rotation of vectors of `d_in` values, which keeps `d_out` of them."""

    def __init__(self, d_in: int, d_out: int) -> None:
        super().__init__(d_in, d_out)

    def init(self, seed: int) -> None:
        """Draws the rotation. The numbers are NumPy's, not Faiss's."""
        side = max(self.d_in, self.d_out)
        rotation = RabitqCodec(side).rotation_for(np.empty((0, side)), as_seed(seed))
        self.A._replace(rotation[: self.d_out, : self.d_in])
        self.is_trained = self.is_orthonormal = True

    def train(self, x: ArrayLike) -> None:
        self.init(12345)


class RaBitQuantizer(Strict):
    """An index's `rabitq`: each of `d` values has `nb_bits` bits, in codes of `code_size` bytes."""

    def __init__(self, d: int, metric: int = METRIC_L2, nb_bits: int = 1) -> None:
        self._declare(d=d, metric_type=metric, nb_bits=nb_bits, code_size=RabitqCodec(d, nb_bits).code_size)

    def __setattr__(self, name: str, value: object) -> None:
        raise refusal(f"changing rabitq.{name}", "a new IndexIVFRaBitQ")


class IndexIVFRaBitQ(IndexIVF):
    """An IVF index that keeps `nb_bits` bits for each value. Put a `RandomRotationMatrix` in front of it.

    >>> index = faiss.index_factory(32, "RR,IVF2,RaBitQ4")
    >>> index.train(x := faiss.randn((200, 32)))
    >>> index.add(x)
    >>> index.search(x[:3], 1)[1].tolist()
    [[0], [1], [2]]
    """

    by_residual = DefaultOnly(True)
    qb = 0  # the bits to which Faiss rounds a query for speed. Queries are never rounded here, as with 0 there.

    def __init__(
        self,
        quantizer: Index,
        d: int,
        nlist: int,
        metric: int = METRIC_L2,
        own_invlists: bool = True,
        nb_bits: int = 1,
    ) -> None:
        if not 1 <= nb_bits <= 8:
            raise refusal(f"a code of {nb_bits} bits", "8 bits")
        super().__init__(quantizer, d, nlist, metric, RabitqCodec(d, nb_bits, metric_name(metric)), by_residual=True)

    @property
    def rabitq(self) -> RaBitQuantizer:
        return RaBitQuantizer(self.d, self.metric_type, self._codec.bits or 1)


class IVFRaBitQSearchParameters(SearchParametersIVF):
    """As `SearchParametersIVF`. `qb` and `centered` say how Faiss rounds a query, and have no effect."""

    qb = 0
    centered = False
