"""Pooled lookups straight from row-wise quantized tables."""

from warpbook.ops.bags.api import embedding_bag
from warpbook.ops.bags.arguments import MODES
from warpbook.ops.bags.tables import EmbeddingTables

__all__ = ["MODES", "EmbeddingTables", "embedding_bag"]
