"""The packed row: codes that fill each byte from the low bits up, a scale and a bias.

    layout="fused"    codes, scale, bias
    layout="tbe"      scale, bias, codes, and zeros up to a multiple of 16 bytes

The lookups also read rows of plain float16, as a format with 16 bits and without a scale or bias.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.arrays import Array
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.kernels import round_up

LAYOUTS = ("fused", "tbe")
TBE_ALIGNMENT = 16


class Format(NamedTuple):
    bits: int
    scale_dtype: np.dtype[Any]
    layout: str = "fused"

    @property
    def pair_bytes(self) -> int:
        """Of the scale and the bias together."""
        return 0 if self.bits == 16 else 2 * self.scale_dtype.itemsize

    @property
    def code_start(self) -> int:
        return self.pair_bytes if self.layout == "tbe" else 0

    @property
    def pair(self) -> slice:
        """Where in a row the scale and the bias lie."""
        return slice(self.pair_bytes) if self.layout == "tbe" else slice(-self.pair_bytes, None)

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    def code_bytes(self, columns: int) -> int:
        return (columns * self.bits + 7) // 8

    def row_bytes(self, columns: int) -> int:
        return round_up(self.code_bytes(columns) + self.pair_bytes, TBE_ALIGNMENT if self.layout == "tbe" else 1)

    def __str__(self) -> str:
        return f"bits={self.bits}, scale_dtype='{self.scale_dtype}'" + ", layout='tbe'" * (self.layout == "tbe")


FLOAT16, FLOAT32 = np.dtype("float16"), np.dtype("float32")
FORMATS = (Format(2, FLOAT16), Format(4, FLOAT16), Format(8, FLOAT16), Format(8, FLOAT32))  # smallest first


def choose_format(
    bits: int, scale_dtype: DTypeLike | None, layout: str = "fused", allowed_bits: tuple[int, ...] = (2, 4, 8)
) -> Format:
    bits, layout = one_of(whole_number(bits, "bits"), "bits", allowed_bits), one_of(layout, "layout", LAYOUTS)
    widest = FLOAT32 if (bits, layout) == (8, "fused") else FLOAT16
    chosen = widest if scale_dtype is None else np.dtype(_float_type(scale_dtype, "scale_dtype"))
    if chosen.itemsize > widest.itemsize:
        if layout == "tbe":
            raise ValueError("scale_dtype is float32; with layout='tbe' it must be float16")
        raise ValueError(f"scale_dtype is float32, which only 8 bits can have; with bits={bits} it must be float16")
    return Format(bits, chosen, layout)


def result_type(dtype: Any) -> str:
    return _float_type(dtype, "dtype", "bfloat16")


def _float_type(dtype: Any, name: str, *others: str) -> str:
    """The name of float32, float16 or one of the `others`, however NumPy or PyTorch spells it."""
    allowed, spelt = ("float32", "float16", *others), str(dtype).removeprefix("torch.")
    with suppress(TypeError, ValueError):
        if spelt in allowed or (spelt := str(np.dtype(dtype))) in allowed:
            return spelt
    raise ValueError(f"{name} is {dtype!r}; it must be {', '.join(allowed[:-1])} or {allowed[-1]}")


def packed_columns(packed: Array, format: Format, columns: int | None, name: str = "packed") -> int:
    """The width of the rows that `packed` holds: `columns` if that is possible, or by default the widest."""
    if packed.dtype != np.uint8:
        raise TypeError(f"{name} holds {packed.dtype}; it must hold uint8")
    if packed.ndim and format.layout == "tbe":
        return _padded_columns(packed.shape[-1], format, columns, name)
    if packed.ndim == 0 or packed.shape[-1] < format.row_bytes(0 if 0 in packed.shape[:-1] else 1):
        raise ValueError(
            f"{name} has shape {packed.shape}; with {format} a row has at least {format.row_bytes(1)} bytes"
        )
    most: int = (packed.shape[-1] - format.pair_bytes) * 8 // format.bits
    columns = most if columns is None else whole_number(columns, "columns")
    if format.row_bytes(columns) != packed.shape[-1]:
        allowed = most if format.bits >= 8 else f"{most - 8 // format.bits + 1} to {most}"
        raise ValueError(f"columns is {columns}; with {format}, rows of {packed.shape[-1]} bytes hold {allowed}")
    return columns


def _padded_columns(row_bytes: int, format: Format, columns: int | None, name: str) -> int:
    """FBGEMM pads less on a CPU than on a GPU, so any padding up to ours will do."""
    if columns is None:
        raise ValueError(f"{name} has padded rows, which do not show their width; with layout='tbe', give columns")
    columns = whole_number(columns, "columns", at_least=1)
    least, most = format.pair_bytes + format.code_bytes(columns), format.row_bytes(columns)
    if not least <= row_bytes <= most:
        raise ValueError(
            f"columns is {columns}; with {format} they take {least} bytes, or {most} with their padding, "
            f"but the rows of {name} have {row_bytes}"
        )
    return columns
