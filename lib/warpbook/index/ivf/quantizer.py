"""What training produces: the centres that pick a row's list, and the codec that stores it there."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warpbook.index.codecs.codec import Codec
from warpbook.index.codecs.product import Product
from warpbook.index.codecs.rotation import rotated, train_rotation
from warpbook.index.codecs.scalar import RANGE_ROWS, Float16, Float32, Int8
from warpbook.index.files.contents import IVFContents, ProductCoding, ScalarCoding
from warpbook.index.ivf.lists import Batch, made_once
from warpbook.ops.kmeans.api import steps_for
from warpbook.ops.kmeans.sampling import ROWS_PER_CENTRE, sample
from warpbook.ops.kmeans.steps import Centres
from warpbook.runtime.arrays import Array, array_module
from warpbook.runtime.call import Call


class Design(NamedTuple):
    """What an index is asked to be, before it has learnt anything."""

    dim: int
    nlist: int
    metric: str
    coding: ScalarCoding | ProductCoding
    rotates: bool = False
    keeps_vectors: bool = False
    # Only Faiss's indexes differ in these two: codes of the rows themselves, and lists picked by the other metric.
    by_residual: bool = True
    centres_inner_product: bool = False
    like_faiss: bool = False  # 8 bits clip what leaves their ranges, and a filter does not widen the probes

    @property
    def codewords(self) -> int:
        return int(2**self.coding.nbits) if isinstance(self.coding, ProductCoding) else 1


@dataclass(frozen=True, eq=False)
class Quantizer:
    coarse: Centres  # like the codes, they lie in the rotated space
    codec: Codec
    inner_product: bool  # the metric of scores. In a Faiss file, the one that picks lists may differ.
    rotation: Array | None
    kept_codec: Float32 | None  # for the vectors that `refine` keeps, which are not rotated

    @classmethod
    def of(cls, design: Design, coarse: Centres, codec: Codec, rotation: Array | None) -> "Quantizer":
        kept = None
        if design.keeps_vectors:
            kept = Float32(coarse.values if rotation is None else rotated(coarse.values, rotation.T))
        return cls(coarse, codec, design.metric != "l2", rotation, kept)

    @property
    def nbytes(self) -> int:
        arrays = self.rotation, self.codec.origins, self.kept_codec and self.kept_codec.origins
        own = sum(array.nbytes for array in arrays if array is not None and array is not self.coarse.values)
        return int(self.coarse.nbytes + self.codec.nbytes + own)

    @made_once
    def wide_centres(self) -> tuple[Array, Array, Array]:
        """For choosing probes on the CPU, in float64: the first centre, all of them less that, and their squares."""
        origin = self.coarse.values[0].astype(np.float64)
        centred = self.coarse.values - origin
        return origin, centred, np.square(centred).sum(axis=1)

    def rotated(self, x: Array) -> Array:
        return x if self.rotation is None else rotated(x, self.rotation)

    def encode(self, x: Array, ids: Array, bad: Array) -> Batch:
        """A row with NaN or infinity, or one that the codec cannot hold, sets `bad[0]`."""
        turned = self.rotated(x)
        labels = self.coarse.nearest(turned, bad)
        return Batch(labels, self.codec.encode(turned, labels, bad), ids, x.view(np.uint8) if self.kept_codec else None)


def _origins(design: Design, centres: Array) -> Array:
    shared = design.by_residual or design.coding == ScalarCoding("float32")
    return centres if shared else array_module(centres).zeros_like(centres)


def train(design: Design, x: Array, seed: int, centres: Array | None, iterations: int) -> Quantizer:
    """`x` is a float32 sample, on the index's device. With `centres`, only the rest is learnt."""
    coding, kmeans, rotation = design.coding, steps_for(x), None
    if centres is None:
        rows = sample(x, ROWS_PER_CENTRE * design.nlist, seed)
        centres = kmeans.train_centres(
            rows, design.nlist, iterations=iterations, seed=seed, spherical=design.centres_inner_product
        )
    coarse, origins = kmeans.Centres(centres, design.centres_inner_product), _origins(design, centres)
    if isinstance(coding, ScalarCoding):
        if coding.storage == "float16" and len(x) and not design.like_faiss:
            Float16.require_normal(x)
        if coding.storage != "int8":
            return Quantizer.of(design, coarse, (Float32 if coding.storage == "float32" else Float16)(origins), None)
        x = sample(x, RANGE_ROWS, seed)
        return Quantizer.of(design, coarse, Int8.trained(origins, x, coarse.nearest(x), clips=design.like_faiss), None)

    if design.rotates:
        x = sample(x, ROWS_PER_CENTRE * design.codewords, seed)
        rotation = train_rotation(x - origins[coarse.nearest(x)], coding.m, coding.nbits, seed)
        x, centres = rotated(x, rotation), rotated(centres, rotation)
        coarse, origins = kmeans.Centres(centres, design.centres_inner_product), _origins(design, centres)
    around = coarse if design.by_residual else kmeans.Centres(origins[:1], False)
    codebooks = kmeans.train_codebooks(x, around, coding.m, coding.nbits, seed=seed)
    return Quantizer.of(design, coarse, Product(origins, codebooks), rotation)


def read(call: Call, design: Design, contents: IVFContents) -> Quantizer:
    """From a trained index's file."""

    def own(array: Array) -> Array:
        return call.place(np.array(array, np.float32, order="C"))

    coding, centres = contents.coding, own(contents.centres)
    origins = _origins(design, centres)
    codec: Codec
    if isinstance(coding, ProductCoding):
        codec = Product(origins, own(coding.codebooks))
    elif coding.storage == "int8":
        codec = Int8(origins, coding.minimum, coding.range)
    else:
        codec = Float32(origins) if coding.storage == "float32" else Float16(origins)
    rotation = None if contents.rotation is None else own(contents.rotation)
    return Quantizer.of(design, steps_for(centres).Centres(centres, design.centres_inner_product), codec, rotation)
