// Each row's true nearest centre: a float16 scan nominates, and float64 settles the close calls.
//
// The scan never tracks an index. A thread sees 32 columns of each tile, as 4 runs of 8. It marks the
// runs that came near the best score, and keeps the lowest score of each place in a run: two
// instructions a score. A centre can only have scored near the best if both its run and its place did.
// For most rows that leaves one.
#include "nearest.cuh"
#include "pipeline.cuh"

constexpr int QUAD = 4, RUNS = 4, RUN = 8;
constexpr int BIAS_BYTES = TILE_ROWS * sizeof(float), ALIGNMENT = 1024;

// One thread's nominees for one row, in a slice of at most 32 tiles: each marked place of each marked run.
struct alignas(16) Nomination {
  u32 tiles_of_run[RUNS], places;
  float best, limit;  // No centre that scored above the limit is the row's nearest.
};

// The first centre that two masks mark, as Fragment::column lays them out.
__device__ i64 first_nominee(i64 first_tile, u32 tiles, int run, u32 places, int quad_lane) {
  const int seen = run * RUN + __ffs(places) - 1;
  return (first_tile + __ffs(tiles) - 1) * TILE_ROWS + seen / 2 * 8 + quad_lane * 2 + seen % 2;
}

// The lowest scores that a thread has seen for one row.
struct Lowest {
  float scale;   // from the row's units to the centres'
  float window;  // how far above the best score the true winner's can lie
  float best, of_place[RUN];
  u32 tiles_of_run[RUNS];

  __device__ void start(const RowSizes row, const CentreSizes centres, i64 dim, bool inner_product,
                        float window_share) {
    const int shift = inner_product ? 0 : shift_for(centres.peak) - row.shift;
    scale = ldexpf(1, min(shift, 60));  // Beyond this scores overflow, and every centre is nominated.
    const float norm = row.norm * scale;
    // A centre beyond `reach` is farther than the smallest one, so an outlier widens no window.
    float reach = __uint_as_float(centres.largest_norm);
    if (!inner_product) reach = fminf(reach, 2 * norm + __uint_as_float(~centres.inverted_smallest_norm));
    const float worst_rounding = 0x1p-11f * reach + 0x1p-25f * sqrtf(dim);  // of normal and of subnormal halves
    const float centre_rounding = fminf(__uint_as_float(centres.largest_rounding), worst_rounding);
    const float rounding = row.rounding * scale * (reach + centre_rounding) + norm * centre_rounding;
    const float summing = (dim + 32) * 0x1.4p-23f * reach * (norm + reach / 4);  // tensor cores truncate
    window = 2.02f * (window_share * rounding + summing) + 0x1p-40f;
    if (shift > 60) window = infinity();
    if (!row.finite) window = -infinity();
    best = infinity();
#pragma unroll
    for (u32& tiles : tiles_of_run) tiles = 0;
#pragma unroll
    for (float& score : of_place) score = infinity();
  }

  __device__ void end_tile(const float (&of_run)[RUNS], int tile) {
    const float lowest = fminf(fminf(of_run[0], of_run[1]), fminf(of_run[2], of_run[3]));
    const u32 kept = lowest + window < best ? 0 : ~0u;
    best = fminf(best, lowest);
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      tiles_of_run[run] = tiles_of_run[run] & kept | (of_run[run] <= best + window ? 1u << tile : 0);
  }

  __device__ Nomination nominate() const {
    const float limit = warp_reduce<QUAD>(best, Min{}) + window;
    u32 places = 0;
#pragma unroll
    for (int place = 0; place < RUN; ++place) places |= u32(of_place[place] <= limit) << place;
    return {{tiles_of_run[0], tiles_of_run[1], tiles_of_run[2], tiles_of_run[3]}, places, best, limit};
  }
};

__device__ __forceinline__ void score_tile(Lowest (&rows)[2], const Fragment& products, const float* biases, int tile) {
  float of_run[2][RUNS];
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; ++i) {
    const int r = i / 2 % 2, seen = i / 4 * 2 + i % 2, run = seen / RUN, place = seen % RUN;
    const float2 pair = *reinterpret_cast<const float2*>(biases + Fragment::column(i & ~1));
    const float score = fmaf(products[i], -rows[r].scale, i % 2 ? pair.y : pair.x);
    rows[r].of_place[place] = fminf(rows[r].of_place[place], score);
    of_run[r][run] = place ? fminf(of_run[r][run], score) : score;
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) rows[r].end_tile(of_run[r], tile);
}

