// Finds the results that the split cannot vouch for, and redoes them from the caller's own values.
//
// A result may be off by a small share of its *size*, the sum of its products' magnitudes. All else that goes wrong on
// the way is such a share on any data. Only what tiny values lose is not, so a result is trusted once it is finite and
// its size is known to be 2^24 times that loss. Each of these shows a size to be at least so large, at a rising cost:
//   1. the result's own magnitude, or the sum of its parts' magnitudes along k, which the main loop has seen;
//   2. the size itself, summed on the tensor cores for only as much of k as it takes.
#pragma once
#include "terms.cuh"
#include "wide.cuh"

// What a thread has seen of one of its two rows of A. The floor is in units of each column's scale.
struct Record {
  float top_scale = 0;    // the largest scale of a step
  float tiny_scales = 0;  // the sum of the scales of the steps in which it held a tiny value
  float floor = 0;        // none of its results in this row has a smaller size

  __device__ void note(float up) { top_scale = fmaxf(top_scale, fabsf(up)), tiny_scales += fmaxf(-up, 0); }

  // The size that hides the losses. Those of A are bounded in two ways, and the lower bound counts.
  __device__ float size_needed(const Profile& column) const {
    constexpr int LANE_VALUES = 4;  // any of which may have been tiny
    const float of_a = fminf(LANE_VALUES * tiny_scales * column.peak, top_scale * column.length);
    return (A_LOSS * 0x1p24f) * of_a + (B_LOSS * 0x1p24f * TOP) * top_scale * column.tiny;
  }
};

// A warp sees to its own 16 rows of the tile whose corner is at (top, left) in C.
template <int COLUMNS>
struct Guard {
  using Own = Results<COLUMNS>;

  const Problem<float>& p;
  const Share& share;
  i64 top, left;
  const Profile* columns;
  Record rows[2];

  // Settles it for most data, where nothing is tiny or the floors are high enough for the worst column.
  __device__ __forceinline__ bool trusts_at_a_glance(const Own& results) {
    Profile worst = {};
#pragma unroll
    for (int i = 0; i < COLUMNS; i += WARP) {
      const Profile x = profile(i + lane());
      worst = {0, fmaxf(worst.peak, x.peak), fmaxf(worst.length, x.length), fmaxf(worst.tiny, x.tiny)};
    }
    float total[4] = {};  // finite only if all of the results are
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) total[i % 4] += results[i];
    const bool finite = fabsf(total[0] + total[1] + total[2] + total[3]) < infinity();
    if (__all_sync(ALL_LANES, finite && worst.tiny + rows[0].tiny_scales + rows[1].tiny_scales == 0)) return true;
    worst = {0, warp_reduce(worst.peak, Max()), warp_reduce(worst.length, Max()), warp_reduce(worst.tiny, Max())};
    bool trusted = finite;
#pragma unroll
    for (Record& row : rows) {
      row.tiny_scales = warp_reduce<4>(row.tiny_scales, Sum());
      trusted &= row.floor >= row.size_needed(worst);
    }
    return __all_sync(ALL_LANES, trusted);
  }

  // After a glance has failed: leaves sound results, or returns false if too many are in doubt.
  __device__ __forceinline__ bool mend(Own& results) const {
    constexpr int MOST = 16;  // redoing more one by one is slower than redoing them all
    u64 broken = 0;
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) broken |= u64(!(fabsf(results[i]) < infinity())) << i;
    broken &= inside();
    if (count(broken) > MOST) return false;
    u64 doubts = too_small(results) & inside();
    if constexpr (ARCH >= 80) doubts = clear_by_size(doubts & ~broken);  // Turing has no bfloat16
    doubts |= broken;
    if (count(doubts) > MOST) return false;
    while (const u32 lanes = __ballot_sync(ALL_LANES, doubts != 0)) {
      const int owner = __ffs(lanes) - 1, doubt = lane() == owner ? __ffsll(doubts) - 1 : -1;
      const float sum = redo_one(top + __shfl_sync(ALL_LANES, Own::row(doubt), owner),
                                 left + __shfl_sync(ALL_LANES, Own::column(doubt), owner));
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i) results[i] = i == doubt ? sum : results[i];
      if (lane() == owner) doubts &= doubts - 1;
    }
    return true;
  }

  // Computes and stores all of this warp's results, on the float64 tensor cores.
  __device__ __forceinline__ void redo_in_float64() const {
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
  __device__ __forceinline__ void redo_in_float32(Own& results) const {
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
  __device__ static int count(u64 marks) { return uniform(warp_reduce(__popcll(marks), Sum())); }
  __device__ Profile profile(int column) const {
    const float4 x = __ldg(reinterpret_cast<const float4*>(columns + column));
    return {x.x, x.y, x.z, x.w};
  }

  // Rows past the last repeat it. With no branch around them, many loads can be in flight at once.
  __device__ static float value(const Operand<float>& x, i64 row, i64 k) { return __ldg(x.at(min(row, x.rows - 1), k)); }

  __device__ __forceinline__ u64 inside() const {
    const int rows = min(p.a.rows - top, i64(TILE_ROWS)), columns = min(p.b.rows - left, i64(COLUMNS));
    u64 marks = 0;
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) marks |= u64(Own::row(i) < rows && Own::column(i) < columns) << i;
    return marks;
  }

  // Marks the results that would still be in doubt if their sizes were the magnitudes of these.
  __device__ __forceinline__ u64 too_small(const Own& sizes) const {
    u64 marks = 0;
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) {
      const Record& row = rows[Own::half(i)];
      const Profile column = profile(Own::column(i));
      const float needed = row.size_needed(column);
      marks |= u64(!((row.floor >= needed) | (fabsf(sizes[i]) >= needed * column.up))) << i;
    }
    return marks;
  }

  // A lane's four values of one step, as magnitudes cut down to bfloat16, which has float32's range and needs no scale.
  __device__ __forceinline__ uint2 magnitudes(const Operand<float>& x, i64 row, i64 k) const {
    u32 bits[4];
    k += lane() % 4 * 4;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      bits[j] = __float_as_uint(value(x, row, min(k + j, share.k_end - 1))) & (k + j < share.k_end ? 0x7fffffff : 0);
    return {__byte_perm(bits[0], bits[1], 0x7632), __byte_perm(bits[2], bits[3], 0x7632)};
  }

  // Most doubts come from terms that cancel, and a few steps of k clear them. Every error here makes a size smaller.
  __device__ __forceinline__ u64 clear_by_size(u64 doubts) const {
    constexpr int FEW = 2;  // are quicker to redo
    Own sizes = {};
#pragma unroll 1
    for (i64 k = share.k_begin, look = k; k < share.k_end && count(doubts) > FEW; k += STEP_K) {
      const uint2 upper = magnitudes(p.a, top + Own::row(0), k), lower = magnitudes(p.a, top + Own::row(2), k);
#pragma unroll
      for (int i = 0; i < Own::SIZE; i += 4) {
        const uint2 b = magnitudes(p.b, left + held_at(2 * i + lane() / 4), k);
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(sizes[i]), "+f"(sizes[i + 1]), "+f"(sizes[i + 2]), "+f"(sizes[i + 3])
            : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y));
      }
      if (k < look && k + STEP_K < share.k_end) continue;
      doubts &= too_small(sizes);
      look = k + (k - share.k_begin) / 2;  // ever more rarely, since looking costs as much as a step
    }
    return doubts;
  }

  __device__ float redo_one(i64 row, i64 column) const {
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
