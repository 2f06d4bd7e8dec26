"""Things with state: the indexes."""

from warpbook.index.flat import FlatIndex
from warpbook.index.ivf.api import IVFIndex, IVFPQIndex

__all__ = ["FlatIndex", "IVFIndex", "IVFPQIndex"]
