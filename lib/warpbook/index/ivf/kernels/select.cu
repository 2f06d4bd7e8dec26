// From bounds to answers. Only this kernel's scores reach the caller, so every route gives the same bits.
#include "index.cuh"
#include "select.cuh"

constexpr int THREADS = 128, LOADS = 8, ROUND = THREADS * LOADS;

// A row is known by its address: 32 times its page's place in the directory, plus its place in the page.
// So ties go to the lower list, and then to the earlier row.
using Found = Entry<float, u32>;

// One block a query. Scores the groups with the lowest bounds, which gives a k-th score, and then every other group
// whose bound does not exceed that. `capacity` entries, at least k + THREADS, lie in shared memory or in `spill`.
// Rows of the outputs are `width` long. Where the index has no ids, `ids` gets slots of the pool instead.
template <int DSUB, int NBITS>
__global__ void __launch_bounds__(THREADS)
select_nearest(const Index index, const float* queries, const i64* probes, const i64* starts, const float* bounds,
               i64 nprobe, i64 group, i64 k, i64 capacity, Found* spill, i64 width, float* distances, i64* ids) {
  __shared__ u32 nominees[2 * ROUND];
  __shared__ int nominated, offered;
  const i64 query = blockIdx.x;
  const int shift = __ffs(group) - 1, page_groups = PAGE >> shift;
  const float* vector = queries + query * index.dim;
  probes += query * nprobe, starts += query * (nprobe + 1), bounds += starts[0] * page_groups;
  const i64 groups = (starts[nprobe] - starts[0]) * page_groups;
  Found* entries = spill ? spill + query * capacity : reinterpret_cast<Found*>(dynamic_shared());
  if (threadIdx.x == 0) nominated = 0;

  // The k-th least of several times k interleaved minima is close to the k-th least bound, and far cheaper.
  TopK<Found, THREADS> best(entries, &offered, capacity);
  const i64 stride = ceil_div<i64>(3 * k, THREADS) * THREADS;
  for (i64 first = 0; first < min(stride, groups); first += THREADS) {
    float least = infinity();
#pragma unroll 8
    for (i64 i = first + threadIdx.x; i < groups; i += stride) least = fminf(least, bounds[i]);
    if (first) best.make_room(THREADS, k);
    best.offer(Found::of(least, 0));
  }
  const auto kth = [&] { return best.bound.is_last() ? infinity() : fminf(best.bound.value(), infinity()); };
  best.keep(k);
  const float promising = kth();
  best = TopK<Found, THREADS>(entries, &offered, capacity);

  const auto address_of = [&](u32 nominee) {
    const i64 page = starts[0] + (nominee << shift) / PAGE;
    int low = 0;
    for (int high = nprobe; high - low > 1;) (starts[(low + high) / 2] <= page ? low : high) = (low + high) / 2;
    return u32(index.first_page[probes[low]] + page - starts[low]) * PAGE + (nominee << shift) % PAGE;
  };
  const auto score_row = [&](u32 address) {
    const int page = index.directory[address / PAGE];
    const int2 owner = index.owners[page];
    if (i64(owner.y) * PAGE + address % PAGE >= index.sizes[owner.x]) return;
    const u8* row = index.row(page, address % PAGE);
    const float* origin = index.origins + owner.x * index.dim;
    float score = 0;
#pragma unroll(DSUB <= 4 ? 8 : DSUB <= 8 ? 4 : 2)
    for (int sub = 0; sub < index.m; ++sub) score += index.share<DSUB, NBITS>(vector, origin, sub, code_of<NBITS>(row, sub));
    best.offer(Found::of(fminf(score, infinity()), address));
  };

  int found = 0;
  for (int sweep = 0; sweep < 2; ++sweep)
    for (i64 first = 0; first < groups; first += ROUND) {
      const float limit = kth();
      float bound[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) bound[i] = first + i * THREADS + threadIdx.x < groups ? bounds[first + i * THREADS + threadIdx.x] : no_row();
      int last = -1;
#pragma unroll
      for (int i = 0; i < LOADS; ++i)
        if (bound[i] <= limit && (bound[i] > promising) == sweep) nominees[last = atomicAdd(&nominated, 1)] = first + i * THREADS + threadIdx.x;
      if (!__syncthreads_or(last >= ROUND) && first + ROUND < groups) continue;

      const int count = nominated;
      for (int i = threadIdx.x; i < count; i += THREADS) nominees[i] = address_of(nominees[i]);
      __syncthreads();
      if (count == 0) continue;
      if (threadIdx.x == 0) nominated = 0;
      for (int i = threadIdx.x; i - threadIdx.x < count << shift; i += THREADS) {
        best.make_room(THREADS, k);
        if (i < count << shift) score_row(nominees[i >> shift] + (i & group - 1));
      }
      found = best.keep(k);
    }

  for (i64 i = threadIdx.x; i < width; i += THREADS) {
    float score = 3.4028235e38f;
    i64 id = -1;
    if (i < found) {
      score = entries[i].value();
      id = i64(index.directory[entries[i].id / PAGE]) * PAGE + entries[i].id % PAGE;
      if (index.ids) id = index.id_bytes == 4 ? static_cast<const int*>(index.ids)[id] : static_cast<const i64*>(index.ids)[id];
    }
    distances[query * width + i] = index.inner_product ? 0 - score : score;
    ids[query * width + i] = id;
  }
}
