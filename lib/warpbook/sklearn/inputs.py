"""Checks an estimator's input as scikit-learn does."""

from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from warpbook.runtime.arrays import Array, ArrayLike


def training_rows(estimator: Any, x: ArrayLike) -> Array:
    """Dense, finite floats. The estimator remembers their number of columns, and any column names."""
    return validate_data(estimator, x, dtype=[np.float64, np.float32])


def later_rows(estimator: Any, x: ArrayLike) -> Array:
    """The same, with the columns that the estimator was fitted on."""
    check_is_fitted(estimator)
    return validate_data(estimator, x, dtype=[np.float64, np.float32], reset=False)
