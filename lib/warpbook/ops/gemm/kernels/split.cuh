// Float32 values as the sum of two float16 ones, high + low, after scaling by a power of two.
//
// Float16 has too few exponents for all that float32 holds, so a value far below the peak that set its scale is *tiny*:
// its low part loses bits. Each operand keeps count of those, and guard.cuh decides whether they matter.
//  - A is split in registers, so it can have a scale for each *run* of 32 values along a row: two steps.
//  - B is packed ahead, with one scale for a whole column. To reach further down, its low parts are stored LOW_BOOST
//    times too large, and meet high parts of A that are as much too small.
#pragma once
#include "problem.cuh"
#include "tiles.cuh"

constexpr int STEPS = TILE_K / STEP_K, RUNS = STEPS / 2, CONSUMERS = 2 * WARPGROUP;
constexpr float TOP = 0x1p15f;        // scaled values stay below this, and so within float16's range
constexpr float LOW_BOOST = 0x1p10f;  // any more, and shrinking A's high parts would cost A more than its split does
// From here up, a low part's last place is 2^-24 or finer than float32's own.
constexpr float A_TINY = 0x1p-2f, B_TINY = A_TINY / LOW_BOOST;
// What one tiny value can cost at most, scaled, for each unit of the value that it multiplies.
constexpr float A_LOSS = 0x1p-24f, B_LOSS = 0x1p-33f;
// Sums are kept this much too large, so that those of A's smallest values do not underflow.
constexpr float SUMS_LIFT = 0x1p20f;

// Sorts values by magnitude, but puts zero last, since zero is split without loss.
__device__ inline u32 magnitude_key(float x) { return 2 * __float_as_uint(x) - 1; }

// `down` is the power of two that brings `peak` into [TOP / 2, TOP), and `up` its inverse, for A with the sums' lift.
template <bool OF_A>
struct Scale {
  float down, up;

  // It stops where only subnormal values are tiny.
  __device__ explicit Scale(float peak) {
    up = fmaxf(__uint_as_float(__float_as_uint(peak) & 0x7f800000) * (2 / TOP * LIFT), 0x1p-126f / TINY * LIFT);
    down = __uint_as_float(__float_as_uint(LIFT) + __float_as_uint(1.0f) - __float_as_uint(up));
  }

  // Lower magnitude_keys are tiny. It is found in integers because, from a float product, ptxas 13.0 makes a constant.
  __device__ u32 least_whole_key() const { return magnitude_key(up) - (magnitude_key(LIFT) - magnitude_key(TINY)); }

 private:
  static constexpr float TINY = OF_A ? A_TINY : B_TINY, LIFT = OF_A ? SUMS_LIFT : 1;
};

// Whether `length` magnitudes are *even*, from their sum and the sum of their squares. Normal values come to 1.57.
// Between two even rows, the largest products of each run add up to at most 0.6 of the size, and of each step to 0.7.
__device__ inline bool are_even(int length, float sum, float squares) {
  constexpr float MOST_SPREAD = 1.72f, LEAST_MEAN = 0x1p-40f;  // below which squares are lost to underflow
  const float count = ceil_div(length, 2 * STEP_K) * 2 * STEP_K;  // the zeros that fill the last run count too
  return sum == 0 || (sum > LEAST_MEAN * count && count * squares < MOST_SPREAD * sum * sum && sum * sum < infinity());
}

__device__ inline u32 bits_of(__half2 pair) { return reinterpret_cast<const u32&>(pair); }

__device__ __forceinline__ void split_pair(float x, float y, float down, float boost, u32& high, u32& low) {
  const __half2 rounded = __floats2half2_rn(x * down, y * down);
  const float2 kept = __half22float2(rounded);
  high = bits_of(rounded);
  low = bits_of(__floats2half2_rn(fmaf(x, down, -kept.x) * boost, fmaf(y, down, -kept.y) * boost));
}

// The tensor cores give each lane places 2q, 2q + 1, 2q + 8 and 2q + 9 out of 16, both along k and across C. B is packed
// so that those stand for four adjacent values, which a lane can load and store as one.
__device__ inline int place_of(int i) { return i / 16 * 16 + i / 2 % 2 * 8 + i % 16 / 4 * 2 + i % 2; }
__device__ inline int held_at(int place) { return place / 16 * 16 + place % 8 / 2 * 4 + place / 8 % 2 * 2 + place % 2; }

// A lane's part of 16 values of k in a warp's 16 rows of A, as the tensor cores take it from registers.
struct Step {
  u32 high[4], low[4];

  // Four adjacent values in each of this lane's two rows.
  struct Values {
    float at[2][4];

    __device__ __forceinline__ float own_peak(int row) const {
      return fmaxf(fmaxf(fabsf(at[row][0]), fabsf(at[row][1])), fmaxf(fabsf(at[row][2]), fabsf(at[row][3])));
    }
    __device__ __forceinline__ u32 least_key(int row) const {
      return min(min(magnitude_key(at[row][0]), magnitude_key(at[row][1])), min(magnitude_key(at[row][2]), magnitude_key(at[row][3])));
    }
  };
};

// For each of a lane's two rows in a run.
struct RunScales {
  float up[2];       // undoes the row's scale, and is 0 for a row of zeros
  bool has_tiny[2];  // among this lane's own values
};

// A run that has yet to be split. Its steps can be asked for once it is measured.
struct RawRun {
  Step::Values values[2];
  float down[2];

