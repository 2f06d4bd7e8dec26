"""GPU primitives: exact neighbours, vector indexes, quantized tables, sorted search and GEMM."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from warpbook import released
from warpbook.datasets import iter_vectors, read_vectors

__version__ = "0.1.0"

__all__ = ["iter_vectors", "read_vectors"]

for _part in (
    "ops.gemm",
    "ops.knn",
    "ops.kmeans",
    "ops.quantize",
    "ops.bags",
    "ops.lower_bound",
    "index",
    "index.sorted",
):
    if find_spec(f"warpbook.{_part}"):
        _module = import_module(f"warpbook.{_part}")
        globals().update({_name: getattr(_module, _name) for _name in _module.__all__})
        __all__ += _module.__all__

released.publish(globals())
released.keep_old_paths(globals())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
