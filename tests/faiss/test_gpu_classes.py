"""Faiss's GPU classes, against the classes that they stand beside. Without a GPU they run on the CPU."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import warpbook.faiss as faiss
from warpbook.datasets import blobs

X = blobs(600, 8)
RESOURCES = faiss.StandardGpuResources()
KINDS = [("IVFFlat", ()), ("IVFScalarQuantizer", (faiss.ScalarQuantizer.QT_8bit,)), ("IVFPQ", (4, 4))]
ID_STORAGES = {faiss.INDICES_CPU: "host", faiss.INDICES_32_BIT: "int32", faiss.INDICES_64_BIT: "int64"}


def answers(index):
    return index.search(X[:20], 5)


@pytest.mark.parametrize("option", ID_STORAGES)
@pytest.mark.parametrize(("kind", "sizes"), KINDS)
def test_an_add_benchmarks_steps(device, kind, sizes, option):
    metric, config = option % 2, getattr(faiss, f"GpuIndex{kind}Config")()
    config.indicesOptions = option
    index = getattr(faiss, f"GpuIndex{kind}")(RESOURCES, 8, 4, *sizes, metric, config)
    plain = getattr(faiss, f"Index{kind}")(faiss.IndexFlat(8, metric), 8, 4, *sizes, metric)
    index.reserveMemory(5000)
    for each in (index, plain):
        each.train(X)
        each.nprobe = 2
    reserved = index._native.nbytes
    assert reserved >= 5000 * index.code_size
    for each in (index, plain):
        for start in range(0, len(X), 200):
            each.add_with_ids(X[start : start + 200], 9 * np.arange(start, start + 200))
    assert_array_equal(answers(index), answers(plain))
    assert (index._native.nbytes, index._native.id_storage) == (reserved, ID_STORAGES[option])
    assert index._native.device.startswith(device) and index.getDevice() == 0
    assert sum(map(index.getListLength, range(index.getNumLists()))) == len(X)
    assert_array_equal(faiss.vector_to_array(index.getListIndices(1)), plain.invlists.get_ids(1))
    assert_array_equal(answers(pickle.loads(pickle.dumps(index))), answers(plain))
    back = faiss.index_gpu_to_cpu(index)
    back.add_with_ids(X[:1], np.array([2**40]))
    assert type(back) is type(plain) and (back.ntotal, index.ntotal) == (len(X) + 1, len(X))


def test_ids_that_do_not_fit_are_refused_at_once():
    options, wide = faiss.GpuClonerOptions(), faiss.index_factory(8, "IVF4,Flat")
    options.indicesOptions = faiss.INDICES_32_BIT
    wide.train(X)
    index = faiss.index_cpu_to_all_gpus(wide, options)
    wide.add_with_ids(X[:1], np.array([2**31]))
    for mistake in (
        lambda: index.add_with_ids(X[:1], np.array([2**31])),
        lambda: index.merge_from(wide),
        lambda: index.copyFrom(wide),
        lambda: faiss.index_cpu_to_gpu(RESOURCES, 0, wide, options),
    ):
        with pytest.raises(RuntimeError, match="2147483648"):
            mistake()
    assert (index.ntotal, wide.ntotal) == (0, 1)
    options.indicesOptions = faiss.INDICES_IVF
    with pytest.raises(RuntimeError, match="the nearest is INDICES_CPU"):
        faiss.index_cpu_to_gpu(RESOURCES, 0, wide, options)


def test_a_quantizer_is_shared_and_another_kind_is_refused():
    quantizer = faiss.GpuIndexFlatL2(RESOURCES, 8)
    index = faiss.GpuIndexIVFFlat(RESOURCES, quantizer, 8, 4, faiss.METRIC_L2)
    index.train(X)
    assert index.quantizer is quantizer and quantizer.getNumVecs() == 4
    for mistake in (index.copyFrom, index.copyTo, lambda other: faiss.GpuIndexIVFPQ(RESOURCES, other)):
        with pytest.raises(TypeError, match="it must be an IndexIVF"):
            mistake(faiss.IndexFlatL2(8))


def test_flat_and_binary_indexes_move_both_ways():
    for plain, x in ((faiss.IndexFlatIP(8), X), (faiss.IndexBinaryFlat(8), np.packbits(X > 0, axis=1))):
        plain.add(x)
        moved = faiss.index_cpu_to_gpu(RESOURCES, 0, plain)
        assert isinstance(moved, faiss.GpuIndex) and isinstance(moved, type(plain))
        made = type(moved)(RESOURCES, plain, faiss.GpuIndexFlatConfig())
        for index in (moved, made, faiss.index_gpu_to_cpu(made)):
            assert_array_equal(index.search(x[:20], 5), plain.search(x[:20], 5))
