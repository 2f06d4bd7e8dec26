// The tensor-core product that GEMM, neighbours and k-means share.
//
// Operands are packed ahead into tiles of 128 rows x 64 float16 values, laid out exactly as the tensor cores read
// them from shared memory. Loading a tile is then one flat copy, and no caller's strides or edges reach a main loop.
// Hopper multiplies with wgmma; other cards use mma.sync on the same tiles, and leave each result in the same register.
// A tile of int8 has the same bytes in the same places, so twice the values to a row, a chunk and a step.
#pragma once
#include "mma.cuh"

constexpr int TILE_ROWS = 128, TILE_K = 64;
constexpr int STEP_K = 16;  // the depth of one instruction
constexpr int CHUNK_VALUES = 8, CHUNK_BYTES = 16, ROW_CHUNKS = TILE_K / CHUNK_VALUES;
constexpr int ROW_BYTES = ROW_CHUNKS * CHUNK_BYTES, TILE_BYTES = TILE_ROWS * ROW_BYTES;
constexpr int WARPGROUP = 128, WARPGROUP_ROWS = 64;  // four warps multiply half a tile of A by a tile of B

// Where values 8 * chunk ... 8 * chunk + 7 of a row lie in a tile. The XOR spreads a column over all memory banks.
__device__ inline int chunk_offset(int row, int chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * CHUNK_BYTES; }

// Eight values rounded to float16, ready to be stored at a chunk_offset.
__device__ inline uint4 pack_chunk(const float (&values)[CHUNK_VALUES]) {
  uint4 chunk;
#pragma unroll
  for (int i = 0; i < CHUNK_VALUES / 2; ++i)
    reinterpret_cast<__half2*>(&chunk)[i] = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
  return chunk;
}

// Sixteen values rounded to int8. They must lie within its range.
__device__ inline uint4 pack_chunk(const float (&values)[2 * CHUNK_VALUES]) {
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 bytes[4];  // adding 1.5 * 2^23 leaves the nearest integer in the low bits, quicker than a conversion does
#pragma unroll
    for (int j = 0; j < 4; ++j) bytes[j] = __float_as_uint(__fadd_rn(values[4 * i + j], 0x1.8p23f));
    words[i] = __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40), __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
  }
  return {words[0], words[1], words[2], words[3]};
}

// One thread's share of a warpgroup's 64 x 128 product: two rows, and 16 pairs of adjacent columns in each.
// The four threads of a quad hold the same two rows.
template <class T>
struct FragmentOf {
  static constexpr int SIZE = 64;
  T value[SIZE];

  __device__ T& operator[](int i) { return value[i]; }
  __device__ T operator[](int i) const { return value[i]; }
  __device__ static int row(int i) { return threadIdx.x % WARPGROUP / WARP * 16 + lane() / 4 + i / 2 % 2 * 8; }
  __device__ static int column(int i) { return i / 4 * 8 + lane() % 4 * 2 + i % 2; }
};
using Fragment = FragmentOf<float>;   // takes products of float16 tiles
using IntFragment = FragmentOf<int>;  // takes products of int8 tiles, which are exact

// One step of this warp's 16 rows, out of the 64 at `a`, as the tensor cores take A from registers.
__device__ __forceinline__ void load_a_step(u32 (&to)[4], u32 a, int step) {
  load_matrices(to, a + chunk_offset(threadIdx.x % WARPGROUP / WARP * 16 + lane() % 16, 2 * step + lane() / 16));
}

// One step of 16 rows of the tile at `b`: two operands for multiply_step.
__device__ __forceinline__ void load_b_step(u32 (&to)[4], u32 b, int step, int first_row) {
  load_matrices(to, b + chunk_offset(lane() / 16 * 8 + lane() % 8, 2 * step + lane() / 8 % 2) + first_row * ROW_BYTES);
}

// The two functions below go between begin_products() and commit_products(), and a whole warpgroup calls them.

// d = (keep ? d : 0) + A * B^T for one step of the tile at `b`. The registers `a` must last until wait_products().
template <class T>
__device__ __forceinline__ void multiply_tile_step(FragmentOf<T>& d, const u32 (&a)[4], u32 b, int step, bool keep) {
#if ARCH == 90
  start_product(d.value, a, tile_descriptor(b) + 2 * step, keep);
#else
  if (!keep) d = {};
#pragma unroll
  for (int column = 0; column < TILE_ROWS; column += 16) {
    u32 b_part[4];
    load_b_step(b_part, b, step, column);
    multiply_step(&d[column / 2], a, b_part);
    multiply_step(&d[column / 2 + 4], a, b_part + 2);
  }
#endif
}

// The same over the first STEPS steps, with `a` the shared address of 64 rows of a tile.
template <int STEPS = TILE_K / STEP_K, class T>
__device__ __forceinline__ void multiply_tile(FragmentOf<T>& d, u32 a, u32 b, bool keep) {
#if ARCH == 90
  const u64 a_tile = tile_descriptor(a), b_tile = tile_descriptor(b);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) start_product(d.value, a_tile + 2 * step, b_tile + 2 * step, keep || step);
#else
  if (!keep) d = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    u32 a_part[4];
    load_a_step(a_part, a, step);
    multiply_tile_step(d, a_part, b, step, true);
  }
#endif
}

// As multiply_tile, for tiles of single bits: adds twice the number of bits that are set in both rows.
__device__ __forceinline__ void multiply_bit_tile(IntFragment& d, u32 a, u32 b, bool keep) {
  constexpr int STEPS = TILE_K / STEP_K;
#if ARCH == 90
  const u64 a_tile = tile_descriptor(a), b_tile = tile_descriptor(b);
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i) start_bit_product(d.value, a_tile + i / 2 * 2, b_tile + i / 2 * 2, keep || i);
#else  // Not every generation has that instruction, so each bit of the bytes gets an int8 product.
  if (!keep) d = {};
#pragma unroll 1
  for (int i = 0; i < 8 * STEPS; ++i) {
    const int step = i / 8, bit = i % 8;
    u32 a_part[4], b_part[4];
    load_a_step(a_part, a, step);
#pragma unroll
    for (u32& word : a_part) word = (word >> bit & 0x01010101) * 2;
#pragma unroll
    for (int column = 0; column < TILE_ROWS; column += 16) {
      load_b_step(b_part, b, step, column);
#pragma unroll
      for (u32& word : b_part) word = word >> bit & 0x01010101;
      multiply_step(&d[column / 2], a_part, b_part);
      multiply_step(&d[column / 2 + 4], a_part, b_part + 2);
    }
  }
#endif
}
