"""Chooses how to search, from sizes alone."""

from dataclasses import dataclass
from typing import TypeAlias

from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div

# A guide costs a launch and a trip to memory before the search can start. Fewer needles do not repay that.
NEEDLES_FOR_A_GUIDE = 1 << 17
NEEDLES_PER_ENTRY = 8  # a table's entry costs a binary search that shares no reads with its neighbours
NEEDLES_PER_SAMPLE = 6  # each sample costs a trip to memory, but sparser ones make for worse guesses
MIN_SPACING = 32  # keys per sample: a guess among fewer is no better
TOP_LEVELS = 10  # a deeper top takes more instructions than it saves, and the room of L1
WARPS_PER_SM = 64  # a warp per needle is quicker than a thread per needle as long as all the warps run at once
NO_LIMIT = 1 << 62  # as a budget or a count of needles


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
    def top_bytes(self) -> int:
        return self.key_bytes << TOP_LEVELS

    @property
    def nbytes(self) -> int:
        return self.top_bytes + self.key_bytes * (((1 << TOP_LEVELS) - 2) * self.fanout + 1)


Guide: TypeAlias = Table | Tree


def plan_guide(card: Card, size: int, key_bytes: int, needles: int, budget: int) -> Guide | None:
    """What to build, within `budget` bytes, before searching `size` keys for so many needles."""
    if needles < NEEDLES_FOR_A_GUIDE or not size:
        return None
    if key_bytes <= 2:
        table = Table(256**key_bytes)
        return table if needles >= NEEDLES_PER_ENTRY * table.entries and table.nbytes <= budget else None
    top_gaps = (1 << TOP_LEVELS) - 2
    # The samples must stay in L2 while the haystack flows through it.
    room = min(card.l2_bytes // 6, budget) // key_bytes - top_gaps - 3
    if room < top_gaps:
        return None
    fanout = max(1, min(room, needles // NEEDLES_PER_SAMPLE, size // MIN_SPACING) // top_gaps)
    spacing = ceil_div(size, top_gaps * fanout)
    return Tree(fanout, spacing, key_bytes) if spacing < 1 << 30 else None  # the kernel counts a gap's keys in an int


def plan_lanes(card: Card, needles: int) -> int:
    """How many threads search for one needle. Few needles leave threads idle, which can shorten the search."""
    return 32 if needles <= WARPS_PER_SM * card.sm_count else 1
