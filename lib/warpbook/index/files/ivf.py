"""Reads and writes the part of a Faiss file that holds an IVF index: its centres, its codec's fields and its lists."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpbook.index.codecs import CODECS, Codec
from warpbook.index.files.contents import MAX_SIZE, Ids, IVFContents, Run, are_row_numbers, rows_per_run
from warpbook.index.files.fields import ARRAY_MAP, HASHED_MAP, NO_MAP, Header, Reader, Writer
from warpbook.index.files.flat import Flat, read_flat, write_flat
from warpbook.runtime.streaming import chunk_slices

TAGS = tuple(dict.fromkeys(tag for kind in CODECS for tag in (kind.tag, *kind.other_tags)))


class StoredList(NamedTuple):
    number: int
    codes: NDArray[np.uint8]
    ids: Ids


def read_ivf(file: Reader, tag: bytes, header: Header) -> IVFContents:
    dim, total, trained, metric = header
    nlist, nprobe = file.fields("<QQ", "the header")
    file.require(1 <= nlist <= MAX_SIZE, f"it claims {nlist:,} lists")

    coarse, (centres,) = read_flat(file, "the coarse quantizer", "the centres")
    file.require(coarse.dim == dim, f"the centres have dimension {coarse.dim}, the index {dim}")
    file.require(coarse.total == nlist or not trained, f"it has {coarse.total:,} centres for {nlist:,} lists")

    (direct_map,) = file.fields("B", "the direct map")
    file.require(direct_map <= HASHED_MAP, f"the direct map is of unknown kind {direct_map}")
    file.vector("<i8", "the direct map")
    if direct_map == HASHED_MAP:
        file.vector("V16", "the direct map")

    kinds = [kind for kind in CODECS if tag in (kind.tag, *kind.other_tags)]
    codec, by_residual = read_codec_class(file, kinds).read(file, header)
    lists = _read_lists(file, nlist, codec.code_size)
    held = sum(len(stored.ids) for stored in lists)
    file.require(held <= total, f"its lists hold {held:,} vectors, and its header says {total:,}")
    file.require(trained or not held, f"it is untrained but holds {held:,} vectors")
    sizes = np.zeros(nlist if trained else 0, np.int64)
    for number, codes, ids in lists:
        sizes[number] = len(ids)
        codec.check(file, codes, f"the vectors of list {number}")
    lowest = min((int(stored.ids.min()) for stored in lists), default=0)
    highest = max((int(stored.ids.max()) for stored in lists), default=-1)
    return IVFContents(
        dim=dim,
        metric=metric,
        nlist=nlist,
        nprobe=max(nprobe, 1),
        codec=codec,
        by_residual=by_residual,
        centres=np.array(centres, np.float32) if trained else None,
        centres_inner_product=coarse.metric != "l2",
        sizes=sizes,
        runs=lambda: list_runs(lists, dim),
        id_range=(lowest, highest),
        direct_map=direct_map,
    )


def read_codec_class(file: Reader, with_the_tag: list[type[Codec]]) -> type[Codec]:
    kinds = {kind.subtype: kind for kind in with_the_tag}
    subtype = None if None in kinds else file.fields("<i", "the codes' type")[0]
    known = " or ".join(f"{number} ({kind.storage})" for number, kind in kinds.items())
    file.require(subtype in kinds, f"its codes are of type {subtype}, not {known}")
    return kinds[subtype]


def _read_lists(file: Reader, nlist: int, code_size: int) -> list[StoredList]:
    file.tag("the list storage", b"ilar")
    found, wanted = file.fields("<QQ", "the list storage"), (nlist, code_size)
    file.require(found == wanted, f"the lists' count and code size are {found}, not {wanted}")
    layout = file.tag("the layout of the list sizes", b"full", b"sprs")
    sizes = file.vector("<u8", "the list sizes")
    if layout == b"full":
        file.require(len(sizes) == nlist, f"{len(sizes):,} sizes for {nlist:,} lists")
        numbers = np.arange(nlist, dtype=np.uint64)
    else:
        file.require(len(sizes) % 2 == 0, "the list sizes do not come in pairs")
        numbers, sizes = sizes[::2], sizes[1::2]
        in_order = (numbers[:-1] < numbers[1:]).all() and (numbers < nlist).all()
        file.require(in_order, f"the list numbers do not ascend from 0 to {nlist - 1:,}")
    lists = []
    for number, size in zip(numbers[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True):
        codes = file.array("u1", size * code_size, f"list {number}").reshape(size, -1)
        lists.append(StoredList(number, codes, file.array("<i8", size, f"list {number}")))
    return lists


def list_runs(lists: list[StoredList], dim: int) -> Iterator[Run]:
    """Joins short lists and cuts long ones, so that each run but the last has one to two times the usual rows."""
    pieces: list[tuple[Any, ...]] = []
    rows, count = rows_per_run(4 * dim), 0
    for number, codes, ids in lists:
        for span in chunk_slices(len(ids), rows):
            pieces.append((np.full(len(ids[span]), number, np.int32), codes[span], ids[span]))
            count += len(ids[span])
            if count >= rows:
                yield Run(*map(np.concatenate, zip(*pieces, strict=True)))
                pieces, count = [], 0
    if pieces:
        yield Run(*map(np.concatenate, zip(*pieces, strict=True)))


def write_ivf(file: Writer, contents: IVFContents) -> None:
    dim, codec = contents.dim, contents.codec
    file.header(codec.tag, contents.header)
    file.fields("<QQ", contents.nlist, contents.nprobe)
    centres = np.empty((0, dim), np.float32) if contents.centres is None else contents.centres
    metric = "inner_product" if contents.centres_inner_product else "l2"
    write_flat(file, Flat(Header(dim, len(centres), True, metric), [centres]))
    _write_direct_map(file, contents)

    if codec.subtype is not None:
        file.fields("<i", codec.subtype)
    codec.write(file, contents.by_residual)

    filled = np.flatnonzero(contents.sizes)
    dense = len(filled) > contents.nlist // 2  # whichever layout is shorter
    file.fields("<4sQQ4s", b"ilar", contents.nlist, codec.code_size, b"full" if dense else b"sprs")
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
        if not are_row_numbers(np.sort(ids)):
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
