// The tensor-core product that GEMM, neighbours and k-means share.
//
// Operands are packed ahead into tiles of 128 rows x 64 float16 values, laid out exactly as the tensor cores read
// them from shared memory. Loading a tile is then one flat copy, and no caller's strides or edges reach a main loop.
// Hopper multiplies with wgmma; other cards use mma.sync on the same tiles, and leave each result in the same register.
// A tile of int8 has the same bytes in the same places, so twice the values to a row, a chunk and a step.
#pragma once
#include "common.cuh"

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

// A whole warpgroup calls, in this order:
//   begin_products();
//   multiply_tile(d, a, b, keep);  once or more: d = (keep ? d : 0) + A * B^T, over the first STEPS * 32 bytes of k
//   commit_products();
//   wait_products<PENDING>(d);     d can be read, and its tiles reused, with PENDING later commits still running
// `a` is the shared address of 64 rows of a tile, and `b` that of a whole tile.
// Tiles that threads stored themselves need publish_tiles() in those threads, and then a barrier.

#if ARCH == 90

// k-major, 128-byte swizzle, 1024 bytes from one group of 8 rows to the next.
__device__ inline u64 tile_descriptor(u32 address) {
  return (address >> 4 & 0x3FFF) | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

#define EIGHT(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), \
                       kind(d[i + 4]), kind(d[i + 5]), kind(d[i + 6]), kind(d[i + 7])
#define WGMMA(types, options, kind)                                                              \
  asm volatile(                                                                                  \
      "{.reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128" types " {"    \
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"           \
      "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,"     \
      "%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"      \
      "}, %64, %65, p" options ";}"                                                              \
      : EIGHT(kind, 0), EIGHT(kind, 8), EIGHT(kind, 16), EIGHT(kind, 24),                        \
        EIGHT(kind, 32), EIGHT(kind, 40), EIGHT(kind, 48), EIGHT(kind, 56)                       \
      : "l"(a), "l"(b), "r"(int(keep)))

__device__ __forceinline__ void multiply_step(Fragment& d, u64 a, u64 b, bool keep) {
  WGMMA("k16.f32.f16.f16", ", 1, 1, 0, 0", "+f");
}
__device__ __forceinline__ void multiply_step(IntFragment& d, u64 a, u64 b, bool keep) {
  WGMMA("k32.s32.s8.s8", "", "+r");
}

template <int STEPS = TILE_K / STEP_K, class T>
__device__ __forceinline__ void multiply_tile(FragmentOf<T>& d, u32 a, u32 b, bool keep) {
  const u64 a_tile = tile_descriptor(a), b_tile = tile_descriptor(b);
#pragma unroll
  for (int step = 0; step < STEPS; ++step)  // descriptors count in chunks, and a step is two
    multiply_step(d, a_tile + 2 * step, b_tile + 2 * step, keep || step);
}

__device__ inline void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from reading a value any earlier.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
__device__ __forceinline__ void pin(int& value) { asm volatile("" : "+r"(value) :: "memory"); }

template <int PENDING = 0, class T>
__device__ __forceinline__ void wait_products(FragmentOf<T>& d) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; ++i) pin(d[i]);
}

#else

// d (16 x 8) += a (16 x 16) * b (8 x 16)^T, across a warp.
__device__ __forceinline__ void multiply_step(float* d, const u32 (&a)[4], const u32* b) {
#if ARCH == 80
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
#endif
}

// The same for int8, 32 deep.
__device__ __forceinline__ void multiply_step(int* d, const u32 (&a)[4], const u32* b) {
#if ARCH == 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d[quarter % 2 * 2]), "+r"(d[quarter % 2 * 2 + 1]) : "r"(a[quarter]), "r"(b[quarter / 2]));
#endif
}

// Four 8 x 8 matrices; each lane gives the address of one of their 32 rows.
__device__ __forceinline__ void load_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// One step of this warp's 16 rows, out of the 64 at `a`, as the tensor cores take A from registers.
__device__ __forceinline__ void load_a_step(u32 (&to)[4], u32 a, int step) {
  load_matrices(to, a + chunk_offset(threadIdx.x % WARPGROUP / WARP * 16 + lane() % 16, 2 * step + lane() / 16));
}

// One step of 16 rows of the tile at `b`: two operands for multiply_step.
__device__ __forceinline__ void load_b_step(u32 (&to)[4], u32 b, int step, int first_row) {
  load_matrices(to, b + chunk_offset(lane() / 16 * 8 + lane() % 8, 2 * step + lane() / 8 % 2) + first_row * ROW_BYTES);
}

template <int STEPS = TILE_K / STEP_K, class T>
__device__ __forceinline__ void multiply_tile(FragmentOf<T>& d, u32 a, u32 b, bool keep) {
  if (!keep) d = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    u32 a_part[4], b_part[4];
    load_a_step(a_part, a, step);
#pragma unroll
    for (int column = 0; column < TILE_ROWS; column += 16) {
      load_b_step(b_part, b, step, column);
      multiply_step(&d[column / 2], a_part, b_part);
      multiply_step(&d[column / 2 + 4], a_part, b_part + 2);
    }
  }
}

// mma.sync has finished when it returns.
__device__ inline void publish_tiles() {}
__device__ inline void begin_products() {}
__device__ inline void commit_products() {}
template <int PENDING = 0, class T>
__device__ inline void wait_products(FragmentOf<T>&) {}

#endif
