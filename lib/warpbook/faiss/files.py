"""Reading, writing and copying. A file nests its indexes just as the program did, which `load_index` does not keep."""

import copy
import io
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from warpbook.faiss.base import Index
from warpbook.faiss.binary import IndexBinary, IndexBinaryFlat, IndexBinaryIDMap, IndexBinaryIDMap2
from warpbook.faiss.coded import IndexPQ, IndexScalarQuantizer, OneList
from warpbook.faiss.conventions import METRIC_INNER_PRODUCT, METRIC_L2, metric_name, refusal, runtime_errors
from warpbook.faiss.flat import IndexFlatIP, IndexFlatL2, NumberedRows
from warpbook.faiss.ivf import (
    DirectMap,
    IndexIVF,
    IndexIVFFlat,
    IndexIVFPQ,
    IndexIVFScalarQuantizer,
    contents_without_rows,
    native_index,
)
from warpbook.faiss.pca import PCAMatrix
from warpbook.faiss.rabitq import IndexIVFRaBitQ, RandomRotationMatrix
from warpbook.faiss.streams import IOReader, IOWriter
from warpbook.faiss.transforms import LinearTransform, NormalizationTransform, VectorTransform
from warpbook.faiss.wrappers import IndexIDMap, IndexIDMap2, IndexPreTransform, IndexRefineFlat
from warpbook.index.files import reading, tree
from warpbook.index.files.contents import IVFContents
from warpbook.index.files.fields import TAGS, Header, OtherKindError, Reader, Writer
from warpbook.index.files.flat import Flat
from warpbook.index.files.unlisted import Unlisted
from warpbook.index.layers import contents_of
from warpbook.runtime.arrays import Array
from warpbook.runtime.files import replacing

AnyIndex = TypeVar("AnyIndex", bound=Index)

# By a codec's tag: the class, and the attribute of the codec for each argument of its constructor.
IVF_KINDS: dict[bytes, tuple[Callable[..., IndexIVF], dict[str, str]]] = {
    b"IwFl": (IndexIVFFlat, {}),
    b"IwSq": (IndexIVFScalarQuantizer, {"qtype": "subtype"}),
    b"IwPQ": (IndexIVFPQ, {"M": "m", "nbits_per_idx": "nbits"}),
    b"Iwrq": (IndexIVFRaBitQ, {}),
    b"Iwrr": (IndexIVFRaBitQ, {"nb_bits": "bits"}),
}
UNLISTED_KINDS: dict[bytes, Callable[..., OneList]] = {b"IxSQ": IndexScalarQuantizer, b"IxPq": IndexPQ}
# By whether it is binary, and whether it can reconstruct.
ID_MAPS: dict[tuple[bool, bool], type[IndexIDMap]] = {
    (False, False): IndexIDMap,
    (False, True): IndexIDMap2,
    (True, False): IndexBinaryIDMap,
    (True, True): IndexBinaryIDMap2,
}

# These say only how Faiss holds an index in memory. The two that leave out its vectors are not among them.
IO_FLAG_READ_ONLY = 2
IO_FLAG_ONDISK_SAME_DIR = 4
IO_FLAG_SKIP_PRECOMPUTE_TABLE = 16
IO_FLAG_MMAP_IFC = 512
IO_FLAG_MMAP = 0x646F0008
HARMLESS_FLAGS = IO_FLAG_READ_ONLY | IO_FLAG_ONDISK_SAME_DIR | IO_FLAG_SKIP_PRECOMPUTE_TABLE | IO_FLAG_MMAP_IFC


def write_index(index: Index, file: str | os.PathLike[str] | IOWriter, io_flags: int = 0) -> None:
    """Saves `index` for Faiss or `read_index`, to a path or an `IOWriter`. Until it is whole, an earlier file stays."""
    _write_file(_checked(index, binary=False), file, io_flags)


def read_index(file: str | os.PathLike[str] | IOReader, io_flags: int = 0) -> Any:
    """The index that Faiss, `write_index` or one of warpbook's indexes has saved, from a path or an `IOReader`."""
    return _read_file(file, io_flags, binary=False)


def serialize_index(index: Index, io_flags: int = 0) -> Array:
    """The bytes of the index's file, as an array of uint8.

    >>> faiss.deserialize_index(faiss.serialize_index(faiss.IndexFlatIP(8)))
    <warpbook.faiss.IndexFlatIP of 0 vectors, d=8>
    """
    _require_harmless(io_flags)
    return to_array(_checked(index, binary=False))


def deserialize_index(data: Array | bytes, io_flags: int = 0) -> Any:
    """The index whose file has these bytes."""
    _require_harmless(io_flags)
    return from_bytes(data, binary=False)


