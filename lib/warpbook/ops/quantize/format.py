"""The packed row: its codes, filling each byte from the low bits up, then its scale and its bias."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.arrays import Array
from warpbook.runtime.checks import one_of, whole_number


class Format(NamedTuple):
    bits: int
    scale_dtype: np.dtype[Any]

    @property
    def trailer_bytes(self) -> int:
        return 2 * self.scale_dtype.itemsize

    @property
    def top_code(self) -> int:
        return (1 << self.bits) - 1

    def code_bytes(self, columns: int) -> int:
        return (columns * self.bits + 7) // 8

    def row_bytes(self, columns: int) -> int:
        return self.code_bytes(columns) + self.trailer_bytes

    def __str__(self) -> str:
        return f"bits={self.bits}, scale_dtype='{self.scale_dtype}'"


FLOAT16, FLOAT32 = np.dtype("float16"), np.dtype("float32")
FORMATS = (Format(2, FLOAT16), Format(4, FLOAT16), Format(8, FLOAT16), Format(8, FLOAT32))  # smallest first


def choose_format(bits: int, scale_dtype: DTypeLike | None) -> Format:
    bits = one_of(whole_number(bits, "bits"), "bits", (2, 4, 8))
    widest = FLOAT32 if bits == 8 else FLOAT16
    chosen = Format(bits, widest if scale_dtype is None else np.dtype(_float_type(scale_dtype, "scale_dtype")))
    if chosen not in FORMATS:
        raise ValueError(f"scale_dtype is float32, which only 8 bits can have; with bits={bits} it must be float16")
    return chosen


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
    if packed.ndim == 0 or packed.shape[-1] < format.row_bytes(0 if 0 in packed.shape[:-1] else 1):
        raise ValueError(
            f"{name} has shape {packed.shape}; with {format} a row has at least {format.row_bytes(1)} bytes"
        )
    most: int = (packed.shape[-1] - format.trailer_bytes) * 8 // format.bits
    if columns is None:
        return most
    columns = whole_number(columns, "columns")
    if format.row_bytes(columns) != packed.shape[-1]:
        allowed = most if format.bits == 8 else f"{most - 8 // format.bits + 1} to {most}"
        raise ValueError(f"columns is {columns}; with {format}, rows of {packed.shape[-1]} bytes hold {allowed}")
    return columns
