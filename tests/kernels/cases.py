"""Asks each plan what it chooses over a dense grid of shapes, and keeps the smallest shape for each choice.

What a plan chooses (tiles, depths, threads) is covered in every combination. What the caller's arrays fix (element
types, the metric, a product code's width) takes turns, since its combinations with those are without number.
"""

from collections.abc import Callable
from itertools import cycle, product
from math import prod
from typing import NamedTuple

import numpy as np
import oracles

from warpbook.index.graph import plan as graph_plan
from warpbook.index.ivf import plan as ivf_plan
from warpbook.ops.gemm import plan as gemm_plan
from warpbook.ops.gemm.batches import View, product_of_views
from warpbook.ops.kmeans import plan as kmeans_plan
from warpbook.ops.knn import plan as knn_plan
from warpbook.ops.lower_bound import plan as lower_bound_plan
from warpbook.ops.quantize import plan as quantize_plan
from warpbook.ops.quantize.format import FORMATS
from warpbook.search import gpu_select

METRICS = ("l2", "inner_product", "cosine")
LAYOUTS = ("rows", "columns", "spaced")
POWERS = [2**n for n in range(23)]
MOST_GEMM_VALUES = 2**25  # the oracle takes about 40 bytes for each, on a card that other tests share
WIDEST_INDEX = 2048  # past what shared memory holds, a wider one only goes round the same loop more often


class Case(NamedTuple):
    check: Callable
    arguments: dict
    launches: tuple[str, ...] = ()  # patterns of the kernels that a plan chose for it, and that it must launch
    int8: bool = False  # whether an exact search scans in int8, which otherwise rests on a trial of the data
    halves: bool = False  # whether an index finds its rows' terms in each scan, and so keeps floats in float16 tiles
    tiles: bool = False  # whether GEMM takes the float16 split, whatever it is priced at

    def __str__(self):
        return f"{self.check.__name__}({self.arguments}{', in int8' * self.int8}{', in tiles' * self.tiles})"


def size_of(point):
    return prod(x for x in point if type(x) is int)


def choices(ask, *axes, most=float("inf")):
    """Each answer that `ask` gives on a grid, with the smallest point that gets it."""
    found = {}
    for point in sorted(product(*axes), key=size_of):
        if size_of(point) <= most:
            found.setdefault(ask(*point), point)
    return found.items()


