"""A sorted array, prepared once for many searches."""

import sys
from typing import Any

from warpbook.ops.lower_bound import Haystack, NeedleSearch, Question
from warpbook.runtime.arrays import ArrayLike, address
from warpbook.runtime.call import Call
from warpbook.runtime.memory import refuse_capture
from warpbook.runtime.shortcuts import Launcher, Shortcuts


class SortedIndex:
    """A haystack, checked and prepared once for many searches.

    It refers to the haystack and the sorter, which must not change while the index is in use, and adds at most 10% to
    the haystack's size. Any thread or stream may search it.

    Args:
        haystack, descending, sorter, device: As for `lower_bound`. A haystack out of order is refused.

    >>> index = wb.SortedIndex(np.arange(0, 1000, 10))
    >>> len(index), index.lower_bound([10, 15]).tolist()
    (100, [1, 2])
    """

    def __init__(
        self,
        haystack: ArrayLike,
        descending: bool = False,
        sorter: ArrayLike | None = None,
        device: str | None = None,
    ) -> None:
        self._arguments = {"haystack": haystack, "descending": descending, "sorter": sorter, "device": device}
        self._shortcuts = Shortcuts()
        with Call(device, haystack, sorter) as call:
            if call.card is not None:
                refuse_capture("making a SortedIndex")
            placed = Haystack.place(call, haystack, sorter, descending)
            self._haystack = placed.prepared(needles=sys.maxsize, budget=placed.keys.nbytes // 10)
            self._haystack.require_sorted()  # last, because it waits: the index is then ready for any stream

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle builds its own index, since this one holds addresses on the card."""
        return self._arguments

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        SortedIndex.__init__(self, **arguments)

    def __len__(self) -> int:
        return self._haystack.size

    @property
    def nbytes(self) -> int:
        """The bytes that the index adds to its haystack.

        >>> keys = np.arange(100_000)
        >>> wb.SortedIndex(keys).nbytes <= keys.nbytes / 10
        True
        """
        return self._haystack.guide_bytes

    def lower_bound(
        self, needles: ArrayLike, *, out: ArrayLike | None = None, max_memory: int | None = None, progress: bool = False
    ) -> Any:
        """For each needle, how many keys come before it. The arguments and the result are those of `wb.lower_bound`.

        >>> wb.SortedIndex([10, 20, 20, 30]).lower_bound([5, 20]).tolist()
        [0, 1]
        """
        return self._search((Question.LOWER_BOUND, max_memory, progress), needles, out)

    def upper_bound(
        self, needles: ArrayLike, *, out: ArrayLike | None = None, max_memory: int | None = None, progress: bool = False
    ) -> Any:
        """For each needle, how many keys come before it or equal it, with the arguments and result of `wb.upper_bound`.

        >>> wb.SortedIndex([10, 20, 20, 30]).upper_bound([5, 20]).tolist()
        [0, 3]
        """
        return self._search((Question.UPPER_BOUND, max_memory, progress), needles, out)

    def binary_search(
        self, needles: ArrayLike, *, out: ArrayLike | None = None, max_memory: int | None = None, progress: bool = False
    ) -> Any:
        """For each needle, whether some key equals it. The arguments and the result are those of `wb.binary_search`.

        >>> wb.SortedIndex([10, 20, 20, 30]).binary_search([5, 20]).tolist()
        [False, True]
        """
        return self._search((Question.BINARY_SEARCH, max_memory, progress), needles, out)

    def _search(self, options: tuple[Question, int | None, bool], *operands: ArrayLike | None) -> Any:
        if (result := self._shortcuts.take(options, operands)) is not None:
            return result
        with Call(self._haystack.card or "cpu", *operands) as call:
            found = NeedleSearch(call, self._haystack, *options).answer(*operands)
            if found.launcher:
                launcher = self._with_own_keys(found.launcher)
                self._shortcuts.learn(options, operands, launcher, (found.needles, found.answers), found.result)
            return found.result

    def _with_own_keys(self, launcher: Launcher) -> Launcher:
        keys, sorter = (0 if x is None else address(x) for x in (self._haystack.keys, self._haystack.sorter))
        run = launcher.run
        return Launcher(lambda stream, needles, answers, scratch: run(stream, needles, keys, sorter, answers, scratch))
