"""Plots, pages and comparisons, from what the harness recorded."""

from warpbook.bench.report.page import Report

__all__ = ["Report"]
