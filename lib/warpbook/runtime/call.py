"""The frame around every public call: its device, its stream, and the kind of array that it returns."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from warpbook.runtime import streaming
from warpbook.runtime.arrays import Array, ArrayLike, address, as_output, gpu_of, is_cupy, is_torch
from warpbook.runtime.devices import Card, choose_card
from warpbook.runtime.memory import refuse_capture, require_host_memory
from warpbook.runtime.overlap import overlap, require_apart


class Call:
    """Use as

        with Call(device, queries, database) as call:
            queries = call.place(as_array(queries, "queries"))
            found = cpu.search(queries) if call.card is None else gpu.search(call.card, queries)
            return call.result(found)

    The operands are the caller's own objects, and results take after the first.
    An index passes its `card or "cpu"` as the device.
    """

    __slots__ = ("_first", "_operands", "_switches", "card")

    def __init__(self, device: Card | str | None, *operands: ArrayLike) -> None:
        self._operands = operands
        self._first = operands[0] if operands else None
        self._switches: ExitStack | None = None
        if isinstance(device, Card):
            self.card: Card | None = device
            return
        input_gpu = None
        for operand in operands:
            if (input_gpu := gpu_of(operand)) is not None:
                break
        self.card = choose_card(device, input_gpu)

    def __enter__(self) -> Self:
        if self.card is not None:
            cuda = sys.modules["cupy"].cuda
            if cuda.runtime.getDevice() != self.card.index:
                self._switch_to(cuda.Device(self.card.index))
        if "torch" in sys.modules:
            for operand in self._operands:
                if is_torch(operand) and operand.is_cuda:
                    self._follow_torch(operand.device)
                    break
        return self

    def __exit__(self, *exception: object) -> None:
        if self._switches is not None:
            self._switches.close()

    def _switch_to(self, context: Any) -> None:
        self._switches = self._switches or ExitStack()
        self._switches.enter_context(context)

    def _follow_torch(self, device: Any) -> None:
        import cupy as cp

        stream = sys.modules["torch"].cuda.current_stream(device)
        if self.card is None or self.card.index != device.index:
            stream.synchronize()  # the tensor is about to leave its device, on a stream that is not PyTorch's
        elif stream.cuda_stream != cp.cuda.get_current_stream().ptr:
            self._switch_to(cp.cuda.Stream.from_external(_ForeignStream(stream.cuda_stream)))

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
        """
        on_host = host or self.card is None
        if out is not None:
            view = as_output(out, "out")
            if view.shape != shape or view.dtype != dtype:
                raise ValueError(f"out is {view.dtype} {view.shape}; it must be {np.dtype(dtype)} {shape}")
            require_apart("out", view, **apart_from)
            in_place = (strided or view.flags.c_contiguous) and (not is_cupy(view) if on_host else self.holds(view))
            if in_place and not any(overlap(view, array) for array in may_replace):
                return view
            if self.card is not None:
                refuse_capture("a call that cannot write out in place")
        if not on_host:
            return sys.modules["cupy"].empty(shape, dtype)
        require_host_memory(shape, dtype, "the result")
        return np.empty(shape, dtype)

    def result(self, array: Array, out: ArrayLike | None = None) -> Any:
        """`array` as the first operand's kind of array, on its device; or written into `out`, which is returned."""
        if out is None:
            array = _move(array, gpu_of(self._first))
            if is_torch(self._first):
                torch = sys.modules["torch"]
                return torch.from_dlpack(array) if is_cupy(array) else torch.from_numpy(np.asarray(array))
            return array
        if array is not out:
            view = as_output(out, "out")
            if (address(view), view.strides) != (address(array), array.strides):
                view[...] = _move(array, gpu_of(view))
        return out


class _ForeignStream:
    """A stream handle in the CUDA stream protocol, which older PyTorch does not speak."""

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _move(array: Array, gpu: int | None) -> Array:
    if gpu_of(array) == gpu:
        return array
    if is_cupy(array):
        require_host_memory(array.shape, array.dtype, "a copy from the GPU")
        with array.device:
            array = array.get(order="A")
    if gpu is None:
        return array
    import cupy as cp

    with cp.cuda.Device(gpu):
        return streaming.upload(array)
