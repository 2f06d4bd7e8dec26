"""What every public call shares: choosing its device and stream, and the kind of array that it returns."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime import streaming, tensors
from warpbook.runtime.arrays import (
    Array,
    ArrayLike,
    address,
    as_output,
    bfloat16_type,
    gpu_of,
    is_bfloat16,
    is_cupy,
    is_foreign,
    is_torch,
)
from warpbook.runtime.autograd import failing_in_backward, refuse_gradient
from warpbook.runtime.devices import Card, OnGpu, choose_card, require_cuda
from warpbook.runtime.lazy import cp
from warpbook.runtime.leftovers import Leftovers
from warpbook.runtime.memory import require_host_memory, require_scratch, uses_torch_memory
from warpbook.runtime.overlap import overlap, require_apart

_cupy_leftovers = Leftovers(
    idle_bytes=lambda: cp.get_default_memory_pool().free_bytes(),
    release=lambda: cp.get_default_memory_pool().free_all_blocks(),
)


class Call:
    """A context manager. Inside it, `place` brings inputs to the device, and `result` hands an array back.

    The operands are the caller's own objects, `out` among them. Results are the same kind of array as the first.
    For tensors, CuPy works on PyTorch's stream and allocates from PyTorch's memory until the block ends.
    An index passes its `card or "cpu"` as the device.
    """

    __slots__ = ("_first", "_given", "_operands", "_pool_bytes", "_undo", "card")

    def __init__(self, device: Card | str | None, *operands: ArrayLike) -> None:
        self._first, self._given = operands[0] if operands else None, operands
        self._operands = [(x, gpu) for x in operands if (gpu := gpu_of(x)) is not None]  # those on a GPU
        self._undo: ExitStack | None = None
        if isinstance(device, Card):
            require_cuda(device)
            self.card: Card | None = device
        else:
            self.card = choose_card(device, self._operands[0][1] if self._operands else None)

    def __enter__(self) -> Self:
        try:
            if self.card is not None:
                if cp.cuda.runtime.getDevice() != self.card.index:
                    self._on_exit().enter_context(OnGpu(self.card.index))
                self._pool_bytes = cp.get_default_memory_pool().total_bytes()
            for operand, _ in self._operands:
                if not is_cupy(operand):
                    self._choose_stream()
                    break
        except BaseException:
            self._on_exit().close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self.card is not None and exception[0] is None:
                if growth := cp.get_default_memory_pool().total_bytes() - self._pool_bytes:
                    _cupy_leftovers.note(cp.cuda.get_current_stream().ptr, growth)
                (tensors.leftovers if uses_torch_memory() else _cupy_leftovers).tidy()
        finally:
            if self._undo is not None:
                self._undo.close()

    def _on_exit(self) -> ExitStack:
        self._undo = self._undo or ExitStack()
        return self._undo

    def _choose_stream(self) -> None:
        """Works on the stream of the first CuPy array or tensor, and keeps the other library's stream in step."""
        own = self.card.index if self.card else None
        for gpu in {gpu for x, gpu in self._operands if gpu != own and is_torch(x)}:
            # The tensor is about to be read or written from elsewhere, on a stream that is not PyTorch's.
            sys.modules["torch"].cuda.current_stream(gpu).synchronize()
        if own is None:
            return
        here = [x for x, gpu in self._operands if gpu == own and (is_torch(x) or is_cupy(x))]
        if any(map(is_torch, here)):
            ours, theirs = cp.cuda.get_current_stream(), tensors.current_stream(own)
            capturing = theirs.ptr and theirs.is_capturing()  # then no other stream may be waited for
            if is_torch(here[0]) or capturing:
                ours, theirs = theirs, ours
                self._use_torch_stream_and_memory(ours, theirs)
            if ours.ptr != theirs.ptr and any(map(is_cupy, here)) and not capturing:
                ours.wait_event(theirs.record())
                self._on_exit().callback(lambda: theirs.wait_event(ours.record()))
        if any(is_foreign(x) for x, _ in self._operands):
            # Their library knows nothing of our stream, and could reuse their memory or read `out` too early.
            self._on_exit().callback(cp.cuda.get_current_stream().synchronize)

    def _use_torch_stream_and_memory(self, stream: Any, cupys_stream: Any) -> None:
        undo = self._on_exit()
        if stream.ptr != cupys_stream.ptr:
            undo.callback(cupys_stream.use)  # leaving a `with` block forgets a stream that was set by `use`
            undo.enter_context(stream)
        undo.enter_context(cp.cuda.using_allocator(tensors.allocate))

    def holds(self, array: Array) -> bool:
        """Whether `array` already lies on this call's device."""
        return gpu_of(array) == (self.card.index if self.card else None)

    def place(self, array: Array) -> Array:
        """`array` on this call's device: itself if it lies there, else a copy."""
        return _move(array, self.card.index if self.card else None)

    def reach(self, array: Array) -> Array:
        """`array` on this call's device, or left on the host for `stream_rows`."""
        return self.place(array) if is_cupy(array) else array

    def output(
        self,
        out: ArrayLike | None,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        *,
        apart_from: Mapping[str, Array | None] = {},
        may_replace: Iterable[Array] = (),
        host: bool = False,
        strided: bool = False,
    ) -> Array:
        """An array to compute into, on this call's device or the `host`, and C-contiguous unless `strided`.

        It is `out` itself where that will do, and otherwise `result` copies it there. An `out` that overlaps an input
        in `apart_from` is refused, while one that overlaps an input in `may_replace` is only written at the end.
        The `dtype` "bfloat16" gives uint16, for its bits.
        """
        on_host, bfloat16 = host or self.card is None, isinstance(dtype, str) and dtype == "bfloat16"
        dtype = np.uint16 if bfloat16 else dtype
        if out is not None:
            view = as_output(out, "out", bfloat16_bits=True)
            held = "bfloat16" if is_bfloat16(out) else view.dtype
            if view.shape != shape or view.dtype != dtype or is_bfloat16(out) != bfloat16:
                raise ValueError(
                    f"out is {held} {view.shape}; it must be {'bfloat16' if bfloat16 else np.dtype(dtype)} {shape}"
                )
            if is_torch(out) and out.is_floating_point():
                refuse_gradient("out", *self._given)
            require_apart("out", view, **apart_from)
            in_place = (strided or view.flags.c_contiguous) and (not is_cupy(view) if on_host else self.holds(view))
            if in_place and not any(overlap(view, array) for array in may_replace):
                return view
            if self.card is not None:
                require_scratch("a call that cannot write out in place")
        if not on_host:
            return cp.empty(shape, dtype)
        require_host_memory(shape, dtype, "the result")
        return np.empty(shape, dtype)

    def result(
        self, array: Array, out: ArrayLike | None = None, *, bfloat16: bool = False, constant: bool = False
    ) -> Any:
        """`array` as the first operand's kind of array, on its device; or written into `out`, which is returned.

        With `bfloat16`, `array` holds the bits of that type as uint16. Other libraries' GPU arrays give NumPy.
        A gradient through a tensor is an error, unless it is `constant`: one of which nobody expects a gradient.
        """
        if out is None:
            first = self._first
            array = _move(array, gpu_of(first) if is_cupy(first) or is_torch(first) else None)
            if is_torch(first):
                tensor = tensors.as_tensor(array if is_cupy(array) else np.asarray(array))
                tensor = tensor.view(sys.modules["torch"].bfloat16) if bfloat16 else tensor
                return tensor if constant else failing_in_backward(tensor, *self._given)
            return array.view(bfloat16_type()) if bfloat16 else array
        if array is not out:
            view = as_output(out, "out", bfloat16_bits=bfloat16)
            if (address(view), view.strides) != (address(array), array.strides):
                if is_cupy(view) and not self.holds(view):
                    with OnGpu(gpu := view.data.device_id):
                        view[...] = _move(array, gpu)
                        cp.cuda.runtime.deviceSynchronize()  # it was written on a stream that its library does not know
                else:
                    view[...] = _move(array, gpu_of(view))
        return out


def _move(array: Array, gpu: int | None) -> Array:
    if gpu_of(array) == gpu:
        return array
    if is_cupy(array):
        require_host_memory(array.shape, array.dtype, "a copy from the GPU")
        with OnGpu(array.data.device_id):
            array = array.get(order="A")
    if gpu is None:
        return array
    with OnGpu(gpu):
        return streaming.upload(array)
