"""On real worker processes, over loopback. With a GPU, two workers share it."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

import warpbook as wb
from warpbook.datasets import blobs

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
cluster = pytest.importorskip("warpbook.cluster")

ROWS, QUERIES = blobs(1500, 16), blobs(20, 16, seed=1)


def start_cluster(workers):
    """A worker that is killed stays dead: its nanny is kept from restarting it."""
    local = distributed.LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    for nanny in local.workers.values():
        nanny._on_worker_exit = lambda exitcode: asyncio.sleep(0)
    return local


@pytest.fixture(scope="module")
def client():
    with start_cluster(2) as local, distributed.Client(local) as client:
        yield client


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def filled(index, rows):
    index.train(rows, seed=3)
    index.add(rows[:1000])
    index.add(rows[1000:])
    index.nprobe = 3
    return index


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def strays(folder):
    manifest = manifest_of(folder)
    named = {entry["file"] for entry in (manifest["trained"], *manifest["shards"])}
    return {path.name for path in folder.iterdir()} - named - {"manifest.json", ".lock"}


def small_index(rows=ROWS, **options):
    return filled(cluster.ShardedIVFIndex(16, 4, **options), da.from_array(rows, chunks=(500, 16)))


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
@pytest.mark.parametrize(("rows", "k"), [(1500, 40), (5, 7), (0, 2)])
def test_knn_equals_one_machines_with_ties(client, device, metric, rows, k):
    tied, queries = np.sign(ROWS[:rows, :5]), np.sign(QUERIES[:, :5])
    found = cluster.knn(queries, da.from_array(tied, chunks=(130, 3)), k, metric, device=device)
    assert_same(found, wb.knn(queries, tied, k, metric=metric, device="cpu"))


def test_the_database_stays_on_the_workers(client, device):
    def made_on_a_worker(block):
        distributed.get_worker()  # raises anywhere else
        return block

    database = da.random.default_rng(0).random((400_000, 16), "f4", chunks=(100_000, 16))
    crowded = max(client.nthreads())  # so that moving a block would look worth while
    database = client.persist(database.map_blocks(made_on_a_worker, meta=ROWS[:0]), workers=[crowded])
    distributed.wait(database)

    def bytes_sent():
        return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())

    before = bytes_sent()
    ids = cluster.knn(QUERIES, database, 3, return_distances=False, client=client, device=device)
    assert bytes_sent() - before < 100_000
    np.testing.assert_array_equal(ids, wb.knn(QUERIES, database.compute(), 3, device="cpu")[1])


def test_quantize_is_lazy_and_gives_the_same_bytes(client, device):
    packed = cluster.quantize_rowwise(da.from_array(ROWS, chunks=(400, 5)), 4, device=device)
    assert isinstance(packed, da.Array) and packed.shape == (1500, 12)
    np.testing.assert_array_equal(packed.compute(), wb.quantize_rowwise(ROWS, 4, device="cpu"), strict=True)


def test_errors_name_the_row_of_the_whole_array(client):
    bad = ROWS.copy()
    bad[1234, 2] = np.nan
    bad = da.from_array(bad, chunks=(500, 16))
    index, lazy = cluster.ShardedIVFPQIndex(16, 4, 4, 4), cluster.quantize_rowwise(bad)
    index.train(bad[:1000])
    for call in (lambda: cluster.knn(QUERIES, bad, 1), lazy.compute, lambda: index.add(bad)):
        with pytest.raises(ValueError, match="row 1234"):
            call()
    assert len(index) == 0
    with pytest.raises(ValueError, match=r"row 1[2-9]\d\d\d of x"):
        index.train(da.concatenate([da.zeros((12_000, 16)), da.full((8000, 16), np.nan)]).rechunk(5000))
    assert (index.search(QUERIES, 2)[1] == -1).all()


def test_blocks_that_are_not_as_declared(client):
    def declared(*blocks):
        return da.concatenate([da.from_delayed(dask.delayed(ROWS[:size]), (rows, 16), "f4") for size, rows in blocks])

    index, wrong = cluster.ShardedIVFIndex(16, 4), declared((600, 600), (500, 400))
    index.train(da.from_array(ROWS))
    for call in (
        partial(cluster.knn, QUERIES, k=1),
        index.train,
        index.add,
        lambda x: cluster.quantize_rowwise(x).compute(),
    ):
        with pytest.raises(ValueError, match=r"should hold rows 600 to 999 has shape \(500, 16\)"):
            call(wrong)
    hidden = da.Array({("hidden", 0, 0): ROWS[:5], ("hidden", 1, 0): ROWS[:3]}, "hidden", ((5, 0), (16,)), "f4")
    with pytest.raises(ValueError, match=r"should hold no rows has shape \(3, 16\)"):
        index.add(hidden)
    assert len(index) == 0


def test_threads_that_add_get_disjoint_ids(client):
    index, rows = cluster.ShardedIVFIndex(16, 4), da.from_array(ROWS[:200])
    index.train(rows)
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(index.add, [rows, rows])) == {range(200), range(200, 400)}
    assert sorted(index.search(ROWS[:1], 2)[1][0]) == [0, 200]


def test_bad_arguments_are_refused_on_the_client(client):
    rows = da.from_array(ROWS)
    with pytest.raises(TypeError, match="Dask array"):
        cluster.knn(QUERIES, ROWS, 1)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        cluster.knn(QUERIES, rows[rows[:, 0] > 0], 1)
    with pytest.raises(ValueError, match="queries has 3 columns"):
        cluster.knn(QUERIES[:, :3], rows, 1)
    with pytest.raises(ValueError, match="not trained"):
        cluster.ShardedIVFPQIndex(16, 4, 4).add(rows)
    with pytest.raises(ValueError, match="mask"):
        small_index().search(QUERIES, 1, deny=(ROWS[:, 0] > 0).astype("uint8"))


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_a_sharded_index_equals_a_single_one_and_reloads(client, device, metric, tmp_path):
    shape, options = (16, 4, 8, 4), {"metric": metric, "device": device}
    sharded = filled(cluster.ShardedIVFPQIndex(*shape, **options), da.from_array(ROWS, chunks=(400, 16)))
    found, expected = sharded.search(QUERIES, 5), filled(wb.IVFPQIndex(*shape, **options), ROWS).search(QUERIES, 5)
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-5)

    sharded.save(tmp_path)
    loaded = cluster.ShardedIVFPQIndex.load(tmp_path, device=device)
    assert_same(loaded.search(QUERIES, 5, 3), found)
    assert loaded.add(da.from_array(QUERIES)) == range(1500, 1520)
    loaded.save(tmp_path)
    assert len(cluster.ShardedIVFPQIndex.load(tmp_path)) == 1520
    faiss = pytest.importorskip("faiss")
    assert sum(faiss.read_index(str(file)).ntotal for file in tmp_path.glob("*.faiss")) == 1520


@pytest.mark.parametrize(
    ("kind", "options"),
    [("IVFIndex", {"storage": "int8", "metric": "cosine"}), ("IVFPQIndex", {"m": 4, "nbits": 4, "refine": 400})],
)
def test_other_kinds_and_filters(client, device, kind, options, tmp_path, monkeypatch):
    sharded_kind = getattr(cluster, f"Sharded{kind}")
    sharded = filled(sharded_kind(16, 4, **options, device=device), da.from_array(ROWS, chunks=(400, 16)))
    single = filled(getattr(wb, kind)(16, 4, **options, device=device), ROWS)
    monkeypatch.setenv("HOME", str(tmp_path))
    sharded.save("~/index")
    loaded = sharded_kind.load("~/index", device=device)
    assert {name: getattr(loaded, name) for name in options} == options
    filters = {"nprobe": 4, "allow": np.arange(0, 1500, 3), "deny": [wb.IdSet(range(70 * i)) for i in range(20)]}
    for index, asked in ((sharded, {}), (loaded, filters)):
        assert_same(index.search(QUERIES, 5, **asked), single.search(QUERIES, 5, **asked))
    with pytest.raises(ValueError, match=f"open it with Sharded{kind}.load"):
        (cluster.ShardedIVFPQIndex if kind == "IVFIndex" else cluster.ShardedIVFIndex).load("~/index")


def test_a_failed_save_leaves_the_earlier_index_and_a_whole_one_replaces_it(client, tmp_path, tmp_path_factory):
    first, second = (filled(cluster.ShardedIVFPQIndex(16, 4, m, 4), da.from_array(ROWS)) for m in (4, 8))
    first.save(tmp_path)
    second.save(elsewhere := tmp_path_factory.mktemp("elsewhere"))
    (obstacle := tmp_path / manifest_of(elsewhere)["shards"][-1]["file"]).mkdir()
    with pytest.raises(OSError):
        second.save(tmp_path)
    assert_same(cluster.ShardedIVFPQIndex.load(tmp_path).search(QUERIES, 5), first.search(QUERIES, 5))
    obstacle.rmdir()
    second.save(tmp_path)
    assert cluster.ShardedIVFPQIndex.load(tmp_path).m == 8
    assert strays(tmp_path) == set()

    manifest = manifest_of(tmp_path)
    (tmp_path / manifest["shards"][0]["file"]).unlink()
    with pytest.raises(FileNotFoundError):
        cluster.ShardedIVFPQIndex.load(tmp_path)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 3}))
    with pytest.raises(ValueError, match="format_version"):
        cluster.ShardedIVFPQIndex.load(tmp_path)


def test_saves_to_one_folder_at_once_leave_one_index_whole(client, tmp_path):
    indexes = [small_index(ROWS), small_index(-ROWS)]
    answers = [index.search(QUERIES, 5)[1].tolist() for index in indexes]
    indexes[0].save(tmp_path)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            saves = [pool.submit(index.save, tmp_path) for index in indexes]
            assert cluster.ShardedIVFIndex.load(tmp_path).search(QUERIES, 5)[1].tolist() in answers
            assert [save.result() for save in saves] == [None, None]
            assert cluster.ShardedIVFIndex.load(tmp_path).search(QUERIES, 5)[1].tolist() in answers
            assert strays(tmp_path) == set()


def test_a_load_that_a_save_overtakes_gives_the_new_index(client, tmp_path, monkeypatch):
    small_index(ROWS).save(tmp_path)
    new, read = small_index(-ROWS), cluster.ShardedIVFIndex._read

    def overtaken(index, *arguments):
        monkeypatch.undo()
        new.save(tmp_path)
        read(index, *arguments)

    monkeypatch.setattr(cluster.ShardedIVFIndex, "_read", overtaken)
    assert_same(cluster.ShardedIVFIndex.load(tmp_path).search(QUERIES, 5), new.search(QUERIES, 5))


def test_a_save_removes_what_a_killed_one_left_and_nothing_else(client, tmp_path):
    index = small_index()
    index.save(tmp_path)
    killed_before_its_manifest = f"""
