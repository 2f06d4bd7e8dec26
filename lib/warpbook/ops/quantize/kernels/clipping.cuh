// clipping.py's search, operation for operation, so that both devices pick the same scale and bias.
#pragma once
#include "encoding.cuh"

constexpr int STARTS = 11, ROUNDS_PER_START = 2, LAST_ROUNDS = 4, GRID_POINTS = 1 << 20;
constexpr double MOST_TRIMMED = 0.4, MARGIN = 0x1p-16;

// The half steps that a start trims from the low end (0) or the high end (1).
__host__ __device__ constexpr int trim_of(int start, int end) {
  return start >= 9 ? 2 * (start - 7) : end ? start % 3 : start / 3;
}

// A product that is never fused with a following sum, since NumPy's is not.
__device__ inline double times(double a, double b) { return __dmul_rn(a, b); }

struct Sums {
  u64 codes, squares, products, points;

  __device__ void include(Sums other) {
    codes += other.codes, squares += other.squares, products += other.products, points += other.points;
  }
};

struct Errors {
  double of_best, of_default;

  __device__ void include(Errors other) { of_best += other.of_best, of_default += other.of_default; }
};

template <int BITS, class Scale>
__device__ Encoding<BITS, Scale> usable(float scale, Scale bias, Encoding<BITS, Scale> otherwise) {
  const ScaleBias<Scale> pair = {Scale(scale), bias};
  const float inverse = 1 / float(pair.scale);
  const bool works = float(pair.scale) > 0 && isfinite(inverse) && pair.is_plausible(BITS);
  return works ? Encoding<BITS, Scale>{pair, float(bias), inverse} : otherwise;
}

// A row's values as whole numbers, from 0 at its least to GRID_POINTS at its greatest.
struct Grid {
  float low, density;

  __device__ explicit Grid(Range range) : low(range.low), density(GRID_POINTS / (range.high - range.low)) {
    if (!isfinite(density)) density = 0;
  }

  __device__ u32 point(float value) const { return __float2uint_rn((value - low) * density); }
  __device__ double exact_point(float value) const { return times(double(value) - low, density); }
};

// Returns the squared error on the grid, less a constant, and replaces `encoding` by the best fit to its codes.
template <int BITS, class Scale>
__device__ double error_and_refit(Encoding<BITS, Scale>& encoding, Sums sums, double count, Grid grid) {
  const double codes = sums.codes, squares = sums.squares, products = sums.products, points = sums.points;
  double step = times(float(encoding.pair.scale), grid.density), start = grid.exact_point(encoding.bias);
  const double error = times(step, times(step, squares) + 2 * (times(start, codes) - products)) +
                       times(start, times(count, start) - 2 * points);

  start = (times(points, squares) - times(codes, products)) / (times(count, squares) - times(codes, codes));
  const Scale bias = Scale(float(grid.low + start / grid.density));
  step = (products - times(grid.exact_point(float(bias)), codes)) / squares;
  encoding = usable(float(step / grid.density), bias, encoding);
  return error;
}

// The whole block must call it, each team with its own row.
template <int BITS, class Scale, class AnyRow>
__device__ auto best_encoding(AnyRow row, Range range, Encoding<BITS, Scale> full) {
  constexpr u32 TOP_CODE = (1 << BITS) - 1;
  const Grid grid(range);
  const auto from_start = [&](int start) {
    const auto trimmed = [&](int end) {
      return __fmul_rn(float(min(trim_of(start, end) / (2.0 * TOP_CODE), MOST_TRIMMED)), range.high - range.low);
    };
    const Scale bias = Scale(range.low + trimmed(0));
    return usable((range.high - trimmed(1) - float(bias)) / TOP_CODE, bias, full);
  };

  auto best = full;
  double least_error = infinity();
#pragma unroll 1
  for (int start = 0; start <= STARTS; start++) {
    auto encoding = start < STARTS ? from_start(start) : best;
#pragma unroll 1
    for (int round = 0; round < (start < STARTS ? ROUNDS_PER_START : LAST_ROUNDS); round++) {
      Sums sums = {};
      row.for_each([&](float value) {
        const u32 code = encoding(value), point = grid.point(value);
        sums.include({code, u64(code) * code, u64(code) * point, point});
      });
      const auto judged = encoding;
      const double error = error_and_refit(encoding, across_team(sums, row.team), row.width, grid);
      if (error < least_error) best = judged, least_error = error;
    }
  }

  Errors errors = {};
  row.for_each([&](float value) {
    const auto squared_error = [=](Encoding<BITS, Scale> encoding) {
      const double error = double(value) - fmaf(encoding(value), float(encoding.pair.scale), encoding.bias);
      return error * error;
    };
    errors.include({squared_error(best), squared_error(full)});
  });
  errors = across_team(errors, row.team);
  return errors.of_best < (1 - MARGIN) * errors.of_default ? best : full;
}
