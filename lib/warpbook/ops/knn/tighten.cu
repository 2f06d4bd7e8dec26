// Between scans: measures each query's nominees exactly, keeps the nearest, and lowers its threshold.
//
// A query's list always holds every row seen so far that is within its bound, and the bound only falls.
// So if the list ends with k rows, they are the nearest k, however boldly the bounds were chosen.
#include "exact.cuh"

constexpr int GAVE_UP = -1;  // in place of a list's size: the query had more nominees than there is room for

// A block takes one query. The first pass has no nominees, and takes positions [0, seeds) instead.
// `lists` has k entries and then the bound for each query. The last pass is given `distances` and `ids` to write.
// status[0] reports a distance that is not finite, status[1] counts unanswered queries, and they are listed after it.
template <class Q, class X, Layout LAYOUT, Metric METRIC, int THREADS>
__global__ void __launch_bounds__(THREADS)
tighten(Matrix<Q> queries, Matrix<X> database, i64 unshuffle, const double2* terms, float* thresholds, int* counts,
        const u32* nominees, i64 nominee_capacity, Entry<Distance<Q, X>, u32>* lists, int* sizes, i64 list_capacity, i64 k,
        int* status, i64 seeds, i64 rank, Distance<Q, X>* distances, i64* ids) {
  using D = Distance<Q, X>;
  using E = Entry<D, u32>;
  __shared__ Slab<X, 1> slabs[THREADS / WARP];
  __shared__ int entry_count;
  const i64 query = blockIdx.x;
  E* const list = lists + query * (k + 1);
  const int count = seeds ? seeds : counts[query];
  int size = seeds ? 0 : count > nominee_capacity ? GAVE_UP : sizes[query];
  TopK<E, THREADS> best(reinterpret_cast<E*>(dynamic_shared()), &entry_count, list_capacity, seeds ? E::last() : list[k]);

  if (size != GAVE_UP) {
    for (int i = threadIdx.x; i < size; i += THREADS) best.offer(list[i]);
    for (int start = 0; start < count; start += THREADS) {
      best.make_room(THREADS, rank);
      const int i = start + threadIdx.x;
      if (i - lane() >= count) continue;
      const u32 position = seeds ? min(i, count - 1) : nominees[query * nominee_capacity + min(i, count - 1)];
      const u32 row = u64(position * unshuffle) % u32(database.rows);
      D distance[1];
      exact_distances<METRIC, LAYOUT>(distance, queries, query, database, row, slabs[threadIdx.x / WARP]);
      if (!isfinite(distance[0])) status[0] = 1;
      if (i < count) best.offer(E::of(nearest_first(distance[0], METRIC != L2), row));
    }
    size = best.keep(rank);
  }

  if (ids) {
    if (size < k && threadIdx.x == 0) status[2 + atomicAdd(status + 1, 1)] = query;
    for (int i = threadIdx.x; i < size; i += THREADS) {
      distances[query * k + i] = nearest_first(best.entries[i].value(), METRIC != L2);
      ids[query * k + i] = best.entries[i].id;
    }
    return;
  }
  for (int i = threadIdx.x; i < size; i += THREADS) list[i] = best.entries[i];
  if (threadIdx.x != 0) return;
  list[k] = best.bound, sizes[query] = size, counts[query] = 0;

  // Sums a little above the bound round to it. The 1e-300 is for float64 products that underflow.
  const double bound = double(nextafter(best.bound.value(), D(infinity()))) + 1e-300;
  const double threshold = terms[query].x - bound * terms[query].y;
  const double summing = (database.dim + 64) * 0x1p-22;  // as in pack.cu: the threshold passes through the tensor cores
  const float lowered = __double2float_rd(threshold - summing * fabs(threshold));
  thresholds[query] = size == GAVE_UP ? infinity() : best.bound.is_last() || isnan(lowered) ? -infinity() : lowered;
}
