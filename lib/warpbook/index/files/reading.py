"""Opens a file, and flattens its nested indexes into the contents of one of ours, as views of its bytes."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warpbook.index.files import row_types, tree
from warpbook.index.files.contents import Contents, FlatContents, Floats, IVFContents, Run, Trailer, rows_per_run
from warpbook.index.files.fields import Reader
from warpbook.index.files.flat import Flat
from warpbook.index.files.open_file import FileRows, OpenFile
from warpbook.index.files.tree import IdMap, Linear, Node, Refined, Transform, Transformed
from warpbook.index.files.unlisted import Unlisted
from warpbook.runtime.checks import one_of
from warpbook.runtime.streaming import chunk_slices

Origin: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO

ORTHONORMAL = 1e-3  # how far R Rᵀ may lie from the identity; rounding to float32 leaves about 1e-6


def read(origin: Origin, name: str | None = None, metric: str | None = None, kind: str | None = None) -> Any:
    """The `Contents` of a file, which must be those of the class named `kind` if that is given.

    `metric` chooses between inner product and cosine, which other programs' files do not tell apart.
    """
    file = Reader(bytes_of(origin), name or name_of(origin))
    return _contents(file, *_parsed(file), metric, kind)


def read_leaving_rows(opened: OpenFile, whole: NDArray[np.uint8], metric: str | None) -> Any:
    """As `read`, from the file's map. Any full rows become `rows_in_file`, with their numbers in the runs."""
    file, exact = Reader(whole, opened.name), list[Floats]()

    def numbered(node: Node, is_rotated: bool) -> Node:
        if isinstance(node, Refined):
            file.require(not is_rotated, "its full rows are rotated, so they cannot stay there; load and save it first")
            exact.extend(node.exact.runs)
            numbers: Any = np.arange(node.exact.header.total, dtype=np.uint32)[:, None]
            return node._replace(exact=node.exact._replace(runs=[numbers]))
        if isinstance(node, IdMap | Transformed):
            rotates = isinstance(node, Transformed) and any(isinstance(step, Linear) for step in node.transforms)
            return node._replace(inner=numbered(node.inner, is_rotated or rotates))
        return node

    node, trailer = _parsed(file)
    contents = _contents(file, numbered(node, False), trailer, metric, None)
    return replace(contents, rows_in_file=FileRows(opened, whole, exact, 4 * contents.dim)) if exact else contents


def _parsed(file: Reader) -> tuple[Node, Trailer]:
    parsed = tree.read(file)
    file.require(not len(file.rest), f"{len(file.rest):,} bytes follow the end of the index")
    return parsed


def _contents(file: Reader, node: Node, trailer: Trailer, metric: str | None, kind: str | None) -> Any:
    contents = replace(_flattened(file, node), settings=trailer.settings, sections=trailer.sections)
    if kind not in (None, contents.index_class):
        raise ValueError(f"{file.name} holds an index of class {contents.index_class}, not {kind}; load_index opens it")
    allowed = (contents.metric,) if contents.metric in ("l2", "hamming") else ("inner_product", "cosine")
    metric = contents.metric if metric is None else one_of(metric, f"metric for {file.name}", allowed)
    if isinstance(contents, IVFContents):
        return replace(
            contents, metric=metric, refine=contents.refine and trailer.settings.get("refine", contents.refine)
        )
    return replace(_in_own_types(file, contents, metric), metric=metric)


def name_of(origin: Origin) -> str:
    return os.fspath(origin) if isinstance(origin, str | os.PathLike) else "the stored index"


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


def _in_own_types(file: Reader, contents: FlatContents, metric: str) -> FlatContents:
    """Without a trailer, or where cosine is opened as an inner product, the rows are the file's own."""
    if metric == "hamming":
        (rows,) = contents.runs()
        spans = list(chunk_slices(len(rows), rows_per_run(contents.dim)))
        return replace(contents, row_types=[("uint8", len(rows))], runs=lambda: (rows[span] for span in spans))
    (rows,), types, saved_metric = contents.runs(), contents.settings.get("row_types"), contents.metric
    if types is None or (saved_metric, metric) == ("cosine", "inner_product"):
        types, saved_metric = contents.row_types, "inner_product"
    known = all(dtype in row_types.TYPES and count >= 0 for dtype, count in types)
    file.require(known and sum(count for _, count in types) == len(rows), "its rows do not match their types")
    saved = contents.sections.get("corrections", ())
    return replace(contents, row_types=types, runs=lambda: row_types.restored(file, rows, saved_metric, types, saved))


