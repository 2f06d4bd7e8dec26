"""Vector files in, and synthetic data."""

from warpbook.datasets.files import iter_vectors, read_vectors
from warpbook.datasets.source import Source
from warpbook.datasets.synthetic import blobs

__all__ = ["Source", "blobs", "iter_vectors", "read_vectors"]
