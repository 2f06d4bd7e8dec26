"""CSV and TSV. pandas parses the values; the first lines tell which rows and columns are not part of the vectors."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from warpbook.datasets.stored import BLOCK_VALUES, Stored
from warpbook.runtime.arrays import Array

SAMPLE_LINES = 200
NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
LABEL = re.compile(r"\W*[^\W\d]|\w*[^\W\d]\w*\d")  # starts with a letter, or mixes letters and digits as a hash does
ID_NAME = re.compile(r"|unnamed: \d+|#|index|idx|row|key|ids?|.*[_ .-]id|.*(?-i:[a-z]I[dD])", re.IGNORECASE)


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    decimal: str
    skipped_lines: int  # titles, comments and the header
    names: list[str]


def open_table(path: Path, header: bool | None) -> dict[str, Stored]:
    """The numeric columns together are the matrix "vectors". Each column can also be read alone, by name or number."""
    separator, lines = _sample(path)
    rows = list(lines.values())
    width = max(len(row) for row in rows[:2])
    names = [str(column) for column in range(width)]
    if header := _starts_with_header(rows[0]) if header is None else header:
        names = rows.pop(0)
        names = [""] * (width == len(names) + 1) + names  # R leaves out the name of its index column
    if not rows:
        raise ValueError("it is empty but for a header")
    columns = [[row[column] if column < len(row) else "" for row in rows] for column in range(len(names))]
    table = Table(path, separator, _decimal_mark(rows), list(lines)[bool(header)], names)

    numeric = [column for column, cells in enumerate(columns) if not _holds_labels(cells)]
    if header and len(names) > 1:
        numeric = [column for column in numeric if not ID_NAME.fullmatch(names[column])]
    matrices = {"vectors": numeric} if numeric else {}
    if len(numeric) > 1 and numeric[0] == 0 and _counts_up(columns[0]):
        matrices = {"without_index_column": numeric[1:], "with_index_column": numeric}
    if not numeric and len(names) == 1:
        raise ValueError(f"line {table.skipped_lines + 1} holds {rows[0][0]!r}, which is not a row of numbers")
    arrays = {name: Stored(partial(_column, table, column), is_matrix=False) for column, name in enumerate(names)}
    return arrays | {name: Stored(partial(_matrix, table, chosen), is_matrix=True) for name, chosen in matrices.items()}


def _sample(path: Path) -> tuple[str, dict[int, list[str]]]:
    """The separator, and the first rows by line number, without the titles and comments above them."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(islice(file, SAMPLE_LINES))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text ({error}); save it as UTF-8") from None
    text = re.sub(r'"[^"]*"', "", "".join(lines)).splitlines()
    filled = [line.strip() for line in text if line.strip() and not line.startswith("#")] or [""]
    # Commas come last but for spaces, since they may be decimal marks. A title cannot outvote the rows.
    separator = next((mark for mark in "\t;, " if 2 * sum(mark in line for line in filled) > len(filled)), ",")
    reader, rows, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), {}, 0
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[start] = cells
        start = reader.line_num
    has_columns = any(len(cells) > 1 for cells in rows.values())
    for line, cells in list(rows.items()):
        is_title = has_columns and len(cells) == 1 and not NUMBER.fullmatch(cells[0])
        if not is_title and not lines[line].startswith("# "):
            return separator, rows
        del rows[line]
    raise ValueError("it is empty: it holds no row of numbers")


def _starts_with_header(first: list[str]) -> bool:
    """Names, or names and then column numbers. A row with other numbers is data, even if a typo is among them."""
    numbers = [cell for cell in first if NUMBER.fullmatch(cell)]
    if first == [str(column) for column in range(len(first))]:
        raise ValueError(
            f"its first row is {', '.join(first[:4])}…, which may be column numbers or a vector; "
            "delete it or put a row of names above it, or call read_vectors with header=True or header=False"
        )
    return len(numbers) < len(first) and (numbers in ([], ["0"]) or _counts_up(numbers))