def knn(card):
    for stored, value_bytes, dims in (
        ("__half", 2, range(33, knn_plan.MAX_SCANNED_DIM + 1)),
        ("i8", 1, range(knn_plan.MIN_INT8_DIM, knn_plan.MAX_INT8_DIM + 1)),
        ("Bits", 1, range(33, knn_plan.MAX_SCANNED_DIM + 1)),
    ):
        for queries in (100, 300):
            scans = {knn_plan.plan_scan(card, queries > 128, knn_plan.k_tiles(d, value_bytes)): d for d in dims[::-1]}
            for scan, dim in scans.items():
                shape = {"queries": queries, "rows": max(80_003, 8_000_000 // dim), "dim": dim}
                readers = ("Sampler", "Nominator", "Marker")
                names = tuple(f"scan<{reader}, {stored}, {scan.groups}, {scan.resident}>" for reader in readers)
                if stored == "Bits":
                    yield Case(oracles.hamming, shape | {"rows": max(30_003, 8_000_000 // dim)}, names)
                    continue
                yield Case(oracles.knn, shape | {"crowded": True}, names, int8=value_bytes == 1)

    widest = max(dim for dim in range(4, 2048, 4) if knn_plan.scans_unpacked(card, 100, 100_001, dim, 10))
    for dtype, metric, dim in zip(("float32", "float16", "uint8"), METRICS, (widest, 68, 36), strict=True):
        shape = {"queries": 100, "rows": 100_001, "dim": dim, "dtype": dtype, "metric": metric}
        yield Case(oracles.knn, shape, ("scan_unpacked<*, true>", "scan_unpacked<*, false>"))

    def selection(queries, rows, k, dtype):
        k, itemsize = min(k, rows), 8 if dtype == "float64" else 4
        if not knn_plan.worth_scanning(card, queries, rows, 24, k):
            if gpu_select.wants_minima(rows, k):
                return dtype, min(queries, knn_plan.QUERY_GROUP), "by minima", k > 32
            threads, capacity, parts = gpu_select.plan_select(card, queries, rows, k)
            spills = capacity * gpu_select.ENTRY_BYTES > card.max_shared
            return dtype, min(queries, knn_plan.QUERY_GROUP), threads, spills, parts > 1
        threads, _, spills = knn_plan.plan_collecting(card, queries, k, itemsize, 2 * itemsize)
        sample = knn_plan.plan_sample(rows, 24, k, knn_plan.candidate_capacity(queries, rows, k), 2)
        return dtype, threads, spills, knn_plan.scores_per_lane(sample.rank)

    grid = POWERS[:13], [n + 1 for n in POWERS[6:19]], POWERS[:16], ("float32", "float64")
    for _, (queries, rows, k, dtype) in choices(selection, *grid, most=2**42):
        yield Case(oracles.knn, {"queries": queries, "rows": rows, "dim": 24, "k": min(k, rows), "dtype": dtype})
    types = ("float32", "float16", "float64", "uint8", "int8")
    for turn, (dtype, queries) in enumerate(product(types, (3, 200))):
        kind = {"dtype": dtype, "layout": LAYOUTS[turn // 2 % 3], "metric": METRICS[turn % 3]}
        yield Case(oracles.knn, {"queries": queries, "rows": 70_001, "dim": 48} | kind)
    yield Case(oracles.other_exact_searches, {"queries": 150, "rows": 100_001, "dim": 40})


def kmeans(card):
    def kernels(dim):
        return kmeans_plan.scan_kernel(card, dim), kmeans_plan.choose_kernel("*", dim)

    for names, (dim,) in choices(kernels, range(3, 4097)):
        yield Case(oracles.kmeans, {"rows": 3001, "dim": dim, "k": 2500}, names)


def graph(card):
    def kernels(dim):
        tiling = graph_plan.tiling(card, dim)
        return tuple(tiling.kernels) if tiling else ()

    for names, (dim,) in choices(kernels, range(7, WIDEST_INDEX, 64)):
        if names:
            yield Case(oracles.graph_candidates, {"rows": 1700, "dim": dim}, names)


def ivf(card):
    rows = 8200
    groups = {group: k for group, (k,) in choices(lambda k: ivf_plan.group_for(rows, k), range(1, 1025))}
    any_storage = cycle(("float32", (4, 8), "float16", (2, 4)))
    for in_bytes in (False, True):
        for anchored in (True,) if in_bytes else (True, False):

            def tiling(dim, in_bytes=in_bytes, anchored=anchored):
                chosen = ivf_plan.tiling(card, dim, in_bytes, anchored)
                return f"{chosen.stored}, {chosen.held}, {chosen.passes}, {str(chosen.resident).lower()}"

            widths = range(16, WIDEST_INDEX + 1, 16)
            known = set() if anchored else {tiling(dim, anchored=True) for dim in widths}
            for shape, (dim,) in choices(tiling, widths):
                if shape not in known:
                    storage = "int8" if in_bytes else next(any_storage) if anchored else (4, 8)
                    if not isinstance(storage, str) and tiling(dim, anchored=False) != shape:
                        storage = "float32"  # product codes have no anchor
                    sizes = {"queries": 70 + 2**16 // dim, "rows": rows, "dim": dim, "ks": [*groups.values()]}
                    names = tuple(f"multiply_visits<*, {shape}, {group}>" for group in groups)
                    yield Case(oracles.ivf, sizes | {"storage": storage}, names, halves=not in_bytes)
                    if anchored:
                        second = f"multiply_visits<*, {shape}, {ivf_plan.WIDENED_GROUP}, true>"
                        yield Case(
                            oracles.ivf_in_two_rounds,
                            sizes | {"storage": storage, "queries": 70},
                            (second,),
                            halves=not in_bytes,
                        )

    many = {"queries": 17 * card.sm_count + 100, "rows": rows, "ks": [10]}
    for storage, dim in ("float16", 200), ("float32", 520):
        rounded = f"multiply_visits<{storage.capitalize()}, i8, *"
        yield Case(oracles.ivf, many | {"storage": storage, "dim": dim}, (rounded, "select_nearest<*, 64*>"))
        yield Case(oracles.ivf_in_two_rounds, many | {"storage": storage, "dim": dim}, (rounded + "true>",))
    yield Case(oracles.ivf_in_two_rounds, many | {"storage": (4, 8), "dim": 24})
    for storage in ("float32", "float16", "int8", (4, 8)):
        few = {"queries": 2, "rows": 3000, "dim": 20, "storage": storage}
        yield Case(oracles.ivf_repeated, few, ("pad_rows", "nominate_rows<*>"))
    yield Case(oracles.ivf, many | {"storage": "int8", "dim": 24, "refine": 3}, ("rescore_shortlist<*, 32>",))

    codes = [(width, 8) for _, (width,) in choices(kmeans_plan.encoded_rows, range(1, 41))]
    storages = ["float32", "float16", "int8", *codes, (3, 5), (kmeans_plan.MAX_NARROW_WIDTH + 1, 8)]
    for storage, metric in zip(storages, cycle(("l2", "inner_product"))):
        dim = 37 if isinstance(storage, str) else storage[0] * max(3, 16 // storage[0])
        sizes = {"queries": 3, "rows": rows, "dim": dim, "storage": storage}
        yield Case(oracles.ivf, sizes | {"ks": [1, 5000], "metric": metric})
        yield Case(oracles.other_ivf_searches, sizes | {"queries": 40})
    # With inner products a RaBitQ score is that of the decoded row, so the same oracle serves.
    for bits, dim in zip(range(1, 9), (900, 37, 300, 128, 70, 2000, 400, 200), strict=True):
        sizes = {"queries": 70 + 2**16 // dim, "rows": rows, "dim": dim, "ks": [1, 100], "metric": "inner_product"}
        yield Case(oracles.ivf, sizes | {"storage": "rabitq", "bits": bits}, (f"multiply_visits<Rabitq<{bits}>, *",))
    sizes = {"queries": 9, "rows": 1500, "dim": 16, "ks": [10]}
    yield Case(oracles.ivf, sizes | {"storage": "float32", "metric": "cosine", "id_storage": "int32"})
    yield Case(oracles.ivf, sizes | {"storage": (2, 8), "refine": 150})
    for dim, storage in product((16, 19), ("float32", "float16", "int8")):
        full = {"refine": 150, "refine_storage": storage, "refine_on": "host"}
        yield Case(oracles.ivf, sizes | {"dim": dim, "storage": "int8"} | full)
    yield Case(oracles.ivf, sizes | {"queries": 30, "storage": "int8"} | full, ("list_requests",))


def gemm(card):
    def view(count, rows, columns, layout):
        strides = {"rows": (columns, 1), "columns": (1, rows), "spaced": (2 * columns, 2)}[layout]
        return View((count, rows, columns), (rows * columns * (1 + (layout == "spaced")), *strides))

    def tiling(count, m, n, k, dtype, layouts):
        if count * (m * k + k * n + m * n) > MOST_GEMM_VALUES:
            return None
        a, b, c = view(count, m, k, layouts[0]), view(count, k, n, layouts[1]), view(count, m, n, "rows")
        plan = gemm_plan.choose(card, product_of_views(a, b, None, c, np.dtype(dtype)), "native")
        return type(plan), plan._replace(k_per_split=0, splits=plan.splits > 1), dtype, layouts

    sides, depths = (4, 12, 28, 60, 132, 1100, 4500), (4, 28, 132, 1100, 9004, 70_004)
    grid = (1, 140), sides, sides, depths, ("float32", "float64"), [*product(LAYOUTS, repeat=2)]
    for choice, point in choices(tiling, *grid, most=2**34):
        if choice:
            yield Case(oracles.gemm, dict(zip(("count", "m", "n", "k", "dtype", "layouts"), point, strict=True)))
    # A large card that is held to Turing's path is quicker in float64, so its plan never takes a T4's tiles.
    for n, layout in product((24, 72), LAYOUTS):
        shape = {"count": 1, "m": 200, "n": n, "k": 328, "dtype": "float32", "layouts": (layout, "rows")}
        yield Case(oracles.gemm, shape, ("multiply_tiles<*",), tiles=True)
    for dtype, layouts in product(("complex64", "complex128"), (("rows", "rows"), ("spaced", "columns"))):
        yield Case(oracles.gemm, {"count": 2, "m": 132, "n": 60, "k": 28, "dtype": dtype, "layouts": layouts})


def lower_bound(card):
    def route(haystacks, size, needles, dtype):
        key_bytes = int(dtype[1])
        chosen = lower_bound_plan.plan_guide(card, size, key_bytes, needles, lower_bound_plan.NO_LIMIT)
        chosen = chosen or lower_bound_plan.plan_unguided(card, size, key_bytes, haystacks, needles)
        sampled = isinstance(chosen, lower_bound_plan.Resident) and chosen.spacing > 1
        return dtype, type(chosen), getattr(chosen, "lanes", 0), sampled

    sizes = [n + 1 for n in POWERS[2:21]]
    for _, point in choices(route, (1, 9), sizes, sizes, ("i1", "f2", "f4", "i8")):
        yield Case(oracles.searchsorted, dict(zip(("haystacks", "size", "needles", "dtype"), point, strict=True)))


def tables(card):
    def way(rows, columns, format, clip):
        return quantize_plan.quantizing(card, rows, columns, 4, format, clip == "best")[0], columns % 4, format, clip

    grid = (3, 150), [n + odd for n in POWERS[4:19] for odd in (0, 1)], FORMATS, ("none", "best")
    for _, (rows, columns, format, clip) in choices(way, *grid):
        form = {"bits": format.bits, "scale_dtype": str(format.scale_dtype)}
        yield Case(oracles.quantize, {"rows": rows, "columns": columns, "clip": clip} | form)

    kinds = [(16, "float16"), *((format.bits, str(format.scale_dtype)) for format in FORMATS)]
    each = [(*kind, columns) for kind in kinds for columns in (13, 16, 20, 64, 1100)]
    groups = [*([table] for table in each), each[::5], each[1::5], each[3::5], each[3::5][-1:] * 3]
    groups += [each[first : first + 2] for first in range(2, len(each), 5)]  # several tables of one format
    for some, (samples, length), mode in product(groups, ((2000, 1), (70, 9), (3, 700)), ("sum", "max")):
        yield Case(oracles.bags, {"tables": some, "samples": samples, "length": length, "mode": mode})


def all_cases(card):
    return [case for subject in (knn, kmeans, graph, ivf, gemm, lower_bound, tables) for case in subject(card)]
