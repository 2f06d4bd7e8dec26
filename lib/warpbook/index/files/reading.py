"""Checks a whole file in one of Faiss's formats, and describes it by views of its bytes. See docs/index_files.md."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warpbook.index.files.contents import (
    MAX_SIZE,
    Contents,
    FlatContents,
    Floats,
    Ids,
    IVFContents,
    ProductCoding,
    Run,
    ScalarCoding,
    rows_per_run,
)
from warpbook.index.files.fields import HASHED_MAP, SCALAR_TYPES, Header, Reader
from warpbook.runtime.checks import one_of
from warpbook.runtime.streaming import chunk_slices

Origin: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO

FLAT, IVF, WRAPPERS = (b"IxF2", b"IxFI"), (b"IwFl", b"IwSq", b"IwPQ"), (b"IxMp", b"IxM2", b"IxPT", b"IxRF")
MOST_WRAPPERS = 4  # an id map, unit length, refinement and a rotation
ORTHONORMAL = 1e-3  # how far R Rᵀ may lie from the identity; rounding to float32 leaves about 1e-6


class StoredList(NamedTuple):
    number: int
    codes: NDArray[np.uint8]
    ids: Ids


def read(origin: Origin, name: str | None = None, metric: str | None = None, kind: str | None = None) -> Any:
    """The `Contents` of a file, which must be those of the class named `kind` if that is given.

    `metric` chooses between inner product and cosine, which other programs' files do not tell apart.
    """
    file = Reader(bytes_of(origin), name or name_of(origin))
    contents = _read_index(file, MOST_WRAPPERS)
    file.require(not len(file.rest), f"{len(file.rest):,} bytes follow the end of the index")
    if kind not in (None, kind_of(contents)):
        raise ValueError(f"{file.name} holds an index of class {kind_of(contents)}, not {kind}; load_index opens it")
    if metric is None:
        return contents
    allowed = ("l2",) if contents.metric == "l2" else ("inner_product", "cosine")
    return replace(contents, metric=one_of(metric, f"metric for {file.name}", allowed))


def name_of(origin: Origin) -> str:
    return os.fspath(origin) if isinstance(origin, str | os.PathLike) else "the stored index"


def kind_of(contents: Contents) -> str:
    if isinstance(contents, FlatContents):
        return "FlatIndex"
    return "IVFPQIndex" if isinstance(contents.coding, ProductCoding) else "IVFIndex"


def bytes_of(origin: Any) -> NDArray[np.uint8]:
    if isinstance(origin, str | os.PathLike):
        with Path(origin).expanduser().open("rb") as file:
            if os.fstat(file.fileno()).st_size:
                return np.asarray(np.memmap(file, np.uint8, "r"))
            return np.frombuffer(file.read(), np.uint8)  # an empty file or a pipe, which cannot be mapped
    data = origin.read() if hasattr(origin, "read") else origin
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"path is a {type(origin).__name__}; it must be a path, a binary file or a file's bytes")
    return np.frombuffer(data, np.uint8)


def _read_index(file: Reader, wrappers_left: int) -> Contents:
    tag = file.tag("the index", *FLAT, *IVF, *(WRAPPERS if wrappers_left else ()))
    header = file.header("the header")
    if tag in FLAT:
        rows = file.floats((header.total, header.dim), "the vectors")
        ids = np.arange(len(rows))
        return FlatContents(header.dim, header.metric, ids, lambda: _flat_runs(rows))
    if tag in IVF:
        return read_ivf(file, tag, header)

    def read_inner() -> Contents:
        inner = _read_index(file, wrappers_left - 1)
        file.require(inner.dim == header.dim, f"an index of dimension {header.dim} wraps one of {inner.dim}")
        return inner

    if tag == b"IxPT":
        return _read_transformed(file, header, read_inner)
    return _read_refined(file, read_inner()) if tag == b"IxRF" else _read_id_map(file, read_inner())


def _flat_runs(rows: Floats) -> Iterator[Floats]:
    """Copies, since a file does not align its values."""
    return (np.array(rows[span], np.float32) for span in chunk_slices(len(rows), rows_per_run(4 * rows.shape[1])))


def read_ivf(file: Reader, tag: bytes, header: Header) -> IVFContents:
    dim, total, trained, metric = header
    nlist, nprobe = file.fields("<QQ", "the header")
    file.require(1 <= nlist <= MAX_SIZE, f"it claims {nlist:,} lists")

    file.tag("the coarse quantizer", *FLAT)
    coarse = file.header("the coarse quantizer")
    file.require(coarse.dim == dim, f"the centres have dimension {coarse.dim}, the index {dim}")
    file.require(coarse.total == nlist or not trained, f"it has {coarse.total:,} centres for {nlist:,} lists")
    centres = file.floats((coarse.total, dim), "the centres")

    (direct_map,) = file.fields("B", "the direct map")
    file.require(direct_map <= HASHED_MAP, f"the direct map is of unknown kind {direct_map}")
    file.vector("<i8", "the direct map")
    if direct_map == HASHED_MAP:
        file.vector("V16", "the direct map")

    coding: ScalarCoding | ProductCoding = ScalarCoding("float32")
    by_residual = False
    if tag != b"IwFl":
        coding, by_residual = (_read_product_coding if tag == b"IwPQ" else _read_scalar_coding)(file, header)

    lists = _read_lists(file, nlist, coding.code_size(dim))
    held = sum(len(stored.ids) for stored in lists)
    file.require(held <= total, f"its lists hold {held:,} vectors, and its header says {total:,}")
    file.require(trained or not held, f"it is untrained but holds {held:,} vectors")
    sizes = np.zeros(nlist if trained else 0, np.int64)
    for number, codes, ids in lists:
        sizes[number] = len(ids)
        if isinstance(coding, ScalarCoding) and coding.storage != "int8":
            file.require_finite(codes.reshape(-1).view(coding.storage), f"the vectors of list {number}")
    lowest = min((int(stored.ids.min()) for stored in lists), default=0)
    highest = max((int(stored.ids.max()) for stored in lists), default=-1)
    return IVFContents(
        dim=dim,
        metric=metric,
        nlist=nlist,
        nprobe=max(nprobe, 1),
        coding=coding,
        by_residual=by_residual,
        centres=np.array(centres, np.float32) if trained else None,
        centres_inner_product=coarse.metric != "l2",
        sizes=sizes,
        runs=lambda: _list_runs(lists, rows_per_run(4 * dim)),
        id_range=(lowest, highest),
        direct_map=direct_map,
    )


def _read_product_coding(file: Reader, header: Header) -> tuple[ProductCoding, bool]:
    by_residual, code_size, dim, m, nbits = file.fields("<?QQQQ", "the codebooks")
    file.require(1 <= nbits <= 8, f"its codes have {nbits} bits, and at most 8 are supported")
    file.require(dim == header.dim, f"the codebooks have dimension {dim}, the index {header.dim}")
    file.require(m > 0 and dim % m == 0, f"m = {m} does not divide the dimension {dim}")
    codebooks = file.floats((m, 2**nbits, dim // m), "the codebooks")
    coding = ProductCoding(m, nbits, np.array(codebooks, np.float32) if header.trained else None)
    file.require(code_size == coding.code_size(dim), f"{m} x {nbits} bits are not {code_size} bytes")
    return coding, by_residual


def _read_scalar_coding(file: Reader, header: Header) -> tuple[ScalarCoding, bool]:
    what, storages = "the scalar quantizer", {number: name for name, number in SCALAR_TYPES.items()}
    number, _, _, dim, code_size = file.fields("<iifQQ", what)  # the two skipped say how it was trained
    file.require(number in storages, f"{what} is of type {number}, not 0 (8 bits) or 4 (float16)")
    file.require(dim == header.dim, f"{what} has dimension {dim}, the index {header.dim}")
    coding = ScalarCoding(storages[number])
    if coding.storage == "int8" and header.trained:
        minimum, spread = np.array(file.floats((2, dim), f"{what}'s ranges"), np.float32)
        file.require((spread >= 0).all(), f"{what} has a negative range")
        coding = ScalarCoding("int8", minimum, spread)
    else:
        file.vector("<f4", what)
    again, by_residual = file.fields("<Q?", what)
    file.require(code_size == again == coding.code_size(dim), f"{dim} values of {coding.storage} are not {again} bytes")
    return coding, by_residual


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


def _list_runs(lists: list[StoredList], rows: int) -> Iterator[Run]:
    """Joins short lists and cuts long ones, so that each run but the last has from `rows` to twice as many."""
    pieces: list[tuple[Any, ...]] = []
    count = 0
    for number, codes, ids in lists:
        for span in chunk_slices(len(ids), rows):
            pieces.append((np.full(len(ids[span]), number, np.int32), codes[span], ids[span]))
            count += len(ids[span])
            if count >= rows:
                yield Run(*map(np.concatenate, zip(*pieces, strict=True)))
                pieces, count = [], 0
    if pieces:
        yield Run(*map(np.concatenate, zip(*pieces, strict=True)))


def _read_id_map(file: Reader, inner: Contents) -> Contents:
    """The inner index's ids are places in the map."""
    ids = file.vector("<i8", "the id map")
    _require_row_numbers(file, inner, len(ids), "the id map")
    if isinstance(inner, FlatContents):
        return replace(inner, ids=ids[inner.ids])
    id_range = (int(ids.min()), int(ids.max())) if len(ids) else (0, -1)
    return replace(inner, id_range=id_range, runs=lambda: (run._replace(ids=ids[run.ids]) for run in inner.runs()))


