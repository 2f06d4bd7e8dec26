"""What one cell of a text file may hold."""

import re
from collections.abc import Sequence

NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")  # 1,234.5 or 1.234,5
WHOLE = re.compile(r"[+-]?\d+")
LABEL = re.compile(r"\W*[^\W\d]|\w*[^\W\d]\w*\d")  # starts with a letter, or mixes letters and digits as a hash does
MISSING = re.compile(r"|n/?a|n\.a\.|<na>|null|none|nil|missing|\\n|#[a-z/0]+[!?]|#n/?a|[-–—?.]", re.IGNORECASE)
TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}

# A vector as JSON, Python, NumPy, PyTorch or PostgreSQL print it: [1, 2], (1, 2), [1 2], tensor([1., 2.]), {1,2}.
# It has a second item or a square bracket, since (3) is how accountants write -3.
LIST_START = re.compile(r"([\w.]+\()?[\[({]+\s*(np\.\w+\()?([+-]?(\.?\d|nan|inf)[^\s,]*[\s,]|[+-]?[\d.e-]+\)?\]+\)?$)")
_LIST = re.compile(r"[\w.]+\(\[+([^][]*)\]+(?:,\s*\w+=.*)?\)|\[+([^][]*)\]+|\(([^()]*)\)|\{([^{}]*)\}", re.DOTALL)
_NUMPY_SCALAR = re.compile(r"np\.\w+\(([^()]*)\)")


def is_label(cell: str) -> bool:
    return bool(LABEL.match(cell)) and not NUMBER.fullmatch(cell) and not MISSING.fullmatch(cell)


def ungrouped(cell: str, mark: str) -> str:
    """A number without the `mark` between its thousands."""
    grouped = GROUPED.fullmatch(cell)
    return cell.replace(mark, "") if grouped and grouped[1] == mark else cell


def counts_up(cells: Sequence[str]) -> bool:
    """0, 1… or 1, 2, 3…"""
    return any(
        len(cells) > 1 + first and all(cell == str(number) for number, cell in enumerate(cells, first))
        for first in (0, 1)
    )


def list_items(cell: str) -> list[str] | None:
    """The items of a printed vector, or None if the cell is not one whole list."""
    if not (match := _LIST.fullmatch(_NUMPY_SCALAR.sub(r"\1", cell).strip())):
        return None
    inside = match[match.lastindex or 0].strip().removesuffix(",")
    return inside.split(",") if "," in inside else inside.split()
