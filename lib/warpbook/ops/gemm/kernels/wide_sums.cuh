// A consumer's side of the wide split: it lifts and splits its own values of A, and sums the products.
#pragma once
#include "wide.cuh"

// One thread's sums. Each chain of the tensor cores is added to `recent`, and after every few that is folded into a total,
// as in `Sums`. The totals lie in shared memory, since the loaders need the registers that they would take.
template <int COLUMNS>
class WideSums {
  using Own = Results<COLUMNS>;
  using Tiles = WideTiles<COLUMNS>;
  using Values = Step::Values[WIDE_STEPS];

 public:
  // This thread's part of a step of A, as the tensor cores take it from registers.
  using Parts = u32[PARTS][4];

  static constexpr int BYTES = Own::SIZE * CONSUMERS * sizeof(float);

  __device__ __forceinline__ explicit WideSums(u32 memory, int length) : memory(memory), length(length) {
#pragma unroll
    for (int i = 0; i < Own::SIZE; i += 4) totals(i) = {};
  }

  // Splits a stage's values of A, and sees to any rests. next_tiles() moves on from a stage that holds B's rest.
  template <class NextTiles>
  __device__ __forceinline__ void split(Values& values, Parts (&a)[WIDE_STEPS], u32& b, NextTiles next_tiles) {
    const float b_peak = Tiles::get(b, Tiles::PEAK);
    float peaks[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) peaks[row] = fmaxf(values[0].own_peak(row), values[1].own_peak(row));
    const float lifted_b = b_peak * b_scale;
    const auto lacks_room = [&](int row) {
      const float lifted = peaks[row] * scales[row];
      return (lifted >= power_of_two(LARGEST_EXPONENT + 1)) | (lifts[row] > 0) & (lifted * lifted_b >= power_of_two(LARGEST_PRODUCT + 2));
    };
    const bool must_rescale = lacks_room(0) | lacks_room(1) | (power_of_two(Tiles::lift(b_peak)) != b_scale);
    const bool b_is_huge = Tiles::lift(b_peak) != FULL_LIFT;
    if (__builtin_expect(__any_sync(ALL_LANES, must_rescale | b_is_huge | !hide_own_rest(lifted_b)), false)) {
      if (__any_sync(ALL_LANES, must_rescale)) {
        b_scale = power_of_two(Tiles::lift(b_peak));
#pragma unroll
        for (int row = 0; row < 2; ++row) make_room(row, warp_reduce<4>(peaks[row], Max()), b_peak);
      }
      if (uniform(b_is_huge && Tiles::get(b, Tiles::REST_PEAK) != 0)) {
        if (!all_agree([&] { return hides(0, 2 * LEAST_WHOLE, peaks[0] * scales[0]) & hides(1, 2 * LEAST_WHOLE, peaks[1] * scales[1]); }))
          add_rest(values, b, [&](float x, int row) { return x * scales[row]; });
        b = next_tiles();
      }
      take_own_rest(values, b, b_peak * b_scale);
    }
#pragma unroll
    for (int step = 0; step < WIDE_STEPS; ++step) split_step(values[step], a[step], [&](float x, int row) { return x * scales[row]; });
  }

