"""Checks the arrays that an index is given, and brings them to its device."""

from collections.abc import Iterator

import numpy as np

from warpbook.runtime.arrays import Array, ArrayLike, array_module, as_array, is_cupy
from warpbook.runtime.call import Call
from warpbook.runtime.memory import scratch_budget
from warpbook.runtime.streaming import chunk_slices, upload_chunks

HOST_CHUNK_BYTES = 32 << 20  # small enough that nearly all of a large batch's copy overlaps the work


def as_float32(array: Array) -> Array:
    with np.errstate(over="ignore"):  # the infinity is reported later
        return array_module(array).ascontiguousarray(array, np.float32)


def chunks(call: Call, x: Array, nlist: int, max_memory: int | None, progress: bool) -> Iterator[tuple[slice, Array]]:
    """The rows to add, on the call's device, as many at a time as the scratch budget allows."""
    # At most two upload buffers or a conversion, unit rows, float16 tiles, residuals and codes; then each list's
    # share of the nominations and counts. A list also has its entries in the old and the new ledger.
    dim, streamed = x.shape[1], call.card is not None and not is_cupy(x)
    row_bytes, fixed_bytes = 24 * dim + 400 + nlist // 32, 64 * nlist
    rows = (scratch_budget(call.card, max_memory) - fixed_bytes) // row_bytes
    if rows < 1 and max_memory is not None:
        raise ValueError(f"max_memory is {max_memory}; adding to this index needs {fixed_bytes + row_bytes} or more")
    rows = max(1, rows if is_cupy(x) else min(rows, HOST_CHUNK_BYTES // (4 * dim)))
    if streamed:
        return upload_chunks(x, rows, dtype=np.float32, progress=progress)
    return ((part, call.place(x[part])) for part in chunk_slices(len(x), rows, progress=progress))


def as_ids(value: ArrayLike) -> Array:
    """Whole numbers in a row, or in the single column that `read_vectors` gives."""
    ids = as_array(value, "ids")
    if ids.dtype.kind not in "iu" and ids.size:
        raise TypeError(f"ids holds {ids.dtype}; it must hold whole numbers that fit in int64")
    if ids.ndim > 1 and ids.shape[1:] != (1,):
        raise ValueError(f"ids has shape {ids.shape}; it must be one-dimensional")
    return ids.reshape(-1)


def new_ids(call: Call, x: Array, ids: ArrayLike | None, next_id: int, id_storage: str) -> tuple[Array, int]:
    """A fresh int64 array of the ids for the rows `x`, and the highest of them."""
    if ids is None:
        highest = next_id + len(x) - 1
        require_ids_fit("the run of automatic ids", 0, highest, id_storage)
        xp = array_module(x) if call.holds(x) else np
        return xp.arange(next_id, highest + 1, dtype=np.int64) if len(x) else xp.empty(0, np.int64), highest
    ids = as_ids(ids)
    if len(ids) != len(x):
        raise ValueError(f"ids has {len(ids)} values and x has {len(x)} rows; each row needs one id")
    ids = call.place(ids) if is_cupy(ids) else ids
    lowest, highest = (int(ids.min()), int(ids.max())) if len(ids) else (0, -1)
    require_ids_fit("ids", lowest, highest, id_storage)
    return ids.astype(np.int64), highest


def require_ids_fit(what: str, lowest: int, highest: int, id_storage: str, *, negative: bool = False) -> None:
    limits = np.iinfo(np.int32 if id_storage == "int32" else np.int64)
    least = limits.min if negative else 0
    if lowest < least or highest > limits.max:
        culprit = f"the negative id {lowest}" if lowest < least else f"the id {highest}"
        raise ValueError(f"{what} holds {culprit}; with id_storage={id_storage!r} ids fit from {least} to {limits.max}")
