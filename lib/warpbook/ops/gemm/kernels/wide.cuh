// The wide split: a float32 value as the exact sum of three bfloat16 ones, high + middle + low.
//
// Bfloat16 has float32's exponent, so no value is too small for its neighbours, and nothing needs a guard or packing.
// The price is six products for each step, where the float16 split takes three.
#pragma once
#include "loader.cuh"
#include "rows.cuh"
#include "sums.cuh"

constexpr int WIDE_STEPS = 2, WIDE_K = WIDE_STEPS * STEP_K;  // in a stage of the ring
enum Part { HIGH, MIDDLE, LOW, PARTS };

// Both operands are multiplied by this, so that the parts of the smallest subnormal value keep all of its bits.
constexpr float LIFT = 0x1p24f;

// Two values, with each part's pair in one word.
__device__ __forceinline__ void split_in_three(float x, float y, u32& high, u32& middle, u32& low) {
  const auto take = [&](u32& part) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(part) : "f"(y), "f"(x));
    x -= __uint_as_float(part << 16), y -= __uint_as_float(part & 0xffff0000);
  };
  take(high), take(middle), take(low);
}

// B's parts fill a tile and a half, as six steps: the high ones of both steps of k, then the middle ones, then the low.
template <int COLUMNS>
struct WideTiles {
  static constexpr int BYTES = 2 * COLUMNS * ROW_BYTES;

  __device__ static constexpr int tile_at(int part) { return part / 2 * COLUMNS * ROW_BYTES; }
  __device__ static constexpr int step_in_tile(int part, int step) { return part % 2 * WIDE_STEPS + step; }
};

// The loading warpgroup's reader of B. Each thread holds GROUPS groups of four values along k, and splits them.
// A warp's lanes run along k or across the columns: choose whichever has the shorter stride.
template <int COLUMNS, bool LANES_ALONG_K>
class WideColumns {
  static constexpr int GROUPS = COLUMNS * WIDE_K / 4 / WARPGROUP;

 public:
  using Values = AlignedVector<float[4], GROUPS>;

  WideColumns() = default;  // it has nothing to read

  __device__ WideColumns(const Operand<float>& b, const Task& task) {
    const i64 column = i64(task.tile_n) * COLUMNS + held_at(place());
    from = b.at(min(column, b.rows - 1), task.k_begin + 4 * first_group());
    columns_left = min(b.rows - column, i64(COLUMNS));
    k_left = task.length() - 4 * first_group();
    in_fours = in_runs_of_four(b.data, b.k_stride, b.row_stride, task.length());
  }

  // Starts to load the next WIDE_K values of each column. Those past the end of k are zeros.
  __device__ __forceinline__ void load_next(Values& to, const Strides& strides) {
    if constexpr (!LANES_ALONG_K) {
      auto& all = reinterpret_cast<float(&)[4 * GROUPS]>(to);
      if (k_left >= 4 * GROUPS) load_ones(all, from, strides.column, 4 * GROUPS);
      else load_ones(all, from, strides.column, k_left);
    } else if (in_fours) {
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) {
        to[i][0] = to[i][1] = to[i][2] = to[i][3] = 0;
        if (k_left > 0 && 16 * i < columns_left) load_fours(to[i], from + 16 * i * strides.row);
      }
    } else {
#pragma unroll
      for (int i = 0; i < GROUPS; ++i) load_ones(to[i], from + 16 * i * strides.row, strides.column, 16 * i < columns_left ? k_left : 0);
    }
    from += WIDE_K * strides.column, k_left -= WIDE_K;
  }

  // A group's first two values go to its step's first chunk and the others to the second, as split.cuh explains.
  __device__ __forceinline__ static void store(const Values& values, u32 tiles) {
    constexpr int RUN = LANES_ALONG_K ? 1 : GROUPS < 4 ? GROUPS : 4;  // groups whose words are adjacent
    using Words = AlignedVector<u32, RUN>;
    using Tiles = WideTiles<COLUMNS>;
#pragma unroll
    for (int first = 0; first < GROUPS; first += RUN) {
      const int group = first_group() + (LANES_ALONG_K ? 0 : first), rows_down = LANES_ALONG_K ? 16 * first : 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Words words[PARTS];
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          const float* pair = values[first + i] + 2 * half;
          split_in_three(pair[0] * LIFT, pair[1] * LIFT, words[HIGH][i], words[MIDDLE][i], words[LOW][i]);
        }
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          const int in_tile = chunk_offset(place(), 2 * Tiles::step_in_tile(part, group / 4) + half) + group % 4 * sizeof(u32);
          *shared_pointer<Words>(tiles + in_tile + Tiles::tile_at(part) + rows_down * ROW_BYTES) = words[part];
        }
      }
    }
  }

 private:
  __device__ static u32 thread() { return threadIdx.x % WARPGROUP; }
  __device__ static u32 first_group() { return LANES_ALONG_K ? thread() % 8 : thread() / COLUMNS * GROUPS; }

  // This thread's first row of the tiles. Along k, a warp takes rows 0, 1, 4 and 5 of eight, which meet no bank twice.
  __device__ static u32 place() {
    const u32 i = thread() / 8;
    return LANES_ALONG_K ? (i & 9) | (i & 2) << 1 | (i & 4) >> 1 : thread() % COLUMNS;
  }

  const float* from = nullptr;
  int columns_left = 0, k_left = 0;
  bool in_fours = false;
};

