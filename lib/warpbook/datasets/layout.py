"""How a text table is laid out. Its first lines tell the separator, the header and the decimal mark."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Literal

from warpbook.datasets.cells import GROUPED, LABEL, LIST_START, MISSING, NUMBER, WHOLE, counts_up, is_label, ungrouped
from warpbook.datasets.columns import TEXT, Column, describe
from warpbook.datasets.stored import Options, listed, quoted

ENCODING = "utf-8-sig"
SAMPLE_LINES = 200
LONGEST_CELL = 1 << 30  # the csv module's own limit is below the length of a printed vector
SCALE_STEPS = 8  # a step of at most this share of the largest number is small
FLAWED = re.compile(r"−.*\d|\W?[\d,]+\.[\d,]+\D?")  # a number with a stray sign or letter; 2020-01 and 1st are names

Quoting = Literal[0, 3]  # csv.QUOTE_MINIMAL or csv.QUOTE_NONE


@dataclass(frozen=True)
class Table:
    path: Path
    options: Options
    separator: str
    quoting: Quoting
    grouping_mark: str  # "." or ",", whichever is not the decimal mark
    skipped_rows: int  # titles, comments and the header
    has_header: bool
    columns: list[Column]
    cells_per_line: int  # with the empty ones that a spreadsheet leaves at the end
    sample: list[tuple[str, ...]]  # the first cells of each column


def lay_out(path: Path, options: Options) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    with path.open(encoding=ENCODING) as file:
        lines = list(islice(file, SAMPLE_LINES))
        separator = _separator(lines, options.decimal)
        quoting = _quoting(chain(lines, file), separator)
        file.seek(0)
        numbered = _first_rows(file, separator, quoting)
    rows = [cells[: max(end for end, cell in enumerate(cells, 1) if cell)] for cells in numbered.values()]
    width = max(len(row) for row in rows[:2])
    names = [str(column) for column in range(width)]
    has_header = _starts_with_header(rows[0], rows[1:]) if options.header is None else bool(options.header)
    if has_header:
        names = rows.pop(0)
        names = [""] * (width == len(names) + 1) + names  # R leaves out the name of its index column
    if not rows:
        raise ValueError("it is empty but for a header")
    sample = list(zip(*(row[: len(names)] + [""] * (len(names) - len(row)) for row in rows), strict=True))
    grouping_mark = "." if (options.decimal or _decimal_mark(sample)) == "," else ","
    if options.decimal:
        sample = [tuple(ungrouped(cell, grouping_mark) for cell in cells) for cells in sample]
    first = next((place for place, cells in enumerate(sample) if any(cells)), 0)
    columns = [describe(name, sample[place], first=place <= first) for place, name in enumerate(names)]
    if not names[first] and any(names):  # how pandas and R write the rows' labels
        columns[first] = Column("", TEXT)
    skipped_rows, cells_per_line = list(numbered)[has_header], max(len(names), *map(len, numbered.values()))
    return Table(
        path, options, separator, quoting, grouping_mark, skipped_rows, has_header, columns, cells_per_line, sample
    )


def _separator(lines: list[str], decimal: str | None) -> str:
    text = re.sub(r'"[^"]*"', "text", "".join(lines)).split("\n")
    filled = [line.strip() for line in text if line.strip() and not line.startswith("#")] or [""]
    # Commas come late, since they may be decimal marks. A title cannot outvote the rows.
    found = next((mark for mark in "\t;,| " if 2 * sum(mark in line for line in filled) > len(filled)), None)
    if found == "," == decimal and not any('"' in line for line in lines):
        return " "
    return found or ","


def _quoting(lines: Iterator[str], separator: str) -> Quoting:
    """Quotes enclose cells, unless one that is left open would swallow rows. That can happen on any line."""
    swallowed = False

    def numbers(line: str) -> list[bool]:
        return [bool(NUMBER.fullmatch(cell.strip())) for cell in line.rstrip().split(separator)]

    def lines_inside_quote(first: str) -> Iterator[str]:
        nonlocal swallowed
        pattern = numbers(first)
        for line in lines:
            found = numbers(line)
            if any(pattern) and len(found) == len(pattern) and all(map(bool.__ge__, found, pattern)):
                swallowed = True
                return
            yield line
        if separator == "," or not any(pattern):
            raise ValueError(f"it is cut off: a quote in {quoted(first.strip())} is never closed")
        swallowed = True

    for line in lines:
        if "\0" in line:  # pandas would end the cell there
            raise ValueError("it holds zero bytes, so it is damaged or is not UTF-8 text")
        if '"' in line:
            next(csv.reader(chain([line], lines_inside_quote(line)), delimiter=separator, skipinitialspace=True))
            if swallowed:
                return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _first_rows(lines: Iterator[str], separator: str, quoting: Quoting) -> dict[int, list[str]]:
    """The first rows by the number of rows before them, without the titles and comments above the table."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, quoting=quoting)
    stripped = ([cell.strip() for cell in cells] for cells in islice(reader, SAMPLE_LINES))
    rows = {number: cells for number, cells in enumerate(stripped) if any(cells)}
    has_columns = any(any(cells[1:]) for cells in rows.values())
    for number, cells in list(rows.items()):
        is_title = has_columns and not any(cells[1:]) and not NUMBER.fullmatch(cells[0])
        is_comment = cells[0].startswith("# ") or (separator == " " and cells[0] == "#")
        if not is_title and not is_comment:
            return rows
        del rows[number]
    raise ValueError("it is empty: it holds no row of numbers")


