"""How Faiss's objects behave, whatever they are: its errors, its strict attributes, its arrays and its vectors."""

import difflib
import re
import secrets
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, as_output, is_cupy, is_torch, to_host
from warpbook.runtime.call import Call

METRIC_INNER_PRODUCT, METRIC_L2 = 0, 1
METRIC_NAMES = {METRIC_INNER_PRODUCT: "inner_product", METRIC_L2: "l2"}
FARTHEST = {METRIC_INNER_PRODUCT: np.finfo(np.float32).min, METRIC_L2: np.finfo(np.float32).max}  # beside the id -1
NO_GRAPHS = "warpbook.build_index, which chooses and tunes an index for the recall that you ask for"


def not_offered(what: str, nearest: str) -> str:
    return f"{what} is not offered by warpbook.faiss; the nearest is {nearest}"


def refusal(what: str, nearest: str) -> NotImplementedError:
    """A kind of RuntimeError, which is what Faiss raises."""
    return NotImplementedError(not_offered(what, nearest))


def unknown_name(owner: str, name: str, names: Iterable[str], advice: Mapping[str, str]) -> AttributeError:
    """Its advice is that of the first pattern in `advice` to match, or else a like name, or else where to look."""
    public = [known for known in names if not known.startswith("_")]
    nearest = [text.format(name=name) for pattern, text in advice.items() if re.search(pattern, name)]
    # Faiss names a variant by adding to the name of the plain thing.
    stems = [known for known in public if name.startswith(known if 2 * len(known) > len(name) else f"{known}_")]
    nearest += sorted(stems, key=len, reverse=True) + difflib.get_close_matches(name, public, 1, 0.75)
    if not nearest:
        return AttributeError(f"{owner}.{name} is not offered by warpbook.faiss; help({owner}) lists what is")
    return AttributeError(not_offered(f"{owner}.{name}", nearest[0]))


def as_seed(seed: int) -> int:
    """A negative one means any."""
    return seed if seed >= 0 else secrets.randbits(31)


def metric_name(metric: int) -> str:
    if metric not in METRIC_NAMES:
        raise refusal(f"metric {metric!r}", "METRIC_L2 or METRIC_INNER_PRODUCT")
    return METRIC_NAMES[metric]


class _RuntimeErrors:
    """Inside it, warpbook's refusals become the RuntimeError that Faiss programs catch. A class, for speed."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ValueError | IndexError | OSError) and not isinstance(error, MemoryError):
            raise RuntimeError(str(error)) from error


runtime_errors = _RuntimeErrors()


class _StrictClass(type):
    """For constants that are read from a class, such as `ScalarQuantizer.QT_4bit`."""

    def __getattr__(cls, name: str) -> Any:
        raise _unknown(cls, name, dir(cls))


def _unknown(kind: Any, name: str, known: Iterable[str]) -> AttributeError:
    if name[0] == "_":
        return AttributeError(name)
    return unknown_name(f"faiss.{kind.__name__}", name, known, kind._advice)


class Strict(metaclass=_StrictClass):
    """Refuses an attribute that its class does not have, since setting one would silently do nothing."""

    _advice: ClassVar[Mapping[str, str]] = {}  # for names that Faiss has, by a pattern

    # Programs use these to say who frees a C++ object, as in `quantizer.this.disown()`. Here Python always does.
    thisown = True
    this = SimpleNamespace(own=lambda *_: True, disown=lambda: None, acquire=lambda: None)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name[0] == "_" or name in vars(self) or hasattr(type(self), name)):
            self.__getattr__(name)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        raise _unknown(type(self), name, dir(self))

    def _declare(self, **attributes: Any) -> None:
        """Makes new attributes."""
        vars(self).update(attributes)


class DefaultOnly:
    """A setting that would change results, and is offered only at Faiss's default."""

    def __init__(self, value: Any, nearest: str | None = None) -> None:
        self.value, self.nearest = value, nearest

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Any:
        return self.value

    def __set__(self, instance: object, value: Any) -> None:
        if value != self.value:
            raise refusal(f"{self.name} = {value!r}", self.nearest or f"{self.name} = {self.value!r}")