def _read_refined(file: Reader, inner: Contents) -> IVFContents:
    """The inner index's ids are rows of a flat index."""
    base = _product_index(file, inner, "refined")
    file.require(not base.refine, "it is refined twice")
    file.tag("the refining index", *FLAT)
    flat = file.header("the refining index")
    found, wanted = (flat.dim, flat.metric), (base.dim, base.metric)
    file.require(found == wanted, f"the refining index's dimension and metric are {found}, not {wanted}")
    rows = file.floats((flat.total, flat.dim), "the refining vectors")
    _require_row_numbers(file, base, len(rows), "the refining index")
    (factor,) = file.fields("<f", "the refining factor")
    file.require(1 <= factor <= MAX_SIZE, f"its refining factor is {factor}, not a number from 1 on")
    return replace(base, refine=factor, runs=lambda: (run._replace(vectors=rows[run.ids]) for run in base.runs()))


def _read_transformed(file: Reader, header: Header, read_inner: Callable[[], Contents]) -> Contents:
    """A rotation keeps lengths, so it does not matter whether it comes before or after the scaling."""
    (count,) = file.fields("<i", "the transforms")
    file.require(0 <= count <= 2, f"it has {count} transforms; only a rotation and unit length are supported")
    unit_length, matrices = False, []
    for _ in range(count):
        if file.tag("a transform", b"LTra", b"rrot", b"VNrm") == b"VNrm":
            (norm,) = file.fields("<f", "a transform")
            file.require(norm == 2, f"it scales vectors by their {norm}-norm, not by their length")
            unit_length = True
        else:
            (has_bias,) = file.fields("?", "the rotation")
            file.require(not has_bias, "its transform has a bias, so it is no rotation")
            matrices.append(file.vector("<f4", "the rotation"))
            file.vector("<f4", "the rotation")
        before, after, _ = file.fields("<ii?", "a transform")
        file.require(
            before == after == header.dim, f"a transform takes {before} dimensions to {after}; it must keep them"
        )
    contents = read_inner()
    if unit_length:
        file.require(
            contents.metric != "l2", "it has L2 distances between unit vectors; only their cosine is supported"
        )
        contents = replace(contents, metric="cosine")
    for matrix in matrices:
        contents = _rotated(file, _product_index(file, contents, "rotated"), matrix)
    return contents


