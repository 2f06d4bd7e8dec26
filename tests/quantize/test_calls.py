"""Layouts, lookups, errors, memory and streams."""

import tracemalloc

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.quantize import gpu

LAYOUTS = {
    "transposed": lambda xp, shape, dtype: xp.zeros(shape[::-1], dtype).T,
    "padded": lambda xp, shape, dtype: xp.zeros((*shape[:-1], shape[-1] + 4), dtype)[..., :-4],
    "every other": lambda xp, shape, dtype: xp.zeros([2 * size for size in shape], dtype)[1::2, ..., ::2][
        tuple(map(slice, shape))
    ],
    "reversed": lambda xp, shape, dtype: xp.zeros(shape, dtype)[::-1, ..., ::-1],
    "misaligned": lambda xp, shape, dtype: xp.zeros(np.prod(shape) + 1, dtype)[1:].reshape(shape),
}


def on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def assert_equal(actual, expected):
    np.testing.assert_array_equal(on_host(actual), on_host(expected), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(70, 64), (37, 13), (3, 5, 8), (2, 20_000), (2, 70_001)], ids=str)
@pytest.mark.usefixtures("full_tiles")
def test_any_layout_in_and_out(layout, shape, device, xp, rng):
    def laid_out(array):
        view = LAYOUTS[layout](xp, array.shape, array.dtype)
        view[...] = xp.asarray(array)
        return view

    x = rng.standard_normal(shape, np.float32)
    packed = wb.quantize_rowwise(x.reshape(-1, shape[-1]), device="cpu").reshape(*shape[:-1], -1)
    decoded = wb.dequantize_rowwise(packed, 8, device="cpu")

    out = laid_out(~packed)
    assert wb.quantize_rowwise(laid_out(x), out=out, device=device) is out
    assert_equal(out, packed)
    out = laid_out(np.full_like(x, np.nan))
    assert wb.dequantize_rowwise(laid_out(packed), 8, out=out, device=device) is out
    assert_equal(out, decoded)


@pytest.mark.sanitize
@pytest.mark.parametrize("offset", [1, 7, 15])
@pytest.mark.usefixtures("full_tiles")
def test_nothing_is_written_beside_the_output(offset, device, xp, rng):
    x = rng.standard_normal((67, 5), np.float32)
    buffer = xp.full(67 * 7 + 32, 0xAB, np.uint8)
    wb.quantize_rowwise(xp.asarray(x), 4, out=buffer[offset : offset + 67 * 7].reshape(67, 7), device=device)
    expected = wb.quantize_rowwise(x, 4, device="cpu").tobytes()
    assert on_host(buffer).tobytes() == b"\xab" * offset + expected + b"\xab" * (32 - offset)


def test_transposed_and_broadcast_input(device, xp):
    x = xp.asarray(np.float32([[0, 10], [255, 265], [7, 20]])).T
    assert wb.quantize_rowwise(x, device=device)[:, :3].tolist() == [[0, 255, 7], [0, 255, 10]]
    assert wb.quantize_rowwise(xp.broadcast_to(x[0], (4, 3)), device=device)[:, :3].tolist() == [[0, 255, 7]] * 4


@pytest.mark.parametrize(("shape", "packed_shape"), [((0, 5), (0, 7)), ((2, 0, 5), (2, 0, 7)), ((0, 0), (0, 4))])
def test_empty_tables(shape, packed_shape, device, xp):
    packed = wb.quantize_rowwise(xp.zeros(shape, np.float32), 4, device=device)
    assert packed.shape == packed_shape
    assert wb.dequantize_rowwise(packed, 4, columns=shape[-1], device=device).shape == shape