def _starts_with_header(first: list[str], below: list[list[str]]) -> bool:
    """Names, or names and column numbers. A row with other numbers is a vector, unless they could be a scale."""
    numbers = [cell for cell in first if NUMBER.fullmatch(cell)]
    if any(map(LIST_START.match, first)) or not all(map(WHOLE.fullmatch, numbers)):
        return False
    pairs = [(name, cell) for row in below for name, cell in zip(first, row, strict=False) if NUMBER.fullmatch(cell)]
    second = zip(first, below[0] if below else (), strict=False)
    over_numbers = [name for name, cell in second if NUMBER.fullmatch(cell) and name not in numbers]
    named = any(not name or is_label(name) for name in over_numbers)
    fractions_below = bool(below) and not any(WHOLE.fullmatch(cell) for name, cell in pairs if name in numbers)
    if not numbers:
        if not over_numbers or not all(MISSING.fullmatch(name) or FLAWED.fullmatch(name) for name in over_numbers):
            return True
    elif len(numbers) < len(first) and (numbers == ["0"] or counts_up(numbers)):
        if named or (numbers[0] == "0" and fractions_below):
            return True
    elif not _could_be_scale([int(cell) for cell in numbers], named or (fractions_below and len(numbers) > 2)):
        return False
    raise ValueError(f"its first row, {listed(first[:4])}…, may be names or a vector; pass header=True or header=False")


def _could_be_scale(numbers: list[int], unlike_below: bool) -> bool:
    """Column numbers, years or wavelengths: in order, and in small steps or unlike the rows below."""
    steps = [later - earlier for earlier, later in pairwise(numbers)] or [0]
    small_steps = SCALE_STEPS * max(map(abs, steps)) <= max(numbers)
    return numbers == list(range(len(numbers))) or (min(steps) * max(steps) > 0 and (small_steps or unlike_below))


def _decimal_mark(sample: list[tuple[str, ...]]) -> str:
    cells = [cell for column in sample for cell in column if "," in cell and not LABEL.match(cell)]
    with_comma = [cell for cell in cells if NUMBER.fullmatch(cell)]
    if with_comma and all(GROUPED.fullmatch(cell) for cell in with_comma):
        raise ValueError(f"the comma in {quoted(with_comma[0])} may mark decimals or thousands; pass decimal=")
    return "," if with_comma else "."
