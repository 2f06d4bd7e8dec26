// Takes a thread's results to C, by way of alpha, beta and the bias.
#pragma once
#include "sums.cuh"

// The places of a thread's results in a matrix that has C's shape.
template <int COLUMNS>
struct OutputTile {
  using Own = Results<COLUMNS>;

  __device__ __forceinline__ OutputTile(const Problem<float>& p, const float* matrix, Strides strides, i64 top, i64 left)
      : strides(strides) {
    const i64 row = top + Own::row(0), column = left + Own::column(0);
    corner = const_cast<float*>(matrix) + row * strides.row + column * strides.column;
    rows = min(p.a.rows - row, i64(TILE_ROWS)), columns = min(p.b.rows - column, i64(COLUMNS));
    in_fours = strides.column == 1 && (u64(matrix) / sizeof(float) | strides.row | p.b.rows) % 4 == 0;
  }

  // results += factor * what lies there. All reads come before any use, or each would wait for the last.
  __device__ __forceinline__ void add_to(Own& results, float factor) const {
    Own old = {};
    for_each([&](int i, float* place) { old[i] = *place; },
             [&](int i, float4* place) {
               const float4 four = *place;
               old[i] = four.x, old[i + 1] = four.y, old[i + 4] = four.z, old[i + 5] = four.w;
             });
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) results[i] = fmaf(factor, old[i], results[i]);
  }

  __device__ __forceinline__ void store(const Own& results) const {
    for_each([&](int i, float* place) { *place = results[i]; },
             [&](int i, float4* place) { *place = {results[i], results[i + 1], results[i + 4], results[i + 5]}; });
  }

  // The commonest case takes far fewer instructions: alpha times the results, plus one row for all of them or none.
  __device__ __forceinline__ bool store_if_whole(const Own& results, float alpha, const OutputTile& row, bool has_row) const {
    if (!(in_fours && rows > 8 && columns > COLUMNS - 16 && (!has_row || (row.in_fours && row.strides.row == 0)))) return false;
    Quad<float> added[COLUMNS / 16];
#pragma unroll
    for (int i = 0; i < COLUMNS / 16; ++i) added[i] = has_row ? *reinterpret_cast<Quad<float>*>(row.corner + 16 * i) : Quad<float>{-0.f, -0.f, -0.f, -0.f};
#pragma unroll
    for (int i = 0; i < Own::SIZE; i += i % 8 ? 6 : 2) {
      Quad<float> four;
#pragma unroll
      for (int j = 0; j < 4; ++j) four[j] = fmaf(alpha, results[i + j / 2 * 4 + j % 2], added[i / 8][j]);
      *reinterpret_cast<Quad<float>*>(corner + 8 * Own::half(i) * strides.row + Own::across(i)) = four;
    }
    return true;
  }

 private:
  // Visits the places that lie inside the matrix, either one or four at a time.
  template <class One, class Four>
  __device__ __forceinline__ void for_each(One one, Four four) const {
    float* const starts[2] = {corner, corner + 8 * strides.row};
    const auto inside = [&](int i) { return 8 * Own::half(i) < rows && Own::across(i) < columns; };
    if (in_fours) {
#pragma unroll
      for (int half = 0; half < 2; ++half)
#pragma unroll
        for (int i = 2 * half; i < Own::SIZE; i += 8)
          if (inside(i)) four(i, reinterpret_cast<float4*>(starts[half] + Own::across(i)));
    } else {
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i)
        if (inside(i)) one(i, starts[Own::half(i)] + Own::across(i) * strides.column);
    }
  }

  Strides strides;
  float* corner;
  int rows, columns;
  bool in_fours;
};

// The product is rounded only once on the way, since beta C and the bias are summed first.
template <int COLUMNS>
__device__ __forceinline__ void store_results(const Problem<float>& p, i64 top, i64 left, Results<COLUMNS>& results) {
  const float alpha = p.alpha;
  const OutputTile<COLUMNS> in_c(p, p.c, p.c_strides, top, left), in_bias(p, p.bias, p.bias_strides, top, left);
  if (__builtin_expect(p.beta == 0 && in_c.store_if_whole(results, alpha, in_bias, p.bias), true)) return;
  if (p.beta != 0 || p.bias) {
    Results<COLUMNS> addend = {};
    if (p.bias) in_bias.add_to(addend, 1);
    if (p.beta != 0) in_c.add_to(addend, p.beta);
#pragma unroll
    for (int i = 0; i < results.SIZE; ++i) results[i] = fmaf(alpha, results[i], addend[i]);
  } else if (alpha != 1) {
#pragma unroll
    for (float& result : results.value) result *= alpha;
  }
  in_c.store(results);
}

template <int COLUMNS>
__device__ __forceinline__ void store_results(const Arguments<float>& given, const Shape& shape, u32 index, Results<COLUMNS>& results) {
  const Task task = shape.task(index);
  store_results({given, shape, task.batch, task.split}, i64(task.tile_m) * TILE_ROWS, i64(task.tile_n) * COLUMNS, results);
}
