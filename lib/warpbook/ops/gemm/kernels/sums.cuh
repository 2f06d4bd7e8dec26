// The three float16 products of one step, low x high + high x low + high x high, and the sums that they go into.
//
// Tensor cores line their terms up with the largest and cut off the rest, so a long sum beside one large product loses
// much. Here they sum a short *chain*: the small terms first, and then the large products. It is one step on Hopper and
// half a step elsewhere, or twice that where both operands are even. docs/internals/gemm.md adds up the errors.
#pragma once
#include "pipeline.cuh"
#include "split.cuh"

// The shuffle tells the compiler that a warp agrees on a value, so that it can use uniform registers. The main loop
// needs them, and loses them to any loop near it that the compiler thinks a warp could part ways in.
__device__ inline u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// A block starts with 168 registers for each thread. On Hopper its consumers then wait for those that the loaders give up.
template <int LOADER, int CONSUMER>
struct RegisterSplit {
  static_assert(WARPGROUP * LOADER + CONSUMERS * CONSUMER <= (WARPGROUP + CONSUMERS) * 168,
                "deadlock: the consumers would wait for registers that the block does not have");

  __device__ __forceinline__ static void for_loaders() { lower_registers<LOADER>(); }
  __device__ __forceinline__ static void for_consumers() { raise_registers<CONSUMER>(); }
};

// Hides a value's origin from the compiler.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
__device__ __forceinline__ i64 opaque(i64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

// One thread's part of a warpgroup's 64 x COLUMNS results: in each of two rows, four adjacent columns out of every 16.
template <int COLUMNS>
struct Results {
  static constexpr int SIZE = COLUMNS / 2;
  float value[SIZE];

  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
  __device__ static constexpr int half(int i) { return i / 2 % 2; }  // which of the two rows
  __device__ static constexpr int across(int i) { return i / 8 * 16 + i / 4 % 2 * 2 + i % 2; }  // from its first column
  __device__ static int row(int i) { return threadIdx.x / WARP * 16 + lane() / 4 + half(i) * 8; }  // in the block's tile
  __device__ static int column(int i) { return lane() % 4 * 4 + across(i); }

  __device__ __forceinline__ bool are_finite() const {
    float zeros[4] = {};  // infinity times zero is NaN
#pragma unroll
    for (int i = 0; i < SIZE; ++i) zeros[i % 4] = fmaf(value[i], 0, zeros[i % 4]);
    return zeros[0] + zeros[1] + zeros[2] + zeros[3] == 0;
  }
};

// A sum whose error does not grow with its length. Steps are added to `recent`. Now and then that is folded into
// `total`, and keeps what rounding would have dropped, as in Kahan's sum.
template <int COLUMNS>
struct Sums {
  using Own = Results<COLUMNS>;
  Own total = {}, recent = {};

  __device__ __forceinline__ void fold(int i) {
    const float moved = (total[i] + recent[i]) - total[i];
    total[i] += moved, recent[i] -= moved;
  }

  // Folds one of STEPS equal parts of a row.
  __device__ __forceinline__ void fold(int half, int part) {
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i)
      if (Own::half(i) == half && i * STEPS / Own::SIZE == part) fold(i);
  }

  // The smallest magnitude that a row has gained since its last fold.
  __device__ __forceinline__ float least_recent(int half) const {
    float least = infinity();
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i)
      if (Own::half(i) == half) least = fminf(least, fabsf(recent[i]));
    return least;
  }
};

// A's high parts, shrunk to meet B's boosted low ones.
__device__ __forceinline__ void shrink(u32 (&to)[4], const u32 (&high)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    to[i] = bits_of(__hmul2(reinterpret_cast<const __half2&>(high[i]), __float2half2_rn(1 / LOW_BOOST)));
}

#if ARCH == 90

// Adds a chain to `sum`, from the pair of B's tiles at `b`. It calls meanwhile() while the tensor cores are busy.
template <int COLUMNS, int CHAIN, class Meanwhile>
__device__ __forceinline__ void add_chain(Results<COLUMNS>& sum, const Step (&a)[CHAIN], const float (&up)[2], u32 b, int step,
                                          Meanwhile meanwhile) {
  const u64 b_high = tile_descriptor(b) + 2 * step, b_low = b_high + COLUMNS * ROW_CHUNKS;  // counted in chunks
  u32 shrunk[CHAIN][4];
#pragma unroll
  for (int i = 0; i < CHAIN; ++i) shrink(shrunk[i], a[i].high);
  Results<COLUMNS> partial;
  begin_products();
#pragma unroll
  for (int i = 0; i < CHAIN; ++i) {
    start_product(partial.value, a[i].low, b_high + 2 * i, i > 0);
    start_product(partial.value, shrunk[i], b_low + 2 * i, true);
  }
#pragma unroll
  for (int i = 0; i < CHAIN; ++i) start_product(partial.value, a[i].high, b_high + 2 * i, true);
  commit_products();
  meanwhile();
  wait_products(partial);
#pragma unroll
  for (int i = 0; i < partial.SIZE; ++i) sum[i] = fmaf(partial[i], up[partial.half(i)], sum[i]);
}

#else

// Eight columns of a step. Older tensor cores keep one bit less, so they sum half as many products at a time.
template <bool IS_EVEN>
__device__ __forceinline__ void multiply_split(float (&to)[4], const Step& a, const u32 (&shrunk)[4], const u32* b_high, const u32* b_low) {
  multiply_step(to, a.low, b_high);
  multiply_step(to, shrunk, b_low);
  if (IS_EVEN) return multiply_step(to, a.high, b_high);
  float back[4] = {};
  multiply_half_step(to, a.high, b_high[0]), multiply_half_step(back, a.high + 2, b_high[1]);
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] += back[i];
}

// Adds a run to `sum`. `b` is where this lane's row of the first step lies in the pair of B's tiles.
template <bool IS_EVEN, int COLUMNS>
__device__ __forceinline__ void add_run(Results<COLUMNS>& sum, const Step (&a)[2], const float (&up)[2], u32 b, int run, int tiles) {
  u32 shrunk[2][4];
  shrink(shrunk[0], a[0].high), shrink(shrunk[1], a[1].high);
  const auto add_columns = [&](int first) {
    float partial[2][2][4] = {};
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const u32 at = (b ^ (2 * run + step) * 2 * CHUNK_BYTES) + first * ROW_BYTES;
      u32 high[4], low[4];
      load_matrices(high, at), load_matrices(low, at + COLUMNS * ROW_BYTES);
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) multiply_split<IS_EVEN>(partial[step][eight], a[step], shrunk[step], high + 2 * eight, low + 2 * eight);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sum[first / 2 + i] = fmaf(partial[0][i / 4][i % 4] + partial[1][i / 4][i % 4], up[sum.half(i)], sum[first / 2 + i]);
  };
#pragma unroll
  for (int first = 0; first < COLUMNS; first += 32) {
    do add_columns(first), add_columns(first + 16);  // once; without a branch, ptxas would mix them all until it spills
    while (opaque(tiles) < 0);
  }
}

#endif
