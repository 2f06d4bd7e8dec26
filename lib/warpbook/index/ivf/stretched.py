"""Puts 8-bit rows with a stretch of their own into a file, although Faiss's formats have one range for all rows.

Faiss's part then holds every row as float32, so that it gives the same answers. But a large file does not grow fivefold
for the sake of a few rows: it holds those clipped, as Faiss would have stored them. The trailer has the true code of
each row that Faiss's part does not.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from warpbook.index.codecs.scalar import Int8
from warpbook.index.files.contents import IVFContents, Run, ScalarCoding, rows_per_run
from warpbook.index.ivf.lists import Lists, beside
from warpbook.runtime.arrays import Array, to_host
from warpbook.runtime.streaming import chunk_slices

MILD_STRETCH = 1.2  # clipping such a row seldom changes its neighbours
MOST_SPOILT = 0.01  # of the rows
SMALL_BYTES = 16 << 20  # of codes
NO_STRETCH = np.ones(1, np.float32).view(np.uint8)


def for_file(contents: IVFContents, codec: Int8, lists: Lists) -> IVFContents:
    """`contents` has whole codes, tails included."""
    coding, slots = codec.coding, lists.slots(lists.dead)
    stretches = to_host(lists.codes.tails_at(slots)).view(np.float32)

    def codes_of(slots: Array) -> Iterator[Array]:
        for part in chunk_slices(len(slots), rows_per_run(codec.code_size)):
            yield to_host(lists.codes.rows_at(slots[part])).ravel()

    rows, is_large = np.flatnonzero(stretches != 1), len(slots) * codec.code_size > SMALL_BYTES
    if not len(rows) or (is_large and np.mean(stretches > MILD_STRETCH) <= MOST_SPOILT):
        sections = {"stretched rows": [rows], "int8 codes": codes_of(slots[beside(rows, slots)])} if len(rows) else {}
        return replace(
            contents, runs=lambda: map(_clipped, contents.runs()), sections={**contents.sections, **sections}
        )

    on_host = Int8(to_host(codec.origins), coding.minimum, coding.range)

    def decoded(run: Run) -> Array:
        return on_host.decode(run.codes, run.labels).view(np.uint8)

    sections = {"int8 ranges": [np.array([coding.minimum, coding.range]).ravel()], "int8 codes": codes_of(slots)}
    return replace(
        contents,
        coding=ScalarCoding("float32"),
        by_residual=False,
        runs=lambda: (run._replace(codes=decoded(run)) for run in contents.runs()),
        settings={**contents.settings, "by_residual": contents.by_residual},
        sections={**contents.sections, **sections},
    )


def _clipped(run: Run) -> Run:
    values, stretches = run.codes[:, :-4].copy(), run.codes[:, -4:].copy().view(np.float32)
    far = stretches[:, 0] != 1
    values[far] = np.rint((values[far] - np.float32(128)) * stretches[far] + 128).clip(0, 255)
    return run._replace(codes=values)


def from_file(contents: IVFContents) -> IVFContents:
    """The reverse. Any other index's contents stay as they are."""
    dim, sections = contents.dim, contents.sections
    if "int8 ranges" in sections:
        minimum, range = np.concatenate([*sections["int8 ranges"]]).reshape(2, dim)
        coding, by_residual = ScalarCoding("int8", minimum, range), contents.settings["by_residual"]
        contents, rows = replace(contents, coding=coding, by_residual=by_residual), np.arange(contents.sizes.sum())
    elif isinstance(contents.coding, ScalarCoding) and contents.coding.storage == "int8":
        rows = np.concatenate([np.empty(0, np.int64), *sections.get("stretched rows", ())])
    else:
        return contents
    true_codes = np.concatenate([np.empty(0, np.uint8), *sections.get("int8 codes", ())]).reshape(len(rows), dim + 4)

    def runs() -> Iterator[Run]:
        first = 0
        for run in contents.runs():
            codes = np.empty((len(run.ids), dim + 4), np.uint8)
            codes[:, :dim], codes[:, dim:] = run.codes[:, :dim], NO_STRETCH
            own = slice(*rows.searchsorted([first, first + len(codes)]))
            codes[rows[own] - first] = true_codes[own]
            first += len(codes)
            yield run._replace(codes=codes)

    return replace(contents, runs=runs)
