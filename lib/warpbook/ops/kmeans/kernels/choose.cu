// Labels the rows that have one candidate, or a few that float32 can tell apart. The rest are left to settle.cu.
#include "candidates.cuh"

constexpr int THREADS = 128;
constexpr int CANDIDATES_PER_RUN = 4;  // comparing this many here takes as long as a whole run takes in `settle`

// LANES lanes sum one centre's cost.
template <int LANES, Layout LAYOUT>
__device__ float cost_of(const Assignment& args, const RowCosts& costs, i64 row, int id) {
  const Matrix<float> &rows = args.rows.values, &centres = args.centres.values;
  float cost = 0;
#pragma unroll 2
  for (int column = lane() % LANES * CHUNK_VALUES; column < rows.dim; column += LANES * CHUNK_VALUES) {
    float values[CHUNK_VALUES], centre[CHUNK_VALUES];
    load_chunk<LAYOUT>(values, rows, rows.row(row), column);
    load_chunk<LAYOUT>(centre, centres, centres.row(id), column);
#pragma unroll
    for (int j = 0; j < CHUNK_VALUES; ++j) cost = costs.add(cost, values[j], centre[j]);
  }
  return warp_reduce<LANES>(cost, Sum{});
}

// Four groups of LANES lanes take one row, and each goes through the candidates of one of its quad's lanes.
template <int LANES, Layout LAYOUT>
__device__ int compare(const Assignment& args, i64 row, float limit) {
  const RowCosts costs(args, row);
  float best = infinity(), second = infinity();
  int winner = 0;
  MarkedRuns runs(args, row, lane() / LANES % QUAD, limit);
  for (u32 places = runs.own.places; __any_sync(ALL_LANES, runs.run >= 0);) {
    const int slot = runs.run < 0 ? 0 : runs.slot(places), id = max(0, args.centres.ids[slot]);
    const float lift = runs.run < 0 ? infinity() : args.centres.lifts[slot];
    const float cost = fminf(lift + cost_of<LANES, LAYOUT>(args, costs, row, id), infinity());  // never NaN
    second = fminf(second, fmaxf(best, cost));
    if (cost < best) best = cost, winner = id;
    places &= places - 1;
    if (!places) runs.advance(), places = runs.own.places;
  }
  const float most = costs.limit(warp_reduce<QUAD * LANES>(best, Min{}), args.rows.values.dim / LANES + CHUNK_VALUES);
  const int contenders = warp_reduce<QUAD * LANES>((best <= most) + (second <= most), Sum{}) / LANES;
  winner = warp_reduce<QUAD * LANES>(best <= most ? winner : 0, Max{});
  return contenders == 1 ? winner : ~NEAR_TIES;
}

// With SHORT_ROWS each quad compares its own row's candidates. Otherwise the whole warp takes its rows in turn.
template <Layout LAYOUT, bool SHORT_ROWS>
__global__ void __launch_bounds__(THREADS) choose(const Assignment args) {
  const i64 row = min(grid_thread() >> (__ffs(args.row_lanes) - 1), args.rows.values.rows - 1);
  const bool writes = grid_thread() == row * args.row_lanes;
  const CandidateCount count(args, row);
  const bool many = count.candidates > CANDIDATES_PER_RUN * (count.runs + 1), few = count.candidates > 1 && !many;
  const u32 run = count.slot / RUN_SLOTS, all_runs = args.centres.tile_count * TILE_RUNS;
  int label = many ? ~(run / ceil_div<u32>(all_runs, NEAR_TIES)) : count.label(args);

  if constexpr (SHORT_ROWS) {
    const int winner = compare<1, LAYOUT>(args, row, few ? count.limit : -infinity());
    if (few) label = winner;
  } else {
    for (u32 owners = __ballot_sync(ALL_LANES, writes && few); owners; owners &= owners - 1) {
      const int owner = __ffs(owners) - 1;
      const float limit = __shfl_sync(ALL_LANES, count.limit, owner);
      const int winner = compare<OCTET, LAYOUT>(args, __shfl_sync(ALL_LANES, row, owner), limit);
      if (lane() == owner) label = winner;
    }
  }
  if (writes) args.labels[row] = label;
}
