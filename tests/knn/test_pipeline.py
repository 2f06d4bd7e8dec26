"""A ring of stages that could deadlock does not compile, and the widths that once hung are searched."""

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.knn import nominating, plan
from warpbook.runtime.compiler import compile_kernels
from warpbook.runtime.devices import Card

H100 = Card(0, "NVIDIA H100", 90, 90, 132, 227 << 10, 50 << 20, 80 << 30)


def compile_ring(folder, stages=4, groups=2, held=2, turn=4):
    ring = f"Pipeline<TILE_BYTES, {stages}, {groups} * WARPGROUP, {held}>"
    (source := folder / "ring.cu").write_text(f'#include "pipeline.cuh"\nstatic_assert(sizeof(Turns<{ring}, {turn}>));')
    return compile_kernels(H100, source, [])[0]


@pytest.mark.parametrize("fault", [{"turn": 5}, {"held": 5}, {"stages": 1, "turn": 0}, {"groups": 1}, {"groups": 4}])
def test_a_ring_that_could_deadlock_does_not_compile(tmp_path, fault):
    assert compile_ring(tmp_path)
    with pytest.raises(Exception, match="deadlock"):
        compile_ring(tmp_path, **fault)


def test_a_scan_with_more_resident_tiles_than_stages_compiles():
    scan = plan.plan_scan(H100, True, plan.k_tiles(300, 2))
    assert scan.resident > plan.scan_stages(H100, scan)
    assert compile_kernels(H100, nominating.SCAN, [f"scan<Sampler, __half, {scan.groups}, {scan.resident}>"])[0]


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "packing"), [(257, "scanning"), (300, "scanning"), (556, "int8"), (640, "int8")])
def test_five_tiles_along_a_row_are_searched(request, rng, check, distance_matrix, dim, packing):
    request.getfixturevalue(packing)
    queries, database = (rng.standard_normal((rows, dim), np.float32) for rows in (150, 3000))
    check("cuda", queries, database, 10)
    distances = distance_matrix(queries, database, "l2")
    radius = np.quantile(distances, 0.01)
    offsets, _, _ = wb.range_search(queries, database, radius, device="cuda")
    np.testing.assert_array_equal(np.diff(offsets), (distances < radius).sum(axis=1))
