// What every GEMM kernel is told, and how it finds its part of the work. arguments.py fills these structs.
#pragma once
#include "common.cuh"

// A kernel that is launched as an `early_kernel` calls it before it touches global memory.
__device__ inline void await_earlier_launches() {
  if constexpr (ARCH == 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// The direction in which an operand can be read 16 aligned bytes at a time.
enum Layout { STRIDED, ALONG_K, ALONG_ROWS };

// What changes from call to call. `bias` may be null.
template <class T>
struct Arguments {
  const T *a, *b, *bias;
  T* c;
  double alpha, beta;
};

struct Strides {
  i64 row, column;
};

// A batch axis: its length, and each array's stride along it.
struct Axis {
  i64 size, a, b, bias, c;
};

// One block's unit of work: a tile of C, a range of k, and which product of the batch they belong to.
struct Task {
  u32 tile_m, tile_n, split, batch;
  i64 k_begin, k_end;

  __device__ int length() const { return k_end - k_begin; }  // the planner keeps it under 2^30
};

// What a plan fixes. B is seen transposed, as n x k, so that both operands are alike.
struct Shape {
  i64 m, n, k, k_per_split;
  Strides a, b, bias, c;
  Axis inner, middle, outer;  // unused ones come last, with a size of 1
  u32 tiles_m, tiles_n, splits, tasks;

  // Walks down bands of tile rows, so that the tiles in flight form a near square whose operands stay in L2.
  __device__ Task task(u32 index) const {
    constexpr u32 BAND = 12;  // the square root of the tiles in flight on a large card
    const u32 tile = pop_digit(index, tiles_m * tiles_n), split = pop_digit(index, splits);
    const u32 top = (tiles_m > BAND ? tile / (tiles_n * BAND) : 0) * BAND;
    u32 in_band = tile - top * tiles_n;
    const u32 tile_m = top + pop_digit(in_band, min(BAND, tiles_m - top));
    const i64 k_begin = split * k_per_split;
    return {tile_m, in_band, split, index, k_begin, min(k, k_begin + k_per_split)};
  }

  // Calls visit(axis, position) for each axis of product number `batch`.
  template <class Visit>
  __device__ __forceinline__ void locate(u32 batch, Visit visit) const {
    if (inner.size > 1) visit(inner, pop_digit(batch, inner.size));
    if (middle.size > 1) visit(middle, pop_digit(batch, middle.size));
    if (outer.size > 1) visit(outer, batch);
  }

  // Takes the lowest digit off `number`, in base `size`. A division is slow, and most sizes are 1.
  __device__ static u32 pop_digit(u32& number, u32 size) {
    if (size == 1) return 0;
    const u32 digit = number % size;
    number /= size;
    return digit;
  }
};

template <class T>
struct Operand {
  const T* data;
  i64 rows, row_stride, k_stride;

  __device__ const T* at(i64 row, i64 k) const { return data + row * row_stride + k * k_stride; }
};

// One product of the batch: C = alpha A B^T + beta C + bias. Where k is split, each range has its own dense C.
template <class T>
struct Problem {
  Operand<T> a, b;
  const T* bias;
  T* c;
  Strides bias_strides, c_strides;
  double alpha, beta;

  __device__ __forceinline__ Problem(const Arguments<T>& given, const Shape& shape, u32 batch, u32 split)
      : a{given.a, shape.m, shape.a.row, shape.a.column}, b{given.b, shape.n, shape.b.row, shape.b.column},
        bias(given.bias), c(given.c + split * shape.m * shape.n), bias_strides(shape.bias), c_strides(shape.c),
        alpha(given.alpha), beta(given.beta) {
    shape.locate(batch, [&](const Axis& axis, u32 at) {
      a.data += at * axis.a, b.data += at * axis.b, bias += at * axis.bias, c += at * axis.c;
    });
  }

  __device__ bool holds(i64 row, i64 column) const { return row < a.rows && column < b.rows; }
  __device__ T* output(i64 row, i64 column) const { return c + row * c_strides.row + column * c_strides.column; }

  // What is added to the product: beta C + bias.
  __device__ double addend(i64 row, i64 column) const {
    const double old = beta == 0 ? 0 : beta * *output(row, column);
    return bias ? old + bias[row * bias_strides.row + column * bias_strides.column] : old;
  }

  __device__ void store(i64 row, i64 column, double product) const {
    if (holds(row, column)) *output(row, column) = alpha * product + addend(row, column);
  }
};
