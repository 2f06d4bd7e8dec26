"""What every kind of index promises about ids, failures, threads, memory and pickles."""

import ast
import inspect
import io
import pickle
import pickletools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import warpbook as wb
from warpbook.index import flat
from warpbook.index.files import trailer


@pytest.mark.parametrize("metric", ["l2", "cosine"])
def test_stored_vectors_are_as_near_the_originals_as_their_kind_allows(make, kind, vectors, metric):
    index, x = make(metric), vectors(200, seed=99)
    wanted = x / np.linalg.norm(x, axis=1, keepdims=True) if metric == "cosine" else x
    error = np.square(index.reconstruct(index.add(x)) - wanted).mean() / np.square(wanted).mean()
    assert error < {"float16": 1e-6, "int8": 1e-4, "pq": 0.2, "opq": 0.2}.get(kind, 1e-12)


def test_hashes_are_ids(make, vectors):
    index, x = make(), vectors(3)
    assert index.add(x, [5, 2**63, 2**64 - 2]).tolist() == [5, -(2**63), -2]
    assert index.search(x, 1, allow=np.uint64([2**64 - 2]))[1].tolist() == [[-2]] * 3
    np.testing.assert_array_equal(index.reconstruct(np.uint64([2**63])), index.reconstruct([-(2**63)]))
    with pytest.raises(IndexError, match=f"holds {2**63 + 1},"):
        index.reconstruct([5, 2**63 + 1])
    assert index.add(x[:1]).tolist() == [6]
    assert index.remove(index.search(x[:1], 9)[1][0]) == 4  # with its padding of -1


def test_ids_come_in_many_forms(make, vectors):
    index = make()
    index.add(vectors(9), np.arange(9, dtype=np.uint8)[:, None])
    assert [index.remove(ids) for ids in (0, {1, 2}, wb.IdSet([3]), range(4, 6), np.int8([[6]]), [])] == [
        1,
        2,
        1,
        2,
        1,
        0,
    ]
    index.ids[:] = 0
    assert sorted(index.ids) == [7, 8]


