// Types and warp-level parts that every kernel shares.
//
// The compiler defines ARCH (75, 80 or 90: which instructions may be used) and MAX_SHARED (bytes per block).
#pragma once
#include <cuda_fp16.h>

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

template <class T>
__host__ __device__ constexpr T ceil_div(T count, T size) { return (count + size - 1) / size; }

// The largest power of two that divides `bytes`, up to the 16 that one instruction can move.
__host__ __device__ constexpr int widest_access(int bytes) { return bytes % 16 ? bytes & -bytes : 16; }

// N adjacent values. Their alignment tells the compiler how many of them one instruction may move.
template <class T, int N, int ALIGNMENT = widest_access(N * sizeof(T))>
struct alignas(ALIGNMENT) AlignedVector {
  T value[N];

  __device__ T& operator[](int i) { return value[i]; }
  __device__ const T& operator[](int i) const { return value[i]; }
};
template <class T> using Quad = AlignedVector<T, 4>;

__device__ inline float infinity() { return __int_as_float(0x7f800000); }
__device__ inline int lane() { return threadIdx.x % WARP; }
__device__ inline i64 grid_thread() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline i64 grid_threads() { return i64(gridDim.x) * blockDim.x; }

// The block's dynamic shared memory, aligned as tensor-core tiles need it.
__device__ inline char* dynamic_shared() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return shared_bytes;
}

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Bits that show no pattern as `number` counts up. The high ones are the best mixed.
__device__ inline u32 scrambled(u32 number) {
  const u32 mixed = (number + 1) * 0x9e3779b1;
  return (mixed ^ mixed >> 15) * 0x85ebca6b;
}

// A place in this lane's 32nd of `count`. It varies, since rows often come from a few sources in turn.
__device__ inline i64 spread(i64 count) { return (lane() << 16 | scrambled(lane()) >> 16) * count >> 21; }

struct Sum { template <class T> __device__ T operator()(T a, T b) const { return a + b; } };
struct Min { template <class T> __device__ T operator()(T a, T b) const { return min(a, b); } };
struct Max { template <class T> __device__ T operator()(T a, T b) const { return max(a, b); } };

// Combines the values of each aligned group of LANES lanes, and gives every lane its group's result.
template <int LANES = WARP, class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
  return value;
}

// The same over a whole block of THREADS threads, all of which must call it.
template <int THREADS, class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  constexpr int WARPS = THREADS / WARP;
  static_assert(WARPS > 0 && (WARPS & (WARPS - 1)) == 0, "the warps must be a power of two");
  __shared__ T of_warp[WARPS];
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier reduction may still be reading
  if (lane() == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  return warp_reduce<WARPS>(of_warp[lane() % WARPS], combine);
}

// The sum over this lane and all lower ones.
template <class T>
__device__ __forceinline__ T warp_inclusive_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const T lower = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane() >= distance) value += lower;
  }
  return value;
}
