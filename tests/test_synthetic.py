"""Each hard kind of vectors has the trait that it is named for."""

import numpy as np
import pytest

from warpbook.datasets.synthetic import VECTOR_KINDS, hard_vectors


def nearest_other(x):
    return np.sort(np.linalg.norm(x[:, None] - x, axis=2), axis=1)[:, 1]


TRAITS = {
    "clusters": lambda x: 1.1 < x.std() < 1.35,
    "cone": lambda x: (x @ x.T).min() > 0.95,
    "massive_columns": lambda x: np.abs(x[:, :2]).min() > 20 * np.abs(x[:, 2:]).max(),
    "one_hot": lambda x: set(x.ravel()) == {0, 1} and x.sum(axis=1).max() == 3,
    "near_duplicates": lambda x: 0.2 < (nearest_other(x) < 0.03).mean() < 0.4,
    "zero_rows": lambda x: 0.1 < (~x.any(axis=1)).mean() < 0.3,
    "tight": lambda x: nearest_other(x).max() < 0.2 < x.std(),
    "far": lambda x: x.min() > 990,
    "places": lambda x: np.median(nearest_other(x)) < 1 < 30 < x.std(),
}


@pytest.mark.parametrize("kind", VECTOR_KINDS)
def test_a_kind_has_its_trait_and_depends_on_the_seed_alone(kind):
    x, again, other = (hard_vectors(kind, 300, 64, seed=seed) for seed in (1, 1, 2))
    assert (x.shape, x.dtype) == ((300, 64), np.float32)
    assert TRAITS[kind](x)
    assert x.tobytes() == again.tobytes() != other.tobytes()


def test_an_unknown_kind_is_named():
    with pytest.raises(ValueError, match="kind is 'easy'; it must be one of 'clusters'"):
        hard_vectors("easy", 3, 3)
