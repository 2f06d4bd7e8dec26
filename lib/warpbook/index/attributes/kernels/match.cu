// Which rows satisfy each of several conditions, which matching.py has laid out as steps that lead to one another.
#include "filter.cuh"

constexpr int SATISFIED = -1, FAILED = -2;  // a step leads to one of these, or to a step with a lower number

// A row passes it if its code is in `listed` or, where there is none, lies in the span.
struct Step {
  const i64* codes;  // by key
  i64 lowest, highest;
  IdSet listed;
  int if_passed, if_failed;
};

constexpr int FEW_STEPS = 8;  // travel with the launch, which saves a copy
struct FewSteps { Step steps[FEW_STEPS]; };

constexpr int WORDS = 8;        // of marks, that a warp fills for a condition
constexpr int CONDITIONS = 32;  // that it takes in turn, while its rows' codes stay in registers

// `marks` has `words` for each condition, with a bit for each key. Without `firsts`, a condition begins at the step `first`.
__global__ void __launch_bounds__(256)
match_rows(const __grid_constant__ FewSteps few, const Step* many, const int* firsts, i64 first, i64 conditions,
           const i64* ids, i64 keys, i64 words, u32* marks) {
  const i64 word = grid_thread() / WARP * WORDS, key = word * WARP + lane();
  if (word >= words) return;
  bool has_row[WORDS];
#pragma unroll
  for (int i = 0; i < WORDS; ++i) has_row[i] = key + i * WARP < keys && ids[key + i * WARP] != -1;
  const int end = min(conditions, i64(blockIdx.y + 1) * CONDITIONS);
  const i64* held = nullptr;
  i64 codes[WORDS];
  const auto step_at = [&](int at) {
    const Step step = many ? many[at] : few.steps[at];
    if (step.codes != held) {
      held = step.codes;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) codes[i] = has_row[i] ? held[key + i * WARP] : 0;
    }
    return step;
  };

  for (int condition = blockIdx.y * CONDITIONS; condition < end; ++condition) {
    int at = firsts ? firsts[condition] : first, next[WORDS];
    if (at >= 0) {  // a narrow condition mostly ends at its first step for all of the warp's rows
      const Step step = step_at(at);
      bool may_pass = step.listed.ids || step.if_failed != FAILED;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) may_pass |= u64(codes[i]) - step.lowest <= u64(step.highest) - step.lowest;
      if (!__any_sync(ALL_LANES, may_pass)) at = FAILED;
    }
#pragma unroll
    for (int i = 0; i < WORDS; ++i) next[i] = has_row[i] ? at : FAILED;
    while (at >= 0) {  // the warp takes every step that one of its rows has come to
      const Step step = step_at(at);
      if (step.listed.ids) {
#pragma unroll
        for (int i = 0; i < WORDS; ++i)
          if (next[i] == at) next[i] = step.listed.holds(codes[i]) ? step.if_passed : step.if_failed;
      } else {
#pragma unroll
        for (int i = 0; i < WORDS; ++i)
          if (next[i] == at) next[i] = codes[i] >= step.lowest && codes[i] <= step.highest ? step.if_passed : step.if_failed;
      }
      at = next[0];
#pragma unroll
      for (int i = 1; i < WORDS; ++i) at = max(at, next[i]);
      at = warp_reduce(at, Max());
    }
    u32 own = 0;
    if (at == SATISFIED) {
#pragma unroll
      for (int i = 0; i < WORDS; ++i)
        if (const u32 satisfied = __ballot_sync(ALL_LANES, next[i] == SATISFIED); lane() == i) own = satisfied;
    }
    if (lane() < WORDS) marks[condition * words + word + lane()] = own;
  }
}

// One block a condition. Counts its marks and, if there are at most `most`, lists their keys in ascending order.
__global__ void __launch_bounds__(1024) list_marks(const u32* marks, i64 words, i64 most, i64* counts, i64* lists) {
  __shared__ i64 of_warp[WARP];
  const int warp = threadIdx.x / WARP;
  const u32* const own = marks + blockIdx.x * words;
  const i64 share = ceil_div<i64>(words, 1024) * WARP, begin = warp * share, end = min(words, begin + share);
  i64 count = 0;
#pragma unroll 8
  for (i64 word = begin + lane(); word < end; word += WARP) count += __popc(own[word]);
  of_warp[warp] = warp_reduce(count, Sum());
  __syncthreads();
  count = warp_reduce(of_warp[lane()], Sum());
  if (threadIdx.x == 0) counts[blockIdx.x] = count;
  if (count > most) return;

  i64* to = lists + blockIdx.x * most + warp_reduce(lane() < warp ? of_warp[lane()] : i64(0), Sum());
  for (i64 word = begin; word < end; word += WARP) {
    const u32 held = word + lane() < end ? own[word + lane()] : 0;
    for (u32 lanes = __ballot_sync(ALL_LANES, held); lanes; lanes &= lanes - 1) {
      const int holder = __ffs(lanes) - 1;
      const u32 bits = __shfl_sync(ALL_LANES, held, holder);
      if (bits >> lane() & 1) to[__popc(bits & (1u << lane()) - 1)] = (word + holder) * WARP + lane();
      to += __popc(bits);
    }
  }
}
