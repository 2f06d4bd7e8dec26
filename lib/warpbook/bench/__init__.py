"""Checks implementations, times them beside each other and plots them. See docs/benchmarking.md."""

from warpbook.bench.arrays import to_numpy
from warpbook.bench.cases import Skip, Work, Wrong, grid
from warpbook.bench.data import VectorFile, load_vectors, read_data
from warpbook.bench.plots import show, subplots
from warpbook.bench.session import start
from warpbook.bench.style import colour
from warpbook.bench.suite import Suite

__all__ = [
    "Skip",
    "Suite",
    "VectorFile",
    "Work",
    "Wrong",
    "colour",
    "grid",
    "load_vectors",
    "read_data",
    "show",
    "start",
    "subplots",
    "to_numpy",
]
