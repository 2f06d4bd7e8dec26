"""Searching sorted arrays."""

from warpbook.ops.lower_bound.api import binary_search, lower_bound, searchsorted, upper_bound

__all__ = ["binary_search", "lower_bound", "searchsorted", "upper_bound"]
