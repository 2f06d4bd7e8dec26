"""Each function makes one public call on seeded data, and holds its result against float64 arithmetic.

`xp` is CuPy, or NumPy where the functions themselves are being tested.
"""

import numpy as np

import warpbook as wb
from warpbook.index.base import IndexCall
from warpbook.index.graph import plan as graph_plan
from warpbook.index.graph.centres import Centres
from warpbook.index.graph.lists import Lists
from warpbook.index.graph.search import Search, on_host
from warpbook.index.graph.space import Space
from warpbook.index.stopping import HUGE, Probing, Rule

CHECKED_QUERIES = 48
CROWD = 18_000  # more rows than a query has room to nominate


def host(x):
    return x if isinstance(x, np.ndarray) else x.get()


def normal(xp, *shape, seed=0):
    return xp.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def laid_out(xp, x, layout):
    """The same matrices, in "rows", in "columns", or "spaced" so that no two values are adjacent."""
    if layout == "spaced":
        return xp.repeat(x, 2, axis=-1)[..., ::2]
    return x if layout == "rows" else xp.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)


def true_scores(xp, queries, rows, metric):
    """Lower is nearer."""

    def widened(x):
        x = x.astype(np.float64)
        return x / xp.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x

    queries, parts = widened(queries), []
    for start in range(0, len(rows), 1 << 14):
        part = widened(rows[start : start + (1 << 14)])
        products = queries @ part.T
        parts.append((queries**2).sum(1)[:, None] + (part**2).sum(1) - 2 * products if metric == "l2" else -products)
    return host(xp.concatenate(parts, axis=1))


def assert_nearest(xp, found, queries, rows, metric="l2", tolerance=1e-6, allowed=None):
    some = np.unique(np.linspace(0, len(queries) - 1, CHECKED_QUERIES).astype(int))
    distances, ids = (host(x)[some] for x in found)
    scores = true_scores(xp, queries[xp.asarray(some)], rows, metric)
    slack = 1e-12 * np.abs(scores).max() + (metric != "l2") * tolerance * np.abs(scores).mean()
    if allowed is not None:
        scores[:, ~allowed] = np.inf
    assert (ids >= 0).all() and (np.diff(np.sort(ids)) > 0).all(), "a result is missing or repeated"
    own = np.take_along_axis(scores, ids, 1)
    best = np.sort(np.partition(scores, ids.shape[1] - 1)[:, : ids.shape[1]])
    np.testing.assert_allclose(distances if metric == "l2" else -distances, own, rtol=tolerance, atol=slack)
    np.testing.assert_allclose(own, best, rtol=tolerance, atol=slack)


def assert_in_range(xp, search, queries, rows, tolerance):
    scores = true_scores(xp, queries, rows, "l2")
    radius = float(np.quantile(scores[:, :5000], 0.002))
    offsets, distances, ids = map(host, search(queries, radius))
    owners = np.repeat(np.arange(len(queries)), np.diff(offsets))
    np.testing.assert_allclose(distances, scores[owners, ids], rtol=tolerance)
    assert len(ids) and (distances < radius).all()
    scores[owners, ids] = np.inf
    assert scores.min() >= radius * (1 - tolerance), "a row within the radius is missing"


