"""The answers, on every route, against NumPy and against bisection of exact Python numbers."""

import bisect
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import warpbook as wb
from warpbook.ops.lower_bound import plan

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
TYPES = [*INTEGERS, "float16", "float32", "float64", "complex64", "complex128"]
NAN, INF = math.nan, math.inf


def search_all(haystack, needles, device):
    return [find(haystack, needles, device=device) for find in (wb.lower_bound, wb.upper_bound, wb.binary_search)]


def assert_as_numpy(answers, haystack, needles):
    lower, upper = np.searchsorted(haystack, needles), np.searchsorted(haystack, needles, side="right")
    for answer, expected in zip(answers, (lower, upper, lower < upper), strict=True):
        np.testing.assert_array_equal(answer, expected, strict=True)


def sort_key(number):
    fields = (number.real, number.imag)
    return (*(x != x for x in fields), *(0 if x != x else x for x in fields))


def assert_exact(answers, haystack, needles):
    keys = [sort_key(key) for key in haystack.tolist()]
    lower = np.array([bisect.bisect_left(keys, sort_key(needle)) for needle in needles])
    upper = np.array([bisect.bisect_right(keys, sort_key(needle)) for needle in needles])
    for answer, expected in zip(answers, (lower, upper, lower < upper), strict=True):
        np.testing.assert_array_equal(answer, expected, strict=True)


def awkward_values(dtype):
    """Values at and beside every place where some type runs out of range or precision."""
    dtype = np.dtype(dtype)
    powers = (0, 1, 7, 8, 11, 15, 16, 24, 31, 32, 53, 55, 63, 64)
    whole = [sign * (2**power + step) for sign in (1, -1) for power in powers for step in (-1, 0, 1, 2)]
    if dtype.kind in "iu":
        return np.array([x for x in whole if np.iinfo(dtype).min <= x <= np.iinfo(dtype).max], dtype)
    sizes = [0.0, 5e-324, 1e-45, 6e-8, 0.1, 2.5, 65504, 65519, 3.4028235e38, 1e39, 1.7976931348623157e308, INF, NAN]
    with np.errstate(over="ignore"):
        reals = np.array([*map(float, whole), *sizes, *np.negative(sizes)]).astype(np.finfo(dtype).dtype)
        if dtype.kind == "f":
            return np.concatenate([reals, np.nextafter(reals, INF), np.nextafter(reals, -INF)])
    pairs = itertools.product(reals, [-INF, -0.1, -0.0, 0.0, 1e-60, 0.1, INF, NAN])
    return np.array([complex(*pair) for pair in pairs], dtype)


def random_bits(rng, dtype, count):
    with np.errstate(invalid="ignore"):
        values = rng.integers(0, 256, count * np.dtype(dtype).itemsize, np.uint8).view(dtype)
        return values * values.dtype.type(1)  # quiets signalling NaNs, about which NumPy would warn


@pytest.mark.parametrize(
    ("keys", "needles", "lower", "upper"),
    [
        (np.float32([-2, INF, NAN]), np.float32([5, INF, NAN]), [1, 1, 2], [1, 2, 3]),
        (np.float32([4, 6, NAN, NAN, NAN]), np.float32([4, 5]), [0, 1], [1, 1]),
        (np.float32([-1e-45, -0.0, 0.0, 1e-45]), np.float32([0.0, -0.0, 1e-45]), [1, 1, 3], [3, 3, 4]),
        (np.uint64([2**55 + i for i in range(4)]), np.int64([2**55 + 2]), [2], [3]),
        (np.int8([-5, 0, 100]), np.int64([0, 300, -300]), [1, 3, 0], [2, 3, 0]),
    ],
)
def test_known_answers(device, keys, needles, lower, upper):
    answers = [answer.tolist() for answer in search_all(keys, needles, device)]
    assert answers == [lower, upper, np.less(lower, upper).tolist()]


@pytest.mark.parametrize("dtype", TYPES)
def test_every_key_type(device, guided, dtype):
    rng = np.random.default_rng(0)
    haystack = np.sort(np.concatenate([np.repeat(awkward_values(dtype), 3), random_bits(rng, dtype, 20_000)]))
    needles = np.concatenate([awkward_values(dtype), rng.choice(haystack, 2000), random_bits(rng, dtype, 2000)])
    assert_as_numpy(search_all(haystack, needles, device), haystack, needles)


def check_mixed_types(key_type, needle_type, device):
    values, needles = awkward_values(key_type), awkward_values(needle_type)
    for haystack in (np.sort(values), np.sort(values[::3])):
        assert_exact(search_all(haystack, needles, device), haystack, needles.tolist())