def test_bad_calls_change_nothing(make, vectors, saved):
    index, x = make(), vectors(2)
    index.add(x)
    before = saved(index)
    for error, message, call in [
        (ValueError, "ids holds -1", lambda: index.add(x, [3, -1])),
        (ValueError, "ids holds -1", lambda: index.upsert(x, np.uint64([0, 2**64 - 1]))),
        (ValueError, "ids has 1 values", lambda: index.upsert(x, [0])),
        (ValueError, "ids holds 7 more than once; pass repeated='all'", lambda: index.upsert(x, [7, 7])),
        (ValueError, "repeated is 'first'", lambda: index.upsert(x, [7, 7], repeated="first")),
        (TypeError, "ids holds", lambda: index.upsert(x, None)),
        (TypeError, "ids holds float", lambda: index.remove([0.0])),
        (TypeError, "ids holds", lambda: index.add(x, [0, 2**64])),
        (ValueError, "ids has shape", lambda: index.remove([[0, 1]])),
        (ValueError, "row 1 of x", lambda: index.upsert(x * [[1], [np.inf]], [0, 1])),
        (ValueError, "x has 7 columns", lambda: index.upsert(x[:, 1:], [0, 1])),
        (IndexError, "ids holds 2,", lambda: index.reconstruct([1, 2])),
        (ValueError, "allow has 1 IdSets", lambda: index.search(x, 1, allow=[wb.IdSet([0])])),
        (ValueError, "max_results is 3", lambda: index.range_search(x, 1e9, max_results=3)),
        (ValueError, "recall is 95", lambda: index.tune(95)),
        (TypeError, "path is a StringIO", lambda: index.save(io.StringIO())),
        (AttributeError, "metric", lambda: setattr(index, "metric", "cosine")),
        (AttributeError, "dim", lambda: setattr(index, "dim", 3)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert saved(index) == before
    assert index.add(x).tolist() == [2, 3]


def test_an_interrupted_upsert_removes_nothing(make, vectors, saved, monkeypatch):
    index = make()
    index.add(vectors(50))
    before = saved(index)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(index._store), "added", interrupt)
        index.upsert(vectors(30, seed=1), np.arange(30))
    assert saved(index) == before


def test_a_failed_save_leaves_the_earlier_file(make, vectors, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    index = make()
    index.save("~/index")
    index.add(vectors(5))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trailer, "write", lambda *arguments: 1 / 0)
        index.save("~/index")
    assert len(wb.load_index("~/index")) == 0
    assert [file.name for file in tmp_path.iterdir()] == ["index"]


def test_searches_never_see_half_an_upsert(make, vectors):
    index, ids = make(), np.arange(20)
    index.add(vectors(20))

    def write(seed):
        for turn in range(5):
            index.upsert(vectors(20, seed + turn), ids)
        return index.add(vectors(3))

    def read(seed):
        return all((np.sort(index.search(vectors(1, seed), 20, allow=ids)[1]) == ids).all() for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        writers, readers = pool.map(write, [0, 10]), pool.map(read, [1, 2])
        assert all(readers)
        assert sorted(np.concatenate(list(writers))) == list(range(20, 26))


def test_memory_stays_near_a_fresh_indexs_while_rows_are_replaced(make, vectors):
    index, random = make(), np.random.default_rng(0)
    empty = index.nbytes
    index.add(vectors(4000), np.arange(4000) * 3)
    fresh = index.nbytes
    for turn in range(30):
        index.upsert(vectors(400, turn), random.choice(4000, 400, replace=False) * 3)
        assert index.nbytes <= 1.5 * fresh
    index.reset()
    assert index.nbytes == empty < fresh / 3 and index.is_trained


def test_pickles_name_only_public_paths_and_keep_counting(make, vectors):
    index = make("cosine")
    index.remove(index.add(vectors(5))[-1:])
    pickled = pickle.dumps(index)
    names = {text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str) and "warpbook" in text}
    assert names == {"warpbook"}
    twin = pickle.loads(pickled)
    assert (type(twin), twin.metric, twin.add(vectors(1)).tolist()) == (type(index), "cosine", [5])


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_gpu_arrays_in_and_out(make, device, vectors, library):
    module = pytest.importorskip(library)
    there = module.asarray if library == "cupy" else lambda array: module.as_tensor(array, device="cuda")
    index, twin, x, ids = make(), make(), vectors(60), np.arange(60) * -7
    twin.add(x[1:], ids[1:])
    assert type(index.add(there(x[::-1].copy()), there(ids))) is type(there(x))
    index.upsert(there(np.vstack([x[::-1], x])), there(np.tile(ids, 2)), repeated="last")
    assert index.remove(there(ids[:1])) == 1
    for call in (
        lambda index, given: index.search(given(x[:4]), 5, deny=given(ids[:9])),
        lambda index, given: index.range_search(given(x[:4]), 9.0, allow=given(ids[::2].copy())),
        lambda index, given: [index.reconstruct(given(ids[3:6]))],
    ):
        for found, expected in zip(call(index, there), call(twin, np.asarray), strict=True):
            assert type(found) is type(there(x))
            np.testing.assert_allclose(found.tolist(), expected, rtol=1e-5, atol=1e-6)


def test_a_flat_index_numbers_its_rows_and_a_removal_renumbers_nothing(device):
    index = wb.FlatIndex(1, device=device)
    assert index.add(np.arange(10.0)[:, None]).tolist() == list(range(10))
    for removed, left in (([4], [0, 1, 2, 3, 5]), ([0, 1, 2], [3, 5, 6, 7, 8])):  # marked, and then repacked
        index.remove(removed)
        assert index.search([[0]], 5, return_distances=False).tolist() == [left] == [index.ids[:5].tolist()]
    assert index.add([[3]]).tolist() == [10]
    assert index.search([[3]], 2)[1].tolist() == [[3, 10]]


def test_upserting_the_passages_of_a_document(make, vectors):
    index, x = make(), vectors(5)
    index.add(x, [7] * 5)
    index.upsert(x[:4], [7] * 4, repeated="all")
    assert index.ids.tolist() == [7] * 4
    last = index.reconstruct(index.add(x[3:4]))
    index.upsert(x[:4], [7] * 4, repeated="last")
    assert sorted(index.ids) == [7, 8]
    np.testing.assert_array_equal(index.reconstruct([7]), last)


@pytest.mark.parametrize("types", [("float64", "float32"), ("uint8", "int8", "float16")])
def test_small_adds_of_alternating_types_make_few_segments(device, types):
    """Each add and each search pays for every segment."""
    index, x = wb.FlatIndex(3, device=device), np.random.default_rng(0).integers(0, 100, (300, 3))
    for number, row in enumerate(x):
        index.add(row[None].astype(types[number % len(types)]))
    assert len(index._store.rows.segments) == 1
    np.testing.assert_array_equal(index.reconstruct(index.ids), x)


@pytest.mark.parametrize("page", ["indexes.md", "ivfpq.md"])
def test_the_manuals_tables_spell_the_real_signatures(page):
    """Before a `*`, an argument goes by position too. One that is written `name=` goes by name."""
    text = (Path(__file__).parents[2] / "docs" / page).read_text().replace("`](ivfpq.md)`", "")
    calls = re.findall(r"^(?:\| \[?)?`(\w+)\((.*?)\)`", text, re.MULTILINE)
    assert len(calls) > 3
    classes = [wb.IVFIndex, wb.IVFPQIndex] + [wb.FlatIndex] * (page == "indexes.md")
    for name, listed in calls:
        for function in [getattr(kind, name) for kind in classes if hasattr(kind, name)] or [getattr(wb, name)]:
            parameters, by_position = dict(inspect.signature(function).parameters), True
            parameters.pop("self", None)
            for place, word in enumerate(filter(None, listed.split(", "))):
                if word in ("*", "…") or word.endswith("="):
                    by_position = False
                if word not in ("*", "…"):
                    argument, _, default = word.partition("=")
                    parameter = parameters[argument]
                    assert not default or ast.literal_eval(default) == parameter.default, (name, word)
                    in_place = list(parameters).index(argument) == place and parameter.kind != parameter.KEYWORD_ONLY
                    assert in_place or not by_position, (name, word)


def test_a_flat_index_adds_in_parts_and_removes_without_room_to_repack(device, vectors, monkeypatch):
    monkeypatch.setattr(flat, "ADDED_BYTES", 100)
    index, x = wb.FlatIndex(8, device=device), vectors(20)
    with pytest.raises(ValueError, match="row 20 of x"):
        index.add(np.vstack([x, np.nan * x]))
    index.add(x)

    def no_room(*arguments):
        raise MemoryError

    monkeypatch.setattr(flat.FlatStore, "_repacked", no_room)
    assert index.remove(range(15)) == 15
    np.testing.assert_array_equal(index.reconstruct(index.ids), x[15:])
