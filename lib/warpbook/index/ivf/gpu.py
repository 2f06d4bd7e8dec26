"""The `Engine` on a GPU."""

from warpbook.runtime.devices import Card


class GpuEngine:
    def __init__(self, card: Card) -> None:
        raise NotImplementedError("the GPU engine is being moved to the new lists")