def test_padding_is_decoded_unless_dropped(device):
    packed = wb.quantize_rowwise([[1, 2, 3, 4, 4]], 2, device=device)
    assert wb.dequantize_rowwise(packed, 2, device=device).tolist() == [[1, 2, 3, 4, 4, 1, 1, 1]]
    assert wb.dequantize_rowwise(packed, 2, columns=5, device=device).tolist() == [[1, 2, 3, 4, 4]]


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [13, 64, 20_000])
@pytest.mark.usefixtures("full_tiles")
def test_lookup(columns, device, xp, rng):
    packed = wb.quantize_rowwise(rng.standard_normal((9, columns)), 4, device="cpu")
    table = wb.dequantize_rowwise(packed, 4, columns=columns, device="cpu")
    many = rng.integers(0, 9, (3, 7))
    for rows in (many, many.T, many[0, ::-2], many.astype(np.int32), np.int64(8), many[:0]):
        for where in (np, xp):
            found = wb.dequantize_rowwise(where.asarray(packed), 4, columns=columns, rows=rows, device=device)
            assert_equal(found, table[rows])
    found = wb.dequantize_rowwise(xp.asarray(packed), 4, columns=columns, rows=xp.asarray(many).T[::-1], device=device)
    assert_equal(found, table[many.T[::-1]])
    assert wb.dequantize_rowwise(xp.asarray(packed), 4, columns=columns, rows=[], device=device).shape == (0, columns)


@pytest.mark.parametrize("missing", [3, -1, 2**32 + 1, -(2**63)])
def test_missing_row(missing, device, xp):
    packed = wb.quantize_rowwise([[0, 255], [1, 256], [2, 257]], device="cpu")
    for table in (packed, xp.asarray(packed)):
        with pytest.raises(IndexError, match=f"rows holds {missing}; the table has 3 rows"):
            wb.dequantize_rowwise(table, 8, rows=[2, missing], device=device)
        found = wb.dequantize_rowwise(table, 8, rows=[2, missing], check=False, device=device)
        assert_equal(found, np.float32([[2, 257], [np.nan, np.nan]]))
    assert xp.isnan(wb.dequantize_rowwise(xp.asarray(packed)[:0], 8, rows=[missing], check=False, device=device)).all()


@pytest.mark.parametrize(
    ("row", "bits", "message"),
    [
        ([1, np.nan], 8, "holds NaN; no format"),
        ([np.nan, np.nan], 4, "holds NaN; no format"),
        ([1, np.inf], 4, "holds infinity"),
        ([-np.inf, 1], 8, "holds infinity"),
        ([1, 1e39], 8, "beyond float32"),
        ([70_000, 70_015], 4, "bias is beyond float16; bits=8, scale_dtype='float32' would hold it"),
        ([0, 1e6], 4, "scale is beyond float16; bits=8, scale_dtype='float16' would hold it"),
        ([0, 1e9], 4, "scale is beyond float16; bits=8, scale_dtype='float32' would hold it"),
        ([-3e38, 3e38], 8, "scale is beyond float32; no format can hold it"),
    ],
)
@pytest.mark.usefixtures("full_tiles")
def test_row_that_the_format_cannot_hold(row, bits, message, device):
    x = np.ones((300, 2))
    x[[131, 299]] = row
    with pytest.raises(ValueError, match=f"row 131 of x .*{message}"):
        wb.quantize_rowwise(x, bits, device=device)
    packed = wb.quantize_rowwise(x, bits, check=False, device=device)
    assert_equal(packed, wb.quantize_rowwise(x, bits, check=False, device="cpu"))
    spoiled = np.isnan(wb.dequantize_rowwise(packed, bits, device=device))
    assert np.argwhere(spoiled).tolist() == [[131, 0], [131, 1], [299, 0], [299, 1]]


@pytest.mark.parametrize(("columns", "column"), [(3001, 0), (3001, -1), (90_001, 1), (90_001, 45_000), (90_001, -1)])
def test_nan_is_found_anywhere(columns, column, path):
    x = np.ones((2, 2, columns), np.float32)
    x[1, 0, column] = np.nan
    with pytest.raises(ValueError, match=r"row \(1, 0\) of x holds NaN"):
        wb.quantize_rowwise(x, 4, device=path)


