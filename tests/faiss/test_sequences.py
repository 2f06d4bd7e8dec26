"""The same random calls on Faiss and on warpbook.faiss give the same results and the same errors."""

from functools import cache

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import warpbook.faiss as ours

real = pytest.importorskip("faiss", minversion="1.16")

D = 8
KINDS = [
    "Flat",
    "IDMap,Flat",
    "IDMap2,Flat",
    "IDMap2,L2norm,Flat",
    "IVF4,Flat",
    "IVF4,SQ8",
    "IVF4,SQfp16",
    "IVF4,PQ4x4np",
    "OPQ2_4,IVF4,Flat",
    "IVF4,SQ8,RFlat",
    "RR,IVF4,RaBitQ",
    "SQ8",
    "IDMap2,SQfp16",
    "PQ4x4np",
    "PCA4,Flat",
    "IDMap,PCAWR4,SQ8",
]
BINARY_KINDS = ["BFlat", "IDMap,BFlat", "IDMap2,BFlat"]
SELECTORS = [
    lambda faiss, ids: faiss.IDSelectorBatch(ids),
    lambda faiss, ids: faiss.IDSelectorArray(ids),
    lambda faiss, ids: faiss.IDSelectorRange(int(ids[0]), int(ids[0]) + 20),
    lambda faiss, ids: faiss.IDSelectorBitmap(np.packbits(np.bincount(ids) > 0, bitorder="little")),
    lambda faiss, ids: faiss.IDSelectorNot(faiss.IDSelectorBatch(ids)),
    lambda faiss, ids: faiss.IDSelectorAnd(faiss.IDSelectorBatch(ids), faiss.IDSelectorRange(5, 50)),
    lambda faiss, ids: faiss.IDSelectorOr(faiss.IDSelectorBatch(ids[:3]), faiss.IDSelectorRange(0, 9)),
]


@cache
def trained(kind, metric):
    """Faiss does the training for both, since ours would find other centres."""
    index = real.index_factory(D, kind, metric)
    if "OPQ" in kind:
        real.downcast_VectorTransform(index.chain.at(0)).niter = 1
    if "RaBitQ" in kind:
        real.downcast_index(index.index).qb = 0
    index.train(np.random.default_rng(0).normal(size=(700, D)))
    return real.serialize_index(index)


class Program:
    """Each step draws its arguments from a generator that both sides seed alike."""

    def __init__(self, faiss, kind, metric):
        self.faiss, self.kind, self.empty = faiss, kind, trained(kind, metric)
        self.index, self.unused_id = faiss.deserialize_index(self.empty), 0

    def rows(self, rng, least=0, most=12):
        return rng.normal(size=(rng.integers(least, most), D))

    def params(self, rng):
        if rng.random() < 0.4 or self.kind.startswith("PQ"):  # where Faiss takes no selector
            return None
        faiss, nprobe = self.faiss, int(rng.integers(1, 6))
        sel = self.selector(rng) if rng.random() < 0.7 else None
        if sel and faiss is real:  # its short paths for an array and a range go wrong on ids beyond the index
            sel = real.IDSelectorNot(real.IDSelectorNot(sel))
        params = (
            faiss.SearchParametersIVF(sel=sel, nprobe=nprobe) if "IVF" in self.kind else faiss.SearchParameters(sel=sel)
        )
        if "RaBitQ" in self.kind:
            params = faiss.IVFRaBitQSearchParameters(sel=sel, nprobe=nprobe, qb=0)
        if "RFlat" in self.kind:
            return faiss.IndexRefineSearchParameters(k_factor=2.5, base_index_params=params)
        return params

    def selector(self, rng):
        return SELECTORS[rng.integers(len(SELECTORS))](self.faiss, rng.permutation(60)[: rng.integers(1, 30)])

    def fill(self, index, rng):
        x = self.rows(rng, 1, 30)
        if "IDMap" not in self.kind:
            return index.add(x)
        self.unused_id += len(x)
        return index.add_with_ids(x, self.unused_id - 1 - np.arange(len(x)))

    def add(self, rng):
        self.fill(self.index, rng)

    def add_the_other_way(self, rng):
        x = self.rows(rng, 1)
        self.unused_id += len(x)
        if "IDMap" in self.kind:
            return self.index.add(x)
        return self.index.add_with_ids(x, 1000 + self.unused_id - np.arange(len(x)))

    def search(self, rng):
        distances, ids = self.index.search(self.rows(rng), int(rng.integers(1, 20)), params=self.params(rng))
        if "RaBitQ" in self.kind:  # estimates below 0 become 0, and so tie
            return distances, np.where(distances == 0, -2, ids)
        # Vectors with equal codes tie, and a tie may straddle the k-th place.
        return (distances, ids == -1) if "PQ4" in self.kind else (distances, ids)

    def range_search(self, rng):
        radius = 0.5 if self.index.metric_type == 0 or "L2norm" in self.kind else 12
        limits, distances, ids = self.index.range_search(self.rows(rng, 1), radius, params=self.params(rng))
        if "IVF" in self.kind:  # Faiss gives them list by list
            order = np.lexsort((distances, ids, np.repeat(np.arange(len(limits) - 1), np.diff(limits).astype(int))))
            distances, ids = distances[order], ids[order]
        return limits, distances, ids

    def remove_ids(self, rng):
        return self.index.remove_ids(self.selector(rng) if rng.random() < 0.5 else rng.integers(-1, 60, 5))

    def reconstruct(self, rng):
        return self.index.reconstruct(int(rng.integers(-1, 20)))

    def make_direct_map(self, rng):
        if self.kind.startswith("IVF") and "RFlat" not in self.kind:
            ids = np.sort(self.index.search(np.zeros((1, D)), 999, params=self.faiss.SearchParametersIVF(nprobe=4))[1])
            if np.array_equal(ids[ids >= 0], np.arange(self.index.ntotal)):  # Faiss is left broken by a refusal
                self.index.make_direct_map(bool(rng.integers(2)))

    def set_nprobe(self, rng):
        self.faiss.ParameterSpace().set_index_parameter(self.index, "nprobe", int(rng.integers(1, 6)))

    def merge_from(self, rng):
        other = self.faiss.deserialize_index(self.empty)
        self.fill(other, rng)
        self.unused_id += 100
        self.index.merge_from(other, 2000 + self.unused_id if "IVF" in self.kind else 0)
        return other.search(np.zeros((1, D)), 1)

    def reset(self, rng):
        self.index.reset()
        if "IDMap2" in self.kind:  # Faiss would go on finding the old ids
            self.index.construct_rev_map()

    def clone(self, rng):
        if self.faiss is ours or "L2norm" not in self.kind:  # which Faiss cannot clone
            self.index = self.faiss.clone_index(self.index)

    def pass_through_the_other_library(self, rng):
        other = real if self.faiss is ours else ours
        there = other.deserialize_index(self.faiss.serialize_index(self.index))
        self.index = self.faiss.deserialize_index(other.serialize_index(there))
        return type(self.index).__name__


