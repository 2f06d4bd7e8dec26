// Every tensor-core instruction that warpbook uses. tiles.cuh lays out their operands in shared memory.
//
// In each of them A and B both hold rows along k, so the product is A * B^T.
#pragma once
#include "common.cuh"

// ---- mma.sync: one warp, with every operand in registers. It has finished when it returns.

// d (16 x 8) += a (16 x 8) * b (8 x 8), for float16.
__device__ __forceinline__ void multiply_half_step(float* d, const u32* a, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b));
}

#define MMA(shape_and_types, kind)                                                                 \
  asm("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : kind(d[0]), kind(d[1]), kind(d[2]), kind(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// The same, 16 deep.
__device__ __forceinline__ void multiply_step(float* d, const u32 (&a)[4], const u32* b) {
#if ARCH >= 80
  MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#else
  multiply_half_step(d, a, b[0]), multiply_half_step(d, a + 2, b[1]);
#endif
}

// The same for bfloat16, which Turing lacks.
#if ARCH >= 80
__device__ __forceinline__ void multiply_bfloat16_step(float* d, const u32 (&a)[4], const u32* b) {
  MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
#endif

// The same for int8, 32 deep.
__device__ __forceinline__ void multiply_step(int* d, const u32 (&a)[4], const u32* b) {
#if ARCH >= 80
  MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#else
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d[quarter % 2 * 2]), "+r"(d[quarter % 2 * 2 + 1]) : "r"(a[quarter]), "r"(b[quarter / 2]));
#endif
}

// The same for float64, 4 deep. A lane holds one value of each half of A's rows, and one of B.
__device__ __forceinline__ void multiply_step(double (&d)[4], const double (&a)[2], double b) {
#if ARCH == 90  // the older shape runs at half rate here
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3]) : "d"(a[0]), "d"(a[1]), "d"(b));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    double &even = d[2 * half], &odd = d[2 * half + 1];
#if ARCH == 80
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+d"(even), "+d"(odd) : "d"(a[half]), "d"(b));
#else
#pragma unroll 1
    for (int k = 0; k < 4; ++k) {
      const double left = __shfl_sync(ALL_LANES, a[half], k, 4);
      even += left * __shfl_sync(ALL_LANES, b, lane() % 4 * 8 + k);
      odd += left * __shfl_sync(ALL_LANES, b, lane() % 4 * 8 + 4 + k);
    }
#endif
  }
#endif
}

// Loads four 8 x 8 matrices from shared memory. Each lane gives the address of one of their 32 rows.
__device__ __forceinline__ void load_matrices(u32 (&to)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}

// ---- wgmma: Hopper's, for a warpgroup. It reads B from shared memory, and runs beside the code that follows it.
//
//   begin_products();
//   start_product(d, a, b, keep);  once or more: d = (keep ? d : 0) + a * b, for 64 rows and 32 bytes of k
//   commit_products();
//   wait_products<PENDING>(d);     d can be read and the operands reused, with PENDING later commits still running
//
// Tiles that threads stored themselves need publish_tiles() in those threads, and then a barrier.

#if ARCH == 90

// Rows along k, 128-byte swizzle, 1024 bytes from one group of 8 rows to the next. Adding 1 moves on by 16 bytes.
__device__ inline u64 tile_descriptor(u32 address) {
  return (address >> 4 & 0x3FFF) | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

#define SUMS_8(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), \
                        kind(d[i + 4]), kind(d[i + 5]), kind(d[i + 6]), kind(d[i + 7])
#define SUMS_16(kind) SUMS_8(kind, 0), SUMS_8(kind, 8)
#define SUMS_32(kind) SUMS_16(kind), SUMS_8(kind, 16), SUMS_8(kind, 24)
#define SUMS_64(kind) SUMS_32(kind), SUMS_8(kind, 32), SUMS_8(kind, 40), SUMS_8(kind, 48), SUMS_8(kind, 56)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                          ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define A_IN_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
#define WGMMA(shape_and_types, count, kind, operands, keeps, ...)                                          \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " keeps ", 0; wgmma.mma_async.sync.aligned." shape_and_types \
               " {" FIRST_##count "}, " operands ";}"                                                      \
               : SUMS_##count(kind) : __VA_ARGS__, "l"(b), "r"(int(keep)))

// With A in shared memory. Float sums take float16 operands, and int sums int8 ones.
__device__ __forceinline__ void start_product(float (&d)[64], u64 a, u64 b, bool keep) {
  WGMMA("m64n128k16.f32.f16.f16", 64, "+f", "%64, %65, p, 1, 1, 0, 0", "%66", "l"(a));
}
__device__ __forceinline__ void start_product(int (&d)[64], u64 a, u64 b, bool keep) {
  WGMMA("m64n128k32.s32.s8.s8", 64, "+r", "%64, %65, p", "%66", "l"(a));
}

// For single bits, 256 deep: counts those that are set in both rows.
__device__ __forceinline__ void start_bit_product(int (&d)[64], u64 a, u64 b, bool keep) {
  WGMMA("m64n128k256.s32.b1.b1.and.popc", 64, "+r", "%64, %65, p", "%66", "l"(a));
}

#define WGMMA_OF_SIZE(types)                                                                                              \
  if constexpr (SIZE == 16) WGMMA("m64n32k16" types, 16, "+f", "{%16,%17,%18,%19}, %20, p, 1, 1, 0", "%21", A_IN_REGISTERS);      \
  else if constexpr (SIZE == 32) WGMMA("m64n64k16" types, 32, "+f", "{%32,%33,%34,%35}, %36, p, 1, 1, 0", "%37", A_IN_REGISTERS); \
  else WGMMA("m64n128k16" types, 64, "+f", "{%64,%65,%66,%67}, %68, p, 1, 1, 0", "%69", A_IN_REGISTERS)

// With A in registers, laid out as for mma.sync. A thread's SIZE sums are its share of 2 * SIZE columns.
template <int SIZE>
__device__ __forceinline__ void start_product(float (&d)[SIZE], const u32 (&a)[4], u64 b, bool keep) {
  WGMMA_OF_SIZE(".f32.f16.f16");
}
template <int SIZE>
__device__ __forceinline__ void start_bfloat16_product(float (&d)[SIZE], const u32 (&a)[4], u64 b, bool keep) {
  WGMMA_OF_SIZE(".f32.bf16.bf16");
}
__device__ __forceinline__ void start_product(int (&d)[64], const u32 (&a)[4], u64 b, bool keep) {
  WGMMA("m64n128k32.s32.s8.s8", 64, "+r", "{%64,%65,%66,%67}, %68, p", "%69", A_IN_REGISTERS);
}

__device__ inline void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from reading a value any earlier.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value) :: "memory"); }
__device__ __forceinline__ void pin(int& value) { asm volatile("" : "+r"(value) :: "memory"); }

template <int PENDING = 0, class Sums>
__device__ __forceinline__ void wait_products(Sums& d) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
#pragma unroll
  for (int i = 0; i < Sums::SIZE; ++i) pin(d[i]);
}

#else

// So that one main loop serves mma.sync too.
__device__ inline void publish_tiles() {}
__device__ inline void begin_products() {}
__device__ inline void commit_products() {}
template <int PENDING = 0, class Sums>
__device__ inline void wait_products(Sums&) {}

#endif
