// Brings a patch of an operand with any strides into a block's registers, on its way to shared memory.
#pragma once
#include "problem.cuh"

// A warp's lanes run along k or along the rows: choose whichever has the shorter stride.
// Values past the end of k are zero. Rows past the last one repeat it, so results there are as sound as real ones.
template <class T, int ROWS, int DEPTH, int THREADS, bool LANES_ALONG_K>
struct PatchLoader {
  static constexpr int SIZE = ROWS * DEPTH / THREADS;
  T values[SIZE];

  // Value i of this thread belongs at row own_row() + row(i), and likewise for k.
  __device__ static constexpr int row(int i) { return LANES_ALONG_K ? i * THREADS / DEPTH : 0; }
  __device__ static constexpr int k(int i) { return LANES_ALONG_K ? i * THREADS % DEPTH : i * THREADS / ROWS; }
  __device__ static int own_row() { return LANES_ALONG_K ? threadIdx.x % THREADS / DEPTH : threadIdx.x % ROWS; }
  __device__ static int own_k() { return LANES_ALONG_K ? threadIdx.x % THREADS % DEPTH : threadIdx.x / ROWS; }

  __device__ __forceinline__ void fetch(const Operand<T>& x, i64 top, i64 k_begin, i64 k_end) {
    const i64 first_row = min(top + own_row(), x.rows - 1);
    const int last = min(x.rows - 1 - first_row, i64(ROWS)), k_left = int(k_end - k_begin) - own_k();
    const T* from = x.at(first_row, k_begin + own_k());
#pragma unroll
    for (int i = 0; i < SIZE; ++i) {
      values[i] = k(i) < k_left ? __ldg(from) : 0;
      if (row(i + 1) > row(i) && row(i + 1) <= last) from += (row(i + 1) - row(i)) * x.row_stride;
      from += (k(i + 1) - k(i)) * x.k_stride;
    }
  }

  // Calls put(row, k, value) for each value.
  template <class Put>
  __device__ __forceinline__ void deliver(Put put) const {
#pragma unroll
    for (int i = 0; i < SIZE; ++i) put(own_row() + row(i), own_k() + k(i), values[i]);
  }
};
