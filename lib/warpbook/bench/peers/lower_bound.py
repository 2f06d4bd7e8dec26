"""Keys and peers for the lower_bound notebook."""

from __future__ import annotations

from typing import Any

import numpy as np

from warpbook.bench.harness.cases import Skip
from warpbook.bench.harness.data import read_data
from warpbook.runtime.arrays import Array, is_cupy

PARETO_SHAPE = 1.2  # as is usual for the pauses in network traffic
FIRST_TIMESTAMP = int(np.datetime64("2024-01-01", "ns").astype(np.int64))


def ramp(xp: Any, indices: Array, size: int, dtype: str) -> Array:
    """The keys at these positions of the ramp 0, 1, 2… A type too narrow for it rises over its finite range."""
    if np.dtype(dtype).itemsize > 2:
        return _as_keys(indices, dtype)
    limits: Any = np.finfo(dtype) if dtype == "float16" else np.iinfo(dtype)
    values = float(limits.min) + indices * ((float(limits.max) - float(limits.min) + 1) / size)
    return _as_keys(values if dtype == "float16" else xp.floor(values), dtype)


def draw(xp: Any, distribution: str, count: int, size: int, dtype: str, seed: int) -> Array:
    """`count` random keys, as from a haystack of `size` keys with this distribution."""
    rng = xp.random.default_rng(seed)
    uniform = rng.random(count)
    match distribution:
        case "ramp":
            return ramp(xp, xp.floor(uniform * size), size, dtype)
        case "uniform":
            limits: Any = np.iinfo(dtype) if np.dtype(dtype).kind in "iu" else np.iinfo("int16")
            values = limits.min + uniform * (limits.max - limits.min)
        case "lognormal":
            values = xp.exp(2 * rng.standard_normal(count))
        case "clustered":  # bursts of about a hundred keys, with gaps a thousand times their width
            values = xp.floor(uniform * size / 100) ** 1.1 * 1000 + rng.standard_normal(count)
        case _:  # duplicates: the k-th most common value takes a share of about 1/k
            values = xp.floor(size**uniform)
    return _as_keys(values, dtype)


def timestamps(xp: Any, count: int, seed: int) -> Array:
    """Nanoseconds since 1970, in bursts: the gaps are at least a microsecond, and follow a Pareto law."""
    gaps = 1000 * (1 - xp.random.default_rng(seed).random(count)) ** (-1 / PARETO_SHAPE)
    return FIRST_TIMESTAMP + xp.cumsum(gaps.astype(np.int64))


def _as_keys(values: Array, dtype: str) -> Array:
    keys = values.astype(dtype)
    if keys.dtype.kind == "c":
        keys.imag = keys.real
    return keys


def read_keys(data: str) -> Array:
    """The 1-D array or single column that FILE[:NAME] names, sorted."""
    matrix = read_data(data)
    if 1 not in matrix.shape:
        raise ValueError(
            f"data holds a {' × '.join(map(str, matrix.shape))} matrix; "
            "keys must be a 1-D array or one column, which FILE:NAME can pick"
        )
    return np.sort(matrix.astype(matrix.dtype.newbyteorder("="), copy=False), axis=None)


def torch_search(haystack: Any, needles: Any, out: Any) -> Any:
    """A call of `torch.searchsorted`, for the key types that it has."""
    if haystack.is_complex() or str(haystack.dtype) in ("torch.uint16", "torch.uint32", "torch.uint64"):
        raise Skip(f"torch.searchsorted does not take {haystack.dtype}")
    import torch

    return lambda: torch.searchsorted(haystack, needles, out=out)


def cub_search(haystack: Array, needles: Array, out: Array) -> Any:
    """CUB's lower bound, built ahead so that only its launch is timed."""
    if not is_cupy(haystack):
        raise Skip("CUB needs a GPU")
    if haystack.dtype.kind == "c":
        raise Skip("cuda.compute has no built-in order for pairs")
    from cuda.compute import make_lower_bound

    arrays = {"d_data": haystack, "d_values": needles, "d_out": out.view(np.uintp)}
    search = make_lower_bound(**arrays)
    return lambda: search(**arrays, num_items=haystack.size, num_values=needles.size, comp=None)
