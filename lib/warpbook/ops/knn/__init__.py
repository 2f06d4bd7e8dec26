"""Exact nearest neighbours."""

from warpbook.ops.knn.api import knn, rerank

__all__ = ["knn", "rerank"]