def write_index_binary(index: IndexBinary, file: str | os.PathLike[str] | IOWriter) -> None:
    """As `write_index`, for a binary index."""
    _write_file(_checked(index, binary=True), file, 0)


def read_index_binary(file: str | os.PathLike[str] | IOReader, io_flags: int = 0) -> Any:
    """As `read_index`, for a binary index or a `FlatIndex` with the metric "hamming"."""
    return _read_file(file, io_flags, binary=True)


def serialize_index_binary(index: IndexBinary) -> Array:
    """As `serialize_index`, for a binary index."""
    return to_array(_checked(index, binary=True))


def deserialize_index_binary(data: Array | bytes) -> Any:
    """As `deserialize_index`, for a binary index."""
    return from_bytes(data, binary=True)


def clone_index(index: AnyIndex) -> AnyIndex:
    """A copy of `index`, and of its quantizer and all that it wraps."""
    return copy.deepcopy(index)


def _require_harmless(flags: int) -> None:
    if flags & ~HARMLESS_FLAGS not in (0, IO_FLAG_MMAP):
        raise refusal(f"io_flags = {flags:#x}", "0, or IO_FLAG_MMAP and IO_FLAG_READ_ONLY, which change no answer")


def _checked(index: Index, binary: bool) -> Index:
    if not isinstance(index, Index):
        raise TypeError(f"index is a {type(index).__name__}; it must be one of warpbook.faiss's")
    if isinstance(index, IndexBinary) != binary:
        raise TypeError(f"index is {index!r}; use {'write_index' if binary else 'write_index_binary'} and its kin")
    return index


def to_array(index: Index) -> Array:
    with runtime_errors:
        _write(Writer(stream := io.BytesIO()), index)
    return np.frombuffer(stream.getbuffer(), np.uint8)


def from_bytes(data: Array | bytes, binary: bool | None = None) -> Any:
    with runtime_errors:
        return _read(Reader(np.frombuffer(data, np.uint8), "data"), binary)


def _write_file(index: Index, file: str | os.PathLike[str] | IOWriter, io_flags: int) -> None:
    _require_harmless(io_flags)
    with runtime_errors:
        if isinstance(file, IOWriter):
            stream: Any = SimpleNamespace(write=file.write_bytes)
            return _write(Writer(stream), index)
        with replacing(file) as stream:
            _write(Writer(stream), index)


def _read_file(file: str | os.PathLike[str] | IOReader, io_flags: int, binary: bool) -> Any:
    _require_harmless(io_flags)
    with runtime_errors:
        reader = _StreamReader(file) if isinstance(file, IOReader) else Reader(reading.bytes_of(file), os.fspath(file))
        return _read(reader, binary)


def _write(file: Writer, index: Index) -> None:
    with ExitStack() as calls:
        tree.write(file, _as_node(index, calls))


def _as_node(index: Index, calls: ExitStack) -> Any:
    """Its rows can be read until `calls` ends."""
    header = Header(index.d, index.ntotal, index.is_trained, metric_name(index.metric_type))
    if isinstance(index, IndexBinary):
        header = header._replace(dim=index.code_size, metric="hamming")
    if isinstance(index, NumberedRows | IndexIVF):
        contents = calls.enter_context(contents_of(index._flushed()))
        if isinstance(index, NumberedRows):
            return Flat(header, contents.runs())
        return replace(contents, nprobe=index.nprobe, direct_map=index.direct_map.type)
    if isinstance(index, OneList):
        native = index._lists._flushed()
        return Unlisted(header, contents_without_rows(native).codec, index._codes_in(native))
    if isinstance(index, IndexIDMap):
        return tree.IdMap(header, _as_node(index.index, calls), index.id_map.data(), isinstance(index, IndexIDMap2))
    if isinstance(index, IndexRefineFlat):
        base, exact = _as_node(index.base_index, calls), _as_node(index.refine_index, calls)
        return tree.Refined(header, base, exact, index.k_factor)
    return tree.Transformed(header, [_as_parsed(step) for step in index.chain], _as_node(index.index, calls))


def _as_parsed(step: VectorTransform) -> tree.Transform:
    if not isinstance(step, LinearTransform):
        return tree.Normalization(step.d_in, step.d_out, step.norm, step.is_trained)
    linear = tree.Linear(step.d_in, step.d_out, step.A.data(), step.b.data(), step.have_bias, step.is_trained)
    if not isinstance(step, PCAMatrix):
        return linear._replace(is_random=isinstance(step, RandomRotationMatrix))
    settings = step.eigen_power, step.epsilon, step.random_rotation, step.balanced_bins
    learnt = step.mean.data(), step.eigenvalues.data(), step.PCAMat.data()
    return linear._replace(components=tree.Components(*settings, *learnt))


