"""The packed row: its codes, filling each byte from the low bits up, then its scale and its bias."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.checks import one_of, whole_number


class Format(NamedTuple):
    bits: int
    scale_dtype: np.dtype[Any]

    @property
    def trailer_bytes(self) -> int:
        return 2 * self.scale_dtype.itemsize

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
    chosen = Format(bits, widest if scale_dtype is None else float_type(scale_dtype, "scale_dtype"))
    if chosen not in FORMATS:
        raise ValueError(f"scale_dtype is float32, which only 8 bits can have; with bits={bits} it must be float16")
    return chosen


def float_type(dtype: Any, name: str) -> np.dtype[Any]:
    """float32 or float16, however NumPy or PyTorch spells it."""
    with suppress(TypeError, ValueError):
        found = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
        if found in (FLOAT32, FLOAT16):
            return found
    raise ValueError(f"{name} is {dtype!r}; it must be float32 or float16")
