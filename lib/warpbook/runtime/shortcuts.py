"""The fast path from a caller's GPU arrays to a launch.

A small call takes the card less time than its checks take Python. So a call that only launched kernels on the
caller's own arrays stores its `Launcher` here, and a later one with the same options and layouts goes straight to it.
Operands are the inputs, and last the output or None. `lower_bound/api.py` shows the use.

The key holds no address and no value, only what the checks and the plan looked at. A shortcut raises no errors of its
own: whatever it is unsure of, it leaves to the full call.

Some operands, such as the ids of ragged bags, have a new length on every call. Their launcher is planned for the
`capacity` of that length, serves every length with that capacity, and is given the true one as `length=`.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from warpbook.runtime.arrays import Array, ArrayLike, is_cupy
from warpbook.runtime.autograd import needs_gradient
from warpbook.runtime.devices import OnGpu
from warpbook.runtime.lazy import cp
from warpbook.runtime.overlap import extent
from warpbook.runtime.owners import CUPY, Owner, owner_of

MAX_SHORTCUTS = 1024  # a program whose shapes never repeat must not grow without end

_owners: dict[type, Owner] = {}


class Launcher(NamedTuple):
    """All of a call's launches, planned from layouts alone. It holds none of the operands, and never waits.

    `run` takes the stream, the address of each operand (0 for None), that of the scratch, and then any scalars.
    """

    run: Callable[..., None]
    scratch_bytes: int = 0

    def launch(self, *arrays: Array | None, scalars: Sequence[Any] = ()) -> None:
        """Runs it on CuPy arrays and the current stream."""
        _held, scratch = (
            CUPY.scratch(cp.cuda.runtime.getDevice(), self.scratch_bytes) if self.scratch_bytes else (None, 0)
        )
        self.run(cp.cuda.get_current_stream().ptr, *(0 if x is None else x.data.ptr for x in arrays), scratch, *scalars)


def capacity(length: int) -> int:
    """The least power of two that is at least `length`."""
    return 1 << max(length - 1, 0).bit_length()


class _Shortcut(NamedTuple):
    run: Callable[..., None]
    scratch_bytes: int
    gpu: int
    shape: tuple[int, ...]  # of the result
    dtype: Any
    # For each input: its position, the range of offsets from it at which `out` would overlap it, and the bytes that
    # each ragged element adds to that range.
    overlaps: tuple[tuple[int, int, int, int], ...]


class Shortcuts:
    """The stored launchers of one public function, or of one prepared object."""

    def __init__(self, ragged: tuple[int, ...] = ()) -> None:
        """`ragged` has the places of the operands whose length may vary, if they are 1-D, contiguous and alike."""
        self._ragged = ragged
        self._known: dict[Hashable, _Shortcut] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts afresh, since launchers belong to this process."""
        return Shortcuts, (self._ragged,)

    def take(self, options: object, operands: Sequence[ArrayLike], *scalars: Any) -> Any:
        """The result, if a launcher is stored for such a call. Otherwise it does nothing, and returns None."""
        first, out = operands[0], operands[-1]
        if (owner := _owners.get(first.__class__)) is None or not self._known:
            return None
        try:
            layouts, addresses = owner.describe(operands)
            layouts, length = self._without_length(layouts) if self._ragged else (layouts, 0)
            run, scratch_bytes, gpu, shape, dtype, overlaps = self._known[options, layouts]
            is_current = gpu == cp.cuda.runtime.getDevice()
        except (KeyError, AttributeError, TypeError, RuntimeError, ValueError):  # also other arrays, and odd options
            return None
        if not is_current:
            with OnGpu(gpu):
                return self.take(options, operands, *scalars)
        if out is None:
            out, addresses[-1] = owner.empty(gpu, shape, dtype)
        else:
            written = addresses[-1]
            for place, below, above, growth in overlaps:
                if below < written - addresses[place] < above + growth * length:
                    return None
            owner.mark_changed(out)
        _held, scratch = owner.scratch(gpu, scratch_bytes) if scratch_bytes else (None, 0)
        if length:
            run(owner.stream(gpu), *addresses, scratch, *scalars, length=length)
        else:
            run(owner.stream(gpu), *addresses, scratch, *scalars)
        return out

    def learn(
        self,
        options: object,
        operands: Sequence[ArrayLike],
        launcher: Launcher,
        arrays: Sequence[Array | None],
        result: ArrayLike,
    ) -> None:
        """`launcher` has just given `result` from `arrays`. It is kept if those are the operands' own memory."""
        owner, given = owner_of(operands[0]), (*operands[:-1], result)
        if owner is None or needs_gradient(result) or any(x is not None and owner_of(x) is not owner for x in given):
            return
        if not all(x is None or is_cupy(x) for x in arrays):
            return
        if owner.describe(given)[1] != [0 if x is None else x.data.ptr for x in arrays]:
            return
        *inputs, written = arrays
        assert written is not None
        if operands[-1] is None and not written.flags.c_contiguous:
            return
        first, end = extent(written.shape, written.strides, written.itemsize)
        layouts, length = self._without_length(owner.describe(operands)[0])
        overlaps = []
        for place, x in enumerate(inputs):
            if x is not None:
                low, high = extent(x.shape, x.strides, x.itemsize)
                growth = x.itemsize if place in self._ragged else 0
                overlaps.append((place, low - end, high - first - growth * length, growth))
        if len(self._known) >= MAX_SHORTCUTS:
            self._known.clear()
        _owners[operands[0].__class__] = owner
        shortcut = _Shortcut(*launcher, written.data.device_id, tuple(result.shape), result.dtype, tuple(overlaps))
        try:
            self._known[options, layouts] = shortcut
        except TypeError:  # an option that cannot be hashed, such as a 0-d array
            return

    def _without_length(self, layouts: tuple[Any, ...]) -> tuple[tuple[Any, ...], int]:
        """The layouts with a capacity for the ragged operands' shape, and their length; or as they were, and 0."""
        shape: tuple[int, ...] = layouts[self._ragged[0]][0] if self._ragged else ()
        if len(shape) != 1 or (length := shape[0]) < 2:  # a shorter array is contiguous with any stride
            return layouts, 0
        loose = list(layouts)
        for place in self._ragged:
            if (layout := layouts[place]) is not None and layout[0] == shape:
                loose[place] = capacity(length), layout[1:]
        return tuple(loose), length
