// Labels the rows that `choose` left, which for most data are very few.
//
// Where centres are close together and far from the origin, float16 leaves each row many candidates. Reading those
// for one row at a time would cost far more than the scan. So a block sorts its rows by where their candidates lie,
// and a warp takes 32 rows through one run of centres at a time, in float32. Only near ties are measured in float64.
#include "exact.cuh"
#include "candidates.cuh"

constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int MAX_BLOCK_ROWS = 2048;
constexpr int WARP_QUADS = WARP / QUAD, QUAD_ROWS = WARP / WARP_QUADS;

// 16 columns of a warp's rows and of a run. The spare quad keeps lanes out of each other's banks.
struct Stage {
  static constexpr int WIDTH = 4 * QUAD;
  Quad<float> rows[WARP][QUAD + 1], centres[RUN_SLOTS][QUAD + 1];
};

// While narrowing, a quad is the four lanes that differ in bits 1 and 2. Then a lane shares its rows with one
// neighbour and its centres with another, which halves the passes that a 16-byte read of shared memory takes.
__device__ int narrowing_lane() { return lane() / 2 % QUAD; }
__device__ float narrowing_min(float value) {
  value = fminf(value, __shfl_xor_sync(ALL_LANES, value, 2));
  return fminf(value, __shfl_xor_sync(ALL_LANES, value, 4));
}

// Which of the warp's 32 rows is this quad's r-th.
__device__ int quad_row(int r) { return r * WARP_QUADS + lane() % 2 * 4 + lane() / 8; }

// Each lane's costs for its quad's rows, at its places of the run that starts at `first_slot`.
template <Layout LAYOUT>
__device__ __forceinline__ void cost_run(float (&sums)[QUAD_ROWS][PLACES], const Assignment& args,
                                         const int (&rows)[QUAD_ROWS], const RowCosts (&costs)[QUAD_ROWS],
                                         int first_slot, Stage& stage) {
  const Matrix<float> &x = args.rows.values, &centres = args.centres.values;
  const int quad_lane = narrowing_lane();
  int ids[QUAD_ROWS];
#pragma unroll
  for (int r = 0; r < QUAD_ROWS; ++r) {
    ids[r] = max(0, args.centres.ids[first_slot + quad_row(r)]);
#pragma unroll
    for (int place = 0; place < PLACES; ++place)
      sums[r][place] = args.centres.lifts[first_slot + slot_in_run(place, quad_lane)];
  }
  for (int column = 0; column < x.dim; column += Stage::WIDTH) {
    __syncwarp();  // the previous columns have been read
#pragma unroll
    for (int r = 0; r < QUAD_ROWS; ++r) {
      stage.rows[quad_row(r)][quad_lane] = x.quad<LAYOUT>(x.row(rows[r]), column + 4 * quad_lane);
      stage.centres[quad_row(r)][quad_lane] = centres.quad<LAYOUT>(centres.row(ids[r]), column + 4 * quad_lane);
    }
    __syncwarp();
    const int quads = min(QUAD, ceil_div(int(x.dim) - column, 4));
#pragma unroll 1
    for (int quad = 0; quad < quads; ++quad) {
      Quad<float> values[QUAD_ROWS];
#pragma unroll
      for (int r = 0; r < QUAD_ROWS; ++r) values[r] = stage.rows[quad_row(r)][quad];
#pragma unroll
      for (int place = 0; place < PLACES; ++place) {
        const Quad<float> centre = stage.centres[slot_in_run(place, quad_lane)][quad];
#pragma unroll
        for (int j = 0; j < 4; ++j)
#pragma unroll
          for (int r = 0; r < QUAD_ROWS; ++r)
            sums[r][place] = costs[r].add(sums[r][place], values[r].value[j], centre.value[j]);
      }
    }
  }
}

// Adds one run's costs to a lane's candidates. A clearly better cost wipes the earlier marks.
__device__ __forceinline__ void mark(Candidates& own, const float (&sums)[PLACES], const RowCosts& costs, int dim,
                                     int tile, int run) {
  float lowest = infinity();
#pragma unroll
  for (const float sum : sums) lowest = fminf(lowest, sum);
  if (costs.limit(lowest, dim) < own.best) own = {{}, 0, lowest};
  own.best = fminf(own.best, lowest);
  const float limit = costs.limit(own.best, dim);
#pragma unroll
  for (int place = 0; place < PLACES; ++place) own.places |= u32(sums[place] <= limit) << place;
#pragma unroll
  for (int i = 0; i < TILE_RUNS; ++i) own.tiles_of_run[i] |= u32(i == run && lowest <= limit) << tile;
}

