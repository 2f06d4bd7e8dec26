"""Indexes by name: making one from a string, and reaching the settings of those inside it."""

import re
from typing import Any, TypeVar

from warpbook.faiss.base import Index
from warpbook.faiss.coded import IndexPQ, IndexScalarQuantizer
from warpbook.faiss.conventions import METRIC_L2, NO_GRAPHS, Strict, refusal
from warpbook.faiss.flat import IndexFlat, IndexFlatIP, IndexFlatL2
from warpbook.faiss.ivf import IndexIVF, IndexIVFFlat, IndexIVFPQ, IndexIVFScalarQuantizer, ScalarQuantizer
from warpbook.faiss.pca import PCAMatrix
from warpbook.faiss.rabitq import IndexIVFRaBitQ, RandomRotationMatrix
from warpbook.faiss.transforms import NormalizationTransform, OPQMatrix, VectorTransform
from warpbook.faiss.wrappers import IndexIDMap, IndexIDMap2, IndexPreTransform, IndexRefineFlat, innermost, layers

T = TypeVar("T")

ID_MAPS = {"IDMap": IndexIDMap, "IDMap2": IndexIDMap2}
SCALAR_TYPES = {"SQ8": ScalarQuantizer.QT_8bit, "SQfp16": ScalarQuantizer.QT_fp16}
MULTIPLES = {"": 1, "k": 1 << 10, "M": 1 << 20}
# For each family that is not offered, the first that matches.
NEAREST = {
    r"IVF\d+[kM]?[_(]|IMI": "'IVF1024,Flat', whose centres are searched exactly",
    r"HNSW|NSG|NNDescent|SVS|Cagra": f"'Flat', which is exact and on a GPU quick, 'IVF1024,Flat', or {NO_GRAPHS}",
    r"RaBitQ": "'RR,IVF1024,RaBitQ', up to RaBitQ8",
    r"ITQ|Pad": "'PCAR64' or 'OPQ16_64', which keep 64 dimensions",
    r"Refine": "'RFlat'",
    r"SQ": "'SQ8' or 'SQfp16', alone or after 'IVF1024,'",
    r"Q|LSH": "'IVF1024,PQ16' or 'PQ16'",
    r"": "'Flat' or 'IVF1024,Flat'",
}


def index_factory(d: int, description: str, metric: int = METRIC_L2) -> Any:
    """The index for vectors of `d` values that a string names, its parts separated by commas.

    The index is `Flat`, `SQ8`, `SQfp16`, `PQ16` or `PQ16x4`, alone or after `IVF1024`; or `IVF1024` and then `RaBitQ`
    to `RaBitQ8`. Before it may stand `L2norm`, `RR`, `OPQ16`, `OPQ16_64` or `PCA64` (also with W, R or WR), after it
    `RFlat`, and at either end `IDMap` or `IDMap2`.

    >>> index = faiss.index_factory(64, "IDMap,OPQ16,IVF256,PQ16,RFlat")
    >>> faiss.extract_index_ivf(index).nlist
    256
    """
    parts = description.split(",")
    for end in (0, -1):
        if parts[end] in ID_MAPS and len(parts) > 1:
            id_map = ID_MAPS[parts.pop(end)]
            return id_map(index_factory(d, ",".join(parts), metric))
    if parts[-1] in ("RFlat", "Refine(Flat)") and len(parts) > 1:
        return IndexRefineFlat(index_factory(d, ",".join(parts[:-1]), metric))
    if len(parts) > 1 and (transform := _transform(d, parts[0])):
        inner = index_factory(transform.d_out, ",".join(parts[1:]), metric)
        if not isinstance(inner, IndexPreTransform):
            inner = IndexPreTransform(inner)
        inner.prepend_transform(transform)
        return inner
    if description == "Flat":
        return IndexFlat(d, metric)
    if description in SCALAR_TYPES:
        return IndexScalarQuantizer(d, SCALAR_TYPES[description], metric)
    if codes := re.fullmatch(r"PQ(\d+)(?:x(\d+))?(?:np)?", description):
        return IndexPQ(d, int(codes[1]), int(codes[2] or 8), metric)
    if lists := re.fullmatch(r"IVF(\d+)([kM]?),(Flat|SQ8|SQfp16|RaBitQ[1-8]?|PQ(\d+)(?:x(\d+))?(np)?)", description):
        return _ivf_index(d, lists, metric)
    nearest = next(advice for family, advice in NEAREST.items() if re.search(family, description))
    raise refusal(f"the index {description!r}", nearest)


