// Between the sampling scan and the full one, a bound for each query.
#include "search.cuh"
#include "select.cuh"

// The largest of a query's sampled scores that `rank` of them reach. A warp calls it.
template <int PER_LANE>
__device__ float score_at_rank(const float* scores, int count, int rank) {
  u32 keys[PER_LANE] = {};  // surplus scores are folded into these, which can only loosen the bound
#pragma unroll (PER_LANE <= 8 ? 4 : 1)
  for (int first = lane(); first < count; first += PER_LANE * WARP)
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (first + i * WARP < count) keys[i] = max(keys[i], ordered_key(scores[first + i * WARP]));

  u32 key = 0;  // found a bit at a time
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    int reaching = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) reaching += __popc(__ballot_sync(ALL_LANES, keys[i] >= (key | bit)));
    if (reaching >= rank) key |= bit;
  }
  return key_value(key);
}

// A warp takes one query. Also clears the counts and the status for the kernels that follow.
template <class D, class Stored, int PER_LANE>
__global__ void __launch_bounds__(128) choose_bounds(const ScanState state) {
  const i64 slot = grid_thread() / WARP;
  if (slot >= state.slot_count) return;
  const float range = SCORE_RANGE<Stored>;
  const float score = state.rank ? score_at_rank<PER_LANE>(state.sampled_scores(slot), 32 * state.sample_spans, state.rank)
                                  : -infinity();
  if (lane() != 0) return;

  QueryTerms terms = state.terms[slot];
  D bound = state.slot(slot).limit;
  const D estimate = (terms.offset + state.slack_share * terms.slack - score) / terms.factor;
  if (score > -2 * range && isfinite(estimate)) bound = min(bound, nextafter(estimate, D(infinity())));
  // A zero query still nominates the rows that may not be finite, so that they are reported.
  terms.bound = bound, terms.threshold = terms.is_zero ? 2 * range : threshold_for(terms, bound, range);
  if (IS_BITS<Stored>) terms.threshold = ceil(terms.threshold);  // scores are whole, and one less would let many more in
  const double lowered = terms.threshold - !IS_BITS<Stored> * product_error<Stored>(state.queries.dim) * fabs(terms.threshold);
  state.thresholds[slot] = sizeof(Stored) == 1 ? __double2int_rd(lowered) : __float_as_int(__double2float_rd(lowered));
  state.terms[slot] = terms, state.counts[slot] = 0, state.firsts[slot] = ~0u;
  if (slot == 0) *state.status = {};
}
