"""Five GPU primitives: exact neighbours, an IVF-PQ index, row-wise quantization, sorted search and GEMM."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "ops.knn": ("knn", "FlatIndex", "rerank"),
    "ops.kmeans": ("kmeans",),
    "ops.ivfpq": ("IVFPQIndex",),
    "ops.quantize": ("quantize_rowwise", "dequantize_rowwise"),
    "ops.lower_bound": ("lower_bound", "upper_bound", "binary_search", "SortedIndex"),
    "ops.gemm": ("gemm", "GemmPlan", "Geometry"),
    "datasets": ("read_vectors", "iter_vectors"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(import_module(f"warpbook.{module}"), name)
            return globals()[name]
    raise AttributeError(name)
