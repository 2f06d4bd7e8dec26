// Measures rows that each query has listed, and says whether its list was long enough. One block takes a query.
#include "best.cuh"

struct Shortlists {
  const i64* slots;       // of which -1 is none
  const u32* places;      // if the scan's codes hold just these rows: where each lies
  const float* by_codes;  // beside `slots`: the distances that put them in order. Null if the length is fixed.
  u8* growths;            // by query
  bool* alarm;            // or null: set where a list must grow
  i64 length, step;       // of a query's, and from one query's to the next
  double misses;
};

constexpr double FAR_TOO_SHORT = 0.5;
constexpr int GROWTH = 4, LONG = 2048, LONG_FACTOR = 8, FEWEST_SCORES = 16;

// Over a shortlist: its true scores less the codes', their squares, the codes' scores, and how many of those differ.
struct Sums {
  double errors = 0, squares = 0, scores = 0, distinct = 0;
};

__device__ inline double tail_ratio(double x) { return (sqrt(x * x + 2.5464790894703255) - x) * 0.7853981633974483; }

// As `growths` in shortlists.py.
__device__ inline int growths(const Shortlists& lists, const Sums& sums, double last, double kth, int k) {
  const i64 enough = max(i64(LONG), i64(LONG_FACTOR) * k);
  const int most = (lists.length < enough) + (GROWTH * lists.length < enough);
  if (sums.distinct < FEWEST_SCORES) return min(1, most);
  const double mean = sums.errors / lists.length, scatter = sqrt(sums.squares / lists.length - mean * mean);
  const double margin = (last + mean - kth) / scatter, blur = scatter / (last - sums.scores / lists.length);
  const double density = expf(margin > 0 ? -margin * margin / 2 : 0) * 0.3989422804014327;
  const double lacking = density * lists.length / k * (tail_ratio(margin - blur) - tail_ratio(margin));
  return min((lacking > lists.misses) + (lacking > fmax(lists.misses, FAR_TOO_SHORT)), most);
}

template <class Codec, int TEAM>
__global__ void __launch_bounds__(TEAM, 1024 / TEAM)
rescore_shortlist(const Scan scan, const Filter filter, const BestRows best, const Shortlists lists) {
  const i64 first = blockIdx.x * lists.step;
  const auto by_codes = [&](i64 i) -> double { return nearest_first(lists.by_codes[first + i], scan.codes.inner_product); };
  auto top = best.collector<TEAM>();
  Sums own;
  for (i64 i = threadIdx.x; i - threadIdx.x < lists.length; i += TEAM) {
    top.make_room(TEAM, best.k);
    const i64 slot = i < lists.length ? lists.slots[first + i] : -1;
    if (slot < 0) continue;
    const u32 address = address_of(scan, slot);
    const float score = Measure<Codec>{scan, filter}(address, lists.places ? i64(lists.places[first + i]) : -1);
    if (!isnan(score)) top.offer(Found::of(score, address));
    if (!lists.by_codes) continue;
    const double error = score - by_codes(i);
    own.errors += error, own.squares += error * error, own.scores += by_codes(i);
    own.distinct += i == 0 || by_codes(i) != by_codes(i - 1);
  }
  const int found = top.keep(best.k);
  best.report(scan, top.entries, found, blockIdx.x, TEAM);
  if (!lists.by_codes) return;

  const auto sum = [](double value) { return block_reduce<TEAM>(value, Sum()); };
  const Sums sums{sum(own.errors), sum(own.squares), sum(own.scores), sum(own.distinct)};
  if (threadIdx.x) return;
  const bool is_full = found == best.width && lists.slots[first + lists.length - 1] >= 0;
  const int times = is_full ? growths(lists, sums, by_codes(lists.length - 1), top.entries[found - 1].value(), found) : 0;
  lists.growths[blockIdx.x] = times;
  if (times && lists.alarm) *lists.alarm = true;
}