def _rotated(file: Reader, inner: IVFContents, matrix: Floats) -> IVFContents:
    file.require(not inner.rotate, "it is rotated twice")
    if inner.centres is None:
        return replace(inner, rotate=True)
    file.require(len(matrix) == inner.dim**2, f"the rotation holds {len(matrix):,} values, not {inner.dim**2:,}")
    rotation = np.array(matrix, np.float32).reshape(inner.dim, inner.dim)
    with np.errstate(all="ignore"):
        error = np.abs(rotation @ rotation.T - np.eye(inner.dim, dtype=np.float32)).max()
    file.require(error < ORTHONORMAL, "its transform changes distances, so it is no rotation")

    def turned_back(run: Run) -> Run:
        return run if run.vectors is None else run._replace(vectors=run.vectors @ rotation)

    return replace(inner, rotate=True, rotation=rotation, runs=lambda: map(turned_back, inner.runs()))


def _product_index(file: Reader, inner: Contents, done: str) -> IVFContents:
    if isinstance(inner, IVFContents) and isinstance(inner.coding, ProductCoding):
        return inner
    raise file.refusal(f"it holds a {done} {kind_of(inner)}, and only an IVFPQIndex can be {done}")


def _require_row_numbers(file: Reader, inner: Contents, rows: int, what: str) -> None:
    held = len(inner.ids) if isinstance(inner, FlatContents) else int(inner.sizes.sum())
    file.require(held == rows, f"{what} has {rows:,} entries for {held:,} vectors")
    lowest, highest = inner.id_range
    file.require(lowest >= 0 and highest < rows, f"{what} has no entry for row {lowest if lowest < 0 else highest:,}")
