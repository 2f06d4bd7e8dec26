// Computes again, from the caller's own values, the results that guard.cuh doubts.
#pragma once
#include "terms.cuh"
#include "wide.cuh"

// A warp sees to its own 16 rows of the tile whose corner is at (top, left) in C.
template <int COLUMNS>
struct Redo {
  using Own = Results<COLUMNS>;

  Problem<float> p;
  Share share;
  i64 top, left;

  // Redoes those that are marked, or returns false if there are so many that redoing all results is quicker.
  __device__ __forceinline__ bool one_by_one(Own& results, u64 doubts) const {
    const int most = min(share.length() / 8, 32);  // by the trips to memory that each way takes
    if (int(uniform(warp_reduce(__popcll(doubts), Sum()))) > most) return false;
    while (const u32 lanes = __ballot_sync(ALL_LANES, doubts != 0)) {
      const int owner = __ffs(lanes) - 1, doubt = lane() == owner ? __ffsll(doubts) - 1 : -1;
      const float sum = sum_of(top + __shfl_sync(ALL_LANES, Own::row(doubt), owner),
                                 left + __shfl_sync(ALL_LANES, Own::column(doubt), owner));
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i) results[i] = i == doubt ? sum : results[i];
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
      block.template accumulate<1, 1>(p, own_top, first, share.k_begin, share.k_end);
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

  __device__ float sum_of(i64 row, i64 column) const {
    constexpr int IN_FLIGHT = 16;
    double sum = 0;
#pragma unroll 1
    for (i64 first = share.k_begin; first < share.k_end; first += IN_FLIGHT * WARP) {
      float a[IN_FLIGHT], b[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const i64 k = min(first + i * WARP + lane(), share.k_end - 1);
        a[i] = value(p.a, row, k), b[i] = value(p.b, column, k);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) sum += first + i * WARP + lane() < share.k_end ? double(a[i]) * b[i] : 0;
    }
    return warp_reduce(sum, Sum());
  }
};
