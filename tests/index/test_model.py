"""Every kind of index, put through random changes beside a plain list of (id, vector) pairs."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import warpbook as wb
from warpbook.index import layers

# Few, so that they repeat, and from all over the range.
IDS = np.array([0, 1, 2, 3, 4, 5, 50, 2**31, 2**40, 2**62, -2, -(2**33), -(2**63)])
ROWS = 120

some_ids = st.lists(st.sampled_from(IDS.tolist()), max_size=6)
steps = st.one_of(
    st.tuples(st.just("add"), st.integers(0, 70)),
    st.tuples(st.sampled_from(["add with ids", "upsert all", "upsert last", "remove", "fail"]), some_ids),
    st.tuples(st.just("remove a share"), st.integers(1, 4)),
    st.tuples(st.sampled_from(["save", "pickle", "copy", "reset"]), st.none()),
)


class Model:
    """An index stores a row the same way whatever else it holds, so `stored` says what each row becomes."""

    def __init__(self, stored, metric):
        self.stored, self.metric = stored.astype(np.float64), metric
        self.ids, self.rows, self.next_id = np.empty(0, np.int64), np.empty(0, np.int64), 0

    def add(self, rows, ids):
        self.ids, self.rows = np.append(self.ids, np.int64(ids)), np.append(self.rows, np.int64(rows))
        self.next_id = max([self.next_id, *(int(id) + 1 for id in ids)])

    def remove(self, ids):
        gone = np.isin(self.ids, np.int64(ids))
        self.ids, self.rows = self.ids[~gone], self.rows[~gone]
        return gone.sum()

    def costs(self, query, allow, deny):
        """Of the permitted vectors, lowest first, with their ids."""
        kept = (np.isin(self.ids, allow) if allow is not None else True) & ~np.isin(self.ids, deny)
        x, q = self.stored[self.rows[kept]], query.astype(np.float64)
        q = q / np.linalg.norm(q) if self.metric == "cosine" else q
        costs = np.square(x - q).sum(axis=1) if self.metric == "l2" else -x @ q
        return np.sort(costs), self.ids[kept][costs.argsort()]


def assert_are_the_best(costs, ids, true_costs, true_ids):
    np.testing.assert_allclose(costs, true_costs[: len(costs)], atol=1e-4, rtol=1e-4)
    unused = np.ones(len(true_ids), bool)
    for cost, id in zip(costs, ids, strict=True):
        matches = np.flatnonzero(unused & (true_ids == id) & np.isclose(true_costs, cost, atol=1e-4, rtol=1e-4))
        assert len(matches), f"no vector with id {id} is that near"
        unused[matches[0]] = False


def assert_same_answers(index, model, queries, random):
    assert len(index) == len(model.ids)
    np.testing.assert_array_equal(np.sort(index.ids), np.sort(model.ids), strict=True)
    asked = random.permutation(model.ids)[:3]
    for id, vector in zip(asked, index.reconstruct(asked), strict=True):
        assert np.isclose(model.stored[model.rows[model.ids == id]], vector, atol=1e-5).all(axis=1).any()

    def subset():
        known = np.concatenate([model.ids, IDS])
        return known[random.random(len(known)) < random.random()]

    allowed, denied, options = [None] * len(queries), [[]] * len(queries), {}
    for name, sets in (("allow", allowed), ("deny", denied)):
        form = random.choice(["none", "array", "set", "each"])
        if form != "none":
            sets[:] = [subset() for _ in queries] if form == "each" else [subset()] * len(queries)
            options[name] = {"array": sets[0], "set": wb.IdSet(sets[0]), "each": list(map(wb.IdSet, sets))}[form]

    sign, k = 1 if model.metric == "l2" else -1, int(random.choice([3, 9]))
    limit = {"l2": 12.0, "inner_product": -1.0, "cosine": -0.3}[model.metric]
    distances, ids = index.search(queries, k, **options)
    offsets, near_distances, near_ids = index.range_search(queries, sign * limit, **options)
    for number, query in enumerate(queries):
        costs, true_ids = model.costs(query, allowed[number], denied[number])
        count, span = min(k, len(costs)), slice(*offsets[number : number + 2])
        assert (ids[number, count:] == -1).all()
        assert_are_the_best(sign * distances[number, :count], ids[number, :count], costs, true_ids)
        assert (costs < limit - 1e-4).sum() <= len(near_ids[span]) <= (costs < limit + 1e-4).sum()
        assert_are_the_best(sign * near_distances[span], near_ids[span], costs, true_ids)


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
@settings(max_examples=5)
@given(history=st.lists(steps, min_size=4, max_size=9), seed=st.integers(0, 99))
def test_an_index_answers_as_its_list_of_vectors_would(make, device, vectors, saved, metric, history, seed):
    x, queries, random = vectors(ROWS), vectors(3, seed=1), np.random.default_rng(seed)
    index, whole = make(metric), make(metric)
    model = Model(whole.reconstruct(whole.add(x)), metric)
    for step, argument in [("add", 40), *history]:
        rows = random.integers(0, ROWS, argument if step == "add" else len(argument) if type(argument) is list else 0)
        match step:
            case "add":
                ids = index.add(x[rows])
                assert ids.tolist() == list(range(model.next_id, model.next_id + len(rows)))
                model.add(rows, ids)
            case "add with ids":
                index.add(x[rows], np.int64(argument).view(np.uint64))
                model.add(rows, argument)
            case "upsert all":
                index.upsert(x[rows], argument, repeated="all")
                model.remove(argument)
                model.add(rows, argument)
            case "upsert last":
                index.upsert(x[rows], argument, repeated="last")
                for row, id in zip(rows, argument, strict=True):
                    model.remove([id])
                    model.add([row], [id])
            case "remove" | "remove a share":
                ids = argument if step == "remove" else model.ids[::argument]
                assert index.remove(ids) == model.remove(ids)
            case "fail":
                with pytest.raises(ValueError, match=f"row {len(rows)} of x"):
                    index.upsert(np.vstack([x[rows], np.nan * x[:1]]), [*argument, 0], repeated="last")
            case "save":
                index = wb.load_index(saved(index), device=device)
            case "pickle":
                index = layers.copy_to(pickle.loads(pickle.dumps(index)), device)
            case "copy":
                earlier, index = index, copy.deepcopy(index)
                earlier.add(x[:5])
                earlier.remove(model.ids)
            case "reset":
                index.reset()
                model = Model(model.stored, metric)
        assert_same_answers(index, model, queries, random)
