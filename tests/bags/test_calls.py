"""Layouts, errors, the short cut and graphs."""

import pickle

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.bags import gpu


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def strided(xp, array):
    view = xp.zeros([2 * size for size in array.shape], array.dtype)[(slice(None, None, -2),) * array.ndim]
    view[...] = xp.asarray(array)
    return view


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [16, 37])
def test_any_layout_in_and_out(columns, device, xp, make_table, assert_pooled, rng):
    table, bounds = make_table(20, columns, 8), np.array([0, 4, 4, 50])
    ids, weights = rng.integers(0, 20, 50), rng.standard_normal(50, np.float32)
    rows, width = table.packed.shape
    layouts = [strided(xp, table.packed), xp.asfortranarray(xp.asarray(table.packed))]
    for start, spare in ((1, 0), (2, 1), (3, 2), (4, 4)):
        layouts.append(xp.zeros(start + rows * (width + spare), np.uint8)[start:].reshape(rows, -1)[::-1, :width])
        layouts[-1][...] = xp.asarray(table.packed)
    for packed in layouts:
        surround = xp.full((5, columns + 4), 7, np.float32)
        for out in (strided(xp, np.ones((3, columns), np.float32)), surround[1:4, 1:-3]):
            given = (strided(xp, x) for x in (ids, bounds[:-1], weights))
            assert wb.embedding_bag(packed, 8, *given, out=out, device=device) is out
            assert_pooled(out, table.values, ids, bounds, weights)
        assert int((surround == 7).sum()) == surround.size - out.size


@pytest.mark.parametrize("bad", [3, -1, 2**32 + 1, -(2**63)])
@pytest.mark.parametrize("rows_wanted", ["few", "many"])
def test_an_id_out_of_range(bad, rows_wanted, device, xp):
    packed = wb.quantize_rowwise([[0, 255], [1, 256], [2, 257]], device="cpu")
    ids = np.array([[2], [bad]] if rows_wanted == "few" else [[2, 2], [bad, 1]])
    for table in (packed, xp.asarray(packed)):
        with pytest.raises(IndexError, match=rf"ids\[1, 0\] is {bad}; packed has 3 rows"):
            wb.embedding_bag(table, 8, ids, device=device)
        for mode in ("mean", "max"):
            found = wb.embedding_bag(table, 8, ids, mode=mode, check=False, device=device)
            np.testing.assert_array_equal(on_host(found), [[2, 257], [np.nan, np.nan]])
        assert wb.embedding_bag(table, 8, ids[:, :1], padding_id=bad, device=device).tolist() == [[2, 257], [0, 0]]
    assert xp.isnan(wb.embedding_bag(xp.asarray(packed)[:0], 8, ids, check=False, device=device)).all()


def test_a_bad_id_is_found_deep_in_a_long_bag(device, make_table):
    packed, ids = make_table(5, 8).packed, np.zeros(5000, np.int32)
    ids[3333] = 5
    with pytest.raises(IndexError, match=r"ids\[3333\] is 5"):
        wb.embedding_bag(packed, 4, ids, [0, 2, 4000], device=device)
    found = wb.embedding_bag(packed, 4, ids, [0, 2, 4000], mode="max", check=False, device=device)
    assert np.isnan(found).tolist() == [[False] * 8, [True] * 8, [False] * 8]


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 2500, 100, 2900], r"offsets\[2\] is 100; it must lie between offsets\[1\], which is 2500, and .* 3000"),
        ([0, 10, 2**62], r"offsets\[2\] is 4611686018427387904"),
        ([0, -(2**63), 2**63 - 1], r"offsets\[1\] is -9223372036854775808"),
        ([4, 10], r"offsets\[0\] is 4; it must be 0"),
    ],
)
def test_bad_offsets(offsets, message, device, xp, make_table):
    packed, ids = xp.asarray(make_table(5, 8).packed), xp.zeros(3000, np.int64)
    with pytest.raises(ValueError, match=message):
        wb.embedding_bag(packed, 4, ids, offsets, device=device)
    assert wb.embedding_bag(packed, 4, ids, offsets, check=False, device=device).shape == (len(offsets), 8)


@pytest.mark.parametrize("ids_wanted", [30, 300])
def test_a_table_of_another_format_is_noticed(ids_wanted, device, make_table, rng):
    with pytest.raises(ValueError, match=r"row \d+ of packed ends in the scale .* bits=8"):
        wb.embedding_bag(make_table(100, 32, 4).packed, 8, rng.integers(0, 100, (1, ids_wanted)), device=device)


