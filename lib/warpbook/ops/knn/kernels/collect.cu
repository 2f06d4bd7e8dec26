// The collectors: exact distances for the rows that the scan nominated, of which they keep the best k or those in range.
//
// Every row within a query's bound is nominated. So if k of them prove to be within it, they are the nearest k, however
// the bound was chosen. If not, or if there were too many candidates to record, the query is left in doubt.
#include "exact.cuh"
#include "search.cuh"

template <int THREADS, class T, class Combine>
__device__ __forceinline__ T team_reduce(T value, Combine combine) {
  if constexpr (THREADS == WARP) return warp_reduce(value, combine);
  else return block_reduce<THREADS>(value, combine);
}

constexpr u64 PREFETCHED_BYTES = 40 << 20;

// One query's candidates. A block calls these together.
template <class Q, class X, Layout LAYOUT, Metric METRIC, int THREADS>
struct Candidates {
  using D = Distance<Q, X>;
  const ScanState& state;
  const Slot slot = state.slot(blockIdx.x);
  const Part part = state.packed.part(slot.part);
  const QueryTerms terms = state.terms[blockIdx.x];
  const Candidate* const list = state.candidates + blockIdx.x * state.capacity;
  const bool crowded = state.counts[blockIdx.x] > state.capacity;
  const int count = crowded ? state.capacity : state.counts[blockIdx.x];

  // The distance, nearest first, of each lane's own row. A whole warp calls it, with valid rows.
  __device__ __forceinline__ D measure(i64 row) const {
    __shared__ Slab<X, 1> slabs[THREADS / WARP];
    // A few queries wait for each slab in turn, unless all are asked for at once. Those of many would not fit L2.
    const auto rows = state.packed.rows.as<X>();
    if (LAYOUT == ALIGNED_ROWS && gridDim.x * THREADS * rows.dim * sizeof(X) <= PREFETCHED_BYTES)
      for (int column = 0; column < rows.dim; column += 128 / sizeof(X))
        asm volatile("prefetch.global.L2 [%0];" :: "l"(rows.row(row) + column));
    D distance[1];
    exact_distances<METRIC, LAYOUT>(distance, state.queries.as<Q>(), slot.query, rows, row, slabs[threadIdx.x / WARP]);
    if (!isfinite(distance[0])) state.status->not_finite = 1, *state.alarm = true;
    return nearest_first(distance[0], descends(METRIC));
  }

  __device__ int reaching(float margin) const {
    int reached = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS) reached += list[i].margin >= margin;
    return team_reduce<THREADS>(reached, Sum());
  }

  // A margin that at least `least` candidates reach, and if it can be helped at most `most`.
  __device__ float margin_of_best(int least, int most) const {
    u32 margin = 0;
    for (int bit = 30, reached = count; bit >= 8 && reached > most; --bit)
      if (const int fewer = reaching(__uint_as_float(margin | 1u << bit)); fewer >= least)
        margin |= 1u << bit, reached = fewer;
    return __uint_as_float(margin);
  }

  // Queries that crowd round the same rows have the same first candidate.
  __device__ i64 anchor() const {
    u32 first = state.firsts[blockIdx.x];
    for (int i = threadIdx.x; i < count; i += THREADS) first = min(first, list[i].position);
    return state.packed.row_at(part, team_reduce<THREADS>(first, Min()));
  }

  __device__ void leave_in_doubt(i64 anchor, double limit) const {
    if (threadIdx.x != 0) return;
    const int place = atomicAdd(&state.status->doubts, 1);
    state.doubts[place] = {slot.query, slot.part, anchor, limit};
    if (place == 0) *state.alarm = true;
  }
};

// Rounding, and not the bound, is why a query has too many candidates if its exact k-th would still leave one in this many.
constexpr int BLURRED = 4;

struct Nearest {
  void* distances;  // k for each query, padded with id -1
  i64* ids;
  i64 k;
  double score_range;
  i64 capacity;  // entries for a block's TopK, in shared memory or in `spill`
  void* spill;
};

