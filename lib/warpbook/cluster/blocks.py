"""Cuts what a sharded index is given into blocks: the rows, and each block's own ids and attributes."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import dask
import dask.array
import numpy as np

from warpbook.cluster import tasks
from warpbook.index.attributes.given import as_columns
from warpbook.index.ids import given_ids
from warpbook.runtime.call import Call
from warpbook.search.vectors import as_vectors


def as_dask(x: Any, dim: int) -> Any:
    """The client's own rows are copied into the tasks, from which Dask can then make a lost shard again."""
    if isinstance(x, dask.array.Array):
        return tasks.whole_rows(x, "x")
    with Call("cpu", x) as call:
        return dask.array.from_array(np.array(call.place(as_vectors(x, "x", dim))), ("auto", -1), name=False)


def on_client(client: Any, value: Any) -> Any:
    """A copy, with any Dask collections in it computed."""
    return deepcopy(dask.compute(value, scheduler=client)[0] if _has_tasks(value) else value)


def id_blocks(ids: Any, x: Any, id_storage: str) -> list[Any]:
    if not isinstance(ids, dask.array.Array):
        with Call("cpu") as call:
            ids = dask.array.from_array(given_ids(call, ids, len(x), id_storage)[0], x.chunks[:1], name=False)
    return _column_blocks(ids, x, "ids")


def attribute_blocks(attributes: Any, x: Any, spans: list[range]) -> list[dict[str, Any]]:
    """For each block, a task for each attribute."""
    if dask.is_dask_collection(attributes):  # a Dask DataFrame
        attributes = {name: attributes[name] for name in attributes.columns}
    by_name = {}
    if isinstance(attributes, Mapping):
        by_name = {name: _column_blocks(values, x, name) for name, values in attributes.items() if _has_tasks(values)}
        attributes = {name: values for name, values in attributes.items() if name not in by_name}
    for name in as_columns(attributes, len(x)):  # which checks them
        by_name[name] = [dask.delayed(_part(attributes[name], rows), traverse=False) for rows in spans]
    return [{name: parts[number] for name, parts in by_name.items()} for number in range(len(spans))]


def _part(values: Any, rows: range) -> Any:
    if isinstance(values, str) or not hasattr(values, "__len__"):  # one value for all rows
        return values
    return deepcopy(getattr(values, "iloc", values)[rows.start : rows.stop])


def _column_blocks(values: Any, x: Any, name: str) -> list[Any]:
    values = values.to_dask_array(lengths=True) if hasattr(values, "to_dask_array") else values
    if values.shape not in ((len(x),), (len(x), 1)):
        raise ValueError(f"{name} has shape {values.shape}; it must have a value for each of the {len(x):,} rows of x")
    return [block for _, block in tasks.row_blocks(values.reshape(-1, 1).rechunk((x.chunks[0], 1)), name)]


def _has_tasks(value: Any) -> bool:
    return any(map(dask.is_dask_collection, value.values() if isinstance(value, Mapping) else [value]))
