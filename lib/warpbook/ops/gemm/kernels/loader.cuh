// Divides a patch of an operand with any strides among a block's threads, on its way to shared memory.
#pragma once
#include "problem.cuh"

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
