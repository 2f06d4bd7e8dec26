"""`load_index`: opens a file as whichever kind of index it holds."""

from dataclasses import replace
from typing import Any

from warpbook.index.base import Index
from warpbook.index.files import reading
from warpbook.index.flat import FlatIndex
from warpbook.index.ivf import full_codes
from warpbook.index.ivf.api import IVFIndex, IVFPQIndex
from warpbook.runtime.checks import one_of

CLASSES: dict[str, type[Index[Any]]] = {kind.__name__: kind for kind in (FlatIndex, IVFIndex, IVFPQIndex)}


def load_index(
    path: reading.Origin,
    *,
    metric: str | None = None,
    id_storage: str | None = None,
    refine_on: str | None = None,
    device: str | None = None,
) -> Any:
    """The `FlatIndex`, `IVFIndex` or `IVFPQIndex` in a file that `save` or `faiss.write_index` wrote.

    `path` may also be an open binary file, or a file's bytes. All of it is checked before the index is allocated.
    `metric="cosine"` is for an inner-product file of unit rows that another program wrote. `id_storage` moves an
    IVF index's ids from where they were when it was saved. `refine_on` does that for the full vectors of `refine`:
    to the "device" or the "host", or with "file" they are read from the file as searches need them.

    >>> import io
    >>> index, file = wb.FlatIndex(2, metric="cosine"), io.BytesIO()
    >>> ids = index.add(np.eye(2))
    >>> index.save(file)
    >>> wb.load_index(file.getvalue())
    <FlatIndex of 2 vectors, dim=2, metric='cosine'>
    """
    if one_of(refine_on, "refine_on", (None, "device", "host", "file")) == "file":
        contents = full_codes.read_leaving_rows(path, metric)
    else:
        contents = reading.read(path, metric=metric)
    if refine_on is not None:
        if not getattr(contents, "refine", 0):
            name = reading.name_of(path)
            raise ValueError(f"refine_on is {refine_on!r}, but {name} holds an index that was made without refine=")
        contents = replace(contents, settings={**contents.settings, "refine_on": refine_on})
    return CLASSES[contents.index_class]._opened(contents, reading.name_of(path), id_storage, device)
