"""The values of a CSV or TSV file, which pandas parses."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from warpbook.datasets.cells import GROUPED, MISSING, NUMBER, TRUTHS, WHOLE, list_items, ungrouped
from warpbook.datasets.columns import LISTS, TEXT, TRUTH_VALUES, chosen_columns, table_arrays
from warpbook.datasets.layout import ENCODING, Table, lay_out
from warpbook.datasets.stored import BLOCK_VALUES, Options, Stored, quoted
from warpbook.runtime.arrays import Array

TOTAL = re.compile(r"\s*((grand )?totals?:?|sum|average|mean)\s*", re.IGNORECASE)
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
OTHER_DATE = re.compile(r"(\d\d?([/.-])\d\d?\2\d{4}|\d\d?/\d\d?/\d\d|\d{4}/\d\d?/\d\d?)( .*)?")


def open_table(path: Path, options: Options) -> dict[str, Stored]:
    table = lay_out(path, options)
    if [column.kind for column in table.columns] == [TEXT]:
        raise ValueError(f"line {table.skipped_rows + 1} holds {quoted(table.sample[0][0])}, not a row of numbers")
    return table_arrays(table.columns, options, partial(_column, table), partial(_matrix, table))


def read_columns(path: Path, options: Options, wanted: str | Sequence[str] | None) -> dict[str, Any]:
    table = lay_out(path, options)
    names = [column.name for column in table.columns]
    places = chosen_columns(wanted or names, names)
    frames = [frame[places] for frame in _frames(table, places)]
    return {
        names[place]: _typed(table, place, {line: cell for frame in frames for line, cell in _cells(frame, place)})
        for place in places
    }


def _typed(table: Table, place: int, cells: dict[int, str]) -> list[Any]:
    """Numbers, booleans or times if all cells are such or missing, and otherwise text. A missing value is None."""
    filled = {line: cell for line, cell in cells.items() if not MISSING.fullmatch(cell)}
    values: dict[int, Any] = {line: cell for line, cell in cells.items() if cell}
    if not filled or any(re.match(r"0\d+$", cell) for cell in filled.values()):  # 007 is a name
        pass
    elif all(map(WHOLE.fullmatch, filled.values())):
        values = {line: int(cell) for line, cell in filled.items()}
    elif all(NUMBER.fullmatch(cell) or GROUPED.fullmatch(cell) for cell in filled.values()):
        values = {line: _number(table, cell, line, place) for line, cell in filled.items()}
    elif all(cell.lower() in TRUTHS for cell in filled.values()):
        values = {line: bool(TRUTHS[cell.lower()]) for line, cell in filled.items()}
    elif all(map(ISO_DATE.match, filled.values())):
        with suppress(ValueError):
            values = {line: datetime.fromisoformat(cell) for line, cell in filled.items()}
    elif all(map(OTHER_DATE.fullmatch, filled.values())):  # as text they would compare in the wrong order
        line, cell = next(iter(filled.items()))
        _refuse(table, cell, line, place, "is a date whose order is unknown; write dates as 2024-12-31")
    return [values.get(line) for line in cells]


def _frames(table: Table, as_text: Sequence[int] = ()) -> Iterator[Any]:
    """The rows that are not blank, in blocks, indexed by line number. An empty cell is NaN."""
    import pandas as pd

    width = len(table.columns)
    values_per_row = width + sum(column.list_length for column in table.columns)
    with warnings.catch_warnings(action="ignore"):  # newer versions keep every digit unasked, and deprecate asking
        frames = pd.read_csv(
            table.path,
            sep=table.separator,
            decimal="," if table.grouping_mark == "." else ".",
            quoting=table.quoting,
            encoding=ENCODING,
            skiprows=table.skipped_rows,
            names=range(table.cells_per_line + 1),  # one more, to catch a row that is too long
            index_col=False,
            dtype=dict.fromkeys(as_text, str) or None,
            keep_default_na=False,
            na_values=[""],
            skipinitialspace=True,
            skip_blank_lines=False,
            low_memory=False,
            float_precision="round_trip",
            chunksize=max(1, BLOCK_VALUES // values_per_row),
        )
    with frames:
        for frame in frames:
            frame = frame.copy()  # joins the columns of each type, without which a wide table is slow
            frame.index += table.skipped_rows + 1
            empty = (frame.isna() | frame.eq("")).to_numpy()  # beside integers beyond int64, blanks stay text
            if len(too_long := frame.index[np.flatnonzero(~empty[:, width:].all(axis=1))]):
                raise ValueError(f"it is ragged: line {too_long[0]} has more than {width} values")
            if not empty.all():
                yield frame[~empty.all(axis=1)]


def _cells(frame: Any, place: int) -> Iterator[tuple[int, str]]:
    return ((line, str(cell).strip()) for line, cell in frame[place].astype(object).fillna("").items())


def _matrix(table: Table, places: list[int]) -> Iterator[Array]:
    labels = sorted(set(range(len(table.columns))).difference(places))
    # One word all the way down the sample may stand for a missing value, with numbers still to come.
    constant = [place for place in labels if table.options.columns is None and len(set(table.sample[place])) == 1]
    doubtful = [place for place in constant if not NUMBER.fullmatch(table.sample[place][0])]
    sums, count, checked = np.zeros(len(places)), 0, set[int]()
    for frame in _frames(table):
        for place in doubtful:
            if any(NUMBER.fullmatch(str(cell)) for cell in frame[place].dropna().unique()):
                _refuse(table, table.sample[place][0], table.skipped_rows + 1, place)
        cells, values = frame[places], np.empty((len(frame), len(places)))
        parsed = np.array([kind.kind in "iuf" for kind in cells.dtypes]) & cells.notna().all().to_numpy()
        values[:, parsed] = cells.loc[:, parsed].to_numpy(np.float64)
        for column in np.flatnonzero(~parsed):  # NaN, a truth value, or something that is no number at all
            place = places[column]
            values[:, column] = [_number(table, cell, line, place) for line, cell in _cells(frame, place)]
        if large := set(np.array(places)[(np.abs(values) >= 2**53).any(axis=0)].tolist()) - checked:
            _require_every_digit(table, sorted(large))
            checked |= large
        with np.errstate(all="ignore"):
            sums, count = sums + values.sum(axis=0), count + len(values)
        yield values
    is_sum = count > 2 and values[-1].any() and np.allclose(values[-1], sums / 2, rtol=1e-4, atol=0)
    if labels and (is_sum or any(TOTAL.fullmatch(str(cell)) for cell in frame.iloc[-1, labels])):
        table.options.refuse_if_strict(f"its last row, on line {frame.index[-1]}, looks like a total of the others")


def _require_every_digit(table: Table, places: list[int]) -> None:
    for frame in _frames(table, places):
        for place in places:
            for line, cell in _cells(frame, place):
                if WHOLE.fullmatch(cell) and int(cell) != float(cell):
                    _refuse(table, cell, line, place, "has more digits than float64; name= reads it exactly")


def _number(table: Table, cell: str, line: int, place: int) -> float:
    cell = ungrouped(cell, table.grouping_mark) if table.options.decimal else cell
    if NUMBER.fullmatch(cell) and table.grouping_mark not in cell:
        return float(cell.replace(",", "."))
    if cell.lower() in TRUTHS and table.columns[place].kind == TRUTH_VALUES:
        return TRUTHS[cell.lower()]
    _refuse(table, cell, line, place)


def _refuse(table: Table, cell: str, line: int, place: int, problem: str = "") -> NoReturn:
    name = quoted(table.columns[place].name)
    remedy = "mend it, or pass columns= to leave the column out"
    if line == table.skipped_rows + 1 and not table.has_header:
        remedy = "pass header=True if that line holds names, or columns= to leave the column out"
    if GROUPED.fullmatch(cell) or NUMBER.fullmatch(cell):
        remedy = "decimal='.' or ',' lets the other mark group thousands"
    if not cell:
        raise ValueError(f"line {line} has no value in column {name}, so it is incomplete or cut off; {remedy}")
    problem = problem or f"is {'a missing value' if MISSING.fullmatch(cell) else 'not a plain number'}; {remedy}"
    raise ValueError(f"line {line} has {quoted(cell)} in column {name}, which {problem}")


def _column(table: Table, place: int) -> Iterator[Array]:
    if table.columns[place].kind == LISTS:
        for frame in _frames(table, [place]):
            yield np.array([_list(table, cell, line, place) for line, cell in _cells(frame, place)])
    else:
        yield _exact_values(table, place)


def _list(table: Table, cell: str, line: int, place: int) -> Array:
    try:
        values = np.array(list_items(cell) or [""], np.float64)
    except ValueError:
        _refuse(table, cell, line, place, "was shortened in print" if "..." in cell else "is not a list of numbers")
    if len(values) != (width := table.columns[place].list_length):
        raise ValueError(f"it is ragged: line {line} has {len(values)} values, and the first row has {width}")
    return values


def _exact_values(table: Table, place: int) -> Array:
    """One column in the narrowest of int64, uint64, float64 and text that keeps every value, so it is read whole."""
    by_line = {line: cell for frame in _frames(table, [place]) for line, cell in _cells(frame, place)}
    filled = [cell for cell in by_line.values() if cell]
    spellings = (NUMBER, GROUPED) if table.options.decimal else (NUMBER,)
    are_numbers = (any(kind.fullmatch(cell) for kind in spellings) and not re.match(r"0\d", cell) for cell in filled)
    if filled and all(are_numbers):  # 007 is a name
        if not all(map(WHOLE.fullmatch, by_line.values())):
            return np.array([_number(table, cell, line, place) for line, cell in by_line.items()])
        for dtype in (np.int64, np.uint64):
            with suppress(OverflowError):
                return np.array([int(cell) for cell in filled], dtype)
    return np.array(list(by_line.values()))
