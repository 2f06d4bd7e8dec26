"""Row-wise quantization in NumPy, which defines the result. The arithmetic is in encoding.py."""

import numpy as np

from warpbook.ops.quantize.clipping import best_encoding
from warpbook.ops.quantize.encoding import SPAN, full_range_encoding, is_plausible, row_ranges, spans, widen
from warpbook.ops.quantize.format import FLOAT32, Format
from warpbook.runtime.arrays import Array

BUFFERED_VALUES = 2048  # NumPy broadcasts through a buffer, which at this size stays in the L1 cache
QUANTIZE_SCRATCH, SEARCH_SCRATCH = 12, 32  # bytes of temporaries for each value, at most
DEQUANTIZE_SCRATCH = {"float16": 16, "float32": 64}  # by the type of the scale


@np.errstate(all="ignore")  # NaN and overflow are found in the scale
def quantize(x: Array, out: Array, format: Format, bfloat16: bool, search: bool) -> bool:
    """Packs rows into `out`, and says whether it met one that the format cannot hold."""
    np.setbufsize(BUFFERED_VALUES)  # until `errstate` ends
    if x.shape[1] <= SPAN:  # widen once, and not in every pass
        x, bfloat16 = widen(x, bfloat16), False
    low, high = row_ranges(x, bfloat16)
    encoding = full_range_encoding(low, high, format)
    bad_rows = ~np.isfinite(encoding.scale[:, 0])
    if search:
        encoding = best_encoding(x, bfloat16, low, high, encoding, format)

    ends = np.concatenate([encoding.steps(low), encoding.steps(high)])  # no other code lies beyond these
    needs_clipping = not 0 <= ends.min() <= ends.max() <= format.top_code
    for span in spans(x):
        values = widen(x[:, span], bfloat16)
        codes = encoding.codes(values, format) if needs_clipping else encoding.steps(values)
        _copy_rows(_pack(codes.astype(np.uint8), format.bits), out[:, _bytes_of(span, format)])
    pairs = np.concatenate([encoding.scale, encoding.bias], axis=1).astype(format.scale_dtype, copy=False)
    _copy_rows(pairs.view(np.uint8), out[:, format.pair])
    if format.layout == "tbe":
        out[:, format.code_start + format.code_bytes(x.shape[1]) :] = 0
    if failed := bool(bad_rows.any()):
        out[bad_rows] = 0
        out[bad_rows, format.pair] = nan_scale_bias(format)
    return failed


@np.errstate(all="ignore")  # any bytes may be decoded
def dequantize(source: Array, out: Array, format: Format, table: Array | None) -> bool:
    """Decodes packed rows, or a column of row numbers in `table`. Says whether it met a row of another format."""
    packed = source if table is None else gather(table, source[:, 0])
    scale, bias = read_scales_and_biases(packed, format)
    for span in spans(out):
        codes = read_codes(packed, span, format)
        # A code times a float16 is exact in float32, so there the plain sum is already rounded only once.
        exact = format.scale_dtype != FLOAT32
        narrow(codes * scale + bias if exact else _fused_multiply_add(codes, scale, bias), out[:, span])
    return not is_plausible(scale, bias, format).all()


def read_scales_and_biases(packed: Array, format: Format) -> tuple[Array, Array]:
    """The scales and the biases, as float32 columns."""
    pairs = np.ascontiguousarray(packed[..., format.pair]).view(format.scale_dtype).astype(np.float32)
    return pairs[..., :1], pairs[..., 1:]


@np.errstate(all="ignore")  # float16 may overflow
def narrow(values: Array, out: Array) -> None:
    """Rounds float32 values into `out`, where uint16 stands for bfloat16."""
    if out.dtype == np.uint16:
        bits = values.view(np.uint32)
        values = np.where(np.isnan(values), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)  # ties go to even
    out[...] = values


def gather(table: Array, rows: Array) -> Array:
    """The chosen packed rows. Where the table has no such row, one that decodes to NaN."""
    missing = (rows < 0) | (rows >= len(table))
    if not missing.any():
        return table[rows]
    chosen = np.full((*rows.shape, table.shape[1]), 0xFF, np.uint8)  # any float with all its bits set is NaN
    chosen[~missing] = table[rows[~missing]]
    return chosen


def nan_scale_bias(format: Format) -> Array:
    return np.full(2, np.nan, format.scale_dtype).view(np.uint8)


def _bytes_of(span: slice, format: Format) -> slice:
    return slice(*(format.code_start + format.code_bytes(column) for column in (span.start, span.stop)))


def _copy_rows(source: Array, out: Array) -> None:
    """NumPy starts a loop for every row of bytes, but only one for a column of opaque items."""
    if out.strides[1] == 1:
        source, out = (x.view(f"V{x.shape[1]}") for x in (source, out))
    out[...] = source


def _pack(codes: Array, bits: int) -> Array:
    """Reads the codes of each byte as one little-endian word, and one product lines them up in its top byte."""
    per_byte = 8 // bits
    if per_byte == 1:
        return codes
    if codes.shape[1] % per_byte:
        codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % per_byte)])
    words, top = codes.view(f"<u{per_byte}"), 8 * (per_byte - 1)
    words *= sum(1 << top - (8 - bits) * place for place in range(per_byte))
    words >>= top
    return words.astype(np.uint8)


def read_codes(packed: Array, span: slice, format: Format) -> Array:
    """The codes of some columns, which start on a whole byte."""
    return _unpack(packed[..., _bytes_of(span, format)], format.bits)[..., : span.stop - span.start]


def _unpack(packed: Array, bits: int) -> Array:
    """Shifted copies of each byte put each of its codes at the bottom of its own byte in a word."""
    per_byte = 8 // bits
    if per_byte == 1:
        return packed
    words = packed.astype(f"<u{per_byte}", order="C")
    if per_byte == 4:
        words |= words << 12
    words |= words << 8 - bits
    return words.view(np.uint8) & (1 << bits) - 1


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
