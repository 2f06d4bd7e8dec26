"""The pooled values, on every device, for every shape of table and bag."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import warpbook as wb
from warpbook.ops.bags import plan


def bounds_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


@pytest.mark.parametrize("columns", [1, 5, 16, 17, 32, 50, 96, 128, 129, 256, 512, 513, 1100])
def test_every_width(columns, format, device, make_table, assert_pooled, rng):
    table = make_table(40, columns, *format)
    for lengths in ([1, 0, 1, 2, 1] * 7, [0, 3, 70, 9, 33, 0], [100, 190]):  # from one team for each bag to a warp
        bounds = bounds_of(lengths)
        ids = rng.integers(0, 40, bounds[-1])
        found = wb.embedding_bag(table.packed, table.bits, ids, bounds[:-1], **table.options, device=device)
        assert_pooled(found, table.values, ids, bounds)


@pytest.mark.parametrize("padding_id", [None, -1, 0, 7])
@pytest.mark.parametrize("mode", ["sum", "weights", "mean", "max"])
def test_modes_and_padding(mode, padding_id, device, make_table, assert_pooled, rng):
    table, bounds = make_table(9, 24), bounds_of([3, 0, 1, 2, 1500, 40, 0])
    ids = rng.integers(-1 if padding_id == -1 else 0, 9, bounds[-1])
    ids[:3] = padding_id or 0  # a bag of nothing else
    weights = rng.standard_normal(len(ids), np.float32) if mode == "weights" else None
    options = (weights, mode.replace("weights", "sum"), padding_id)
    found = wb.embedding_bag(table.packed, 4, ids, bounds, *options, include_last_offset=True, device=device)
    assert_pooled(found, table.values, ids, bounds, *options)


@pytest.mark.sanitize
@pytest.mark.parametrize(("columns", "bits", "mode"), [(13, 4, "max"), (128, 8, "mean"), (528, 2, "sum")])
def test_long_bags_on_every_path(columns, bits, mode, path, make_table, assert_pooled, rng):
    table, bounds = make_table(300, columns, bits), bounds_of([2, 64, 65, 0, 127, 128, 1100, 129, 5, 1025])
    ids = rng.integers(0, 300, bounds[-1])
    found = wb.embedding_bag(table.packed, bits, ids, bounds[:-1], mode=mode, **table.options, device=path)
    assert_pooled(found, table.values, ids, bounds, mode=mode)


def test_a_very_long_bag_is_the_same_on_every_run(device, make_table, assert_pooled, rng):
    table, bounds = make_table(1000, 32), bounds_of([*[3] * 1100, 100_000, 4])
    ids = rng.integers(0, 1000, bounds[-1])
    first, *others = (wb.embedding_bag(table.packed, 4, ids, bounds[:-1], device=device) for _ in range(4))
    assert_pooled(first, table.values, ids, bounds)
    assert all(other.tobytes() == first.tobytes() for other in others)


def test_every_id_counts_exactly_once(device, rng):
    """Sums of small whole numbers are exact, so no tolerance can hide a lost or repeated id."""
    values = np.hstack([rng.integers(0, 16, (50, 14)), np.tile([0, 15], (50, 1))])
    bounds = bounds_of(rng.permutation([*range(0, 600, 7), 4096, 4097, 70_001]))
    ids = rng.integers(0, 50, bounds[-1])
    found = wb.embedding_bag(wb.quantize_rowwise(values, 4, device="cpu"), 4, ids, bounds[:-1], device=device)
    running = np.vstack([np.zeros(16), np.cumsum(values[ids], axis=0)])
    np.testing.assert_array_equal(found, np.diff(running[bounds], axis=0))


@pytest.mark.parametrize("shape", [(70, 1), (5, 32), (3, 700), (4, 0), (0, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
def test_a_bag_in_each_row(shape, dtype, device, make_table, assert_pooled, rng):
    table, ids, weights = make_table(200, 64), rng.integers(0, 200, shape), rng.standard_normal(shape)
    found = wb.embedding_bag(table.packed, 4, ids.astype(dtype), weights=weights, device=device)
    assert_pooled(found, table.values, ids.ravel(), bounds_of([shape[1]] * shape[0]), weights.ravel())


@given(st.data())
def test_any_bags(device, make_table, assert_pooled, rng, data):
    table = make_table(6, data.draw(st.integers(1, 70)), 2)
    bounds = bounds_of(data.draw(st.lists(st.integers(0, 5) | st.integers(0, 700), max_size=40)))
    ids = rng.integers(-1, 6, bounds[-1] + data.draw(st.integers(0, 3)), np.int32)  # ids past the last bag are unused
    mode = data.draw(st.sampled_from(["sum", "mean", "max"]))
    options = {"mode": mode, "padding_id": -1, "include_last_offset": True, **table.options}
    found = wb.embedding_bag(table.packed, 2, ids, bounds.astype(np.int32), **options, device=device)
    assert_pooled(found, table.values, ids, bounds, mode=mode, padding_id=-1)


@pytest.mark.parametrize(("bits", "name"), [(2, "2bit"), (4, "4bit"), (8, "byte")])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_agrees_with_fbgemm(bits, name, weighted, device, rng):
    torch = pytest.importorskip("torch")
    packed = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(torch.tensor(rng.random((90, 48), "f4")))
    offsets = torch.tensor(bounds_of([4, 0, 1, 60, 17]))
    ids, weights = torch.tensor(rng.integers(0, 90, 85)), torch.tensor(rng.random(85, "f4")) if weighted else None
    fbgemm = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets")
    expected = fbgemm(packed, ids, offsets, per_sample_weights=weights)
    torch.testing.assert_close(wb.embedding_bag(packed, bits, ids, offsets, weights, device=device), expected)


@pytest.mark.parametrize("columns", [7, 32])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_short_results_are_rounded_from_float32(dtype, columns, device, make_table, rng):
    torch = pytest.importorskip("torch")
    packed, ids = torch.tensor(make_table(30, columns, 8).packed), rng.integers(0, 30, (11, 6))
    expected = wb.embedding_bag(packed, 8, ids, device=device).to(getattr(torch, dtype))
    assert torch.equal(wb.embedding_bag(packed, 8, ids, dtype=dtype, device=device), expected)
    out = torch.empty_like(expected)
    assert wb.embedding_bag(packed, 8, ids, dtype=out.dtype, out=out, device=device) is out
    assert torch.equal(out, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("widths", [(16, 128, 64, 1024, 32), (3, 128, 50, 601, 17), (48,)], ids=str)
def test_many_tables(widths, mode, device, xp, make_table, assert_pooled, rng):
    formats = [(8, "float32"), (4, "float16"), (2, "float16"), (4, "float16"), (8, "float16")]
    parts = [make_table(10 + number, width, *formats[number]) for number, width in enumerate(widths)]
    tables = wb.EmbeddingTables([(part.packed, part.bits, *part.options.values()) for part in parts], device=device)
    assert (len(tables), tables.columns) == (len(widths), widths)
    for bags, longest in ((1, 4), (37, 1), (37, 20), (3, 900)):
        bounds = bounds_of(rng.integers(0, longest + 1, bags * len(parts)))
        owns = [bounds[number * bags : (number + 1) * bags + 1] for number in range(len(parts))]
        ids = np.concatenate([rng.integers(0, 10 + number, own[-1] - own[0]) for number, own in enumerate(owns)])
        weights = rng.standard_normal(len(ids), np.float32) if mode == "sum" else None
        for _ in range(2):  # the second takes the short cut
            given = (None if x is None else xp.asarray(x) for x in (ids, bounds, weights))
            found = tables(*given, mode=mode, check=False)
            for part, own, end in zip(parts, owns, np.cumsum(widths), strict=True):
                assert_pooled(found[:, end - part.values.shape[1] : end], part.values, ids, own, weights, mode)


def test_tables_by_the_hundred_with_bags_of_different_lengths(device, make_table, assert_pooled, rng):
    parts = [make_table(5, 16 << number % 4, 8) for number in range(100)]
    bounds = bounds_of(np.repeat(rng.choice([0, 1, 3, 60], 100), 5))
    ids = rng.integers(0, 5, bounds[-1])
    found = wb.EmbeddingTables([(part.packed, 8) for part in parts], device=device)(ids, bounds)
    columns = np.split(found, np.cumsum([part.values.shape[1] for part in parts[:-1]]), axis=1)
    for number, part in enumerate(parts):
        assert_pooled(columns[number], part.values, ids, bounds[5 * number : 5 * number + 6])


@pytest.mark.sanitize
@pytest.mark.parametrize("widths", [(16,), (100,), (600,), (16, 128, 40, 600, 32)], ids=str)
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_short_bags_that_a_warp_takes_in_turn(widths, bits, device, monkeypatch, make_table, assert_pooled, rng):
    monkeypatch.setattr(plan, "_log_rounds", lambda *_: plan.MOST_LOG_ROUNDS)  # as if the batch filled the card
    parts = [make_table(30, width, bits) for width in widths]
    tables = wb.EmbeddingTables([(part.packed, bits, *part.options.values()) for part in parts], device=device)
    for bags in (3, 301):
        lengths = rng.integers(0, 3, bags * len(parts))
        lengths[[1, -1]] = 40, 1100
        bounds = bounds_of(lengths)
        ids = rng.integers(0, 30, bounds[-1])
        found = np.split(tables(ids, bounds, mode="mean"), np.cumsum(widths[:-1], dtype=int), axis=1)
        for number, part in enumerate(parts):
            assert_pooled(found[number], part.values, ids, bounds[number * bags :][: bags + 1], mode="mean")


@pytest.mark.sanitize
@pytest.mark.parametrize("fills_card", [False, True])
@pytest.mark.parametrize("kind", ["one", "at most one", "one on average"])
@pytest.mark.parametrize("mode", ["weights", "mean", "max"])
def test_bags_of_about_one_id(mode, kind, fills_card, device, monkeypatch, assert_pooled, rng):
    if fills_card:
        monkeypatch.setattr(plan, "_log_rounds", lambda *_: plan.MOST_LOG_ROUNDS)
    entries, values, bags = [], [], 157
    for bits, columns in [(8, 4), (4, 20), (2, 100), (16, 36), (2, 520), (16, 516), (8, 128), (4, 7), (4, 64)]:
        table, options = rng.standard_normal((9, columns)).astype(np.float16), {"layout": "tbe", "device": "cpu"}
        packed = table if bits == 16 else wb.quantize_rowwise(table, bits, **options)
        values.append(table if bits == 16 else wb.dequantize_rowwise(packed, bits, columns=columns, **options))
        entries.append((packed, bits, None, columns))
    lengths = rng.random(bags * 9) < 0.8 if kind == "at most one" else np.ones(bags * 9, int)
    if kind == "one on average":
        lengths[3:6], lengths[140:300], lengths[200], lengths[-bags * 2 - 2 : -bags * 2] = (0, 3, 0), 0, 160, (2, 0)
    bounds = bounds_of(lengths)
    ids = rng.integers(-1, 9, bounds[-1])
    weights = rng.standard_normal(len(ids), np.float32) if mode == "weights" else None
    for count in (7, 9):  # with the eighth table, the results' rows lose their alignment
        tables, end = wb.EmbeddingTables(entries[:count], device, "tbe"), bounds[bags * count]
        options = None if weights is None else weights[:end], mode.replace("weights", "sum"), -1
        found = np.split(tables(ids[:end], bounds[: bags * count + 1], *options), np.cumsum(tables.columns), axis=1)
        for number in range(count):
            own = bounds[number * bags :][: bags + 1]
            assert_pooled(found[number], values[number].astype(np.float64), ids, own, *options)
    found = wb.embedding_bag(values[3], 16, [[1], [9]], mode=options[1], check=False, device=device)
    assert found[0].tolist() == values[3][1].tolist() and np.isnan(found[1]).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [1, 12, 37, 128, 600])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_tbe_rows_padded_or_not(bits, columns, device, xp, make_table, assert_pooled, rng):
    table, bounds = make_table(19, columns, bits, "float16"), bounds_of([3, 0, 1, 70])  # it may end inside a word
    ids, bare = rng.integers(0, 19, bounds[-1]), np.roll(table.packed, 4, axis=1)
    for rows in (bare, np.pad(bare, [(0, 0), (0, -bare.shape[1] % 16)], constant_values=255)):
        found = wb.embedding_bag(xp.asarray(rows), bits, ids, bounds[:-1], layout="tbe", columns=columns, device=device)
        assert_pooled(found, table.values, ids, bounds)


@pytest.mark.sanitize
@pytest.mark.parametrize("columns", [1, 6, 37, 128, 600])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_float16_tables(mode, columns, device, xp, assert_pooled, rng):
    values, bounds = rng.standard_normal((19, columns)).astype(np.float16), bounds_of([3, 0, 1, 1100])
    values[5] = np.inf  # the padding's row
    ids = rng.integers(0, 19, bounds[-1])
    weights = rng.standard_normal(len(ids), np.float32) if mode == "sum" else None
    table, padded = xp.asarray(values), xp.asarray(np.pad(values, [(0, 0), (0, -columns % 8)]).view(np.uint8))
    at_odd_address = xp.asarray(np.pad(values.view(np.uint8), [(0, 0), (1, 0)]))[:, 1:]
    tbe = {"layout": "tbe", "columns": columns}
    for rows, options in ((table, {}), (xp.asfortranarray(table), {}), (at_odd_address, {}), (padded, tbe)):
        found = wb.embedding_bag(rows, 16, ids, bounds[:-1], weights, mode, 5, **options, device=device)
        assert_pooled(found, values.astype(np.float64), ids, bounds, weights, mode, 5)
    assert xp.isnan(wb.embedding_bag(table, 16, [[0, 20]], mode=mode, check=False, device=device)).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["fused", "tbe"])
def test_each_table_has_its_own_mode_and_bits(layout, device, xp, assert_pooled, rng):
    shapes, entries, values = [(16, 24), (4, 64), (8, 20), (16, 6), (2, 48)], [], []
    for bits, columns in shapes:
        table = rng.standard_normal((9, columns)).astype(np.float16)
        packed = table if bits == 16 else wb.quantize_rowwise(table, bits, layout=layout, device="cpu")
        options = {"layout": layout, "columns": columns, "device": "cpu"}
        values.append((table if bits == 16 else wb.dequantize_rowwise(packed, bits, **options)).astype(np.float64))
        entries.append((packed, bits, None, columns))
    tables, bounds = wb.EmbeddingTables(entries, device, layout), bounds_of([2, 0, 300] * 5)
    ids = rng.integers(0, 9, bounds[-1])
    for modes in (["sum", "mean", "max", "max", "mean"], ["mean", "sum", "sum", "mean", "sum"]) * 2:
        found = tables(xp.asarray(ids), xp.asarray(bounds), mode=modes)
        for number, end in enumerate(np.cumsum(tables.columns)):
            own = found[:, end - tables.columns[number] : end]
            assert_pooled(own, values[number], ids, bounds[3 * number :][:4], mode=modes[number])
    copied = pickle.loads(pickle.dumps(tables))
    assert copied(ids, bounds).tolist() == tables(ids, bounds).tolist()


@pytest.mark.large
def test_a_table_of_over_four_gigabytes():
    import cupy as cp

    packed = cp.zeros((2**25, 136), np.uint8)
    packed[-1] = wb.quantize_rowwise(cp.asarray([255.0, *range(127)]))
    for dtype in ("int32", "int64"):
        assert wb.embedding_bag(packed, 8, cp.asarray([[0, 2**25 - 1]], dtype)).tolist() == [[255, *range(127)]]


def test_constant_rows_do_not_drown_small_ones(device, rng, assert_pooled):
    rows = 1e-3 * rng.standard_normal((6, 8)) * (np.arange(6) % 2)[:, None]
    packed = wb.quantize_rowwise(rows, 8, scale_dtype="float16", device="cpu")  # a constant row has the scale 1
    values, ids = wb.dequantize_rowwise(packed, 8, scale_dtype="float16", device="cpu"), np.arange(6)
    found = wb.embedding_bag(packed, 8, ids[None], scale_dtype="float16", device=device)
    assert_pooled(found, values.astype(np.float64), ids, [0, 6])
