"""CSV and TSV: which columns make the vectors, and their values, which pandas parses."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from warpbook.datasets.cells import GROUPED, LIST_START, MISSING, NUMBER, TRUTHS, WHOLE, is_label, list_items
from warpbook.datasets.columns import DOUBTFUL_ID_NAME, ID_NAME, VECTOR_NAME, chosen_columns, left_out
from warpbook.datasets.layout import ENCODING, Table, counts_up, lay_out
from warpbook.datasets.stored import BLOCK_VALUES, Options, Stored, quoted, warn
from warpbook.runtime.arrays import Array

BASE64 = re.compile(r"[\w+/-]{8,}={0,2}", re.ASCII)
SUMMARY = re.compile(r"(grand )?totals?:?|sum|average|mean", re.IGNORECASE)
MOST_NOTES = 8  # more numeric columns than this, and than a list beside them has values, may be the vectors
BYTES_PER_VALUE = 20  # of a float64 in print, to tell how many values a cell with a list holds


def open_table(path: Path, options: Options) -> dict[str, Stored]:
    """A column of lists is a matrix. Without one, the numeric columns together are the matrix "vectors"."""
    table = lay_out(path, options)
    lists = [column for column, cells in enumerate(table.sample) if _holds_lists(cells)]
    arrays = {name: Stored(partial(_column, table, column), False) for column, name in enumerate(table.names)}
    arrays |= {table.names[column]: Stored(partial(_lists, table, column), options.columns is None) for column in lists}
    if options.columns is not None:
        chosen = chosen_columns(options.columns, table.names)
        blocks = partial(_lists, table, *chosen) if len(chosen) == 1 and chosen[0] in lists else None
        return arrays | {"vectors": Stored(blocks or partial(_matrix, table, chosen), True)}

    labels = [column for column, cells in enumerate(table.sample) if _holds_labels(cells, column)]
    ids = [column for column, name in enumerate(table.names) if _is_id(table, name)]
    numeric = sorted(set(range(len(table.names))).difference(labels, ids, lists))
    if lists and len(numeric) <= max(MOST_NOTES, *(table.sample[column][0].count(",") for column in lists)):
        return arrays
    if not numeric and len(table.names) == 1:
        cell = quoted(table.sample[0][0])
        raise ValueError(f"line {table.skipped_lines + 1} holds {cell}, which is not a row of numbers")
    matrices = {"vectors": numeric} if numeric else {}
    if len(numeric) > 1 and numeric[0] == 0 and counts_up(table.sample[0]):
        matrices = {"without_index_column": numeric[1:], "with_index_column": numeric}
    for name, chosen in matrices.items():
        arrays[name] = Stored(partial(_inferred_matrix, table, chosen, labels, ids), True)
    return arrays


def _holds_lists(cells: Sequence[str]) -> bool:
    """Printed vectors, as against text that happens to start with a bracket and a number."""
    cell = next((cell for cell in cells if not MISSING.fullmatch(cell)), "")
    if not LIST_START.match(cell):
        return False
    items = list_items(cell)
    return items is not None and any(NUMBER.fullmatch(item.strip()) for item in items[-2:])


def _holds_labels(cells: Sequence[str], column: int) -> bool:
    """Names rather than numbers. Numbers in an odd spelling, such as 12 % or $3, are refused later, not left out."""
    if column == 0:  # a vocabulary has a few words that are numbers
        return sum(map(is_label, set(cells))) > sum(bool(NUMBER.fullmatch(cell)) for cell in set(cells)) * 2
    return not any(NUMBER.fullmatch(cell) for cell in cells) and any(map(is_label, cells))


def _is_id(table: Table, name: str) -> bool:
    return (
        table.has_header and len(table.names) > 1 and bool(ID_NAME.fullmatch(name) or DOUBTFUL_ID_NAME.fullmatch(name))
    )


def _inferred_matrix(table: Table, columns: list[int], labels: list[int], ids: list[int]) -> Iterator[Array]:
    """The numeric columns, with a word about any other column that may have been meant too."""
    for column in labels:
        _refuse_encoded_vectors(table, column, len(columns))
    doubtful = [column for column in labels if _holds_truths(table.sample[column])]
    doubtful += [column for column in ids if column not in labels and _may_be_values(table, column)]
    if doubtful:
        warn(table.path, left_out([table.names[column] for column in sorted(doubtful)]))
    # One word all the way down may stand for a missing value, with numbers still to come.
    constant = [column for column in labels if column not in ids and len(set(table.sample[column])) == 1]
    yield from _matrix(table, columns, constant, sorted({*labels, *ids}))


def _holds_truths(cells: Sequence[str]) -> bool:
    return all(cell.lower() in TRUTHS or MISSING.fullmatch(cell) for cell in cells)


def _may_be_values(table: Table, column: int) -> bool:
    numbers = [cell for cell in table.sample[column] if NUMBER.fullmatch(cell)]
    fractions = (cell for cell in numbers if not WHOLE.fullmatch(cell) and float(cell.replace(",", ".")) % 1)
    return bool(numbers and DOUBTFUL_ID_NAME.fullmatch(table.names[column])) or any(fractions)


def _refuse_encoded_vectors(table: Table, column: int, numeric_columns: int) -> None:
    """Beside vectors that we cannot decode, the numeric columns are only notes about them."""
    cells, name = table.sample[column], table.names[column]
    is_base64 = all(len(cell) == len(cells[0]) and BASE64.fullmatch(cell) for cell in cells)
    is_base64 = is_base64 and len(cells[0]) % 4 == 0 and any(re.search("[+=]", cell) for cell in cells)
    longer = len(cells[0]) * 3 // 16 > numeric_columns  # as float32, it would hold more values than they do
    if VECTOR_NAME.fullmatch(name) or (longer and (is_base64 or cells[0].startswith(("b'", 'b"', "\\x")))):
        raise ValueError(
            f"column {quoted(name)} may hold the vectors, but {quoted(cells[0])} is no list of numbers; "
            "save them as [0.5, 1.5], or pass columns= to read other columns"
        )


def _frames(table: Table, text_columns: list[int]) -> Iterator[tuple[Any, Array]]:
    """The rows in blocks, indexed by line number and without those that are blank, and which cells are empty."""
    import pandas as pd

    width = len(table.names)
    values_per_row = width + sum(len(cells[0]) for cells in table.sample) // BYTES_PER_VALUE
    drops_digits = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)  # by default; 3.1 deprecates the option
    precision: dict[str, Any] = {"float_precision": "round_trip"} if drops_digits else {}
    with pd.read_csv(
        table.path,
        sep=table.separator,
        decimal=table.decimal,
        quoting=table.quoting,
        encoding=ENCODING,
        skiprows=table.skipped_lines,
        names=range(table.cells_per_line + 1),  # one more, to catch a row that is too long
        index_col=False,
        dtype=dict.fromkeys(text_columns, str) or None,
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
        chunksize=max(1, BLOCK_VALUES // values_per_row),
        **precision,
    ) as frames:
        for frame in frames:
            frame = frame.copy()  # joins the columns of each type, without which a wide table is slow
            frame.index += table.skipped_lines + 1
            empty = (frame.isna() | frame.eq("")).to_numpy()  # beside integers beyond int64, blanks stay text
            if len(too_long := frame.index[np.flatnonzero(~empty[:, width:].all(axis=1))]):
                raise ValueError(f"it is ragged: line {too_long[0]} has more than {width} values")
            filled = ~empty.all(axis=1)
            yield frame[filled], empty[filled]


def _cells(table: Table, frame: Any, empty: Array, columns: list[int]) -> Any:
    if (missing := np.argwhere(empty[:, columns])).size:
        line, name = frame.index[missing[0, 0]], quoted(table.names[columns[missing[0, 1]]])
        raise ValueError(f"it is ragged or cut off: line {line} has no value in column {name}{_remedy(table, line)}")
    return frame[columns]


def _matrix(
    table: Table, columns: list[int], constant: Sequence[int] = (), labels: Sequence[int] = ()
) -> Iterator[Array]:
    last_row, rounded = None, set()
    for frame, empty in _frames(table, []):
        cells = _cells(table, frame, empty, columns)
        for column in constant:
            if any(NUMBER.fullmatch(str(cell)) for cell in frame[column].dropna().unique()):
                _refuse(table, table.sample[column][0], table.skipped_lines + 1, column)
        parsed = np.array([kind.kind in "iuf" for kind in cells.dtypes])
        values = np.empty(cells.shape)
        values[:, parsed] = cells.loc[:, parsed].to_numpy(np.float64)
        for place in np.flatnonzero(~parsed):  # NaN, a truth value, or something that is no number at all
            column = columns[place]
            values[:, place] = [_number(table, str(cell), line, column) for line, cell in frame[column].items()]
        for place in np.flatnonzero((np.abs(values) >= 2**53).any(axis=0)):
            if any(WHOLE.fullmatch(str(cell)) and int(cell) != float(cell) for cell in frame[columns[place]]):
                rounded.add(table.names[columns[place]])
        if len(frame):
            last_row = frame.iloc[-1:, list(labels)]
        yield values
    for name in sorted(rounded):
        warn(table.path, f"float64 cannot hold every digit of column {quoted(name)}; name= reads it exactly")
    if last_row is not None and (words := [cell for cell in last_row.to_numpy(str)[0] if SUMMARY.fullmatch(cell)]):
        line = last_row.index[0]
        warn(table.path, f"line {line}, {str(words[0])!r}, is read as a vector; delete it if it sums up the others")


def _number(table: Table, cell: str, line: int, column: int) -> float:
    cell, other_mark = cell.strip(), "," if table.decimal == "." else "."
    if table.grouped and (grouped := GROUPED.fullmatch(cell)) and grouped[1] == other_mark:
        cell = cell.replace(other_mark, "")
    if NUMBER.fullmatch(cell) and other_mark not in cell:
        return float(cell.replace(",", "."))
    if cell.lower() in TRUTHS and _holds_truths(table.sample[column]):
        return TRUTHS[cell.lower()]
    _refuse(table, cell, line, column)


def _refuse(table: Table, cell: str, line: int, column: int) -> NoReturn:
    place = f"line {line} has {quoted(cell)} in column {quoted(table.names[column])}"
    if GROUPED.fullmatch(cell) or NUMBER.fullmatch(cell):
        raise ValueError(
            f"{place}, which is not a plain number; decimal='.' or ',' lets the other mark group thousands"
        )
    problem = "a missing value" if MISSING.fullmatch(cell) else "not a plain number"
    raise ValueError(f"{place}, which is {problem}{_remedy(table, line)}")


def _remedy(table: Table, line: int) -> str:
    if line == table.skipped_lines + 1 and not table.has_header:
        return "; pass header=True if that line holds names, or columns= to leave the column out"
    return "; mend it, or pass columns= to leave the column out"


def _lists(table: Table, column: int) -> Iterator[Array]:
    width = None
    for frame, empty in _frames(table, [column]):
        rows = []
        for line, cell in _cells(table, frame, empty, [column])[column].items():
            try:
                rows.append(np.array(list_items(cell) or [""], np.float64))
            except ValueError:
                problem = "was shortened when it was printed" if "..." in cell else "is not a list of numbers"
                name = quoted(table.names[column])
                raise ValueError(f"line {line} has {quoted(cell)} in column {name}, which {problem}") from None
            if (width := width or len(rows[-1])) != len(rows[-1]):
                raise ValueError(f"it is ragged: line {line} has {len(rows[-1])} values, and the first row has {width}")
        yield np.array(rows)


def _column(table: Table, column: int) -> Iterator[Array]:
    """One column in the narrowest of int64, uint64, float64 and text that keeps every value, so it is read whole."""
    blocks = [_cells(table, *frame, [column]).to_numpy(str)[:, 0] for frame in _frames(table, [column])]
    cells = np.char.strip(np.concatenate(blocks))
    spellings = (NUMBER, GROUPED) if table.grouped else (NUMBER,)
    if not all(any(kind.fullmatch(cell) for kind in spellings) and not re.match(r"0\d", cell) for cell in cells):
        yield cells  # 007 is a name
    elif not np.char.isdecimal(np.char.lstrip(cells, "+-")).all():
        yield np.array(
            [_number(table, str(cell), line, column) for line, cell in enumerate(cells, table.skipped_lines + 1)]
        )
    else:
        whole = [int(cell) for cell in cells]
        fits = (
            kind
            for kind in (np.int64, np.uint64)
            if np.iinfo(kind).min <= min(whole) <= max(whole) <= np.iinfo(kind).max
        )
        yield np.array(whole, dtype) if (dtype := next(fits, None)) else cells
