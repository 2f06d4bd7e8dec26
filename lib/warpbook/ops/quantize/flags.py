"""How a kernel reports a bad row under `check=True`. It only sets a byte; the host then finds the row."""

from collections.abc import Sequence
from typing import Any

from warpbook.runtime.arrays import Array, ArrayLike, gpu_of
from warpbook.runtime.devices import OnGpu
from warpbook.runtime.flags import host_flag
from warpbook.runtime.lazy import cp
from warpbook.runtime.memory import refuse_capture
from warpbook.runtime.owners import owner_of
from warpbook.runtime.shortcuts import Shortcuts


class Flag:
    """A byte on the card, if one is wanted. Asking whether it was set waits for the GPU."""

    def __init__(self, wanted: bool) -> None:
        if wanted:
            refuse_capture("check=True")
        self._byte: Array = cp.zeros((), bool) if wanted else None
        self.address: int = 0 if self._byte is None else self._byte.data.ptr

    def __bool__(self) -> bool:
        return bool(self._byte)


def take_shortcut(shortcuts: Shortcuts, options: object, operands: Sequence[ArrayLike], check: bool) -> Any:
    """`shortcuts.take`. If a checked call meets a bad row, it gives None too, and the full call will explain."""
    if not check:
        return shortcuts.take(options, operands)
    if (owner := owner_of(operands[0])) is None or (gpu := gpu_of(operands[0])) is None:
        return None
    runtime = cp.cuda.runtime
    with OnGpu(gpu):
        if (stream := owner.stream(gpu)) and runtime.streamIsCapturing(stream):
            return None
        refused, place = host_flag.byte
        refused[0] = False
        if (result := shortcuts.take(options, operands, place)) is None:
            return None
        runtime.streamSynchronize(stream)
    return None if refused[0] else result
