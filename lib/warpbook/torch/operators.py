"""`matmul` and `linear`: PyTorch's functions of those names, computed by `gemm`."""

import torch
from torch import Tensor

from warpbook.ops.gemm.autograd import differentiable_gemm


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul(a, b)`, computed by `warpbook.gemm`. It works under autograd, `vmap`, `compile` and `export`.

    Types other than float32, float64 and their complex forms, and products under autocast, go to PyTorch.

    >>> import torch, warpbook.torch as wbt
    >>> a = torch.ones(2, 3, requires_grad=True)
    >>> wbt.matmul(a, torch.tensor([1.0, 2.0, 3.0])).sum().backward()
    >>> a.grad[0]
    tensor([1., 2., 3.])
    """
    if not _is_ours(a, b) or not (a.ndim and b.ndim):
        return torch.matmul(a, b)
    return differentiable_gemm(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`: `x @ weight.T + bias`, with the bias added in the product. Otherwise as `matmul`.

    >>> import torch, warpbook.torch as wbt
    >>> wbt.linear(torch.ones(1, 3), torch.ones(2, 3), torch.tensor([0.0, 10.0]))
    tensor([[ 3., 13.]])
    """
    if not _is_ours(x, weight, *(() if bias is None else (bias,))) or not x.ndim or weight.ndim != 2:
        return torch.nn.functional.linear(x, weight, bias)
    return differentiable_gemm(x, weight.T, bias)


def _is_ours(first: Tensor, *others: Tensor) -> bool:
    """Operands that do not match are left to PyTorch too, whose errors its users know."""
    return (
        first.dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)
        and first.device.type in ("cpu", "cuda")
        and not torch.is_autocast_enabled(first.device.type)
        and all((x.dtype, x.device, x.layout) == (first.dtype, first.device, torch.strided) for x in (first, *others))
    )
