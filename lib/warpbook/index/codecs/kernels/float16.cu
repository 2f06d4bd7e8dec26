// `encode`, rounded at the same steps as in NumPy. One warp takes a row.
#include "common.cuh"

__global__ void __launch_bounds__(128)
encode_float16(const float* x, i64 rows, i64 dim, const float* origins, const int* labels, __half* __restrict__ codes, int* bad) {
  const i64 row = grid_thread() / WARP;
  if (row >= rows) return;
  const float* origin = origins + labels[row] * dim;
#pragma unroll 4
  for (int column = lane(); column < dim; column += WARP) {
    const float residual = x[row * dim + column] - origin[column];
    codes[row * dim + column] = __float2half_rn(residual);
    if (fabsf(residual) >= 65520) *bad = 1;  // from here it rounds to infinity
  }
}
