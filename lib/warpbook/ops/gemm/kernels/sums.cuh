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

// A lane's part of one step of 16 columns of B.
template <int COLUMNS>
struct ColumnParts {
  u32 high[4], low[4];

  ColumnParts() = default;

  // `b` is where this lane's row of the first step lies in the pair of B's tiles.
  __device__ __forceinline__ ColumnParts(u32 b, int step, int first) {
    const u32 at = (b ^ step * 2 * CHUNK_BYTES) + first * ROW_BYTES;
    load_matrices(high, at), load_matrices(low, at + COLUMNS * ROW_BYTES);
  }
};

// Adds a step to `sum`. Older tensor cores keep one bit less, so they sum half as many products at a time.
// `ahead` holds the step's first columns, and is left with those of the next.
template <int COLUMNS>
__device__ __forceinline__ void add_step(Results<COLUMNS>& sum, const Step& a, const float (&up)[2], u32 b, int step,
                                         ColumnParts<COLUMNS>& ahead) {
  u32 shrunk[4];
  shrink(shrunk, a.high);
#pragma unroll
  for (int first = 0; first < COLUMNS; first += 16) {
    const ColumnParts<COLUMNS> x = first == 0 ? ahead : ColumnParts<COLUMNS>(b, step, first);
    if (first == COLUMNS - 16 && step + 1 < STEPS) ahead = {b, step + 1, 0};
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      float front[4] = {}, back[4] = {};
      multiply_step(front, a.low, x.high + 2 * eight);
      multiply_half_step(back, a.high + 2, x.high[2 * eight + 1]);
      multiply_step(front, shrunk, x.low + 2 * eight);
      multiply_half_step(front, a.high, x.high[2 * eight]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& to = sum[first / 2 + 4 * eight + j];
        to = fmaf(front[j] + back[j], up[j / 2], to);
      }
    }
  }
}

// Adds 16 columns of a run of even operands. Its steps are added to each other first, so that folds can be as rare.
template <int COLUMNS>
__device__ __forceinline__ void add_even_run(Results<COLUMNS>& sum, const Step (&a)[2], const float (&up)[2], u32 b, int run, int first) {
  float partial[2][8] = {};
#pragma unroll
  for (int step = 0; step < 2; ++step) {
    const ColumnParts<COLUMNS> x(b, 2 * run + step, first);
    u32 shrunk[4];
    shrink(shrunk, a[step].high);
#pragma unroll
    for (int eight = 0; eight < 2; ++eight) {
      multiply_step(partial[step] + 4 * eight, a[step].low, x.high + 2 * eight);
      multiply_step(partial[step] + 4 * eight, shrunk, x.low + 2 * eight);
      multiply_step(partial[step] + 4 * eight, a[step].high, x.high + 2 * eight);
    }
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) sum[first / 2 + i] = fmaf(partial[0][i] + partial[1][i], up[sum.half(i)], sum[first / 2 + i]);
}

#endif
