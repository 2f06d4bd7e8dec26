"""Keeps alive the module paths that earlier releases put into users' pickles and copied notebooks.

New pickles name only public paths, so this table grows only when something that a release stored has to move.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

# Each module that is gone, and the one that now answers for its names.
MOVED = {
    "ops.gemm.calls": "",
    "ops.knn.calls": "",
    "ops.knn.flat": "",
    "ops.knn.filtered": "ops.knn.nominating",  # in a FlatIndex that was pickled on a GPU
    "ops.ivfpq": "",
    "ops.ivfpq.index": "",
    "cluster.calls": "cluster",
    **{f"bench.{name}": "bench" for name in ("arrays", "cases", "data", "plots", "session", "style", "suite")},
    "bench.gemm": "bench.peers.gemm",
    "bench.ivfpq": "bench.peers.ivfpq",
    "bench.knn": "bench.peers.knn",
    "bench.lower_bound": "bench.peers.lower_bound",
}
# Each public class that has left a module which still exists.
LEFT = {"GemmPlan": "ops.gemm.plan", "SortedIndex": "ops.lower_bound.api"}


class _Forwarder(Loader):
    """Python asks this last, after it has found no file for a module."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "warpbook" and old in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        new = import_module(f"warpbook.{MOVED[module.__name__.partition('.')[2]]}".rstrip("."))
        vars(module).update({name: value for name, value in vars(new).items() if not name.startswith("__")})


def keep_old_paths(public: dict[str, Any]) -> None:
    sys.meta_path.append(_Forwarder())
    for name, module in LEFT.items():
        setattr(import_module(f"warpbook.{module}"), name, public[name])


def publish(namespace: dict[str, Any]) -> None:
    """Makes pickles and `help()` name everything in a package's `__all__` by that package."""
    for name in namespace["__all__"]:
        if isinstance(namespace[name], type | FunctionType):
            namespace[name].__module__ = namespace["__name__"]
