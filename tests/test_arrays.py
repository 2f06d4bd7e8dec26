"""The rules for arrays, streams and threads, over every public call.

Each primitive's own tests hold it to an oracle. Here the same values in another form must give the same answer.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import warpbook as wb
from warpbook.runtime.arrays import address, array_module, as_array, gpu_of, is_cupy, is_torch

DIM = 24


def numbers(*shape, seed=0):
    """Small whole numbers, which bfloat16 holds and which sum exactly in any order."""
    return np.random.default_rng(seed).integers(-50, 50, shape).astype(np.float32)


ROWS, KEYS = numbers(300, DIM, seed=1), np.sort(numbers(300, seed=2))


def flat_index(give, x, device):
    index = wb.FlatIndex(DIM, device=device)
    index.add(give(ROWS))
    return index.search(give(x), 3)


def ivfpq(give, x, device):
    index = wb.IVFPQIndex(DIM, 4, 6, 4, device=device)
    index.train(give(ROWS))
    ids = index.add(give(x), give(np.arange(len(x)) + 7))
    found = ids, index.reconstruct(ids), *index.search(give(x), 3, nprobe=2)
    assert index.remove(ids) == len(x)
    return found


def sorted_index(give, x, device):
    index = wb.SortedIndex(give(KEYS), device=device)
    return index.lower_bound(give(x)), index.upper_bound(give(x)), index.binary_search(give(x))


def gemm_plan(give, x, device):
    geometry = f"tC0_tA0_tB1_colMaj0_m{len(x)}_n300_k{DIM}_lda{DIM}_ldb{DIM}_ldc300_ws0_f32"
    c = wb.gemm(give(np.zeros((len(x) * 300, 1), np.float32)), np.ones((1, 1), np.float32), device=device)[:, 0]
    return wb.GemmPlan(wb.Geometry.parse(geometry), device=device)(give(x.ravel()), give(ROWS.ravel()), c)


def dequantize(give, x, device):
    packed = wb.quantize_rowwise(ROWS, 4, device="cpu")
    return wb.dequantize_rowwise(give(packed), 4, rows=give(np.int64(x[:, :2] + 50)), device=device)


def of_sorted_keys(search):
    return lambda give, x, device: search(give(KEYS), give(x), device=device)


# Each takes a function that gives an input its form, a matrix of any number of rows, and the device.
CALLS = {
    "knn": lambda give, x, device: wb.knn(give(x), give(ROWS), 3, device=device),
    "knn database": lambda give, x, device: wb.knn(give(ROWS), give(x), 3, device=device),
    "FlatIndex": flat_index,
    "rerank": lambda give, x, device: wb.rerank(give(x), give(ROWS), give(np.int64(x + 50)), 3, device=device),
    "kmeans": lambda give, x, device: wb.kmeans(give(np.vstack([x, ROWS[:5]])), 5, iterations=2, device=device),
    "IVFPQIndex": ivfpq,
    "quantize_rowwise": lambda give, x, device: wb.quantize_rowwise(give(x), device=device),
    "dequantize_rowwise": dequantize,
    "lower_bound": of_sorted_keys(wb.lower_bound),
    "upper_bound": of_sorted_keys(wb.upper_bound),
    "binary_search": of_sorted_keys(wb.binary_search),
    "SortedIndex": sorted_index,
    "gemm": lambda give, x, device: wb.gemm(give(x), give(ROWS.T), route="native", device=device),
    "GemmPlan": gemm_plan,
}
every_call = pytest.mark.parametrize("call", CALLS)


def sliced(x):
    roomy = array_module(x).full([3 * size for size in x.shape], 99, x.dtype)
    view = roomy[(slice(1, None, 3),) * x.ndim]
    view[...] = x
    return view


def shifted(x, offset):
    xp = array_module(x)
    view = xp.empty(offset + x.nbytes, np.uint8)[offset:].view(x.dtype)
    view.view(np.uint8)[...] = xp.ascontiguousarray(x).reshape(-1).view(np.uint8)
    return view.reshape(x.shape)


def read_only(x):
    x.setflags(write=False)
    return x


LAYOUTS = {
    "transposed": lambda x: x.T.copy().T,
    "sliced": sliced,
    "reversed": lambda x: array_module(x).flip(array_module(x).flip(x).copy()),
    "broadcast": lambda x: array_module(x).broadcast_to(x[:1], x.shape),
    "off by a value": lambda x: shifted(x, x.itemsize),
    "off by a byte": lambda x: shifted(x, 1),
}
HOST_LAYOUTS = {"big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")), "read-only": read_only}


def to_numpy(x):
    if is_torch(x):
        return x.detach().double().cpu().numpy()
    return x.get() if is_cupy(x) and x.data.ptr % x.itemsize == 0 else x


def results(call, give, rows, device):
    found = CALLS[call](give, numbers(rows, DIM), device)
    return found if isinstance(found, tuple) else (found,)


@cache
def plain_results(call, rows, device, broadcast=False):
    return results(call, lambda x: (LAYOUTS["broadcast"](x) if broadcast else x).copy(), rows, device)


def assert_same(found, expected):
    for ours, plain in zip(found, expected, strict=True):
        assert tuple(ours.shape) == plain.shape
        np.testing.assert_array_equal(to_numpy(ours), plain)


def check(call, form, device, *, rows=37, broadcast=False):
    """The answer is the plain one, in the inputs' kind of array and on their device, and they are unchanged."""
    given = []

    def give(x):
        given.append((formed := form(x.copy()), np.array(to_numpy(formed)) if not is_cupy(formed) else None))
        return formed

    found = results(call, give, rows, device)
    assert_same(found, plain_results(call, rows, device, broadcast))
    first = given[0][0]
    assert {(is_torch(x), is_cupy(x), gpu_of(x)) for x in found} == {(is_torch(first), is_cupy(first), gpu_of(first))}
    for formed, before in given:
        if before is not None:
            np.testing.assert_array_equal(to_numpy(formed), before)


