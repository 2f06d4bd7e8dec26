"""Reading, writing and copying. A file nests its indexes just as the program did, which `load_index` does not keep."""

import copy
import io
import os
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from warpbook.faiss.base import Index
from warpbook.faiss.conventions import METRIC_INNER_PRODUCT, METRIC_L2, metric_name, refusal, runtime_errors
from warpbook.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from warpbook.faiss.ivf import DirectMap, IndexIVF, IndexIVFFlat, IndexIVFPQ, IndexIVFScalarQuantizer, native_index
from warpbook.faiss.streams import IOReader, IOWriter
from warpbook.faiss.transforms import LinearTransform, NormalizationTransform, VectorTransform
from warpbook.faiss.wrappers import IndexIDMap, IndexIDMap2, IndexPreTransform, IndexRefineFlat
from warpbook.index.files import reading, writing
from warpbook.index.files.contents import IVFContents, ProductCoding
from warpbook.index.files.fields import SCALAR_TYPES, TAGS, Header, Reader, Writer
from warpbook.runtime.arrays import Array
from warpbook.runtime.files import replacing

AnyIndex = TypeVar("AnyIndex", bound=Index)

# These say only how Faiss holds an index in memory. The two that leave out its vectors are not among them.
IO_FLAG_READ_ONLY = 2
IO_FLAG_ONDISK_SAME_DIR = 4
IO_FLAG_SKIP_PRECOMPUTE_TABLE = 16
IO_FLAG_MMAP_IFC = 512
IO_FLAG_MMAP = 0x646F0008
HARMLESS_FLAGS = IO_FLAG_READ_ONLY | IO_FLAG_ONDISK_SAME_DIR | IO_FLAG_SKIP_PRECOMPUTE_TABLE | IO_FLAG_MMAP_IFC

MOST_LAYERS = 16  # far more than any program nests, so that a damaged file cannot exhaust the stack


def write_index(index: Index, file: str | os.PathLike[str] | IOWriter, io_flags: int = 0) -> None:
    """Saves `index` for Faiss or `read_index`, to a path or an `IOWriter`. Until it is whole, an earlier file stays."""
    _require_harmless(io_flags)
    with runtime_errors:
        if isinstance(file, IOWriter):
            stream: Any = SimpleNamespace(write=file.write_bytes)
            return _write(Writer(stream), index)
        with replacing(file) as stream:
            _write(Writer(stream), index)


def read_index(file: str | os.PathLike[str] | IOReader, io_flags: int = 0) -> Any:
    """The index that Faiss, `write_index` or one of warpbook's indexes has saved, from a path or an `IOReader`."""
    _require_harmless(io_flags)
    with runtime_errors:
        reader = _StreamReader(file) if isinstance(file, IOReader) else Reader(reading.bytes_of(file), os.fspath(file))
        return _read(reader, MOST_LAYERS)


def serialize_index(index: Index, io_flags: int = 0) -> Array:
    """The bytes of the index's file, as an array of uint8.

    >>> faiss.deserialize_index(faiss.serialize_index(faiss.IndexFlatIP(8)))
    <warpbook.faiss.IndexFlatIP of 0 vectors, d=8>
    """
    _require_harmless(io_flags)
    with runtime_errors:
        _write(Writer(stream := io.BytesIO()), index)
    return np.frombuffer(stream.getbuffer(), np.uint8)


def deserialize_index(data: Array | bytes, io_flags: int = 0) -> Any:
    """The index whose file has these bytes."""
    _require_harmless(io_flags)
    with runtime_errors:
        return _read(Reader(np.frombuffer(data, np.uint8), "data"), MOST_LAYERS)


def clone_index(index: AnyIndex) -> AnyIndex:
    """A copy of `index`, and of its quantizer and all that it wraps."""
    return copy.deepcopy(index)


def _require_harmless(flags: int) -> None:
    if flags & ~HARMLESS_FLAGS not in (0, IO_FLAG_MMAP):
        raise refusal(f"io_flags = {flags:#x}", "0, or IO_FLAG_MMAP and IO_FLAG_READ_ONLY, which change no answer")


def _write(file: Writer, index: Index) -> None:
    if not isinstance(index, Index):
        raise TypeError(f"index is a {type(index).__name__}; it must be one of warpbook.faiss's")
    header = Header(index.d, index.ntotal, index.is_trained, metric_name(index.metric_type))
    if isinstance(index, IndexFlat | IndexIVF):
        native = index._ready()
        with native._call("write_index"):
            contents = native._contents(native._store)
            if isinstance(index, IndexFlat):
                return writing.write_flat(file, header, contents.runs())
            contents = replace(contents, nprobe=index.nprobe, direct_map=index.direct_map.type)
            writing.write_ivf(file, contents, header.metric)
    elif isinstance(index, IndexIDMap):
        file.header(b"IxM2" if isinstance(index, IndexIDMap2) else b"IxMp", header)
        _write(file, index.index)
        file.vector(index.id_map.data(), "<i8")
    elif isinstance(index, IndexRefineFlat):
        file.header(b"IxRF", header)
        _write(file, index.base_index)
        _write(file, index.refine_index)
        file.fields("<f", index.k_factor)
    else:
        file.header(b"IxPT", header)
        file.fields("<i", len(index.chain))
        for transform in index.chain:
            _write_transform(file, transform)
        _write(file, index.index)