def _transform(d: int, name: str) -> VectorTransform | None:
    if rotation := re.fullmatch(r"OPQ(\d+)(?:_(\d+))?", name):
        return OPQMatrix(d, int(rotation[1]), int(rotation[2] or -1))
    if random := re.fullmatch(r"RR(\d*)", name):
        return RandomRotationMatrix(d, int(random[1] or d))
    if pca := re.fullmatch(r"PCA(W?)(R?)(\d+)", name):
        return PCAMatrix(d, int(pca[3]), -0.5 if pca[1] else 0, bool(pca[2]))
    return NormalizationTransform(d) if name in ("L2norm", "L2Norm") else None


def _ivf_index(d: int, lists: re.Match[str], metric: int) -> IndexIVF:
    count, multiple, coding, m, nbits, plain = lists.groups()
    quantizer, nlist = IndexFlatL2(d) if metric == METRIC_L2 else IndexFlatIP(d), int(count) * MULTIPLES[multiple]
    if coding == "Flat":
        return IndexIVFFlat(quantizer, d, nlist, metric)
    if coding.startswith("RaBitQ"):
        return IndexIVFRaBitQ(quantizer, d, nlist, metric, nb_bits=int(coding.removeprefix("RaBitQ") or 1))
    if coding in SCALAR_TYPES:
        return IndexIVFScalarQuantizer(quantizer, d, nlist, SCALAR_TYPES[coding], metric)
    index = IndexIVFPQ(quantizer, d, nlist, int(m), int(nbits or 8), metric)
    index.do_polysemous_training = not plain
    return index


def try_extract_index_ivf(index: Index) -> IndexIVF | None:
    """The IVF index that `index` is or wraps, or None."""
    inner = innermost(index)
    return inner if isinstance(inner, IndexIVF) else None


def extract_index_ivf(index: Index) -> IndexIVF:
    """The IVF index that `index` is or wraps, as for setting its `nprobe`. Without one, a RuntimeError."""
    if (inner := try_extract_index_ivf(index)) is None:
        raise RuntimeError(f"index is {index!r}, which neither is nor wraps an IVF index")
    return inner


def downcast_index(index: T) -> T:
    """The same object, since every index and transform here already has its own class."""
    return index


class ParameterSpace(Strict):
    """Sets a search parameter on whichever index inside another has it.

    >>> index = faiss.index_factory(8, "IDMap,IVF16,Flat")
    >>> faiss.ParameterSpace().set_index_parameter(index, "nprobe", 4)
    >>> index.index.nprobe
    4
    """

    verbose = 0

    def set_index_parameter(self, index: Index, name: str, val: float) -> None:
        """Sets `nprobe`, `k_factor_rf` (a refined index's `k_factor`) or `verbose`."""
        for layer in layers(index):
            if name == "verbose":
                layer.verbose = bool(val)
            elif name == "k_factor_rf" and isinstance(layer, IndexRefineFlat):
                layer.k_factor = float(val)
                return
            elif name in ("nprobe", "max_codes") and isinstance(layer, IndexIVF):
                setattr(layer, name, 0 if val == float("inf") and name == "max_codes" else int(val))
                return
        if name != "verbose":
            nearest = "nprobe, for an IVF index, or k_factor_rf, for a refined one"
            raise refusal(f"the parameter {name!r} of {index!r}", nearest)

    def set_index_parameters(self, index: Index, description: str) -> None:
        """Sets several, as in "nprobe=8,k_factor_rf=4"."""
        for setting in description.replace(",", " ").split():
            if not (match := re.fullmatch(r"(\w+)=(\d*\.?\d+(e\d+)?|inf)", setting)):
                raise RuntimeError(f"description holds {setting!r}; it must read like 'nprobe=8,k_factor_rf=4'")
            self.set_index_parameter(index, match[1], float(match[2]))
