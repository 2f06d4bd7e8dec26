"""Vector files in, and synthetic data."""

from warpbook.datasets.synthetic import blobs

__all__ = ["blobs"]
