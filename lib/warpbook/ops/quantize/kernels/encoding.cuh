// How a row's values turn into codes. The arithmetic is that of encoding.py, operation for operation.
#pragma once
#include "format.cuh"
#include "tile.cuh"

// The least and greatest of some values. A NaN among them stays in `high`.
struct Range {
  float low, high;

  static __device__ Range empty() { return {infinity(), -infinity()}; }

  __device__ void include(Range other) { low = fminf(low, other.low), high = max_or_nan(high, other.high); }
};

template <int BITS, class Scale>
struct Encoding {
  static constexpr u32 TOP_CODE = (1 << BITS) - 1;
  ScaleBias<Scale> pair;
  float bias, inverse;

  // Spreads the codes over the whole range. A row that the format cannot hold gets zero codes and decodes to NaN.
  static __device__ Encoding of_full_range(Range range) {
    const Scale bias = Scale(range.low);
    const float extent = range.high - float(bias);
    Scale scale = Scale(extent / TOP_CODE);
    if (sizeof(Scale) == 2 && float(scale) == 0) scale = Scale(1.0f);
    if (!isfinite(float(scale))) return {ScaleBias<Scale>::not_a_number(), 0, 0};  // A bad bias spoils the scale too.
    return {{scale, bias}, float(bias), sizeof(Scale) == 4 ? TOP_CODE / (extent + 1e-8f) : 1 / float(scale)};
  }

  // The conversion rounds to even, and takes negative numbers and NaN to 0.
  __device__ u32 operator()(float value) const { return min(__float2uint_rn((value - bias) * inverse), TOP_CODE); }

  // Writes all of a row but its codes. The row's first bytes lie `stride` apart.
  template <class T>
  __device__ void end_row(const Conversion<T>& task, u8* row, i64 stride, u8* after_codes) const {
    if (task.code_start) {
      write_bytes(row, stride, pair);
      for (int i = 0; i < task.tail_bytes; i++) after_codes[i] = 0;
    } else {
      memcpy(after_codes, &pair, sizeof pair);
    }
    if (task.failed && isnan(float(pair.scale))) *task.failed = true;
  }
};

// The range of this thread's columns.
template <class T, bool ALIGNED>
__device__ Range range_of(Row<T, ALIGNED> row) {
  Range range = Range::empty();
  row.for_each([&](float value) { range.include({value, value}); });
  return range;
}

template <bool ALIGNED, class T, int BITS, class Scale>
__device__ void encode_row(Row<T, ALIGNED> row, Encoding<BITS, Scale> encode, u8* packed) {
  for_each_quad(row.team, row.width, [&](int quad) {
    const auto four = reinterpret_cast<const Four<T, ALIGNED>*>(row.values)[quad];
    u32 codes = 0;
    for (int i = 0; i < 4; i++) codes += encode(float(four[i])) << i * BITS;
    write_codes<BITS, ALIGNED>(packed + quad * (BITS / 2), codes);
  });
  const int width = row.width;
  if (!ALIGNED && width % 4 && row.team.lane == 0) {
    u32 codes = 0;
    for (int i = 0; i < width % 4; i++) codes += encode(float(row.values[width / 4 * 4 + i])) << i * BITS;
    write_codes<BITS, false>(packed + width / 4 * (BITS / 2), codes);  // `end_row` overwrites any excess.
  }
}