@every_call
@pytest.mark.parametrize("layout", [*LAYOUTS, *HOST_LAYOUTS])
def test_numpy_layouts(call, layout, device):
    check(call, (LAYOUTS | HOST_LAYOUTS)[layout], device, broadcast=layout == "broadcast")


@every_call
@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cupy_layouts(call, layout):
    import cupy as cp

    check(call, lambda x: LAYOUTS[layout](cp.asarray(x)), "cuda", broadcast=layout == "broadcast")


@every_call
@pytest.mark.gpu
def test_cupy_arrays_on_the_cpu_path(call):
    import cupy as cp

    check(call, cp.asarray, "cpu")


@every_call
@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("form", ["strided", "parameter", "bfloat16"])
def test_tensors(call, form, home, device):
    torch = pytest.importorskip("torch")

    def give(x):
        tensor = torch.from_numpy(x).to(home)
        if form == "strided":
            return torch.stack([tensor, tensor], dim=-1)[..., 1]
        if not tensor.is_floating_point():
            return tensor
        return torch.nn.Parameter(tensor) if form == "parameter" else tensor.bfloat16()

    writes_in_place = form == "parameter" and call == "GemmPlan"
    if writes_in_place:
        with pytest.raises(ValueError, match="written in place, which passes no gradient"):
            check(call, give, device)
    with torch.set_grad_enabled(not writes_in_place):
        check(call, give, device)


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OnlyInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def foreign(library):
    """A function from a NumPy array to one of that library on the GPU."""
    import cupy as cp

    if library == "jax":
        return pytest.importorskip("jax.numpy").asarray
    if library == "numba":
        return lambda x: pytest.importorskip("numba.cuda").to_device(np.ascontiguousarray(x))
    return lambda x: {"dlpack": OnlyDLPack, "interface": OnlyInterface}[library](cp.asarray(x))


@pytest.mark.gpu
@pytest.mark.parametrize("call", [call for call in CALLS if call != "GemmPlan"])
@pytest.mark.parametrize("library", ["dlpack", "interface", "jax", "numba"])
def test_other_libraries_gpu_arrays_give_numpy(call, library):
    found = results(call, foreign(library), 37, None)
    assert {type(x) for x in found} == {np.ndarray}
    assert_same(found, plain_results(call, 37, "cuda"))


@pytest.mark.gpu
def test_other_libraries_arrays_are_read_and_written_where_they_lie():
    x, out = foreign("jax")(ROWS), foreign("numba")(np.zeros((300, 300), np.float32))
    assert address(as_array(x, "x")) == x.unsafe_buffer_pointer()
    assert wb.gemm(x, x.T, out) is out
    np.testing.assert_array_equal(out.copy_to_host(), ROWS @ ROWS.T)
    with pytest.raises(ValueError, match="read-only"):
        wb.gemm(ROWS, np.eye(DIM, dtype=np.float32), x)


