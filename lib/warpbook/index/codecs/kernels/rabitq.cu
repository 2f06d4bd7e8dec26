// `encode` for rabitq.py. One warp takes a row.
#include "common.cuh"

constexpr int TRIALS = 16;
constexpr float TRIAL_GROWTH = 1.075f;

// A code is the term, `bits` words for each 32 values, and the scale.
__global__ void __launch_bounds__(128)
encode_rabitq(const float* x, i64 rows, i64 dim, const float* origins, const int* labels, i64 bits, i64 inner_product,
              i64 term_weight, u32* __restrict__ codes, int* bad) {
  const i64 row = grid_thread() / WARP;
  if (row >= rows) return;
  const float *values = x + row * dim, *origin = origins + labels[row] * dim;
  const int groups = ceil_div<int>(dim, WARP), half = 1 << bits - 1;
  u32* const code = codes + row * (2 + bits * groups);

  float peak = 0;
  for (int i = lane(); i < dim; i += WARP) peak = fmaxf(peak, fabsf(values[i] - origin[i]));
  peak = warp_reduce(peak, Max());
  if (peak == 0) peak = 1;
  const auto size_of = [&](float share, float steps) { return fmaf(2, fminf(floorf(share * steps), half - 1), 1); };

  // Of several steps between the levels, the one that points most nearly along the residual.
  float best_steps = half;
  if (bits > 1) {
    float products[TRIALS] = {}, squares[TRIALS] = {};
    for (int i = lane(); i < dim; i += WARP) {
      const float share = fabsf(values[i] - origin[i]) / peak;
      float steps = half;
#pragma unroll
      for (int trial = 0; trial < TRIALS; ++trial, steps *= TRIAL_GROWTH) {
        const float size = size_of(share, steps);
        products[trial] += size * share, squares[trial] += size * size;
      }
    }
    float best = 0, steps = half;
#pragma unroll
    for (int trial = 0; trial < TRIALS; ++trial, steps *= TRIAL_GROWTH) {
      const float fit = warp_reduce(products[trial], Sum()) / sqrtf(warp_reduce(squares[trial], Sum()));
      if (fit > best) best = fit, best_steps = steps;
    }
  }

  // Sums are of the residual over its peak, so that they neither overflow nor underflow.
  float square = 0, product = 0, level_square = 0, level_cross = 0, cross = 0;
  for (int group = 0; group < groups; ++group) {
    const int i = group * WARP + lane() % 8 * 4 + lane() / 8;  // the value whose bit in a word is this lane's
    int number = 0;
    if (i < dim) {
      const float residual = values[i] - origin[i], share = residual / peak, size = size_of(fabsf(share), best_steps);
      const float level = residual > 0 ? size : -size;
      number = (int(level) + 2 * half - 1) / 2;
      square += share * share, product += level * share, level_square += level * level;
      level_cross += level * origin[i], cross += share * origin[i];
    }
    for (int bit = 0; bit < bits; ++bit) {
      const u32 word = __ballot_sync(ALL_LANES, number >> bit & 1);
      if (lane() == 0) code[1 + group * bits + bit] = word;
    }
  }
  square = warp_reduce(square, Sum()), product = warp_reduce(product, Sum()), level_square = warp_reduce(level_square, Sum());
  level_cross = warp_reduce(level_cross, Sum()), cross = warp_reduce(cross, Sum());
  if (lane()) return;
  const float ratio = product > 0 ? square / product : 0, scale = ratio * peak;
  const float term = !inner_product ? square * peak * peak : term_weight ? (ratio * level_cross - cross) * peak : 0;
  if (!(fabsf(term) < infinity() && scale * level_square * scale < infinity())) *bad = 1;
  code[0] = __float_as_uint(term), code[1 + groups * bits] = __float_as_uint(scale);
}