class _StreamReader(Reader):
    def __init__(self, stream: IOReader) -> None:
        super().__init__(np.empty(0, np.uint8), stream.name)
        self.stream = stream

    def array(self, dtype: str, count: int, what: str) -> NDArray[Any]:
        self.rest = np.frombuffer(self.stream.read_bytes(count * np.dtype(dtype).itemsize), np.uint8)
        return super().array(dtype, count, what)


def _read(file: Reader, binary: bool | None) -> Any:
    try:
        node = tree.read(file)[0]
    except OtherKindError as error:
        file.require(
            error.tag in TAGS or error.tag.startswith(b"I"), f"it holds {error.tag!r}, which is not one of Faiss's"
        )
        kind = f"{file.name} holds {TAGS.get(error.tag, 'a kind of index')} ({str(error.tag)[1:]}), which"
        raise refusal(kind, "adding its vectors to an IndexFlat or an IVF index") from None
    if binary not in (None, node.header.metric == "hamming"):
        kind, opener = ("an index of floats", "read_index") if binary else ("a binary index", "read_index_binary")
        raise RuntimeError(f"{file.name} holds {kind}; use {opener} and its kin")
    return _as_index(node)


def _as_index(node: tree.Node) -> Any:
    index: Any
    match node:
        case Flat(header, runs):
            flat = IndexFlatL2 if header.metric == "l2" else IndexFlatIP
            index = IndexBinaryFlat(8 * header.dim) if header.metric == "hamming" else flat(header.dim)
            for rows in runs:
                index.add(np.require(rows, requirements="A"))
        case Unlisted():
            index = _unlisted_index(node)
        case IVFContents():
            index = _ivf_index(node)
        case tree.Transformed():
            index = IndexPreTransform(*map(_as_transform, node.transforms), _as_index(node.inner))
        case tree.Refined():
            index = IndexRefineFlat.__new__(IndexRefineFlat)._wrap(_as_index(node.inner), _as_index(node.exact))
            index.k_factor = node.factor
        case tree.IdMap():
            kind = ID_MAPS[node.header.metric == "hamming", node.finds_ids]
            index = kind.__new__(kind)._wrap(_as_index(node.inner), node.ids)
    return index


def _ivf_index(contents: IVFContents) -> IndexIVF:
    """Like Faiss, it knows nothing of the mark with which a file of an earlier release says that it is for cosine."""
    d, nlist, codec = contents.dim, contents.nlist, contents.codec
    metric = METRIC_L2 if contents.metric == "l2" else METRIC_INNER_PRODUCT
    quantizer = IndexFlatIP(d) if contents.centres_inner_product else IndexFlatL2(d)
    kind, sizes = IVF_KINDS[codec.tag]
    index = kind(
        quantizer, d, nlist, metric=metric, **{argument: getattr(codec, own) for argument, own in sizes.items()}
    )
    if contents.centres is not None:
        quantizer.add(contents.centres)
    index._adopt(native_index(replace(contents, metric=metric_name(metric)), None))
    index._by_residual, index.nprobe = contents.by_residual, contents.nprobe
    index.direct_map = DirectMap(contents.direct_map)
    return index


def _unlisted_index(node: Unlisted) -> OneList:
    header, codec, _ = node
    metric, sizes = METRIC_L2 if header.metric == "l2" else METRIC_INNER_PRODUCT, IVF_KINDS[codec.tag][1]
    index = UNLISTED_KINDS[codec.unlisted_tag](header.dim, *(getattr(codec, name) for name in sizes.values()), metric)
    index._lists._adopt(native_index(node.as_one_list(), None))
    return index


def _as_transform(parsed: tree.Transform) -> VectorTransform:
    if isinstance(parsed, tree.Normalization):
        return NormalizationTransform(parsed.dim_in, parsed.norm)
    transform = LinearTransform(parsed.dim_in, parsed.dim_out, parsed.has_bias)
    if parsed.is_random and not parsed.has_bias:
        transform = RandomRotationMatrix(parsed.dim_in, parsed.dim_out)
    if (learnt := parsed.components) is not None:
        transform = pca = PCAMatrix(parsed.dim_in, parsed.dim_out, learnt.eigen_power, learnt.random_rotation)
        pca.have_bias, pca.epsilon = parsed.has_bias, learnt.epsilon
        if not parsed.trained:  # or else the matrix has them already
            pca.balanced_bins = learnt.balanced_bins
        pca.mean._replace(learnt.mean)
        pca.eigenvalues._replace(learnt.eigenvalues)
        pca.PCAMat._replace(learnt.axes)
    if parsed.trained:
        transform.A._replace(parsed.matrix)
        transform.b._replace(parsed.bias)
        transform.is_trained = True
        transform.set_is_orthonormal()
    return transform
