// Exact distances written to memory, and selection from them: for a few queries, for rerank, and as the fallback.
#include "exact.cuh"

constexpr int THREADS = 128, WARPS = THREADS / WARP;

// NaN or infinity in the input always reaches a distance, as overflow does. Such a distance is made the nearest of all,
// so that the host finds it at the head of the result.
template <Metric METRIC, class D>
__device__ D reported(D distance) { return isfinite(distance) ? distance : METRIC == L2 ? -infinity() : infinity(); }

// out[query, row] for all pairs. Consecutive blocks take the same rows, which therefore come from L2.
template <class Q, class X, Layout LAYOUT, Metric METRIC, int QUERIES>
__global__ void __launch_bounds__(THREADS)
all_distances(Matrix<Q> queries, Matrix<X> database, Distance<Q, X>* out) {
  const u32 groups = ceil_div(queries.rows, i64(QUERIES));
  const i64 first_query = i64(blockIdx.x % groups) * QUERIES, row = i64(blockIdx.x / groups) * THREADS + threadIdx.x;
  auto& slab = reinterpret_cast<Slab<X, QUERIES>*>(dynamic_shared())[threadIdx.x / WARP];
  Distance<Q, X> distances[QUERIES];
  exact_distances<METRIC, LAYOUT>(distances, queries, first_query, database, min(row, database.rows - 1), slab);
#pragma unroll
  for (int i = 0; i < QUERIES; ++i)
    if (row < database.rows && first_query + i < queries.rows)
      out[(first_query + i) * database.rows + row] = reported<METRIC>(distances[i]);
}

// out[query, i] for the row candidates[query, i]. Where that is -1 the value means nothing, and `select` skips it.
template <class Q, class X, Layout LAYOUT, Metric METRIC>
__global__ void __launch_bounds__(THREADS)
candidate_distances(Matrix<Q> queries, Matrix<X> database, const i64* candidates, i64 width, Distance<Q, X>* out) {
  __shared__ Slab<X, 1> slabs[WARPS];
  const i64 warp = grid_thread() / WARP, warps_per_query = ceil_div(width, i64(WARP));
  const i64 query = warp / warps_per_query, i = warp % warps_per_query * WARP + lane();
  if (query >= queries.rows) return;
  const i64 row = i < width ? candidates[query * width + i] : -1;
  Distance<Q, X> distance[1];
  exact_distances<METRIC, LAYOUT>(distance, queries, query, database, max(row, 0ll), slabs[threadIdx.x / WARP]);
  if (i < width) out[query * width + i] = reported<METRIC>(distance[0]);
}

// An entry that those of at least k threads do not exceed: each warp vouches for its share of them.
template <int TEAM, class E>
__device__ E entry_beyond(E own, int k, E* scratch) {
  int rank = 0;
  for (int other = 0; other < WARP; ++other) {
    const E theirs{__shfl_sync(ALL_LANES, own.id, other), __shfl_sync(ALL_LANES, own.key, other)};
    rank += other < lane() ? !(own < theirs) : theirs < own;
  }
  if (rank == (k - 1) / (TEAM / WARP)) scratch[threadIdx.x / WARP] = own;
  __syncthreads();
  E largest = scratch[0];
  for (int warp = 1; warp < TEAM / WARP; ++warp)
    if (largest < scratch[warp]) largest = scratch[warp];
  return largest;
}

// The nearest k in each of `parts` spans of each row of `distances`, padded with id -1.
// Without `ids`, a distance's id is its column. `spill` stands in for shared memory where k is too large for that.
template <class T, int TEAM, bool SPILLS>
__global__ void __launch_bounds__(TEAM)
select(const T* distances, const i64* ids, i64 width, i64 parts, i64 k, bool descending, double padding, i64 capacity,
       Entry<T, u64>* spill, T* out_distances, i64* out_ids) {
  using E = Entry<T, u64>;
  constexpr int PER_THREAD = 4, STEP = TEAM * PER_THREAD, SAMPLES = 16;
  __shared__ int count;
  TopK<E, TEAM> best(SPILLS ? spill + blockIdx.x * capacity : reinterpret_cast<E*>(dynamic_shared()), &count, capacity);

  const i64 row_start = blockIdx.x / u32(parts) * width, span = ceil_div(width, parts);
  const i64 first = blockIdx.x % u32(parts) * span, last = min(first + span, width);
  const auto entry_at = [&](i64 column) {
    const i64 at = row_start + min(column, width - 1);  // rather than a branch, so that a thread's loads overlap
    const E entry = E::of(nearest_first(distances[at], descending), ids ? ids[at] : column);
    return column >= last || entry.is_last() ? E::last() : entry;
  };
  if (k <= TEAM && span > 2 * k) {  // spares the first sort, of a full buffer
    E least = E::last();
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      const E entry = entry_at(first + i * max(span / SAMPLES, i64(TEAM)) + threadIdx.x);
      if (entry < least) least = entry;
    }
    best.bound = entry_beyond<TEAM>(least, k, best.entries);
  }
  for (i64 start = first; start < last; start += STEP) {
    E entries[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) entries[i] = entry_at(start + i * TEAM + threadIdx.x);
    best.make_room(STEP, k);
#pragma unroll
    for (const E& entry : entries)
      if (!entry.is_last()) best.offer(entry);
  }

  const int found = best.keep(k);
  for (int i = threadIdx.x; i < k; i += TEAM) {
    out_distances[blockIdx.x * k + i] = i < found ? nearest_first(best.entries[i].value(), descending) : T(padding);
    out_ids[blockIdx.x * k + i] = i < found ? i64(best.entries[i].id) : -1;
  }
}
