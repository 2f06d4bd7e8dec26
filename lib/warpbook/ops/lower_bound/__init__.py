"""Searching sorted arrays."""

from warpbook.ops.lower_bound.api import SortedIndex, binary_search, lower_bound, upper_bound

__all__ = ["SortedIndex", "binary_search", "lower_bound", "upper_bound"]
