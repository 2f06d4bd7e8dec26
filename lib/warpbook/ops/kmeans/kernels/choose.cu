// Labels the rows that have one nominee, or a few that float32 can tell apart. The rest are left to settle.cu.
#include "nominees.cuh"

constexpr int THREADS = 128;
constexpr int RUN_WORTH = 4;  // `settle` takes a row through a whole run in about the time of this many nominees here

// An octet sums one centre's cost.
template <Layout LAYOUT>
__device__ float cost_of(const Assignment& job, const RowCosts& costs, i64 row, int id) {
  const Matrix<float> &rows = job.rows.values, &centres = job.centres.values;
  float cost = 0;
#pragma unroll 2
  for (int column = first_column(); column < rows.dim; column += TILE_K) {
    float values[CHUNK_VALUES], centre[CHUNK_VALUES];
    load_chunk<LAYOUT>(values, rows, rows.row(row), column);
    load_chunk<LAYOUT>(centre, centres, centres.row(id), column);
#pragma unroll
    for (int j = 0; j < CHUNK_VALUES; ++j) cost = costs.add(cost, values[j], centre[j]);
  }
  return warp_reduce<OCTET>(cost, Sum{});
}

// The whole warp takes one row: each octet goes through the nominees of one of the quad's lanes.
template <Layout LAYOUT>
__device__ int compare(const Assignment& job, i64 row, float limit) {
  const int octet = lane() / OCTET;
  const RowCosts costs(job, row);
  float best = infinity(), second = infinity();
  int winner = 0;
  for (int slice = 0; slice < job.slices; ++slice) {
    Nomination own = job.standing(row, slice, octet, limit);
    int run = own.take_run();
    u32 places = own.places;
    while (__any_sync(ALL_LANES, run >= 0)) {
      const int slot = run < 0 ? 0 : job.first_slot(slice, run) + slot_in_run(__ffs(places) - 1, octet);
      const int id = max(0, job.centres.ids[slot]);
      const float lift = run < 0 ? infinity() : job.centres.lifts[slot];
      const float cost = fminf(lift + cost_of<LAYOUT>(job, costs, row, id), infinity());  // NaN becomes infinity
      second = fminf(second, fmaxf(best, cost));
      if (cost < best) best = cost, winner = id;
      places &= places - 1;
      if (!places) places = own.places, run = own.take_run();
    }
  }
  const float most = costs.limit(warp_reduce(best, Min{}), job.rows.values.dim / OCTET + CHUNK_VALUES);
  const u32 contenders = __ballot_sync(ALL_LANES, best <= most);
  if (__any_sync(ALL_LANES, second <= most) || __popc(contenders) > OCTET) return ~NEAR_TIES;
  return __shfl_sync(ALL_LANES, winner, __ffs(contenders) - 1);
}

template <Layout LAYOUT>
__global__ void __launch_bounds__(THREADS) choose(const Assignment job) {
  const i64 row = min(grid_thread() >> (__ffs(job.row_lanes) - 1), job.rows.values.rows - 1);
  const bool writes = grid_thread() == row * job.row_lanes;
  const Tally tally(job, row);
  const bool crowded = tally.nominees > RUN_WORTH * (tally.runs + 1);
  const u32 run = tally.slot / RUN_SLOTS, all_runs = job.centres.tile_count * TILE_RUNS;
  int label = crowded ? ~(run / ceil_div<u32>(all_runs, NEAR_TIES)) : tally.label(job);

  for (u32 few = __ballot_sync(ALL_LANES, writes && tally.nominees > 1 && !crowded); few; few &= few - 1) {
    const int owner = __ffs(few) - 1;
    const float limit = __shfl_sync(ALL_LANES, tally.limit, owner);
    const int winner = compare<LAYOUT>(job, __shfl_sync(ALL_LANES, row, owner), limit);
    if (lane() == owner) label = winner;
  }
  if (writes) job.labels[row] = label;
}
