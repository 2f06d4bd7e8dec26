"""Pooled lookups in NumPy. Bags of one length are pooled together, in chunks that fit the cache."""

from collections.abc import Iterator, Sequence

import numpy as np

from warpbook.ops.bags.arguments import Bags, Table
from warpbook.ops.quantize import gather, is_plausible, narrow, read_codes, read_scales_and_biases
from warpbook.runtime.arrays import Array
from warpbook.runtime.cores import on_cores
from warpbook.runtime.streaming import chunk_slices

CHUNK_VALUES = 1 << 18  # a megabyte once decoded
MOST_IDS = 1024  # of one bag at a time, which also keeps the rounding of a long sum small
VALUES_PER_THREAD = 1 << 21  # fewer take less time than starting a thread


def pool(tables: Sequence[Table], bags: Bags, out: Array) -> bool:
    """Fills `out`, and says whether it met a row of another format."""
    flat = bags._replace(ids=bags.ids.ravel(), weights=None if bags.weights is None else bags.weights.ravel())
    bounds = bags.bounds().clip(0, bags.ids.size)
    begins, lengths = (x.reshape(len(tables), -1) for x in (bounds[:-1], np.diff(bounds).clip(0, None)))
    outs = np.split(out, np.cumsum([table.columns for table in tables[:-1]], dtype=int), axis=1)

    def pool_chunk(chunk: tuple[int, Array]) -> bool:
        number, chosen = chunk
        own = flat._replace(modes=bags.modes[number : number + 1])
        totals, failed = _pool_even(tables[number], own, begins[number, chosen], lengths[number, chosen[0]])
        narrow(totals, rounded := np.empty(totals.shape, out.dtype))
        outs[number][chosen] = rounded
        return failed

    chunks = (
        (number, chosen)
        for number, table in enumerate(tables)
        for chosen in _even_chunks(lengths[number], table.columns)
    )
    values = sum(table.columns * int(lengths[number].sum()) for number, table in enumerate(tables))
    return sum(on_cores(pool_chunk, chunks, values // VALUES_PER_THREAD)) > 0


def _even_chunks(lengths: Array, columns: int) -> Iterator[Array]:
    """The numbers of the bags, in chunks that have one length."""
    order = np.argsort(lengths, kind="stable")
    for alike in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1):
        bag_values = max(1, lengths[alike[0]] * columns, columns)
        for chunk in chunk_slices(len(alike), max(1, CHUNK_VALUES // bag_values)):
            yield alike[chunk]


@np.errstate(all="ignore")  # a bad id or row is NaN
def _pool_even(table: Table, bags: Bags, begins: Array, length: int) -> tuple[Array, bool]:
    (mode,) = bags.modes
    join, nothing = (np.maximum, -np.inf) if mode == "max" else (np.add, 0)
    totals = np.full((len(begins), table.columns), nothing, np.float32)
    counts, failed = np.full((len(begins), 1), length), False
    for part in chunk_slices(length, max(1, min(MOST_IDS, CHUNK_VALUES // max(1, table.columns)))):
        positions = np.arange(part.start, part.stop)[:, None] + begins  # a row for each place in the bags
        ids = bags.ids[positions]
        values, scale, bias = _read(table, ids)
        plausible = is_plausible(scale, bias, table.format)
        if bags.weights is not None:
            scale, bias = scale * bags.weights[positions, None], bias * bags.weights[positions, None]
        if bags.padding_id is not None:
            padding = ids == bags.padding_id
            scale[padding], bias[padding], plausible[padding] = 0, nothing, True
            values[padding] = 0  # a float16 row may hold infinity or NaN
            counts[:, 0] -= padding.sum(axis=0)
        failed |= not plausible.all()

        values *= scale
        values += bias
        join(totals, join.reduce(values), out=totals)
    if mode == "mean":
        totals /= counts.astype(np.float32)
    totals[counts[:, 0] == 0] = 0
    return totals, failed


def _read(table: Table, ids: Array) -> tuple[Array, Array, Array]:
    """The codes, scales and biases of some rows, as float32. Plain float16 values are their own codes."""
    rows = gather(table.packed, ids)
    if table.format.bits == 16:
        values = np.ascontiguousarray(rows[..., : 2 * table.columns]).view(np.float16).astype(np.float32)
        return values, np.ones((*ids.shape, 1), np.float32), np.zeros((*ids.shape, 1), np.float32)
    codes = read_codes(rows, slice(0, table.columns), table.format).astype(np.float32)
    return codes, *read_scales_and_biases(rows, table.format)
