"""An inverted-file index of product-quantized vectors, which shares its files with Faiss."""

from warpbook.ops.ivfpq.index import IVFPQIndex

__all__ = ["IVFPQIndex"]
