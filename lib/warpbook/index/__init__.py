"""Things with state: the indexes."""

from warpbook.index.building import build_index
from warpbook.index.flat import FlatIndex
from warpbook.index.ivf.api import IVFIndex, IVFPQIndex
from warpbook.index.loading import load_index

__all__ = ["FlatIndex", "IVFIndex", "IVFPQIndex", "build_index", "load_index"]
