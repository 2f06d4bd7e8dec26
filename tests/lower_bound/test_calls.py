"""Layouts, out=, errors, streaming, streams and graphs."""

import copy
import pickle
import pickletools

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.lower_bound import plan
from warpbook.ops.lower_bound.search import NeedleSearch
from warpbook.runtime.arrays import to_host

KEYS = np.sort(np.random.default_rng(0).integers(0, 60_000, 40_000)).astype(np.float32)
NEEDLES = np.random.default_rng(1).integers(-10, 60_010, (12, 14, 16)).astype(np.float32)
MANY = np.resize(NEEDLES, plan.NEEDLES_FOR_A_GUIDE + 1)

LAYOUTS = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.transpose(2, 0, 1),
    "reversed axes": lambda x: x.T,
    "sliced three ways": lambda x: x[1::2, ::3, 1:-1],
    "backwards": lambda x: x[::-1, :, ::-1],
    "column": lambda x: x[:, 3, 5:6],
    "one": lambda x: x[3, 4, 5, ...],
    "none": lambda x: x[:, :0],
}


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual.get() if hasattr(actual, "get") else actual, expected, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strided_needles_and_out(device, xp, layout):
    keys, expected = xp.asarray(KEYS), np.searchsorted(KEYS, NEEDLES)
    for needles in (layout(NEEDLES), layout(xp.asarray(NEEDLES))):
        assert_equal(wb.lower_bound(keys, needles, device=device), layout(expected))
        for whole, wanted in [(m.full(NEEDLES.shape, -1, np.int64), np.full_like(expected, -1)) for m in (np, xp)]:
            layout(wanted)[...] = layout(expected)
            out = layout(whole)
            assert wb.lower_bound(keys, needles, out=out, device=device) is out
            assert_equal(whole, wanted)


def test_broadcast_needles(device, xp):
    needles = xp.broadcast_to(xp.asarray(NEEDLES[0, :, :1]), (3, 14, 5))
    expected = np.broadcast_to(np.isin(NEEDLES[0, :, :1], KEYS), (3, 14, 5))
    assert_equal(wb.binary_search(xp.asarray(KEYS), needles, device=device), expected)


@pytest.mark.parametrize("part", [np.s_[1:], np.s_[3:-2], np.s_[7:], np.s_[::2], np.s_[::-1]], ids=str)
def test_a_sliced_haystack(device, xp, part):
    stored = KEYS[::-1].copy() if part.step == -1 else KEYS
    needles = np.concatenate([KEYS[:100], KEYS[-100:], MANY[:3000]])
    index = wb.SortedIndex(xp.asarray(stored)[part], device=device)
    assert_equal(index.upper_bound(needles), np.searchsorted(stored[part], needles, side="right"))


def test_scalars_lists_and_bools(device):
    position = wb.lower_bound([1.0, 2.0, 4.0], 2.5, device=device)
    assert position == 2 and isinstance(position, np.int64)
    assert wb.binary_search([1.0, 2.0, 4.0], np.float64(2), device=device) is np.True_
    assert_equal(wb.upper_bound([1.0, 2.0], [[0.0], [2.0]], device=device), np.array([[0], [2]]))
    assert_equal(wb.upper_bound([False, False, True], [False, True], device=device), np.array([2, 3]))
    assert_equal(wb.lower_bound([], [], device=device), np.empty(0, np.int64))


def test_bfloat16(device, guided):
    torch = pytest.importorskip("torch")
    needles = torch.arange(-(2**15), 2**15, 7).to(torch.int16).view(torch.bfloat16)
    keys = needles[::3].sort().values
    for asked in (needles, needles.float() * 1.001):
        expected = np.searchsorted(keys.float().numpy(), asked.float().numpy(), side="right")
        assert_equal(wb.upper_bound(keys, asked, device=device).numpy(), expected)


def test_out_may_overlap_the_needles(device, xp):
    keys, values = xp.arange(0, 20_000, 2, dtype=np.int64), xp.arange(10_001, dtype=np.int64)
    wb.lower_bound(keys, values[:-1], out=values[1:], device=device)
    assert_equal(values[1:], (np.arange(10_000) + 1) // 2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"haystack": np.zeros((2, 3))}, ValueError, r"haystack has shape \(2, 3\); it must be 1-D"),
        ({"haystack": 3.0}, ValueError, "haystack has shape"),
        ({"haystack": ["a", "b"]}, TypeError, "haystack holds"),
        ({"needles": None}, TypeError, "needles holds"),
        ({"needles": [[1], [2, 3]]}, ValueError, "needles is not a rectangular"),
        ({"out": np.empty(2, np.int16)}, ValueError, r"out is int16 \(2,\); it must be int64 \(2,\)"),
        ({"out": np.empty(3, np.int64)}, ValueError, r"out is int64 \(3,\)"),
        ({"max_memory": 0}, ValueError, "max_memory is 0"),
        ({"max_memory": 3}, MemoryError, "max_memory is 3 bytes; this call needs at least"),
        ({"descending": "yes"}, TypeError, "descending is 'yes'"),
        ({"sorter": KEYS}, TypeError, "sorter holds float32"),
        ({"sorter": [0, 1]}, ValueError, r"sorter has shape \(2,\); it must have the haystack's"),
        ({"sorter": np.arange(len(KEYS)) + 1}, ValueError, "sorter holds 40000; its positions must be from 0 to 39999"),
        ({"sorter": np.arange(len(KEYS)) - 1}, ValueError, "sorter holds -1"),
    ],
)
def test_bad_arguments(device, arguments, error, message):
    with pytest.raises(error, match=message):
        wb.lower_bound(**{"haystack": KEYS, "needles": KEYS[:2], **arguments}, device=device)


