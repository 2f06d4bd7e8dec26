// `encode`, rounded at the same steps as in NumPy. One warp takes a row.
#include "common.cuh"

constexpr float MOST_STRETCH = 0x1p90f;
constexpr u32 STRETCH_LOW_BITS = (1 << 17) - 1;

// A code is `dim` bytes, and then the row's stretch.
__global__ void __launch_bounds__(128)
encode_int8(const float* x, i64 rows, i64 dim, const float* origins, const int* labels, const float* tables,
            u8* __restrict__ codes, int* bad) {
  const i64 row = grid_thread() / WARP;
  if (row >= rows) return;
  const float *midpoints = tables + dim, *minimum = tables + 2 * dim, *range = tables + 3 * dim;
  const float *lowest = tables + 4 * dim, *highest = tables + 5 * dim, *reach = tables + 6 * dim;
  const float *values = x + row * dim, *origin = origins + labels[row] * dim;
  u8* const code = codes + row * (dim + sizeof(float));
  const auto clipped = [](float share) { return u8(fminf(fmaxf(share, 0.f), 255.f)); };

  float needed = 1;
#pragma unroll 4
  for (int i = lane(); i < dim; i += WARP) {
    const float residual = values[i] - origin[i];
    code[i] = clipped((residual - minimum[i]) / range[i] * 255);
    if (residual < lowest[i] || residual > highest[i]) needed = fmaxf(needed, fabsf(residual - midpoints[i]) / reach[i]);
  }
  needed = warp_reduce(needed, Max());
  if (needed > MOST_STRETCH) *bad = 1;
  const u32 bits = (__float_as_uint(needed) + STRETCH_LOW_BITS) & ~STRETCH_LOW_BITS;
  if (lane() < sizeof(float)) code[dim + lane()] = bits >> 8 * lane();
  if (needed == 1) return;
  for (int i = lane(); i < dim; i += WARP)
    code[i] = clipped(rintf((values[i] - origin[i] - midpoints[i]) / range[i] * 255 / __uint_as_float(bits)) + 128);
}
