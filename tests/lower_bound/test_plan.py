from hypothesis import given
from hypothesis import strategies as st

from warpbook.ops.lower_bound import plan
from warpbook.ops.lower_bound.plan import merge_axes, split_axes

sizes = st.builds(lambda power, step: max(0, 2**power + step), st.integers(0, 36), st.integers(-3, 1000))


@given(size=sizes, needles=sizes, budget=sizes)
def test_a_guide_fits_its_budget_and_covers_the_haystack(card, size, needles, budget):
    for key_bytes in (1, 2, 4, 8, 16):
        guide = plan.plan_guide(card, size, key_bytes, needles, budget)
        assert guide is None or guide.nbytes <= budget
        if isinstance(guide, plan.Tree):
            last_sample = plan.SPANS * guide.fanout
            assert last_sample * guide.spacing >= size - 1
            assert max(last_sample, guide.fanout * guide.spacing) < 2**30
            assert guide.fanout <= plan.MAX_FANOUT


def test_only_many_needles_get_a_guide(card):
    assert plan.plan_guide(card, 2**28, 4, 1000, 2**30) is None
    assert isinstance(plan.plan_guide(card, 2**25, 4, 2**22, 2**30), plan.Tree)
    assert plan.plan_guide(card, 2**25, 2, 2**22, 2**30) == plan.Table(65536)


def test_few_needles_get_a_team_each(card):
    assert [plan.plan_direct(card, needles).lanes for needles in (1, 10**6)] == [32, 1]


def test_axes_merge_where_both_arrays_allow():
    assert merge_axes((2, 1, 3, 4), (96, 7, 32, 8), (96, 9, 32, 8)) == [(24, 8, 8)]
    assert merge_axes((4, 3), (4, 16), (8, 32)) == [(12, 4, 8)]
    assert merge_axes((4, 3), (4, 16), (24, 8)) == [(4, 4, 24), (3, 16, 8)]


def test_the_shortest_axes_become_launches():
    assert split_axes([(5, 100, 1), (2, 10, 7), (9, 1, 3)], 2, arrays=2) == (
        [(0, 0), (10, 7)],
        [(5, 100, 1), (9, 1, 3)],
    )
    assert split_axes([], 1, arrays=2) == ([(0, 0)], [(1, 0, 0)])


@given(size=sizes, haystacks=st.integers(1, 10**6), needles=sizes.filter(bool))
def test_a_resident_haystack_fits_the_card(card, size, haystacks, needles):
    for key_bytes in (1, 4, 16):
        route = plan.plan_unguided(card, size, key_bytes, haystacks, needles)
        if isinstance(route, plan.Resident):
            assert size * key_bytes <= route.shared_bytes * route.spacing
            assert route.shared_bytes <= card.max_shared and route.spacing.bit_count() == 1
            assert route.threads % 32 == 0 and route.threads <= 1024 and route.blocks_each >= 1


def test_buckets_and_batches_live_in_shared_memory(card):
    assert plan.plan_guide(card, 1000, 4, 2**24, 2**30) is None
    assert isinstance(plan.plan_unguided(card, 1000, 4, 1, 2**24), plan.Resident)
    assert isinstance(plan.plan_unguided(card, 4096, 4, 4096, 1024), plan.Resident)
    assert plan.plan_unguided(card, 65536, 4, 256, 16384).spacing > 1
    assert plan.plan_unguided(card, 4096, 4, 10**6, 1) == plan.Direct(1)
