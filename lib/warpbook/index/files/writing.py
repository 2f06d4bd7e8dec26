"""Writes an index as the Faiss index that gives the same answers. See docs/index_files.md."""

from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from warpbook.index.files.contents import Contents, FlatContents, Floats, Ids, IVFContents, ProductCoding, Run
from warpbook.index.files.fields import ARRAY_MAP, NO_MAP, SCALAR_TYPES, Header, Writer
from warpbook.runtime.memory import require_host_memory


def write(binary: BinaryIO, contents: Contents) -> None:
    """From the outside in: an id map, unit length, refinement, a rotation and the index, each only if needed."""
    file = Writer(binary)
    if isinstance(contents, FlatContents):
        _write_flat_index(file, contents)
    elif contents.refine:
        _write_refined(file, contents)
    elif isinstance(contents.coding, ProductCoding) and not contents.rotate:
        write_ivf(file, contents, contents.metric)  # Faiss programs expect a bare IndexIVFPQ, so cosine is only marked
    else:
        _open_unit_length(file, _header(contents), contents.metric)
        _write_rotated(file, contents)


def _header(contents: Contents) -> Header:
    """That of an index inside the scaling to unit length, where cosine is an inner product."""
    metric = "l2" if contents.metric == "l2" else "inner_product"
    if isinstance(contents, FlatContents):
        return Header(contents.dim, len(contents.ids), True, metric)
    return Header(contents.dim, int(contents.sizes.sum()), contents.centres is not None, metric)


def _write_flat_index(file: Writer, contents: FlatContents) -> None:
    header, mapped = _header(contents), not _are_row_numbers(contents.ids)
    if mapped:
        file.header(b"IxM2", header)
    _open_unit_length(file, header, contents.metric)
    write_flat(file, header, contents.runs())
    if mapped:
        file.vector(contents.ids, "<i8")


def _write_refined(file: Writer, contents: IVFContents) -> None:
    """Faiss finds a kept vector by its id. Ids that are not row numbers give way to such, and go into an id map."""
    header, runs = _header(contents), [run._replace(vectors=None) for run in contents.runs()]
    ids = np.concatenate([np.empty(0, np.int64), *(run.ids for run in runs)])
    kept: Iterable[Floats] = (run.vectors for run in contents.runs() if run.vectors is not None)
    if mapped := not _are_row_numbers(np.sort(ids)):
        file.header(b"IxM2", header)
        starts = np.cumsum([0, *(len(run.ids) for run in runs)])
        runs = [run._replace(ids=np.arange(starts[i], starts[i + 1])) for i, run in enumerate(runs)]
    else:
        require_host_memory((len(ids), contents.dim), np.float32, "putting the kept vectors in order")
        ordered = np.empty((len(ids), contents.dim), np.float32)
        for run, vectors in zip(runs, kept, strict=True):
            ordered[run.ids] = vectors
        kept = np.array_split(ordered, max(1, len(runs)))
    _open_unit_length(file, header, contents.metric)
    file.header(b"IxRF", header)
    _write_rotated(file, replace(contents, runs=lambda: runs))
    write_flat(file, header._replace(trained=True), kept)
    file.fields("<f", contents.refine)
    if mapped:
        file.vector(ids, "<i8")


def _are_row_numbers(ids: Ids) -> bool:
    return np.array_equal(ids, np.arange(len(ids)))


def _open_unit_length(file: Writer, header: Header, metric: str) -> None:
    if metric == "cosine":
        file.header(b"IxPT", header)
        file.fields("<i4sfii?", 1, b"VNrm", 2.0, header.dim, header.dim, True)


def _write_rotated(file: Writer, contents: IVFContents) -> None:
    header = _header(contents)
    if contents.rotate:
        file.header(b"IxPT", header)
        file.fields("<i4s?", 1, b"LTra", False)  # one transform, with no bias
        file.vector(contents.rotation, "<f4")
        file.vector(None, "<f4")
        file.fields("<ii?", header.dim, header.dim, header.trained)
    write_ivf(file, contents, header.metric)


def write_flat(file: Writer, header: Header, runs: Iterable[Floats]) -> None:
    file.header(b"IxF2" if header.metric == "l2" else b"IxFI", header)
    file.fields("<Q", header.total * header.dim)
    for rows in runs:
        file.array(rows, "<f4")


def write_ivf(file: Writer, contents: IVFContents, metric: str) -> None:
    dim, coding, code_size = contents.dim, contents.coding, contents.coding.code_size(contents.dim)
    tag = b"IwPQ" if isinstance(coding, ProductCoding) else b"IwFl" if coding.storage == "float32" else b"IwSq"
    file.header(tag, _header(contents)._replace(metric=metric))
    file.fields("<QQ", contents.nlist, contents.nprobe)
    centres = np.empty((0, dim), np.float32) if contents.centres is None else contents.centres
    write_flat(
        file, Header(dim, len(centres), True, "inner_product" if contents.centres_inner_product else "l2"), [centres]
    )
    _write_direct_map(file, contents)

    if isinstance(coding, ProductCoding):
        file.fields("<?QQQQ", contents.by_residual, code_size, dim, coding.m, coding.nbits)
        file.vector(np.zeros(dim << coding.nbits) if coding.codebooks is None else coding.codebooks, "<f4")
    elif tag == b"IwSq":
        file.fields("<iifQQ", SCALAR_TYPES[coding.storage], 0, 0.0, dim, code_size)
        file.vector(None if coding.minimum is None else np.array([coding.minimum, coding.range]), "<f4")
        file.fields("<Q?", code_size, contents.by_residual)

    filled = np.flatnonzero(contents.sizes)
    dense = len(filled) > contents.nlist // 2  # whichever layout is shorter
    file.fields("<4sQQ4s", b"ilar", contents.nlist, code_size, b"full" if dense else b"sprs")
    file.vector(contents.sizes if dense else np.column_stack([filled, contents.sizes[filled]]), "<u8")
    for run in contents.runs():
        _write_lists(file, run)


def _write_direct_map(file: Writer, contents: IVFContents) -> None:
    """A place is a list's number in the high 32 bits, and the row within that list in the low."""
    file.fields("B", contents.direct_map)
    if contents.direct_map == NO_MAP:
        return file.vector(None, "<i8")
    sizes, ids = contents.sizes, np.concatenate([np.empty(0, np.int64), *(run.ids for run in contents.runs())])
    places = np.repeat((np.arange(len(sizes)) << 32) - (sizes.cumsum() - sizes), sizes) + np.arange(len(ids))
    if contents.direct_map == ARRAY_MAP:
        if not _are_row_numbers(np.sort(ids)):
            raise ValueError("a direct map of the array kind needs the ids 0, 1, 2…; make it a hash table")
        return file.vector(places[np.argsort(ids)], "<i8")
    file.vector(None, "<i8")
    file.fields("<Q", len(ids))
    file.array(np.column_stack([ids, places]), "<i8")


def _write_lists(file: Writer, run: Run) -> None:
    starts = np.flatnonzero(np.diff(run.labels)) + 1
    for codes, ids in zip(np.split(run.codes, starts), np.split(run.ids, starts), strict=True):
        file.array(codes, "u1")
        file.array(ids, "<i8")
