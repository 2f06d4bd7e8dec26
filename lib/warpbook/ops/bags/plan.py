"""From the tables' widths, the number of ids and the card to the warps of a launch. kernels/rows.cuh has the terms."""

from collections.abc import Sequence
from typing import NamedTuple

from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, ceil_div, round_up

THREADS, VALUES, LOG_WARP = 64, 16, 5  # as in the kernels
WARPS = THREADS // WARP
# A bag gets more teams until a warp has up to this many ids. Joining teams costs time, but so does waiting for a slow
# warp. With several tables a warp takes longer to find its bags, so it gets more.
LEAST_LOG_IDS, MOST_LOG_IDS, MOST_LOG_IDS_OF_SEVERAL = 4, 6, 7
WARPS_PER_SM = 32  # that are resident. A call that cannot give each the most ids gives fewer.
MOST_LOG_ROUNDS = 2  # Short bags take less time to pool than to find, so a warp takes several sets of them in turn,
ROUND_WARPS_PER_SM = 24  # if that leaves this many warps.
LONGEST_SHORT_BAG = 16
FEW_IDS = 1024  # one warp pools these sooner than the host can allocate scratch for pieces
# A piece of under 64 ids is mostly overhead, and a warp with over 256 keeps the card waiting at the end.
LEAST_LOG_PIECE, MOST_LOG_PIECE = 6, 8
PIECES_PER_SM = 16  # Most calls have no long bag, and the warps that look for one take the place of others.
MOST_SCRATCH_BYTES = 64 << 20
NO_PIECES = 30  # the logarithm of a size that no bag reaches


class RowSplit(NamedTuple):
    """How a table's rows are shared out: in `spans` spans, each read by a team of lanes."""

    log_lanes: int
    spans: int

    @property
    def lanes(self) -> int:
        return self.spans << self.log_lanes

    def warps(self, log_rounds: int) -> int:
        """Those that 32 bags take, with so many rounds. No warp takes more bags than it has lanes."""
        return self.lanes >> min(log_rounds, self.log_lanes)


class Plan(NamedTuple):
    """For a call with at most so many ids."""

    splits: Sequence[RowSplit]
    bags: int  # in each table
    log_rounds: int  # of the most bags that a team takes in turn
    least_warps: int  # for bags, with that many rounds
    log_ids_per_warp: int  # there may be one more for every so many ids
    log_piece: int
    slots: int  # for pieces, in each span
    most_spans: int
    partial_size: int  # floats in a slot

    @property
    def arrivals_bytes(self) -> int:
        return round_up(8 * self.slots * self.most_spans, 16)

    @property
    def scratch_bytes(self) -> int:
        return self.arrivals_bytes + 4 * self.slots * self.most_spans * self.partial_size

    def launch(self, id_count: int) -> tuple[int, int, int, int]:
        """The blocks for bags and for pieces, the logarithm of each bag's teams, and the warps for 32 samples.

        Below 0, a team takes several bags in turn. For several tables the kernel applies the same rule to each.
        The last is 0 unless there are several, and as many ids as bags.
        """
        log_teams, warps_per_set, bag_warps = 0, 0, self.least_warps + (id_count >> self.log_ids_per_warp)
        if len(self.splits) == 1:
            log_lanes, spans = self.splits[0]
            doublings = (bag_warps // self.least_warps).bit_length() - 1
            log_teams = min(doublings - min(self.log_rounds, log_lanes), LOG_WARP - log_lanes)
            bag_warps = -(-self.bags >> LOG_WARP - log_lanes - log_teams) * spans
        elif id_count == self.bags * len(self.splits):
            bag_warps, warps_per_set = self.least_warps, self.least_warps // ceil_div(self.bags, WARP)
        piece_warps = -(-id_count >> self.log_piece) * self.most_spans if self.slots else 0
        return -(-bag_warps // WARPS), -(-piece_warps // WARPS), log_teams, warps_per_set


def split_row(columns: int) -> RowSplit:
    log_lanes = min(_log_above(ceil_div(columns, VALUES)), LOG_WARP)
    return RowSplit(log_lanes, ceil_div(columns, VALUES << log_lanes))


def plan(card: Card, splits: Sequence[RowSplit], bags: int, id_count: int, length: int | None) -> Plan:
    """For `bags` bags in each table. `length` is that of every bag, or None if they are ragged."""
    most_log_ids = MOST_LOG_IDS_OF_SEVERAL if len(splits) > 1 else MOST_LOG_IDS
    log_ids = max(LEAST_LOG_IDS, min(_log_above(id_count // (WARPS_PER_SM * card.sm_count)), most_log_ids))
    log_rounds = _log_rounds(card, bags * sum(one.lanes for one in splits) // WARP)
    if id_count > LONGEST_SHORT_BAG * bags * len(splits):
        log_rounds = min(log_rounds, 1)
    warps = splits, bags, log_rounds, ceil_div(bags, WARP) * sum(one.warps(log_rounds) for one in splits), log_ids

    most_spans, partial_size = max(one.spans for one in splits), (VALUES + 2) << max(one.log_lanes for one in splits)
    fills_card = _log_above(id_count * most_spans // (PIECES_PER_SM * card.sm_count))
    fits_scratch = _log_above(ceil_div(id_count * most_spans * 4 * (partial_size + 2), MOST_SCRATCH_BYTES))
    log_piece = max(min(fills_card, MOST_LOG_PIECE), LEAST_LOG_PIECE, fits_scratch)
    if id_count <= FEW_IDS or (id_count if length is None else length) <= 1 << log_piece:
        return Plan(*warps, NO_PIECES, 0, most_spans, partial_size)
    return Plan(*warps, log_piece, ceil_div(id_count, 1 << log_piece), most_spans, partial_size)


def _log_rounds(card: Card, rounds: int) -> int:
    """Each warp's share of all the rounds, if enough warps are left to fill the card."""
    return min(_log_below(rounds // (ROUND_WARPS_PER_SM * card.sm_count)), MOST_LOG_ROUNDS)


def _log_below(count: int) -> int:
    return max(count.bit_length() - 1, 0)


def _log_above(count: int) -> int:
    return max(count - 1, 0).bit_length()
