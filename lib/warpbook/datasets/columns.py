"""Which columns of a table make its vectors. Text and Parquet tables share one rule: they must be all alike."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from warpbook.datasets.cells import LIST_START, MISSING, NUMBER, TRUTHS, WHOLE, counts_up, is_label, list_items
from warpbook.datasets.stored import Options, Stored, find, listed, quoted
from warpbook.runtime.arrays import Array

TEXT, LISTS, ENCODED, TRUTH_VALUES, IDS = "text", "lists", "encoded data", "truth values", "ids"
FLAWED = "flawed numbers"  # such as $3 or NA; reading them fails with the line and the cause
MOST_NOTES = 8  # more numeric columns than this, and than a list beside them has values, may be the vectors
BYTES = re.compile(r"b['\"].*|\\x[0-9a-f]+|([\w+/-]{4})+[\w+/-]{2}[\w+/=-]{2}", re.ASCII)  # or base64
ID = re.compile(r"(.*[_ .-])?(ids?|idx|index)|unnamed: [\d.]+|.*(?-i:[a-z]I[dD])", re.IGNORECASE)


@dataclass(frozen=True)
class Column:
    name: str
    kind: str  # in the words of a message
    list_length: int = 0


def describe(name: str, cells: Sequence[str], *, first: bool = False) -> Column:
    """What a column holds, judged by its first cells."""
    filled = [cell for cell in cells if not MISSING.fullmatch(cell)]
    numbers = [cell for cell in filled if NUMBER.fullmatch(cell)]
    items = list_items(filled[0]) if filled and LIST_START.match(filled[0]) else None
    if items and any(NUMBER.fullmatch(item.strip()) for item in items[-2:]):
        return Column(name, LISTS, len(items))
    if filled and all(cell.lower() in TRUTHS for cell in filled):
        return Column(name, TRUTH_VALUES)
    if filled and not numbers and all(map(BYTES.fullmatch, filled)) and re.search(r"[+='\"\\]", "".join(filled)):
        return Column(name, ENCODED)
    # A first column may be a vocabulary, which has a few words that are numbers.
    if (first or not numbers) and sum(map(is_label, set(filled))) > 2 * len(set(numbers)):
        return Column(name, TEXT)
    if not any(cells) and (first or not _is_numbered(name)):
        return Column(name, TEXT)
    if not numbers:
        return Column(name, FLAWED)
    # Among whole numbers only their order or their name gives ids away.
    if ID.fullmatch(name) or (first and counts_up(cells)):
        return Column(name, IDS)
    return Column(name, "whole numbers" if all(map(WHOLE.fullmatch, numbers)) else "fractions")


def table_arrays(
    columns: Sequence[Column],
    options: Options,
    read_column: Callable[[int], Iterable[Array]],
    read_matrix: Callable[[list[int]], Iterable[Array]],
    rows: int | None = None,
) -> dict[str, Stored]:
    """Each column under its name. A column of lists is a matrix; without one, the numbers make the matrix "vectors"."""
    names = [column.name for column in columns]
    arrays = {}
    for column in columns:
        blocks = partial(lambda name: read_column(find(name, names)), column.name)  # which refuses a shared name
        arrays[column.name] = Stored(blocks, column.kind == LISTS and options.columns is None, rows)
    if options.columns is not None:
        chosen = chosen_columns(options.columns, names)
        is_list = len(chosen) == 1 and columns[chosen[0]].kind == LISTS
        blocks = partial(read_column, *chosen) if is_list else partial(read_matrix, chosen)
        return arrays | {"vectors": Stored(blocks, True, rows)}
    apart = [find(name, names) for name in options.apart]
    numeric = [place for place, column in enumerate(columns) if column.kind not in (TEXT, LISTS) and place not in apart]
    lengths = [column.list_length for column in columns if column.kind == LISTS]
    only_ids = len(columns) > 1 and all(columns[place].kind == IDS for place in numeric)
    if not numeric or only_ids or (lengths and len(numeric) <= max(MOST_NOTES, *lengths)):
        return arrays
    return arrays | {"vectors": Stored(lambda: read_matrix(_all_alike(columns, numeric)), True, rows)}


def _all_alike(columns: Sequence[Column], places: list[int]) -> list[int]:
    """Columns are alike if they hold one kind of value, and all or none of them are numbered like x0, x1."""
    has_series = sum(_is_numbered(columns[place].name) for place in places) > 1
    groups = defaultdict(list)
    for place in places:
        groups[columns[place].kind, has_series and _is_numbered(columns[place].name)].append(place)
    if len(groups) == 1 or any(kind == FLAWED for kind, _ in groups):
        return places
    held = [f"{kind} in {listed(columns[place].name for place in group)}" for (kind, _), group in groups.items()]
    largest = max(reversed(groups.values()), key=len)
    raise ValueError(
        f"its columns are not all alike: it has {'; '.join(held)}. "
        f"Say which make the vectors, as in columns={quoted(_spelled(columns, largest))} "
        f"or columns={quoted(_spelled(columns, places))}"
    )


def _is_numbered(name: str) -> bool:
    return name[-1:].isdecimal()


def _spelled(columns: Sequence[Column], places: list[int]) -> str:
    """The places as `columns=` takes them, with a range for each run of neighbours."""
    runs = groupby(enumerate(places), lambda pair: pair[1] - pair[0])
    names = ([columns[place].name for _, place in run] for _, run in runs)
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in names)


def chosen_columns(wanted: str | Sequence[str], names: Sequence[str]) -> list[int]:
    """The places of the `wanted` columns: a list or "a,b", where "a..z" stands for those from a to z."""
    if isinstance(wanted, str):
        wanted = [wanted] if wanted in names else wanted.split(",")
    chosen: list[int] = []
    for name in map(str, wanted):
        first, dots, last = name.partition("..")
        if not dots or name in names:
            chosen.append(find(name, names))
        elif places := range(find(first, names), find(last, names) + 1):
            chosen += places
        else:
            raise ValueError(f"columns= has {quoted(name)}, but {quoted(last)} comes before {quoted(first)}")
    if not chosen:
        raise ValueError("columns= is empty; it must name at least one column")
    return chosen
