"""The parsed form of a Faiss file: its indexes, nested as in the file. See docs/internals/index_files.md."""

from typing import NamedTuple, TypeAlias

from warpbook.index.files import flat, ivf, trailer, unlisted
from warpbook.index.files.contents import Floats, Ids, IVFContents, Trailer
from warpbook.index.files.fields import BINARY_TAGS, Header, Reader, Writer
from warpbook.index.files.flat import Flat
from warpbook.index.files.unlisted import Unlisted

WRAPPER_TAGS = (b"IxMp", b"IxM2", b"IxPT", b"IxRF")
MOST_LAYERS = 16  # far more than any program nests, so that a damaged file cannot exhaust the stack


class Normalization(NamedTuple):
    """Scales each vector by its `norm`-norm."""

    dim_in: int
    dim_out: int
    norm: float = 2.0
    trained: bool = True


class Components(NamedTuple):
    """What PCA has learnt, and the settings with which it made a `Linear` of that."""

    eigen_power: float
    epsilon: float
    random_rotation: bool
    balanced_bins: int
    mean: Floats
    eigenvalues: Floats
    axes: Floats


class Linear(NamedTuple):
    dim_in: int
    dim_out: int
    matrix: Floats | None  # dim_out × dim_in values, once trained
    bias: Floats | None = None  # dim_out values, once trained
    has_bias: bool = False
    trained: bool = True
    components: Components | None = None
    is_random: bool = False  # whether training makes it a random rotation


Transform: TypeAlias = Normalization | Linear


class IdMap(NamedTuple):
    """The inner index's ids are places in `ids`."""

    header: Header
    inner: "Node"
    ids: Ids
    finds_ids: bool = True  # an IndexIDMap2, which can also go from an id to its row


class Refined(NamedTuple):
    """The inner index's ids are rows of `exact`, by which a search orders its best `factor` × k."""

    header: Header
    inner: "Node"
    exact: Flat
    factor: float


class Transformed(NamedTuple):
    header: Header
    transforms: list[Transform]
    inner: "Node"


Node: TypeAlias = Flat | Unlisted | IVFContents | IdMap | Refined | Transformed


def read(file: Reader) -> tuple[Node, Trailer]:
    """One index, and its trailer if it has one. No byte beyond them is read."""
    node = _read_node(file, MOST_LAYERS)
    if file.has_trailer is None:  # a binary index does not say
        file.has_trailer = file.rest[: len(trailer.START)].tobytes() == trailer.START
    return node, trailer.read(file) if file.has_trailer else Trailer()


def _read_node(file: Reader, layers_left: int) -> Node:
    file.require(layers_left, f"it nests more than {MOST_LAYERS} indexes")
    tag = file.tag("the index", *flat.TAGS, *unlisted.TAGS, *ivf.TAGS, *WRAPPER_TAGS, *BINARY_TAGS.values())
    is_binary = tag in BINARY_TAGS.values()
    header = file.binary_header("the header") if is_binary else file.header("the header")
    if tag in (*flat.TAGS, b"IBxF"):
        return flat.read_rows(file, header, "the vectors")
    if tag in unlisted.TAGS:
        return unlisted.read_unlisted(file, tag, header)
    if tag in ivf.TAGS:
        return ivf.read_ivf(file, tag, header)

    transforms = [_read_transform(file) for _ in range(file.fields("<i", "the transforms")[0] if tag == b"IxPT" else 0)]
    inner, dim = _read_node(file, layers_left - 1), header.dim
    file.require(is_binary == (inner.header.metric == "hamming"), "it nests a binary index and one of floats")
    for transform in transforms:
        file.require(transform.dim_in == dim, f"a transform of {transform.dim_in} dimensions is given {dim}")
        dim = transform.dim_out
    file.require(inner.header.dim == dim, f"an index of dimension {dim} wraps one of {inner.header.dim}")
    if tag == b"IxPT":
        return Transformed(header, transforms, inner)
    if tag == b"IxRF":
        exact = flat.read_flat(file, "the refining index", "the refining vectors")
        return Refined(header, inner, exact, *file.fields("<f", "the refining factor"))
    ids, held = file.vector("<i8", "the id map"), inner.header.total
    file.require(len(ids) == held, f"the id map has {len(ids):,} entries for {held:,} vectors")
    return IdMap(header, inner, ids, finds_ids=tag in (b"IxM2", b"IBM2"))


def _read_transform(file: Reader) -> Transform:
    what, components = "a transform", None
    if (tag := file.tag(what, b"LTra", b"rrot", b"Pcam", b"VNrm")) == b"VNrm":
        norm, dim_in, dim_out, trained = file.fields("<fii?", what)
        file.require(dim_in == dim_out, f"scaling to unit length takes {dim_in} dimensions to {dim_out}")
        return Normalization(dim_in, dim_out, norm, trained)
    if tag == b"Pcam":
        components = Components._make([*file.fields("<ff?i", what), *(file.vector("<f4", what) for _ in range(3))])
    (has_bias,), matrix, bias = file.fields("?", what), file.vector("<f4", what), file.vector("<f4", what)
    dim_in, dim_out, trained = file.fields("<ii?", what)
    if not trained:
        return Linear(dim_in, dim_out, None, None, has_bias, trained, components, tag == b"rrot")
    whole = len(matrix) == dim_in * dim_out and len(bias) >= has_bias * dim_out
    file.require(whole, f"its transform holds {len(matrix):,} values, for {dim_in} dimensions to {dim_out}")
    return Linear(dim_in, dim_out, matrix, bias, has_bias, trained, components, tag == b"rrot")


def write(file: Writer, node: Node) -> None:
    """Faiss's bytes alone."""
    match node:
        case Flat():
            flat.write_flat(file, node)
        case Unlisted():
            unlisted.write_unlisted(file, node)
        case IVFContents():
            ivf.write_ivf(file, node)
        case IdMap():
            file.header(b"IxM2" if node.finds_ids else b"IxMp", node.header)
            write(file, node.inner)
            file.vector(node.ids, "<i8")
        case Refined():
            file.header(b"IxRF", node.header)
            write(file, node.inner)
            write(file, node.exact)
            file.fields("<f", node.factor)
        case Transformed():
            file.header(b"IxPT", node.header)
            file.fields("<i", len(node.transforms))
            for transform in node.transforms:
                _write_transform(file, transform)
            write(file, node.inner)


def _write_transform(file: Writer, transform: Transform) -> None:
    if isinstance(transform, Linear):
        if transform.components is None:
            file.fields("4s", b"rrot" if transform.is_random else b"LTra")
        else:
            *settings, mean, eigenvalues, axes = transform.components
            file.fields("<4sff?i", b"Pcam", *settings)
            for values in (mean, eigenvalues, axes):
                file.vector(values, "<f4")
        file.fields("?", transform.has_bias)
        file.vector(transform.matrix, "<f4")
        file.vector(transform.bias, "<f4")
    else:
        file.fields("<4sf", b"VNrm", transform.norm)
    file.fields("<ii?", transform.dim_in, transform.dim_out, transform.trained)
