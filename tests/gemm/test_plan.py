"""MIOpenGEMM's API test of GemmPlan: odd offsets and padding, with nothing outside C touched."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest

import warpbook as wb

pytestmark = pytest.mark.usefixtures("prefer_tiles")

OFFSETS, TAILS = (11, 17, 13), (67, 15, 29)


def positions(rows, columns, transposed, column_major, leading, offset):
    """Where each element lies, from BLAS's definition."""
    i, j = np.indices((rows, columns))
    i, j = (j, i) if transposed else (i, j)
    return offset + (i + j * leading if column_major else i * leading + j)


def problem(g, offsets=OFFSETS):
    layouts = [(g.m, g.k, g.transpose_a, g.lda), (g.k, g.n, g.transpose_b, g.ldb), (g.m, g.n, g.transpose_c, g.ldc)]
    places = [positions(r, c, t, g.column_major, ld, at) for (r, c, t, ld), at in zip(layouts, offsets, strict=True)]
    rng = np.random.default_rng(0)
    buffers = [np.full(place.max(initial=0) + tail, np.nan, g.dtype) for place, tail in zip(places, TAILS, strict=True)]
    for buffer, place in zip(buffers, places, strict=True):
        buffer[place] = rng.uniform(-1, 1, place.shape)
    return buffers, places


@pytest.mark.parametrize("route", ["native", "cublas"])
@pytest.mark.parametrize("sizes", ["m130_n140_k72_f32", "m132_n12_k72_f32", "m36_n44_k50_f64"])
@pytest.mark.parametrize("offsets", [OFFSETS, (0, 4, 8)], ids=["odd", "aligned"])
def test_every_transpose_and_order(device, put, get, sizes, offsets, route, assert_accurate):
    for c_t, a_t, b_t, order in product((0, 1), repeat=4):
        geometry = wb.Geometry.parse(f"tC{c_t}_tA{a_t}_tB{b_t}_colMaj{order}_{sizes}_lda148_ldb152_ldc143_ws0")
        (a, b, old), (in_a, in_b, in_c) = problem(geometry, offsets)
        beta = 0.5 * (a_t ^ c_t)
        if not beta:
            old[::2] = np.nan
        c = put(old)
        plan = wb.GemmPlan(geometry, route=route, device=device)
        assert plan(put(a), put(b), c, alpha=1.25, beta=beta, offsets=offsets) is c
        c = get(c)
        assert_accurate(c[in_c], a[in_a], b[in_b], old[in_c], 1.25, beta)
        c[in_c] = old[in_c]
        np.testing.assert_array_equal(c, old)


@pytest.mark.parametrize(("k", "alpha"), [(5, 2), (5, 0), (0, 2)])
def test_host_buffers_with_a_stride(device, k, alpha, assert_accurate):
    geometry = wb.Geometry(3, 4, k, lda=7)
    (a, b, old), (in_a, in_b, in_c) = problem(geometry)
    c = np.repeat(old, 2)[::2]
    wb.GemmPlan(geometry, device=device)(a[::-1].copy()[::-1], b.tolist(), c, alpha=alpha, beta=3, offsets=OFFSETS)
    assert_accurate(c[in_c], a[in_a], b[in_b], old[in_c], alpha, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": np.zeros(14, "float32")}, ValueError, "a has shape .* at least 15 elements"),
        ({"offsets": (0, 0, 1)}, ValueError, "c has shape .* at least 13 elements"),
        ({"offsets": (0, -1, 0)}, ValueError, "at least 0"),
        ({"offsets": 3}, ValueError, "three numbers"),
        ({"b": np.zeros((5, 4), "float32")}, ValueError, "flat buffer"),
        ({"alpha": 1e39}, ValueError, "float32's range"),
        ({"beta": "1"}, TypeError, "real number"),
        ({"b": np.zeros(20)}, TypeError, "b holds float64; this plan takes float32"),
    ],
)
def test_mistakes(device, put, change, error, message):
    arguments = {name: np.zeros(size, "float32") for name, size in {"a": 15, "b": 20, "c": 12}.items()}
    arguments = {name: put(x) if isinstance(x, np.ndarray) else x for name, x in (arguments | change).items()}
    with pytest.raises(error, match=message):
        wb.GemmPlan(wb.Geometry(3, 4, 5), device=device)(**arguments)


