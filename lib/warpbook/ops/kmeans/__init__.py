"""k-means clustering. Its parts also train and fill the inverted indexes."""

from warpbook.ops.kmeans.api import best_clustering, kmeans, steps_for
from warpbook.ops.kmeans.gpu import compile_training
from warpbook.ops.kmeans.gpu_nearest import card_of
from warpbook.ops.kmeans.sampling import ROWS_PER_CENTRE, sample, sample_rows
from warpbook.ops.kmeans.steps import Centres

__all__ = [
    "ROWS_PER_CENTRE",
    "Centres",
    "best_clustering",
    "card_of",
    "compile_training",
    "kmeans",
    "sample",
    "sample_rows",
    "steps_for",
]
