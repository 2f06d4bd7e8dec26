"""Descending haystacks, sorters and batches, on every route, against counting."""

import itertools

import numpy as np
import pytest

import warpbook as wb
from warpbook.runtime.arrays import to_host


def counted(keys, needles, descending):
    """How many keys come before each needle, and how many equal it, in any order of keys. NaN is the greatest."""
    keys, needles = (np.nan_to_num(np.asarray(x, np.float64), nan=1e9) for x in (keys, needles))
    keys, needles = keys[..., None, :], needles[..., None]
    return (keys > needles if descending else keys < needles).sum(-1), (keys == needles).sum(-1)


def values(shape, dtype, seed):
    rng = np.random.default_rng(seed)
    drawn = rng.integers(-100, 100, shape)
    return np.where(rng.random(shape) < 0.03, np.nan if dtype == "float32" else 127, drawn).astype(dtype)


def arranged(keys, descending, sorter_type):
    """The haystack and its sorter."""
    order = np.argsort(keys)[..., :: -1 if descending else 1]
    return (keys, order.astype(sorter_type)) if sorter_type else (np.take_along_axis(keys, order, -1), None)


def put(device, *arrays):
    xp = pytest.importorskip("cupy") if device == "cuda" else np
    return [x if x is None else xp.asarray(x) for x in arrays]


@pytest.mark.parametrize(("dtype", "sorter_type"), [("float32", None), ("float32", "int64"), ("int8", "uint16")])
@pytest.mark.parametrize("descending", [False, True])
def test_each_order(route, dtype, sorter_type, descending):
    for size in (0, 1, 2, 255, 256, 257, 5000):
        keys, needles = values(size, dtype, size), values(300, dtype, 1)
        before, equal = counted(keys, needles, descending)
        haystack, sorter = arranged(keys, descending, sorter_type)
        options = {"descending": descending, "sorter": sorter, "device": route}
        index = wb.SortedIndex(haystack, **options)
        for name, expected in {
            "lower_bound": before,
            "upper_bound": before + equal,
            "binary_search": equal > 0,
        }.items():
            np.testing.assert_array_equal(getattr(wb, name)(haystack, needles, **options), expected, strict=True)
            np.testing.assert_array_equal(getattr(index, name)(needles), expected, strict=True)


def test_descending_with_needles_that_the_key_type_lacks(device):
    for needles in ([300, 2.5, 2, -1], [2**70, 2.5, 2, -(2**70)]):
        assert wb.lower_bound(np.uint8([255, 3, 2, 0]), needles, descending=True, device=device).tolist() == [
            0,
            2,
            2,
            4,
        ]
        assert wb.upper_bound(np.uint8([255, 3, 2, 0]), needles, descending=True, device=device).tolist() == [
            0,
            2,
            3,
            4,
        ]


@pytest.mark.parametrize(
    ("batch", "size", "count"), [((1,), 9, 70), ((7,), 64, 3), ((2, 3), 130, 300), ((3,), 2100, 1100)]
)
def test_batches(route, batch, size, count):
    keys, needles = values((*batch, size), "float32", 0), values((*batch, count), "float32", 1)
    for descending, sorter_type in itertools.product([False, True], [None, "int64"]):
        before, equal = counted(keys, needles, descending)
        haystacks, sorter = arranged(keys, descending, sorter_type)
        a, v, sorter = put(route, haystacks, needles, sorter)
        for side, expected in (("left", before), ("right", before + equal)):
            found = wb.searchsorted(a, v, side, sorter, descending=descending, check=True, device=route)
            np.testing.assert_array_equal(to_host(found), expected, strict=True)


def test_batches_in_any_layout(route):
    keys, needles = np.sort(values((3, 4, 2, 50), "float32", 0)), values((3, 4, 2, 140), "float32", 1)
    expected, (a, v) = counted(keys, needles, False)[0], put(route, keys, needles)
    for part in (np.s_[:, ::2], np.s_[::-1, 1:, 1], np.s_[0, 0, :1]):
        (whole,) = put(route, np.zeros(expected.shape[::-1], np.int32))
        out = whole.T[part][..., ::2]
        wb.searchsorted(a.T.copy().T[part], v[part][..., ::2], out=out, device=route)
        np.testing.assert_array_equal(to_host(out), expected[part][..., ::2])
    shared = wb.searchsorted(np.broadcast_to(keys[:1], keys.shape), needles, device=route)
    np.testing.assert_array_equal(shared, counted(keys[:1], needles, False)[0])


def test_a_batch_streams_row_by_row(device):
    keys, needles = values((9, 40), "float32", 0), values((9, 100), "float32", 1)
    found = wb.searchsorted(keys, needles, sorter=np.argsort(keys), max_memory=13_000, device=device)
    np.testing.assert_array_equal(found, counted(keys, needles, False)[0])


def test_batches_answer_as_pytorch_does(device):
    torch = pytest.importorskip("torch")
    a, v = (torch.from_numpy(values((2, 3, count), "int8", count)) for count in (40, 25))
    found = wb.searchsorted(a, v, side="right", sorter=a.argsort(), device=device)
    assert torch.equal(found, torch.searchsorted(a, v, side="right", sorter=a.argsort()))


def test_empty_batches(device):
    for batch, size, count in [(0, 3, 2), (2, 0, 3), (2, 3, 0)]:
        found = wb.searchsorted(np.ones((batch, size)), np.ones((batch, count)), check=True, device=device)
        np.testing.assert_array_equal(found, np.zeros((batch, count), np.int64), strict=True)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([1], [1], "middle"), {}, "side is 'middle'; it must be one of 'left', 'right'"),
        ((1, [1]), {}, r"a has shape \(\)"),
        (([[1], [2]], [1, 2]), {}, r"v has shape \(2,\); it must match a's \(2, 1\) in all but the last axis"),
        (([[1], [2]], [[1]]), {}, r"v has shape \(1, 1\)"),
        (([[5, 6, 7], [1, 3, 2]], [[1], [1]]), {}, "a is not sorted: the key at position 1, 2 is less"),
        (
            ([4, 3, 5, 6], 1),
            {"descending": True},
            "position 2 is greater .* descending order, with any NaN or NaT first",
        ),
        (([2, 1, np.nan], 1), {"descending": True}, "position 2 is greater"),
        (([1, 2, 3], 1), {"sorter": [0, 2, 1]}, "position 2 of sorter is less"),
    ],
)
def test_bad_arguments(device, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        wb.searchsorted(*arguments, **options, check=True, device=device)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_a_sorter_out_of_range_on_the_gpu_reads_nothing_stray():
    keys, needles, sorter = put("cuda", np.arange(5.0), np.arange(9.0), np.array([0, -7, 10**12, 5, 4]))
    assert all(0 <= position <= 5 for position in wb.lower_bound(keys, needles, sorter=sorter).tolist())
    with pytest.raises(ValueError, match="sorter holds -7"):
        wb.lower_bound(keys, needles, sorter=sorter, check=True)
