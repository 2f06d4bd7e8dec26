"""The public sorted searches."""

from functools import partial
from typing import Any

from warpbook.ops.lower_bound import gpu
from warpbook.ops.lower_bound.cpu import Question
from warpbook.ops.lower_bound.plan import NO_LIMIT
from warpbook.ops.lower_bound.search import Search, guide_bytes, keys_of, place_haystack, require_sorted
from warpbook.runtime.arrays import ArrayLike
from warpbook.runtime.call import Call
from warpbook.runtime.checks import whole_number
from warpbook.runtime.memory import refuse_capture


def lower_bound(
    haystack: ArrayLike,
    needles: ArrayLike,
    *,
    check: bool = False,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """For each needle, how many keys of the sorted 1-D `haystack` are less than it: int64, in the needles' shape.

    This is `numpy.searchsorted(haystack, needles)`, except that mixed types are compared without rounding.
    `check=True` refuses an unsorted haystack. Needles on the host stream through the GPU within `max_memory` bytes.
    """
    return _search(Question.LOWER_BOUND, haystack, needles, check, out, device, max_memory, progress)


def upper_bound(
    haystack: ArrayLike,
    needles: ArrayLike,
    *,
    check: bool = False,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """For each needle, how many keys are less than or equal to it. Otherwise as `lower_bound`."""
    return _search(Question.UPPER_BOUND, haystack, needles, check, out, device, max_memory, progress)


def binary_search(
    haystack: ArrayLike,
    needles: ArrayLike,
    *,
    check: bool = False,
    out: ArrayLike | None = None,
    device: str | None = None,
    max_memory: int | None = None,
    progress: bool = False,
) -> Any:
    """For each needle, whether some key equals it, as a bool. NaN equals NaN. Otherwise as `lower_bound`."""
    return _search(Question.BINARY_SEARCH, haystack, needles, check, out, device, max_memory, progress)


class SortedIndex:
    """A haystack, checked and prepared once for many searches.

    It refers to the haystack, which must not change while the index is in use, and adds at most 10% to its size.
    """

    def __init__(self, haystack: ArrayLike, *, device: str | None = None) -> None:
        self._made_from = (haystack, device)
        with Call(device, haystack) as call:
            self._device = call.card or "cpu"
            self._haystack = place_haystack(call, haystack)
            if isinstance(self._haystack, gpu.Haystack):
                refuse_capture("making a SortedIndex")
                self._haystack.build_guide(NO_LIMIT, self._haystack.keys.nbytes // 10)
            require_sorted(self._haystack)  # last, because it waits: the index is then ready for any stream

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle builds its own index, since this one holds addresses on the card."""
        haystack, device = self._made_from
        return partial(SortedIndex, device=device), (haystack,)

    def __len__(self) -> int:
        return len(keys_of(self._haystack))

    @property
    def nbytes(self) -> int:
        """The memory that the index adds to its haystack."""
        return guide_bytes(self._haystack)

    def lower_bound(
        self, needles: ArrayLike, *, out: ArrayLike | None = None, max_memory: int | None = None, progress: bool = False
    ) -> Any:
        """For each needle, how many keys are less than it."""
        return self._search(Question.LOWER_BOUND, needles, out, max_memory, progress)

    def upper_bound(
        self, needles: ArrayLike, *, out: ArrayLike | None = None, max_memory: int | None = None, progress: bool = False
    ) -> Any:
        """For each needle, how many keys are less than or equal to it."""
        return self._search(Question.UPPER_BOUND, needles, out, max_memory, progress)

    def binary_search(
        self, needles: ArrayLike, *, out: ArrayLike | None = None, max_memory: int | None = None, progress: bool = False
    ) -> Any:
        """For each needle, whether some key equals it."""
        return self._search(Question.BINARY_SEARCH, needles, out, max_memory, progress)

    def _search(
        self, question: Question, needles: ArrayLike, out: ArrayLike | None, max_memory: int | None, progress: bool
    ) -> Any:
        if max_memory is None and isinstance(self._haystack, gpu.Haystack):
            answers = gpu.search_plainly(self._haystack, needles, out, question, may_build=False)
            if answers is not None:
                return answers
        with Call(self._device, needles, out) as call:
            return Search(call, self._haystack, question, _budget(max_memory), progress, False).answer(needles, out)


def _search(
    question: Question,
    haystack: ArrayLike,
    needles: ArrayLike,
    check: bool,
    out: ArrayLike | None,
    device: str | None,
    max_memory: int | None,
    progress: bool,
) -> Any:
    if device in (None, "cuda") and not check and max_memory is None and (plain := gpu.plain_haystack(haystack)):
        answers = gpu.search_plainly(plain, needles, out, question, may_build=True)
        if answers is not None:
            return answers
    with Call(device, needles, haystack, out) as call:
        placed = place_haystack(call, haystack)
        if check:
            require_sorted(placed)
        return Search(call, placed, question, _budget(max_memory), progress, True).answer(needles, out)


def _budget(max_memory: int | None) -> int:
    return NO_LIMIT if max_memory is None else whole_number(max_memory, "max_memory", at_least=1)