def _holds_labels(cells: list[str]) -> bool:
    """Names rather than numbers. Numbers in an odd spelling, such as 12 % or $3, are refused later, not left out."""
    return any(LABEL.match(cell) for cell in cells) and not any(NUMBER.fullmatch(cell) for cell in cells)


def _counts_up(cells: list[str]) -> bool:
    """0, 1… or 1, 2, 3…"""
    return any(len(cells) > 1 + first and cells == [str(first + n) for n in range(len(cells))] for first in (0, 1))


def _decimal_mark(rows: list[list[str]]) -> str:
    with_comma = [cell for row in rows for cell in row if "," in cell and NUMBER.fullmatch(cell)]
    if with_comma and all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma):
        raise ValueError(f"the comma in {with_comma[0]!r} may mark decimals or thousands; save it with decimal points")
    return "," if with_comma else "."


def _frames(table: Table, text_columns: list[int]) -> Iterator[Any]:
    """The rows in blocks, indexed by line number, without those that are blank."""
    import pandas as pd

    width = len(table.names)
    with pd.read_csv(
        table.path,
        sep=table.separator,
        decimal=table.decimal,
        encoding="utf-8-sig",
        skiprows=table.skipped_lines,
        names=range(width + 1),  # one more, to catch a row that is too long
        index_col=False,
        dtype=dict.fromkeys(text_columns, str),
        keep_default_na=False,
        na_values=[""],
        skipinitialspace=True,
        skip_blank_lines=False,
        low_memory=False,
        chunksize=max(1, BLOCK_VALUES // width),
    ) as frames:
        for frame in frames:
            frame.index += table.skipped_lines + 1
            frame = frame.mask(frame.eq(""))  # beside integers beyond int64, pandas leaves blanks as text
            if len(too_long := frame.index[frame[width].notna()]):
                raise ValueError(f"it is ragged: line {too_long[0]} has more than {width} values")
            yield frame.dropna(how="all")


def _cells(table: Table, frame: Any, columns: list[int]) -> Any:
    if (missing := np.argwhere(frame[columns].isna().to_numpy())).size:
        line, name = frame.index[missing[0, 0]], table.names[columns[missing[0, 1]]]
        raise ValueError(f"it is ragged or cut off: line {line} has no value in column {name!r}")
    return frame[columns]


def _matrix(table: Table, columns: list[int]) -> Iterator[Array]:
    for frame in _frames(table, []):
        cells = _cells(table, frame, columns)
        for column in cells.select_dtypes(exclude="number"):  # NaN, or something that is no number at all
            cells = cells.astype({column: object})
            cells[column] = [_number(table, str(cell), line, column) for line, cell in cells[column].items()]
        yield np.ascontiguousarray(cells.to_numpy(np.float64))


def _number(table: Table, cell: str, line: int, column: int) -> float:
    if not NUMBER.fullmatch(cell := cell.strip()) or {".": ",", ",": "."}[table.decimal] in cell:
        raise ValueError(f"line {line} has {cell!r} in column {table.names[column]!r}, which is not a plain number")
    return float(cell.replace(",", "."))


def _column(table: Table, column: int) -> Iterator[Array]:
    """One column in the narrowest of int64, uint64, float64 and text that keeps every value, so it is read whole."""
    blocks = [_cells(table, frame, [column]).to_numpy(str)[:, 0] for frame in _frames(table, [column])]
    cells = np.char.strip(np.concatenate(blocks))
    if not all(NUMBER.fullmatch(cell) and not re.match(r"0\d", cell) for cell in cells):  # 007 is a name
        yield cells
    elif not np.char.isdecimal(np.char.lstrip(cells, "+-")).all():
        yield np.char.replace(cells, ",", ".").astype(np.float64)
    else:
        whole = [int(cell) for cell in cells]
        fits = (
            kind
            for kind in (np.int64, np.uint64)
            if np.iinfo(kind).min <= min(whole) <= max(whole) <= np.iinfo(kind).max
        )
        yield np.array(whole, dtype) if (dtype := next(fits, None)) else cells