def knn(xp, queries, rows, dim, k=10, dtype="float32", layout="rows", metric="l2", crowded=False):
    """If `crowded`, nine queries in ten lie in a cluster that is too tight for a scan to tell its rows apart."""
    q, x = normal(xp, queries, dim, seed=1), normal(xp, rows, dim)
    if crowded:
        centre = x[0].copy()
        x[-CROWD:] = centre + 1e-3 * x[-CROWD:]
        q[queries // 10 :] = centre + 1e-3 * q[queries // 10 :]
    if np.dtype(dtype).kind != "f":
        q, x = ((12 * v + 64).clip(1, 127) for v in (q, x))
    q, x = q.astype(dtype, copy=False), laid_out(xp, x.astype(dtype, copy=False), layout)
    assert_nearest(xp, wb.knn(q, x, k, metric=metric), q, x, metric)


def hamming(xp, queries, rows, dim):
    """Nine queries in ten equal a crowd of the rows."""
    q, x = (xp.asarray(np.random.default_rng(n).integers(0, 256, (n, dim), np.uint8)) for n in (queries, rows))
    x[-CROWD:] = q[queries // 10 :] = x[0].copy()
    bits = [xp.unpackbits(v.ravel()).reshape(len(v), -1) for v in (q, x)]
    assert_nearest(xp, wb.knn(q, x, 10, "hamming"), *bits)


def other_exact_searches(xp, queries, rows, dim):
    q, x, allowed = normal(xp, queries, dim, seed=1), normal(xp, rows, dim), np.arange(rows) % 7 > 0
    index = wb.FlatIndex(dim)
    index.add(x)
    assert_nearest(xp, index.search(q, 10, allow=np.flatnonzero(allowed)), q, x, allowed=allowed)
    last = (q[:2] + 0.25).astype(np.float16)
    index.add(last)  # as a segment of its own, since the types differ
    assert_nearest(xp, index.search(q[:3], 10), q[:3], xp.concatenate([x, last]))
    denied = wb.knn(q, x, 1, return_distances=False)[:20, 0].tolist()
    found = wb.knn(q, x, 10, deny=[wb.IdSet(denied) for _ in range(queries)])
    assert_nearest(xp, found, q, x, allowed=~np.isin(np.arange(rows), denied))
    candidates = xp.tile(xp.arange(300), (queries, 1))
    assert_nearest(xp, wb.rerank(q, x, candidates, 10), q, x[:300])
    assert_in_range(xp, lambda q, radius: wb.range_search(q, x, radius), q, x, 1e-6)


def graph_candidates(xp, rows, dim, k=10):
    """With nearly every list probed, the candidates hold the true neighbours. Only rounding to int8 may lose a few."""
    x = normal(xp, rows, dim)
    with IndexCall("knn", None, x) as call:
        search = Search(call, x[::5], x, k, "l2", False, 0.9, 1 << 28, None)
        numbers = np.arange(len(search.queries))
        if call.card is None:
            answers = search.exactly(numbers)
        else:
            space = Space.around(call, x, False)
            centres = Centres.trained(space(x), graph_plan.list_count(rows), 1)
            lists = Lists(search, call.card, graph_plan.tiling(call.card, dim), space, centres)
            answers = lists.answers(numbers, graph_plan.BUCKETS)
        ids = on_host(answers)[1]
    nearest = true_scores(xp, search.queries, x, "l2").argsort(axis=1)[:, :k]
    assert (ids[:, :, None] == nearest[:, None]).any(axis=2).mean() > 0.97


def kmeans(xp, rows, dim, k):
    x = normal(xp, rows, dim)
    centres, labels = wb.kmeans(x, k, iterations=2)
    scores = true_scores(xp, x, centres, "l2")
    np.testing.assert_allclose(scores[np.arange(rows), host(labels)], scores.min(1), rtol=1e-9, atol=1e-9)


def filled_index(xp, rows, dim, storage, metric="l2", **options):
    """`storage` is that of an IVFIndex, or the width and bits of a product code."""
    x = normal(xp, rows, dim)
    if isinstance(storage, str):
        index = wb.IVFIndex(dim, 16, metric=metric, storage=storage, **options)
    else:
        index = wb.IVFPQIndex(dim, 16, dim // storage[0], nbits=storage[1], metric=metric, **options)
    index.train(x[:1000])
    index.add(x)
    stored = xp.asarray(index.reconstruct(np.arange(rows)))
    if metric == "l2":
        most_lost = 1e-3 if isinstance(storage, str) or options.get("refine") else 0.98
        assert float(((stored - x) ** 2).mean()) < most_lost, "the stored rows are unlike those that were added"
    return index, stored


def ivf(xp, queries, rows, dim, storage, ks, **options):
    """With every list probed, the answer is that of an exact search of the stored rows."""
    (index, stored), q = filled_index(xp, rows, dim, storage, **options), normal(xp, queries, dim, seed=1)
    for k in ks:
        assert_nearest(xp, index.search(q, k, nprobe=16), q, stored, options.get("metric", "l2"), 1e-4)


def ivf_in_two_rounds(xp, queries, rows, dim, storage, ks):
    """By a rule that sends every query on to all lists."""
    (index, stored), q = filled_index(xp, rows, dim, storage), normal(xp, queries, dim, seed=1)
    probing = Probing(16, 0.95, rows=rows, general=Rule(8, ((-HUGE, -HUGE, 16),), watched=10))
    assert_nearest(xp, index.search(q, ks[0], probing), q, stored, tolerance=1e-4)


def ivf_repeated(xp, queries, rows, dim, storage):
    """A few queries from the host that go on to all lists. The second search is recorded, and the third repeats it."""
    index, stored = filled_index(xp, rows, dim, storage)
    probing = Probing(16, 0.95, rows=rows, general=Rule(8, ((-HUGE, -HUGE, 16),), watched=10))
    for seed in (1, 2, 3):
        found = index.search(host(q := normal(xp, queries, dim, seed=seed)), 10, probing)
        assert_nearest(xp, tuple(map(xp.asarray, found)), q, stored, tolerance=1e-4)


def other_ivf_searches(xp, queries, rows, dim, storage):
    (index, stored), q = filled_index(xp, rows, dim, storage), normal(xp, queries, dim, seed=1)
    assert_in_range(xp, lambda q, radius: index.range_search(q, radius, nprobe=16), q, stored, 1e-4)
    few, most = np.arange(rows) % 100 == 0, np.arange(rows) % 5 > 0
    found = index.search(q, 10, nprobe=16, allow=[wb.IdSet(np.flatnonzero(few)) for _ in range(queries)])
    assert_nearest(xp, found, q, stored, tolerance=1e-4, allowed=few)
    found = index.search(q[:2], 10, nprobe=16, allow=np.flatnonzero(few))
    assert_nearest(xp, found, q[:2], stored, tolerance=1e-4, allowed=few)
    index.set_attributes(np.arange(rows), {"fifth": np.arange(rows) % 5})
    assert_nearest(
        xp, index.search(q, 10, nprobe=16, where={"fifth": {"$ne": 0}}), q, stored, tolerance=1e-4, allowed=most
    )
    alike = [{"fifth": {"$gte": 1, "$lt": 5 + number}} for number in range(min(queries, 3))]
    found = index.search(q[: len(alike)], 10, nprobe=16, where=alike)
    assert_nearest(xp, found, q[: len(alike)], stored, tolerance=1e-4, allowed=most)
    index.remove(np.flatnonzero(~most))
    assert_nearest(xp, index.search(q, 10, nprobe=16), q, stored, tolerance=1e-4, allowed=most)


def gemm(xp, count, m, n, k, dtype, layouts):
    a, b = normal(xp, count, m, k).astype(dtype), normal(xp, count, k, n, seed=1).astype(dtype)
    if a.dtype.kind == "c":
        a, b = a + 1j * a[..., ::-1], b - 2j * b[..., ::-1]
    result = wb.gemm(laid_out(xp, a, layouts[0]), laid_out(xp, b, layouts[1]), route="native")
    a, b = (x.astype(np.promote_types(dtype, np.float64)) for x in (a, b))
    error = float((abs(result - a @ b) / (abs(a) @ abs(b))).max())
    assert error <= (1e-6 if dtype in ("float32", "complex64") else 1e-14), f"an error of {error:.2g} of |A||B|"


def searchsorted(xp, haystacks, size, needles, dtype):
    rng, batch = np.random.default_rng(size), (haystacks,) * (haystacks > 1)
    keys, values = ((25 * rng.standard_normal((*batch, n))).clip(-120, 120).astype(dtype) for n in (size, needles))
    keys = np.sort(keys.astype(np.float64)).astype(dtype)
    found = host(wb.searchsorted(xp.asarray(keys), xp.asarray(values), check=True))
    for some_keys, some_values, positions in zip(*map(np.atleast_2d, (keys, values, found)), strict=True):
        np.testing.assert_array_equal(positions, np.searchsorted(some_keys.astype("f8"), some_values.astype("f8")))


def unpacked(packed, bits, scale_dtype, columns):
    """The values of packed rows, and each row's step."""
    if bits == 16:
        return packed.astype(np.float64), None
    trailer = 2 * np.dtype(scale_dtype).itemsize
    scale, bias = packed[:, -trailer:].copy().view(scale_dtype).astype(np.float64).T[:, :, None]
    codes = packed[:, :-trailer, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return codes.reshape(len(packed), -1)[:, :columns] * scale + bias, scale


def quantize(xp, rows, columns, bits, scale_dtype, clip):
    x, form = normal(xp, rows, columns), {"bits": bits, "scale_dtype": scale_dtype}
    packed = wb.quantize_rowwise(x, clip=clip, **form)
    (values, step), x = unpacked(host(packed), bits, scale_dtype, columns), host(x)
    within_range = x.clip(values.min(1, keepdims=True), values.max(1, keepdims=True))
    assert (abs(values - within_range) <= 0.501 * step).all(), "a code is not the nearest"
    whole_step = np.ptp(x, axis=1) / (2**bits - 1)
    assert (np.sqrt(((values - x) ** 2).mean(1)) <= 0.51 * whole_step + 2e-3).all(), "a row's range is wrong"
    np.testing.assert_allclose(host(wb.dequantize_rowwise(packed, columns=columns, **form)), values, 1e-6, 1e-6)


def bags(xp, tables, samples, length, mode):
    """`tables` has the bits, the type of scale and the columns of each."""
    values = [normal(xp, 99, columns) for _, _, columns in tables]
    packed = [
        x.astype(kind) if bits == 16 else wb.quantize_rowwise(x, bits, scale_dtype=kind)
        for x, (bits, kind, _) in zip(values, tables, strict=True)
    ]
    ids = np.random.default_rng(length).integers(99, size=(len(tables), samples, length))
    lookup = wb.EmbeddingTables([(rows, *table) for rows, table in zip(packed, tables, strict=True)])
    found = lookup(xp.asarray(ids.ravel()), xp.arange(0, ids.size + 1, length), mode=mode)
    rows = [unpacked(host(rows), *table)[0][own] for rows, table, own in zip(packed, tables, ids, strict=True)]
    np.testing.assert_allclose(
        host(found), getattr(np, mode)(np.concatenate(rows, axis=2), axis=1), 1e-5, 1e-6 * length
    )
