"""k-means clustering. Its parts also train and fill the inverted indexes."""

from warpbook.ops.kmeans.api import kmeans

__all__ = ["kmeans"]
