// Picks the lists of a search's first round.
#include "probes.cuh"

struct ProbeChoice {
  CentreRows centres;
  int* probes;
  float* probe_bounds;
  Levels* levels;
  int* wanted;   // by query: 0, or NOT_FINITE
  bool* alarm;   // which the latter sets
  Found* spill;  // in place of shared memory, where `capacity` entries do not fit there
  i64* counters;  // which later kernels count with, so this one clears them
  int counter_words, nprobe, capacity;  // at least nprobe + BATCH
};

// One block a query.
__global__ void __launch_bounds__(THREADS, 8) choose_probes(const Scan scan, const ProbeChoice choice) {
  __shared__ int taken, offered;
  for (i64 i = grid_thread(); i < choice.counter_words; i += grid_threads()) choice.counters[i] = 0;
  if (threadIdx.x == 0) taken = 0;
  const i64 query = blockIdx.x;
  const CentredQuery centred(scan, scan.query(query));
  Found* entries = choice.spill ? choice.spill + query * choice.capacity : reinterpret_cast<Found*>(dynamic_shared());
  TopK<Found, THREADS> best(entries, &offered, choice.capacity);
  const auto write = [&](int place, int list, float bound) {
    choice.probes[query * choice.nprobe + place] = list, choice.probe_bounds[query * choice.nprobe + place] = bound;
  };

  bool not_finite = false;
  const int missing = nearest_centres(scan, choice.centres, choice.nprobe, centred.window(scan, choice.centres.longest), best,
                                      not_finite, [&](int list, float bound) { write(atomicAdd(&taken, 1), list, bound); });
  const int kept = keep_distinct(best, missing);
  const float* bounds = scan.bounds + query * scan.pages_in(0) * PAGE;
  for (int i = threadIdx.x; i < kept; i += THREADS) write(choice.nprobe - missing + i, entries[i].id, bounds[entries[i].id]);

  not_finite = __syncthreads_or(not_finite);
  if (threadIdx.x) return;
  const float mean = scan.codes.inner_product ? -centred.product : centred.square + choice.centres.mean_square;
  choice.levels[query] = {entries[0].value(), entries[kept - 1].value(), mean, sqrtf(centred.square) * choice.centres.length};
  choice.wanted[query] = not_finite ? NOT_FINITE : 0;
  if (not_finite) *choice.alarm = true;
}