// A job is one band of GROUPS * 64 rows against one slice of the centres; a block takes many. If
// HELD_TILES is not 0 it is the depth of a band, which then stays in shared memory for the whole job.
// Otherwise each stage brings its tile of the band along.
template <int GROUPS, int HELD_TILES>
__global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1)
scan(const char* row_tiles, const RowSizes* row_sizes, i64 bands, const char* centre_tiles, const float* biases,
     const CentreSizes* centre_sizes, i64 tiles, i64 slice_tiles, i64 dim, bool inner_product, double window_share,
     Nomination* nominations) {
  constexpr int CONSUMERS = GROUPS * WARPGROUP, BAND_ROWS = GROUPS * WARPGROUP_ROWS;
  constexpr int BAND_TILE_BYTES = BAND_ROWS * ROW_BYTES;
  constexpr int HELD_BYTES = HELD_TILES * BAND_TILE_BYTES, BROUGHT_BYTES = HELD_TILES ? 0 : BAND_TILE_BYTES;
  constexpr int STAGE_BYTES = TILE_BYTES + BROUGHT_BYTES + ALIGNMENT;  // the biases come last
  // Where there is room, the next job's band loads during this one.
  constexpr int HELD_BANDS = 2 * HELD_BYTES + 6 * STAGE_BYTES < MAX_SHARED ? 2 : 1;
  constexpr int RING_START = HELD_BANDS * HELD_BYTES + ALIGNMENT;
  constexpr int STAGES = stages_in(MAX_SHARED - RING_START, STAGE_BYTES);
  static_assert(STAGES >= 2, "a consumer holds two stages");
  // Warpgroups take turns on the tensor cores, so that one multiplies while the others score.
  constexpr bool TAKE_TURNS = ARCH == 90 && GROUPS > 1 && HELD_TILES > 0 && STAGES > HELD_TILES;

  Pipeline<HELD_BYTES, HELD_BANDS, CONSUMERS> held(dynamic_shared());
  Pipeline<STAGE_BYTES, STAGES, CONSUMERS> ring(dynamic_shared() + RING_START);
  const int k_tiles = HELD_TILES ? HELD_TILES : ceil_div<int>(dim, TILE_K);
  const int slices = ceil_div<int>(tiles, slice_tiles), jobs = bands * slices;

  if (threadIdx.x >= CONSUMERS) {
    if (!ring.is_loader()) return;
    for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
      const char* band = row_tiles + i64(job / slices) * k_tiles * BAND_TILE_BYTES;
      if constexpr (HELD_TILES > 0) {
        held.copy(held.begin_fill(HELD_BYTES), band, HELD_BYTES);
        held.end_fill();
      }
      const i64 first_tile = job % slices * slice_tiles;
      for (i64 tile = first_tile; tile < min(tiles, first_tile + slice_tiles); ++tile)
        for (int k = 0; k < k_tiles; ++k) {
          const bool last = k == k_tiles - 1;
          const u32 stage = ring.begin_fill(TILE_BYTES + BROUGHT_BYTES + last * BIAS_BYTES);
          ring.copy(stage, centre_tiles + (tile * k_tiles + k) * TILE_BYTES, TILE_BYTES);
          if constexpr (!HELD_TILES) ring.copy(stage + TILE_BYTES, band + i64(k) * BAND_TILE_BYTES, BAND_TILE_BYTES);
          if (last) ring.copy(stage + TILE_BYTES + BROUGHT_BYTES, biases + tile * TILE_ROWS, BIAS_BYTES);
          ring.end_fill();
        }
    }
    return;
  }

  const int group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that it is uniform
  const int own_turn = 1 + group, next_turn = 1 + (group + 1) % GROUPS;
  if (TAKE_TURNS && group == GROUPS - 1) signal_threads(next_turn, 2 * WARPGROUP);
  for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
    const int slice = job % slices, tile_count = min(slice_tiles, tiles - slice * slice_tiles);
    const i64 first_row = i64(job / slices) * BAND_ROWS + group * WARPGROUP_ROWS;
    Lowest rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      rows[r].start(row_sizes[first_row + Fragment::row(2 * r)], *centre_sizes, dim, inner_product, window_share);

    const u32 band = HELD_TILES ? held.acquire() : 0;
    for (int tile = 0; tile < tile_count; ++tile) {
      Fragment products;
      u32 stage;
      if (TAKE_TURNS) sync_threads(own_turn, 2 * WARPGROUP);
#pragma unroll(HELD_TILES ? HELD_TILES : 1)
      for (int k = 0; k < k_tiles; ++k) {
        stage = ring.acquire();
        const u32 band_tile = HELD_TILES ? band + k * BAND_TILE_BYTES : stage + TILE_BYTES;
        begin_products();
        multiply_tile(products, band_tile + group * WARPGROUP_ROWS * ROW_BYTES, stage, k > 0);
        commit_products();
        if (TAKE_TURNS && k == k_tiles - 1) signal_threads(next_turn, 2 * WARPGROUP);
        wait_products<1>(products);
        if (k > 0) ring.release();
      }
      wait_products(products);
      score_tile(rows, products, ring.template pointer<float>(stage + TILE_BYTES + BROUGHT_BYTES), tile);
      ring.release();
    }
    if (HELD_TILES) held.release();
