// What every GEMM kernel is told, and how it finds its share of the work.
#pragma once
#include "common.cuh"

// A matrix of `rows` x k. B is seen transposed, so that both operands are alike.
template <class T>
struct Operand {
  const T* data;
  i64 rows, row_stride, k_stride;

  __device__ const T* at(i64 row, i64 k) const { return data + row * row_stride + k * k_stride; }
};

// One block's share: a tile of C and a range of k.
struct Share {
  int tile_m, tile_n, split;
  i64 k_begin, k_end;
};

// C = alpha A B^T + beta C. Where k is split, each range writes its own C, `split_stride` after the last.
// gpu.py packs this structure field by field.
template <class T>
struct Problem {
  Operand<T> a, b;
  T* c;
  i64 c_row_stride, c_column_stride, split_stride;
  i64 k, k_per_split;
  double alpha, beta;

  __device__ bool holds(i64 row, i64 column) const { return row < a.rows && column < b.rows; }

  __device__ T* output(int split, i64 row, i64 column) const {
    return c + split * split_stride + row * c_row_stride + column * c_column_stride;
  }

  __device__ void store(int split, i64 row, i64 column, double product) const {
    if (!holds(row, column)) return;
    T* out = output(split, row, column);
    *out = beta == 0 ? alpha * product : alpha * product + beta * *out;
  }

  // Walks down bands of tile rows, so that the tiles in flight form a near square whose operands stay in L2.
  template <int ROWS, int COLUMNS>
  __device__ Share share(unsigned index) const {
    constexpr unsigned BAND = 12;
    const unsigned tiles_m = (a.rows + ROWS - 1) / ROWS, tiles_n = (b.rows + COLUMNS - 1) / COLUMNS;
    const unsigned split = index / (tiles_m * tiles_n), tile = index % (tiles_m * tiles_n);
    const unsigned top = tile / tiles_n / BAND * BAND, height = min(BAND, tiles_m - top);
    const unsigned in_band = tile - top * tiles_n;
    const i64 k_begin = split * k_per_split;
    return {int(top + in_band % height), int(in_band / height), int(split), k_begin, min(k, k_begin + k_per_split)};
  }
};