// One thread's sums. The tensor cores add to `recent`, which starts each chain with only what the last fold left over.
template <int COLUMNS>
class WideSums {
  using Own = Results<COLUMNS>;
  using Tiles = WideTiles<COLUMNS>;

 public:
  // This thread's part of a step of A, as the tensor cores take it from registers.
  using Parts = u32[PARTS][4];

  __device__ __forceinline__ void split(const Step::Values (&values)[WIDE_STEPS], Parts (&a)[WIDE_STEPS]) {
    const float peaks[2] = {fmaxf(values[0].own_peak(0), values[1].own_peak(0)), fmaxf(values[0].own_peak(1), values[1].own_peak(1))};
    if (__builtin_expect(__any_sync(ALL_LANES, fmaxf(peaks[0], peaks[1]) >= LARGE) || has_lowered, false)) {
      has_lowered = true;
      lower(0, peaks[0], values), lower(1, peaks[1], values);
    }
#pragma unroll
    for (int step = 0; step < WIDE_STEPS; ++step)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = values[step].at[i % 2] + i / 2 * 2;
        split_in_three(pair[0] * scale[i % 2], pair[1] * scale[i % 2], a[step][HIGH][i], a[step][MIDDLE][i], a[step][LOW][i]);
      }
  }

  // Adds a stage's products, with B's tiles at `b`. It calls started() and finished() as the tensor cores do.
  template <class Started, class Finished>
  __device__ __forceinline__ void add(const Parts (&a)[WIDE_STEPS], u32 b, Started started, Finished finished) {
    // The small terms come first, since the tensor cores cut each term off below the largest that they have summed.
    constexpr int TERMS = 6;
    constexpr Part OF_A[TERMS] = {LOW, HIGH, MIDDLE, MIDDLE, HIGH, HIGH}, OF_B[TERMS] = {HIGH, LOW, MIDDLE, HIGH, MIDDLE, HIGH};
#if ARCH == 90
    const u64 tiles = tile_descriptor(b);
    begin_products();
#pragma unroll
    for (int term = 0; term < TERMS; ++term)
#pragma unroll
      for (int step = 0; step < WIDE_STEPS; ++step) {
        const int chunks = Tiles::tile_at(OF_B[term]) / CHUNK_BYTES + 2 * Tiles::step_in_tile(OF_B[term], step);
        start_bfloat16_product(sums.recent.value, a[step][OF_A[term]], tiles + chunks, true);
      }
    commit_products();
    started();
    wait_products(sums.recent);
    finished();
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) sums.fold(i);
#elif ARCH == 80
    // Older tensor cores keep one bit less and sum half as many terms at once, so their chain is one step.
    started();
#pragma unroll
    for (int step = 0; step < WIDE_STEPS; ++step)
#pragma unroll
      for (int first = 0; first < COLUMNS; first += 16) {
        u32 parts[PARTS][4];
#pragma unroll
        for (int part = 0; part < PARTS; ++part) load_b_step(parts[part], b + Tiles::tile_at(part), Tiles::step_in_tile(part, step), first);
#pragma unroll
        for (int term = 0; term < TERMS; ++term)
#pragma unroll
          for (int eight = 0; eight < 2; ++eight)
            multiply_bfloat16_step(&sums.recent[first / 2 + 4 * eight], a[step][OF_A[term]], parts[OF_B[term]] + 2 * eight);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums.fold(first / 2 + i);
      }
    finished();
#endif
  }

  // Returns whether the warp's results are all good: finite, and from values that were split exactly.
  __device__ __forceinline__ bool finish(Own& results) const {
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) results[i] = (sums.total[i] + sums.recent[i]) * (scale[Own::half(i)] == LIFT ? 1 / (LIFT * LIFT) : 1);
    return __all_sync(ALL_LANES, is_exact && results.are_finite());
  }

 private:
  static constexpr float LARGE = 0x1p16f, LEAST_EXACT = 0x1p-126f * LIFT * LIFT;  // of a lowered row

  // Once a row has met a large value it is lowered by as much as B is lifted, so that its sums overflow no sooner than
  // plain ones would.
  __device__ __forceinline__ void lower(int row, float own_peak, const Step::Values (&values)[WIDE_STEPS]) {
    const float factor = warp_reduce<4>(own_peak, Max()) >= LARGE && scale[row] == LIFT ? 1 / (LIFT * LIFT) : 1;
    if (__any_sync(ALL_LANES, factor != 1)) {
      scale[row] *= factor;
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i)
        if (Own::half(i) == row) sums.total[i] *= factor, sums.recent[i] *= factor;
    }
    is_exact &= scale[row] == LIFT || min(values[0].least_key(row), values[1].least_key(row)) >= magnitude_key(LEAST_EXACT);
  }

  Sums<COLUMNS> sums;
  float scale[2] = {LIFT, LIFT};  // of this thread's two rows of A
  bool has_lowered = false, is_exact = true;
};
