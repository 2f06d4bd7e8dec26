"""`build_index` chooses by a forecast, which is held here against the indexes that it foretells."""

import numpy as np
import pytest

import warpbook as wb
from warpbook.index import building, forecast, plan
from warpbook.index.forecast import Forecast
from warpbook.index.plan import Design
from warpbook.index.recall import Truth


@pytest.fixture(autouse=True)
def smaller_sizes(monkeypatch):
    monkeypatch.setattr("warpbook.index.recall.SAMPLED_QUERIES", 300)
    monkeypatch.setattr(plan, "FEW_ROWS", 1000)


@pytest.fixture
def built(monkeypatch):
    """The designs that `build_index` has built."""
    designs, filled = [], building._Builder._filled
    monkeypatch.setattr(building._Builder, "_filled", lambda self, own: designs.append(own) or filled(self, own))
    return designs


def embeddings(rows, seed, dim=64):
    random, axes = np.random.default_rng(seed), np.random.default_rng(99).standard_normal((12, dim), np.float32)
    return random.standard_normal((rows, 12), np.float32) @ axes + random.standard_normal((rows, dim), np.float32)


def misses(found, true):
    return 1 - (found[:, :, None] == true[:, None]).any(axis=1).mean()


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
def test_it_foretells_what_codes_and_probes_miss(metric):
    x, queries = embeddings(3000, 0), embeddings(150, 1)
    seen = Forecast.of(x, Truth.of_rows(x, queries, 10, metric, "cpu", stored_rows=False), 32, 0.95)
    true = wb.knn(queries, x, 10, metric, device="cpu")[1]
    for bits, factor, most in ((1, 1, 1.4), (3, 1, 1.4), (1, 3, 2.5)):  # a build corrects it for a shortlist
        index = wb.IVFIndex(64, 32, metric, "rabitq", bits=bits, device="cpu")
        index.train(x)
        index.add(x)
        foretold = forecast._missed(Design("rabitq", bits=bits).code_error(64) * seen.blurs, np.array([factor]))
        assert 0.7 < foretold[0] / misses(index.search(queries, 10 * factor, nprobe=32)[1], true) < most
    probes = int(np.quantile(seen.probes, 0.8))
    assert 0.05 < misses(index.search(queries, 100, nprobe=probes)[1], true) < 0.22


@pytest.mark.parametrize(
    ("recall", "blur", "bytes_per_row", "chosen"),
    [
        (0.95, 0.7, 96, (1, "int8")),
        (0.95, 0.7, 300, (5, None)),  # codes that are exact enough spare the trip to the host
        (0.7, 0.7, 186, (3, None)),
        (0.95, 0.7, 186, (3, "int8")),
        (0.95, 0.05, 96, (1, None)),  # as do neighbours that lie far apart
    ],
)
def test_the_fastest_design_depends_on_the_data_and_the_recall(recall, blur, bytes_per_row, chosen):
    probes = np.sort(np.random.default_rng(0).lognormal(1.5, 2, 1000).clip(1, 4096))
    seen = Forecast(10**6, 384, 10, forecast.GPU, 1 - recall, 4096, probes, np.array([blur]))
    designs = plan.other_choices(10**6, 384, ["int8"])
    best = seen.ranked([own for own in designs if own.estimated_bytes(10**6, 384, True) <= 10**6 * bytes_per_row])[0]
    assert (best.storage, best.bits, best.on_host) == ("rabitq", *chosen)


@pytest.mark.filterwarnings("ignore:A recall of")
@pytest.mark.parametrize(("host_bytes", "most_builds"), [(10**7, 2), (0, 4)])
def test_few_designs_are_built_and_ids_may_repeat(device, built, host_bytes, most_builds):
    x, ids = embeddings(2100, 0), 2**40 - np.arange(2100) // 2
    index = wb.build_index(x, ids, max_bytes=130_000, max_host_bytes=host_bytes, device=device)
    assert len(built) <= most_builds and index.nbytes <= 130_000
    assert (index.search(x[:50], 1)[1][:, 0] == ids[:50]).all() and (np.sort(index.ids) == np.sort(ids)).all()
    assert index.add(x[:1]) == 2**40 + 1


@pytest.mark.parametrize("bytes_per_row", [45, 105])
def test_without_queries_the_recall_holds_where_neighbours_lie_close(device, bytes_per_row):
    """There is room for one bit a value, or for eight, which alone would do for the rows."""
    x, queries = embeddings(4000, 0), embeddings(40, 1)
    index = wb.build_index(x, max_bytes=bytes_per_row * len(x), max_host_bytes=2 * x.size, device=device)
    assert (index.refine_storage, index.refine_on) == ("float16", "host")
    order = wb.knn(queries, x, 310, device="cpu")[1]
    assert misses(index.search(queries, 100)[1], order[:, :100]) <= 0.07
    assert misses(index.search(queries, 10, deny=[wb.IdSet(own[:300]) for own in order])[1], order[:, 300:]) <= 0.07


@pytest.mark.parametrize("blur", [0.01, 0.5, 3])
def test_refine_rests_on_what_the_index_finds_however_wrong_the_forecast(blur):
    """The shortlist lacks a fifth up to a factor of 3, and then nothing."""
    seen = Forecast(10**6, 384, 10, forecast.GPU, 0.05, 4096, np.arange(1, 100), np.array([blur]))
    assert 3 <= seen.refine(Design("rabitq", 4096, 0, 1, "float32"), lambda factor: 0.8 + 0.2 * (factor >= 3)) <= 4
