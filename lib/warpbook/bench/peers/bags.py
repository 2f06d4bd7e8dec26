"""Ids, peers and the limit for the bags notebook."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from warpbook.bench.harness.cases import Skip
from warpbook.ops.quantize import dequantize_rowwise
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import choose_card
from warpbook.runtime.kernels import kernel, round_up
from warpbook.runtime.lazy import cp
from warpbook.runtime.structs import Pointer, Struct, i64, u32

SOURCE = Path(__file__).parent / "kernels/read_rows.cu"
ZIPF = 1.05  # the k-th most popular row is named in proportion to 1 / k^ZIPF
SCATTER = 2_654_435_761  # a prime, which spreads the popular rows over the table
VECTORS_PER_BLOCK = 2048
FBGEMM_TYPES = {32: 0, 16: 1, 8: 2, 4: 3, 2: 4}  # its SparseType, by bits
FBGEMM_ON_GPU, FBGEMM_ON_HOST = 0, 3  # its EmbeddingLocation
CACHE_LINE = 128  # FBGEMM starts each table on one


class Share(Struct, source=SOURCE):
    table: Pointer
    ids: Pointer
    last_vector: i64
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


def words(model: str) -> tuple[Array, list[list[int]]]:
    """A Hugging Face model's word embeddings, and its ids for each paragraph of Python's own manual."""
    try:
        from transformers import AutoModel, AutoTokenizer

        source = str(Path(model).expanduser())
        network = AutoModel.from_pretrained(source, use_kernels=False)  # which would need another package
        table = network.get_input_embeddings().weight.detach().float().numpy()
        paragraphs = [paragraph for text in topics.values() for paragraph in text.split("\n\n")]
        return table, AutoTokenizer.from_pretrained(source)(
            paragraphs, add_special_tokens=False, verbose=False
        ).input_ids
    except ModuleNotFoundError as error:
        raise Skip(f"{error.name} is not installed: install warpbook's extra `models`") from None
    except (OSError, ValueError) as error:
        raise Skip(f"cannot load the model {model!r}: {error}") from None


def row_reader(tables: Sequence[Array], ids: Sequence[Array]) -> Callable[[], None]:
    """One launch that only reads, in each contiguous GPU table, the rows that its int64 ids name."""
    shares: list[bytes] = []
    for table, own in zip(tables, ids, strict=True):
        row_bytes = table.shape[1]
        per_row = (row_bytes + 31 - math.gcd(row_bytes, 16)) // 16  # wherever in a vector the row starts
        last = table.nbytes // 16 - 1
        end = len(own) * per_row if last >= 0 else 0
        share = Share(table=table, ids=own, last_vector=last, row_bytes=row_bytes, per_row=per_row, first=0, end=end)
        shares += map(share.filler("first"), range(0, end, VECTORS_PER_BLOCK))
    card, on_card = choose_card(None, tables[0].device.id), cp.asarray(np.frombuffer(b"".join(shares), np.uint8))
    assert card is not None
    read, sink = kernel(card, SOURCE, "read_rows"), cp.empty(1, np.uint32)
    return lambda: read(len(shares), on_card, sink) if shares else None


def fbgemm_lookup(tables: Sequence[tuple[Any, int]], ids: Any, offsets: Any) -> Callable[[], Any]:
    """FBGEMM's lookup on the same codes, moved ahead into its own layout."""
    import torch

    converted = []
    for packed, bits in tables:
        pair_type = torch.float32 if bits == 8 else torch.float16
        codes, pair = packed.tensor_split([-2 * pair_type.itemsize], dim=1)
        pair = pair.contiguous().view(pair_type).half().view(torch.uint8)
        rows = torch.cat([pair, codes, codes.new_zeros(len(codes), -(codes.shape[1] + 4) % 16)], dim=1)
        converted.append((rows, bits, codes.shape[1] * 8 // bits))
    return fbgemm_kernel(converted, ids, offsets)


def fbgemm_kernel(tables: Sequence[tuple[Any, int, int]], ids: Any, offsets: Any) -> Callable[[], Any]:
    """The operator under `IntNBitTableBatchedEmbeddingBagsCodegen`, without that module's checks and Python.

    A table is its rows in the layout "tbe", its bits and its columns. With 2 bits its GPU kernel gives wrong float32
    results, so there it is asked for float16, which is less to write.
    """
    import torch

    import_module("fbgemm_gpu")  # registers the operator
    starts = [0, *accumulate(round_up(rows.numel(), CACHE_LINE) for rows, _, _ in tables)]
    weights = ids.new_empty(starts[-1], dtype=torch.uint8)
    for start, (rows, _, _) in zip(starts, tables, strict=False):
        weights[start : start + rows.numel()] = rows.flatten()
    first_columns = [0, *accumulate(columns for _, _, columns in tables)]

    def widest(wanted: int) -> int:
        return max((columns for _, bits, columns in tables if bits == wanted), default=0)

    return partial(
        torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function,
        dev_weights=weights,
        uvm_weights=weights[:0],
        weights_placements=ids.new_full([len(tables)], FBGEMM_ON_GPU if ids.is_cuda else FBGEMM_ON_HOST).int(),
        weights_offsets=ids.new_tensor(starts[:-1], dtype=torch.int64),
        weights_tys=weights.new_tensor([FBGEMM_TYPES[bits] for _, bits, _ in tables]),
        D_offsets=ids.new_tensor(first_columns).int(),
        total_D=first_columns[-1],
        max_int2_D=widest(2),
        max_int4_D=widest(4),
        max_int8_D=widest(8),
        max_float16_D=widest(16),
        max_float32_D=0,
        indices=ids.int(),
        offsets=offsets.int(),
        pooling_mode=0,  # a sum
        indice_weights=None,
        output_dtype=FBGEMM_TYPES[16 if ids.is_cuda and widest(2) else 32],
        row_alignment=16,
    )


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
