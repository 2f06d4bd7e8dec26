"""Launches the measuring of rows that each query has listed, which for `refine` may first have to leave the host."""

from typing import NamedTuple

import numpy as np

from warpbook.index.ivf import plan
from warpbook.index.ivf.engine import SearchView
from warpbook.index.ivf.fetching import fetched_once
from warpbook.index.ivf.rounds import best_rows
from warpbook.index.ivf.scanning import Scanner
from warpbook.index.ivf.structs import SHORTLISTS, Shortlists, codes_of
from warpbook.runtime.arrays import Array
from warpbook.runtime.kernels import WARP, kernel
from warpbook.runtime.workspace import Workspace
from warpbook.search.filters import DeviceFilter
from warpbook.search.vectors import Found


class Rescoring(NamedTuple):
    """The arguments of `Engine.rescore`, and what the engine has prepared for them."""

    view: SearchView
    scanner: Scanner
    filter: DeviceFilter
    misses: float = 0

    def launch(
        self, workspace: Workspace, queries: Array, listed: Found, out: Found, alarm: int | None = None
    ) -> Array | None:
        """The queries are turned and padded. With `misses` it gives `growths`, and sets the `alarm` if any is not 0."""
        (view, scanner, filter, misses), (by_codes, slots), places = self, listed, None
        scanner = scanner._replace(hidden=None)  # no hidden row is listed, and a recording would outlive the mask
        card, count, length = scanner.card, len(queries), slots.shape[1]
        if view.vectors.host_rows is not None:
            (pool, places), prepared = fetched_once(card, workspace, view.vectors, slots), scanner.prepared
            codes = codes_of(pool, prepared.origins, prepared.tables, view.quantizer.inner_product)
            scanner = scanner._replace(codes=codes)
        best, shared = best_rows(workspace, view, out, max(1, min(length, out[1].shape[1])))
        lists = Shortlists(
            slots=slots,
            places=places,
            by_codes=by_codes if misses else None,
            growths=workspace.empty((count,), np.uint8) if misses else None,
            alarm=alarm,
            length=length,
            step=length * (len(slots) == count),
            misses=misses,
        )
        team = WARP if count > 16 * card.sm_count else plan.COLLECTED  # most of a shortlist is padding
        rescore = kernel(card, SHORTLISTS, f"rescore_shortlist<{scanner.codec.c_name}, {team}>")
        workspace.launch(rescore, count, scanner.describe(queries), filter, best, lists, shared=shared)
        return lists.growths