import os, signal, dask.array as da, distributed
from warpbook import cluster
with distributed.Client({client.scheduler.address!r}):
    index, rows = cluster.ShardedIVFIndex(16, 4), da.random.default_rng(0).random((200, 16), chunks=100)
    index.train(rows)
    index.add(rows)
    os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)
    index.save({str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", killed_before_its_manifest]).returncode == -signal.SIGKILL
    assert len(strays(tmp_path)) == 4
    assert_same(cluster.ShardedIVFIndex.load(tmp_path).search(QUERIES, 5), index.search(QUERIES, 5))
    for name in (mine := {"notes.txt", "shard-mine.faiss"}):
        (tmp_path / name).touch()
    index.save(tmp_path)
    assert strays(tmp_path) == mine


@pytest.mark.parametrize("version", [1, 2])
def test_a_folder_that_is_not_as_saved_is_refused(client, tmp_path, version):
    index = small_index()
    index.save(folder := tmp_path / "index")
    manifest = manifest_of(folder) | {"format_version": version}
    first, second, third = manifest["shards"]
    if version == 1:
        for entry in (manifest["trained"], first, second, third):
            del entry["sha256"]
        del manifest["checksum"]

    def load(**changes):
        (folder / "manifest.json").write_text(json.dumps(manifest | changes))
        return cluster.ShardedIVFIndex.load(folder)

    assert_same(load().search(QUERIES, 5), index.search(QUERIES, 5))
    changed = [[second, third], [first, third], [second, first, third], [first, second, third, third]]
    for shards in changed + [[first, second], []] * (version - 1):
        with pytest.raises(ValueError, match=r"a shard is missing or out of place|dropped, added or moved"):
            load(shards=shards)
    with pytest.raises(ValueError, match="its storage is 'float32', not 'int8'"):
        load(storage="int8")
    small_index(-ROWS).save(other := tmp_path / "other")
    shutil.copy(other / manifest_of(other)["shards"][1]["file"], folder / second["file"])
    with pytest.raises(ValueError, match=f"{second['file']} is not the file that manifest.json describes"):
        load()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ShardedIVFIndex", {"storage": "int8", "metric": "inner_product"}),
        ("ShardedIVFPQIndex", {"m": 4, "nbits": 4, "metric": "cosine"}),
        ("ShardedIVFPQIndex", {"m": 4, "nbits": 4, "rotate": True, "refine": 1.2}),
    ],
)
def test_what_is_saved_is_what_is_loaded(client, device, kind, options, tmp_path):
    kind, queries = getattr(cluster, kind), np.concatenate([QUERIES, 3 * QUERIES])
    index = filled(kind(16, 4, **options, device=device), da.from_array(ROWS, chunks=(500, 16)))
    index.add(da.from_array(3 * ROWS[:200]))
    expected = index.search(queries, 5)
    index.save(tmp_path)
    loaded = kind.load(tmp_path, device=device)
    assert_same(loaded.search(queries, 5), expected)
    assert {name: getattr(loaded, name) for name in (*options, "nprobe")} == options | {"nprobe": 3}
    assert loaded.add(da.from_array(QUERIES)) == index.add(da.from_array(QUERIES)) == range(1700, 1720)
    assert_same(loaded.search(queries, 5), index.search(queries, 5))


