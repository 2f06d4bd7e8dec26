"""A kernel's C++ struct, declared again in Python and filled by field name.

    class Table(Struct, source=KERNELS / "tile.cuh"):
        values: Pointer
        rows: i64

    kernel(card, SOURCE, "pack")(blocks, Table(values=x, rows=len(x)))

The compile test holds the offset, size and type of every field against `source`, so the two cannot drift apart.
"""

import struct
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self, TypeAlias, dataclass_transform

from warpbook.runtime.arrays import Array

# The names of cuda/common.cuh, each with its code in the `struct` module.
i32: TypeAlias = Annotated[int, "i"]
u32: TypeAlias = Annotated[int, "I"]
i64: TypeAlias = Annotated[int, "q"]
u64: TypeAlias = Annotated[int, "Q"]
f32: TypeAlias = Annotated[float, "f"]
f64: TypeAlias = Annotated[float, "d"]
Bool: TypeAlias = Annotated[bool, "?"]
Pointer: TypeAlias = Annotated[Array, "P"]  # a CuPy array, an address, or None


class Field(NamedTuple):
    path: str  # "rows", or "a.rows" for a field of the struct `a`
    code: str
    offset: int


@dataclass_transform(kw_only_default=True)
class Struct:
    """Fields have the types above, or are structs themselves. An instance keeps the arrays that it points to alive."""

    c_source: ClassVar[Path]
    c_name: ClassVar[str]
    c_fields: ClassVar[tuple[Field, ...]]
    c_size: ClassVar[int]
    c_alignment: ClassVar[int]
    _codes: ClassVar[dict[str, str]]  # "" for a struct
    _pack: ClassVar[Callable[..., bytes]]

    def __init_subclass__(cls, *, source: Path, name: str = "") -> None:
        """`name` is the struct's in C++, if that differs; for a template, any one instance such as "Matrix<float>"."""
        cls.c_source, cls.c_name, cls._codes = source, name or cls.__name__, {}
        fields: list[Field] = []
        end = 0
        for field, kind in cls.__annotations__.items():
            if isinstance(kind, type) and issubclass(kind, Struct):
                cls._codes[field], size = "", kind.c_size
                parts = [part._replace(path=f"{field}.{part.path}") for part in kind.c_fields]
            else:
                cls._codes[field] = code = kind.__metadata__[0]
                parts, size = [Field(field, code, 0)], struct.calcsize(code)
            start = end + -end % _alignment(parts)
            fields += [part._replace(offset=start + part.offset) for part in parts]
            end = start + size
        cls.c_fields, cls.c_alignment = tuple(fields), _alignment(fields)
        cls.c_size = end + -end % cls.c_alignment
        layout = ""
        for _, code, offset in fields:
            layout += "x" * (offset - struct.calcsize(layout)) + code
        cls._pack = struct.Struct(layout + "x" * (cls.c_size - struct.calcsize(layout))).pack

    def __init__(self, **fields: Any) -> None:
        if fields.keys() != self._codes.keys():
            raise TypeError(f"{self.c_name} has the fields {list(self._codes)}; it was given {list(fields)}")
        values = []
        for name, code in self._codes.items():
            value = fields[name]
            if not code:
                values += value._values
            elif code == "P" and value.__class__ is not int:
                values.append(0 if value is None else value.data.ptr)
            else:
                values.append(value)
        self.__dict__ = fields
        self._values = values

    def __bytes__(self) -> bytes:
        return type(self)._pack(*self._values)

    def replaced(self, **fields: Any) -> Self:
        return type(self)(**{name: getattr(self, name) for name in self._codes} | fields)

    def filler(self, *paths: str) -> Callable[..., bytes]:
        """A quick function from new values for these fields, with pointers as addresses, to the struct's bytes."""
        own, kept, pack = [field.path for field in self.c_fields], tuple(self._values), type(self)._pack
        places = list(range(len(own)))
        for number, path in enumerate(paths):
            places[own.index(path)] = len(own) + number
        pick = itemgetter(*places)
        return lambda *values: pack(*pick(kept + values))


def _alignment(fields: list[Field]) -> int:
    return max(struct.calcsize(field.code) for field in fields)
