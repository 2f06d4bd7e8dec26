"""Puts full rows of float16 or int8 into a file's trailer, since Faiss's part can hold them only as float32."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from warpbook.index.codecs import STORAGES, Codec
from warpbook.index.files import reading
from warpbook.index.files.contents import IVFContents, Run
from warpbook.index.files.open_file import FileRows, OpenFile
from warpbook.index.ivf.store import IVFStore
from warpbook.runtime.arrays import to_host

REFINE_STORAGES = ("float32", "float16", "int8")


def for_file(store: IVFStore, contents: IVFContents) -> IVFContents:
    if (full := store.design.full) is None:
        return contents
    refine_on = "device" if store.design.refine_on == "device" else "host"
    settings, sections = {"refine_storage": full.storage, "refine_on": refine_on}, dict(contents.sections)
    if full.is_residual and store.quantizer is not None:
        vectors = store.most_exact
        sections["full learnt"] = vectors.codec.learnt
        sections["full codes"] = (to_host(vectors.codes_at(run)).ravel() for run in vectors.lists.runs())
    return replace(contents, settings={**contents.settings, **settings}, sections=sections)


def codec_in(contents: IVFContents) -> Codec | None:
    kind = STORAGES[contents.settings.get("refine_storage", "float32")]
    return kind(contents.dim, *map(np.array, contents.sections.get("full learnt", ()))) if contents.refine else None


def read_leaving_rows(path: Any, metric: str | None) -> Any:
    """The `Contents` of a file in which the full rows stay, as float32 in Faiss's part or as codes in the trailer."""
    whole = (opened := OpenFile(path)).mapped()
    contents = reading.read_leaving_rows(opened, whole, metric)
    if not isinstance(contents, IVFContents) or (codec := codec_in(contents)) is None or not codec.is_residual:
        return contents
    plain, sections = contents.runs, list(contents.sections.get("full codes", ()))

    def runs() -> Iterator[Run]:
        stop = 0
        for run in plain():
            start, stop = stop, stop + len(run.ids)
            yield run._replace(vectors=np.arange(start, stop, dtype=np.uint32)[:, None])  # type: ignore[arg-type]

    return replace(contents, runs=runs, rows_in_file=FileRows(opened, whole, sections, codec.empty_pool(np).row_bytes))


def runs_in(contents: IVFContents, codec: Codec | None) -> Iterator[Run]:
    """Each with its full rows' codes as its `vectors`."""
    if codec is None or not codec.is_residual:
        yield from contents.runs()
        return
    size, sections, left = (
        codec.empty_pool(np).row_bytes,
        iter(contents.sections.get("full codes", ())),
        np.empty(0, "u1"),
    )
    for run in contents.runs():
        while len(left) < (wanted := len(run.ids) * size):
            left = np.concatenate([left, next(sections)])
        yield run._replace(vectors=left[:wanted].reshape(-1, size))
        left = left[wanted:]
