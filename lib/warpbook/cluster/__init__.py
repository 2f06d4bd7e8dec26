"""The primitives over a Dask array, on the caller's own `dask.distributed` cluster. Needs the extra `dask`."""

from warpbook import released
from warpbook.cluster.api import knn, quantize_rowwise
from warpbook.cluster.clustering import kmeans
from warpbook.cluster.sharded import ShardedIVFIndex, ShardedIVFPQIndex

__all__ = ["ShardedIVFIndex", "ShardedIVFPQIndex", "kmeans", "knn", "quantize_rowwise"]

released.publish(globals())
