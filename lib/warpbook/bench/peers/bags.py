"""Ids, peers and the limit for the bags notebook."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from warpbook.bench.harness.cases import Skip
from warpbook.ops.quantize import dequantize_rowwise
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import choose_card
from warpbook.runtime.kernels import kernel
from warpbook.runtime.lazy import cp
from warpbook.runtime.structs import Pointer, Struct, u32

SOURCE = Path(__file__).parent / "kernels/read_rows.cu"
ZIPF = 1.05  # the k-th most popular row is named in proportion to 1 / k^ZIPF
SCATTER = 2_654_435_761  # a prime, which spreads the popular rows over the table
VECTORS_PER_BLOCK = 2048


class Share(Struct, source=SOURCE):
    table: Pointer
    ids: Pointer
    row_bytes: u32
    per_row: u32
    first: u32
    end: u32


def draw_ids(distribution: str, count: int, rows: int, seed: int = 0) -> Array:
    """`count` row numbers, "uniform" or "zipf"."""
    uniform = np.random.default_rng(seed).random(count)
    if distribution == "uniform":
        return (uniform * rows).astype(np.int64)
    ranks = (1 + uniform * (rows ** (1 - ZIPF) - 1)) ** (1 / (1 - ZIPF))
    return ranks.astype(np.int64) * SCATTER % rows


def row_reader(tables: Sequence[Array], ids: Sequence[Array]) -> Callable[[], None]:
    """One launch that only reads, in each contiguous GPU table, the rows that its int64 ids name."""
    shares: list[bytes] = []
    for table, own in zip(tables, ids, strict=True):
        row_bytes = table.shape[1]
        per_row = (row_bytes + 31 - math.gcd(row_bytes, 16)) // 16  # wherever in a vector the row starts
        end = len(own) * per_row
        share = Share(table=table, ids=own, row_bytes=row_bytes, per_row=per_row, first=0, end=end)
        shares += map(share.filler("first"), range(0, end, VECTORS_PER_BLOCK))
    card, on_card = choose_card(None, tables[0].device.id), cp.asarray(np.frombuffer(b"".join(shares), np.uint8))
    assert card is not None
    read, sink = kernel(card, SOURCE, "read_rows"), cp.empty(1, np.uint32)
    return lambda: read(len(shares), on_card, sink)


def float16_lookup(tables: Sequence[tuple[Any, int]], ids: Any, offsets: Any) -> Callable[[], Any]:
    """`F.embedding_bag` on each table, decoded ahead to float16. PyTorch has no call for several tables."""
    import torch

    bags, calls = (len(offsets) - 1) // len(tables), []
    for number, (packed, bits) in enumerate(tables):
        own = offsets[number * bags : (number + 1) * bags + 1]
        half = dequantize_rowwise(packed, bits, dtype="float16", device=str(packed.device))
        calls.append((ids[own[0] : own[-1]], half, own[:-1] - own[0]))

    def look_up() -> Any:
        pooled = [torch.nn.functional.embedding_bag(*arguments, mode="sum") for arguments in calls]
        return pooled[0] if len(pooled) == 1 else torch.cat(pooled, dim=1)

    return look_up


def quantized_lookup(packed: Any, bits: int, ids: Any, offsets: Any) -> Callable[[], Any]:
    """PyTorch's own operator for packed rows, which on the CPU is FBGEMM."""
    import torch

    if packed.is_cuda and bits == 2:
        raise Skip("PyTorch has no 2-bit lookup for CUDA")
    if packed.is_cuda and packed.shape[1] % 4:  # the scale and bias always fill whole words
        raise Skip("PyTorch's lookup for CUDA needs the codes of a row to fill 4-byte words")
    operator = getattr(torch.ops.quantized, f"embedding_bag_{'byte' if bits == 8 else f'{bits}bit'}_rowwise_offsets")
    return lambda: operator(packed, ids, offsets, include_last_offset=True)
