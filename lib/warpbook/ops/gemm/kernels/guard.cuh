// Finds the results that the split cannot vouch for.
//
// A result may be off by a small fraction of its *size*, the sum of its products' magnitudes. Every rounding error is such
// a fraction on any data. Only what tiny values lose is not, so a result is trusted once it is finite and its size is
// known to hide that loss. The size is at least the result's own magnitude, and at least the sum of the magnitudes of
// its parts along k, which the main loop has seen. If neither is enough, the wide split computes the result again.
#pragma once
#include "sums.cuh"

// What a thread has seen of one of its two rows of A. The floor is in units of each column's scale.
struct RowStats {
  static constexpr int LANE_VALUES = 8;  // in a run, any of which may have been tiny

  float top_scale = 0;    // the largest scale of a run
  float tiny_scales = 0;  // the sum of the scales of the runs in which it held a tiny value
  float floor = 0;        // none of its results in this row has a smaller size

  __device__ void note(float up, bool has_tiny) {
    top_scale = fmaxf(top_scale, up);
    if (has_tiny) tiny_scales += up;
  }

  // Whether the floor has yet to get well beyond all that A's tiny values could ask for so far.
  __device__ bool needs_floor() const { return floor < 64 * LANE_VALUES * TOP * tiny_scales; }

  // Lets the losses reach `units` times 2^-24 of the size, and not just one.
  __device__ void allow(float units) { top_scale *= 1 / units, tiny_scales *= 1 / units; }

  // The size that hides the losses. Those of A are bounded in two ways, and the lower bound counts.
  __device__ float size_needed(const ColumnStats& column) const {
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
    bool trusted = results.are_finite();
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

  // After a glance has failed: holds each result against its own column. Only so many rows and columns lie inside C.
  __device__ __forceinline__ bool trusts_each(const Own& results, int inside_rows, int inside_columns) const {
    bool all = true;
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) {
      const RowStats& row = rows[Own::half(i)];
      const ColumnStats column = columns[Own::column(i)];
      const float needed = row.size_needed(column), magnitude = fabsf(results[i]);
      const bool trusted = (magnitude < infinity()) & ((row.floor >= needed) | (magnitude >= needed * column.up));
      all &= trusted | (Own::row(i) >= inside_rows) | (Own::column(i) >= inside_columns);
    }
    return __all_sync(ALL_LANES, all);
  }
};
