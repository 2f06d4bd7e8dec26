"""Filters, radii, refining and rotating, each against a search of the stored vectors in float64."""

import numpy as np
import pytest

from warpbook import IdSet, IVFIndex, IVFPQIndex

SIZES = [0, 1, 31, 33, 129, 300, 64, 200] * 4
ROWS = sum(SIZES)


def costs_of(rows, queries, metric):
    queries = queries.astype(np.float64)
    return np.square(queries[:, None] - rows).sum(axis=2) if metric == "l2" else -queries @ rows.T


def best_ids(costs, ids, k):
    order = costs.argsort(axis=1, kind="stable")[:, :k]
    return np.where(np.isfinite(np.take_along_axis(costs, order, axis=1)), ids[order], -1)


@pytest.mark.sanitize
@pytest.mark.parametrize(("code", "id_storage"), [(8, "int32"), ("float16", "host"), ("int8", "int64")])
@pytest.mark.parametrize("tensor_cores", [False, True])
@pytest.mark.parametrize("share", [0, 0.002, 0.2, 0.9])
def test_filters(device, synthetic, contents, force_plan, vectors, code, id_storage, tensor_cores, share):
    force_plan(tensor_cores=tensor_cores, group=8)
    index, queries = synthetic(device, SIZES, 4, 4, code, id_storage=id_storage), vectors(4)
    assert index.remove(np.arange(0, ROWS, 50)) == len(range(0, ROWS, 50))
    held, masks = contents(index), np.random.default_rng(0).random((len(queries), ROWS)) < share
    costs, own, shared = costs_of(held.rows, queries, "l2"), masks[:, held.ids], masks[0, held.ids]
    for options, permitted in [
        ({"allow": np.flatnonzero(masks[0])}, shared),
        ({"deny": IdSet(np.flatnonzero(~masks[0]))}, shared),
        ({"allow": [IdSet(np.flatnonzero(mask)) for mask in masks]}, own),
        ({"deny": [IdSet(np.flatnonzero(mask)) for mask in masks], "allow": np.flatnonzero(masks[0])}, ~own & shared),
    ]:
        found = index.search(queries, 12, len(SIZES), **options)[1]
        np.testing.assert_array_equal(found, best_ids(np.where(permitted, costs, np.inf), held.ids, 12))


@pytest.mark.sanitize
@pytest.mark.parametrize("code", [8, "float32", "int8"])
@pytest.mark.parametrize("metric", ["l2", "inner_product"])
@pytest.mark.parametrize("tensor_cores", [False, True])
def test_a_radius(device, synthetic, contents, force_plan, vectors, code, metric, tensor_cores):
    force_plan(tensor_cores=tensor_cores, group=8)
    index, queries, sign = synthetic(device, SIZES, 4, 4, code, metric), vectors(5), 1 if metric == "l2" else -1
    held = contents(index)
    probes = costs_of(held.file.centres, queries, metric).argsort(axis=1)[:, :11]
    probed = (held.labels[:, None] == probes[:, None]).any(axis=2)
    costs = np.where(probed, costs_of(held.rows, queries, metric), np.inf)
    for count in (20, 2000):  # the second is more than the first try has room for
        limit = np.sort(costs, axis=None)[count - 1 : count + 1].mean()
        offsets, distances, ids = index.range_search(queries, sign * limit, nprobe=11)
        np.testing.assert_array_equal(np.diff(offsets), (costs < limit).sum(axis=1))
        for own, start, stop in zip(costs, offsets, offsets[1:], strict=False):
            assert set(ids[start:stop]) == set(held.ids[own < limit])
            np.testing.assert_allclose(sign * distances[start:stop], np.sort(own)[: stop - start], 1e-5, 1e-5)


def test_the_smallest_radius_finds_copies_of_a_zero_query(device, vectors):
    x, index = vectors(500), IVFIndex(16, 4, storage="float32", device=device)
    x[:3] = 0
    index.train(x)
    index.add(x)
    _, distances, ids = index.range_search(x[:1], np.finfo(np.float32).tiny)
    assert (distances.tolist(), sorted(ids)) == ([0, 0, 0], [0, 1, 2])


@pytest.mark.sanitize
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("metric", ["l2", "inner_product"])
def test_refining_orders_the_shortlist_by_true_distances(device, trained, vectors, metric, rotate):
    x, queries = vectors(700, seed=1), vectors(9, seed=2)
    plain, refined = (trained(device, metric=metric, rotate=rotate, refine=refine) for refine in (0, 4))
    plain.add(x)
    np.testing.assert_array_equal(refined.reconstruct(refined.add(x)), x)
    shortlist = plain.search(queries, 20, 3)[1]
    costs = np.take_along_axis(costs_of(x, queries, metric), shortlist, axis=1)
    distances, ids = refined.search(queries, 5, 3)
    np.testing.assert_array_equal(ids, np.take_along_axis(shortlist, costs.argsort(axis=1)[:, :5], axis=1))
    np.testing.assert_allclose(distances * (1 if metric == "l2" else -1), np.sort(costs)[:, :5], 1e-5, 1e-5)


def test_a_rotation_lowers_the_error_of_uneven_columns(device, vectors):
    x = vectors(2000) * np.float32([10] * 4 + [0.1] * 12)

    def error(rotate):
        index = IVFPQIndex(16, 2, 4, 4, rotate=rotate, device=device)
        index.train(x)
        stored = index.reconstruct(index.add(x))
        distances = index.search(x[:5], 3, 2)[0]
        np.testing.assert_allclose(distances, np.sort(costs_of(stored, x[:5], "l2"))[:, :3], rtol=1e-3)
        return np.square(stored - x).mean()

    assert error(rotate=True) < error(rotate=False) / 2
