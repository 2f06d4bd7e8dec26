"""Pooled lookups straight from row-wise quantized tables."""

from warpbook.ops.bags.api import embedding_bag
from warpbook.ops.bags.tables import EmbeddingTables

__all__ = ["EmbeddingTables", "embedding_bag"]
