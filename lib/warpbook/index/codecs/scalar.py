"""The codecs that store each value by itself: Faiss's IVF-Flat, and its float16 and 8-bit scalar quantizers."""

from abc import abstractmethod
from pathlib import Path

import numpy as np

from warpbook.index.codecs.codec import UNDERFLOW, Codec, summing_error
from warpbook.index.files.contents import ScalarCoding
from warpbook.ops.kmeans.gpu_nearest import card_of
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.kernels import WARP, c_type, launch

ENCODE = Path(__file__).parent / "kernels" / "encode.cu"
STORAGES = ("float32", "float16", "int8")
RANGE_ROWS = 100_000  # from which 8 bits learn their ranges, as in Faiss. More would only widen them for rare values.


class ScalarCodec(Codec):
    storage: str

    def __init__(self, origins: Array) -> None:
        super().__init__(origins)
        self.code_size = self.dim * np.dtype(self.storage).itemsize

    @property
    def coding(self) -> ScalarCoding:
        return ScalarCoding(self.storage)

    @abstractmethod
    def values(self, codes: Array) -> Array:
        """The float32 numbers that codes stand for. It may be a view of them."""

    def residuals(self, codes: Array, labels: Array, dtype: type = np.float32) -> Array:
        return self.values(codes).astype(dtype, copy=False)

    def offsets(self, labels: Array) -> Array:
        """What turns `values` into rows."""
        return self.origins[labels]

    def estimate(self, pages: Array, labels: Array, query: Array, inner_product: bool) -> tuple[Array, Array]:
        values, offsets, error = self.values(pages), self.offsets(labels), summing_error(self.dim)
        if inner_product:
            sizes = _lengths(query) * (_lengths(values) + _lengths(offsets)[:, None])
            return -(values @ query) - (offsets @ query)[:, None], error * sizes
        targets = query - offsets
        values -= targets[:, None]
        scores = _squares(values)
        return scores, error * (scores + (_squares(targets) + UNDERFLOW)[:, None])

    def _subtract_origins(self, x: Array, labels: Array) -> Array:
        origins = self.origins.take(labels, axis=0)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.subtract(x, origins, out=origins)

    def _encode_on_gpu(self, x: Array, labels: Array, bad: Array, dtype: type, *ranges: Array) -> Array:
        codes = self.xp.empty((len(x), self.code_size), np.uint8)
        if len(x):
            arguments = x, *x.shape, self.origins, labels, *ranges, codes, bad
            launch(card_of(x), ENCODE, f"encode_rows<{c_type(dtype)}>", WARP * len(x), *arguments)
        return codes


def _squares(vectors: Array) -> Array:
    return np.vecdot(vectors, vectors)


def _lengths(vectors: Array) -> Array:
    """With room for squares that underflow."""
    return np.sqrt(_squares(vectors) + UNDERFLOW)


class Float32(ScalarCodec):
    """The rows themselves. Origins serve only a scan, since residuals round better than rows do."""

    storage, c_name = "float32", "Float32"

    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        return x.view(np.uint8)

    def values(self, codes: Array) -> Array:
        return codes.view(np.float32)

    def residuals(self, codes: Array, labels: Array, dtype: type = np.float32) -> Array:
        return self.xp.subtract(self.values(codes), self.origins[labels], dtype=dtype)

    def decode(self, codes: Array, labels: Array) -> Array:
        return self.values(codes)

    def offsets(self, labels: Array) -> Array:
        return np.zeros((len(labels), self.dim), np.float32)


class Float16(ScalarCodec):
    storage, c_name = "float16", "Float16"

    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        if self.xp is not np:
            return self._encode_on_gpu(x, labels, bad, np.float16, None, None)
        with np.errstate(over="ignore"):
            halves = self._subtract_origins(x, labels).astype(np.float16)
        bad |= np.isinf(halves).any()
        return halves.view(np.uint8)

    def values(self, codes: Array) -> Array:
        # NumPy converts float16 one value at a time. Moving the bits and then the exponent is three times as fast.
        bits = codes.view(np.int16).astype(np.int32)
        bits <<= 13
        bits &= ~0x70000000
        values = bits.view(np.float32)
        values *= np.float32(2.0**112)
        return values


class Int8(ScalarCodec):
    """Each dimension's range is cut into 255 steps, and a code stands for the middle of its step."""

    storage, c_name = "int8", "Int8"

    def __init__(self, origins: Array, minimum: Array, range: Array) -> None:
        super().__init__(origins)
        self._coding = ScalarCoding("int8", np.array(minimum), np.array(range))
        steps = range.astype(np.float64) / 255
        parts = minimum, np.where(range == 0, np.inf, range), steps, minimum + 128.5 * steps
        # A residual is middle + step × (code - 128), which is what signed tensor cores need.
        self._minimum, self._range, self.steps, self.middles = self.xp.asarray(np.array(parts, np.float32))

    @classmethod
    def trained(cls, origins: Array, x: Array, labels: Array) -> "Int8":
        residuals = x - origins[labels]
        lowest, highest = to_host(residuals.min(axis=0)), to_host(residuals.max(axis=0))
        return cls(origins, lowest, highest - lowest)

    @property
    def nbytes(self) -> int:
        return int(4 * self.steps.nbytes)

    @property
    def coding(self) -> ScalarCoding:
        return self._coding

    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        if self.xp is not np:
            return self._encode_on_gpu(x, labels, bad, np.uint8, self._minimum, self._range)
        shares = self._subtract_origins(x, labels)
        with np.errstate(over="ignore", invalid="ignore"):  # a row that is not finite is refused afterwards
            shares -= self._minimum
            shares /= self._range
            shares *= np.float32(255)
            return shares.clip(0, 255, out=shares).astype(np.uint8)

    def values(self, codes: Array) -> Array:
        values = (codes ^ np.uint8(128)).view(np.int8).astype(np.float32)
        values *= self.steps
        values += self.middles
        return values

    def estimate(self, pages: Array, labels: Array, query: Array, inner_product: bool) -> tuple[Array, Array]:
        """Moves the steps and middles to the query's side, which is far less work than decoding every row."""
        origins, error = self.origins[labels], summing_error(self.dim)
        if inner_product:
            bases = (origins + (self.middles - 128 * self.steps)) @ query
            sizes = (np.abs(origins) + (np.abs(self.middles) + (128 + 255) * self.steps)) @ np.abs(query)
            scores = -(pages.astype(np.float32) @ (self.steps * query)) - bases[:, None]
            return scores, error * (sizes[:, None] + UNDERFLOW)
        targets = query - origins - self.middles
        pages ^= np.uint8(128)
        codes = pages.view(np.int8).astype(np.float32)
        products = (codes @ (self.steps * targets)[:, :, None])[:, :, 0]
        squares = np.square(codes, out=codes) @ np.square(self.steps) + _squares(targets)[:, None]
        return squares - products - products, error * (squares + (_squares(self.middles) + UNDERFLOW))
