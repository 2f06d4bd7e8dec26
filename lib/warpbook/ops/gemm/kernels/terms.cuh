// The three float16 products of one stage, which holds a pair of tiles of B and then a pair of A.
//
// Tensor cores truncate as they accumulate. So their own sum restarts at every stage, takes the small terms
// first, and is then added to `sum` with rounding.
#pragma once
#include "split.cuh"

// The shuffle tells the compiler that a warp agrees on a value, so that it can use uniform registers.
__device__ inline u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

template <class Ring>
__device__ __forceinline__ void add_stage(Ring& ring, Fragment& sum) {
  const u32 b_high = uniform(ring.acquire()), b_low = b_high + TILE_BYTES;
  const u32 a_high = b_high + PAIR_BYTES + uniform(threadIdx.x / WARPGROUP) * WARPGROUP_ROWS * ROW_BYTES;
  const u32 a_low = a_high + TILE_BYTES;
#if ARCH == 90
  Fragment partial;
  begin_products();
  multiply_tile(partial, a_low, b_high, false);
  multiply_tile(partial, a_high, b_low, true);
  multiply_tile(partial, a_high, b_high, true);
  commit_products();
  wait_products(partial);
  ring.release();
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; ++i) sum[i] += partial[i];
#else
  // Interleaved, so that each operand is read once. Older tensor cores keep a bit less, so they restart sooner.
  constexpr int STEPS = 2;
#pragma unroll 1
  for (int first = 0; first < TILE_K / STEP_K; first += STEPS) {
    u32 a[2][STEPS][4], b[2][STEPS][4];  // high, then low
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
      load_a_step(a[0][step], a_high, first + step), load_a_step(a[1][step], a_low, first + step);
#pragma unroll
    for (int column = 0; column < TILE_ROWS; column += 16) {
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        load_b_step(b[0][step], b_high, first + step, column), load_b_step(b[1][step], b_low, first + step, column);
      float partial[8] = {};
#pragma unroll
      for (int term = 0; term < 3; ++term)
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
          multiply_step(partial, a[term == 0][step], b[term == 1][step]);
          multiply_step(partial + 4, a[term == 0][step], b[term == 1][step] + 2);
        }
#pragma unroll
      for (int i = 0; i < 8; ++i) sum[column / 2 + i] += partial[i];
    }
  }
  ring.release();
#endif
}
