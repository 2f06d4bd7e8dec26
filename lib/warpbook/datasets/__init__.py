"""Vector files in, and synthetic data."""

from warpbook.datasets.files import iter_vectors, matrix_names, read_vectors, stored_metric
from warpbook.datasets.synthetic import blobs

__all__ = ["blobs", "iter_vectors", "matrix_names", "read_vectors", "stored_metric"]