def test_a_row_that_could_not_be_stored_spoils_only_its_bags(device):
    packed = wb.quantize_rowwise([[0, 15], [np.inf, 1]], 4, check=False, device="cpu")
    for mode in ("sum", "max"):
        found = wb.embedding_bag(packed, 4, [0, 0, 1], [0, 1], mode=mode, device=device)
        np.testing.assert_array_equal(found, [[0, 15], [np.nan, np.nan]])
    assert wb.embedding_bag(packed, 4, [[0, 1]], weights=[[2, np.nan]], padding_id=1, device=device).tolist() == [
        [0, 30]
    ]


def test_no_ids_and_no_bags(device):
    assert wb.embedding_bag(PACKED, 8, [], [0, 0], device=device).tolist() == [[0] * 4] * 2
    assert wb.embedding_bag(PACKED, 8, [], [], device=device).shape == (0, 4)
    assert wb.EmbeddingTables([(PACKED, 8)] * 2, device=device)([], [0]).shape == (0, 8)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "offsets", [[0, 2900, 10, 3000], [0, -5, 10, 3000], [0, 10, 2**40, 3000], [2000, 2000, 2500, 3000]]
)
def test_bad_offsets_between_tables(offsets, device, make_table):
    tables = wb.EmbeddingTables([(make_table(5, 8).packed, 4)] * 3, device=device)
    with pytest.raises(ValueError, match=r"offsets\[\d\] is"):
        tables(np.zeros(3000, int), offsets)


def test_tables_name_the_one_that_lacks_a_row_and_survive_pickling(device, make_table):
    tables = wb.EmbeddingTables([(make_table(9, 4).packed, 4), (make_table(3, 7, 2).packed, 2, None, 7)], device=device)
    with pytest.raises(IndexError, match=r"ids\[2\] is 8; table 1 has 3 rows"):
        tables([8, 2, 8], [0, 1, 3])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tables))([8, 2], [0, 1, 2]), tables([8, 2], [0, 1, 2]))