  // Adds a stage's products, with B's tiles at `b`. It calls finished() once those are read, and started()
  // as soon as there is time to spare.
  template <class Started, class Finished>
  __device__ __forceinline__ void add(const Parts (&a)[WIDE_STEPS], u32 b, Started started, Finished finished) {
#if ARCH == 90
    const u64 tiles = tile_descriptor(b);
    Own chain;
    begin_products();
#pragma unroll
    for (int term = 0; term < TERMS; ++term)
#pragma unroll
      for (int step = 0; step < WIDE_STEPS; ++step) {
        const int chunks = Tiles::tile_at(of_b(term)) / CHUNK_BYTES + 2 * Tiles::step_in_tile(of_b(term), step);
        start_bfloat16_product(chain.value, a[step][of_a(term)], tiles + chunks, term || step);
      }
    commit_products();
    started();
    wait_products(chain);
    finished();
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) recent[i] += chain[i];
    end_chain();
#else
    // Older tensor cores keep one bit less and sum half as many terms at once, so their chain is one step.
#pragma unroll
    for (int step = 0; step < WIDE_STEPS; ++step) add_step(a[step], b, step, 1);
    finished(), started();
#endif
  }

  __device__ __forceinline__ void finish(Own& results) const {
#pragma unroll
    for (int first = 0; first < Own::SIZE; first += 4) {
      const Quad<float> four = totals(first);
#pragma unroll
      for (int i = first; i < first + 4; ++i)
        results[i] = fmaf(four[i % 4], lowered[Own::half(i)], recent[i]) * power_of_two(-lifts[Own::half(i)]);
    }
  }

 private:
  static constexpr u32 CHAINS_IN_A_FOLD = 6;
  static constexpr int LOWERING = 12;          // a lift falls by at least this much, so that it seldom has to
  static constexpr int LARGEST_PRODUCT = 100;  // the sum of two lifted values' exponents, which leaves room for the longest k

  // The small terms come first, since the tensor cores cut each term off below the largest that they have summed.
  static constexpr int TERMS = 6;
  __device__ static constexpr Part of_a(int term) { return term == 0 ? LOW : term == 2 || term == 3 ? MIDDLE : HIGH; }
  __device__ static constexpr Part of_b(int term) { return term == 1 ? LOW : term == 2 || term == 4 ? MIDDLE : HIGH; }

  template <class Lift>
  __device__ __forceinline__ static void split_step(const Step::Values& values, Parts& a, Lift lifted) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = values.at[i % 2] + i / 2 * 2;
      split_in_three(lifted(pair[0], i % 2), lifted(pair[1], i % 2), a[HIGH][i], a[MIDDLE][i], a[LOW][i]);
    }
  }

  // One step's products times `factor`, by this warp alone.
  __device__ __forceinline__ void add_step(const Parts& a, u32 b, int step, float factor) {
#pragma unroll
    for (int first = 0; first < COLUMNS; first += 16) {
      u32 parts[PARTS][4];
      float chain[8] = {};
#pragma unroll
      for (int part = 0; part < PARTS; ++part) load_b_step(parts[part], b + Tiles::tile_at(part), Tiles::step_in_tile(part, step), first);
#pragma unroll
      for (int term = 0; term < TERMS; ++term)
#pragma unroll
        for (int eight = 0; eight < 2; ++eight) multiply_bfloat16_step(chain + 4 * eight, a[of_a(term)], parts[of_b(term)] + 2 * eight);
#pragma unroll
      for (int i = 0; i < 8; ++i) recent[first / 2 + i] = fmaf(chain[i], factor, recent[first / 2 + i]);
    }
    end_chain();
  }

  __device__ Quad<float>& totals(int first) const { return shared_pointer<Quad<float>>(memory)[first / 4 * CONSUMERS + threadIdx.x]; }

  __device__ __forceinline__ void end_chain() {
    if (++chains < CHAINS_IN_A_FOLD) return;
#pragma unroll
    for (int first = 0; first < Own::SIZE; first += 4) {
      Quad<float> four = totals(first);
#pragma unroll
      for (int i = first; i < first + 4; ++i) {
        const float before = four[i % 4], factor = lowered[Own::half(i)];
        four[i % 4] = fmaf(before, factor, recent[i]);
        recent[i] -= fmaf(before, -factor, four[i % 4]);
      }
      totals(first) = four;
    }
    chains = 0, lowered[0] = lowered[1] = 1;
  }

  // Lowers a row until its sums cannot overflow, or would do so in plain arithmetic too.
  __device__ __forceinline__ void make_room(int row, float peak, float b_peak) {
    const int b_lift = Tiles::lift(b_peak), for_sums = max(LARGEST_PRODUCT - exponent_of(peak) - exponent_of(b_peak), 0);
    const int most = min(for_sums, LARGEST_EXPONENT - exponent_of(peak) + b_lift);
    const int lift = min(lifts[row], most > 0 ? most / LOWERING * LOWERING : most);
    if (__any_sync(ALL_LANES, lift != lifts[row])) {
      const float factor = power_of_two(lift - lifts[row]);
      floors[row] *= factor, lowered[row] *= factor;
#pragma unroll
      for (int i = 0; i < Own::SIZE; ++i)
        if (Own::half(i) == row) recent[i] *= factor;
    }
    lifts[row] = lift, scales[row] = power_of_two(lift - b_lift);
  }

  // Whether a row's sizes are so large that an error in every value of k is lost in their last bit.
  __device__ __forceinline__ bool hides(int row, float loss, float peak) const { return floors[row] >= loss * 0x1p24f * length * peak; }

  // Left among the other values, A's rest loses only the parts that are subnormal.
  __device__ __forceinline__ bool hide_own_rest(float b_peak) const {
    const auto in_row = [&](int row) { return (scales[row] >= power_of_two(FULL_LIFT)) | hides(row, 0x1p-123f, b_peak); };
    return in_row(0) & in_row(1);
  }

  // Whether a test of the floors holds in the whole warp, if need be once they are brought up to date.
  template <class Test>
  __device__ __forceinline__ bool all_agree(Test test) {
    if (__all_sync(ALL_LANES, test())) return true;
    float least[2] = {infinity(), infinity()};
#pragma unroll
    for (int i = 0; i < Own::SIZE; ++i) least[Own::half(i)] = fminf(least[Own::half(i)], fabsf(recent[i]));
    floors[0] = fmaxf(floors[0], least[0]), floors[1] = fmaxf(floors[1], least[1]);
    return __all_sync(ALL_LANES, test());
  }

  // Adds the products of A's rest where they could matter, and leaves zeros in its place.
  __device__ __forceinline__ void take_own_rest(Values& values, u32 b, float b_peak) {
    if (__all_sync(ALL_LANES, hide_own_rest(b_peak))) return;
    const float limits[2] = {rest_limit(exponent_of(scales[0])), rest_limit(exponent_of(scales[1]))};
    const auto in_row = [&](int row) { return (limits[row] != 0) & (min(values[0].least_key(row), values[1].least_key(row)) < magnitude_key(limits[row])); };
    const bool has_rest = __any_sync(ALL_LANES, in_row(0) | in_row(1));
    if (!has_rest && chains < CHAINS_IN_A_FOLD - 1) return;  // a look at the floors now and then may spare all these checks
    if (all_agree([&] { return hide_own_rest(b_peak); }) || !has_rest) return;
    add_rest(values, b, [&](float x, int row) { return fabsf(x) < limits[row] ? x * (scales[row] * power_of_two(REST_LIFT)) : 0; });
#pragma unroll
    for (int i = 0; i < 2 * WIDE_STEPS; ++i)
#pragma unroll
      for (float& x : values[i / 2].at[i % 2]) x = fabsf(x) < limits[i % 2] ? 0 : x;
  }

  // A stage's products, where one of the operands is a rest.
  template <class Lift>
  __device__ __forceinline__ void add_rest(const Values& values, u32 b, Lift lifted) {
#pragma unroll 1
    for (int step = 0; step < WIDE_STEPS; ++step) {
      Parts a;
      split_step(step ? Step::Values(values[1]) : Step::Values(values[0]), a, lifted);
      add_step(a, b, step, power_of_two(-REST_LIFT));
    }
  }

  const u32 memory;
  const float length;
  Own recent = {};
  u32 chains = 0;  // since the last fold
  float b_scale = power_of_two(FULL_LIFT);

  // For each of this thread's two rows:
  int lifts[2] = {2 * FULL_LIFT, 2 * FULL_LIFT};                         // of its sums
  float scales[2] = {power_of_two(FULL_LIFT), power_of_two(FULL_LIFT)};  // A's share of that
  float lowered[2] = {1, 1};                                             // what its totals have yet to be multiplied by
  float floors[2] = {};                                                  // a size that all its sums have reached
};
