"""`gemm` as a PyTorch operator, with its gradients and its rule for `vmap`. Importing this imports PyTorch."""

from typing import Any

import torch
from torch import Tensor

from warpbook.ops.gemm import gemm
from warpbook.runtime.arrays import ArrayLike


def differentiable_gemm(
    a: Tensor, b: Tensor, bias: Tensor | None = None, alpha: float = 1.0, route: str = "auto", device: str | None = None
) -> Tensor:
    """alpha a b + bias, where autograd and PyTorch's compilers can see it. By default it runs where `a` lies."""
    if b.ndim == 1:
        bias = None if bias is None else bias.unsqueeze(-1)
        return differentiable_gemm(a, b.unsqueeze(-1), bias, alpha, route, device).squeeze(-1)
    if a.ndim == 1:
        bias = bias.unsqueeze(-2) if bias is not None and bias.ndim else bias
        return differentiable_gemm(a.unsqueeze(0), b, bias, alpha, route, device).squeeze(-2)
    # Compilers and traces record the operator, but `torch.func` and forward mode need a Function.
    multiply = _product if torch.compiler.is_compiling() or torch.jit.is_tracing() else _Product.apply
    return multiply(a, b, bias, alpha, route, device)


def as_tensor_beside(a: Tensor, value: ArrayLike) -> Tensor:
    """Another operand on the device of `a`. Python's own numbers take its type too."""
    return torch.as_tensor(value, dtype=None if hasattr(value, "dtype") else a.dtype, device=a.device)


@torch.library.custom_op("warpbook::matmul", mutates_args=())
def _product(
    a: Tensor, b: Tensor, bias: Tensor | None = None, alpha: float = 1.0, route: str = "auto", device: str | None = None
) -> Tensor:
    """Both operands have two axes or more, and `bias` broadcasts over the result."""
    bias, device = None if bias is None else bias.detach(), device or (None if a.is_cuda else "cpu")
    return gemm(a.detach(), b.detach(), bias=bias, alpha=alpha, route=route, device=device)


@_product.register_fake
def _result_without_values(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    torch._check(a.shape[-1] == b.shape[-2], lambda: "a's columns must be as many as b's rows")
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


@_product.register_vmap
def _product_of_batches(
    info: Any, axes: tuple[int | None, ...], a: Tensor, b: Tensor, bias: Tensor | None = None, *options: Any
) -> tuple[Tensor, int]:
    """The mapped axis becomes one more batch axis, in front of all the others."""
    a_axis, b_axis, bias_axis = (*axes, None)[:3]
    rank = max(a.ndim - (a_axis is not None), b.ndim - (b_axis is not None))

    def in_front(x: Tensor, axis: int | None) -> Tensor:
        x = x.unsqueeze(0) if axis is None else x.movedim(axis, 0)
        return x[(slice(None), *[None] * (rank + 1 - x.ndim))]

    a = in_front(a, a_axis)
    if a_axis is None and b_axis is None:  # only the bias is mapped, and it cannot enlarge the result
        a = a.expand(info.batch_size, *a.shape[1:])
    return _product(a, in_front(b, b_axis), None if bias is None else in_front(bias, bias_axis), *options), 0


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, *ctx.options = inputs
    ctx.save_for_backward(a, b)
    ctx.bias_shape = None if bias is None else bias.shape


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """They are products themselves, which gives second gradients."""
    (a, b), needed = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _summed_product(upstream, b.mH, ctx.options, like=a) if needed[0] else None,
        _summed_product(a.mH, upstream, ctx.options, like=b) if needed[1] else None,
        upstream.sum_to_size(ctx.bias_shape) if ctx.bias_shape is not None and needed[2] else None,
        *[None] * len(ctx.options),
    )


def _summed_product(a: Tensor, b: Tensor, options: list[Any], like: Tensor) -> Tensor:
    """a @ b, summed over the batch axes along which `like` was broadcast."""
    if like.ndim == 2 and a.ndim > 2:  # a weight: the batch joins k, rather than making a gradient for each member
        a, b = a.mT.flatten(0, -2).T, b.flatten(0, -2)
    if like.ndim == 2 and like.stride(0) == 1:  # in a transposed weight's own layout, or autograd would copy it
        return differentiable_gemm(b.T, a.T, None, *options).T
    return differentiable_gemm(a, b, None, *options).sum_to_size(like.shape)


_product.register_autograd(_gradients, setup_context=_remember)


class _Product(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_gradients)

    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: Tensor | None, alpha: float, route: str, device: str | None) -> Tensor:
        return _product(a, b, bias, alpha, route, device)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _remember(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def jvp(ctx: Any, a_change: Tensor, b_change: Tensor, bias_change: Tensor | None, *_: None) -> Tensor:
        a, b = ctx.saved_tensors
        through_a = differentiable_gemm(a_change, b, bias_change, *ctx.options)
        return through_a + differentiable_gemm(a, b_change, None, *ctx.options)