// Narrows down the candidates of `count` rows, at most 32, in float32.
template <Metric METRIC, Layout LAYOUT>
__device__ void narrow(const Assignment& args, int first_row, const u16* order, int count, Stage& stage) {
  const int quad_lane = narrowing_lane(), dim = args.rows.values.dim;
  int rows[QUAD_ROWS];
  float limits[QUAD_ROWS];
  RowCosts costs[QUAD_ROWS];
#pragma unroll
  for (int r = 0; r < QUAD_ROWS; ++r) {
    rows[r] = first_row + order[min(quad_row(r), count - 1)];
    limits[r] = args.limit(rows[r]);
    if constexpr (METRIC != L2) costs[r] = RowCosts(args, rows[r]);
  }
  for (int slice = 0; slice < args.slices; ++slice) {
    Candidates narrowed[QUAD_ROWS] = {};
#pragma unroll
    for (Candidates& own : narrowed) own.best = infinity();
#pragma unroll 1
    for (int run = 0; run < TILE_RUNS; ++run) {
      u32 tiles = 0;
#pragma unroll
      for (int r = 0; r < QUAD_ROWS; ++r)
        if (const Candidates& old = args.candidates_of(rows[r], slice, quad_lane); old.best <= limits[r])
          tiles |= old.tiles_of_run[run];
      for (tiles = warp_reduce(tiles, Or{}); tiles; tiles &= tiles - 1) {
        const int tile = __ffs(tiles) - 1;
        float sums[QUAD_ROWS][PLACES];
        cost_run<LAYOUT>(sums, args, rows, costs, args.first_slot(slice, tile * TILE_RUNS + run), stage);
#pragma unroll
        for (int r = 0; r < QUAD_ROWS; ++r) mark(narrowed[r], sums[r], costs[r], dim, tile, run);
      }
    }
#pragma unroll
    for (int r = 0; r < QUAD_ROWS; ++r) {
      narrowed[r].limit = costs[r].limit(narrowing_min(narrowed[r].best), dim);
      if (quad_row(r) < count) args.candidates_of(rows[r], slice, quad_lane) = narrowed[r];
    }
  }
}

// The whole warp measures one row's candidates. Each octet takes as many of one quad lane's runs as it has lanes for.
template <Metric METRIC, Layout LAYOUT>
__device__ int measure(const Assignment& args, i64 row, float limit, Slab<float, 1>& slab) {
  double best = infinity();
  int winner = 0;
  for (MarkedRuns runs(args, row, lane() / OCTET, limit); __any_sync(ALL_LANES, runs.run >= 0);) {
    int slot = -1;
    for (int taken = 0; runs.run >= 0 && taken + __popc(runs.own.places) <= OCTET; runs.advance())
      for (u32 places = runs.own.places; places; places &= places - 1)
        if (taken++ == lane() % OCTET) slot = runs.slot(places);
    const int id = slot < 0 ? -1 : args.centres.ids[slot];
    double distance[1];
    exact_distances<METRIC, LAYOUT>(distance, args.rows.values, row, args.centres.values, max(0, id), slab);
    const double cost = nearest_first(distance[0], METRIC != L2);
    if (id >= 0 && (cost < best || (cost == best && id < winner))) best = cost, winner = id;
  }
  return warp_reduce(best == warp_reduce(best, Min{}) ? winner : 0x7fffffff, Min{});
}

// Lists the rows that have no label yet, by bucket. `ends` gets the end of each bucket in `order`.
__device__ void sort_rows(const int* labels, int count, int (&ends)[BUCKETS], u16* order) {
  static_assert(THREADS == BUCKETS, "a thread has a bucket");
  __shared__ int of_warp[WARPS];
  ends[threadIdx.x] = 0;
  __syncthreads();
#pragma unroll 2
  for (int row = threadIdx.x; row < count; row += THREADS)
    if (labels[row] < 0) atomicAdd(&ends[~labels[row]], 1);
  __syncthreads();
  const int size = ends[threadIdx.x];
  int end = warp_inclusive_sum(size);
  if (lane() == WARP - 1) of_warp[threadIdx.x / WARP] = end;
  __syncthreads();
#pragma unroll 1
  for (int warp = 0; warp < threadIdx.x / WARP; ++warp) end += of_warp[warp];
  ends[threadIdx.x] = end - size;
  __syncthreads();
#pragma unroll 2
  for (int row = threadIdx.x; row < count; row += THREADS)
    if (labels[row] < 0) order[atomicAdd(&ends[~labels[row]], 1)] = row;
  __syncthreads();
}

template <Metric METRIC, Layout LAYOUT>
__global__ void __launch_bounds__(THREADS, 2) settle(const Assignment args) {
  __shared__ int ends[BUCKETS];
  __shared__ u16 order[MAX_BLOCK_ROWS];
  __shared__ union { Stage stage; Slab<float, 1> slab; } workspaces[WARPS];
  const int warp = threadIdx.x / WARP, first_row = blockIdx.x * args.block_rows;
  sort_rows(args.labels + first_row, min(args.block_rows, int(args.rows.values.rows) - first_row), ends, order);

  const int with_many = ends[NEAR_TIES - 1], left = ends[NEAR_TIES];
  const int share = ceil_div(with_many, WARPS), end = min(with_many, (warp + 1) * share);
  for (int first = warp * share; first < end; first += WARP)
    narrow<METRIC, LAYOUT>(args, first_row, order + first, min(WARP, end - first), workspaces[warp].stage);
  __syncthreads();

  // Neighbours in the order go to different warps, since a warp measures its rows one after another.
  for (int first = warp; first < left; first += WARPS * WARP_QUADS) {
    const int position = first + lane() / QUAD * WARPS, row = first_row + order[min(position, left - 1)];
    const bool writes = position < left && lane() % QUAD == 0;
    const CandidateCount count(args, row);
    int label = count.label(args);
    for (u32 tied = __ballot_sync(ALL_LANES, writes && count.candidates > 1); tied; tied &= tied - 1) {
      const int owner = __ffs(tied) - 1;
      const int winner = measure<METRIC, LAYOUT>(args, __shfl_sync(ALL_LANES, row, owner),
                                                 __shfl_sync(ALL_LANES, count.limit, owner), workspaces[warp].slab);
      if (lane() == owner) label = winner;
    }
    if (writes) args.labels[row] = label;
  }
}
