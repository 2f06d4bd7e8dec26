// The product of tiles.cuh, with A held in registers. Visitors are gathered from all over memory and used once, so they
// skip shared memory, and a scan's main loop needs no barrier.
#pragma once
#include "tiles.cuh"

// A thread's share of one slab of A. Of each of its two rows, it has the (lane % 4)-th word of every chunk.
struct HeldSlab {
  uint4 rows[2][2];

  __device__ __forceinline__ u32 word(int row, int chunk) const { return reinterpret_cast<const u32*>(rows[row])[chunk]; }
};

// As `multiply_tile`. The slab must stay as it is until the products have been waited for.
template <class T>
__device__ __forceinline__ void multiply_held(FragmentOf<T>& d, const HeldSlab& slab, u32 b, bool keep) {
#pragma unroll
  for (int step = 0; step < ROW_CHUNKS / 2; ++step) {
    const u32 a[4] = {slab.word(0, 2 * step), slab.word(1, 2 * step), slab.word(0, 2 * step + 1), slab.word(1, 2 * step + 1)};
    multiply_tile_step(d, a, b, step, keep || step);
  }
}
