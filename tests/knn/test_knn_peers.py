"""The notebook's PyTorch peers give right answers on easy data, however they cut their queries into blocks."""

import numpy as np
import pytest

from warpbook.bench.peers import knn as peers
from warpbook.datasets import blobs

torch = pytest.importorskip("torch")

QUERIES, DATABASE = blobs(9, 12, seed=1), blobs(200, 12)
TENSORS = torch.as_tensor(QUERIES), torch.as_tensor(DATABASE)


@pytest.fixture(autouse=True, params=[500, 10**6])
def _blocks(request, monkeypatch):
    monkeypatch.setattr(peers, "TILE_PAIRS", request.param)


def assert_close(found, expected):
    np.testing.assert_array_equal(found[1], expected[1])
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4)


@pytest.mark.parametrize("metric", ["l2", "inner_product", "cosine"])
def test_searches(oracle, metric):
    distances, ids = expected = oracle(QUERIES, DATABASE, 5, metric)
    assert_close(peers.torch_knn(*TENSORS, 5, metric), expected)
    assert_close(peers.torch_reranked(*peers.with_float16_copy(*TENSORS, 5, metric)), expected)
    even = oracle(QUERIES, DATABASE[::2], 5, metric)
    assert_close(peers.torch_filtered(*TENSORS, 5, metric, torch.arange(0, 200, 2)), (even[0], 2 * even[1]))

    offsets, values, rows = peers.torch_range(*TENSORS, float(distances[7, 2:4].mean()), metric)
    order = np.argsort(ids[7, :3])
    own = slice(offsets[7], offsets[8])
    assert_close((values[own], rows[own]), (distances[7, order], ids[7, order]))


def test_the_graph_and_kmeans(oracle):
    assert_close(peers.torch_graph(TENSORS[1], 3), [part[:, 1:] for part in oracle(DATABASE, DATABASE, 4)])
    centres, labels = peers.torch_kmeans(torch.tensor([[0.0], [2], [4], [12]]), 2)
    assert (centres.tolist(), labels.tolist()) == ([[2], [12]], [0, 0, 0, 1])
