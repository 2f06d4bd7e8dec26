"""Row-wise quantization in NumPy, which defines the result: FBGEMM's float32 arithmetic, step by step."""

import numpy as np

from warpbook.ops.quantize.format import FLOAT32, Format
from warpbook.runtime.arrays import Array
from warpbook.runtime.streaming import chunk_slices

BLOCK_VALUES = 1 << 16  # few enough for the temporaries to stay in cache; a multiple of 4, so codes fill whole bytes
SCRATCH_PER_VALUE = 64  # bytes, at most, in all those temporaries


@np.errstate(all="ignore")  # NaN and overflow are found in the scale
def quantize(x: Array, out: Array, format: Format, bfloat16: bool) -> bool:
    """Packs a block of rows into `out`, and says whether it met a row that the format cannot hold."""
    low, high = row_ranges(x, bfloat16)
    scale, bias, inverse = encoding(low, high, format)
    fits = np.isfinite(scale)
    for span in chunk_slices(x.shape[1], BLOCK_VALUES):
        codes = np.rint((_widen(x[:, span], bfloat16) - bias) * inverse).clip(0, 2**format.bits - 1)
        codes[~fits[:, 0]] = 0
        out[:, _bytes_of(span, format)] = _pack(codes.astype(np.uint8), format.bits)
    out[:, -format.trailer_bytes :] = np.where(fits, np.hstack([scale, bias]).view(np.uint8), nan_trailer(format))
    return not fits.all()


@np.errstate(all="ignore")
def row_ranges(x: Array, bfloat16: bool) -> tuple[Array, Array]:
    """Each row's least and greatest value, as columns. As on a GPU, −0 is less than +0."""
    low = np.full((len(x), 1), np.inf, np.float32)
    high, negative = -low, np.zeros(low.shape, bool)
    for span in chunk_slices(x.shape[1], BLOCK_VALUES):
        values = _widen(x[:, span], bfloat16)
        low = np.minimum(low, values.min(axis=1, keepdims=True))
        high = np.maximum(high, values.max(axis=1, keepdims=True))
        negative |= np.signbit(values).any(axis=1, keepdims=True)
    return np.where(negative, -abs(low), low), high


@np.errstate(all="ignore")
def encoding(low: Array, high: Array, format: Format) -> tuple[Array, Array, Array]:
    """The scale and bias to store, and the factor that turns value − bias into a code.

    The scale is finite exactly when the format can hold the row.
    """
    top_code = np.float32(2**format.bits - 1)
    bias = low.astype(format.scale_dtype)
    extent = high - bias + np.float32(0)  # a row of zeros has the extent +0, whatever their signs
    scale = (extent / top_code).astype(format.scale_dtype)
    if format.scale_dtype == FLOAT32:
        return scale, bias, top_code / (extent + np.float32(1e-8))
    scale[scale == 0] = 1
    return scale, bias, 1 / scale.astype(np.float32)


@np.errstate(all="ignore")  # any bytes may be decoded, and float16 may overflow
def dequantize(packed: Array, out: Array, format: Format) -> None:
    """Decodes a block of rows into `out`."""
    trailer = np.ascontiguousarray(packed[:, -format.trailer_bytes :]).view(format.scale_dtype).astype(np.float32)
    scale, bias = trailer[:, :1], trailer[:, 1:]
    for span in chunk_slices(out.shape[1], BLOCK_VALUES):
        codes = _unpack(packed[:, _bytes_of(span, format)], format.bits)[:, : span.stop - span.start]
        # A code times a float16 is exact in float32, so there the plain sum is already rounded only once.
        out[:, span] = (
            _fused_multiply_add(codes, scale, bias) if format.scale_dtype == FLOAT32 else codes * scale + bias
        )


def gather(table: Array, rows: Array, format: Format) -> Array:
    """The chosen packed rows. Where the table has no such row, one that decodes to NaN."""
    missing = (rows < 0) | (rows >= len(table))
    chosen = np.zeros((*rows.shape, table.shape[1]), np.uint8)
    chosen[~missing] = table[rows[~missing]]
    chosen[missing, -format.trailer_bytes :] = nan_trailer(format)
    return chosen


def nan_trailer(format: Format) -> Array:
    return np.full(2, np.nan, format.scale_dtype).view(np.uint8)


def _widen(values: Array, bfloat16: bool) -> Array:
    return (values.astype(np.uint32) << 16).view(np.float32) if bfloat16 else values.astype(np.float32, copy=False)


def _bytes_of(span: slice, format: Format) -> slice:
    return slice(format.code_bytes(span.start), format.code_bytes(span.stop))


def _pack(codes: Array, bits: int) -> Array:
    per_byte = 8 // bits
    packed = codes[:, ::per_byte].copy()
    for place in range(1, per_byte):
        later = codes[:, place::per_byte]
        packed[:, : later.shape[1]] |= later << place * bits
    return packed


def _unpack(packed: Array, bits: int) -> Array:
    places = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(places, axis=-1).reshape(len(packed), -1)


def _fused_multiply_add(codes: Array, scale: Array, bias: Array) -> Array:
    """codes × scale + bias, rounded once to float32.

    The product is exact in float64, but the sum may not be, and rounding twice can break a tie the wrong way.
    So an inexact sum is rounded to odd, which can never be a tie (Boldo and Melquiond, 2008).
    """
    product = codes * scale.astype(np.float64)
    total = product + bias
    bias_part = total - product
    error = (product - (total - bias_part)) + (bias - bias_part)  # Knuth's two-sum: exactly what `total` lost
    inexact = np.nonzero(abs(error) > 0)
    rounded = total[inexact]
    other_side = np.nextafter(rounded, np.copysign(np.inf, error[inexact]))
    total[inexact] = np.where(rounded.view(np.int64) & 1, rounded, other_side)
    return total.astype(np.float32)
