"""Keeps a call from silently ending a gradient, or from being frozen into a trace.

Our kernels read a tensor's memory directly, so neither autograd nor `torch.jit.trace` sees what they compute.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

NO_GRADIENT = (
    "this result of warpbook has no gradient. Detach the call's inputs; or compute it again in PyTorch, from the ids "
    "that a search found, or with the modules of warpbook.torch"
)


def is_tracing() -> bool:
    return sys.modules["torch"]._C._is_tracing()  # type: ignore[no-any-return]


def is_forward_mode() -> bool:
    return sys.modules["torch"].autograd.forward_ad._current_level >= 0  # type: ignore[no-any-return]


def needs_gradient(value: Any) -> bool:
    """Whether it is a tensor that autograd is following, in either direction."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not torch.is_tensor(value):
        return False
    if value.requires_grad and torch.is_grad_enabled():
        return True
    if not is_forward_mode():
        return False
    in_operator = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutogradFunctionality)
    return not in_operator and torch.autograd.forward_ad.unpack_dual(value).tangent is not None


def refuse_tracing(name: str) -> None:
    if is_tracing():
        raise TypeError(
            f"{name} is being traced, and torch.jit.trace would keep this call's present answer for every input; "
            "make the call outside the traced code"
        )


def refuse_gradient(name: str, *operands: Any) -> None:
    """For a call that writes into `name`, which autograd cannot follow."""
    if any(map(needs_gradient, operands)):
        raise ValueError(
            f"{name} is written in place, which passes no gradient, but a tensor of this call requires one; "
            "detach it, use torch.no_grad(), or let the call return a new tensor"
        )


def failing_in_backward(result: Any, *operands: Any) -> Any:
    """`result`, tied to the operands that need a gradient, so that asking for one through it is an error."""
    followed = [x for x in operands if needs_gradient(x)]
    return _no_gradient().apply(lambda: result, *followed) if followed and result.is_floating_point() else result


@cache
def _no_gradient() -> Any:
    def forward(ctx: Any, result: Callable[[], Any], *operands: Any) -> Any:
        return result()  # a tensor that came in as an argument would leave as a view, which cannot be changed in place

    def refuse(ctx: Any, *gradients: Any) -> None:
        raise NotImplementedError(NO_GRADIENT)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(refuse), "jvp": staticmethod(refuse)}
    return type("NoGradient", (sys.modules["torch"].autograd.Function,), methods)