@pytest.mark.parametrize("position", [1, 255, 256, 257, 39_999])
def test_the_first_key_out_of_order_is_named(device, position):
    keys = KEYS.copy()
    keys[[position, -1]] = -5, -6
    with pytest.raises(ValueError, match=f"position {position} "):
        wb.SortedIndex(keys, device=device)
    with pytest.raises(ValueError, match=f"position {position} "):
        wb.binary_search(keys, [], check=True, device=device)


@pytest.mark.gpu
def test_a_wrong_out_on_the_gpu_is_refused():
    import cupy as cp

    keys = cp.asarray(KEYS)
    for out in (cp.empty(2, np.int16), cp.empty(3, np.int64), cp.empty(2, bool), [0, 0]):
        with pytest.raises((ValueError, TypeError), match="out is"):
            wb.lower_bound(keys, keys[:2], out=out)


def test_the_check_knows_where_nan_and_zero_belong(device):
    assert len(wb.SortedIndex(np.float32([-np.inf, 0.0, -0.0, 0.0, np.inf, np.nan, -np.nan]), device=device)) == 7
    nan = float("nan")
    pairs = np.complex64([1 + 5j, 2 - 1j, complex(0, nan), complex(nan, -3), complex(nan, nan)])
    wb.SortedIndex(pairs, device=device)
    for keys in (np.float32([1, 2, nan, 3]), pairs[[0, 1, 3, 2]]):
        with pytest.raises(ValueError, match="position 3 "):
            wb.SortedIndex(keys, device=device)


def test_disorder_between_chunks_is_seen():
    keys = np.ones(2**20 + 2, np.uint8)
    keys[-1] = 0
    with pytest.raises(ValueError, match=f"position {2**20 + 1} "):
        wb.SortedIndex(keys, device="cpu")


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x[:-1].reshape(512, -1).T], ids=["flat", "transposed"])
def test_memory_mapped_needles_stream_in_chunks(device, layout, tmp_path, capsys):
    np.save(tmp_path / "needles.npy", MANY)
    needles = layout(np.load(tmp_path / "needles.npy", mmap_mode="r"))
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.int64, needles.shape)
    wb.lower_bound(KEYS, needles, out=out, max_memory=500_000, progress=True, device=device)
    assert_equal(np.asarray(out), np.searchsorted(KEYS, needles))
    assert "100%" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("key_type", ["float32", "uint16"])
def test_streaming_stays_within_max_memory(key_type):
    import cupy as cp

    keys, needles = cp.asarray(KEYS.astype(key_type)), MANY.clip(0).astype(key_type)
    for budget in (300_000, 2_000_000):
        pool = cp.cuda.MemoryPool()
        with cp.cuda.using_allocator(pool.malloc):
            positions = wb.lower_bound(keys, needles, max_memory=budget)
        assert 0 < pool.total_bytes() <= budget
        assert_equal(positions, np.searchsorted(KEYS, needles))


@pytest.mark.gpu
def test_work_goes_on_the_current_stream():
    import cupy as cp

    keys, many = cp.asarray(KEYS), cp.asarray(MANY)
    index = wb.SortedIndex(keys)
    with cp.cuda.Stream(non_blocking=True):
        needles = many - 200
        for _ in range(200):  # a search on another stream would overtake these
            needles += 1
        for positions in (wb.lower_bound(keys, needles), index.lower_bound(needles)):
            assert_equal(positions, np.searchsorted(KEYS, MANY))


