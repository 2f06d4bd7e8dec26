// Computes again, from the caller's own values, the results that guard.cuh doubts.
#pragma once
#include "guard.cuh"
#include "wide.cuh"

// A warp sees to its own 16 rows of the tile whose corner is at (top, left) in C.
template <int COLUMNS>
struct Redo {
  using Own = Results<COLUMNS>;

  Problem<float> p;
  Share share;
  i64 top, left;

  // Settles those that are marked, or returns false if there are so many that redoing all results is quicker.
  __device__ __forceinline__ bool one_by_one(Own& results, u64 doubts, const Guard<COLUMNS>& guard) const {
    int rounds_left = share.length() / 16 + 2;  // of `settled`, which together take about as long as redoing all
    if (int(uniform(warp_reduce(__popcll(doubts), Sum()))) > rounds_left) return false;
    while (const u32 lanes = __ballot_sync(ALL_LANES, doubts != 0)) {
      if (rounds_left <= 0) return false;
      const int owner = __ffs(lanes) - 1, doubt = max(__ffsll(doubts) - 1, 0);
      const int row = __shfl_sync(ALL_LANES, Own::row(doubt), owner), column = __shfl_sync(ALL_LANES, Own::column(doubt), owner);
      float result = 0;
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i) result = i == doubt ? results[i] : result;
      const float needed = fabsf(result) < infinity() ? guard.size_needed(doubt) : infinity();
      result = settled(result, top + row, left + column, __shfl_sync(ALL_LANES, needed, owner), rounds_left);
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i) results[i] = lane() == owner && i == doubt ? result : results[i];
      if (lane() == owner) doubts &= doubts - 1;
    }
    return true;
  }

  // Computes and stores all of this warp's results, on the float64 tensor cores.
  __device__ __forceinline__ void all_in_float64() const {
    constexpr int ROWS = 16, AT_ONCE = COLUMNS < 64 ? COLUMNS : 64;
    const i64 own_top = top + uniform(threadIdx.x / WARP) * ROWS;
#pragma unroll 1
    for (i64 first = left; first < left + COLUMNS && p.holds(own_top, first); first += AT_ONCE) {
      WideBlock<float, ROWS, AT_ONCE, STRIDED, STRIDED> block;
      block.template accumulate<1, 2>(p, own_top, first, share.k_begin, share.k_end);
      block.store(p, own_top, first);
    }
  }

  // The same for a card whose float64 is slow, in float32 with compensated sums.
  __device__ __forceinline__ void all_in_float32(Own& results) const {
    constexpr int CHAIN = 8;  // roundings in a row, each worth up to 6e-8 of the size
    Own recent = {};
    results = {};
#pragma unroll 1
    for (i64 k = share.k_begin; k < share.k_end; ++k) {
      const float a[2] = {value(p.a, top + Own::row(0), k), value(p.a, top + Own::row(2), k)};
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i) recent[i] = fmaf(a[Own::half(i)], value(p.b, left + Own::column(i), k), recent[i]);
      if ((k + 1) % CHAIN && k + 1 < share.k_end) continue;
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i) {
        const float before = results[i];
        results[i] += recent[i];
        recent[i] = fabsf(results[i]) < infinity() ? recent[i] - (results[i] - before) : 0;  // infinity would leave NaN
      }
    }
  }

 private:
  // Rows past the last repeat it. With no branch around them, many loads can be in flight at once.
  __device__ static float value(const Operand<float>& x, i64 row, i64 k) { return __ldg(x.at(min(row, x.rows - 1), k)); }

  // Sums one result in float64, unless its size proves `enough` on the way. Most do, in the first round.
  __device__ float settled(float result, i64 row, i64 column, float enough, int& rounds_left) const {
    constexpr int IN_FLIGHT = 16;
    double sum = 0;
    float size = 0;
#pragma unroll 1
    for (i64 first = share.k_begin; first < share.k_end; first += IN_FLIGHT * WARP) {
      float a[IN_FLIGHT], b[IN_FLIGHT];
      --rounds_left;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const i64 k = min(first + i * WARP + lane(), share.k_end - 1);
        a[i] = value(p.a, row, k), b[i] = value(p.b, column, k);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * WARP + lane() < share.k_end) sum += double(a[i]) * b[i], size += fabsf(a[i] * b[i]);
      if (__any_sync(ALL_LANES, warp_reduce(size, Sum()) > enough)) return result;
    }
    return warp_reduce(sum, Sum());
  }
};
