"""The public call, and the steps that it shares with `EmbeddingTables`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from warpbook.ops.bags import cpu, gpu
from warpbook.ops.bags.arguments import Bags, Table, as_bags, as_table, require_formats, require_valid
from warpbook.ops.quantize import Flag, gather, result_type, take_shortcut
from warpbook.runtime.arrays import Array, ArrayLike, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.devices import held_arch
from warpbook.runtime.memory import refuse_capture
from warpbook.runtime.shortcuts import Launcher, Shortcuts

_shortcuts = Shortcuts(ragged=(1, 3))  # ids and weights


def embedding_bag(
    packed: ArrayLike,
    bits: int,
    ids: ArrayLike,
    offsets: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    mode: str = "sum",
    padding_id: int | None = None,
    *,
    include_last_offset: bool = False,
    scale_dtype: DTypeLike | None = None,
    layout: str = "fused",
    columns: int | None = None,
    dtype: DTypeLike = "float32",
    check: bool = True,
    out: ArrayLike | None = None,
    device: str | None = None,
) -> Any:
    """Pools the rows that each bag of ids names, straight from a packed table.

    Args:
        packed, bits, scale_dtype, layout, columns: A 2-D table from `quantize_rowwise`, as for `dequantize_rowwise`.
            With `bits=16`, a table of float16.
        ids: Row numbers: 2-D with a bag in each row, or 1-D with `offsets`.
        offsets: Where each bag begins in `ids`. With `include_last_offset`, one more says where the last ends.
        weights: A factor for each id, in a sum.
        mode: "sum", "mean" or "max". An empty bag gives zeros.
        padding_id: An id that is left out of its bag, and of the mean's count. It may be −1.
        dtype: "float32", or "float16" or "bfloat16" rounded from it.
        check: Whether an id out of range, offsets that fall, or a row of another format raise an error. If not, such
            an id makes its bag NaN, and a call on GPU arrays never waits.
        out: Where to write the result.
        device: "cpu", "cuda" or "cuda:N". By default that of a GPU input, else the GPU if there is one.

    Returns:
        A row for each bag, as the kind of array that `packed` is.

    >>> packed = wb.quantize_rowwise([[0, 15], [1, 16], [10, 40]], bits=4)
    >>> wb.embedding_bag(packed, 4, ids=[0, 1, 2], offsets=[0, 2])
    array([[ 1., 31.],
           [10., 40.]], dtype=float32)
    """
    options = bits, mode, padding_id, include_last_offset, scale_dtype, layout, columns, dtype, device, held_arch()
    operands = packed, ids, offsets, weights, out
    if (result := take_shortcut(_shortcuts, options, operands, check)) is not None:
        return result

    dtype = result_type(dtype)
    with Call(device, *operands) as call:
        table = as_table("packed", layout, packed, bits, scale_dtype, columns)
        bags = as_bags(ids, offsets, weights, mode, padding_id, include_last_offset)
        pooled = output(call, out, [table], bags, dtype)
        if call.card is not None and not is_cupy(table.packed) and bags.ids.size < len(table.packed):
            table, bags = _only_named_rows(table, bags, check)
        table, bags = table.placed(call), bags.placed(call)
        launcher = pool(call, [table], None, bags, pooled, check)
        result = call.result(pooled, out, bfloat16=dtype == "bfloat16")
        if launcher:
            arrays = table.packed, bags.ids, bags.offsets, bags.weights, pooled
            _shortcuts.learn(options, operands, launcher, arrays, result)
        return result


def output(call: Call, out: ArrayLike | None, tables: Sequence[Table], bags: Bags, dtype: str) -> Array:
    shape = bags.total // len(tables), sum(table.columns for table in tables)
    inputs = {table.name: table.packed for table in tables}
    inputs |= {"ids": bags.ids, "offsets": bags.offsets, "weights": bags.weights}
    return call.output(out, shape, dtype, apart_from=inputs, strided=True)


def pool(
    call: Call, tables: Sequence[Table], listed: gpu.TableList | None, bags: Bags, out: Array, check: bool
) -> Launcher | None:
    """Fills `out` from tables and bags that lie on the call's device. Returns the launcher, if it took one."""
    if not out.size:
        return None
    if call.card is None:
        if check:
            require_valid(tables, bags)
        if cpu.pool(tables, bags, out) and check:
            require_formats(tables, bags)
        return None
    launcher, failed = gpu.launcher(call.card, listed or gpu.TableList(tables), bags, out), Flag(check)
    launcher.launch(tables[0].packed, bags.ids, bags.offsets, bags.weights, out, scalars=[failed.address])
    if failed:
        require_valid(tables, bags)
        require_formats(tables, bags)
    return launcher


def _only_named_rows(table: Table, bags: Bags, check: bool) -> tuple[Table, Bags]:
    """Gathers the rows that the ids name from a table on the host, so that only those are uploaded."""
    refuse_capture("a table on the host")
    if check:
        require_valid([table], bags)
        require_formats([table], bags)
    ids = to_host(bags.ids)
    places = np.arange(ids.size).reshape(ids.shape)
    places[ids == bags.padding_id] = -1
    named = gather(table.packed, ids.ravel())
    return table._replace(packed=named), bags._replace(ids=places, padding_id=-1)
