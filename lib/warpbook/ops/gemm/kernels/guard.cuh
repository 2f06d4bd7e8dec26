// Finds the results that the split cannot vouch for, and redoes them in float64 from the caller's own values.
#pragma once
#include "split.cuh"
#include "wide.cuh"

// Whether a sum over `k` products of a row and a column is as good as float32 promises. It is not if
//  - values far below their span's peak lost bits, and the sum is too small to hide that;
//  - one product may outweigh the rest, whose low bits the tensor cores would then cut off; or
//  - it is not finite, since infinity splits into infinity and NaN.
__device__ inline bool trusted(float sum, const Profile& a, const Profile& b, int k) {
  const float crest_limit = max(k, 80) / 2;  // in a short sum there is too little to cut off
  return fabsf(sum) >= a.lost * b.peak + a.peak * b.lost && a.crest * b.crest <= crest_limit && fabsf(sum) < infinity();
}

// A warpgroup's results, whose corner is at (top, left) in C. Each warp sees to its own 16 rows.
struct Guard {
  const Problem<float>& p;
  const Share& share;
  i64 top, left;
  Profile of_row[2];  // this thread's two
  const Profile* columns;

  __device__ int k() const { return share.k_end - share.k_begin; }

  // Holds each row's smallest result against the worst of all columns, which settles it for ordinary data.
  __device__ __forceinline__ bool trusts_at_a_glance(const Fragment& sums) const {
    Profile worst = {};
#pragma unroll
    for (int i = 0; i < TILE_ROWS; i += WARP) {
      const Profile column = columns[i + lane()];
      worst = {fmaxf(worst.peak, column.peak), fmaxf(worst.lost, column.lost), fmaxf(worst.crest, column.crest)};
    }
    worst = {warp_reduce(worst.peak, Max()), warp_reduce(worst.lost, Max()), warp_reduce(worst.crest, Max())};
    float smallest[2] = {infinity(), infinity()}, total[2] = {};  // the total is finite only if all of them are
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i) {
      smallest[i / 2 % 2] = fminf(smallest[i / 2 % 2], fabsf(sums[i]));
      total[i % 2] += sums[i];
    }
    const bool upper = trusted(smallest[0], of_row[0], worst, k());
    const bool lower = trusted(smallest[1], of_row[1], worst, k());
    return __all_sync(ALL_LANES, upper && lower && fabsf(total[0] + total[1]) < infinity());
  }

  // Replaces the results in doubt one by one, unless there are too many.
  __device__ __forceinline__ bool mend(Fragment& sums) const {
    constexpr int MOST = 16;  // about as slow as redo_all
    u64 doubts = 0;
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i)
      doubts |= u64(!trusted(sums[i], of_row[i / 2 % 2], columns[Fragment::column(i)], k())) << i;
    if (warp_reduce(__popcll(doubts), Sum()) > MOST) return false;
    while (const u32 lanes = __ballot_sync(ALL_LANES, doubts != 0)) {
      const int owner = __ffs(lanes) - 1, doubt = lane() == owner ? __ffsll(doubts) - 1 : -1;
      const float sum = redo_one(top + __shfl_sync(ALL_LANES, Fragment::row(doubt), owner),
                                 left + __shfl_sync(ALL_LANES, Fragment::column(doubt), owner));
#pragma unroll
      for (int i = 0; i < Fragment::SIZE; ++i) sums[i] = i == doubt ? sum : sums[i];
      if (lane() == owner) doubts &= doubts - 1;
    }
    return true;
  }

  __device__ float redo_one(i64 row, i64 column) const {
    if (!p.holds(row, column)) return 0;
    double sum = 0;
#pragma unroll 16
    for (i64 k = share.k_begin + lane(); k < share.k_end; k += WARP)
      sum += double(__ldg(p.a.at(row, k))) * __ldg(p.b.at(column, k));
    return warp_reduce(sum, Sum());
  }

  // Computes and stores all of this warp's results.
  __device__ void redo_all() const {
    constexpr int ROWS = 16, COLUMNS = 64;
    const i64 own_top = top + threadIdx.x % WARPGROUP / WARP * ROWS;
#pragma unroll 1
    for (i64 first = left; first < left + TILE_ROWS && p.holds(own_top, first); first += COLUMNS) {
      WideBlock<float, ROWS, COLUMNS, STRIDED, STRIDED> block;
      block.accumulate<1, 1>(p, own_top, first, share.k_begin, share.k_end);
      block.store(p, share.split, own_top, first);
    }
  }
};
