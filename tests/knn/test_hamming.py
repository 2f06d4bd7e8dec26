"""Hamming distances between rows of packed bits, against a count of the unpacked bits that differ."""

import numpy as np
import pytest

import warpbook as wb
from warpbook.ops.knn import StoredRows, plan
from warpbook.runtime.devices import choose_card
from warpbook.search.filters import RowFilter
from warpbook.search.vectors import Segment


def random_bytes(rng, rows, width):
    return rng.integers(0, 256, (rows, width), np.uint8)


def differing_bits(queries, rows):
    q, x = (np.unpackbits(v, axis=1).astype(np.float32) for v in (queries, rows))
    return q @ (1 - x.T) + (1 - q) @ x.T


def nearest(distances, k):
    ids = np.argsort(distances, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(distances, ids, 1), ids


@pytest.mark.sanitize
@pytest.mark.parametrize(("queries", "rows", "width"), [(1, 700, 128), (5, 333, 3), (17, 1025, 132), (130, 1151, 21)])
def test_ragged_sizes(path, scanning, same, rng, queries, rows, width):
    q, x = random_bytes(rng, queries, width), random_bytes(rng, rows, width)
    same(wb.knn(q, x, 7, "hamming", device=path), nearest(differing_bits(q, x), 7))


@pytest.mark.parametrize("queries", [3, 20])
def test_any_strides(device, scanning, place, same, rng, queries):
    q, x = random_bytes(rng, queries, 33), random_bytes(rng, 600, 33)
    for view in (np.s_[:, 1:], np.s_[::-1, ::2], np.s_[:, :32]):
        found = wb.knn(place(q)[view], place(x)[view], 4, "hamming", device=device)
        same(found, nearest(differing_bits(q[view], x[view]), 4))
    found = wb.knn(q, place(np.asfortranarray(x)), 4, "hamming", device=device)
    same(found, nearest(differing_bits(q, x), 4))


@pytest.mark.parametrize("kind", ["one byte", "copies", "zeros", "sparse"])
def test_ties_go_to_the_lower_id(device, crowding, same, rng, monkeypatch, kind):
    monkeypatch.setattr(plan, "MIN_SCANNED_QUERIES", 1)
    x = {
        "one byte": lambda: random_bytes(rng, 3000, 1) & 7,
        "copies": lambda: random_bytes(rng, 3, 16)[rng.integers(0, 3, 3000)],
        "zeros": lambda: np.zeros((3000, 8), np.uint8),
        "sparse": lambda: np.packbits(rng.random((3000, 256)) < 0.01, axis=1),
    }[kind]()
    same(wb.knn(x[-20:], x, 5, "hamming", device=device), nearest(differing_bits(x[-20:], x), 5))


@pytest.mark.parametrize("radius", [0, 26, 26.5])
@pytest.mark.parametrize("queries", [2, 20])
def test_a_range_keeps_distances_below_the_radius(device, scanning, same, rng, radius, queries):
    x = random_bytes(rng, 1000, 8)
    distances, ids = nearest(differing_bits(x[:queries], x), len(x))
    inside = distances < radius
    expected = np.append(0, inside.sum(axis=1).cumsum()), distances[inside], ids[inside]
    same(wb.range_search(x[:queries], x, radius, "hamming", device=device), expected)


def test_filters_streaming_graphs_and_candidates(device, scanning, same, rng):
    x, options = random_bytes(rng, 1500, 12), {"metric": "hamming", "device": device}
    distances, allowed = differing_bits(x[:20], x), rng.random(1500) < 0.5
    permitted = np.where(allowed, distances, np.inf)
    same(wb.knn(x[:20], x, 3, allow=allowed, max_memory=500_000, **options), nearest(permitted, 3))
    same(wb.knn(x[:20], x, 3, allow=[wb.IdSet(np.flatnonzero(allowed))] * 20, **options), nearest(permitted, 3))
    same(wb.rerank(x[:20], x, np.tile(np.arange(99), (20, 1)), 3, **options), nearest(distances[:, :99], 3))
    same(
        wb.knn_graph(x[:300], 3, **options),
        nearest(differing_bits(x[:300], x[:300]) + np.diag(np.float32([999] * 300)), 3),
    )


def test_lists_of_bytes_and_missing_neighbours(device):
    distances, ids = wb.knn([[255, 1]], [[0, 0], [254, 1]], 3, "hamming", device=device)
    assert ids.tolist() == [[1, 0, -1]] and distances.tolist() == [[1, 9, np.finfo(np.float32).max]]


@pytest.mark.parametrize("rows", [np.ones((2, 8), bool), np.ones((2, 8)), np.ones((2, 8), np.int8), [[256] * 8]])
def test_anything_but_packed_bits_is_refused(rows):
    with pytest.raises(TypeError, match=r"database holds .* np\.packbits"):
        wb.knn(np.ones((1, 8), np.uint8), rows, 1, "hamming")


def test_rows_that_are_stored_in_several_segments(device, scanning, place, same, rng):
    x, allowed = random_bytes(rng, 1900, 16), rng.random(1900) < 0.7
    rows = StoredRows(
        choose_card(device), 16, "hamming", tuple(Segment(place(part)) for part in np.split(x, [1500, 1890]))
    )
    ((_, found),) = rows.nearest(place(x[-20:]), 12, RowFilter(live=place(allowed)))
    same(found, nearest(np.where(allowed, differing_bits(x[-20:], x), np.inf), 12))
    assert rows.appended(place(x)).nbytes == 2 * x.nbytes