def test_the_clusters_in_our_examples_listen_on_loopback_alone(client):
    root = Path(__file__).parents[1]
    pages = [root / "README.md", *root.glob("docs/**/*.md"), *root.glob("lib/warpbook/cluster/*.py")]
    calls = {call for page in pages for call in re.findall(r"\bClient\(processes=.*?\)", page.read_text())}
    assert calls
    for call in calls:
        with eval(call, {"Client": partial(distributed.Client, set_as_default=False)}):
            processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
            sockets = [socket for process in processes for socket in process.net_connections("tcp")]
            assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}


def test_dead_workers_change_no_answer_until_none_is_left(client, device, tmp_path):
    rows = da.from_array(ROWS, chunks=(250, 16))
    built = filled(cluster.ShardedIVFPQIndex(16, 4, 8, 4, client=client, device=device), rows)
    expected = built.search(QUERIES, 5)
    built.save(tmp_path / "index")
    (fuse := tmp_path / "fuse").touch()

    def kill_the_first_worker_here(block):
        try:
            fuse.unlink()
        except FileNotFoundError:
            return block
        os.kill(os.getpid(), signal.SIGKILL)

    with start_cluster(3) as local, distributed.Client(local, set_as_default=False) as other:
        loaded = cluster.ShardedIVFPQIndex.load(tmp_path / "index", client=other, timeout=1, device=device)
        rebuilt = filled(cluster.ShardedIVFPQIndex(16, 4, 8, 4, client=other, device=device), rows)
        deadly = rows.map_blocks(kill_the_first_worker_here, meta=ROWS[:0])
        assert_same(
            cluster.knn(QUERIES, deadly, 5, client=other, device=device), wb.knn(QUERIES, ROWS, 5, device="cpu")
        )
        first, last = other.run(os.getpid).values()
        persisted = other.persist(rows + 0)
        exact = cluster.knn(QUERIES, persisted, 5, client=other, device=device)

        os.kill(first, signal.SIGKILL)
        assert_same(cluster.knn(QUERIES, persisted, 5, client=other, device=device), exact)
        assert_same(loaded.search(QUERIES, 5), expected)
        assert_same(rebuilt.search(QUERIES, 5), expected)

        os.kill(last, signal.SIGKILL)
        start = time.monotonic()
        with pytest.raises(TimeoutError, match="no worker for 1 s"):
            loaded.search(QUERIES, 5)
        assert time.monotonic() - start > 1


