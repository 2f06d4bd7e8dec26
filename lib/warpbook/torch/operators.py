"""`matmul` and `linear`: `gemm` as a PyTorch operator, with its gradients and its rule for `vmap`."""

from typing import Any

import torch
from torch import Tensor

from warpbook.ops.gemm import gemm


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul(a, b)`, computed by `warpbook.gemm`. It works under autograd, `vmap`, `compile` and `export`.

    Types other than float32 and float64, and products under autocast, go to PyTorch.

    >>> import torch, warpbook.torch as wbt
    >>> a = torch.ones(2, 3, requires_grad=True)
    >>> wbt.matmul(a, torch.tensor([1.0, 2.0, 3.0])).sum().backward()
    >>> a.grad[0]
    tensor([1., 2., 3.])
    """
    if not _is_ours(a, b) or not (a.ndim and b.ndim):
        return torch.matmul(a, b)
    if b.ndim == 1:
        return matmul(a, b.unsqueeze(-1)).squeeze(-1)
    if a.ndim == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    return _differentiable(a, b, None)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`: `x @ weight.T + bias`, with the bias added in the product. Otherwise as `matmul`.

    >>> import torch, warpbook.torch as wbt
    >>> wbt.linear(torch.ones(1, 3), torch.ones(2, 3), torch.tensor([0.0, 10.0]))
    tensor([[ 3., 13.]])
    """
    if not _is_ours(x, weight, *(() if bias is None else (bias,))) or not x.ndim or weight.ndim != 2:
        return torch.nn.functional.linear(x, weight, bias)
    if x.ndim == 1:
        return linear(x.unsqueeze(0), weight, bias).squeeze(-2)
    return _differentiable(x, weight.T, bias)


def _is_ours(first: Tensor, *others: Tensor) -> bool:
    """Operands that do not match are left to PyTorch too, whose errors its users know."""
    return (
        first.dtype in (torch.float32, torch.float64)
        and first.device.type in ("cpu", "cuda")
        and not torch.is_autocast_enabled(first.device.type)
        and all((x.dtype, x.device, x.layout) == (first.dtype, first.device, torch.strided) for x in (first, *others))
    )


def _differentiable(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """The compiler traces an operator's own gradient, but `torch.func` and forward mode need a Function."""
    return _product(a, b, bias) if torch.compiler.is_compiling() else _Product.apply(a, b, bias)


@torch.library.custom_op(
    "warpbook::matmul", mutates_args=(), schema="(Tensor a, Tensor b, Tensor? bias=None) -> Tensor"
)
def _product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Both operands have two axes or more, and `bias` broadcasts over the result."""
    return gemm(
        a.detach(), b.detach(), bias=None if bias is None else bias.detach(), device=None if a.is_cuda else "cpu"
    )


@_product.register_fake
def _result_without_values(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    torch._check(a.shape[-1] == b.shape[-2], lambda: "a's columns must be as many as b's rows")
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


@_product.register_vmap
def _product_of_batches(
    info: Any, axes: tuple[int | None, ...], a: Tensor, b: Tensor, bias: Tensor | None = None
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
    return _product(a, in_front(b, b_axis), None if bias is None else in_front(bias, bias_axis)), 0


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    a, b, bias = inputs
    ctx.save_for_backward(a, b)
    ctx.bias_shape = None if bias is None else bias.shape


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """They are products themselves, which gives second gradients."""
    (a, b), needed = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _summed_product(upstream, b.mT, like=a) if needed[0] else None,
        _summed_product(a.mT, upstream, like=b) if needed[1] else None,
        upstream.sum_to_size(ctx.bias_shape) if ctx.bias_shape is not None and needed[2] else None,
    )


def _summed_product(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """a @ b, summed over the batch axes along which `like` was broadcast."""
    if like.ndim == 2 and a.ndim > 2:  # a weight: the batch joins k, rather than making a gradient for each member
        a, b = a.mT.flatten(0, -2).T, b.flatten(0, -2)
    if like.ndim == 2 and like.stride(0) == 1:  # in a transposed weight's own layout, or autograd would copy it
        return _differentiable(b.T, a.T, None).T
    return _differentiable(a, b, None).sum_to_size(like.shape)


_product.register_autograd(_gradients, setup_context=_remember)


class _Product(torch.autograd.Function):
    generate_vmap_rule = True
    backward = staticmethod(_gradients)

    @staticmethod
    def forward(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        return _product(a, b, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
        _remember(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def jvp(ctx: Any, a_change: Tensor, b_change: Tensor, bias_change: Tensor | None) -> Tensor:
        a, b = ctx.saved_tensors
        return _differentiable(a_change, b, bias_change) + _differentiable(a, b_change, None)
