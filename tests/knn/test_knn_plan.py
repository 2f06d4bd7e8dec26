"""Launch plans, for each generation of card, without a GPU."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warpbook.ops.knn import plan


@given(st.integers(1, 10**6), st.integers(1, 10**10), st.integers(1, 4096), st.integers(1, 5000), st.integers(22, 33))
def test_tiles_fit_the_budget(card, queries, rows, dim, k, log_budget):
    budget, k = 2**log_budget, min(k, rows)
    tiles = plan.plan_tiles(card, queries, rows, dim, k, budget, 4 * dim, 8 * dim, plan.packed_bytes(dim))
    assert 0 < tiles.queries <= queries and 0 < tiles.rows <= rows
    per_row = 8 * dim + tiles.filtered * plan.packed_bytes(dim)
    assert tiles.rows * per_row + tiles.queries * (4 * dim + 60 * k) + tiles.direct_bytes <= budget
    assert math.prod(plan.plan_direct(tiles.queries, tiles.rows, k, 8, tiles.direct_bytes)) * 8 <= tiles.direct_bytes
    if tiles.filtered:
        assert tiles.queries * 4 * plan.nominee_capacity(k) <= tiles.direct_bytes


@given(st.integers(1, 10**6), st.integers(5000, 10**7), st.integers(1, 1024), st.integers(1, 1000), st.integers(22, 33))
def test_an_indexs_tiles_fit_the_budget(card, queries, rows, dim, k, log_budget):
    tiles = plan.plan_tiles(card, queries, rows, dim, k, 2**log_budget, 0, 0, 0)
    per_query = 60 * k + tiles.filtered * plan.packed_bytes(dim)
    assert tiles.queries * per_query + tiles.direct_bytes <= 2**log_budget


def test_an_index_keeps_no_room_for_packing_rows(card):
    packed, unpacked = (plan.plan_tiles(card, 10**4, 4096, 128, 8, 3 * 10**8, 0, 0, pack) for pack in (0, 272))
    assert packed.filtered and packed.queries == 10**4 > unpacked.queries


def test_a_budget_too_small_is_refused_with_one_that_works(card):
    with pytest.raises(MemoryError, match="max_memory is 100 bytes") as refusal:
        plan.plan_tiles(card, 50, 5000, 128, 10, 100, 512, 1024, 272)
    needed = int(str(refusal.value).split()[-1].replace(",", ""))
    assert plan.plan_tiles(card, 50, 5000, 128, 10, needed, 512, 1024, 272).queries == 1


def test_only_large_searches_are_filtered(card):
    assert plan.worth_filtering(card, 100, 10**6, 128, 10)
    assert not plan.worth_filtering(card, 1, 10**6, 128, 10)
    assert not plan.worth_filtering(card, 10**4, 10**6, 128, 10**5)


@pytest.mark.parametrize("rows", [1024, 4097, 10**6, 2**24])
@pytest.mark.parametrize("k", [1, 10, 256])
def test_a_sample_leaves_room_for_its_nominees(rows, k):
    tiles, rank = plan.plan_sample(rows, k)
    assert 0 < tiles * plan.TILE_ROWS <= rows and rank <= plan.MAX_RANK
    assert rank * rows / (tiles * plan.TILE_ROWS) < plan.nominee_capacity(k) / 2


@pytest.mark.parametrize(("k", "share"), [(10, 0.25), (100, 0.001), (1024, 0.03)])
def test_safe_rank_is_seldom_too_bold(k, share):
    rank = plan.safe_rank(k, share)
    assert sum(math.comb(k - 1, n) * share**n * (1 - share) ** (k - 1 - n) for n in range(rank, k)) < plan.RISK


@pytest.mark.parametrize("rows", [1024, 1155, 10**5])
def test_the_shuffle_is_a_permutation_that_starts_evenly(rows):
    order = np.arange(rows) * plan.golden_step(rows) % rows
    assert len(np.unique(order)) == rows
    assert np.diff(np.sort(order[:32]), append=rows).max() < rows / 8


@pytest.mark.parametrize("queries", [17, 129])
def test_shared_memory_holds_every_scan(card, queries):
    for dim in range(1, 1100, 64):
        groups, resident, _ = plan.plan_scan(card, queries, dim)
        stage, stages = (1 if resident else 1 + groups), (2 if card.arch == 90 else 1)
        assert (groups * resident + stages * stage) * plan.TILE_BYTES + groups * 8192 + 256 <= card.max_shared
