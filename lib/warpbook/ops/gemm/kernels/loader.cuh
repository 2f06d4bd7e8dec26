// Reads operands of any strides from global memory.
#pragma once
#include "problem.cuh"

// Whether lines of `length` values, with these strides along and between them, can be read 16 aligned bytes at a time.
__device__ inline bool in_runs_of_four(const float* data, i64 along, i64 between, i64 length) {
  return along == 1 && (u64(data) / sizeof(float) | between | length) % 4 == 0;
}

template <int COUNT>
__device__ __forceinline__ void load_fours(float (&to)[COUNT], const float* from) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    const float4 four = __ldg(reinterpret_cast<const float4*>(from + i));
    to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
  }
}

// With zeros after the first `left`.
template <int COUNT>
__device__ __forceinline__ void load_ones(float (&to)[COUNT], const float* from, i64 stride, int left) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i, from += stride) to[i] = i < left ? __ldg(from) : 0;
}

// Divides a patch of an operand among a block's threads, on its way to shared memory.
// A warp's lanes run along k or along the rows: choose whichever has the shorter stride.
template <class T, int ROWS, int DEPTH, int THREADS, bool LANES_ALONG_K>
struct PatchLoader {
  static constexpr int SIZE = ROWS * DEPTH / THREADS;

  // Where this thread's value number i belongs in the patch.
  __device__ static int row(int i) { return (LANES_ALONG_K ? thread() / DEPTH : thread() % ROWS) + down(i); }
  __device__ static int k(int i) { return (LANES_ALONG_K ? thread() % DEPTH : thread() / ROWS) + across(i); }

  // Calls load(i, address, exists) for each of them. One past the end of k does not exist, and counts as zero.
  // Rows past the last one repeat it, so results there are as sound as real ones.
  template <class Load>
  __device__ __forceinline__ static void for_each(const Operand<T>& x, i64 top, i64 k_begin, i64 k_end, Load load) {
    const i64 first_row = min(top + row(0), x.rows - 1);
    const int last = min(x.rows - 1 - first_row, i64(ROWS)), k_left = int(k_end - k_begin) - k(0);
    const T* from = x.at(first_row, k_begin + k(0));
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
      load(i, from, across(i) < k_left);
      if (down(i + 1) > down(i) && down(i + 1) <= last) from += (down(i + 1) - down(i)) * x.row_stride;
      from += (across(i + 1) - across(i)) * x.k_stride;
    }
  }

 private:
  __device__ static u32 thread() { return threadIdx.x % THREADS; }
  __device__ static constexpr int down(int i) { return LANES_ALONG_K ? i * THREADS / DEPTH : 0; }
  __device__ static constexpr int across(int i) { return LANES_ALONG_K ? i * THREADS % DEPTH : i * THREADS / ROWS; }
};
