"""The nearest centre, against float64 arithmetic on differences."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from warpbook.datasets import blobs
from warpbook.datasets.synthetic import VECTOR_KINDS, hard_vectors
from warpbook.ops.kmeans import gpu_nearest, plan
from warpbook.runtime.compiler import compile_kernels


def true_nearest(x, centres, inner_product=False):
    centres = centres.astype(np.float64)
    costs = (-(row * centres).sum(1) if inner_product else ((row - centres) ** 2).sum(1) for row in x)
    return np.array([cost.argmin() for cost in costs], np.int32)


def check(on, x, centres, inner_product=False):
    x, centres = np.float32(x), np.float32(centres)
    bad = on.put(np.zeros(1, np.int32))
    labels = on.get(on.Centres(on.put(centres), inner_product).nearest(on.put(x), bad))
    np.testing.assert_array_equal(labels, true_nearest(x, centres, inner_product), strict=True)
    assert not on.get(bad)[0]


@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize(
    ("rows", "k", "dim"),
    [(0, 3, 5), (1, 1, 1), (191, 127, 63), (193, 129, 65), (385, 300, 128), (65, 260, 500), (40, 4225, 4)],
)
def test_awkward_sizes(on_path, rows, k, dim, inner_product):
    random = np.random.default_rng(0)
    check(on_path, random.normal(size=(rows, dim)), random.normal(size=(k, dim)), inner_product)


def with_row(values, row, value):
    values[row] = value
    return values


HARD = {
    "far from the origin": lambda x, random: x + 2.0**20,
    "tight clusters far apart": lambda x, random: x + 1e5 * random.normal(size=(4, 48))[np.arange(len(x)) % 4],
    "near duplicates": lambda x, random: 1e-6 * x + x[np.arange(len(x)) % 7],
    "duplicates": lambda x, random: x[np.arange(len(x)) % 7],
    "all the same": lambda x, random: np.ones_like(x),
    "ties": lambda x, random: np.sign(x),
    "an outlying centre": lambda x, random: with_row(x, -5, 1e30),
    "an outlying row": lambda x, random: with_row(x, 5, x[5] * 1e8),
    "huge": lambda x, random: np.clip(x, -3, 3) * 1e38,
    "subnormal": lambda x, random: x * 1e-41,
    "rows of every size": lambda x, random: x * 10 ** random.uniform(-4, 4, (len(x), 1)),
    "columns of every size": lambda x, random: x * 10 ** random.uniform(-6, 6, 48),
}


@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize("kind", HARD)
def test_hard_data(on_path, kind, inner_product):
    random = np.random.default_rng(1)
    both = HARD[kind](random.normal(size=(100 + 270, 48)), random)
    check(on_path, both[:100], both[100:], inner_product)


@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize("kind", VECTOR_KINDS)
def test_the_kinds_that_real_data_has(on_device, kind, inner_product):
    both = hard_vectors(kind, 300 + 700, 3 if kind == "places" else 36)
    check(on_device, both[:300], both[300:], inner_product)


@pytest.mark.sanitize
@pytest.mark.parametrize(("k", "dim"), [(300, 20), (4300, 3)])
def test_crowds_with_ties_among_them(on_path, k, dim):
    random = np.random.default_rng(5)
    both = random.integers(-4, 5, (150 + k, dim)) + 2**15 * random.integers(-9, 10, (4, dim))[np.arange(150 + k) % 4]
    check(on_path, both[:150], both[150:])


@pytest.mark.gpu
@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize("kind", ["tight", "places", "near_duplicates", "zero_rows"])
def test_float32_leaves_float64_little_to_measure(monkeypatch, kind, inner_product):
    import cupy as cp

    jobs, usual = [], gpu_nearest.Assignment
    monkeypatch.setattr(gpu_nearest, "Assignment", lambda **fields: jobs.append(usual(**fields)) or jobs[-1])
    both = hard_vectors(kind, 200 + 1000, 8)
    centres = both[200:] / (np.linalg.norm(both[200:], axis=1, keepdims=True) + 1e-30 if inner_product else 1)
    gpu_nearest.Centres(cp.asarray(centres), inner_product).nearest(cp.asarray(both[:200]))
    words = cp.ndarray((200, 4 * jobs[0].slices, 8), np.uint32, jobs[0].candidates.data).get()
    best, limit = words[..., 5].view(np.float32), words[..., 6].view(np.float32).min(axis=1, keepdims=True)
    candidates = np.bitwise_count(words[..., :4]).sum(axis=2) * np.bitwise_count(words[..., 4]) * (best <= limit)
    assert candidates.sum(axis=1).mean() < 4


def test_rows_on_the_border_between_two_centres(on_path):
    random = np.random.default_rng(2)
    centres = random.normal(size=(400, 128))
    pairs = random.integers(400, size=(300, 2))
    check(on_path, centres[pairs].mean(axis=1) + 1e-6 * random.normal(size=(300, 128)), centres)


def test_rounding_errors_that_all_point_the_same_way(on_path):
    """The second centre is nearer, but float16 rounds the row to the first in every column."""
    step = 2.0**-10
    centres = np.zeros((5, 64))
    centres[0], centres[1] = 1 + 0.2 * step, 1 + 0.55 * step
    check(on_path, np.full((1, 64), 1 + 0.45 * step), centres)


@given(rows=st.integers(1, 70), k=st.integers(1, 300), dim=st.integers(1, 64), spread=st.sampled_from([1, 3, 5000]))
def test_whole_numbers(on_device, rows, k, dim, spread):
    both = np.random.default_rng([rows, k, dim]).integers(-spread, spread + 1, (rows + k, dim))
    check(on_device, both[:rows], both[rows:], inner_product=rows % 2 == 0)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rows_that_are_not_finite_are_flagged_and_spoil_no_others(on_device, value):
    on, random = on_device, np.random.default_rng(3)
    x, centres = random.normal(size=(2, 50, 9)).astype(np.float32)
    expected = with_row(true_nearest(x, centres), 17, 0)
    x[17, 8] = value
    bad = on.put(np.zeros(1, np.int32))
    np.testing.assert_array_equal(on.get(on.Centres(on.put(centres)).nearest(on.put(x), bad)), expected)
    assert on.get(bad)[0] == 1


@pytest.mark.gpu
def test_batches_of_one_shape_in_turn():
    import cupy as cp

    both = np.random.default_rng(5).normal(size=(5, 140, 25)).astype(np.float32)
    centres, on_card, bad = gpu_nearest.Centres(cp.asarray(both[0, :, :24])), cp.asarray(both), cp.zeros(1, np.int32)
    for batch, columns in enumerate([slice(24), slice(24), slice(1, 25), slice(1, 25)], 1):
        labels = centres.nearest(on_card[batch, :, columns], bad)
        np.testing.assert_array_equal(labels.get(), true_nearest(both[batch, :, columns], both[0, :, :24]))
    assert not bad[0]
    on_card[4, 139, 3] = np.inf
    centres.nearest(on_card[4, :, 1:], bad)
    assert bad[0]


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [8, 200, 500])
def test_blocks_that_take_many_jobs_in_many_launches(gpu_path, monkeypatch, dim):
    import cupy as cp

    usual = plan.assignment
    monkeypatch.setattr(plan, "MAX_CANDIDATE_SETS", 700)
    monkeypatch.setattr(plan, "assignment", lambda card, *size: usual(dataclasses.replace(card, sm_count=1), *size))
    both = np.random.default_rng(4).normal(size=(800 + 600, dim)).astype(np.float32)
    labels = gpu_nearest.Centres(cp.asarray(both[800:])).nearest(cp.asarray(both[:800]))
    np.testing.assert_array_equal(labels.get(), true_nearest(both[:800], both[800:]))


@pytest.mark.large
@pytest.mark.parametrize("dim", [2, 128, 300, 1000])
def test_enough_rows_to_keep_every_stage_busy(gpu_path, dim):
    import cupy as cp

    both = blobs(60_000 + 5000, dim, xp=cp)
    x, centres = both[:60_000], both[60_000:]
    labels, wide = gpu_nearest.Centres(centres).nearest(x), centres.astype(np.float64)
    for rows in range(0, len(x), 10_000):
        scores = cp.square(wide).sum(axis=1) - 2 * x[rows : rows + 10_000].astype(np.float64) @ wide.T
        np.testing.assert_array_equal(labels[rows : rows + 10_000].get(), scores.argmin(axis=1).get())


@pytest.mark.large
def test_more_than_2_to_the_31_values():
    import cupy as cp

    x = cp.zeros((2**22 + 1, 512), np.float32)
    x[-1] = 1
    labels = gpu_nearest.Centres(cp.asarray(np.float32([[5], [0], [1]]).repeat(512, axis=1))).nearest(x).get()
    assert (labels[:-1] == 1).all()
    assert labels[-1] == 2


@pytest.mark.parametrize(("rows", "k", "dim"), [(1, 1, 1), (10_000, 4096, 256), (10**6, 70_000, 960)])
def test_a_plan_covers_every_row_and_centre_once(card, rows, k, dim):
    jobs = plan.assignment(card, rows, k, dim)
    assert (jobs.bands - 1) * jobs.band_rows < rows <= jobs.bands * jobs.band_rows
    assert (jobs.slices - 1) * jobs.slice_tiles * 128 < k <= jobs.slices * jobs.slice_tiles * 128
    assert jobs.slice_tiles <= 32
    assert jobs.slices <= max(dim // 16, -(-k // 4096))
    assert 1 <= jobs.blocks <= card.sm_count
    assert 1 <= jobs.block_rows <= plan.MAX_BLOCK_ROWS


def test_a_small_batch_still_fills_the_card(card):
    assert plan.assignment(card, 2000, 8192, 256).blocks > 0.7 * card.sm_count


def test_the_deepest_band_that_a_plan_holds_fits_into_shared_memory(card):
    pytest.importorskip("cuda.core")
    names = [plan.scan_kernel(card, dim) for dim in range(64, 1024, 64)]
    deepest_and_streamed = list(dict.fromkeys(names))[-2:]
    _, symbols = compile_kernels(card, gpu_nearest.SCAN, deepest_and_streamed)
    assert len(symbols) == len(deepest_and_streamed)