@pytest.mark.parametrize("call", [call for call in CALLS if call != "GemmPlan"])
@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_arrays(call, home, device):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    xp = np if home == "cpu" else pytest.importorskip("cupy")
    found = results(call, lambda x: xp.asarray(x.astype(bfloat16) if x.dtype.kind == "f" else x), 37, device)
    assert_same([x.astype(np.float64) for x in found], plain_results(call, 37, device))


@every_call
def test_masked_values_are_refused(call, device):
    assert_same(results(call, np.ma.masked_array, 5, device), plain_results(call, 5, device))
    with pytest.raises(ValueError, match="masked values"):
        results(call, lambda x: np.ma.masked_equal(x, x.flat[0]), 5, device)


@every_call
def test_memory_maps(call, device, tmp_path_factory):
    def give(x):
        np.save(file := tmp_path_factory.mktemp("map") / "x.npy", x)
        return np.load(file, mmap_mode="r")

    check(call, give, device)


@pytest.mark.parametrize("call", [call for call in CALLS if call not in ("dequantize_rowwise", "GemmPlan")])
def test_lists(call, device):
    assert_same(results(call, np.ndarray.tolist, 5, device), plain_results(call, 5, device))


@every_call
@pytest.mark.parametrize("rows", [0, 1])
def test_no_rows_and_one_row(call, rows, device):
    found = plain_results(call, rows, device)
    expected = {"knn database": [300, 300], "kmeans": [5, 5 + rows], "GemmPlan": [300 * rows]}
    assert [len(x) for x in found] == expected.get(call, [rows] * len(found))


@pytest.mark.gpu
@pytest.mark.parametrize("call", [call for call in CALLS if call not in ("kmeans", "IVFPQIndex")])
@pytest.mark.parametrize("rows", [0, 1, 31, 33, 63, 65, 127, 128, 129, 255, 257])
def test_devices_agree_one_off_each_tile_size(call, rows):
    import cupy as cp

    assert_same(results(call, cp.asarray, rows, "cuda"), plain_results(call, rows, "cpu"))


@every_call
@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_work_follows_the_callers_stream(call, library):
    """The inputs are right only after slow work on the stream, so a kernel on any other stream would read zeros."""
    import cupy as cp

    xp = pytest.importorskip(library)
    stream = cp.cuda.Stream(non_blocking=True) if xp is cp else xp.cuda.stream(xp.cuda.Stream())
    options, expected = {} if xp is cp else {"device": "cuda"}, plain_results(call, 37, "cuda")

    def give(x):
        source = xp.asarray(x, **options)
        late, slow = xp.zeros_like(source), xp.ones((3072, 3072), dtype=xp.float64, **options)
        slow @ slow
        late += source
        return late

    with stream:
        assert_same(results(call, give, 37, "cuda"), expected)


@every_call
def test_four_threads_at_once(call, device):
    sizes = [5, 37, 129, 37] * 2
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda rows: results(call, np.copy, rows, device), sizes))
    for ours, rows in zip(found, sizes, strict=True):
        assert_same(ours, plain_results(call, rows, device))


@pytest.mark.gpu
def test_the_promised_calls_replay_in_a_cuda_graph_and_others_refuse():
    import cupy as cp

    x, index = cp.asarray(ROWS), wb.SortedIndex(cp.asarray(KEYS))
    packed, decoded, places = wb.quantize_rowwise(x), cp.empty_like(x), cp.empty(x.shape, np.int64)

    def work():
        wb.quantize_rowwise(x, check=False, out=packed)
        wb.dequantize_rowwise(packed, 8, check=False, out=decoded)
        index.lower_bound(decoded, out=places)

    work()
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        work()
        for refused in (lambda: wb.knn(x, x, 1), lambda: wb.kmeans(x, 2), lambda: wb.quantize_rowwise(x, out=packed)):
            with pytest.raises(ValueError, match="CUDA graph"):
                refused()
        graph = stream.end_capture()
        x.set(other := numbers(*x.shape, seed=9))
        graph.launch()
        expected = wb.dequantize_rowwise(wb.quantize_rowwise(other, device="cpu"), 8, device="cpu")
        np.testing.assert_array_equal(places.get(), np.searchsorted(KEYS, expected))
