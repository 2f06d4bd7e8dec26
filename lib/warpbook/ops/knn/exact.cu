// Exact distances written to memory, and selection from them: for a few queries, for rerank, and as the fallback.
// NaN or infinity in the input always reaches a distance, so `not_finite` reports both that and overflow.
#include "exact.cuh"

constexpr int THREADS = 128, WARPS = THREADS / WARP;

// out[query, row] for all pairs. Consecutive blocks take the same rows, which therefore come from L2.
template <class Q, class X, Layout LAYOUT, Metric METRIC, int QUERIES>
__global__ void __launch_bounds__(THREADS)
all_distances(Matrix<Q> queries, Matrix<X> database, Distance<Q, X>* out, int* not_finite) {
  const u32 groups = ceil_div(queries.rows, i64(QUERIES));
  const i64 first_query = i64(blockIdx.x % groups) * QUERIES, row = i64(blockIdx.x / groups) * THREADS + threadIdx.x;
  auto& slab = reinterpret_cast<Slab<X, QUERIES>*>(dynamic_shared())[threadIdx.x / WARP];
  Distance<Q, X> distances[QUERIES];
  exact_distances<METRIC, LAYOUT>(distances, queries, first_query, database, min(row, database.rows - 1), slab);
#pragma unroll
  for (int i = 0; i < QUERIES; ++i) {
    if (!isfinite(distances[i])) *not_finite = 1;
    if (row < database.rows && first_query + i < queries.rows) out[(first_query + i) * database.rows + row] = distances[i];
  }
}

// out[query, i] for the row candidates[query, i], unless that is -1.
template <class Q, class X, Layout LAYOUT, Metric METRIC>
__global__ void __launch_bounds__(THREADS)
candidate_distances(Matrix<Q> queries, Matrix<X> database, const i64* candidates, i64 width, Distance<Q, X>* out,
                    int* not_finite) {
  __shared__ Slab<X, 1> slabs[WARPS];
  const i64 warp = grid_thread() / WARP, warps_per_query = ceil_div(width, i64(WARP));
  const i64 query = warp / warps_per_query, i = warp % warps_per_query * WARP + lane();
  if (query >= queries.rows) return;
  const i64 row = i < width ? candidates[query * width + i] : -1;
  Distance<Q, X> distance[1];
  exact_distances<METRIC, LAYOUT>(distance, queries, query, database, max(row, 0ll), slabs[threadIdx.x / WARP]);
  if (row < 0) return;
  if (!isfinite(distance[0])) *not_finite = 1;
  out[query * width + i] = distance[0];
}

// The nearest k in each of `parts` spans of each row of `distances`, padded with id -1.
// Without `ids`, a distance's id is its column. `spill` stands in for shared memory where k is too large for that.
template <class T, int TEAM, bool SPILLS>
__global__ void __launch_bounds__(TEAM)
select(const T* distances, const i64* ids, i64 width, i64 parts, i64 k, bool descending, double padding, i64 capacity,
       Entry<T, u64>* spill, T* out_distances, i64* out_ids) {
  using E = Entry<T, u64>;
  constexpr int PER_THREAD = 4, STEP = TEAM * PER_THREAD;
  __shared__ int count;
  TopK<E, TEAM> best(SPILLS ? spill + blockIdx.x * capacity : reinterpret_cast<E*>(dynamic_shared()), &count, capacity);

  const i64 row_start = blockIdx.x / u32(parts) * width, span = ceil_div(width, parts);
  const i64 first = blockIdx.x % u32(parts) * span, last = min(first + span, width);
  for (i64 start = first; start < last; start += STEP) {
    T value[PER_THREAD];
    i64 id[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const i64 column = start + i * TEAM + threadIdx.x;
      value[i] = column < last ? distances[row_start + column] : 0;
      id[i] = column >= last ? -1 : ids ? ids[row_start + column] : column;
    }
    best.make_room(STEP, k);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      if (id[i] != -1) best.offer(E::of(nearest_first(value[i], descending), id[i]));
  }

  const int found = best.keep(k);
  for (int i = threadIdx.x; i < k; i += TEAM) {
    out_distances[blockIdx.x * k + i] = i < found ? nearest_first(best.entries[i].value(), descending) : T(padding);
    out_ids[blockIdx.x * k + i] = i < found ? i64(best.entries[i].id) : -1;
  }
}