STEPS = [name for name in vars(Program) if name[0] != "_" and name not in ("rows", "params", "selector", "fill")]


class BinaryProgram(Program):
    def __init__(self, faiss, kind, metric):
        self.faiss, self.kind, self.index, self.unused_id = faiss, kind, faiss.index_binary_factory(24, kind), 0

    def rows(self, rng, least=0, most=12):
        return rng.integers(0, 256, (rng.integers(least, most), 3), np.uint8)

    def merge_from(self, rng):
        other = self.faiss.index_binary_factory(24, self.kind)
        self.fill(other if self.faiss is ours else self.index, rng)  # Faiss cannot merge these, so it adds
        if self.faiss is ours:
            self.index.merge_from(other)
        return other.search(self.rows(rng), 1)

    def set_nprobe(self, rng):
        return hasattr(self.index, "nprobe")

    def clone(self, rng):
        if self.faiss is ours or self.kind == "BFlat":  # Faiss clones no other
            self.index = self.faiss.clone_binary_index(self.index)

    def pass_through_the_other_library(self, rng):
        other = real if self.faiss is ours else ours
        there = other.deserialize_index_binary(self.faiss.serialize_index_binary(self.index))
        self.index = self.faiss.deserialize_index_binary(other.serialize_index_binary(there))
        return type(self.index).__name__


class GpuProgram(Program):
    """Before each add, the index becomes one of our GPU classes, in one of the three ways."""

    def add(self, rng):
        way, resources, config = self.index.ntotal // 3 % 3, ours.StandardGpuResources(), ours.GpuIndexIVFConfig()
        config.indicesOptions = (ours.INDICES_CPU, ours.INDICES_32_BIT, ours.INDICES_64_BIT)[self.index.ntotal % 3]
        moved = ours.index_cpu_to_gpu(resources, 0, self.index)
        if way:
            moved = type(moved)(resources, self.index if way == 1 else ours.deserialize_index(self.empty), config)
        if way == 2:
            moved.copyFrom(self.index)
        self.index = moved
        super().add(rng)

    def clone(self, rng):
        if isinstance(self.index, ours.GpuIndex):
            self.index.copyTo(copied := ours.deserialize_index(self.empty))
            self.index = copied


def outcome(program, step, seed):
    try:
        result = getattr(program, step)(np.random.default_rng(seed))
    except RuntimeError:
        return "RuntimeError", program.index.ntotal
    return *(result if isinstance(result, tuple) else [result]), program.index.ntotal


CASES = [(Program, kind, metric) for kind in KINDS for metric in (ours.METRIC_L2, ours.METRIC_INNER_PRODUCT)]
CASES += [(BinaryProgram, kind, None) for kind in BINARY_KINDS]
CASES += [(GpuProgram, kind, place % 2) for place, kind in enumerate(["Flat", "IVF4,Flat", "IVF4,SQ8", "IVF4,PQ4x4np"])]


@pytest.mark.parametrize(("program", "kind", "metric"), CASES)
@settings(max_examples=25, phases=[Phase.generate])
@given(st.lists(st.tuples(st.sampled_from([*STEPS, "add", "search"]), st.integers(0, 999)), min_size=8, max_size=20))
def test_the_same_calls_give_the_same_results(program, kind, metric, steps):
    theirs = (Program if program is GpuProgram else program)(real, kind, metric)
    mine = program(ours, kind, metric)
    for place, (step, seed) in enumerate([("add", 0), *steps, ("search", 1)]):
        expected, found = outcome(theirs, step, (seed, place)), outcome(mine, step, (seed, place))
        assert [type(value) for value in found] == [type(value) for value in expected], (step, found, expected)
        for value, wanted in zip(found, expected, strict=True):
            if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
                np.testing.assert_allclose(value, wanted, rtol=1e-4, atol=1e-4, err_msg=step, strict=True)
            else:
                np.testing.assert_array_equal(value, wanted, err_msg=step, strict=True)
