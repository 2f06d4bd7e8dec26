// Searches of all lists that measure every row which a filter permits, and read no other.
#include "best.cuh"

constexpr int SWEPT = 8 * THREADS;  // addresses that a block looks at together

// The blocks of each query share the addresses, and each leaves its best rows.
struct Sweep {
  Found* found;  // [queries][k][splits]
  i64 addresses, splits;
  int* wanted;   // by query: 0, or NOT_FINITE
  bool* alarm;

  __device__ Found& at(i64 query, i64 rank, i64 k, i64 split) const { return found[(query * k + rank) * splits + split]; }
};

template <class Codec>
__global__ void __launch_bounds__(THREADS, 8) sweep_rows(const Scan scan, const Filter filter, const BestRows best, const Sweep sweep) {
  __shared__ u32 shown[SWEPT];  // gathered, so that no lane idles where few are
  __shared__ int count;
  const u32 query = blockIdx.x % u32(scan.count), split = blockIdx.x / u32(scan.count);  // neighbours read the same rows
  const Measure<Codec> measure{scan, filter, query};
  auto top = best.collector();
  for (i64 first = i64(split) * SWEPT; first < sweep.addresses; first += sweep.splits * SWEPT) {
    if (threadIdx.x == 0) count = 0;
    bool is_shown[SWEPT / THREADS];
#pragma unroll
    for (int i = 0; i < SWEPT / THREADS; ++i) {
      const i64 address = first + i * THREADS + threadIdx.x;
      const i64 slot = address < sweep.addresses ? slot_of(scan, address) : -1;
      is_shown[i] = slot >= 0 && !scan.hides(slot);
      if (filter.allow && is_shown[i])  // a slot that holds no row may have any id
        is_shown[i] = scan.slots.is_filled(scan.slots.owners[slot / PAGE], slot % PAGE) && filter.permits(query, scan.slots.id(slot));
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SWEPT / THREADS; ++i) {
      const u32 lanes = __ballot_sync(ALL_LANES, is_shown[i]);
      const int start = __shfl_sync(ALL_LANES, lane() == 0 ? atomicAdd(&count, __popc(lanes)) : 0, 0);
      if (is_shown[i]) shown[start + __popc(lanes & (1u << lane()) - 1)] = first + i * THREADS + threadIdx.x;
    }
    __syncthreads();
    const int rows = count;
    for (int i = threadIdx.x; i - threadIdx.x < rows; i += THREADS) best.collect(top, measure, i < rows ? shown[i] : NOWHERE);
    __syncthreads();
  }
  const int found = top.keep(best.k);
  for (int i = threadIdx.x; i < best.k; i += THREADS) sweep.at(query, i, best.k, split) = i < found ? top.entries[i] : Found::last();
}

// One block a query. A thread takes one split's rows in order, until they are no longer among the best.
__global__ void __launch_bounds__(THREADS) merge_sweep(const Scan scan, const BestRows best, const Sweep sweep) {
  bool is_bad = false;
  for (int column = threadIdx.x; column < scan.codes.dim; column += THREADS) is_bad |= !isfinite(scan.query(blockIdx.x)[column]);
  if ((is_bad = __syncthreads_or(is_bad))) *sweep.alarm = true;
  sweep.wanted[blockIdx.x] = is_bad ? NOT_FINITE : 0;
  auto top = best.collector();
  for (i64 split = threadIdx.x; split - threadIdx.x < sweep.splits; split += THREADS) {
    bool goes_on = split < sweep.splits;
    for (int rank = 0; rank < best.k && __syncthreads_or(goes_on); ++rank) {
      const Found entry = goes_on ? sweep.at(blockIdx.x, rank, best.k, split) : Found::last();
      top.make_room(THREADS, best.k);
      if ((goes_on = !entry.is_last() && entry < top.bound)) top.offer(entry);
      if (split == threadIdx.x && rank == 0) top.keep(best.k);  // an early bound spares the later ranks
    }
  }
  best.report(scan, top.entries, top.keep(best.k));
}

