"""Chooses how to search, from sizes alone."""

from dataclasses import dataclass
from typing import TypeAlias

from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import ceil_div

# A guide costs a launch and a trip to memory before the search can start. Fewer needles do not repay that.
NEEDLES_FOR_A_GUIDE = 1 << 18
KEYS_FOR_A_TREE = 1 << 14  # a smaller haystack is searched in L1
NEEDLES_PER_SAMPLE = 8  # taking a sample costs about as much as one needle's visit to the haystack
MIN_SPACING = 32
TOP_BYTES = 32 << 10  # lets several blocks share a multiprocessor, and leaves room for L1
WINDOW_BYTES = 32  # one sector
TEAM_THREADS_PER_SM = 256  # beyond this, the extra keys that teams read cost more than the steps that they save


@dataclass(frozen=True)
class Table:
    """The answer for every value of an 8- or 16-bit key."""

    entries: int

    @property
    def nbytes(self) -> int:
        return 8 * self.entries


@dataclass(frozen=True)
class Tree:
    """Every `spacing`-th key as a sample, and every `fanout`-th sample in a binary tree of `levels` levels."""

    levels: int
    fanout: int
    spacing: int
    sample_count: int
    key_bytes: int

    @property
    def top_bytes(self) -> int:
        return self.key_bytes << self.levels

    @property
    def nbytes(self) -> int:
        return self.top_bytes + self.key_bytes * self.sample_count


Guide: TypeAlias = Table | Tree


def plan_guide(card: Card, size: int, key_bytes: int, needles: int, budget: int) -> Guide | None:
    """What to build, within `budget` bytes, before searching `size` keys for so many needles."""
    if needles < NEEDLES_FOR_A_GUIDE:
        return None
    if key_bytes <= 2 and (table := Table(256**key_bytes)).nbytes <= budget:
        return table
    # The samples must stay in L2 while the haystack flows through it.
    samples = min(needles // NEEDLES_PER_SAMPLE, min(card.l2_bytes // 6, budget // 2) // key_bytes)
    if size < KEYS_FOR_A_TREE or samples < 256:
        return None
    spacing = MIN_SPACING * ceil_div(size, MIN_SPACING * samples)
    gaps = ceil_div(size, spacing)
    levels = min(TOP_BYTES // key_bytes, gaps // 4).bit_length() - 1
    if levels < 4 or spacing >= 1 << 30:  # the kernel copies the top in 16 bytes, and counts a gap's keys in an int
        return None
    top_gaps = (1 << levels) - 2
    fanout = ceil_div(gaps, top_gaps)
    return Tree(levels, fanout, spacing, top_gaps * fanout + 64 // key_bytes, key_bytes)


def plan_lanes(card: Card, needles: int) -> int:
    """How many threads search for one needle. Few needles leave threads idle, which can shorten the search."""
    spare = card.sm_count * TEAM_THREADS_PER_SM // needles
    return 32 if spare >= 32 else 4 if spare >= 4 else 1
