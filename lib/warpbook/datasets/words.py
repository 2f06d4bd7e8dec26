"""Word vectors as text: a word and its values on each line. word2vec and fastText start with a line `rows dim`."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from warpbook.datasets.cells import NUMBER
from warpbook.datasets.layout import ENCODING, SAMPLE_LINES
from warpbook.datasets.stored import BLOCK_VALUES, Stored, quoted
from warpbook.runtime.arrays import Array

COUNTS = re.compile(r"\s*(\d+) +(\d+)\s*")
Block = list[tuple[int, str, str]]  # each line's number, word and values


def open_words(path: Path) -> dict[str, Stored] | None:
    """The matrix "vectors" and the column "words", or None if the file is some other table."""
    with _open(path) as file:
        lines = [line.rstrip().split(" ") for line in islice(file, SAMPLE_LINES)]
    counts = COUNTS.fullmatch(" ".join(lines[0]))
    if counts and len(lines) > 1 and (len(lines[1]) > 2 or not NUMBER.fullmatch(lines[1][0])):
        blocks, rows = partial(_blocks, path, int(counts[2]), skipped_lines=1), int(counts[1])
    elif _are_word_vectors([cells for cells in lines if cells != [""]]):
        blocks, rows = partial(_blocks, path, len(lines[0]) - 1, skipped_lines=0), None
    else:
        return None
    vectors, words = (lambda: map(_vectors, blocks())), (lambda: map(_words, blocks()))
    return {"vectors": Stored(vectors, True, rows), "words": Stored(words, False, rows)}


def _open(path: Path) -> TextIO:
    return path.open(encoding=ENCODING, newline="\n")  # any other character can be part of a word


def _are_word_vectors(lines: list[list[str]]) -> bool:
    """Decimals after a word. Whole numbers may be a header, and a lone `#` starts a comment, so those are tables."""
    if not lines or len(lines[0]) < 2 or not all(NUMBER.fullmatch(cell) and "," not in cell for cell in lines[0][1:]):
        return False
    words = [cells[0] for cells in lines if cells[0] != "#" and not NUMBER.fullmatch(cells[0])]
    is_table = any("\t" in word or re.search(r"\d[,;]$", word) for word in words[:2]) or "" in words
    return bool(words) and not is_table and not all(cell.isdecimal() for cell in lines[0][1:])


def _blocks(path: Path, dim: int, skipped_lines: int) -> Iterator[Block]:
    with _open(path) as file:
        lines = (pair for pair in islice(enumerate(file, 1), skipped_lines, None) if pair[1].strip())
        while block := list(islice(lines, max(1, BLOCK_VALUES // (dim + 1)))):
            yield [(number, *_split(line.rstrip(" \r\n"), number, dim)) for number, line in block]


def _split(line: str, number: int, dim: int) -> tuple[str, str]:
    spaces_in_word = line.count(" ") - dim  # GloVe has a few such words, as ". . ."
    *pieces, values = line.split(" ", max(0, spaces_in_word) + 1)
    if spaces_in_word < 0 or (spaces_in_word and (not pieces[-1] or NUMBER.fullmatch(pieces[-1]))):
        raise ValueError(f"it is ragged or cut off: line {number} has {dim + spaces_in_word} values, not {dim}")
    return " ".join(pieces), values


def _words(block: Block) -> Array:
    return np.array([word for _, word, _ in block], object)  # as str, each would be as long as the longest


def _vectors(block: Block) -> Array:
    try:
        return np.loadtxt([values for _, _, values in block], delimiter=" ", comments=None, ndmin=2)
    except ValueError:
        cells = ((number, cell) for number, _, values in block for cell in values.split(" "))
        number, cell = next((number, cell) for number, cell in cells if "," in cell or not NUMBER.fullmatch(cell))
        raise ValueError(f"line {number} has {quoted(cell)}, which is not a plain number") from None