// A block takes one query. It measures the most promising candidates first, whose k-th rules out most of the rest.
// A first scan writes every query's result. A later one, which may see only some rows, adds to it.
template <class Q, class X, Layout LAYOUT, Metric METRIC, int THREADS, bool SPILLS>
__global__ void __launch_bounds__(THREADS) collect_nearest(const __grid_constant__ ScanState state, const Nearest out) {
  using D = Distance<Q, X>;
  using E = Entry<D, u32>;
  __shared__ int size, waiting;
  __shared__ u32 queue[2 * THREADS];  // of positions
  const Candidates<Q, X, LAYOUT, METRIC, THREADS> candidates{state};
  const int k = out.k, count = candidates.count;
  const D limit = candidates.slot.limit;
  D* const distances = static_cast<D*>(out.distances) + i64(candidates.slot.query) * k;
  i64* const ids = out.ids + i64(candidates.slot.query) * k;
  if (threadIdx.x == 0) waiting = 0;
  E* const entries = SPILLS ? static_cast<E*>(out.spill) + blockIdx.x * out.capacity : reinterpret_cast<E*>(dynamic_shared());
  TopK<E, THREADS> best(entries, &size, out.capacity, E::of(limit, ~0u));

  const auto needed_margin = [&] {
    const double threshold = threshold_for(candidates.terms, best.bound.value(), out.score_range);
    return __double2float_rd(threshold - candidates.terms.threshold);
  };

  // With every lane busy, a few more than k cost nothing and often spare a second round.
  const int batch = ceil_div(k + k / 8, THREADS) * THREADS;
  float low = candidates.margin_of_best(max(k, batch / 2), batch), high = infinity();
  int found = 0;
  for (int round = 0; round < 2; ++round) {
    int measured = 0;
    for (int start = 0, queued = 0; start < count || queued > 0; start += THREADS) {
      if (const int i = start + threadIdx.x; i < count)
        if (const Candidate candidate = candidates.list[i]; candidate.margin >= low && candidate.margin < high)
          queue[atomicAdd(&waiting, 1)] = candidate.position;
      sync_team<THREADS>();
      queued = waiting;
      sync_team<THREADS>();
      if (queued == 0 || (queued < THREADS && start + THREADS < count)) continue;

      const int taken = min(queued, THREADS);
      queued -= taken, measured += taken;
      const u32 position = queue[queued + min(int(threadIdx.x), taken - 1)];
      if (threadIdx.x == 0) waiting = queued;
      best.make_room(THREADS, k);
      if (threadIdx.x - lane() < taken) {
        const i64 row = state.packed.row_at(candidates.part, position);
        const D distance = candidates.measure(row);
        if (threadIdx.x < taken) best.offer(E::of(distance, row));
      }
      if (candidates.crowded && measured >= batch) break;  // only a limit is wanted
    }
    if (measured) found = best.keep(k);
    high = low, low = needed_margin();
    if (candidates.crowded || low >= high) break;
  }

  const D kth = best.bound.value();  // or the limit, with fewer than k
  const bool answered = !candidates.crowded && !candidates.terms.is_zero && kth <= D(candidates.terms.bound);
  if (!answered) {
    const bool blurred = candidates.crowded && BLURRED * candidates.reaching(low) > count;
    candidates.leave_in_doubt(candidates.terms.is_zero ? ZERO_QUERY : blurred ? candidates.anchor() : BAD_BOUND, kth);
    if (state.slots) return;
    found = 0;
  } else if (state.slots && ids[0] >= 0) {
    for (int start = 0; start < k; start += THREADS) {
      best.make_room(THREADS, k);
      if (const int i = start + threadIdx.x; i < k && ids[i] >= 0)
        best.offer(E::of(nearest_first(distances[i], descends(METRIC)), ids[i]));
    }
    found = best.keep(k);
  }
  sync_team<THREADS>();
  for (int i = threadIdx.x; i < k; i += THREADS) {
    distances[i] = nearest_first(i < found ? best.entries[i].value() : D(state.largest), descends(METRIC));
    ids[i] = i < found ? i64(best.entries[i].id) : -1;
  }
}

struct Within {
  int* queries;  // with room for every candidate
  void* distances;
  i64* ids;
  i64 shares;  // blocks to a query, whose count can be anything
};

// The grid is slots x shares. Hits are appended in any order.
template <class Q, class X, Layout LAYOUT, Metric METRIC>
__global__ void __launch_bounds__(128) collect_within(const __grid_constant__ ScanState state, const Within out) {
  constexpr int THREADS = 128;
  const Candidates<Q, X, LAYOUT, METRIC, THREADS> candidates{state};
  const double limit = candidates.slot.limit;
  const auto row_of = [&](int i) {
    return state.packed.row_at(candidates.part, candidates.list[min(i, candidates.count - 1)].position);
  };

  const bool in_doubt = candidates.crowded || candidates.terms.is_zero;
  int inside = 0;
  if (in_doubt && blockIdx.y > 0) return;
  const int count = in_doubt ? min(candidates.count, THREADS) : candidates.count;
  for (int i = blockIdx.y * THREADS + threadIdx.x; i - lane() < count; i += out.shares * THREADS) {
    const i64 row = row_of(i);
    const auto distance = candidates.measure(row);
    const u32 hits = __ballot_sync(ALL_LANES, i < count && distance <= limit);
    inside = hits >> lane() & 1;
    if (in_doubt || !hits) continue;
    int place = lane() == 0 ? atomicAdd(&state.status->hits, __popc(hits)) : 0;
    place = __shfl_sync(ALL_LANES, place, 0) + __popc(hits & ((1u << lane()) - 1));
    if (!inside) continue;
    out.queries[place] = candidates.slot.query, out.ids[place] = row;
    static_cast<Distance<Q, X>*>(out.distances)[place] = nearest_first(distance, descends(METRIC));
  }
  if (!in_doubt) return;
  const bool blurred = BLURRED * block_reduce<THREADS>(inside, Sum()) < count;
  candidates.leave_in_doubt(candidates.terms.is_zero ? ZERO_QUERY : blurred ? candidates.anchor() : BAD_BOUND, limit);
}
