"""How a query is cut into the slabs that cuda/held.cuh holds in registers."""

from dataclasses import dataclass

from warpbook.runtime.kernels import ceil_div

SLAB_BYTES = 128  # a tile's ROW_BYTES
MOST_HELD = 6  # that the registers have room for, beside the products


@dataclass(frozen=True)
class Slabs:
    held: int  # at a time
    passes: int

    @property
    def slabs(self) -> int:
        return self.held * self.passes

    @property
    def packed_bytes(self) -> int:
        """Of one vector."""
        return self.slabs * SLAB_BYTES


def cut_into_slabs(vector_bytes: int, most_held: int = MOST_HELD) -> tuple[int, int]:
    """`held` and `passes`: the fewest passes, of equal length."""
    passes = ceil_div(slabs := ceil_div(vector_bytes, SLAB_BYTES), most_held)
    return ceil_div(slabs, passes), passes
