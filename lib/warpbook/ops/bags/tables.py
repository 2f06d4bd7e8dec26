"""Many packed tables that are looked up together."""

from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import DTypeLike

from warpbook.ops.bags import api, gpu
from warpbook.ops.bags.arguments import as_bags, as_table
from warpbook.ops.quantize import result_type, take_shortcut
from warpbook.runtime.arrays import ArrayLike, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.lazy import cp
from warpbook.runtime.shortcuts import Launcher, Shortcuts


class EmbeddingTables:
    """Packed tables of any widths and formats, whose bags are all pooled in one launch.

    Args:
        tables: For each table `(packed, bits)`, which `scale_dtype` and then `columns` may follow, as for
            `embedding_bag`. A table that already lies on the device is not copied.
        device: "cpu", "cuda" or "cuda:N". By default that of a GPU table, else the GPU if there is one.
        layout: That of all the tables. With "tbe", each must give its `columns`.

    >>> users = wb.quantize_rowwise([[0, 15], [1, 16]], bits=4)
    >>> items = wb.quantize_rowwise([[0, 1, 2, 3], [8, 6, 4, 2]], bits=2)
    >>> tables = wb.EmbeddingTables([(users, 4), (items, 2)])
    >>> tables(ids=[1, 0, 1], offsets=[0, 1, 3])  # one sample: user 1, and items 0 and 1
    array([[ 1., 16.,  8.,  7.,  6.,  5.]], dtype=float32)
    """

    def __init__(self, tables: Iterable[Sequence[Any]], device: str | None = None, layout: str = "fused") -> None:
        if not (tables := list(tables)):
            raise ValueError("tables is empty; it must hold at least one (packed, bits)")
        for number, entry in enumerate(tables):
            if not isinstance(entry, tuple | list) or not 2 <= len(entry) <= 4:
                raise TypeError(f"tables[{number}] must be (packed, bits), which scale_dtype and columns may follow")
        with Call(device, *(entry[0] for entry in tables)) as call:
            self._card = call.card
            self._tables = [
                as_table(f"table {number}", layout, *entry).placed(call) for number, entry in enumerate(tables)
            ]
            self._listed = gpu.TableList(self._tables) if call.card else None
            if call.card:
                cp.cuda.get_current_stream().synchronize()  # so that calls on other streams find the tables
        self._shortcuts = Shortcuts(ragged=(0, 2))  # ids and weights

    def __call__(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        weights: ArrayLike | None = None,
        mode: str | Sequence[str] = "sum",
        padding_id: int | None = None,
        *,
        dtype: DTypeLike = "float32",
        check: bool = True,
        out: ArrayLike | None = None,
    ) -> Any:
        """Pools B bags in every table.

        Args:
            ids: 1-D row numbers, table after table.
            offsets: In FBGEMM's order: bag b of table t is `ids[offsets[t * B + b] : offsets[t * B + b + 1]]`.
            mode: "sum", "mean" or "max", or a list with one of those for each table.
            weights, padding_id, dtype, check, out: As for `embedding_bag`.

        Returns:
            B rows with the tables' columns side by side, as the kind of array that `ids` is.

        >>> table = wb.quantize_rowwise([[0, 15], [2, 17]], bits=4)
        >>> wb.EmbeddingTables([(table, 4), (table, 4)])([0, 1, 1], [0, 2, 3], mode="mean")
        array([[ 1., 16.,  2., 17.]], dtype=float32)
        """
        options = tuple(mode) if mode.__class__ is list else mode, padding_id, dtype
        operands = ids, offsets, weights, out
        if (result := take_shortcut(self._shortcuts, options, operands, check)) is not None:
            return result

        dtype = result_type(dtype)
        with Call(self._card or "cpu", *operands) as call:
            bags = as_bags(ids, offsets, weights, mode, padding_id, include_last_offset=True, table_count=len(self))
            if bags.offsets is None or bags.total % len(self):
                held = "is None" if bags.offsets is None else f"has {len(bags.offsets)} entries"
                raise ValueError(f"offsets {held}; B bags in each of {len(self)} tables take {len(self)} × B + 1")
            pooled, bags = api.output(call, out, self._tables, bags, dtype), bags.placed(call)
            launcher = api.pool(call, self._tables, self._listed, bags, pooled, check)
            result = call.result(pooled, out, bfloat16=dtype == "bfloat16")
            if launcher:
                arrays = bags.ids, bags.offsets, bags.weights, pooled
                self._shortcuts.learn(options, operands, self._with_own_table(launcher), arrays, result)
            return result

    def _with_own_table(self, launcher: Launcher) -> Launcher:
        run, first = launcher.run, self._tables[0].packed.data.ptr
        return launcher._replace(run=lambda stream, *others, **length: run(stream, first, *others, **length))

    def __len__(self) -> int:
        return len(self._tables)

    @property
    def columns(self) -> tuple[int, ...]:
        """Each table's width, in the order of the result's columns."""
        return tuple(table.columns for table in self._tables)

    def __repr__(self) -> str:
        place = f"cuda:{self._card.index}" if self._card else "cpu"
        return f"<EmbeddingTables: {len(self)} tables, {sum(self.columns)} columns, on {place}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Tables that were on a GPU open on the default device, so that a machine without one can open them too."""
        entries = [(to_host(x.packed), x.format.bits, str(x.format.scale_dtype), x.columns) for x in self._tables]
        return type(self), (entries, None if self._card else "cpu", self._tables[0].format.layout)
