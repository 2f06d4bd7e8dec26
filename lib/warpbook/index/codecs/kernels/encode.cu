// The scalar codecs' `encode`, rounded at the same steps as in NumPy.
#include "common.cuh"

// One warp a row. `Code` is __half, or u8 with each column's `minimum` and `range`.
template <class Code>
__global__ void __launch_bounds__(128)
encode_rows(const float* x, i64 rows, i64 dim, const float* origins, const int* labels, const float* minimum,
            const float* range, Code* __restrict__ codes, int* bad) {
  const i64 row = grid_thread() / WARP;
  if (row >= rows) return;
  const float* origin = origins + labels[row] * dim;
#pragma unroll 4
  for (int column = lane(); column < dim; column += WARP) {
    const float residual = x[row * dim + column] - origin[column];
    if constexpr (sizeof(Code) == 1) {
      codes[row * dim + column] = fminf(fmaxf((residual - minimum[column]) / range[column] * 255, 0.f), 255.f);
    } else {
      codes[row * dim + column] = __float2half_rn(residual);
      if (fabsf(residual) >= 65520) *bad = 1;  // from here it rounds to infinity
    }
  }
}
