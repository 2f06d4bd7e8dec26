// From bounds to answers. Only the scores of `Measure` reach the caller, so every kind of scan gives the same bits.
// Each has one block a query.
#include "best.cuh"

// The bounds of this block's query: over all its visits, or those of its candidates if it has any.
template <int TEAM>
struct Bounds {
  static constexpr int LOADS = 2;  // of four bounds, in flight for each thread
  static constexpr int ROUND = TEAM * LOADS * 4;
  const Scan& scan;
  const u32 *starts = nullptr, *addresses = nullptr;
  const Quad<float>* fours;
  int shift;
  u32 count;  // of fours
  u32 lowest[LOADS] = {~0u, ~0u};  // of this thread's fours, those with the lowest bounds
  float others = -infinity();      // at most any bound in its other fours

  __device__ explicit Bounds(const Scan& scan, const Candidates& candidates = {}) : scan(scan), shift(__ffs(scan.group) - 1) {
    if (candidates.counts) {
      float* const own = candidates.bounds + blockIdx.x * candidates.capacity;
      const u32 found = candidates.counts[blockIdx.x];
      count = ceil_div(found, 4u);
      if (found + threadIdx.x < 4 * count) own[found + threadIdx.x] = no_row();
      fours = reinterpret_cast<const Quad<float>*>(own), addresses = candidates.addresses + blockIdx.x * candidates.capacity;
    } else {
      starts = scan.starts + blockIdx.x * (scan.nprobe + 1);
      fours = reinterpret_cast<const Quad<float>*>(scan.bounds) + i64(starts[0]) * (PAGE / 4 >> shift);
      count = (starts[scan.nprobe] - starts[0]) * (PAGE / 4 >> shift);
    }
  }

  __device__ u32 first_address(u32 group) const {
    if (addresses) return addresses[group];
    const u32 page = starts[0] + (group << shift) / PAGE, probe = first_not_below(starts, scan.nprobe, page + 1) - 1;
    const int list = scan.probes[blockIdx.x * scan.nprobe + probe];
    return u32(scan.first_page[list] + page - starts[probe]) * PAGE + (group << shift) % PAGE;
  }

  // The least bound of this thread's fours. With what it notes on the way, a sweep seldom has to read them all again.
  __device__ __forceinline__ float note_lowest() {
    float first = infinity(), second = infinity();
    others = infinity();
    for_each_loaded<10>(fours, threadIdx.x, count, TEAM, [&](u32 four, Quad<float> own) {
      const float least = fminf(fminf(own[0], own[1]), fminf(own[2], own[3]));
      others = fminf(others, least < second ? second : least);
      if (least < first) second = first, lowest[1] = lowest[0], first = least, lowest[0] = four;
      else if (least < second) second = least, lowest[1] = four;
    });
    return first;
  }

  // Finds the groups whose bound is `wanted`, which none above `most` is.
  // The whole block calls `collect`, each thread with the address of one
  // of their rows or NOWHERE, and after every so many rows it calls `tighten`, which may change what is wanted.
  template <class Wanted, class Collect, class Tighten>
  __device__ __forceinline__ void sweep(float most, Wanted wanted, Collect collect, Tighten tighten) const {
    __shared__ u32 candidates[2 * ROUND];
    __shared__ int listed;
    if (threadIdx.x == 0) listed = 0;
    const bool reads_all = others <= most;
    const u32 end = __syncthreads_or(reads_all) ? count : 1;
    for (u32 first = 0; first < end; first += ROUND / 4) {
      u32 numbers[LOADS];
      Quad<float> loaded[LOADS];
#pragma unroll
      for (int i = 0; i < LOADS; ++i) {
        numbers[i] = reads_all ? first + i * TEAM + threadIdx.x : first ? ~0u : lowest[i];
        loaded[i] = numbers[i] < count ? fours[numbers[i]] : Quad<float>{no_row(), no_row(), no_row(), no_row()};
      }
      int last = -1;
#pragma unroll
      for (int i = 0; i < 4 * LOADS; ++i)
        if (wanted(loaded[i / 4][i % 4])) candidates[last = atomicAdd(&listed, 1)] = 4 * numbers[i / 4] + i % 4;
      if (!__syncthreads_or(last >= ROUND) && first + ROUND / 4 < end) continue;

      const int groups = listed, rows = groups << shift;
      for (int i = threadIdx.x; i < groups; i += TEAM) candidates[i] = first_address(candidates[i]);
      __syncthreads();
      if (groups == 0) continue;
      if (threadIdx.x == 0) listed = 0;
      for (int i = threadIdx.x; i - threadIdx.x < rows; i += TEAM)
        collect(i < rows ? candidates[i >> shift] + (i & (1 << shift) - 1) : NOWHERE);
      __syncthreads();
      tighten();
    }
  }
};

struct Step {
  float reach, flatness;
  int probes;
};

// After a first round, gives each query the probes that it still wants, or 0. stopping.py defines all of this.
struct Stopping {
  const Step* steps;
  const Levels* levels;
  int* wanted;    // by query
  float* limits;  // by query: the score of its last kept row
  bool* alarm;    // set where a query is left wanting. Null if a second round follows.
  int step_count, nlist;
  int watched, kept;  // rows. Without a rule, none is watched.
  float scale, remote;

