"""Reads and writes Faiss's indexes of codes without lists. Each is an IVF index with one list, whose centre is zero."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warpbook.index.codecs import CODECS, Codec
from warpbook.index.files.contents import IVFContents
from warpbook.index.files.fields import Header, Reader, Writer
from warpbook.index.files.ivf import StoredList, list_runs, read_codec_class

TAGS = tuple(dict.fromkeys(kind.unlisted_tag for kind in CODECS if kind.unlisted_tag))
PQ_TAG = b"IxPq"  # which ends with the settings of Faiss's polysemous search


class Unlisted(NamedTuple):
    header: Header
    codec: Codec
    codes: NDArray[np.uint8]  # (total, code size). A row's id is its number.

    def as_one_list(self) -> IVFContents:
        dim, total, trained, metric = self.header
        lists = [StoredList(0, self.codes, np.arange(total))]
        return IVFContents(
            dim=dim,
            metric=metric,
            nlist=1,
            nprobe=1,
            codec=self.codec,
            by_residual=True,
            centres=np.zeros((1, dim), np.float32) if trained else None,
            centres_inner_product=False,
            sizes=np.array([total]),
            runs=lambda: list_runs(lists, dim),
            id_range=(0, total - 1),
        )


def read_unlisted(file: Reader, tag: bytes, header: Header) -> Unlisted:
    kinds = [kind for kind in CODECS if kind.unlisted_tag == tag]
    codec = read_codec_class(file, kinds).read_quantizer(file, header)
    codes, wanted = file.vector("u1", "the codes"), header.total * codec.code_size
    file.require(len(codes) == wanted, f"the codes hold {len(codes):,} bytes, not {wanted:,}")
    file.require(header.trained or not wanted, f"it is untrained but holds {header.total:,} vectors")
    codec.check(file, codes, "the vectors")
    if tag == PQ_TAG:
        search_type, _, _ = file.fields("<i?i", "the type of search")
        file.require(search_type == 0, f"its search is of type {search_type}, not 0, which measures the decoded rows")
    return Unlisted(header, codec, codes.reshape(header.total, codec.code_size))


def write_unlisted(file: Writer, node: Unlisted) -> None:
    header, codec, codes = node
    file.header(codec.unlisted_tag, header)
    if codec.subtype is not None:
        file.fields("<i", codec.subtype)
    codec.write_quantizer(file)
    file.vector(codes, "u1")
    if codec.unlisted_tag == PQ_TAG:
        file.fields("<i?i", 0, False, 8 * codec.code_size + 1)  # a limit on differing bits that no code reaches
