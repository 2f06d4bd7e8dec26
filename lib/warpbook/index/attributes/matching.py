"""Works out which rows satisfy conditions, on whichever device their columns lie.

Conditions of one shape become tests together, a list of values at a time, and a GPU judges all in one launch.
"""

import math
import operator
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpbook.index.attributes.columns import MISSING, NANOSECONDS, Column, float_codes
from warpbook.index.attributes.conditions import Combination, Comparison, Condition, Shape, Value, time_in_text
from warpbook.index.attributes.table import Table
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.streaming import upload
from warpbook.search.filters import IdSet, Listed, Marked, is_among, sorted_id_set, spans_on

LOWEST, HIGHEST = MISSING + 1, 2**63 - 1
ORDERS = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}
FEW_KEYS = 1024  # are listed, however small the table
MATCH = Path(__file__).parent / "kernels" / "match.cu"
SATISFIED, FAILED, STEP, FEW_STEPS, WORDS, CONDITIONS = -1, -2, struct.Struct("5q2i"), 8, 8, 32  # as in match.cu

Wanted = tuple[Condition | None, IdSet | None]  # the rows that satisfy it and have one of the ids, where each is given


class _Test(NamedTuple):
    """For each of some conditions, the lowest and highest code that pass it; or else the set of those that do."""

    codes: Array  # by key
    lowest: Sequence[int] = ()
    highest: Sequence[int] = ()
    sets: list[IdSet] | None = None


class _Tests(NamedTuple):
    operator: str  # "$and", "$or", or "$not" of a single part
    parts: list["_Test | _Tests"]


def marked(card: Card | None, table: Table, condition: Condition | None, ids: IdSet | None) -> Marked:
    """The keys of the rows that are `Wanted`. It does not wait for the card."""
    tests = _tests_for([(condition, ids)], table)
    if card is None:
        return Marked(np.packbits(_passed_all(tests, 0, table.ids != -1), bitorder="little"))
    return Marked(_marks_on_card(card, table, [([0], tests)], 1))


