"""CuPy, imported at its first use, so that every module of warpbook loads on a machine without it."""

from importlib import import_module
from typing import Any


class _CuPy:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # doctest, pydoc and pickle probe every global for these
            raise AttributeError(name)
        self.__dict__[name] = value = getattr(import_module("cupy"), name)
        return value


cp = _CuPy()
