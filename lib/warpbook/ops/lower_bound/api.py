"""The public sorted searches."""

from typing import Any, Literal

from warpbook.ops.lower_bound.cpu import Question
from warpbook.ops.lower_bound.haystack import Haystack
from warpbook.ops.lower_bound.search import NeedleSearch
from warpbook.runtime.arrays import ArrayLike
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of
from warpbook.runtime.devices import held_arch
from warpbook.runtime.shortcuts import Shortcuts

SIDES = {"left": Question.LOWER_BOUND, "right": Question.UPPER_BOUND}

_shortcuts = Shortcuts()


def lower_bound(
    haystack: ArrayLike,
    needles: ArrayLike,
    *,
    descending: bool = False,
    sorter: ArrayLike | None = None,
    check: bool = False,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """For each needle, how many keys of the sorted `haystack` come before it.

    This is `numpy.searchsorted(haystack, needles)`, except that mixed types and units are compared without rounding.

    Args:
        haystack: 1-D and in ascending order, with any NaN or NaT last: numbers, times or durations.
        needles: Values of any shape to look for.
        descending: The haystack is in the reverse of that order, with any NaN or NaT first.
        sorter: Positions that put an unsorted haystack in order, as `argsort` gives them.
        check: Read the whole haystack first, and refuse it if it is out of order. This waits for the GPU.
        out: An int64 array for the result, or an int32 one if the haystack has fewer than 2**31 keys.
        device: "cpu", "cuda" or "cuda:N". By default that of a GPU input, else the GPU if there is one.
        max_memory: Bytes of scratch. Needles on the host stream through the GPU within it.
        progress: Show a bar, for needles on the host.

    Returns:
        int64 positions, in the needles' shape and kind of array; or `out`.

    >>> wb.lower_bound([10, 20, 20, 30], [5, 20, 25.5]).tolist()
    [0, 1, 3]
    >>> wb.lower_bound([30, 20, 20, 10], [5, 20, 25.5], descending=True).tolist()
    [4, 1, 1]
    """
    options = Question.LOWER_BOUND, False, descending, check, device, max_memory, progress
    return _search(options, needles, haystack, sorter, out)


def upper_bound(
    haystack: ArrayLike,
    needles: ArrayLike,
    *,
    descending: bool = False,
    sorter: ArrayLike | None = None,
    check: bool = False,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """For each needle, how many keys of the sorted `haystack` come before it or equal it.

    The arguments and the result are those of `lower_bound`. The manual shows an as-of join with it.

    >>> quotes = np.array(["2024-03-01T09:30:00", "2024-03-01T09:30:02"], "datetime64[s]")
    >>> trades = np.array(["2024-03-01T09:30:01.999", "2024-03-01T09:30:02.000"], "datetime64[ms]")
    >>> wb.upper_bound(quotes, trades).tolist()
    [1, 2]
    """
    options = Question.UPPER_BOUND, False, descending, check, device, max_memory, progress
    return _search(options, needles, haystack, sorter, out)


def binary_search(
    haystack: ArrayLike,
    needles: ArrayLike,
    *,
    descending: bool = False,
    sorter: ArrayLike | None = None,
    check: bool = False,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """For each needle, whether some key of the sorted `haystack` equals it. NaN equals NaN, and NaT equals NaT.

    The arguments are those of `lower_bound`. The result, and so `out`, holds a bool for each needle.

    >>> wb.binary_search([10, 20, np.nan], [5, 20, np.nan]).tolist()
    [False, True, True]
    """
    options = Question.BINARY_SEARCH, False, descending, check, device, max_memory, progress
    return _search(options, needles, haystack, sorter, out)


def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: Literal["left", "right"] = "left",
    sorter: ArrayLike | None = None,
    *,
    descending: bool = False,
    check: bool = False,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """NumPy's `searchsorted`, with PyTorch's batches: where each value of `v` would go in `a` to keep it in order.

    Args:
        a: The haystack. With more than one axis it is a batch of them, each sorted along the last axis.
        v: The needles. For a batch it has the axes of `a`, with a last one of any length: a row for each haystack.
        side: "left" gives the `lower_bound`, and "right" the `upper_bound`.
        sorter: Positions, in the shape of `a`, that put each haystack in order.
        descending, check, out, device, max_memory, progress: As for `lower_bound`.

    Returns:
        int64 positions, in the shape and kind of array of `v`; or `out`.

    >>> wb.searchsorted([30, 10, 20], [20, 25], "right", sorter=[1, 2, 0]).tolist()
    [2, 2]
    >>> wb.searchsorted([[1, 3, 5], [2, 4, 6]], [[3, 6], [3, 6]]).tolist()
    [[1, 3], [1, 2]]
    """
    options = SIDES[one_of(side, "side", SIDES)], True, descending, check, device, max_memory, progress
    return _search(options, v, a, sorter, out)


def _search(
    options: tuple[Question, bool, bool, bool, str | None, int | None, bool], *operands: ArrayLike | None
) -> Any:
    key = options, held_arch()
    if (result := _shortcuts.take(key, operands)) is not None:
        return result
    question, batches, descending, check, device, max_memory, progress = options
    needles, keys, sorter, out = operands
    with Call(device, *operands) as call:
        haystack = Haystack.place(call, keys, sorter, descending, batches=batches)
        if check:
            haystack.require_sorted()
        found = NeedleSearch(call, haystack, question, max_memory, progress).answer(needles, out)
        if found.launcher and not check:
            arrays = found.needles, haystack.keys, haystack.sorter, found.answers
            _shortcuts.learn(key, operands, found.launcher, arrays, found.result)
        return found.result
