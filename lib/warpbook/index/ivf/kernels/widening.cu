// A second round, in which each query has its own number of probes, and a limit from the first.
//
// A hard query visits most lists, so for tensor cores a visit gets only a bit, and then two bytes.
#include "probes.cuh"

struct Widening {
  CentreRows centres;
  const int* wanted;    // by query: its probes, or at most 0
  const float* limits;  // by query
  int* lists;           // [count][nlist]: a few queries' probes. Null for tensor cores, which take the next three.
  Terms* terms;         // by query, which get the limits
  u32* marks;           // [words][count]: a bit for each list that a query visits
  u16* visitors;        // [nlist][count]
  i64 words, capacity;  // of the collector
  i64 task_visits;      // at most
};

// One block a query. Dynamic shared memory holds the collector, and then the marks.
// A query that it cannot plan for gets no visits, and counts as having too many candidates.
__global__ void __launch_bounds__(THREADS, 8) mark_lists(const Scan centres, const Widening plan, const Candidates candidates) {
  __shared__ int offered, listed;
  const i64 query = blockIdx.x, nlist = centres.slots.sizes[0];
  const int nprobe = plan.wanted[query];
  Found* const entries = reinterpret_cast<Found*>(dynamic_shared());
  u32* const marks = reinterpret_cast<u32*>(entries + plan.capacity);
  bool goes_on = nprobe > 0 && plan.limits[query] < infinity();
  if (threadIdx.x == 0) listed = 0;
  for (int word = threadIdx.x; word < plan.words; word += THREADS) marks[word] = nprobe == nlist ? ~0u : 0;

  if (goes_on && nprobe < nlist) {
    TopK<Found, THREADS> best(entries, &offered, plan.capacity);
    const auto mark = [&](u32 list, float) { atomicOr(marks + list / WARP, 1u << list % WARP); };
    const float width = CentredQuery(centres, centres.query(query)).window(centres, plan.centres.longest);
    bool not_finite = false;
    const int missing = nearest_centres(centres, plan.centres, nprobe, width, best, not_finite, mark);
    for (int i = threadIdx.x, kept = keep_distinct(best, missing); i < kept; i += THREADS) mark(entries[i].id, 0);
    goes_on = !__syncthreads_or(not_finite) && missing <= plan.capacity - BATCH;
  }
  __syncthreads();
  for (int word = threadIdx.x; word < plan.words; word += THREADS) {
    u32 bits = goes_on ? marks[word] : 0;
    if (!plan.lists) plan.marks[word * centres.count + query] = bits;
    else if (bits &= ~0u >> max(0, int((word + 1) * WARP - nlist)))
      for (int place = atomicAdd(&listed, __popc(bits)); bits; bits &= bits - 1) plan.lists[query * nlist + place++] = word * WARP + __ffs(bits) - 1;
  }
  if (threadIdx.x) return;
  candidates.counts[query] = goes_on ? 0 : candidates.capacity + 1;
  if (plan.terms) plan.terms[query].limit = plan.limits[query];
}

// For a few queries: all the card's warps score each one's lists, `splits` to a list. Its candidates are single rows.
template <class Codec>
__global__ void __launch_bounds__(THREADS, 6)
nominate_rows(const Scan scan, const Widening plan, const Candidates candidates, i64 nlist, i64 splits) {
  for (i64 query = 0; query < scan.count; ++query) {
    const u32 nprobe = candidates.counts[query] > candidates.capacity ? 0 : plan.wanted[query];
    for (u32 turn = grid_thread() / WARP; turn < nprobe * u32(splits); turn += grid_threads() / WARP) {
      const int list = plan.lists[query * nlist + turn % nprobe];
      for (int page = turn / nprobe; page < scan.pages_in(list); page += splits) {
        const float score = score_in_page<Codec>(scan, query, list, i64(page) * PAGE + lane());
        if (!(score <= plan.limits[query])) continue;
        if (const i64 place = atomicAdd(candidates.counts + query, 1); place < candidates.capacity) {
          candidates.bounds[query * candidates.capacity + place] = score;
          candidates.addresses[query * candidates.capacity + place] = u32(scan.first_page[list] + page) * PAGE + lane();
        }
      }
    }
  }
}

// One warp a list: lists the queries that visit it, and writes its tasks.
__global__ void __launch_bounds__(256) gather_visitors(const Scan scan, const Widening plan, const GroupedVisits visits, i64 nlist) {
  constexpr int LOADS = 8;
  const int list = grid_thread() / WARP, count = scan.count;
  if (list >= nlist) return;
  const u32* marks = plan.marks + list / WARP * scan.count;
  int visitors = 0;
  for (int first = lane(); first - lane() < count; first += LOADS * WARP) {
    u32 words[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) words[i] = first + i * WARP < count ? marks[first + i * WARP] : 0;
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const bool visits = words[i] >> list % WARP & 1;
      const u32 lanes = __ballot_sync(ALL_LANES, visits);
      if (visits) plan.visitors[list * count + visitors + __popc(lanes & (1u << lane()) - 1)] = first + i * WARP;
      visitors += __popc(lanes);
    }
  }

  const int each = plan.task_visits, tiles = ceil_div(scan.pages_in(list), TILE_PAGES), tasks = tiles * ceil_div(visitors, each);
  const i64 start = __shfl_sync(ALL_LANES, lane() == 0 && tasks ? claim(&visits.totals->tasks, tasks) : 0, 0);
  for (int task = lane(); task < tasks; task += WARP) {
    const int before = task / tiles * each;
    visits.tasks[start + task] = {list, task % tiles, list * count + before, min(each, visitors - before)};
  }
}
