"""GPU primitives: exact neighbours, vector indexes, quantized tables, sorted search and GEMM."""

from warpbook import released
from warpbook.datasets import iter_vectors, read_vectors
from warpbook.index import FlatIndex, IVFIndex, IVFPQIndex, build_index, load_index
from warpbook.index.graph import knn_graph
from warpbook.index.sorted import SortedIndex
from warpbook.ops.bags import EmbeddingTables, embedding_bag
from warpbook.ops.gemm import GemmPlan, Geometry, gemm
from warpbook.ops.kmeans import kmeans
from warpbook.ops.knn import knn, range_search, rerank
from warpbook.ops.lower_bound import binary_search, lower_bound, searchsorted, upper_bound
from warpbook.ops.quantize import dequantize_rowwise, quantize_rowwise
from warpbook.search.filters import IdSet

__version__ = "0.1.0"

__all__ = [
    "EmbeddingTables",
    "FlatIndex",
    "GemmPlan",
    "Geometry",
    "IVFIndex",
    "IVFPQIndex",
    "IdSet",
    "SortedIndex",
    "binary_search",
    "build_index",
    "dequantize_rowwise",
    "embedding_bag",
    "gemm",
    "iter_vectors",
    "kmeans",
    "knn",
    "knn_graph",
    "load_index",
    "lower_bound",
    "quantize_rowwise",
    "range_search",
    "read_vectors",
    "rerank",
    "searchsorted",
    "upper_bound",
]

released.publish(globals())
