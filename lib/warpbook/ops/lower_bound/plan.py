"""Chooses how to search, from sizes and strides alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from warpbook.runtime.cards import MAX_THREADS_PER_SM
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, round_up

NO_LIMIT = 1 << 62  # as a budget

WARPS_PER_SM = MAX_THREADS_PER_SM // WARP
NEEDLES_PER_THREAD = 4  # in the table's and the resident kernel

# A guide is a table or a tree that is built before a search. That takes a launch, which fewer needles do not repay.
NEEDLES_FOR_A_GUIDE = 1 << 17
NEEDLES_PER_ENTRY = 8  # a table's entry costs a binary search that shares no reads with its neighbours
NEEDLES_PER_SAMPLE = 3  # a sample costs a trip to memory, and half as many samples cost a needle up to one more
SAMPLE_BYTES = 256  # of haystack for each sample, at least: four trips to memory, of which a needle makes one or two
L2_SHARES = 3  # the tree must stay in L2 while the haystack flows through it, and each half of L2 keeps its own copy
BURST_BYTES, NODES, SPANS, MAX_FANOUT = 64, 1024, 1022, 4096  # as in tree.cu

# A block copies the haystack before its first needle. Each needle saves about as many reads as this many keys take.
RESIDENT_KEYS_PER_NEEDLE = 16
RESIDENT_BYTES = 64 << 10  # every card has so much, and a larger copy would leave an SM with one block
QUICK_COPY_BYTES = 32 << 10  # a longer copy costs as much as a guide does
RUN_BYTES = 32  # between the samples of a larger haystack, at most: one sector, so that a needle makes one more trip
NEEDLES_TO_SAMPLE = 1 << 19  # in all; gathering the samples delays the start by about 5 µs
MIN_THREADS, MAX_THREADS = 64, 1024  # in a resident block
NEEDLES_PER_COPIED_KEY = 8  # with so many the copy hardly counts, and more blocks let the SMs finish together
MIN_BLOCK_NEEDLES = 4096  # even for few keys, since a block's start costs as much as its first thousand


@dataclass(frozen=True)
class Direct:
    """A binary search for each needle, by so many threads."""

    lanes: int


@dataclass(frozen=True)
class Resident:
    """Each block searches its own copy of one haystack, or of every `spacing`-th key."""

    blocks_each: int
    threads: int
    shared_bytes: int
    spacing: int


@dataclass(frozen=True)
class Table:
    """The answer for every value of an 8- or 16-bit key."""

    entries: int

    @property
    def nbytes(self) -> int:
        return 8 * self.entries


@dataclass(frozen=True)
class Tree:
    """Every `spacing`-th key as a sample, and every `fanout`-th sample in a binary tree, the top."""

    fanout: int
    spacing: int
    key_bytes: int

    @property
    def nbytes(self) -> int:
        return NODES * (self.key_bytes + 1) + SPANS * (self.fanout + 1) * (self.key_bytes + 2)


Guide: TypeAlias = Table | Tree
Route: TypeAlias = Direct | Resident | Guide
Axis: TypeAlias = tuple[int, ...]  # its size, and the stride of each array along it


def plan_guide(card: Card, size: int, key_bytes: int, needles: int, budget: int) -> Guide | None:
    """What to build, within `budget` bytes, before searching `size` keys for so many needles."""
    if needles < NEEDLES_FOR_A_GUIDE or not size:
        return None
    if key_bytes <= 2:
        table = Table(256**key_bytes)
        return table if needles >= NEEDLES_PER_ENTRY * table.entries and table.nbytes <= budget else None
    if resident_bytes(size, key_bytes) <= RESIDENT_BYTES:
        return None
    room = min(card.l2_bytes // L2_SHARES, budget) - Tree(0, 0, key_bytes).nbytes
    max_fanout = min(room // (key_bytes + 2) // SPANS, max(1, int(needles / NEEDLES_PER_SAMPLE) // SPANS), MAX_FANOUT)
    if max_fanout < 1:
        return None
    # Samples that begin a burst leave the fewest bursts between them.
    spacing = round_up(ceil_div(size, SPANS * max_fanout), BURST_BYTES // key_bytes)
    spacing = max(spacing, min(SAMPLE_BYTES // key_bytes, ceil_div(size, SPANS)))
    fanout = ceil_div(size, SPANS * spacing)
    return Tree(fanout, spacing, key_bytes) if fanout * spacing < 1 << 30 else None  # the kernel counts them in an int


def plan_unguided(card: Card, size: int, key_bytes: int, haystacks: int, needles_each: int) -> Direct | Resident:
    """How to search so many haystacks of `size` keys, with nothing built beforehand."""
    direct, whole = plan_direct(card, haystacks * needles_each), resident_bytes(size, key_bytes)
    if direct.lanes > 1 or not size or needles_each < max(MIN_THREADS, size // RESIDENT_KEYS_PER_NEEDLE):
        return direct
    if whole > QUICK_COPY_BYTES and haystacks * needles_each < NEEDLES_FOR_A_GUIDE:
        return direct
    shared_bytes, samples = min(whole, RESIDENT_BYTES), RESIDENT_BYTES // key_bytes
    repays_sampling = needles_each >= samples and haystacks * needles_each >= NEEDLES_TO_SAMPLE
    if whole > shared_bytes and not (repays_sampling and whole <= samples * RUN_BYTES):
        return direct
    # A thread for every 64 bytes lets the blocks that fit in an SM's shared memory fill it with threads.
    threads = max(min(256, round_up(ceil_div(needles_each, NEEDLES_PER_THREAD), WARP)), shared_bytes // 64)
    threads = min(max(threads, MIN_THREADS), MAX_THREADS)
    to_fill = ceil_div(card.sm_count * MAX_THREADS_PER_SM, threads * haystacks)
    blocks_each = max(to_fill, needles_each // (max(NEEDLES_PER_COPIED_KEY * size, MIN_BLOCK_NEEDLES)))
    blocks_each = min(blocks_each, ceil_div(needles_each, threads * NEEDLES_PER_THREAD))
    return Resident(blocks_each, threads, shared_bytes, whole // shared_bytes)


def plan_direct(card: Card, needles: int) -> Direct:
    """A warp for each needle is quicker than a thread, as long as all the warps can run at once."""
    return Direct(WARP if needles <= WARPS_PER_SM * card.sm_count else 1)


def resident_bytes(size: int, key_bytes: int) -> int:
    return key_bytes << (size - 1).bit_length()


def merge_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[Axis]:
    """The fewest axes that visit the same elements of several arrays, in the second array's order, outermost first."""
    merged: list[Axis] = []
    axes = (axis for axis in zip(shape, *strides, strict=True) if axis[0] > 1)
    for size, *steps in sorted(axes, key=lambda axis: -abs(axis[2])):
        whole = tuple(size * step for step in steps)
        outer_size = merged.pop()[0] if merged and merged[-1][1:] == whole else 1
        merged.append((outer_size * size, *steps))
    return merged


def split_axes(axes: list[Axis], count: int, arrays: int) -> tuple[list[tuple[int, ...]], list[Axis]]:
    """A kernel walks the `count` longest axes. The others become launches: returns their offsets, and those axes."""
    walked = [(1, *[0] * arrays)] * (count - len(axes)) + axes
    launches = [(0,) * arrays]
    while len(walked) > count:
        size, *steps = walked.pop(walked.index(min(walked)))
        launches = [
            tuple(offset + i * step for offset, step in zip(launch, steps, strict=True))
            for launch in launches
            for i in range(size)
        ]
    return launches, walked