@pytest.mark.parametrize("key_type", TYPES)
def test_every_mix_of_types_is_exact(key_type):
    for needle_type in TYPES:
        check_mixed_types(key_type, needle_type, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "types",
    [
        "int64 uint64",
        "uint64 float64",
        "int32 float32",
        "float64 int64",
        "float16 float64",
        "uint8 complex64",
        "float32 complex128",
        "complex64 complex128",
        "complex128 int64",
    ],
)
def test_each_kind_of_mix_is_exact_on_the_gpu(guided, types):
    check_mixed_types(*types.split(), "cuda")


@pytest.mark.parametrize("dtype", ["int64", "uint64", "float32", "float64", "complex128"])
def test_python_numbers_that_no_array_type_holds(device, guided, dtype):
    haystack = np.sort(awkward_values(dtype))
    needles = [2**53 + 1, 2**63 + 1, -(2**63) - 1, 2**64, 2**64 + 1, 10**400, -(10**400), 2.5, -2.5, -1, INF, -INF, NAN]
    assert_exact(search_all(haystack, needles, device), haystack, needles)
    assert_exact([[answer] for answer in search_all(haystack, 2**64 + 1, device)], haystack, [2**64 + 1])


@pytest.mark.parametrize("needle", [2**63 + 1, np.uint64(2**63 + 1), np.array(2**63 + 1, np.uint64)], ids=repr)
def test_no_list_is_rounded(device, needle):
    for keys in ([1, 2**63 + 1], (np.int8(1), np.uint64(2**63 + 1)), range(2**63 - 1, 2**63 + 2, 2)):
        assert wb.binary_search(keys, [-1, needle, 2**63], device=device).tolist() == [False, True, False]
    assert wb.lower_bound([-1, 0.5, 2**63], needle, device=device) == 3
    for keys in ([-1, needle], [0.5, 2**53 + 1], [0, 2**64 + 1], [1j, needle]):
        with pytest.raises(ValueError, match=r"haystack holds .*round"):
            wb.binary_search(keys, needle, device=device)
    with pytest.raises(ValueError, match=r"needles holds .*round"):
        wb.binary_search([1], [1j, needle], device=device)


def test_pandas_integers_are_not_rounded(device):
    gappy = pd.Series([2**60 + 1, None], dtype="Int64")
    for needles in (gappy, gappy.array, pd.Index(gappy), pd.DataFrame({"id": [2**60 + 1], "score": [NAN]})):
        assert wb.lower_bound([2**60, 2**60 + 1], needles, device=device).ravel().tolist() == [1, 2]


@pytest.mark.parametrize("needle_count", [1, 33, 257, 1057, 8449])
def test_ragged_sizes(device, needle_count):
    rng = np.random.default_rng(needle_count)
    for size in (0, 1, 2, 3, 4, 5, 6, 31, 32, 33, 34, 1088, 1089, 1090):
        haystack = np.sort(rng.integers(0, size + 1, size)).astype(np.float32)
        needles = rng.integers(-1, size + 2, needle_count).astype(np.float32)
        assert_as_numpy(search_all(haystack, needles, device), haystack, needles)


SHAPES_OF_KEYS = {
    "ramp": lambda rng, size: np.arange(size),
    "log-normal": lambda rng, size: rng.lognormal(0, 8, size),
    "clustered": lambda rng, size: rng.choice(rng.uniform(0, 1e6, 50), size) + rng.normal(size=size),
    "duplicates": lambda rng, size: rng.zipf(1.5, size),
    "bursts": lambda rng, size: np.cumsum(rng.pareto(1.1, size)),
    "random, then in bursts": lambda rng, size: np.cumsum(
        rng.exponential(99, size) ** (1 + (np.arange(size) > size / 2))
    ),
    "even runs": lambda rng, size: np.arange(size) // 16,
    "even but for a few": lambda rng, size: np.arange(size) + 40 * (rng.random(size) < 0.01),
    "constant": lambda rng, size: np.full(size, 7),
    "mostly not finite": lambda rng, size: rng.choice([-INF, -3e38, 3e38, INF, NAN], size),
}