PACKED = np.zeros((2, 12), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wb.embedding_bag(PACKED[0], 8, [[0]]), ValueError, "packed has shape .* 2-D"),
        (lambda: wb.embedding_bag(PACKED * 1.0, 8, [[0]]), TypeError, "packed holds float64"),
        (lambda: wb.embedding_bag(PACKED, 8, [0]), ValueError, "1-D with offsets"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], [0]), ValueError, "1-D with offsets"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0.0]]), TypeError, "ids holds float64"),
        (lambda: wb.embedding_bag(PACKED, 8, [0], [0.0]), TypeError, "offsets holds float64"),
        (lambda: wb.embedding_bag(PACKED, 8, [0], [], include_last_offset=True), ValueError, "end of the last bag"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], weights=[1]), ValueError, "weights has shape"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], weights=[[1j]]), TypeError, "weights holds complex"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], weights=[[1]], mode="max"), ValueError, "must be 'sum'"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], mode="min"), ValueError, "mode is 'min'"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], padding_id=0.5), TypeError, "padding_id is 0.5"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], dtype="int8"), ValueError, "float32, float16 or bfloat16"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], out=np.empty((1, 4))), ValueError, "it must be float32"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], out=PACKED.view("f4").ravel()[None, :4]), ValueError, "overlaps"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], layout="tbe"), ValueError, "give columns"),
        (lambda: wb.embedding_bag(PACKED, 8, [[0]], layout="tbe", columns=9), ValueError, "take 13 bytes, or 16"),
        (lambda: wb.embedding_bag(PACKED * 1.0, 16, [[0]]), TypeError, "holds float64; with bits=16"),
        (lambda: wb.EmbeddingTables([(PACKED, 8)] * 2)([0], [0, 1, 1], mode=["sum"]), ValueError, "mode has 1 entries"),
        (lambda: wb.EmbeddingTables([(PACKED, 8)] * 2)([0], [0, 1, 1], mode=["sum", 3]), ValueError, r"mode\[1\] is 3"),
        (lambda: wb.EmbeddingTables([]), ValueError, "tables is empty"),
        (lambda: wb.EmbeddingTables([PACKED]), TypeError, r"tables\[0\] must be \(packed, bits\)"),
        (lambda: wb.EmbeddingTables([(PACKED, 8)] * 2)([0], [0, 1]), ValueError, r"take 2 × B \+ 1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_batches_with_about_as_many_ids_are_not_planned_again(library, monkeypatch, make_table, rng):
    module = pytest.importorskip(library)
    if library == "torch" and not module.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    give = module.asarray if library == "cupy" else lambda array: module.tensor(array).cuda()
    packed = give(make_table(30, 20).packed)
    tables, plan = wb.EmbeddingTables([(packed, 4)]), gpu.launcher
    for count in (2500, 4096, 2049):
        ids, weights = give(rng.integers(0, 30, count)), give(rng.random(count, np.float32))
        bounds = give(np.array([0, 7, 900, count]))
        found = (
            wb.embedding_bag(packed, 4, ids, bounds[:-1], weights, check=False),
            tables(ids, bounds, weights, check=False),
        )
        monkeypatch.setattr(gpu, "launcher", plan)
        assert found[0].tolist() == found[1].tolist() == wb.embedding_bag(packed, 4, ids, bounds[:-1], weights).tolist()
        monkeypatch.setattr(gpu, "launcher", None)
    with pytest.raises(ValueError, match="weights has shape"):
        wb.embedding_bag(packed, 4, give(rng.integers(0, 30, 3000)), bounds[:-1], weights, check=False)


@pytest.mark.gpu
def test_a_repeated_call_is_still_checked(make_table):
    import cupy as cp

    table = make_table(3, 8)
    x, packed, ids = cp.asarray(table.values), cp.asarray(table.packed), cp.asarray([[0, 2]])
    calls = (
        (lambda: wb.quantize_rowwise(x, 4), ValueError),
        (lambda: wb.dequantize_rowwise(packed, 4, rows=ids), IndexError),
        (lambda: wb.embedding_bag(packed, 4, ids), IndexError),
    )
    for call, error in calls:
        expected = call().tolist()
        x[1, 1], ids[0, 1] = np.nan, 3
        with pytest.raises(error):
            call()
        x[1, 1], ids[0, 1] = table.values[1, 1], 2
        assert call().tolist() == expected


@pytest.mark.gpu
def test_the_short_cut_notices_ids_that_have_grown_into_out(make_table):
    import cupy as cp

    packed, space, offsets = cp.asarray(make_table(3, 8).packed), cp.zeros(128, np.int32), cp.asarray([0])
    out = space[96:104].view(np.float32)[None]
    wb.embedding_bag(packed, 4, space[:90], offsets, out=out, check=False)
    with pytest.raises(ValueError, match="out overlaps ids"):
        wb.embedding_bag(packed, 4, space[:100], offsets, out=out, check=False)


@pytest.mark.gpu
def test_an_unchecked_call_replays_in_a_graph(make_table, assert_pooled, rng):
    import cupy as cp

    table, fresh = make_table(30, 20), rng.integers(0, 30, (500, 8))
    packed, ids, out = cp.asarray(table.packed), cp.zeros(fresh.shape, np.int64), cp.empty((500, 20), np.float32)
    wb.embedding_bag(packed, 4, ids, out=out, check=False)
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        wb.embedding_bag(packed, 4, ids, out=out, check=False)
        with pytest.raises(ValueError, match=r"check=True .* cannot capture"):
            wb.embedding_bag(packed, 4, ids, out=out)
        graph = stream.end_capture()
        ids.set(fresh)
        graph.launch()
        stream.synchronize()
    assert_pooled(out, table.values, fresh.ravel(), np.arange(501) * 8)


@pytest.mark.gpu
def test_cupys_bfloat16_goes_in_and_comes_out(make_table, rng):
    import cupy as cp

    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x, weights = rng.standard_normal((9, 12)).astype(bfloat16), rng.standard_normal((4, 3)).astype(bfloat16)
    ids = cp.asarray(rng.integers(0, 9, (4, 3)))
    for _ in range(2):
        packed = wb.quantize_rowwise(cp.asarray(x), check=False)
        assert packed.tolist() == wb.quantize_rowwise(x.astype(np.float32), device="cpu").tolist()
        for given in (None, cp.asarray(weights)):
            found = wb.embedding_bag(packed, 8, ids, weights=given, dtype=bfloat16, check=False).get()
            np.testing.assert_array_equal(found, wb.embedding_bag(packed, 8, ids, weights=given).get().astype(bfloat16))
