// The caller's vectors, read where they lie. `matrix` and `layout` in runtime/matrix.py describe them.
#pragma once
#include "common.cuh"

enum Metric { L2, INNER_PRODUCT, COSINE, HAMMING };

__device__ constexpr bool descends(Metric metric) { return metric == INNER_PRODUCT || metric == COSINE; }

enum Layout {
  ALIGNED_ROWS,  // rows are contiguous, and can be read four values at a time
  ROWS,          // any strides, with a row's values the closer together
  COLUMNS,       // any strides, with a column's values the closer together
};

// The narrower of float and double that holds every T.
template <class T> struct Widen { using Type = float; };
template <> struct Widen<double> { using Type = double; };
template <class T> using Wide = typename Widen<T>::Type;

template <class T>
struct Matrix {
  const T* data;
  i64 rows, dim, row_stride, column_stride;

  // A struct that kernels of many types share holds a Matrix<char>, to which each gives its own.
  template <class U>
  __device__ Matrix<U> as() const { return {reinterpret_cast<const U*>(data), rows, dim, row_stride, column_stride}; }

  __device__ const T* row(i64 number) const { return data + number * row_stride; }
  __device__ Wide<T> at(const T* row, i64 column) const {
    return column < dim ? Wide<T>(row[column * column_stride]) : 0;
  }

  // Four values from `column`, a multiple of four, with zeros past the row's end.
  template <Layout LAYOUT>
  __device__ Quad<Wide<T>> quad(const T* row, i64 column) const {
    Quad<T> stored = {};
    if (LAYOUT == ALIGNED_ROWS && column < dim) stored = *reinterpret_cast<const Quad<T>*>(row + column);
    Quad<Wide<T>> wide;
#pragma unroll
    for (int i = 0; i < 4; ++i) wide.value[i] = LAYOUT == ALIGNED_ROWS ? Wide<T>(stored.value[i]) : at(row, column + i);
    return wide;
  }
};

// The 32 bits from byte `column` of a row, a multiple of four, with zeros past its end.
template <Layout LAYOUT>
__device__ __forceinline__ u32 word_at(const Matrix<u8>& matrix, const u8* row, i64 column) {
  if (LAYOUT == ALIGNED_ROWS) return column < matrix.dim ? *reinterpret_cast<const u32*>(row + column) : 0;
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) word |= column + i < matrix.dim ? u32(row[(column + i) * matrix.column_stride]) << 8 * i : 0;
  return word;
}
