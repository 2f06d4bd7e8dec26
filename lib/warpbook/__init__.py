"""Five GPU primitives: exact neighbours, an IVF-PQ index, row-wise quantization, sorted search and GEMM."""

from warpbook.datasets import iter_vectors, read_vectors
from warpbook.ops.gemm import GemmPlan, Geometry, gemm
from warpbook.ops.ivfpq import IVFPQIndex
from warpbook.ops.kmeans import kmeans
from warpbook.ops.knn import FlatIndex, knn, rerank
from warpbook.ops.lower_bound import SortedIndex, binary_search, lower_bound, upper_bound
from warpbook.ops.quantize import dequantize_rowwise, quantize_rowwise

__version__ = "0.1.0"

__all__ = [
    "FlatIndex",
    "GemmPlan",
    "Geometry",
    "IVFPQIndex",
    "SortedIndex",
    "binary_search",
    "dequantize_rowwise",
    "gemm",
    "iter_vectors",
    "kmeans",
    "knn",
    "lower_bound",
    "quantize_rowwise",
    "read_vectors",
    "rerank",
    "upper_bound",
]
