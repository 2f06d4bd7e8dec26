"""What a column's name says about it, in a text table or in Parquet, and which columns `columns=` means."""

import re
from collections.abc import Sequence

from warpbook.datasets.stored import listed, quoted

# pandas gives the `unnamed`, `level` and `__index` names to an index that it saves, or has saved before.
ID_NAME = re.compile(
    r"|unnamed: [\d.]+|level_\d|__index_level_\d+__|#|index|idx|ids?|.*[_ .-]id|.*(?-i:[a-z]I[dD])", re.IGNORECASE
)
DOUBTFUL_ID_NAME = re.compile(r"row|key", re.IGNORECASE)  # as likely to be a value: a pixel's row, a song's key
VECTOR_NAME = re.compile(r"(.*[_ .-])?(embeddings?|emb|vectors?|vec)(_b(ase)?64)?", re.IGNORECASE)


def left_out(names: Sequence[str]) -> str:
    return f"its vectors leave out {listed(names)}; columns= says which columns to keep, as in columns='x0..x9,key'"


def chosen_columns(wanted: str | Sequence[str], names: Sequence[str]) -> list[int]:
    """The places of the `wanted` columns: a list or "a,b", where "a..z" stands for those from a to z."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names):
        places.setdefault(name, []).append(place)

    def place_of(name: str) -> int:
        if len(found := places.get(name) or places.get(name.strip(), [])) != 1:
            problem = "several columns have that name" if found else f"its columns are {listed(names)}"
            raise ValueError(f"columns= names {quoted(name)}, but {problem}")
        return found[0]

    if isinstance(wanted, str):
        wanted = [wanted] if wanted in places else wanted.split(",")
    chosen: list[int] = []
    for name in map(str, wanted):
        first, dots, last = name.partition("..")
        if name in places or not dots:
            chosen.append(place_of(name))
        elif place_of(first) <= place_of(last):
            chosen += range(place_of(first), place_of(last) + 1)
        else:
            raise ValueError(f"columns= has {quoted(name)}, but {quoted(last)} comes before {quoted(first)}")
    if not chosen:
        raise ValueError("columns= is empty; it must name at least one column")
    return chosen
