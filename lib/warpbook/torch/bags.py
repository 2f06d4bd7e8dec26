"""Quantized stand-ins for a trained `nn.EmbeddingBag` or `nn.Embedding`."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from warpbook.ops.bags import MODES, embedding_bag
from warpbook.ops.quantize import choose_format, quantize_rowwise
from warpbook.runtime.autograd import needs_gradient
from warpbook.runtime.checks import one_of, whole_number


class _QuantizedTable(nn.Module):
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        bits: int,
        scale_dtype: Any,
        padding_idx: int | None,
        device: Any,
        dtype: Any,
    ) -> None:
        super().__init__()
        format = choose_format(bits, scale_dtype)
        self.num_embeddings = rows = whole_number(num_embeddings, "num_embeddings")
        self.embedding_dim = whole_number(embedding_dim, "embedding_dim", at_least=1)
        self.bits, self.scale_dtype = format.bits, str(format.scale_dtype)
        if padding_idx is not None and whole_number(padding_idx, "padding_idx", at_least=-rows) >= rows:
            raise ValueError(f"padding_idx is {padding_idx}; it must be less than num_embeddings, {rows}")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        row_bytes = format.row_bytes(self.embedding_dim)
        self.register_buffer("packed", torch.zeros((rows, row_bytes), dtype=torch.uint8, device=device))
        self.register_buffer("_like_result", torch.empty(0, dtype=dtype, device=device), persistent=False)

    @classmethod
    def _quantize(cls, module: Any, kind: type, bits: int, scale_dtype: Any, clip: str, *kept: str) -> Self:
        """`kept` names the options that carry over from `module`."""
        if not issubclass(type(module), kind):
            raise TypeError(f"module is a {type(module).__name__}; it must be a torch.nn.{kind.__name__}")
        weight = module.weight.detach()
        if module.max_norm is not None:
            weight = weight.renorm(module.norm_type, 0, module.max_norm)
        options = {name: getattr(module, name) for name in ("padding_idx", *kept)}
        rows, columns = weight.shape
        table = cls(rows, columns, bits, scale_dtype=scale_dtype, **options, device=weight.device, dtype=weight.dtype)
        quantize_rowwise(weight, bits, scale_dtype=scale_dtype, clip=clip, out=table.packed)
        return table

    def _look_up(
        self, ids: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, padding: int | None, last: bool
    ) -> Tensor:
        # The registered operator's dispatch would double the time of a small call, so it is used only where needed.
        recorded = torch.compiler.is_compiling() or torch.jit.is_tracing() or needs_gradient(weights)
        pool, table = _operator if recorded else _pool, (self.scale_dtype, self.embedding_dim, self._like_result.dtype)
        return pool(self.packed, self.bits, ids, offsets, weights, mode, padding, last, *table)

    def _describe(self, options: str) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.bits}{options}{padding}"


class QuantizedEmbeddingBag(_QuantizedTable):
    """An `nn.EmbeddingBag` for inference, whose table is the uint8 buffer `packed`.

    `from_float` makes one from a trained module. The constructor makes one full of zeros, for `load_state_dict`.

    Args:
        num_embeddings, embedding_dim, mode, include_last_offset, padding_idx, device: As for `nn.EmbeddingBag`.
        bits, scale_dtype: As for `warpbook.quantize_rowwise`.
        dtype: That of the results. `half()` and `to()` change it, as they would a float table's.

    >>> import torch, warpbook.torch as wbt
    >>> bag = wbt.QuantizedEmbeddingBag(1000, 64, bits=4, mode="sum")
    >>> bag.state_dict()["packed"].shape
    torch.Size([1000, 36])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        bits: int = 4,
        *,
        scale_dtype: Any = None,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, bits, scale_dtype, padding_idx, device, dtype)
        self.mode, self.include_last_offset = one_of(mode, "mode", MODES), include_last_offset

    @classmethod
    def from_float(cls, module: nn.EmbeddingBag, bits: int = 4, *, scale_dtype: Any = None, clip: str = "none") -> Self:
        """Quantizes a trained module where it lies, and leaves it as it was.

        Args:
            module: Its options, device and type carry over. Its `max_norm` is applied to every row now.
            bits, scale_dtype, clip: As for `warpbook.quantize_rowwise`.

        Returns:
            The stand-in.

        >>> import torch, warpbook.torch as wbt
        >>> trained = torch.nn.EmbeddingBag.from_pretrained(torch.tensor([[0.0, 15], [2, 17]]))
        >>> wbt.QuantizedEmbeddingBag.from_float(trained, bits=4)
        QuantizedEmbeddingBag(2, 2, bits=4, mode='mean')
        """
        return cls._quantize(module, nn.EmbeddingBag, bits, scale_dtype, clip, "mode", "include_last_offset")

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Pools as `nn.EmbeddingBag` does, with the same arguments. Only `per_sample_weights` get a gradient.

        An id out of range is an IndexError on the CPU. On a GPU the call never waits, and that id's bag is NaN.

        >>> import torch, warpbook.torch as wbt
        >>> trained = torch.nn.EmbeddingBag.from_pretrained(torch.tensor([[0.0, 15], [2, 17]]))
        >>> wbt.QuantizedEmbeddingBag.from_float(trained)(torch.tensor([[0, 1]]))
        tensor([[ 1., 16.]])
        """
        return self._look_up(input, offsets, per_sample_weights, self.mode, self.padding_idx, self.include_last_offset)

    def extra_repr(self) -> str:
        return self._describe(f", mode={self.mode!r}")


class QuantizedEmbedding(_QuantizedTable):
    """An `nn.Embedding` for inference, whose table is the uint8 buffer `packed`.

    `from_float` makes one from a trained module. The constructor makes one full of zeros, for `load_state_dict`.

    Args:
        num_embeddings, embedding_dim, padding_idx, device: As for `nn.Embedding`.
        bits, scale_dtype, dtype: As for `QuantizedEmbeddingBag`.

    >>> import warpbook.torch as wbt
    >>> wbt.QuantizedEmbedding(1000, 64, bits=8)
    QuantizedEmbedding(1000, 64, bits=8)
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        bits: int = 4,
        *,
        scale_dtype: Any = None,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_embeddings, embedding_dim, bits, scale_dtype, padding_idx, device, dtype)

    @classmethod
    def from_float(cls, module: nn.Embedding, bits: int = 4, *, scale_dtype: Any = None, clip: str = "none") -> Self:
        """Quantizes a trained module, as `QuantizedEmbeddingBag.from_float` does.

        >>> import torch, warpbook.torch as wbt
        >>> wbt.QuantizedEmbedding.from_float(torch.nn.Embedding(10, 4, padding_idx=0))
        QuantizedEmbedding(10, 4, bits=4, padding_idx=0)
        """
        if isinstance(module, nn.Embedding) and type(module).forward is not nn.Embedding.forward:
            raise TypeError(
                f"module is a {type(module).__name__}, whose own forward would be lost; quantize "
                "torch.nn.Embedding.from_pretrained(module.weight), and add what that forward does"
            )
        return cls._quantize(module, nn.Embedding, bits, scale_dtype, clip)

    def forward(self, input: Tensor) -> Tensor:
        """The row of each id, for ids of any shape. As in `nn.Embedding`, `padding_idx` gives its row like any other.

        An id out of range is an IndexError on the CPU. On a GPU the call never waits, and that id's row is NaN.

        >>> import torch, warpbook.torch as wbt
        >>> trained = torch.nn.Embedding.from_pretrained(torch.tensor([[0.0, 15], [2, 17]]))
        >>> wbt.QuantizedEmbedding.from_float(trained)(torch.tensor([1]))
        tensor([[ 2., 17.]])
        """
        rows = self._look_up(input.reshape(-1, 1), None, None, "sum", None, False)
        return rows.view(*input.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return self._describe("")


def _pool(
    packed: Tensor,
    bits: int,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    padding_id: int | None,
    include_last_offset: bool,
    scale_dtype: str,
    columns: int,
    dtype: torch.dtype,
) -> Tensor:
    on_cpu, widened = not packed.is_cuda, dtype == torch.float64
    pooled = embedding_bag(
        packed,
        bits,
        ids,
        offsets,
        None if weights is None else weights.detach(),
        mode,
        padding_id,
        include_last_offset=include_last_offset,
        scale_dtype=scale_dtype,
        columns=columns,
        dtype=torch.float32 if widened else dtype,
        check=on_cpu,
        device="cpu" if on_cpu else None,
    )
    return pooled.double() if widened else pooled


def _shape_only(packed: Tensor, bits: int, ids: Tensor, offsets: Tensor | None, *options: Any) -> Tensor:
    *_, include_last_offset, _, columns, dtype = options
    bags = ids.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)
    return packed.new_empty((bags, columns), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    packed, ctx.bits, ids, offsets, _, _, ctx.padding_id, _, ctx.scale_dtype, ctx.columns, _ = inputs
    ctx.save_for_backward(packed, ids, offsets)


def _gradient_of_weights(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """For each id, the dot product of its row and its bag's gradient."""
    packed, ids, offsets = ctx.saved_tensors
    options = "sum", ctx.padding_id, False, ctx.scale_dtype, ctx.columns, upstream.dtype
    rows = _operator(packed, ctx.bits, ids.reshape(-1, 1), None, None, *options).view(*ids.shape, ctx.columns)
    if offsets is None:
        upstream = upstream.unsqueeze(1)
    else:
        bags = torch.bucketize(torch.arange(len(ids), device=ids.device), offsets, right=True) - 1
        upstream = nn.functional.pad(upstream, (0, 0, 0, 1))[bags]  # ids beyond the last offset get zeros
    return None, None, None, None, (rows * upstream).sum(-1), *[None] * len(options)


_operator = torch.library.custom_op("warpbook::embedding_bag", _pool, mutates_args=())
_operator.register_fake(_shape_only)
_operator.register_autograd(_gradient_of_weights, setup_context=_remember)
