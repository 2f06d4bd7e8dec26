// Computes again, from the caller's own values, the results that guard.cuh doubts.
#pragma once
#include "guard.cuh"
#include "float64.cuh"

// A warp sees to its own 16 rows of the tile whose corner is at (top, left) in C.
template <int COLUMNS>
struct Redo {
  using Own = Results<COLUMNS>;

  Problem<float> p;
  Task task;
  i64 top, left;

  // A tiny value puts the small results of its row in doubt, and between sparse operands those are many. But it loses
  // nothing where it meets a zero, so one pass along the row clears most. Returns the marks that remain.
  __device__ __forceinline__ u64 without_unmet(const Own& results, u64 doubts, const Guard<COLUMNS>& guard) const {
    constexpr int WORTH_A_PASS = 4;  // doubts in one row. So is a single zero, which takes all of k to settle.
    u64 marks = 0, zeros = 0;
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) {
      marks |= u64((fabsf(results[i]) < infinity()) & (guard.columns[Own::column(i)].tiny == 0)) << i;
      zeros |= u64(results[i] == 0) << i;
    }
    marks &= doubts;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u64 in_row = marks & Own::in_half(half);
      if (warp_reduce<4>(in_row & zeros ? WORTH_A_PASS : __popcll(in_row), Sum()) < WORTH_A_PASS) marks ^= in_row;
    }
    int looks_left = task.length() / 64 + 8;  // so that rows full of tiny values waste a small part of a redo
    while (const u32 lanes = __ballot_sync(ALL_LANES, marks != 0)) {
      const int owner = __ffs(lanes) - 1, first = __shfl_sync(ALL_LANES, __ffsll(marks) - 1, owner);
      const int row = __shfl_sync(ALL_LANES, Own::row(first), owner);
      const u64 in_row = Own::row(first) == row ? marks & Own::in_half(Own::half(first)) : 0;
      const u64 unmet = unmet_among(in_row, top + row, looks_left);
      if (!__any_sync(ALL_LANES, unmet != 0)) break;  // B is likely dense, and the other rows would fare no better
      marks ^= in_row, doubts ^= unmet;
    }
    return doubts;
  }

  // Settles those that are marked, or returns false if there are so many that redoing all results is quicker.
  __device__ __forceinline__ bool one_by_one(Own& results, u64 doubts, const Guard<COLUMNS>& guard) const {
    // So many rounds of `settled` take half as long as redoing all. With a stride along k, each value is a sector.
    const bool is_strided = p.a.k_stride != 1 || p.b.k_stride != 1;
    int rounds_left = task.length() / (is_strided ? 64 : 16) + 2;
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
      Float64Block<float, ROWS, AT_ONCE, STRIDED, STRIDED> block;
      block.template accumulate<1, 2>(p, own_top, first, task.k_begin, task.k_end);
      block.store(p, own_top, first);
    }
  }

  // The same for a card whose float64 is slow, in float32 with compensated sums.
  __device__ __forceinline__ void all_in_float32(Own& results) const {
    constexpr int CHAIN = 8;  // roundings in a row, each worth up to 6e-8 of the size
    Own recent = {};
    results = {};
#pragma unroll 1
    for (i64 k = task.k_begin; k < task.k_end; ++k) {
      const float a[2] = {value(p.a, top + Own::row(0), k), value(p.a, top + Own::row(2), k)};
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i) recent[i] = fmaf(a[Own::half(i)], value(p.b, left + Own::column(i), k), recent[i]);
      if ((k + 1) % CHAIN && k + 1 < task.k_end) continue;
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i) {
        const float before = results[i];
        results[i] += recent[i];
        recent[i] = fabsf(results[i]) < infinity() ? recent[i] - (results[i] - before) : 0;  // infinity would leave NaN
      }
    }
  }

 private:
  static constexpr int IN_FLIGHT = 16;

  // Rows past the last repeat it. With no branch around them, many loads can be in flight at once.
  __device__ static float value(const Operand<float>& x, i64 row, i64 k) { return __ldg(x.at(min(row, x.rows - 1), k)); }

  // Marks this thread's results whose columns are not zero at k.
  __device__ __forceinline__ u64 met_at(i64 k) const {
    float b[COLUMNS / WARP];
#pragma unroll
    for (int j = 0; j < COLUMNS / WARP; ++j) b[j] = value(p.b, left + j * WARP + lane(), k);
    const int own_column = opaque(lane()) % 4 * 4;  // Own::column(0), which would hold a register all through the main loop
    u64 marks = 0;
#pragma unroll
    for (int j = 0; j < COLUMNS / WARP; ++j) {
      const u32 from_own = __ballot_sync(ALL_LANES, b[j] != 0) >> own_column;
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i)
        if (Own::across(i) / WARP == j) marks |= u64(from_own >> Own::across(i) % WARP & 1) << i;
    }
    return marks;
  }

  // Those of the marked results whose columns are zero wherever the row is tiny; none, if it runs out of looks.
  __device__ u64 unmet_among(u64 marks, i64 row, int& looks_left) const {
#pragma unroll 1
    for (i64 first = task.k_begin; first < task.k_end; first += IN_FLIGHT * WARP) {
      const auto k_of = [&](int i) { return first + i * WARP + lane(); };
      float a[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) a[i] = value(p.a, row, min(k_of(i), task.k_end - 1));
      u32 tiny = 0;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const Scale scale(warp_reduce(fabsf(a[i]), Max()));  // of a pair of steps: the highest that the split can use
        tiny |= u32((k_of(i) < task.k_end) & (magnitude_key(a[i]) < scale.key_of_scaled(A_TINY))) << i;
      }
      while (const u32 lanes = __ballot_sync(ALL_LANES, tiny != 0)) {
        const int finder = __ffs(lanes) - 1;
        marks &= ~met_at(__shfl_sync(ALL_LANES, k_of(__ffs(tiny) - 1), finder));
        if (lane() == finder) tiny &= tiny - 1;
        if (--looks_left < 0 || !__any_sync(ALL_LANES, marks != 0)) return 0;
      }
    }
    return marks;
  }

  // Sums one result in float64, unless its size proves `enough` on the way. Most do, in the first round.
  __device__ float settled(float result, i64 row, i64 column, float enough, int& rounds_left) const {
    double sum = 0;
    float size = 0;
#pragma unroll 1
    for (i64 first = task.k_begin; first < task.k_end; first += IN_FLIGHT * WARP) {
      float a[IN_FLIGHT], b[IN_FLIGHT];
      --rounds_left;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const i64 k = min(first + i * WARP + lane(), task.k_end - 1);
        a[i] = value(p.a, row, k), b[i] = value(p.b, column, k);
      }
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i)
        if (first + i * WARP + lane() < task.k_end) sum += double(a[i]) * b[i], size += fabsf(a[i] * b[i]);
      if (__any_sync(ALL_LANES, warp_reduce(size, Sum()) > enough)) return result;
    }
    return warp_reduce(sum, Sum());
  }
};
