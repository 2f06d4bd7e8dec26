// The three float16 products of one stage, from either of two sources of A.
//
// Tensor cores truncate as they accumulate. So their own sum restarts at every stage, takes the small terms
// first, and is then added to `sum` with rounding.
#pragma once
#include "pipeline.cuh"
#include "split.cuh"

// The shuffle tells the compiler that a warp agrees on a value, so that it can use uniform registers.
__device__ inline u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

// A was packed like B, and arrives after it in each stage.
template <int MODE>
struct PackedA {
  static constexpr int BYTES = PAIR_BYTES;
  const Profile* profiles;
  i64 top;

  __device__ PackedA(const Problem<float>&, const Packed& packed, const Share& share, i64 top)
      : profiles(packed.profiles + share.split * packed.rows + top), top(top) {
    prefetch_line(profiles + Fragment::row(lane() % 4));
  }

  __device__ float scale(const float* scales, int half) const { return __ldg(scales + top + Fragment::row(2 * half)); }
  __device__ Profile profile(int half) const { return profiles[Fragment::row(2 * half)]; }

  template <class Ring, class Meanwhile>
  __device__ __forceinline__ void add_stage(const Problem<float>&, Ring& ring, Fragment& sum, Meanwhile meanwhile) {
    const u32 b_high = uniform(ring.acquire()), b_low = b_high + TILE_BYTES;
    const u32 a_high = b_high + PAIR_BYTES + uniform(threadIdx.x / WARPGROUP) * WARPGROUP_ROWS * ROW_BYTES;
    const u32 a_low = a_high + TILE_BYTES;
#if ARCH == 90
    Fragment partial;
    u32 high[4][4];
    if constexpr (MODE & 2) {
#pragma unroll
      for (int step = 0; step < 4; ++step) load_a_step(high[step], a_high, step);
    }
    begin_products();
    multiply_tile(partial, a_low, b_high, false);
    if constexpr (MODE & 2) multiply_tile(partial, high, b_low, true);
    else multiply_tile(partial, a_high, b_low, true);
    if constexpr (MODE & 2) multiply_tile(partial, high, b_high, true);
    else multiply_tile(partial, a_high, b_high, true);
    commit_products();
    meanwhile();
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
};

#if ARCH == 90

// A is read where it lies and split in registers, with a scale for each row of each tile. That saves writing
// it out and reading it back, which is most of the time when B is narrow. PAIRS: 8 aligned bytes along k can be read.
template <bool PAIRS>
struct RawA {
  static constexpr int BYTES = 0, CHUNKS = TILE_K / 8;
  static constexpr int LOOKAHEAD = 3 * TILE_K;  // how far ahead L2 is asked for A, to cover the memory's latency
  const float *from[2], *ahead;
  int k_left, ahead_left;
  float2 values[2][CHUNKS];  // this thread's part of the next tile: two rows, and two of every eight values
  Tally tallies[2];

  __device__ RawA(const Problem<float>& p, const Packed&, const Share& share, i64 top) {
    const int k = share.k_end - share.k_begin, thread = threadIdx.x % WARPGROUP;
    for (int half = 0; half < 2; ++half)  // padding repeats the last row, as it does in packed tiles
      from[half] = p.a.at(min(top + Fragment::row(2 * half), p.a.rows - 1), share.k_begin + Fragment::column(0));
    k_left = k - Fragment::column(0);
    // Each thread looks ahead to one of the 128 cache lines of a tile.
    const bool along_k = llabs(p.a.k_stride) <= llabs(p.a.row_stride);
    const int line_row = along_k ? thread / 2 : thread % 2 * 32, line_k = along_k ? thread % 2 * 32 : thread / 2;
    ahead = p.a.at(min(top + line_row, p.a.rows - 1), share.k_begin + line_k), ahead_left = k - line_k;
    for (int i = 0; i < LOOKAHEAD; i += TILE_K) look_ahead(p.a);
    fetch(p.a);
  }

  __device__ float scale(const float*, int) const { return 1; }
  __device__ Profile profile(int half) const { return tallies[half].template profile<4>(); }

  __device__ __forceinline__ void look_ahead(const Operand<float>& a) {
    if (ahead_left > 0) asm volatile("prefetch.global.L2 [%0];" :: "l"(ahead));
    ahead += TILE_K * a.k_stride, ahead_left -= TILE_K;
  }

  __device__ __forceinline__ void fetch(const Operand<float>& a) {
    const i64 stride = PAIRS ? 1 : a.k_stride;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk)
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float2& x = values[half][chunk];
        if constexpr (PAIRS) x = 8 * chunk < k_left ? __ldg(reinterpret_cast<const float2*>(from[half])) : float2{};
        else x = {8 * chunk < k_left ? __ldg(from[half]) : 0, 8 * chunk + 1 < k_left ? __ldg(from[half] + stride) : 0};
        from[half] += 8 * stride;
      }
    k_left -= TILE_K;
    look_ahead(a);
  }

  template <class Ring, class Meanwhile>
  __device__ __forceinline__ void add_stage(const Problem<float>& p, Ring& ring, Fragment& sum, Meanwhile meanwhile) {
    u32 high[CHUNKS / 2][4], low[CHUNKS / 2][4];
    float up[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Scale scale = tallies[half].template scale_for<4>(values[half]);
      up[half] = scale.up;
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        const int step = chunk / 2, i = chunk % 2 * 2 + half;
        tallies[half].split(values[half][chunk], scale, high[step][i], low[step][i]);
      }
    }
    const u32 b_high = uniform(ring.acquire()), b_low = b_high + TILE_BYTES;
    Fragment partial;
    fetch(p.a);
    begin_products();
    multiply_tile(partial, low, b_high, false);
    multiply_tile(partial, high, b_low, true);
    multiply_tile(partial, high, b_high, true);
    commit_products();
    wait_products(partial);
    ring.release();
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i) sum[i] += partial[i] * up[i / 2 % 2];
  }
};

#endif
