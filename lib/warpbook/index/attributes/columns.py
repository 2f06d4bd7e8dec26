"""One attribute of many rows. Whatever its type, each value is held as an int64 *code*.

Codes of numbers and times ascend with their values, and that of a string is its place in a list of words.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from warpbook.runtime.arrays import Array, to_host

MISSING = -(2**63)
NANOSECONDS = {"datetime64[us]": 1000, "datetime64[ns]": 1}  # in one step of a code
FLOATS = ("float16", "float32", "float64")
FAMILIES = {"bool": "booleans", "str": "strings", **dict.fromkeys(("int64", *FLOATS), "numbers")}


class Kind(NamedTuple):
    dtype: str  # a key of FAMILIES or NANOSECONDS, or "null" while no value has shown the type
    zoned: bool = False  # times that came with a time zone, and are held in UTC

    @property
    def family(self) -> str:
        """Values can be compared, and can share a column, only within a family."""
        if self.dtype in NANOSECONDS:
            return "times with a time zone" if self.zoned else "times without a time zone"
        return FAMILIES.get(self.dtype, "no values")


class Words:
    """It only grows, so every state of an index can share it."""

    def __init__(self, words: Iterable[str] = ()) -> None:
        self.by_code: list[str] = []
        self.codes: dict[str, int] = {}
        self.learn(words)

    def learn(self, words: Iterable[str]) -> list[int]:
        """The code of each word."""
        codes = []
        for word in words:
            if word not in self.codes:
                self.by_code.append(word)
                self.codes[word] = len(self.by_code) - 1
            codes.append(self.codes[word])
        return codes


@dataclass(frozen=True, eq=False)
class Column:
    kind: Kind
    codes: Array
    words: Words = field(default_factory=Words)

    def at(self, places: Array) -> "Column":
        """On the host."""
        return replace(self, codes=to_host(self.codes[places]))

    def values(self) -> Array:
        """As NumPy values. A missing one is NaN or NaT, or else None in an array of objects."""
        codes, dtype = to_host(self.codes), self.kind.dtype
        present = codes != MISSING
        if dtype in NANOSECONDS:
            return codes.view(dtype)
        if dtype.startswith("float"):
            return np.where(present, _floats(codes), np.nan).astype(dtype)
        if dtype in ("bool", "int64") and present.all():
            return codes.astype(dtype)
        values = np.full(len(codes), None)
        if dtype == "str":
            values[present] = [self.words.by_code[code] for code in codes[present].tolist()]
        elif dtype != "null":
            values[present] = codes[present].astype(dtype)
        return values

    def converted(self, kind: Kind) -> "Column | None":
        """The same values as another kind, or None if that would change any."""
        if kind == self.kind:
            return self
        codes = to_host(self.codes).copy()
        if (present := codes != MISSING).any():
            if kind.family != self.kind.family:
                return None
            changed = _recoded(codes[present], self.kind.dtype, kind.dtype)
            if (changed == MISSING).any() or (_recoded(changed, kind.dtype, self.kind.dtype) != codes[present]).any():
                return None
            codes[present] = changed
        return Column(kind, codes)

    def in_words(self, words: Words) -> "Column":
        """With the codes of these `words`, which learn those of its strings that they lack."""
        if self.kind.dtype != "str":
            return self
        used, places = np.unique(to_host(self.codes), return_inverse=True)
        present = used != MISSING
        used[present] = words.learn(self.words.by_code[code] for code in used[present].tolist())
        return Column(self.kind, used[places], words)


def in_one_kind(name: str, held: Column, given: Column) -> tuple[Column, Column]:
    """Both columns in a kind that holds all their values exactly. `held` stays as it is where it can."""
    if held.kind.dtype != "null" and given.kind.dtype != "null" and given.kind.family != held.kind.family:
        raise TypeError(f"the attribute {name!r} is given {given.kind.family}; it holds {held.kind.family}")
    kinds = [given.kind] if held.kind.dtype == "null" else [held.kind, given.kind, Kind("float64")]
    for kind in kinds:
        if (new := given.converted(kind)) is not None and (old := held.converted(kind)) is not None:
            return old, new.in_words(old.words)
    raise ValueError(
        f"the attribute {name!r} holds {held.kind.dtype} and is given {given.kind.dtype}, and no type holds the "
        f"values of both exactly; give them as {held.kind.dtype}"
    )


def as_written(values: Any) -> Any:
    """Floats as float64, by the digits that they print with, so that a float32 0.1 still equals 0.1."""
    wide = np.array(values, np.float64)
    if values.itemsize < 8:
        fractions = wide != np.trunc(wide)
        wide[fractions] = np.asarray(values)[fractions].astype(str).astype(np.float64)
    return wide


def float_codes(values: Any) -> Array:
    """Both zeros have the code 0, and NaN is missing."""
    wide = np.asarray(values, np.float64)
    magnitudes = np.abs(wide).view(np.int64)
    return np.where(np.isnan(wide), MISSING, np.where(wide < 0, -magnitudes, magnitudes))


def _floats(codes: Array) -> Array:
    return np.copysign(np.abs(codes).view(np.float64), codes)


def _recoded(codes: Array, old: str, new: str) -> Array:
    """It may round or overflow."""
    if old in NANOSECONDS:
        return codes * 1000 if NANOSECONDS[new] < NANOSECONDS[old] else codes // 1000
    with np.errstate(over="ignore", invalid="ignore"):
        values = (codes if old == "int64" else as_written(_floats(codes).astype(old))).astype(new)
    return values if new == "int64" else float_codes(values)