#pragma unroll
    for (int r = 0; r < 2; ++r)
      nominations[((first_row + Fragment::row(2 * r)) * slices + slice) * QUAD + lane() % QUAD] = rows[r].nominate();
  }
  if (TAKE_TURNS && group == 0) sync_threads(own_turn, 2 * WARPGROUP);  // takes the turn that is left over
}

// What "nearest" minimises, summed by an octet.
__device__ double exact_cost(Matrix x, i64 row, Matrix centres, i64 centre, bool inner_product) {
  double cost = 0;
#pragma unroll 2
  for (int column = Matrix::first_column(); column < x.dim; column += TILE_K) {
    float a[CHUNK_VALUES], b[CHUNK_VALUES];
    x.load(a, row, column);
    centres.load(b, centre, column);
#pragma unroll
    for (int j = 0; j < CHUNK_VALUES; ++j) {
      const double left = a[j], right = b[j];
      cost = inner_product ? fma(-left, right, cost) : fma(left - right, left - right, cost);
    }
  }
  return warp_reduce<OCTET>(cost, Sum{});
}

// The whole warp settles one row: each octet goes through the nominees of one of the quad's threads.
__device__ int settle(Matrix x, i64 row, Matrix centres, i64 k, bool inner_product, const Nomination* nominations,
                      i64 slices, i64 slice_tiles, float limit) {
  const int octet = lane() / OCTET;
  double best = infinity();
  int winner = 0;
  for (i64 slice = 0; slice < slices; ++slice) {
    const Nomination& nomination = nominations[(row * slices + slice) * QUAD + octet];
#pragma unroll 1
    for (int run = 0; run < RUNS; ++run) {
      u32 tiles = nomination.best <= limit ? nomination.tiles_of_run[run] : 0, places = nomination.places;
      while (__any_sync(ALL_LANES, tiles)) {
        const i64 centre = tiles ? first_nominee(slice * slice_tiles, tiles, run, places, octet) : k;
        const double cost = exact_cost(x, row, centres, min(centre, k - 1), inner_product);
        if (centre < k && (cost < best || (cost == best && centre < winner))) best = cost, winner = centre;
        places &= places - 1;
        if (!places) places = nomination.places, tiles &= tiles - 1;
      }
    }
  }
  return warp_reduce(best == warp_reduce(best, Min{}) ? winner : 0x7fffffff, Min{});
}

// A quad counts a row's nominees. With only one there is nothing to settle, and x is not read.
template <class = void>
__global__ void __launch_bounds__(128)
choose(const float* x, i64 rows, const float* centres, i64 k, i64 dim, bool inner_product,
       const Nomination* nominations, i64 slices, i64 slice_tiles, i64 row_lanes, int* labels) {
  const i64 row = min(grid_thread() >> (__ffs(row_lanes) - 1), rows - 1);
  const bool writes = grid_thread() == row * row_lanes;
  const Nomination* own = nominations + row * slices * QUAD + lane() % QUAD;
  float limit = infinity();
  for (i64 slice = 0; slice < slices; ++slice) limit = fminf(limit, own[slice * QUAD].limit);
  int nominees = 0, label = 0;
  for (i64 slice = 0; slice < slices; ++slice) {
    const Nomination nomination = own[slice * QUAD];
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const u32 tiles = nomination.tiles_of_run[run];
      if (!(tiles && nomination.best <= limit)) continue;
      nominees += __popc(tiles) * __popc(nomination.places);
      label = min(first_nominee(slice * slice_tiles, tiles, run, nomination.places, lane() % QUAD), k - 1);
    }
  }
  nominees = warp_reduce<QUAD>(nominees, Sum{});
  label = warp_reduce<QUAD>(label, Max{});

  for (u32 close = __ballot_sync(ALL_LANES, writes && nominees > 1); close; close &= close - 1) {
    const int owner = __ffs(close) - 1;
    const int winner = settle({x, dim}, __shfl_sync(ALL_LANES, row, owner), {centres, dim}, k, inner_product,
                              nominations, slices, slice_tiles, __shfl_sync(ALL_LANES, limit, owner));
    if (lane() == owner) label = winner;
  }
  if (writes) labels[row] = label;
}