  __device__ __forceinline__ RunScales measure() {
    RunScales scales;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float peak = warp_reduce<4>(fmaxf(values[0].own_peak(row), values[1].own_peak(row)), Max());
      const Scale<true> scale(peak);
      down[row] = scale.down, scales.up[row] = peak == 0 ? 0 : scale.up;
      scales.has_tiny[row] = min(values[0].least_key(row), values[1].least_key(row)) < scale.least_whole_key();
    }
    return scales;
  }

  __device__ __forceinline__ Step operator[](int step) const {
    Step x;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = values[step].at[i % 2] + i / 2 * 2;
      split_pair(pair[0], pair[1], down[i % 2], 1, x.high[i], x.low[i]);
    }
    return x;
  }
};

// The same for a run that was split ahead.
struct PackedRun {
  Step steps[2];
  u32 ups;  // the upper halves of two powers of two, each negative if it has a tiny value

  __device__ __forceinline__ RunScales measure() const {
    const float first = __uint_as_float(ups << 16), second = __uint_as_float(ups & 0xffff0000);
    return {{fabsf(first), fabsf(second)}, {first < 0, second < 0}};
  }
  __device__ __forceinline__ Step operator[](int step) const { return steps[step]; }
};

// A tile of A that was split ahead: each consumer's PackedRuns, ready to load.
struct PackedSteps {
  uint4 high[STEPS][CONSUMERS], low[STEPS][CONSUMERS];
  u32 ups[RUNS][CONSUMERS];
  bool is_even[CONSUMERS / WARP];       // of all of a warp's rows; only the first tile of a split says
  char padding[1024 - sizeof is_even];  // so that the next stage's tiles are aligned

  __device__ __forceinline__ void put(int run, int consumer, RawRun raw) {
    const RunScales scales = raw.measure();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Step x = raw[i];
      high[2 * run + i][consumer] = {x.high[0], x.high[1], x.high[2], x.high[3]};
      low[2 * run + i][consumer] = {x.low[0], x.low[1], x.low[2], x.low[3]};
    }
    const auto with_sign = [&](int row) { return __float_as_uint(scales.has_tiny[row] ? -scales.up[row] : scales.up[row]); };
    ups[run][consumer] = with_sign(0) >> 16 | with_sign(1);
  }

  __device__ __forceinline__ PackedRun get(int run, int consumer) const {
    const auto step = [&](int i) -> Step {
      const uint4 h = high[2 * run + i][consumer], l = low[2 * run + i][consumer];
      return {{h.x, h.y, h.z, h.w}, {l.x, l.y, l.z, l.w}};
    };
    return {{step(0), step(1)}, ups[run][consumer]};
  }
};

// A tile of B's high parts, and then its low parts.
__host__ __device__ constexpr int pair_bytes(int columns) { return 2 * columns * ROW_BYTES; }

// What is known of a column of B, within one split.
struct ColumnStats {
  float up;            // undoes its scale, and the sums' lift
  float peak, length;  // the largest of its scaled magnitudes, and their sum
  float tiny;          // how many of its values are
  bool is_even;
};

// The ColumnStats of a tile, field by field. They reach the consumers through the ring, since a load of their own would wait
// behind all that the ring has on order.
template <class Float>
struct TileStats {
  Float* fields;
  int columns;

  __host__ __device__ static constexpr int bytes(int columns) { return 4 * columns * sizeof(float); }

  __device__ __forceinline__ void put(int column, const ColumnStats& x) const {
    Float* at = fields + column;
    at[0] = x.up, at[columns] = x.is_even ? x.peak : -x.peak, at[2 * columns] = x.length, at[3 * columns] = x.tiny;
  }
  __device__ __forceinline__ ColumnStats operator[](int column) const {
    const Float* at = fields + column;
    return {at[0], fabsf(at[columns]), at[2 * columns], at[3 * columns], !signbit(at[columns])};
  }
  __device__ float4 four_ups(int column) const { return *reinterpret_cast<const float4*>(fields + column); }
};

// The packed operands. A matrix that is broadcast over the batch is packed once, so each has a *slot* apart from its batch number.
struct Packed {
  PackedSteps* a;        // [slot][tile of rows][tile of k], unless A is split as it is read
  char* b;               // [slot][tile of columns][tile of k]
  char* stats;        // [slot][split][tile of columns]
  u32 columns, k_tiles;  // in a tile of B; in all of k
  u32 a_blocks;          // how many of pack's blocks see to A
  u32 a_warps, b_warps;  // how many warps of a block lie along k

  template <i64 Axis::*STRIDE>
  __device__ static u32 slot(const Shape& shape, u32 batch) {
    u32 slot = 0, count = 1;
    shape.locate(batch, [&](const Axis& axis, u32 at) {
      if (axis.*STRIDE) slot += at * count, count *= axis.size;
    });
    return slot;
  }

  // The reverse: how far a slot's matrix lies from the first.
  template <i64 Axis::*STRIDE>
  __device__ static i64 offset(const Shape& shape, u32 slot) {
    const auto along = [&](const Axis& axis) { return axis.*STRIDE ? Shape::pop_digit(slot, axis.size) * (axis.*STRIDE) : 0; };
    const i64 inner = along(shape.inner), middle = along(shape.middle);
    return inner + middle + along(shape.outer);
  }

  __device__ PackedSteps* a_tile(const Shape& shape, u32 slot, u32 tile_m, i64 k) const {
    return a + (i64(slot) * shape.tiles_m + tile_m) * k_tiles + k / TILE_K;
  }
  __device__ char* b_tile(const Shape& shape, u32 slot, u32 tile_n, i64 k) const {
    return b + ((i64(slot) * shape.tiles_n + tile_n) * k_tiles + k / TILE_K) * pair_bytes(columns);
  }
  __device__ char* tile_stats(const Shape& shape, u32 slot, u32 split, u32 tile_n) const {
    return stats + ((i64(slot) * shape.splits + split) * shape.tiles_n + tile_n) * TileStats<float>::bytes(columns);
  }
};
