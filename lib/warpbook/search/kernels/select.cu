// The nearest k in each row of a matrix of distances.
#include "select.cuh"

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

struct Selection {
  const void* distances;
  const i64* ids;  // without them, a distance's id is its column
  i64 width, parts, k;
  bool descending;
  double padding;
  i64 capacity;
  void* spill;  // stands in for shared memory where k is too large for that
  void* out_distances;
  i64* out_ids;
};

// The nearest k in each of `parts` spans of each row of `distances`, padded with id -1.
template <class T, int TEAM, bool SPILLS>
__global__ void __launch_bounds__(TEAM) select(const Selection job) {
  using E = Entry<T, u64>;
  const i64 *const ids = job.ids, width = job.width, parts = job.parts, k = job.k;
  constexpr int PER_THREAD = 4, STEP = TEAM * PER_THREAD;
  __shared__ int count;
  E* const entries = SPILLS ? static_cast<E*>(job.spill) + blockIdx.x * job.capacity : reinterpret_cast<E*>(dynamic_shared());
  TopK<E, TEAM> best(entries, &count, job.capacity);

  const u32 span = ceil_div(u32(width), u32(parts)), first = blockIdx.x % u32(parts) * span;
  const int length = min(span, u32(width) - first);
  const i64 offset = blockIdx.x / u32(parts) * width + first;
  const T* const distances = static_cast<const T*>(job.distances) + offset;
  // Clamped rather than branched round, so that a thread's loads overlap.
  const auto key_at = [&](int i) { return ordered_key(nearest_first(distances[min(i, length - 1)], job.descending)); };
  const auto id_at = [&](int i) -> u64 { return i >= length ? -1 : ids ? ids[offset + i] : i64(first + i); };

  if (k <= TEAM && length > 2 * k) {  // a first bound, from a few entries of each thread, spares sorting a full buffer
    const int stride = max(length / PER_THREAD, TEAM);
    E least = E::last();
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const E entry{id_at(i * stride + threadIdx.x), key_at(i * stride + threadIdx.x)};
      if (!entry.is_last() && entry < least) least = entry;
    }
    best.bound = entry_beyond<TEAM>(least, k, best.entries);
  }

  for (int step = 0; step < length; step += STEP) {
    const int start = step + threadIdx.x;
    typename E::Key keys[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) keys[i] = key_at(start + i * TEAM);
    best.make_room(STEP, k);
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      if (keys[i] <= best.bound.key)
        if (const E entry{id_at(start + i * TEAM), keys[i]}; !entry.is_last()) best.offer(entry);
  }

  const int found = best.keep(k);
  for (int i = threadIdx.x; i < k; i += TEAM) {
    const T distance = i < found ? nearest_first(best.entries[i].value(), job.descending) : T(job.padding);
    static_cast<T*>(job.out_distances)[blockIdx.x * k + i] = distance;
    job.out_ids[blockIdx.x * k + i] = i < found ? i64(best.entries[i].id) : -1;
  }
}
