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
    per_row = 8 * dim + tiles.scans * plan.packed_bytes(dim)
    assert tiles.rows * per_row + tiles.queries * (4 * dim + 60 * k) + tiles.pair_bytes + tiles.spare_bytes <= budget
    assert math.prod(plan.plan_direct(tiles.queries, tiles.rows, k, 8, tiles.pair_bytes)) * 8 <= tiles.pair_bytes
    if tiles.scans:
        assert tiles.queries * 8 * plan.candidate_capacity(queries, rows, k) <= tiles.pair_bytes


@given(st.integers(1, 10**6), st.integers(5000, 10**7), st.integers(1, 1024), st.integers(1, 1000), st.integers(22, 33))
def test_an_indexs_tiles_fit_the_budget(card, queries, rows, dim, k, log_budget):
    tiles = plan.plan_tiles(card, queries, rows, dim, k, 2**log_budget, 0, 0, 0)
    assert tiles.queries * 60 * k + tiles.pair_bytes + tiles.spare_bytes <= 2**log_budget


def test_an_index_keeps_no_room_for_packing_rows(card):
    packed, unpacked = (plan.plan_tiles(card, 10**4, 4096, 128, 8, 3 * 10**8, 0, 0, pack) for pack in (0, 272))
    assert packed.scans and packed.queries == 10**4 > unpacked.queries


def test_a_budget_too_small_is_refused_with_one_that_works(card):
    with pytest.raises(MemoryError, match="max_memory is 100 bytes") as refusal:
        plan.plan_tiles(card, 50, 5000, 128, 10, 100, 512, 1024, 272)
    needed = int(str(refusal.value).split()[-1].replace(",", ""))
    assert plan.plan_tiles(card, 50, 5000, 128, 10, needed, 512, 1024, 272).queries == 1


def test_only_large_searches_are_scanned(card):
    assert plan.worth_scanning(card, 100, 10**6, 128, 10)
    assert not plan.worth_scanning(card, 1, 10**6, 128, 10)
    assert not plan.worth_scanning(card, 10**4, 10**6, 128, 10**5)


@pytest.mark.parametrize("rows", [1024, 4097, 10**6, 2**24])
@pytest.mark.parametrize("k", [1, 10, 256])
def test_a_sample_leaves_room_for_its_candidates(rows, k):
    capacity = plan.candidate_capacity(10**4, 2**24, k)
    halvings, rank, _ = plan.plan_sample(rows, 128, k, capacity, 2)
    tiles = plan.sample_tiles(rows, halvings)
    assert 0 < tiles * plan.TILE_ROWS < rows + plan.TILE_ROWS and rank <= plan.MAX_RANK
    assert rank * rows / (tiles * plan.TILE_ROWS) < capacity / 2


@pytest.mark.parametrize(("k", "share"), [(10, 0.25), (100, 0.001), (1024, 0.03)])
def test_safe_rank_is_seldom_too_bold(k, share):
    rank = plan.safe_rank(k, share)
    assert sum(math.comb(k - 1, n) * share**n * (1 - share) ** (k - 1 - n) for n in range(rank, k)) < plan.RISK


@pytest.mark.parametrize("rows", [1024, 1155, 10**5])
def test_the_shuffle_is_a_permutation_that_starts_evenly(rows):
    order = np.arange(rows) * plan.golden_step(rows) % rows
    assert len(np.unique(order)) == rows
    assert np.diff(np.sort(order[:32]), append=rows).max() < rows / 8


@pytest.mark.parametrize("many_queries", [False, True])
def test_shared_memory_holds_every_scan_with_two_stages(card, many_queries):
    for tiles_along in range(1, 20):
        groups, resident = plan.plan_scan(card, many_queries, tiles_along)
        stage, barriers = (1 if resident else 1 + groups), (256 if card.arch > 75 else 0)
        assert (groups * resident + 2 * stage) * plan.TILE_BYTES + barriers <= card.max_shared


@given(st.integers(1, 10**5), st.integers(1, 10**5), st.sampled_from([(4, 8), (4, 16), (8, 16)]))
def test_a_collector_has_room_for_k_and_a_round_more(card, queries, k, sizes):
    threads, capacity, spills = plan.plan_collecting(card, queries, k, *sizes)
    slabs = threads // 32 * plan.slab_bytes(sizes[0])
    assert capacity >= k + threads and slabs <= 44 << 10
    assert spills or slabs + 8 * threads + capacity * sizes[1] < card.max_shared


@pytest.mark.parametrize("k", [1, 10, 512, 513, 12_000])
def test_a_safe_sample_is_safer_than_the_first(k):
    bold, careful = plan.plan_sample(10**6, 128, k, 8 * k + 2048, 2), plan.safe_sample(10**6, k, 64 * k + 2048)
    assert careful.slack_share == 1 and careful.rank <= plan.MAX_RANK
    assert careful.rank == k or careful.rank * 2**careful.halvings >= 2 * bold.rank * 2**bold.halvings


@pytest.mark.parametrize("capacity", [256, 640, 2048, 16384])
@pytest.mark.parametrize("rows", [256, 6000, 10**7])
def test_a_samples_scores_fit_the_memory_of_the_candidates(card, rows, capacity):
    for k in (1, 5, 60):
        for sample in (plan.safe_sample(rows, k, capacity), plan.plan_sample(rows, 16, k, capacity, 2)):
            spans = plan.sample_spans(card, 1, rows, sample, capacity)
            assert sample.rank <= 32 * spans <= 2 * capacity


@given(st.integers(1, 5000), st.integers(1, 4096), st.integers(4 * 10**6, 10**9), st.booleans())
def test_a_deny_list_that_is_struck_from_a_longer_search_fits_beside_a_mask(card, k, dim, budget, packed):
    wanted, row_pack = k + plan.most_denied(k, budget), 0 if packed else plan.packed_bytes(dim)
    assert plan.plan_tiles(card, 1, 10**7, dim, wanted, budget // 2, 4 * dim, 8 * dim, row_pack).queries == 1
