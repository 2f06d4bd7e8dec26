"""Repeats a search from a recording of all its launches, which Python takes longer to plan than a card to run.

A few queries and their results lie in pinned memory that kernels read and write, so there is one wait and no copy.
"""

import threading
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs import rotation
from warpbook.index.ivf import plan
from warpbook.index.ivf.fetching import can_record
from warpbook.index.ivf.probing import launch_threads, wait_for
from warpbook.index.ivf.rescoring import Rescoring
from warpbook.index.ivf.rounds import Rounds
from warpbook.index.ivf.store import SMALL_BYTES
from warpbook.index.ivf.structs import APPEND, ROWS
from warpbook.runtime.arrays import Array, address
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, kernel, lay_out, round_up
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import DEFAULT_SCRATCH_BYTES, scratch_budget, uses_torch_memory
from warpbook.runtime.workspace import ALIGNMENT, Placeholder, Recording, Workspace, alarm_raised
from warpbook.search.filters import DeviceFilter
from warpbook.search.vectors import Found

MOST_RESULTS, MOST_VALUES = 1 << 13, 1 << 17  # in a thread's pinned room


class _Room(threading.local):
    """Each thread's, with the arrays that its last search laid over it."""

    key: tuple[int, ...] = ()

    def for_results(self, gpu: int, shape: tuple[int, int]) -> Found:
        """Distances and ids, as arrays of that GPU."""
        if self.key != (gpu, *shape):
            if not self.key:
                size = 12 * MOST_RESULTS + 4 * MOST_VALUES
                self._bytes = np.frombuffer(cp.cuda.alloc_pinned_memory(size), np.uint8, size)
                self._values = self._bytes[12 * MOST_RESULTS :].view(np.float32)
                self._address = address(self._values)
            memory = cp.cuda.UnownedMemory(address(self._bytes), len(self._bytes), self._bytes, gpu)
            places = (8 * shape[0] * shape[1], np.float32), (0, np.int64)
            self._on_host = [np.ndarray(shape, dtype, self._bytes, start) for start, dtype in places]
            self._on_card = [cp.ndarray(shape, dtype, cp.cuda.MemoryPointer(memory, start)) for start, dtype in places]
            self.key = gpu, *shape
        return self._on_card[0], self._on_card[1]

    def holding(self, queries: Array) -> int:
        """The address of a copy. It comes after `for_results`."""
        self._values[: queries.size] = queries.reshape(-1)
        return self._address

    def results(self) -> Found:
        """Waits for them."""
        cp.cuda.get_current_stream().synchronize()
        return self._on_host[0].copy(), self._on_host[1].copy()


room = _Room()


class Source(NamedTuple):
    """Where the float32 queries lie."""

    shape: tuple[int, int]
    is_pinned: bool
    to_unit_length: bool  # which those on the card have


class Begun(NamedTuple):
    """A replay's results, and what `Replay.run` says is left to do."""

    out: Found
    wanted: Array | None
    growths: Array | None


class Replay:
    """It holds no array, and serves while the lists that it was recorded for do."""

    def __init__(self, source: Source, k: int, rounds: Rounds, rescoring: Rescoring | None) -> None:
        """With `rescoring`, the rounds find the shortlists."""
        card, count, turn = rounds.scanner.card, source.shape[0], rounds.view.quantizer.rotation

        def launch(workspace: Workspace, queries: Array, *operands: Array) -> list[Array]:
            (distances, ids, hidden), filter = operands[:3], lay_out(operands[3:])

            def padded(rows: Array, width: int, copies: bool = False) -> Array:
                if width == rows.shape[1] and not copies:
                    return rows
                wide = workspace.empty((count, width), np.float32)
                launch_threads(workspace, kernel(card, ROWS, "pad_rows"), count * width, rows, *rows.shape, width, wide)
                return wide

            queries, listed = padded(queries, source.shape[1], source.is_pinned), (distances, ids)
            if source.to_unit_length:
                unit_rows = kernel(card, APPEND, "unit_rows")
                launch_threads(workspace, unit_rows, WARP * count, queries, *source.shape, queries)
            turned = queries if turn is None else rotation.launch_rotation(workspace, card, queries, turn)
            for_centres, width = padded(turned, rounds.centres.dim), rounds.scanner.codes.dim
            for_lists = padded(for_centres if width >= rounds.centres.dim else turned, width)
            if rescoring:
                shape = count, rounds.kept
                listed = workspace.empty(shape, np.float32), workspace.empty(shape, np.int64)
            results = [rounds.launch(workspace, for_centres, for_lists, listed, hidden, filter or None)]
            if rescoring:
                queries = padded(queries, rescoring.scanner.codes.dim)
                results.append(rescoring.launch(workspace, queries, listed, (distances, ids), workspace.alarm()))
            return [x for x in results if x is not None]

        # Each word of a filter stands as an address.
        shapes = source.shape, (count, k), (count, k), *[()] * (1 + bool(rounds.view.filter) * DeviceFilter.c_size // 8)
        self._recording = Recording(launch, *(Placeholder(0, shape, np.float32) for shape in shapes))
        self._count, self._apart = count, round_up(4 * count, ALIGNMENT)
        self.nbytes = self._recording.scratch_bytes + 2 * self._apart

    @staticmethod
    def is_possible(count: int, rounds: Rounds, rescoring: Rescoring | None) -> bool:
        """Whether the search is nothing but launches."""
        lists, rotates = rounds.view.lists, rounds.view.quantizer.rotation is not None
        if (rotates and count > rotation.FEW_ROWS) or (rescoring and not can_record(lists, count * rounds.kept)):
            return False
        return (rounds.steps is None or count <= plan.most_widened(lists.nlist)) and rounds.most_bytes(
            count
        ) <= rounds.budget

    def fits(self, card: Card) -> bool:
        """Asking the driver is slow, so it looks at the pool first."""
        if self.nbytes <= SMALL_BYTES:
            return True
        at_hand = 0 if uses_torch_memory() else min(cp.get_default_memory_pool().free_bytes(), DEFAULT_SCRATCH_BYTES)
        return self.nbytes <= at_hand or self.nbytes <= scratch_budget(card, None)

    def run(self, queries: int, out: Found, hidden: Array | None, filter: DeviceFilter | None) -> tuple[Array, Array]:
        """On the host, or None: the probes of queries that are left wanting, and the shortlists' `growths`."""
        scratch, stream = cp.cuda.alloc(self.nbytes), cp.cuda.get_current_stream().ptr
        wanted, growths = scratch.ptr, scratch.ptr + self._apart
        words = () if filter is None else memoryview(bytes(filter)).cast("q")
        given = queries, out[0].data.ptr, out[1].data.ptr, 0 if hidden is None else hidden.data.ptr, *words
        self._recording.enqueue(stream, growths + self._apart, (*given, wanted, growths))
        if not alarm_raised(stream):
            return None, None
        left = wait_for(cp.ndarray((self._count,), np.int32, scratch))
        has_growths = len(self._recording.results) > 1
        grown = cp.ndarray((self._count,), np.uint8, scratch + self._apart).get() if has_growths else None
        return left if left is not None and left.any() else None, grown