@pytest.mark.parametrize("read_as", [(2, "float16"), (4, "float16"), (8, "float16"), (8, "float32")], ids=str)
def test_another_format_is_noticed_by_its_scale_and_bias(format, read_as, device, xp, rng):
    packed = xp.asarray(wb.quantize_rowwise(rng.standard_normal((40, 32)), **format, device="cpu"))
    bits, scale_dtype = read_as
    for rows in (None, np.arange(40)[::-1]):
        wb.dequantize_rowwise(packed, bits, scale_dtype=scale_dtype, rows=rows, check=False, device=device)
        if scale_dtype == format["scale_dtype"]:  # such rows are valid at any number of bits
            wb.dequantize_rowwise(packed, bits, scale_dtype=scale_dtype, rows=rows, device=device)
            continue
        with pytest.raises(ValueError, match=rf"row \d+ of packed ends in the scale .* bits={bits}, .* never stores"):
            wb.dequantize_rowwise(packed, bits, scale_dtype=scale_dtype, rows=rows, device=device)


@pytest.mark.parametrize("trailer", [(np.inf, 0), (1, np.nan), (-1, 1), (3e38, 0)], ids=str)
def test_only_the_rows_that_are_read_must_be_sound(trailer, device, xp):
    packed = np.zeros((5, 12), np.uint8)
    packed[3, 4:] = np.float32(trailer).view(np.uint8)
    for table in (packed, xp.asarray(packed)):
        assert not wb.dequantize_rowwise(table, 8, rows=[0, 4], device=device).any()
        for rows in (None, [0, 3], 3):
            with pytest.raises(ValueError, match="row 3 of packed"):
                wb.dequantize_rowwise(table, 8, rows=rows, device=device)


def test_bfloat16_results_are_rounded_as_pytorch_rounds(device, rng):
    torch = pytest.importorskip("torch")
    packed = wb.quantize_rowwise(torch.tensor(rng.standard_normal((50, 37))), 8, device="cpu")
    found = wb.dequantize_rowwise(packed, 8, dtype=torch.bfloat16, device=device)
    assert torch.equal(found, wb.dequantize_rowwise(packed, 8, device="cpu").bfloat16())


def test_threads_change_nothing(monkeypatch, rng):
    x = rng.standard_normal((2000, 50), np.float32)
    packed = wb.quantize_rowwise(x, 4, device="cpu")
    decoded = wb.dequantize_rowwise(packed, 4, device="cpu")
    monkeypatch.setattr("warpbook.ops.quantize.chunks.CACHED_BYTES", 20_000)
    monkeypatch.setattr("warpbook.runtime.cores.core_count", lambda: 3)
    assert_equal(wb.quantize_rowwise(x, 4, device="cpu"), packed)
    assert_equal(wb.dequantize_rowwise(packed, 4, device="cpu"), decoded)
    x[1234, 5] = np.inf
    with pytest.raises(ValueError, match="row 1234 of x"):
        wb.quantize_rowwise(x, 4, device="cpu")


