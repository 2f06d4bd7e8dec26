"""Every kind of index, small and trained."""

import io
from functools import partial

import numpy as np
import pytest

import warpbook as wb
from warpbook.index.files import reading, tree, writing
from warpbook.index.files.fields import Writer

DIM, NLIST = 8, 4
KINDS = {
    "flat": lambda **options: wb.FlatIndex(DIM, **options),
    "float32": lambda **options: wb.IVFIndex(DIM, NLIST, **options),
    "float16": lambda **options: wb.IVFIndex(DIM, NLIST, storage="float16", **options),
    "int8": lambda **options: wb.IVFIndex(DIM, NLIST, storage="int8", **options),
    "pq": lambda **options: wb.IVFPQIndex(DIM, NLIST, 4, 4, **options),
    "opq": lambda **options: wb.IVFPQIndex(DIM, NLIST, 4, 4, rotate=True, **options),
    "refined": lambda **options: wb.IVFPQIndex(DIM, NLIST, 4, 4, refine=50, **options),
    "refined-on-host": lambda **options: wb.IVFPQIndex(DIM, NLIST, 4, 4, refine=50, refine_on="host", **options),
    "refined-opq": lambda **options: wb.IVFPQIndex(DIM, NLIST, 4, 4, rotate=True, refine=50, **options),
}
_trained_files = {}


def normal(rows, seed=0, dim=DIM):
    return np.random.default_rng(seed).standard_normal((rows, dim), np.float32)


def file_of(index):
    index.save(file := io.BytesIO())
    return file.getvalue()


def without_trailer(content):
    """Faiss's bytes alone, which no checksum guards."""
    tree.write(Writer(file := io.BytesIO()), writing.as_tree(reading.read(content)))
    return file.getvalue()


def empty_index(kind, device, metric="l2"):
    """It probes every list. Training happens once, and later ones come from that one's file."""
    if (kind, device, metric) in _trained_files:
        return wb.load_index(_trained_files[kind, device, metric], device=device)
    index = KINDS[kind](metric=metric, device=device)
    if kind != "flat":
        index.train(normal(300, seed=99))
        index.nprobe = NLIST
    _trained_files[kind, device, metric] = file_of(index)
    return index


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def make(kind, device):
    return partial(empty_index, kind, device)


@pytest.fixture
def untrained(kind):
    return KINDS[kind](device="cpu")


@pytest.fixture
def vectors():
    return normal


@pytest.fixture
def saved():
    return file_of


@pytest.fixture
def bare():
    return without_trailer


@pytest.fixture
def faiss():
    faiss = pytest.importorskip("faiss")
    faiss.omp_set_num_threads(1)  # its threads spin, which is slow on a busy machine
    return faiss
