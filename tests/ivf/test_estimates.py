"""On the CPU a query rules rows out by float32 estimates, so each must lie within the slack that its codec states."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from warpbook.index.codecs import STORAGES, ProductCodec

LISTS, ROWS = 3, 32


def codec_and_codes(kind, random, origins, spread, middle):
    dim = origins.shape[1]
    if kind == "product":
        codebooks = (middle + spread * random.standard_normal((dim, 256, 1))).astype(np.float32)
        codec = ProductCodec(dim, dim, 8, codebooks).around(origins)
        return codec, random.integers(0, 256, (LISTS, ROWS, dim), np.uint8)
    if kind == "int8":
        ranges = (spread * random.uniform(0, 8, dim) * (random.random(dim) < 0.9)).astype(np.float32)
        codec = STORAGES[kind](dim, (middle - ranges / 2).astype(np.float32), ranges).around(origins)
        stretches = random.choice(np.float32([1, 1, 1.25, 96]), (LISTS, ROWS, 1)).view(np.uint8)
        return codec, np.dstack([random.integers(0, 256, (LISTS, ROWS, dim), np.uint8), stretches])
    codec, residuals = STORAGES[kind](dim).around(origins), middle + spread * random.standard_normal((LISTS, ROWS, dim))
    if kind == "float16":
        return codec, residuals.clip(-6e4, 6e4).astype(np.float16).view(np.uint8)
    return codec, (origins[:, None] + residuals).astype(np.float32).view(np.uint8)


@pytest.mark.parametrize("inner_product", [False, True])
@pytest.mark.parametrize("kind", ["float32", "float16", "int8", "product"])
@settings(max_examples=200)
@given(
    seed=st.integers(0, 2**32),
    dim=st.sampled_from([1, 2, 7, 100]),
    exponent=st.sampled_from([-42, -30, -22, -21, -20, -9, 0, 9, 17, 18, 25]),
    apart=st.sampled_from([0, 1, 1e3, 1e6]),
    middle=st.sampled_from([0, 1, 1e3, 1e6]),
    distance=st.sampled_from([0, 1e-3, 1, 1e6]),
)
@example(seed=0, dim=1, exponent=-42, apart=0, middle=0, distance=0)  # squares underflow
@example(seed=901, dim=2, exponent=17, apart=0, middle=0, distance=1e6)  # products overflow
def test_true_scores_lie_within_the_slack(kind, inner_product, seed, dim, exponent, apart, middle, distance):
    random, spread, labels = np.random.default_rng(seed), 10.0**exponent, np.arange(LISTS)
    origins = (apart * spread * random.standard_normal((LISTS, dim))).astype(np.float32)
    codec, codes = codec_and_codes(kind, random, origins, spread, middle * spread)
    residuals = codec.residuals(codes.reshape(LISTS * ROWS, -1), labels.repeat(ROWS), np.float64)
    residuals = residuals.reshape(LISTS, ROWS, dim)
    rows = origins[:, None] + residuals
    query = (rows[0, 0] + distance * spread * random.standard_normal(dim)).astype(np.float32)
    differences = query.astype(np.float64) - origins[:, None] - residuals

    with np.errstate(all="ignore"):
        true = (-rows @ query if inner_product else np.square(differences).sum(axis=2)).astype(np.float32)
        scores, slack = codec.estimate(codes, labels, query, inner_product)
        assert not ((true < scores - slack) | (true > scores + slack)).any()
    if abs(exponent) < 10:  # further out it may overflow, which rules out nothing
        longest = np.linalg.norm(origins, axis=1).max() + np.linalg.norm(residuals, axis=2).max()
        assert (slack <= 1e-3 * (longest + np.linalg.norm(query) + spread) ** 2).all()
