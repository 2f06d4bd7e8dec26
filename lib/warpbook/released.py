"""Keeps pickles opening: new ones name only public paths, and those of earlier releases are migrated here."""

import sys
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

import numpy as np


class _Discarded:
    """Takes the place of something in an old pickle that is worked out again when its owner is loaded."""

    def __new__(cls, *fields: Any) -> "_Discarded":
        return super().__new__(cls)


# By public package: each private module that a release's pickles name, and the names that they look up in it. A name
# that the package exports leads there. The others are caches, and lead to `_Discarded`.
OLD_PATHS = {
    "warpbook": {
        "datasets.files": ["iter_vectors", "read_vectors"],
        "index.files.contents": ["ProductCoding"],
        "ops.gemm.geometry": ["Geometry", "Matrix", "Product"],
        "ops.gemm.plan": ["GemmPlan"],
        "ops.ivfpq.index": ["IVFPQIndex"],
        "ops.kmeans": ["kmeans"],
        "ops.knn.filtered": ["Packed"],
        "ops.knn.flat": ["FlatIndex"],
        "ops.lower_bound.api": ["SortedIndex", "binary_search", "lower_bound", "upper_bound"],
        "ops.quantize.api": ["dequantize_rowwise", "quantize_rowwise"],
        "runtime.devices": ["Card"],
    },
    "warpbook.cluster": {"sharded": ["ShardedIVFPQIndex"]},
    "warpbook.faiss": {"conventions": ["Objects", "Vector"], "ivf": ["InvertedLists", "ProductQuantizer"]},
}


def publish(namespace: dict[str, Any]) -> None:
    """Makes pickles and `help()` name everything in a package's `__all__` by that package, and restores its old paths.

    Python imports a package before any module in it, so the old paths are there before a pickle can ask for them.
    """
    package, public = namespace["__name__"], {name: namespace[name] for name in namespace["__all__"]}
    for value in public.values():
        if isinstance(value, type | FunctionType):
            value.__module__ = package
    for path, names in OLD_PATHS.get(package, {}).items():
        for name in names:
            vars(_module(f"{package}.{path}")).setdefault(name, public.get(name, _Discarded))


def _module(name: str) -> ModuleType:
    """The module, or an empty one if it no longer exists."""
    try:
        return import_module(name)
    except ModuleNotFoundError:
        _module(name.rpartition(".")[0])
        return sys.modules.setdefault(name, ModuleType(name))


def index_state(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled index's state in today's form."""
    if "_segments" in state:  # the first release pickled a FlatIndex's attributes
        chunks = [rows for rows, _ in state["_segments"]]
        ids = np.arange(sum(map(len, chunks)))
        return {"dim": state["_dim"], "metric": state["_metric"], "chunks": chunks, "ids": ids, "settings": {}}
    if "next_id" in state:  # from before files had a trailer for these
        return state | {"settings": {name: state[name] for name in ("next_id", "id_storage") if name in state}}
    return state