constexpr int SHARERS = 8;  // queries in a block of select_allowed, which has a warp for each

struct AllowedRows {
  const i32* queries;  // their numbers, in an order that brings those with the same `allow` set together
  const i64* firsts;   // [blocks + 1]: where each block's begin among those
  const i64* ids;      // of all rows, in ascending order
  const u32* slots;    // beside `ids`
  i64 rows;
  i64 query_stride;    // in shared memory, where a block's queries follow its collectors; or 0 if they do not fit
  bool* not_finite;
};

// Measures every row in a set against the queries that have it. The rows lie all over the pool, so a row's loads would
// each cost a line of their own, but here neighbouring lanes take the same row for different queries.
template <class Codec>
__global__ void __launch_bounds__(SHARERS * WARP, 4)
select_allowed(const Scan scan, const Filter filter, const BestRows best, const AllowedRows all) {
  constexpr int ROWS = SHARERS * WARP;  // at a time
  __shared__ u32 slots[ROWS];
  __shared__ float scores[SHARERS][ROWS + 1];
  __shared__ int offered[SHARERS];
  const i32* const queries = all.queries + all.firsts[blockIdx.x];
  const int sharers = all.firsts[blockIdx.x + 1] - all.firsts[blockIdx.x], warp = threadIdx.x / WARP;
  const i64 own = queries[min(warp, sharers - 1)];
  const IdSet allowed = filter.allow[own];
  Found* const room = best.spill ? best.spill + own * best.capacity : reinterpret_cast<Found*>(dynamic_shared()) + warp * best.capacity;
  TopK<Found, WARP> top(room, offered + warp, best.capacity);
  Filter rest = filter;
  rest.allow = nullptr;
  float* const staged = reinterpret_cast<float*>(dynamic_shared() + (best.spill ? 0 : SHARERS * best.capacity * sizeof(Found)));
  for (int column = lane(); column < scan.codes.dim; column += WARP) {
    const float value = scan.query(own)[column];
    if (!isfinite(value)) *all.not_finite = true;
    if (all.query_stride) staged[warp * all.query_stride + column] = value;
  }

  for (i64 i = threadIdx.x; i - threadIdx.x < allowed.count; i += ROWS) {
    const int rows = min(i64(ROWS), allowed.count - (i - threadIdx.x));
    i64 place = i < allowed.count ? first_not_below(all.ids, all.rows, allowed.ids[i]) : all.rows;
    for (bool found; __syncthreads_or(found = place < all.rows && all.ids[place] == allowed.ids[i]); place += found) {  // ids may repeat
      slots[threadIdx.x] = found && !scan.hides(all.slots[place]) ? all.slots[place] : NOWHERE;
      __syncthreads();
      for (int pair = threadIdx.x; pair < rows * sharers; pair += ROWS) {
        const i64 slot = slots[pair / sharers], query = queries[pair % sharers];
        const float* values = all.query_stride ? staged + pair % sharers * all.query_stride : scan.query(query);
        float score = no_row();
        if (slot != NOWHERE && !(rest.deny && !rest.permits(query, scan.slots.id(slot))))
          score = fminf(Codec::score(Row<Codec>(scan.codes, slot, scan.slots.owners[slot / PAGE].x), values), infinity());
        scores[pair % sharers][pair / sharers] = score;
      }
      __syncthreads();
      for (int row = lane(); row - lane() < rows && warp < sharers; row += WARP) {
        top.make_room(WARP, best.k);
        if (row >= rows || isnan(scores[warp][row]) || top.bound < Found::of(scores[warp][row], 0)) continue;
        top.offer(Found::of(scores[warp][row], address_of(scan, slots[row])));
      }
    }
  }
  if (warp < sharers) best.report(scan, top.entries, top.keep(best.k), own, WARP);
}