def _flattened(file: Reader, node: Node) -> Contents:
    match node:
        case Flat(header, runs):
            ids, types = np.arange(header.total), [("float32", header.total)]
            return FlatContents(header.dim, header.metric, ids, types, lambda: runs)
        case Unlisted():
            return node.as_one_list()
        case IVFContents():
            return node
        case IdMap():
            return _with_ids(file, _flattened(file, node.inner), node)
        case Refined():
            return _refined(file, _flattened(file, node.inner), node)
        case Transformed():
            contents = _flattened(file, node.inner)
            for transform in reversed(node.transforms):
                contents = _transformed(file, contents, transform)
            return contents


def _with_ids(file: Reader, inner: Contents, node: IdMap) -> Contents:
    ids = node.ids
    _require_row_numbers(file, inner, len(ids), "the id map")
    if isinstance(inner, FlatContents):
        return replace(inner, ids=ids[inner.ids])
    id_range = (int(ids.min()), int(ids.max())) if len(ids) else (0, -1)
    return replace(inner, id_range=id_range, runs=lambda: (run._replace(ids=ids[run.ids]) for run in inner.runs()))


def _refined(file: Reader, inner: Contents, node: Refined) -> IVFContents:
    if not isinstance(base := inner, IVFContents):
        raise file.refusal(f"it holds a refined {inner.index_class}, and only an IVF index can be refined")
    exact, (rows,) = node.exact
    file.require(not base.refine, "it is refined twice")
    found, wanted = (exact.dim, exact.metric), (base.dim, base.metric)
    file.require(found == wanted, f"the refining index's dimension and metric are {found}, not {wanted}")
    _require_row_numbers(file, base, len(rows), "the refining index")
    file.require(1 <= node.factor < math.inf, f"its refining factor is {node.factor}, not a number from 1 on")
    return replace(base, refine=node.factor, runs=lambda: (run._replace(vectors=rows[run.ids]) for run in base.runs()))


def _transformed(file: Reader, inner: Contents, transform: Transform) -> Contents:
    """A rotation keeps lengths, so it does not matter whether it comes before or after the scaling."""
    before, after = transform.dim_in, transform.dim_out
    file.require(before == after, f"a transform takes {before} dimensions to {after}; it must keep them")
    if isinstance(transform, Linear):
        file.require(not transform.has_bias, "its transform has a bias, so it is no rotation")
        if not (isinstance(inner, IVFContents) and inner.codec.needs_rotation):
            inner = _product_index(file, inner, "rotated")
        return _rotated(file, inner, transform.matrix)
    file.require(transform.norm == 2, f"it scales vectors by their {transform.norm}-norm, not by their length")
    file.require(inner.metric != "l2", "it has L2 distances between unit vectors; only their cosine is supported")
    return replace(inner, metric="cosine")


def _rotated(file: Reader, inner: IVFContents, matrix: Floats | None) -> IVFContents:
    file.require(not inner.rotate, "it is rotated twice")
    if inner.centres is None:
        return replace(inner, rotate=True)
    file.require(matrix is not None, "its lists are trained, and its rotation is not")
    rotation = np.array(matrix, np.float32).reshape(inner.dim, inner.dim)
    with np.errstate(all="ignore"):
        error = np.abs(rotation @ rotation.T - np.eye(inner.dim, dtype=np.float32)).max()
    file.require(error < ORTHONORMAL, "its transform changes distances, so it is no rotation")

    def turned_back(run: Run) -> Run:
        return run if run.vectors is None else run._replace(vectors=run.vectors @ rotation)

    return replace(inner, rotate=True, rotation=rotation, runs=lambda: map(turned_back, inner.runs()))


def _product_index(file: Reader, inner: Contents, done: str) -> IVFContents:
    if isinstance(inner, IVFContents) and inner.index_class == "IVFPQIndex":
        return inner
    raise file.refusal(f"it holds a {done} {inner.index_class}, and only an IVFPQIndex can be {done}")


def _require_row_numbers(file: Reader, inner: Contents, rows: int, what: str) -> None:
    held = inner.header.total
    file.require(held == rows, f"{what} has {rows:,} entries for {held:,} vectors")
    lowest, highest = inner.id_range
    file.require(lowest >= 0 and highest < rows, f"{what} has no entry for row {lowest if lowest < 0 else highest:,}")
