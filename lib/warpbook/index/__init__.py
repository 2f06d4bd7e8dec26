"""Things with state: the indexes."""

from warpbook.index.flat import FlatIndex
from warpbook.index.ivf.api import IVFPQIndex

__all__ = ["FlatIndex", "IVFPQIndex"]