X, PACKED = np.ones((2, 4), np.float32), np.zeros((2, 12), np.uint8)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wb.quantize_rowwise(X, 3), ValueError, "bits is 3; it must be one of 2, 4, 8"),
        (lambda: wb.quantize_rowwise(X, 4, scale_dtype="float32"), ValueError, "only 8 bits"),
        (lambda: wb.quantize_rowwise(X, scale_dtype="wide"), ValueError, "scale_dtype is 'wide'"),
        (lambda: wb.quantize_rowwise(X, clip=True), ValueError, "clip is True; it must be one of 'none', 'best'"),
        (lambda: wb.quantize_rowwise(X * 1j), TypeError, "x holds complex64"),
        (lambda: wb.quantize_rowwise(1.0), ValueError, "at least one column"),
        (lambda: wb.quantize_rowwise(X[:, :0]), ValueError, "at least one column"),
        (lambda: wb.quantize_rowwise(X, 4, out=PACKED), ValueError, r"it must be uint8 \(2, 6\)"),
        (lambda: wb.quantize_rowwise(X, out=X.view(np.uint8)[:, :12]), ValueError, "out overlaps"),
        (lambda: wb.quantize_rowwise(X, max_memory=0), ValueError, "max_memory is 0"),
        (lambda: wb.dequantize_rowwise(PACKED), TypeError, "bits"),
        (lambda: wb.dequantize_rowwise(X, 8), TypeError, "packed holds float32"),
        (lambda: wb.dequantize_rowwise(PACKED[:, :8], 8), ValueError, "at least 9 bytes"),
        (lambda: wb.dequantize_rowwise(PACKED, 2, columns=28), ValueError, "hold 29 to 32"),
        (lambda: wb.dequantize_rowwise(PACKED, 8, columns=5), ValueError, "hold 4"),
        (lambda: wb.dequantize_rowwise(PACKED, 8, dtype="float64"), ValueError, "dtype is 'float64'"),
        (lambda: wb.dequantize_rowwise(PACKED, 8, rows=[0.0]), TypeError, "rows holds float64"),
        (lambda: wb.dequantize_rowwise(PACKED, 8, rows=[True]), TypeError, "rows holds bool"),
        (lambda: wb.dequantize_rowwise(PACKED[None], 8, rows=[0]), ValueError, "must be 2-D"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shape", [(8_000, 512), (2, 2_048_000), (40, 200, 512)], ids=str)
def test_mapped_table_needs_little_more_than_its_output(shape, tmp_path, rng):
    np.save(tmp_path / "table.npy", rng.standard_normal(shape, np.float32))
    x = np.load(tmp_path / "table.npy", mmap_mode="r")[::-1]
    packed, decoded = np.empty((*shape[:-1], shape[-1] + 8), np.uint8), np.empty_like(x, subok=False)
    wb.quantize_rowwise(x[:1], device="cpu")  # imports
    tracemalloc.start()
    wb.dequantize_rowwise(wb.quantize_rowwise(x, out=packed, device="cpu"), 8, out=decoded, device="cpu")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert abs(decoded - x).max() < 0.03


def test_chunks_change_nothing(device, rng, capsys):
    x = rng.standard_normal((1001, 50))
    packed = wb.quantize_rowwise(x, 4, device=device, max_memory=50_000, progress=True)
    assert "100%" in capsys.readouterr().err
    assert_equal(packed, wb.quantize_rowwise(x, 4, device="cpu"))
    decoded = wb.dequantize_rowwise(packed, 4, device=device, max_memory=50_000)
    assert_equal(decoded, wb.dequantize_rowwise(packed, 4, device="cpu"))
    x[[777, 1000], 3] = np.nan
    with pytest.raises(ValueError, match="row 777 of x"):
        wb.quantize_rowwise(x, 4, device=device, max_memory=50_000)


@pytest.fixture
def pool():
    """A fresh memory pool, which counts what is allocated from now on."""
    import cupy as cp

    pool = cp.cuda.MemoryPool()
    with cp.cuda.using_allocator(pool.malloc):
        yield pool


@pytest.mark.gpu
def test_streaming_keeps_to_its_budget(pool, tmp_path, rng):
    np.save(tmp_path / "table.npy", rng.standard_normal((20_000, 100), np.float32))
    x = np.load(tmp_path / "table.npy", mmap_mode="r")
    assert_equal(wb.quantize_rowwise(x, device="cuda", max_memory=1e6), wb.quantize_rowwise(x, device="cpu"))
    assert 0 < pool.total_bytes() <= 1e6
    with pytest.raises(MemoryError, match="max_memory is 100 bytes; this call needs at least"):
        wb.quantize_rowwise(x, device="cuda", max_memory=100)


@pytest.mark.gpu
def test_host_table_streams_into_gpu_memory_and_back(rng):
    import cupy as cp

    x = rng.standard_normal((300, 20), np.float32)
    expected = wb.quantize_rowwise(x, device="cpu")
    assert_equal(wb.quantize_rowwise(x, out=cp.empty((300, 28), np.uint8), max_memory=10_000), expected)
    assert_equal(wb.quantize_rowwise(cp.asarray(x), out=np.empty((300, 28), np.uint8)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("columns", [64, 20_000, 70_000])
def test_unchecked_calls_allocate_nothing_and_replay_in_a_graph(columns, pool, rng):
    import cupy as cp

    x, rows = cp.zeros((columns, 10), np.float32).T, cp.asarray([7, 0, 7])
    packed, found = cp.empty((10, columns + 12), np.uint8)[:, 4:], cp.empty((3, columns), np.float32)

    def round_trip():
        wb.quantize_rowwise(x, out=packed, check=False)
        wb.dequantize_rowwise(packed, 8, rows=rows, out=found, check=False)

    allocated = pool.total_bytes()
    round_trip()
    assert pool.total_bytes() == allocated
    cp.cuda.Device().synchronize()

    fresh = rng.standard_normal(x.shape, np.float32)
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        round_trip()
        with pytest.raises(ValueError, match=r"check=True .* cannot capture"):
            wb.quantize_rowwise(x, out=packed)
        graph = stream.end_capture()
        x[...] = cp.asarray(fresh)
        graph.launch()
        stream.synchronize()
    assert_equal(found, wb.dequantize_rowwise(wb.quantize_rowwise(fresh, device="cpu"), 8, device="cpu")[[7, 0, 7]])


@pytest.mark.gpu
def test_repeated_calls_see_every_change_of_their_arguments(rng):
    import cupy as cp

    values, space = cp.asarray(rng.standard_normal(300, np.float32)), cp.empty(300, np.uint8)
    square, out = values[:64].reshape(8, 8), space[:128].reshape(8, 16)
    tables = [square, values[64:128].reshape(8, 8), values[1:65].reshape(8, 8), square.T, square.view(np.int32)]
    for x in 2 * tables:
        for target in (out, space[1:129].reshape(8, 16), space[:128].reshape(16, 8).T):
            space.fill(0)
            assert wb.quantize_rowwise(x, out=target, check=False) is target
            assert_equal(target, wb.quantize_rowwise(x.get(), device="cpu"))
    with pytest.raises(ValueError, match="out overlaps"):
        wb.quantize_rowwise(square, out=values.view(np.uint8)[:128].reshape(8, 16), check=False)
    with pytest.raises(ValueError, match=r"it must be uint8 \(8, 8\)"):
        wb.quantize_rowwise(square, 4, out=out, check=False)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_a_repeated_unchecked_call_is_not_planned_again(library, monkeypatch, rng):
    module = pytest.importorskip(library)
    if library == "torch" and not module.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")

    def round_trip(x, rows, **options):
        packed = wb.quantize_rowwise(x, 4, check=False, **options)
        whole = wb.dequantize_rowwise(packed, 4, check=False, **options)
        return whole.tolist(), wb.dequantize_rowwise(packed[0], 4, rows=rows, check=False, **options).tolist()

    give = module.asarray if library == "cupy" else lambda array: module.tensor(array).cuda()
    for _ in range(2):
        x, rows = rng.standard_normal((2, 9, 12), np.float32), rng.integers(0, 9, (2, 3))
        assert round_trip(give(x), give(rows)) == round_trip(x, rows, device="cpu")
        monkeypatch.setattr(gpu, "quantizer", None)
        monkeypatch.setattr(gpu, "dequantizer", None)


@pytest.mark.gpu
def test_tensors_use_pytorchs_current_stream():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    x = torch.zeros((300, 64), dtype=torch.bfloat16, device="cuda")
    fresh = torch.randn_like(x)
    wb.quantize_rowwise(x)  # compiles, and waits
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # work on any other stream would still see the zeros
        packed = wb.quantize_rowwise(x.copy_(fresh), check=False).cpu()
    assert torch.equal(packed, wb.quantize_rowwise(fresh.float().cpu(), device="cpu"))