class SetOnce:
    """An attribute that the constructor settles."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: object, value: Any) -> None:
        if vars(instance).setdefault(self.name, value) != value:
            raise refusal(f"changing {self.name}", f"a new {type(instance).__name__}")


def set_once() -> Any:
    """Without a `__get__`, reading it is as quick as any attribute."""
    return SetOnce()


def as_placed(x: ArrayLike, name: str) -> Array:
    """A tensor or a CuPy array stays where it is, so the caller must be `keeps_kind`."""
    return as_array(x, name) if is_torch(x) or is_cupy(x) else np.asarray(x)


def as_placed_rows(x: ArrayLike, d: int | None, name: str = "x") -> Array:
    return as_rows(as_placed(x, name), d, name)


def as_rows(x: ArrayLike, d: int | None, name: str = "x") -> Array:
    rows = array_module(x).ascontiguousarray(x, np.float32)
    if rows.ndim != 2:
        raise ValueError(f"{name} has shape {rows.shape}; it must be n × d")
    if d is not None and rows.shape[1] != d:
        raise AssertionError(f"{name} has {rows.shape[1]} values in each row; it must have d = {d}")
    return rows


def as_ids(ids: ArrayLike, rows: int | None = None) -> Array:
    values = np.asarray(ids.cpu() if is_torch(ids) else to_host(ids))
    if values.ndim != 1 or rows not in (None, len(values)):
        raise AssertionError(f"ids has shape {values.shape}; it must be ({'n' if rows is None else rows},)")
    if values.dtype.kind == "f" and not (exact := np.abs(values) < 2 ** (np.finfo(values.dtype).nmant + 1)).all():
        raise TypeError(f"ids holds {values[~exact][0]} as {values.dtype}, which is no exact id; ids must be int64")
    return values.astype(np.int64)


def into_output(result: Array, out: Array | None, name: str) -> Array:
    """The result, in the caller's array if there is one."""
    if out is None:
        return result
    with Call("cpu", result, out) as call:
        result, view = as_array(result, "the result"), as_output(out, name)
        if view.shape != result.shape:
            raise AssertionError(f"{name} has shape {view.shape}; it must be {result.shape}")
        if view.dtype != result.dtype:
            raise TypeError(f"{name} holds {view.dtype}; it must hold {result.dtype}")
        return call.result(result, out)


class Vector(Strict):
    """Stands for a C++ vector of numbers, such as `index.id_map`. `vector_to_array` reads it."""

    def __init__(self, values: ArrayLike, dtype: DTypeLike, *, copy_of: str | None = None) -> None:
        self._room, self._copy_of = np.array(values, dtype).reshape(-1), copy_of
        self._size, self._version = len(self._room), object()

    def size(self) -> int:
        return self._size

    def at(self, place: int) -> Any:
        if not 0 <= place < self._size:
            raise RuntimeError(f"place is {place}; the vector has {self._size} values")
        return self._room[place].item()

    def data(self) -> Array:
        values = self._room[: self._size]
        values.flags.writeable = False
        return values

    def swap(self, other: "Vector") -> None:
        mine = self.data()
        self._replace(other.data())
        other._replace(mine)

    def _replace(self, values: Array) -> None:
        if self._copy_of:
            raise refusal(f"changing {self._copy_of} in place", "a new index")
        self._room = np.array(values, self._room.dtype).reshape(-1)
        self._size, self._version = len(self._room), object()

    def _extend(self, values: Array) -> None:
        size = self._size + len(values)
        if size > len(self._room):  # doubling, so that adding row by row takes linear time
            self._room = np.resize(self._room, max(size, 2 * self._size))
        self._room[self._size : size] = values
        vars(self).update(_size=size, _version=object())


class Objects(list[Any]):
    """Stands for a C++ vector of objects, such as `index.chain`."""

    def size(self) -> int:
        return len(self)

    def at(self, place: int) -> Any:
        return self[place]


def vector_to_array(vector: Vector) -> Array:
    """A NumPy copy of a vector such as `index.id_map`.

    >>> index = faiss.index_factory(1, "IDMap,Flat")
    >>> index.add_with_ids(np.ones((2, 1)), np.array([7, 9]))
    >>> faiss.vector_to_array(index.id_map).tolist()
    [7, 9]
    """
    return vector.data().copy()


def copy_array_to_vector(array: Array, vector: Vector) -> None:
    """Makes `vector` hold the values of the 1-D `array`, which has the same type."""
    if array.ndim != 1 or array.dtype != vector.data().dtype:
        raise AssertionError(f"array is {array.dtype} {array.shape}; it must be 1-D and hold {vector.data().dtype}")
    vector._replace(array)


def swig_ptr(array: Array) -> Array:
    """The array itself, for the calls that take a length and a pointer, such as `IDSelectorBatch(n, swig_ptr(ids))`."""
    if not array.flags.c_contiguous:
        raise ValueError("array is not C-contiguous")
    return array


def rev_swig_ptr(pointer: Array, n: int) -> Array:
    """The first `n` values of what Faiss would give as a pointer, such as `index.get_xb()`."""
    return pointer.reshape(-1)[:n]
