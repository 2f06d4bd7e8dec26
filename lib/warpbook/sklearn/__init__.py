"""scikit-learn's estimators for clusters and neighbours. Needs the extra `sklearn`. See docs/sklearn.md."""

from warpbook import released
from warpbook.sklearn.clusters import KMeans
from warpbook.sklearn.neighbours import KNeighborsTransformer, NearestNeighbors

__all__ = ["KMeans", "KNeighborsTransformer", "NearestNeighbors"]

released.publish(globals())