def most_listed(table: Table) -> int:
    """Keys. Beyond so many, their marks take less room."""
    return max(len(table.ids) // 64, min(len(table.ids), FEW_KEYS))


def bytes_for_each(table: Table) -> int:
    return 8 * most_listed(table) + 4 * _words(table)


def sets_of_each(card: Card | None, table: Table, wanted: Sequence[Wanted]) -> list[IdSet]:
    """The keys of each: `Listed` if they are few, and otherwise `Marked`."""
    shapes, by_shape = [(condition and condition[0], ids is None) for condition, ids in wanted], defaultdict(list)
    if shapes.count(shapes[0]) == len(shapes):  # which is far quicker than hashing them
        by_shape[shapes[0]] = list(range(len(shapes)))
    else:
        for number, shape in enumerate(shapes):
            by_shape[shape].append(number)
    groups = [(numbers, _tests_for([wanted[n] for n in numbers], table)) for numbers in by_shape.values()]
    most, words = most_listed(table), _words(table)
    if card is None:
        found = dict(_sets_on_host(groups, table.ids != -1, most))
        return [found[number] for number in range(len(wanted))]
    marks = _marks_on_card(card, table, groups, len(wanted)).reshape(len(wanted), -1)
    counts, lists = cp.empty(len(wanted), np.int64), cp.empty(len(wanted) * most, np.int64)
    kernel(card, MATCH, "list_marks")(len(wanted), marks, words, most, counts, lists)
    sets = list[IdSet](Listed.parts_of(lists, most * np.arange(len(wanted)), counts))
    for number in [number for number, keys in enumerate(sets) if keys._count > most]:
        sets[number] = Marked(marks[number], len(sets[number]))
    return sets


def _sets_on_host(groups: list[tuple[list[int], _Tests]], has_row: Array, most: int) -> Iterator[tuple[int, IdSet]]:
    for numbers, tests in groups:
        for place, number in enumerate(numbers):
            if (count := np.count_nonzero(passed := _passed_all(tests, place, has_row.copy()))) <= most:
                yield number, Listed(np.flatnonzero(passed), 0, int(count))
            else:
                yield number, Marked(np.packbits(passed, bitorder="little"), int(count))


def _tests_for(wanted: list[Any], table: Table) -> _Tests:
    """Of conditions with one shape. Every comparison is looked at, so every mistake is found whatever the rows are."""
    (first, ids), parts = wanted[0], list[_Test | _Tests]()
    if first is not None:
        parts.append(_in_codes(first[0], list(zip(*[each[0][1] for each in wanted], strict=True)), table))
    if ids is not None:
        parts.append(_Test(table.ids, sets=[each[1] for each in wanted]))
    return _Tests("$and", parts)


def _in_codes(shape: Shape, operands: list[Any], table: Table) -> _Test | _Tests:
    """`operands` has, for each comparison, that of each condition."""
    if isinstance(shape, Combination):
        return _Tests(shape.operator, [_in_codes(part, operands, table) for part in shape.parts])
    column, own = column_named(shape.name, table.columns), operands[shape.place]
    if shape.operator in ("$in", "$nin") or (shape.operator in ORDERS and column.kind.dtype == "str"):
        sets = {each: sorted_id_set(_listed_codes(shape, each, column)) for each in set(own)}
        test = _Test(column.codes, sets=[sets[each] for each in own])
    else:
        test = _Test(column.codes, *_spans(shape, own, column))
    if shape.operator in ("$ne", "$nin"):
        return _Tests("$and", [_Test(column.codes, [LOWEST] * len(own), [HIGHEST] * len(own)), _Tests("$not", [test])])
    return test


def _passed(tests: _Test | _Tests, place: int) -> Array:
    """Booleans by key, for the condition at this place."""
    if isinstance(tests, _Tests):
        if tests.operator == "$not":
            return ~_passed(tests.parts[0], place)
        if tests.operator == "$or":
            return reduce(operator.ior, (_passed(part, place) for part in tests.parts))
        return _passed_all(tests, place, None)
    if tests.sets:
        return is_among(tests.codes, tests.sets[place].ids)
    codes, lowest, highest = tests.codes, tests.lowest[place], tests.highest[place]
    return codes == lowest if lowest == highest else (codes >= lowest) & (codes <= highest)


def _passed_all(tests: _Tests, place: int, passed: Array | None) -> Array:
    """It strikes from `passed` the rows that fail any part."""
    for part in tests.parts:
        if passed is None:
            passed = _passed(part, place)
        elif isinstance(part, _Test) and part.sets:  # a look-up is slow, so only for the rows that are left
            passed[passed] = is_among(part.codes[passed], part.sets[place].ids)
        else:
            passed &= _passed(part, place)
    return passed


def _words(table: Table) -> int:
    """Of one condition's marks on a card."""
    return WORDS * ceil_div(len(table.ids), WORDS * WARP)


def _marks_on_card(card: Card, table: Table, groups: list[tuple[list[int], _Tests]], count: int) -> Array:
    """The bytes of each condition's marks in turn. A group has the numbers of some conditions, and their tests."""
    steps, firsts = list[bytes](), [0] * count
    for members, tests in groups:
        own = _laid_out(card, tests, steps, repeat(SATISFIED), repeat(FAILED))
        for number, first in zip(members, own, strict=False):
            firsts[number] = first
    few, many, words = b"".join(steps), None, _words(table)
    if count > 1 or len(steps) > FEW_STEPS:
        few, many = b"", upload(np.frombuffer(few + struct.pack(f"{count}i", *firsts), np.uint8))
    marks = cp.empty(4 * words * count, np.uint8)
    at = 0 if many is None else many.data.ptr
    numbers = at, at and at + STEP.size * len(steps), firsts[0], count, table.ids.data.ptr, len(table.ids), words
    arguments = few.ljust(FEW_STEPS * STEP.size, b"\0") + struct.pack("8q", *numbers, marks.data.ptr)
    grid = ceil_div(words // WORDS, 256 // WARP), ceil_div(count, CONDITIONS)
    kernel(card, MATCH, "match_rows")(grid, arguments)
    return marks


def _laid_out(card: Card, tests: _Test | _Tests, steps: list[bytes], if_passed: Any, if_failed: Any) -> Any:
    """Adds steps that lead to those given for each condition, and gives the step at which each begins."""
    if isinstance(tests, _Tests):
        if tests.operator == "$not":
            return _laid_out(card, tests.parts[0], steps, if_failed, if_passed)
        firsts = if_passed
        for part in reversed(tests.parts):
            firsts = _laid_out(card, part, steps, if_passed, if_failed)
            if_passed, if_failed = (firsts, if_failed) if tests.operator == "$and" else (if_passed, firsts)
        return firsts
    start, codes = len(steps), repeat(tests.codes.data.ptr)
    if tests.sets:  # no code lies in this span, which serves for an empty set that has no address
        test: Any = repeat(1), repeat(0), *zip(*spans_on(tests.sets, card.index), strict=True)
    else:
        test = tests.lowest, tests.highest, repeat(0), repeat(0)
    steps += map(STEP.pack, codes, *test, if_passed, if_failed)
    return range(start, len(steps))


def column_named(name: str, columns: Mapping[str, Column]) -> Column:
    if name not in columns:
        known = ", ".join(map(repr, columns))
        raise ValueError(f"where names {name!r:.80}, which is not an attribute of the index; it has {known}")
    return columns[name]


def no_attributes() -> ValueError:
    return ValueError("where is given, but the index has no attributes; pass attributes= to add() or set_attributes()")


def _listed_codes(comparison: Comparison, operand: Any, column: Column) -> Array:
    """The ascending codes of the values that it lists, or of the strings that come before or after its one."""
    if holds := ORDERS.get(comparison.operator):
        value = _comparable(comparison.name, operand, column)
        return np.array([code for code, word in enumerate(column.words.by_code) if holds(word, value)], np.int64)
    return np.array(
        sorted({low for low, high in zip(*_spans(comparison, operand, column), strict=True) if low == high}), np.int64
    )


def _spans(comparison: Comparison, values: Sequence[Value], column: Column) -> tuple[list[int], list[int]]:
    """The lowest and highest code that are equal to each value, or in the comparison's order with it."""
    (name, test, _), dtype, family = comparison, column.kind.dtype, column.kind.family
    if dtype == "null":
        return [1] * len(values), [0] * len(values)
    plain = [value[1] if value[0] == family else _comparable(name, value, column) for value in values]
    if dtype == "str":
        return list(map(column.words.codes.get, plain, repeat(0))), list(map(column.words.codes.get, plain, repeat(-1)))
    lows, highs = [], []
    for value in plain:
        low, high = _bounds(value, dtype)
        if test in ORDERS:
            low, high = (
                (LOWEST, low - 1 if test == "$lt" else high)
                if test in ("$lt", "$lte")
                else (high + 1 if test == "$gt" else low, HIGHEST)
            )
        low, high = low if low > LOWEST else LOWEST, high if high < HIGHEST else HIGHEST
        lows.append(low if low <= high else 1)
        highs.append(high if low <= high else 0)
    return lows, highs


def _comparable(name: str, value: Value, column: Column) -> Any:
    if value[0] == "strings" and column.kind.dtype in NANOSECONDS:  # JSON has no other way to spell a time
        with suppress(ValueError):
            value = time_in_text(value[1])
    family, plain = value
    if family != column.kind.family:
        given = ("" if family.startswith("times") else f"{plain!r:.80}, ") + f"one of the {family}"
        raise TypeError(f"where compares {name!r}, which holds {column.kind.family}, with {given}")
    return plain


def _bounds(value: Any, dtype: str) -> tuple[int, int]:
    """The first code at or above `value`, and the last at or below it. They are equal if a column can hold it."""
    if dtype in NANOSECONDS:
        return -(-value // NANOSECONDS[dtype]), value // NANOSECONDS[dtype]
    if not dtype.startswith("float"):
        value = min(max(value, -(2**64)), 2**64)
        return math.ceil(value), math.floor(value)
    if isinstance(value, float) and abs(value) <= float(np.finfo(dtype).max):
        value = float(np.array(value, dtype))  # as NumPy compares, so that 0.1 finds the rows that were given 0.1
    try:
        nearest = float(value)
    except OverflowError:
        nearest = math.inf if value > 0 else -math.inf
    code = int(float_codes(nearest))
    return code + (nearest < value), code - (nearest > value)