@pytest.mark.parametrize("shape", SHAPES_OF_KEYS)
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_keys_that_defeat_interpolation(device, guided, shape, dtype):
    rng = np.random.default_rng(1)
    for size in (2**14, 2**14 + 1, 2**15 - 1, 70_001, 100_003):
        keys = SHAPES_OF_KEYS[shape](rng, size)
        haystack = np.sort((keys if dtype == "float32" else np.nan_to_num(keys).clip(-4e18, 4e18)).astype(dtype))
        picked = np.concatenate([haystack[:70], haystack[-70:], rng.choice(haystack, 1000)])
        beside = [np.nextafter(picked, end * INF) if dtype == "float32" else picked + end for end in (1, -1)]
        needles = np.concatenate([picked, *beside])
        assert_as_numpy(search_all(haystack, needles, device), haystack, needles)


@given(st.lists(st.floats(width=32)), st.lists(st.floats(width=32)))
def test_any_floats(device, keys, others):
    haystack, needles = np.sort(np.float32(keys)), np.float32(keys + others)
    assert_as_numpy(search_all(haystack, needles, device), haystack, needles)


@pytest.mark.parametrize("dtype", ["uint8", "float32", "int64"])
def test_an_unsorted_haystack_gives_positions_in_range(device, guided, dtype):
    rng = np.random.default_rng(2)
    shuffled = random_bits(rng, dtype, 40_001)
    roughly_sorted = np.sort(shuffled)[np.argsort(np.arange(len(shuffled)) + rng.uniform(0, 200, len(shuffled)))]
    for haystack in (shuffled, roughly_sorted, np.sort(shuffled)[::-1].copy()):
        for count in (100, 5000):
            for positions in search_all(haystack, shuffled[:count], device)[:2]:
                assert 0 <= positions.min() <= positions.max() <= len(haystack)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 0), ("float32", 100), ("float32", 50_001), ("uint8", 50_001)])
def test_an_index_answers_alike_and_stays_small(device, dtype, size):
    rng = np.random.default_rng(3)
    haystack = np.sort(random_bits(rng, dtype, size))
    index = wb.SortedIndex(haystack, device=device)
    assert len(index) == size
    assert index.nbytes <= haystack.nbytes / 10
    for count in (0, 5, 5000):
        needles = np.concatenate([random_bits(rng, dtype, count), rng.permutation(haystack)[:count]])
        answers = [find(needles) for find in (index.lower_bound, index.upper_bound, index.binary_search)]
        assert_as_numpy(answers, haystack, needles)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_every_kernel(gpu_path, dtype):
    rng = np.random.default_rng(4)
    haystack = np.sort(random_bits(rng, dtype, 200_001))
    index = wb.SortedIndex(haystack, device=gpu_path)
    needles = rng.choice(haystack, 9001)
    np.testing.assert_array_equal(index.lower_bound(needles), np.searchsorted(haystack, needles))
    assert_as_numpy(search_all(haystack[::40], needles, gpu_path), haystack[::40], needles)
    if dtype == "float32":
        assert_as_numpy(search_all(haystack, needles[:9], gpu_path), haystack, needles[:9])


@pytest.mark.sanitize
def test_a_batch_too_large_to_copy_whole(gpu_path):
    rng = np.random.default_rng(5)
    haystacks, needles = np.sort(rng.integers(30_000, size=(33, 20_001))), rng.integers(-9, 30_009, (33, 16_385))
    expected = [np.searchsorted(*pair) for pair in zip(haystacks, needles, strict=True)]
    np.testing.assert_array_equal(wb.searchsorted(haystacks, needles, device=gpu_path), expected)


@pytest.mark.large
@pytest.mark.parametrize("size", [2**31 + 4, 2**32 + 4])
def test_positions_beyond_32_bits(size):
    import cupy as cp

    haystack = cp.zeros(size, np.uint8)
    haystack[-2:] = 1
    for count in (1, plan.NEEDLES_FOR_A_GUIDE):
        lower, upper, found = search_all(haystack, cp.ones(count, np.uint8), None)
        assert (lower == size - 2).all() and (upper == size).all() and found.all()
    haystack[-1] = 0
    with pytest.raises(ValueError, match=f"position {size - 1} "):
        wb.SortedIndex(haystack)


@pytest.mark.large(gigabytes=24)
def test_a_tree_beyond_32_bits():
    import cupy as cp

    haystack = cp.zeros(2**32 + 100_000, np.int32)
    haystack[2**32 :] = cp.arange(1, 100_001, dtype=np.int32)
    needles = cp.arange(plan.NEEDLES_FOR_A_GUIDE, dtype=np.int32)
    assert (wb.upper_bound(haystack, needles) == cp.minimum(needles, 100_000).astype(np.int64) + 2**32).all()
