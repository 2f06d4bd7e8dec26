"""Mistakes get a clear error, and a call that fails leaves the index and its file as they were."""

import errno
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from warpbook import IVFPQIndex
from warpbook.index.ivf.lists import made_once
from warpbook.index.ivf.quantizer import Quantizer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"m": 5}, "m is 5; it must divide"),
        ({"dim": 0}, "dim is 0"),
        ({"nlist": 2**31}, "nlist is 2147483648"),
        ({"nbits": 3}, "nbits is 3"),
        ({"nbits": 9}, "nbits is 9"),
        ({"metric": "L1"}, "metric is 'L1'"),
        ({"id_storage": "gpu"}, "id_storage is 'gpu'"),
    ],
)
def test_bad_constructor_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        IVFPQIndex(**{"dim": 16, "nlist": 4, "m": 4, **options})


def test_calls_out_of_order(device, vectors):
    index, x = IVFPQIndex(16, 20, 4, 4, device=device), vectors(50)
    index.reserve(10)
    for call in (lambda: index.add(x), lambda: index.search(x, 1), lambda: index.reconstruct([0])):
        with pytest.raises(ValueError, match="not trained"):
            call()
    with pytest.raises(ValueError, match=r"x has 19 rows.*at least 20"):
        index.train(x[:19])
    index.train(x[:20])
    index.add(x)
    with pytest.raises(ValueError, match="already holds 50"):
        index.train(x)


@pytest.mark.parametrize("metric", ["l2", "cosine"])
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e39])
def test_values_that_are_not_finite(device, trained, saved, vectors, metric, value):
    index, x = trained(device, metric=metric), vectors(400).astype(np.float64)
    x[333, 5] = value
    before = saved(index)
    for call in (index.train, lambda x: index.add(x, max_memory=40_000), lambda x: index.search(x, 1)):
        with pytest.raises(ValueError, match="infinit" if value == 1e39 else "row 333 of .* holds NaN or infinity"):
            call(x)
    assert saved(index) == before


def test_bad_arguments(device, trained, vectors):
    index, x = trained(device), vectors(2)
    index.add(x)
    for error, message, call in [
        (ValueError, "x has 15 columns.* 16", lambda: index.add(x[:, 1:])),
        (ValueError, r"queries has shape \(16,\)", lambda: index.search(x[0], 1)),
        (TypeError, "x holds complex", lambda: index.add(x * 1j)),
        (ValueError, "ids has 1 values", lambda: index.add(x, [1])),
        (TypeError, "ids holds float", lambda: index.add(x, [1.5, 2])),
        (TypeError, "ids holds bool", lambda: index.remove([True])),
        (IndexError, "ids holds 7", lambda: index.reconstruct([0, 7])),
        (IndexError, "ids holds -1", lambda: index.reconstruct([-1])),
        (MemoryError, "max_memory is 9", lambda: index.add(x, max_memory=9)),
        (ValueError, "k is -1", lambda: index.search(x, -1)),
        (ValueError, "nprobe is 0", lambda: index.search(x, 1, nprobe=0)),
        (ValueError, "nprobe is 0", lambda: setattr(index, "nprobe", 0)),
        (MemoryError, "bytes", lambda: index.search(x, 10**12)),
        (MemoryError, "bytes", lambda: index.reserve(10**12)),
        (MemoryError, "bytes", lambda: index.add(np.broadcast_to(x[0], (10**12, 16)))),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert index.add(x).tolist() == [2, 3]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("reserved", [0, 5000])
def test_an_add_that_stops_halfway(device, trained, saved, vectors, monkeypatch, failure, reserved):
    index, twin, encode, chunks = trained(device), trained(device), Quantizer.encode, []
    index.reserve(reserved)
    for each in (index, twin):
        each.add(vectors(100))
    nbytes = index.nbytes

    def fail_on_the_third_chunk(*arguments):
        chunks.append(arguments)
        if len(chunks) == 3:
            raise failure
        return encode(*arguments)

    monkeypatch.setattr(Quantizer, "encode", fail_on_the_third_chunk)
    with pytest.raises(failure):
        index.add(vectors(2000, seed=1), max_memory=50_000)
    assert (saved(index), index.nbytes) == (saved(twin), nbytes)
    for each in (index, twin):
        each.add(vectors(500, seed=2))
    assert saved(index) == saved(twin)


@pytest.mark.gpu
def test_running_out_of_gpu_memory(trained, saved, vectors):
    import cupy as cp

    index, pool = trained("cuda"), cp.get_default_memory_pool()
    index.add(vectors(100))
    before = saved(index)
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + 10**6)
    try:
        with pytest.raises(MemoryError, match="bytes"):
            index.add(np.broadcast_to(vectors(1), (10**8, 16)), np.zeros(10**8, np.int8))
    finally:
        pool.set_limit(0)
    assert saved(index) == before
    assert index.add(vectors(1)).tolist() == [100]


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_stops_halfway(trained, vectors, tmp_path, killed):
    """A limit on file size fails a write as a full disk does, or kills the process in the middle of one."""
    index, file = trained("cpu"), tmp_path / "index"
    index.add(vectors(3000))
    index.save(file)
    before = file.read_bytes()
    script = f"""
import resource, signal, sys, warpbook
index = warpbook.IVFPQIndex.load(sys.argv[1], device="cpu")
index.remove([0])
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
index.save(sys.argv[1])
"""
    result = subprocess.run([sys.executable, "-c", script, file], capture_output=True, text=True)
    assert file.read_bytes() == before
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert f"[Errno {errno.EFBIG}] File too large: '{file}'" in result.stderr
        assert list(tmp_path.iterdir()) == [file]


def test_saving_keeps_links_and_permissions(trained, tmp_path):
    index, file, link = trained("cpu"), tmp_path / ("é" * 127), tmp_path / "link"
    file.touch(0o600)
    link.symlink_to(file)
    index.save(link)
    assert link.is_symlink()
    assert file.stat().st_mode & 0o777 == 0o600
    assert IVFPQIndex.load(file, device="cpu").is_trained
    with pytest.raises(FileNotFoundError, match="missing/index"):
        index.save(tmp_path / "missing" / "index")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="ordinary file"):
        index.save(tmp_path / "pipe")


def test_four_threads_at_once(device, trained, vectors):
    index = trained(device)

    def work(thread):
        kept = []
        for step in range(4):
            x = vectors(50, seed=10 * thread + step)
            ids = index.add(x)
            assert index.remove(ids[:10]) == 10
            distances, found = index.search(index.reconstruct(ids[10:]), 8)
            assert (found == ids[10:, None]).any(axis=1).all()
            assert (distances[:, 0] < 1e-9).all()
            kept += ids[10:].tolist()
        return kept

    with ThreadPoolExecutor(4) as threads:
        kept = np.concatenate(list(threads.map(work, range(4))))
    assert len(index) == len(set(kept)) == 640
    assert set(index.search(vectors(1), 640)[1][0]) == set(kept)


def test_threads_that_race_for_a_cached_value_share_one():
    both_began = threading.Barrier(2)

    class Holder:
        @made_once
        def value(self):
            both_began.wait(5)
            return object()

    holder = Holder()
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: holder.value, range(2))
    assert first is second is holder.value
