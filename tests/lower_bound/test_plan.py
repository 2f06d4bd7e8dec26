from hypothesis import given
from hypothesis import strategies as st

from warpbook.ops.lower_bound import plan
from warpbook.ops.lower_bound.gpu import merge_axes

sizes = st.builds(lambda power, step: max(0, 2**power + step), st.integers(0, 36), st.integers(-3, 1000))


@given(size=sizes, needles=sizes, budget=sizes)
def test_a_guide_fits_its_budget_and_covers_the_haystack(card, size, needles, budget):
    for key_bytes in (1, 2, 4, 8, 16):
        guide = plan.plan_guide(card, size, key_bytes, needles, budget)
        assert guide is None or guide.nbytes <= budget
        if isinstance(guide, plan.Tree):
            last_sample = (2**plan.TOP_LEVELS - 2) * guide.fanout
            assert last_sample * guide.spacing >= size - 1
            assert max(last_sample, guide.spacing) < 2**30


def test_only_many_needles_get_a_guide(card):
    assert plan.plan_guide(card, 2**28, 4, 1000, 2**30) is None
    assert isinstance(plan.plan_guide(card, 2**25, 4, 2**22, 2**30), plan.Tree)
    assert plan.plan_guide(card, 2**25, 2, 2**22, 2**30) == plan.Table(65536)


def test_few_needles_get_a_team_each(card):
    assert [plan.plan_lanes(card, needles) for needles in (1, 10**6)] == [32, 1]


def test_axes_merge_where_both_arrays_allow():
    assert merge_axes((2, 1, 3, 4), (96, 7, 32, 8), (96, 9, 32, 8)) == [(24, 8, 8)]
    assert merge_axes((4, 3), (4, 16), (8, 32)) == [(12, 4, 8)]
    assert merge_axes((4, 3), (4, 16), (24, 8)) == [(4, 4, 24), (3, 16, 8)]