@pytest.mark.gpu
@pytest.mark.parametrize("key_type", ["float32", "uint8"])
def test_an_index_can_be_captured_in_a_graph(key_type):
    import cupy as cp

    keys, many = (KEYS // 256).astype(key_type), (MANY[:-1].clip(0) // 256).astype(key_type).reshape(512, -1)
    on_card = cp.asarray(keys)
    index, pool = wb.SortedIndex(on_card), cp.cuda.MemoryPool()
    with cp.cuda.Stream(non_blocking=True) as stream:
        needles, out = cp.zeros(many.shape, key_type), cp.empty(many.T.shape, np.int64)
        stream.begin_capture()
        try:
            with cp.cuda.using_allocator(pool.malloc):
                index.upper_bound(needles.T, out=out)
            with pytest.raises(ValueError, match="cannot capture"):
                wb.upper_bound(on_card, needles)
            with pytest.raises(ValueError, match="cannot capture"):
                index.upper_bound(many.T, out=out)
        finally:
            graph = stream.end_capture()
        assert pool.total_bytes() == 0
        needles.set(many)
        graph.launch(stream)
        assert_equal(out, np.searchsorted(keys, many.T, side="right"))


def test_a_copy_of_an_index_stands_alone(device, xp):
    keys = xp.asarray(KEYS.copy())
    index = copy.deepcopy(wb.SortedIndex(keys, device=device))
    keys[...] = 0
    assert_equal(index.lower_bound(NEEDLES), np.searchsorted(KEYS, NEEDLES))


def test_a_pickle_keeps_the_options_and_names_only_the_public_class(device):
    index = wb.SortedIndex([10, 30, 20], descending=True, sorter=[1, 2, 0], device=device)
    stored = pickle.dumps(index)
    assert {word for _, word, _ in pickletools.genops(stored) if "warpbook" in str(word)} == {"warpbook"}
    assert pickle.loads(stored).upper_bound([35, 20, 5]).tolist() == [0, 2, 3]


def test_int32_answers(device, xp):
    keys = xp.asarray(KEYS)
    for needles in (xp.asarray(NEEDLES), MANY, [2**70, -1, 2.5]):
        whole = xp.full((*np.shape(needles), 2), -1, np.int32)
        wb.upper_bound(keys, needles, out=whole[..., 0], device=device)
        expected = np.searchsorted(KEYS, np.float64(to_host(needles)), "right").astype(np.int32)
        assert_equal(whole, np.stack([expected, np.full_like(expected, -1)], axis=-1))


def test_int32_answers_are_refused_where_they_may_not_fit():
    out = np.empty(1, np.int32)
    assert wb.upper_bound(np.broadcast_to(0, 2**31 - 1), [0], out=out, device="cpu").tolist() == [2**31 - 1]
    with pytest.raises(ValueError, match="out is int32, which cannot hold position 2,147,483,648"):
        wb.upper_bound(np.broadcast_to(0, 2**31), [0], out=out, device="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_repeated_call_skips_the_checks_and_reads_its_new_arrays(library, guided, monkeypatch):
    xp = pytest.importorskip(library)
    give = xp.asarray if library == "cupy" else lambda x: xp.from_numpy(x.copy()).cuda()
    index = wb.SortedIndex(give(KEYS))
    for shift in (0, 7):
        keys, needles, sorter = KEYS + shift, NEEDLES - shift, np.roll(np.arange(len(KEYS)), -shift)
        found = [
            wb.lower_bound(give(keys), give(needles)),
            wb.upper_bound(give(keys), give(needles), out=give(np.zeros(needles.shape, np.int32))),
            wb.searchsorted(give(np.roll(keys, shift)), give(needles), sorter=give(sorter)),
            wb.lower_bound(give(keys[::-1]), give(needles), descending=True),
            index.lower_bound(give(needles)),
            index.binary_search(give(needles)),
        ]
        lower, upper = np.searchsorted(keys, needles), np.searchsorted(keys, needles, "right")
        expected = [lower, upper, lower, len(keys) - upper, np.searchsorted(KEYS, needles), np.isin(needles, KEYS)]
        assert [x.tolist() for x in found] == [x.tolist() for x in expected]
        monkeypatch.setattr(NeedleSearch, "answer", None)


@pytest.mark.gpu
def test_a_search_that_builds_its_tree_replays_in_a_pytorch_graph():
    torch = pytest.importorskip("torch")
    keys, needles = torch.from_numpy(KEYS**2).cuda(), torch.from_numpy(MANY**2).cuda()
    index = wb.SortedIndex(keys.clone())
    wb.lower_bound(keys, needles), index.upper_bound(needles)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        lower, upper = wb.lower_bound(keys, needles), index.upper_bound(needles)
    bystanders = [torch.zeros(size, dtype=torch.uint8, device="cuda") for size in (10**4, 10**5, 10**6)]
    keys.copy_(torch.from_numpy(KEYS)), needles.copy_(torch.from_numpy(MANY))
    graph.replay()
    assert_equal(lower.cpu().numpy(), np.searchsorted(KEYS, MANY))
    assert_equal(upper.cpu().numpy(), np.searchsorted(KEYS**2, MANY, "right"))
    assert not any(x.any() for x in bystanders)


def test_the_bfloat16_of_numpy_and_cupy(device, xp):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    keys, needles = KEYS.astype(bfloat16), NEEDLES.astype(bfloat16)
    for asked in (needles, needles, NEEDLES):
        expected = np.searchsorted(np.float32(keys), np.float32(asked))
        assert_equal(wb.lower_bound(xp.asarray(keys), xp.asarray(asked), device=device), expected)
