"""Keeps a caller's memory pool from growing from call to call.

A pool keeps each freed block for the stream that used it, and cannot join two blocks to make a larger one. So calls on
ever new streams, or on ever larger data, leave blocks behind that nothing will use again. Releasing them waits for the
whole GPU and makes the next call allocate afresh, so it is done only once they add up.
"""

from collections.abc import Callable

from warpbook.runtime.lazy import cp

LARGE_BYTES = 8 << 20  # smaller blocks are soon reused, and would take long to add up
ALLOWED_BYTES = 256 << 20  # besides the largest growth of one call, which is what the next call is likely to need
MAX_REMEMBERED = 4096


class Leftovers:
    """Counts by how much our calls have made one pool grow."""

    def __init__(self, idle_bytes: Callable[[], int], release: Callable[[], None]) -> None:
        self._idle_bytes, self._release = idle_bytes, release
        self._seen: set[tuple[int, int]] = set()
        self._grown = self._largest = 0

    def note(self, stream: int, growth: int) -> None:
        """Growth that repeats on a stream is not counted: that memory will be needed again, as in a server."""
        if growth < LARGE_BYTES or (stream, growth) in self._seen:
            return
        if len(self._seen) >= MAX_REMEMBERED:
            self._seen.clear()
        self._seen.add((stream, growth))
        self._grown += growth
        self._largest = max(self._largest, growth)

    def tidy(self) -> None:
        """Releases idle blocks if they have added up. That waits for the GPU, so never while the stream is busy."""
        allowed = ALLOWED_BYTES + self._largest
        if self._grown <= allowed:
            return
        stream = cp.cuda.get_current_stream()
        if (stream.ptr and stream.is_capturing()) or not stream.done:
            return
        if self._idle_bytes() > allowed:  # else the growth is in use, by results or an index
            self._release()
        self._grown = self._largest = 0
