"""Searching sorted arrays."""

from warpbook.ops.lower_bound.api import binary_search, lower_bound, searchsorted, upper_bound
from warpbook.ops.lower_bound.cpu import Question
from warpbook.ops.lower_bound.haystack import Haystack
from warpbook.ops.lower_bound.search import NeedleSearch

__all__ = ["Haystack", "NeedleSearch", "Question", "binary_search", "lower_bound", "searchsorted", "upper_bound"]
