// Before the full scan, a bound for each query. After it, exact distances for the rows that it nominated.
//
// Every row within the bound is nominated. So if k of them prove to be within it, they are the nearest k, however
// boldly it was chosen. If not, or if there were too many nominees to record, the query is left to the fallback.
#include "exact.cuh"
#include "scores.cuh"

// A warp takes one query, and its `groups` best scores from the sample: the one at `rank` gives the bound.
// Also clears `counts` and `status` for the kernels that follow.
template <class D, int PER_LANE>
__global__ void __launch_bounds__(128)
choose_bounds(const float* scores, i64 groups, i64 rank, const QueryTerms* terms, i64 queries, i64 dim, D* bounds,
              float* thresholds, int* counts, int* status) {
  const i64 query = grid_thread() / WARP;
  if (query >= queries) return;
  u32 keys[PER_LANE] = {};  // surplus groups are folded into these, which can only loosen the bound
  for (int first = lane(); first < groups; first += PER_LANE * WARP)
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (first + i * WARP < groups) keys[i] = max(keys[i], ordered_key(scores[query * groups + first + i * WARP]));

  u32 key = 0;  // the largest that `rank` keys reach, found a bit at a time
  for (u32 bit = 1u << 31; bit; bit >>= 1) {
    int reaching = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) reaching += __popc(__ballot_sync(ALL_LANES, keys[i] >= (key | bit)));
    if (reaching >= rank) key |= bit;
  }
  if (lane() != 0) return;

  const auto [half_square, slack, factor] = terms[query];
  const D estimate = (half_square + slack - key_value(key)) / factor, far = infinity();
  const D bound = isfinite(estimate) ? nextafter(estimate, far) : far;
  // Sums a little above the bound round to it. The 1e-300 is for float64 products that underflow.
  const double threshold = half_square - slack - (nextafter(bound, far) + 1e-300) * factor;
  const float lowered = __double2float_rd(threshold - summing_error(dim) * fabs(threshold));
  bounds[query] = bound, thresholds[query] = isnan(lowered) ? -infinity() : lowered, counts[query] = 0;
  if (query == 0) status[0] = status[1] = 0;
}

// A block takes one query.
// status[0] reports a distance that is not finite, status[1] counts unanswered queries, and they are listed after it.
template <class Q, class X, Layout LAYOUT, Metric METRIC, int THREADS>
__global__ void __launch_bounds__(THREADS)
measure_nominees(Matrix<Q> queries, Matrix<X> database, i64 unshuffle, const Distance<Q, X>* bounds, const int* counts,
                 const u32* nominees, i64 nominee_capacity, i64 list_capacity, i64 k, Distance<Q, X>* distances,
                 i64* ids, int* status) {
  using E = Entry<Distance<Q, X>, u32>;
  __shared__ Slab<X, 1> slabs[THREADS / WARP];
  __shared__ int size;
  const i64 query = blockIdx.x;
  const int count = counts[query] <= nominee_capacity ? counts[query] : 0;
  TopK<E, THREADS> best(reinterpret_cast<E*>(dynamic_shared()), &size, list_capacity, E::of(bounds[query], ~0u));

  for (int start = 0; start < count; start += THREADS) {
    best.make_room(THREADS, k);
    const int i = start + threadIdx.x;
    if (i - lane() >= count) continue;
    const u32 row = u64(nominees[query * nominee_capacity + min(i, count - 1)] * unshuffle) % u32(database.rows);
    Distance<Q, X> distance[1];
    exact_distances<METRIC, LAYOUT>(distance, queries, query, database, row, slabs[threadIdx.x / WARP]);
    if (!isfinite(distance[0])) status[0] = 1;
    if (i < count) best.offer(E::of(nearest_first(distance[0], METRIC != L2), row));
  }

  const int found = best.keep(k);
  if (found < k && threadIdx.x == 0) status[2 + atomicAdd(status + 1, 1)] = query;
  for (int i = threadIdx.x; i < found; i += THREADS) {
    distances[query * k + i] = nearest_first(best.entries[i].value(), METRIC != L2);
    ids[query * k + i] = best.entries[i].id;
  }
}
