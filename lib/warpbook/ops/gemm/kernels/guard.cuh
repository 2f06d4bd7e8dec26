// Finds the results that the split cannot vouch for.
//
// A result may be off by a small fraction of its *size*, the sum of its products' magnitudes. All else that goes wrong on
// the way is such a fraction on any data. Only what tiny values lose is not, so a result is trusted once it is finite and
// its size is known to be 2^24 times that loss. Its own magnitude shows a size to be at least so large, and so does
// the sum of its parts' magnitudes along k, which the main loop has seen. Failing both, redo.cuh sums the size itself.
#pragma once
#include "sums.cuh"

// What a thread has seen of one of its two rows of A. The floor is in units of each column's scale.
struct RowStats {
  float top_scale = 0;    // the largest scale of a step
  float tiny_scales = 0;  // the sum of the scales of the steps in which it held a tiny value
  float floor = 0;        // none of its results in this row has a smaller size

  __device__ void note(float up, int steps) {
    top_scale = fmaxf(top_scale, fabsf(up));
    if (up < 0) tiny_scales = fmaf(up, -steps, tiny_scales);
  }

  // The size that hides the losses. Those of A are bounded in two ways, and the lower bound counts.
  __device__ float size_needed(const ColumnStats& column) const {
    constexpr int LANE_VALUES = 4;  // any of which may have been tiny
    const float of_a = fminf(LANE_VALUES * tiny_scales * column.peak, top_scale * column.length);
    return (A_LOSS * 0x1p24f) * of_a + (B_LOSS * 0x1p24f * TOP) * top_scale * column.tiny;
  }
};

// A warp sees to its own 16 rows of a tile.
template <int COLUMNS>
struct Guard {
  using Own = Results<COLUMNS>;

  TileStats<const float> columns;
  RowStats rows[2];

  // Settles it for most data, where nothing is tiny or the floors are high enough for the worst column.
  __device__ __forceinline__ bool trusts_at_a_glance(const Own& results, bool b_has_tiny) {
    float total[4] = {};  // finite only if all of the results are
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) total[i % 4] += results[i];
    bool trusted = fabsf(total[0] + total[1] + total[2] + total[3]) < infinity();
    if (__all_sync(ALL_LANES, trusted && !b_has_tiny && rows[0].tiny_scales + rows[1].tiny_scales == 0)) return true;
    ColumnStats worst = {};
#pragma unroll
    for (int i = 0; i < COLUMNS; i += WARP) {
      const ColumnStats x = columns[i + lane()];
      worst = {0, fmaxf(worst.peak, x.peak), fmaxf(worst.length, x.length), fmaxf(worst.tiny, x.tiny)};
    }
    worst = {0, warp_reduce(worst.peak, Max()), warp_reduce(worst.length, Max()), warp_reduce(worst.tiny, Max())};
#pragma unroll
    for (RowStats& row : rows) {
      row.tiny_scales = warp_reduce<4>(row.tiny_scales, Sum());
      trusted &= row.floor >= row.size_needed(worst);
    }
    return __all_sync(ALL_LANES, trusted);
  }

  // For this thread's result number i, in the result's own units.
  __device__ float size_needed(int i) const {
    const ColumnStats column = columns[Own::column(i)];
    return (Own::half(i) ? rows[1].size_needed(column) : rows[0].size_needed(column)) * column.up;
  }

  // After a glance has failed: marks this thread's results that are in doubt.
  __device__ __forceinline__ u64 doubts_among(const Own& results, int inside_rows, int inside_columns) const {
    u64 marks = 0;
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) {
      const RowStats& row = rows[Own::half(i)];
      const ColumnStats column = columns[Own::column(i)];
      const float needed = row.size_needed(column), magnitude = fabsf(results[i]);
      const bool trusted = (magnitude < infinity()) & ((row.floor >= needed) | (magnitude >= needed * column.up));
      marks |= u64(!trusted & (Own::row(i) < inside_rows) & (Own::column(i) < inside_columns)) << i;
    }
    return marks;
  }
};