def test_what_comes_back_when_a_worker_dies(device, tmp_path, monkeypatch):
    """On a fresh cluster whose client is not the default one."""
    monkeypatch.setattr(distributed.client, "_get_global_client", lambda: None)
    np.save(file := tmp_path / "rows.npy", ROWS)
    rows = da.from_delayed(dask.delayed(np.load)(file), ROWS.shape, "f4")
    with start_cluster(1) as local, distributed.Client(local, set_as_default=False) as other:
        saved, unsaved = (filled(cluster.ShardedIVFIndex(16, 4, client=other, device=device), rows) for _ in range(2))
        expected = saved.search(QUERIES, 5)
        saved.save(tmp_path / "index")
        scattered = da.from_delayed(dask.delayed(other.scatter(ROWS)), ROWS.shape, "f4")
        np.save(file, ROWS[::-1])
        (doomed,) = other.run(os.getpid).values()
        local.scale(2)
        other.wait_for_workers(2)
        os.kill(doomed, signal.SIGKILL)

        assert_same(saved.search(QUERIES, 5), expected)
        size = other.nbytes(summary=False)[saved._shards[0].future.key]
        assert size > ROWS[:1000].nbytes if device == "cpu" else size < 10_000
        with pytest.raises(OSError, match="was lost, and the rows that it was made from have changed"):
            unsaved.search(QUERIES, 5)
        database = da.concatenate([da.from_array(ROWS[:7]), scattered])
        for call in (partial(cluster.knn, QUERIES, k=1, client=other), saved.add):
            with pytest.raises(OSError, match=r"block 1 of \w+ \(rows 7 to 1,506\) was lost"):
                call(database)
