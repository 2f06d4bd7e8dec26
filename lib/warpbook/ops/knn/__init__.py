"""Exact nearest neighbours. `merge` and `padding` are for the rest of warpbook, and are not public."""

from warpbook.ops.knn.calls import knn, merge, rerank
from warpbook.ops.knn.flat import FlatIndex
from warpbook.ops.knn.vectors import padding

__all__ = ["FlatIndex", "knn", "merge", "padding", "rerank"]
