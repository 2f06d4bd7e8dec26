// Float32 values as the sum of two float16 ones, and what a row must record for that to be trusted.
#pragma once
#include "problem.cuh"
#include "tiles.cuh"

// A row has one scale for each span of k. Sums are rounded once a tile and once a span, so no chain is long.
constexpr int SPAN_TILES = 8, SPAN = SPAN_TILES * TILE_K;
constexpr int PAIR_BYTES = 2 * TILE_BYTES;  // a tile of high parts, then its low parts

// A power of two, and its inverse, that brings `peak` into [2^14, 2^15): the top of float16's range.
struct Scale {
  float down, up;

  __device__ explicit Scale(float peak) {
    // At least 2^-74, so that the product of a row's and a column's scale never rounds to zero.
    const int exponent = max((__float_as_int(peak) >> 23) - 127 - 14, -74);
    up = __int_as_float((127 + exponent) << 23);
    down = __int_as_float((127 - exponent) << 23);
  }
};

// What the guard knows of one row of A or column of B.
struct alignas(16) Profile {
  float peak;   // the largest magnitude
  float lost;   // the sum of splitting errors beyond float32's own, in units of 2^-23
  float crest;  // the peak over the mean nonzero magnitude
};

// One lane's running totals towards a Profile.
struct Tally {
  float peak = 0, lost = 0, magnitude = 0, nonzero = 0;

  // The scale for these values and those of the rest of the warp, which shares the row.
  template <int COUNT>
  __device__ __forceinline__ Scale scale_for(const float2 (&values)[COUNT]) {
    float largest = 0;
#pragma unroll
    for (const float2& x : values) largest = fmaxf(largest, fmaxf(fabsf(x.x), fabsf(x.y)));
    largest = warp_reduce(largest, Max());
    peak = fmaxf(peak, largest);
    return Scale(largest);
  }

  // Splits two values, and takes note of them.
  __device__ __forceinline__ void split(float2 x, Scale scale, u32& high_bits, u32& low_bits) {
    const __half2 high = __floats2half2_rn(x.x * scale.down, x.y * scale.down);
    const float2 h = __half22float2(high);
    const __half2 low = __floats2half2_rn(x.x * scale.down - h.x, x.y * scale.down - h.y);
    const float2 l = __half22float2(low);
    note(x.x, x.x - (h.x + l.x) * scale.up);
    note(x.y, x.y - (h.y + l.y) * scale.up);
    high_bits = reinterpret_cast<const u32&>(high), low_bits = reinterpret_cast<const u32&>(low);
  }

  __device__ __forceinline__ void note(float x, float error) {
    lost += fmaxf(fabsf(error) * 0x1p23f - fabsf(x), 0);
    magnitude += fabsf(x);
    nonzero += x != 0;
  }

  __device__ Profile profile() const {
    const float mean = warp_reduce(magnitude, Sum()) / warp_reduce(nonzero, Sum());
    return {peak, warp_reduce(lost, Sum()), peak > 0 ? peak / mean : 0};
  }
};

__device__ inline void prefetch_line(const void* at) { asm volatile("prefetch.global.L1 [%0];" :: "l"(at)); }

// Both operands after packing. B's rows are numbered after A's, and each operand is padded to whole tiles.
struct Packed {
  char* pairs;        // [tile of rows][tile of k]
  float* scales;      // [split][span][row]
  Profile* profiles;  // [split][row]
  i64 first_b_row, rows, k_tiles, spans_per_split;

  __device__ char* pair(i64 row, i64 k) const { return pairs + (row / TILE_ROWS * k_tiles + k / TILE_K) * PAIR_BYTES; }
  __device__ float* first_scales(int split) const { return scales + split * spans_per_split * rows; }
};