def test_one_buffer_may_hold_all_three_but_not_overlapping(device, put, get):
    plan = wb.GemmPlan(wb.Geometry(2, 3, 4), device=device)  # of 8, 12 and 6 elements
    for start in range(45):
        x, expected = put(np.ones(50, "float32")), np.ones(50)
        if name := "a" if 0 < start < 14 else "b" if 20 < start < 38 else None:
            with pytest.raises(ValueError, match=f"c overlaps {name}"):
                plan(x, x, x, offsets=(6, 26, start))
        else:
            plan(x, x, x, offsets=(6, 26, start))
            expected[start : start + 6] = 4
        np.testing.assert_array_equal(get(x), expected)


@pytest.mark.parametrize("route", ["native", "cublas"])
def test_threads_share_a_plan_but_not_their_scalars(device, put, get, route):
    plan, ones = wb.GemmPlan(wb.Geometry(8, 8, 8), route=route, device=device), put(np.ones(64, "float32"))

    def total(alpha):
        c = put(np.zeros(64, "float32"))
        for _ in range(100):
            plan(ones, ones, c, alpha=alpha, beta=1)
        return get(c).tolist()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(total, range(8))) == [[800 * alpha] * 64 for alpha in range(8)]


def test_a_cpu_plan_says_so():
    plan = wb.GemmPlan(wb.Geometry(3, 4, 5), device="cpu")
    assert (plan.route, plan.workspace_size) == ("numpy", 0)
    assert f"{plan.geometry}, route=numpy" in repr(plan)


@pytest.mark.gpu
class TestWorkspace:
    @pytest.fixture(autouse=True)
    def prepare(self, prefer_tiles):
        self.cp = cp = pytest.importorskip("cupy")
        self.plan = wb.GemmPlan(wb.Geometry(200, 190, 600), route="native", device="cuda")
        self.buffers = [cp.ones(size, "float32") for size in (200 * 600, 190 * 600, 200 * 190)]

    @pytest.mark.parametrize("short", [0, 1])
    def test_is_used_only_if_large_enough(self, short):
        assert self.plan.route in ("tiles", "split-k")
        memory = self.cp.full(23 + self.plan.workspace_size - short + 17, 7, "float32")
        assert (self.plan(*self.buffers, workspace=memory[23:-17]) == 600).all()
        assert (memory[:23] == 7).all()
        assert (memory[-17:] == 7).all()
        assert bool((memory == 7).all()) == bool(short)

    def test_serves_a_thread_that_has_made_no_cuda_call(self):
        workspace = self.cp.empty(self.plan.workspace_size, "float32")
        self.plan(*self.buffers)
        with ThreadPoolExecutor(1) as thread:
            assert (thread.submit(self.plan, *self.buffers, alpha=3, workspace=workspace).result() == 1800).all()

    @pytest.mark.parametrize("name", "abc")
    def test_may_touch_a_matrix_but_not_overlap_it(self, name):
        buffers, size = dict(zip("abc", self.buffers, strict=True)), self.plan.workspace_size
        memory = self.cp.ones(2 * size + buffers[name].size, "float32")
        buffers[name] = memory[size:-size]
        for apart, overlapping in [(memory, memory[1:]), (memory[-size:], memory[-size - 1 :])]:
            assert (self.plan(**buffers, workspace=apart) == 600).all()
            with pytest.raises(ValueError, match=f"workspace overlaps {name}"):
                self.plan(**buffers, workspace=overlapping)

    def test_allows_graph_capture(self):
        workspace = self.cp.empty(self.plan.workspace_size, "float32")
        through_cublas = wb.GemmPlan(self.plan.geometry, route="cublas", device="cuda")
        self.plan(*self.buffers)
        through_cublas(*self.buffers)
        self.cp.cuda.Device().synchronize()
        with self.cp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            for refused in (self.plan, through_cublas):
                with pytest.raises(ValueError, match="capture"):
                    refused(*self.buffers)
            self.plan(*self.buffers, alpha=2, workspace=workspace)
            stream.end_capture().launch(stream)
            assert (self.buffers[2] == 1200).all()
