"""The codecs that store each value by itself: Faiss's IVF-Flat, and its float16 and 8-bit scalar quantizers."""

from abc import abstractmethod
from pathlib import Path

import numpy as np

from warpbook.index.codecs.codec import UNDERFLOW, Codec, StorageError, summing_error
from warpbook.index.files.contents import ScalarCoding
from warpbook.ops.kmeans.gpu_nearest import card_of
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.kernels import WARP, launch

ENCODE = Path(__file__).parent / "kernels" / "encode.cu"
STORAGES = ("float32", "float16", "int8")
RANGE_ROWS = 100_000  # from which 8 bits learn their ranges, as in Faiss. More would only widen them for rare values.
MOST_STRETCH = 2.0**90
STRETCH_LOW_BITS = np.uint32(2**17 - 1)  # are zero, so that a stretch times a code is exact in float32


class ScalarCodec(Codec):
    storage: str

    def __init__(self, origins: Array) -> None:
        super().__init__(origins)
        self.code_size = self.dim * np.dtype(self.storage).itemsize + self.tail_bytes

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

    def _encode_on_gpu(self, name: str, x: Array, labels: Array, bad: Array, *tables: Array) -> Array:
        codes = self.xp.empty((len(x), self.code_size), np.uint8)
        if len(x):
            launch(card_of(x), ENCODE, name, WARP * len(x), x, *x.shape, self.origins, labels, *tables, codes, bad)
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

    @staticmethod
    def require_normal(x: Array) -> None:
        """Below float16's least normal number, values lose their digits and then become zero."""
        if 0 < (largest := max(float(x.max()), -float(x.min()))) < 2.0**-14:
            raise StorageError(
                f"x holds no value above {largest:.2g}, which is too small for float16; "
                "scale it up, or use storage='int8' or 'float32'"
            )

    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        if self.xp is not np:
            return self._encode_on_gpu("encode_float16", x, labels, bad)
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
    """Each dimension's range is cut into 255 steps, and a code stands for the middle of its step.

    A row that leaves the ranges *stretches* them about their middles, for itself alone, so no other row changes.
    Its code ends in that factor as a float32, which is 1 for a row that fits.
    """

    storage, c_name, tail_bytes = "int8", "Int8", 4

    def __init__(self, origins: Array, minimum: Array, range: Array, *, clips: bool = False) -> None:
        """With `clips`, nothing is stretched, as in Faiss."""
        super().__init__(origins)
        self._coding, self.clips = ScalarCoding("int8", np.array(minimum), np.array(range)), clips
        steps = range.astype(np.float64) / 255
        leeway = np.inf if clips else _root_mean_square(steps) / 2  # by which a value is clipped without a stretch
        self._narrow = range < _narrowest_range(range, to_host(origins[:1])) / 2
        # A residual is middle + stretch × step × (code - 128), which is what signed tensor cores need.
        parts = (
            minimum,
            np.where(range == 0, np.inf, range),
            steps,
            minimum + 128.5 * steps,
            minimum - leeway,
            minimum + 255 * steps + leeway,
            np.where(self._narrow, 0, 127.5 * steps),  # stretching for a narrow dimension would blur all the others
        )
        self._tables = self.xp.asarray(np.array(parts, np.float32))
        self._minimum, self._range, self.steps, self.middles, self._lowest, self._highest, self._reach = self._tables

    @classmethod
    def trained(cls, origins: Array, x: Array, labels: Array, *, clips: bool = False) -> "Int8":
        residuals = x - origins[labels]
        lowest, highest = to_host(residuals.min(axis=0)), to_host(residuals.max(axis=0))
        codec = cls(origins, lowest, highest - lowest, clips=clips)
        return codec if clips else codec._with_wide_ranges()

    def clipping(self) -> "Int8":
        return self if self.clips else Int8(self.origins, self.coding.minimum, self.coding.range, clips=True)

    def widened(self) -> "Int8":
        """Only ranges from Faiss or an earlier release can be too narrow."""
        return self._with_wide_ranges() if self._narrow.any() and not self.clips else self

    def _with_wide_ranges(self) -> "Int8":
        minimum, range = self._coding.minimum, self._coding.range
        assert minimum is not None and range is not None
        wide = np.maximum(range, np.float32(_narrowest_range(range, to_host(self.origins[:1]))))
        return Int8(self.origins, minimum - (wide - range) / 2, wide)

    @property
    def nbytes(self) -> int:
        return int(self._tables.nbytes)

    @property
    def coding(self) -> ScalarCoding:
        return self._coding

    def encode(self, x: Array, labels: Array, bad: Array) -> Array:
        if self.xp is not np:
            return self._encode_on_gpu("encode_int8", x, labels, bad, self._tables)
        residuals, stretches = self._subtract_origins(x, labels), np.ones((len(x), 1), np.float32)
        with np.errstate(all="ignore"):  # a row that is not finite is refused afterwards
            outside = (residuals < self._lowest) | (residuals > self._highest)
            far = np.flatnonzero(outside.any(axis=1))
            offsets = residuals[far] - self.middles
            needed = np.where(outside[far], np.abs(offsets) / self._reach, 1).max(axis=1, keepdims=True, initial=1)
            bad |= not (needed <= MOST_STRETCH).all()
            stretches[far] = ((needed.view(np.uint32) + STRETCH_LOW_BITS) & ~STRETCH_LOW_BITS).view(np.float32)
            shares = np.subtract(residuals, self._minimum, out=residuals)
            shares /= self._range
            shares *= np.float32(255)
            stretched = stretches[far, 0] > 1
            far, offsets = far[stretched], offsets[stretched]
            shares[far] = np.rint(offsets / self._range * np.float32(255) / stretches[far]) + 128
            return np.hstack([shares.clip(0, 255, out=shares).astype(np.uint8), stretches.view(np.uint8)])

    def stretches(self, codes: Array) -> Array:
        """With a last axis of one."""
        return np.ascontiguousarray(codes[..., self.dim :]).view(np.float32)

    def _signed(self, codes: Array) -> Array:
        """How many steps each value lies from its middle. float32 holds that exactly."""
        values = (codes[..., : self.dim] ^ np.uint8(128)).view(np.int8).astype(np.float32)
        if ((stretches := self.stretches(codes)) != 1).any():
            values *= stretches
        return values

    def values(self, codes: Array) -> Array:
        values = self._signed(codes)
        values *= self.steps
        values += self.middles
        return values

    def estimate(self, pages: Array, labels: Array, query: Array, inner_product: bool) -> tuple[Array, Array]:
        """Moves the steps and middles to the query's side, which is far less work than decoding every row."""
        origins, error, codes = self.origins[labels], summing_error(self.dim), self._signed(pages)
        if inner_product:
            bases, sizes = (origins + self.middles) @ query, (np.abs(origins) + np.abs(self.middles)) @ np.abs(query)
            sizes = sizes[:, None] + self.stretches(pages)[..., 0] * (128 * self.steps @ np.abs(query) + UNDERFLOW)
            return -(codes @ (self.steps * query)) - bases[:, None], error * sizes
        targets = query - origins - self.middles
        products = (codes @ (self.steps * targets)[:, :, None])[:, :, 0]
        squares = np.square(codes, out=codes) @ np.square(self.steps) + _squares(targets)[:, None]
        underflow = UNDERFLOW * np.square(self.stretches(pages)[..., 0])
        return squares - products - products, error * (squares + (_squares(self.middles) + underflow))


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def _narrowest_range(ranges: Array, origins: Array) -> float:
    """That training gives any dimension, so that one which hardly varied there has room for later rows."""
    return _root_mean_square(ranges) / 4 or max(2.0**-20 * _root_mean_square(origins), 2.0**-60)