def _write_transform(file: Writer, transform: VectorTransform) -> None:
    if isinstance(transform, LinearTransform):
        file.fields("<4s?", b"LTra", transform.have_bias)
        file.vector(transform.A.data(), "<f4")
        file.vector(transform.b.data(), "<f4")
    else:
        file.fields("<4sf", b"VNrm", transform.norm)
    file.fields("<ii?", transform.d_in, transform.d_out, transform.is_trained)


class _StreamReader(Reader):
    def __init__(self, stream: IOReader) -> None:
        super().__init__(np.empty(0, np.uint8), stream.name)
        self.stream = stream

    def array(self, dtype: str, count: int, what: str) -> NDArray[Any]:
        self.rest = np.frombuffer(self.stream.read_bytes(count * np.dtype(dtype).itemsize), np.uint8)
        return super().array(dtype, count, what)


def _offered_tag(file: Reader, what: str, *offered: bytes) -> bytes:
    tag: bytes = file.fields("4s", what)[0]
    if tag not in offered:
        file.require(tag in TAGS or tag.startswith(b"I"), f"{what} starts with {tag!r}, which is not one of Faiss's")
        kind = f"{file.name} holds {TAGS.get(tag, 'a kind of index')} ({str(tag)[1:]}), which"
        raise refusal(kind, "adding its vectors to an IndexFlat or an IVF index")
    return tag


def _read(file: Reader, layers_left: int) -> Any:
    file.require(layers_left, f"it nests more than {MOST_LAYERS} indexes")
    tag = _offered_tag(file, "the index", *reading.FLAT, *reading.IVF, *reading.WRAPPERS)
    header = file.header("the header")
    index: Any
    if tag in reading.FLAT:
        index = (IndexFlatL2 if header.metric == "l2" else IndexFlatIP)(header.dim)
        index.add(np.require(file.floats((header.total, header.dim), "the vectors"), requirements="A"))
    elif tag in reading.IVF:
        index = _ivf_index(reading.read_ivf(file, tag, header))
    elif tag == b"IxPT":
        transforms = [_read_transform(file) for _ in range(file.fields("<i", "the transforms")[0])]
        index = IndexPreTransform(*transforms, _read(file, layers_left - 1))
    elif tag == b"IxRF":
        base, exact = _read(file, layers_left - 1), _read(file, layers_left - 1)
        file.require(isinstance(exact, IndexFlat), "its refining index is not flat")
        index = IndexRefineFlat.__new__(IndexRefineFlat)._wrap(base, exact)
        (index.k_factor,) = file.fields("<f", "the refining factor")
    else:
        kind, inner = IndexIDMap2 if tag == b"IxM2" else IndexIDMap, _read(file, layers_left - 1)
        ids = file.vector("<i8", "the id map")
        file.require(len(ids) == inner.ntotal, f"its id map has {len(ids):,} entries for {inner.ntotal:,} vectors")
        index = kind.__new__(kind)._wrap(inner, ids)
    file.require(index.d == header.dim, f"an index of dimension {header.dim} wraps one of {index.d}")
    return index


def _ivf_index(contents: IVFContents) -> IndexIVF:
    """Like Faiss, it knows nothing of the mark with which a file of warpbook's says that it is for cosine."""
    d, nlist, coding = contents.dim, contents.nlist, contents.coding
    metric = METRIC_L2 if contents.metric == "l2" else METRIC_INNER_PRODUCT
    quantizer = IndexFlatIP(d) if contents.centres_inner_product else IndexFlatL2(d)
    index: IndexIVF
    if isinstance(coding, ProductCoding):
        index = IndexIVFPQ(quantizer, d, nlist, coding.m, coding.nbits, metric)
    elif coding.storage == "float32":
        index = IndexIVFFlat(quantizer, d, nlist, metric)
    else:
        index = IndexIVFScalarQuantizer(quantizer, d, nlist, SCALAR_TYPES[coding.storage], metric)
    if contents.centres is not None:
        quantizer.add(contents.centres)
    index._adopt(native_index(replace(contents, metric=metric_name(metric)), None))
    index._by_residual, index.nprobe = contents.by_residual, contents.nprobe
    index.direct_map = DirectMap(contents.direct_map)
    return index


def _read_transform(file: Reader) -> VectorTransform:
    what = "a transform"
    if _offered_tag(file, what, b"LTra", b"rrot", b"VNrm") == b"VNrm":
        norm, d, _, _ = file.fields("<fii?", what)
        return NormalizationTransform(d, norm)
    (have_bias,), matrix, bias = file.fields("?", what), file.vector("<f4", what), file.vector("<f4", what)
    d_in, d_out, trained = file.fields("<ii?", what)
    transform = LinearTransform(d_in, d_out, have_bias)
    if trained:
        whole = len(matrix) == d_in * d_out and len(bias) >= have_bias * d_out
        file.require(whole, f"its transform holds {len(matrix):,} values, for {d_in} dimensions to {d_out}")
        transform.A._replace(matrix)
        transform.b._replace(bias)
        transform.is_trained = True
        transform.set_is_orthonormal()
    return transform
