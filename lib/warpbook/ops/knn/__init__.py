"""Exact nearest neighbours."""

from warpbook.ops.knn.api import knn, knn_graph, range_search, rerank
from warpbook.ops.knn.filters import IdSet

__all__ = ["IdSet", "knn", "knn_graph", "range_search", "rerank"]