  // A whole warp calls it.
  __device__ void decide(const Found* entries, int found) const {
    const auto score_of = [&](int rows) { return rows <= found ? entries[rows - 1].value() : infinity(); };
    const auto [nearest, last, mean, most] = levels[blockIdx.x];
    const float limit = __fmul_rn(score_of(watched), scale);
    const float reach = (limit - last) / fmaxf(mean - last, 1e-37f);
    float flatness = (fmaxf(limit, nearest) + most) / fmaxf(last - nearest, 1e-37f);
    if (remote) flatness *= fmaxf((nearest + most) / (most > 0 ? most : 1) / remote, 1);
    int probes = score_of(watched) < infinity() ? 0 : nlist;
    for (int i = lane(); i < step_count; i += WARP)
      if (fmaxf(reach, -1e38f) > steps[i].reach && fmaxf(flatness, -1e38f) > steps[i].flatness) probes = max(probes, steps[i].probes);
    probes = warp_reduce(probes, Max());
    if (lane()) return;
    limits[blockIdx.x] = score_of(kept);
    if (wanted[blockIdx.x] != NOT_FINITE) wanted[blockIdx.x] = probes;
    if (probes && alarm) *alarm = true;
  }
};

// Measures the groups with the lowest bounds, which gives a k-th score, and then every other whose bound is no higher.
// With `candidates` it ends a second round. If STAGED, the codec's tables and the query follow the collector in shared memory.
template <class Codec, int TEAM, bool STAGED = false>
__global__ void __launch_bounds__(TEAM, TEAM < THREADS ? 10 : 7)
select_nearest(const Scan scan, const Filter filter, const BestRows best, const Stopping stopping, const Candidates candidates) {
  if (candidates.counts) {
    if (stopping.wanted[blockIdx.x] <= 0) return;
    if (candidates.counts[blockIdx.x] > candidates.capacity) return void(*stopping.alarm = true);
  }
  Bounds<TEAM> bounds(scan, candidates);
  Measure<Codec> measure{scan, filter};
  if constexpr (STAGED) {
    float* const room = reinterpret_cast<float*>(dynamic_shared() + (best.spill ? 0 : best.capacity * sizeof(Found)));
    if (Codec::STAGED_TABLES) measure.codes.tables = stage(scan.codes.tables, Codec::STAGED_TABLES * scan.codes.dim, room);
    measure.query = stage(measure.query, scan.codes.dim, room + Codec::STAGED_TABLES * scan.codes.dim);
  }
  auto top = best.collector<TEAM>();
  const auto kth = [&] { return top.bound.is_last() ? infinity() : fminf(top.bound.value(), infinity()); };

  // The k-th least of over 3 k interleaved minima is close to the k-th least bound, and far cheaper. A few more groups
  // than a small k usually leave the second sweep nothing to measure.
  const int k = best.k, more = filter.allow ? 3 * k : k / 4, promised = 3 * k + 16 <= TEAM ? min(k + more, TEAM / 2) : k;
  if (3 * k + 16 <= TEAM && bounds.count >= 2 * TEAM) {
    top.offer(Found::of(bounds.note_lowest(), threadIdx.x));
  } else {  // a query's best groups lie side by side, so each thread takes single bounds
    const float* each = bounds.fours->value;
    const i64 stride = ceil_div<i64>(3 * best.k + 16, TEAM) * TEAM, groups = 4 * i64(bounds.count);
    for (i64 first = 0; first < min(stride, groups); first += TEAM) {
      float least = infinity();
      for_each_loaded<16>(each, first + threadIdx.x, groups, stride, [&](u32, float bound) { least = fminf(least, bound); });
      if (first) top.make_room(TEAM, k);
      top.offer(Found::of(least, first + threadIdx.x));
    }
  }
  keep_distinct(top, promised);
  const float promising = kth();
  __syncthreads();
  top = best.collector<TEAM>(candidates.counts ? Found::of(stopping.limits[blockIdx.x], NOWHERE - 1) : Found::last());

  int found = 0;
#pragma unroll 1
  for (int sweep = 0; sweep < 2 && (sweep == 0 || kth() > promising); ++sweep) {
    float limit = kth();
    bounds.sweep(sweep ? limit : fminf(limit, promising),
                 [&](float bound) { return bound <= limit && (bound > promising) == sweep; },
                 [&](u32 address) { best.collect(top, measure, address); },
                 [&] { found = keep_distinct(top, k), limit = kth(); });
  }
  best.report(scan, top.entries, min(found, stopping.kept), blockIdx.x, TEAM);
  if (candidates.counts) stopping.wanted[blockIdx.x] = 0;
  else if (stopping.watched && threadIdx.x < WARP) stopping.decide(top.entries, found);
}

// Where the rows within a radius go, in no order. `count` goes on rising when they have no more room.
struct RangeHits {
  i64* queries;
  float* distances;
  i64* slots;
  i64* count;
  i64 capacity;
  double limit;  // the highest score that counts
};

template <class Codec>
__global__ void __launch_bounds__(THREADS)
collect_within(const Scan scan, const Filter filter, const RangeHits hits, const Candidates candidates) {
  if (candidates.counts && candidates.counts[blockIdx.x] > candidates.capacity) return;
  const float limit = hits.limit;
  const auto collect = [&](u32 address) {
    const float score = Measure<Codec>{scan, filter}(address);
    if (!(score <= limit)) return;
    const i64 place = claim(hits.count, 1);
    if (place >= hits.capacity) return;
    hits.queries[place] = blockIdx.x, hits.slots[place] = slot_of(scan, address);
    hits.distances[place] = scan.codes.inner_product ? 0 - score : score;
  };
  Bounds<THREADS>(scan, candidates).sweep(limit, [&](float bound) { return bound <= limit; }, collect, [] {});
}
