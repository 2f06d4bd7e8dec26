"""`load_index`: opens a file as whichever kind of index it holds."""

from typing import Any

from warpbook.index.base import Index
from warpbook.index.files import reading
from warpbook.index.flat import FlatIndex
from warpbook.index.ivf.api import IVFIndex, IVFPQIndex

CLASSES: dict[str, type[Index[Any]]] = {kind.__name__: kind for kind in (FlatIndex, IVFIndex, IVFPQIndex)}


def load_index(
    path: reading.Origin, *, metric: str | None = None, id_storage: str | None = None, device: str | None = None
) -> Any:
    """The `FlatIndex`, `IVFIndex` or `IVFPQIndex` in a file that `save` or `faiss.write_index` wrote.

    `path` may also be an open binary file, or a file's bytes. All of it is checked before the index is allocated.
    `metric="cosine"` is for an inner-product file of unit rows that another program wrote. `id_storage` moves an
    IVF index's ids from where they were when it was saved.

    >>> import io
    >>> index, file = wb.FlatIndex(2, metric="cosine"), io.BytesIO()
    >>> ids = index.add(np.eye(2))
    >>> index.save(file)
    >>> wb.load_index(file.getvalue())
    <FlatIndex of 2 vectors, dim=2, metric='cosine'>
    """
    contents = reading.read(path, metric=metric)
    return CLASSES[contents.index_class]._opened(contents, reading.name_of(path), id_storage, device)
