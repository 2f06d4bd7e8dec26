// Finds each row's candidates, by a float16 product whose result never leaves registers.
//
// Tracking an index would cost more than the multiply leaves time for. Taking the lowest score of each run and of each
// place is two instructions a score, and a centre can only have scored near the best if both of those did.
#include "candidates.cuh"
#include "pipeline.cuh"

constexpr int BIAS_BYTES = TILE_ROWS * sizeof(float), ALIGNMENT = 1024;

// A job is one band of rows against one slice of the centres. Turing has no room for two stages of a taller band.
constexpr int GROUPS = ARCH == 75 ? 1 : 3, CONSUMERS = GROUPS * WARPGROUP;
constexpr int BAND_ROWS = GROUPS * WARPGROUP_ROWS, BAND_TILE_BYTES = BAND_ROWS * ROW_BYTES;

// The deepest band that can stay in shared memory, with three stages beside it. Turing's barriers serve only one ring.
constexpr int MAX_HELD_TILES =
    ARCH == 75 ? 0 : (MAX_SHARED - 3 * (TILE_BYTES + ALIGNMENT) - 2 * ALIGNMENT) / BAND_TILE_BYTES;

// The lowest scores that a thread has seen for one row.
struct LowestScores {
  float scale;   // from the row's units to the centres'
  float window;  // how far above the best score the nearest centre's can lie
  float best, of_place[PLACES];
  u32 tiles_of_run[TILE_RUNS];

  __device__ void start(const Assignment& args, i64 number) {
    const RowSizes own = args.rows.sizes[number];
    const CentreSizes& centres = *args.centres.sizes;
    const bool inner_product = args.centres.inner_product;
    const int dim = args.rows.values.dim, shift = inner_product ? 0 : shift_for(centres.peak) - own.shift;
    scale = ldexpf(1, min(shift, 60));  // Beyond this scores overflow, and every centre is a candidate.
    const Sizes row = {own.scaled.length * scale, own.scaled.error * scale};
    // A centre beyond `reach` is farther than the shortest one, so an outlier widens no window.
    float reach = __uint_as_float(centres.longest);
    if (!inner_product) reach = fminf(reach, 2 * row.length + __uint_as_float(~centres.inverted_shortest));
    const float worst_error = 0x1.01p-11f * reach + 0x1p-25f * sqrtf(dim);  // of normal and of subnormal halves
    const Sizes centre = {reach, fminf(__uint_as_float(centres.largest_error), worst_error)};
    const float bias_slack = inner_product ? 0 : summing_error(dim / OCTET) * reach * reach / 2;
    window = 2.02f * args.window_share * (product_slack<__half>(row, centre, dim) + bias_slack) + 0x1p-40f;
    if (shift > 60) window = infinity();
    if (own.needs_no_search) window = -infinity();
    best = infinity();
#pragma unroll
    for (u32& tiles : tiles_of_run) tiles = 0;
#pragma unroll
    for (float& score : of_place) score = infinity();
  }

  __device__ void end_tile(const float (&of_run)[TILE_RUNS], int tile) {
    const float lowest = fminf(fminf(of_run[0], of_run[1]), fminf(of_run[2], of_run[3]));
    const u32 kept = lowest + window < best ? 0 : ~0u;
    best = fminf(best, lowest);
#pragma unroll
    for (int run = 0; run < TILE_RUNS; ++run)
      tiles_of_run[run] = tiles_of_run[run] & kept | (of_run[run] <= best + window ? 1u << tile : 0);
  }

  __device__ Candidates candidates() const {
    const float limit = warp_reduce<QUAD>(best, Min{}) + window;
    u32 places = 0;
#pragma unroll
    for (int place = 0; place < PLACES; ++place) places |= u32(of_place[place] <= limit) << place;
    return {{tiles_of_run[0], tiles_of_run[1], tiles_of_run[2], tiles_of_run[3]}, places, best, limit};
  }
};

__device__ __forceinline__ void score_tile(LowestScores (&rows)[2], const Fragment& products, const float* biases,
                                           int tile) {
  float of_run[2][TILE_RUNS];
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; ++i) {
    const int r = i / 2 % 2, seen = i / 4 * 2 + i % 2, run = seen / PLACES, place = seen % PLACES;
    const float2 pair = *reinterpret_cast<const float2*>(biases + Fragment::column(i & ~1));
    const float score = fmaf(products[i], -rows[r].scale, i % 2 ? pair.y : pair.x);
    rows[r].of_place[place] = fminf(rows[r].of_place[place], score);
    of_run[r][run] = place ? fminf(of_run[r][run], score) : score;
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) rows[r].end_tile(of_run[r], tile);
}

// A block takes many jobs. If HELD_TILES is not 0 it is the depth of a band, which then stays in shared memory for
// the whole job. Otherwise each stage brings its tile of the band along.
template <int HELD_TILES>
__global__ void __launch_bounds__(CONSUMERS + WARPGROUP, 1) scan(const Assignment args) {
  constexpr int HELD_BYTES = HELD_TILES * BAND_TILE_BYTES, BROUGHT_BYTES = HELD_TILES ? 0 : BAND_TILE_BYTES;
  constexpr int STAGE_BYTES = TILE_BYTES + BROUGHT_BYTES + ALIGNMENT;  // the biases come last
  // Where there is room, the next job's band loads during this one.
  constexpr int HELD_BANDS = 2 * HELD_BYTES + 6 * STAGE_BYTES < MAX_SHARED ? 2 : 1;
  constexpr int RING_START = HELD_BANDS * HELD_BYTES + ALIGNMENT;
  constexpr int STAGES = stages_in(MAX_SHARED - RING_START, STAGE_BYTES);
  constexpr int TURN = ARCH == 90 && HELD_TILES < STAGES ? HELD_TILES : 0;
  using Ring = Pipeline<STAGE_BYTES, STAGES, CONSUMERS, 2>;

  Pipeline<HELD_BYTES, HELD_BANDS, CONSUMERS, 1> held(dynamic_shared());
  Ring ring(dynamic_shared() + RING_START);
  const int k_tiles = HELD_TILES ? HELD_TILES : ceil_div<int>(args.rows.values.dim, TILE_K);
  const int tiles = args.centres.tile_count, slices = args.slices, slice_tiles = args.slice_tiles;
  const int jobs = args.bands * slices;

  if (threadIdx.x >= CONSUMERS) {
    if (!ring.is_loader()) return;
    for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
      const char* band = args.rows.tiles + i64(job / slices) * k_tiles * BAND_TILE_BYTES;
      if constexpr (HELD_TILES > 0) {
        held.copy(held.begin_fill(HELD_BYTES), band, HELD_BYTES);
        held.end_fill();
      }
      const int first_tile = job % slices * slice_tiles;
      for (i64 tile = first_tile; tile < min(tiles, first_tile + slice_tiles); ++tile)
        for (int k = 0; k < k_tiles; ++k) {
          const bool last = k == k_tiles - 1;
          const u32 stage = ring.begin_fill(TILE_BYTES + BROUGHT_BYTES + last * BIAS_BYTES);
          ring.copy(stage, args.centres.tiles + (tile * k_tiles + k) * TILE_BYTES, TILE_BYTES);
          if constexpr (!HELD_TILES) ring.copy(stage + TILE_BYTES, band + i64(k) * BAND_TILE_BYTES, BAND_TILE_BYTES);
          if (last) ring.copy(stage + TILE_BYTES + BROUGHT_BYTES, args.centres.biases + tile * TILE_ROWS, BIAS_BYTES);
          ring.end_fill();
        }
    }
    return;
  }

  const int group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that it is uniform
  const Turns<Ring, TURN> turns(group);
  for (int job = blockIdx.x; job < jobs; job += gridDim.x) {
    const int slice = job % slices, tile_count = min(slice_tiles, tiles - slice * slice_tiles);
    const i64 first_row = i64(job / slices) * BAND_ROWS + group * WARPGROUP_ROWS;
    LowestScores rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) rows[r].start(args, first_row + Fragment::row(2 * r));

    const u32 band = HELD_TILES ? held.acquire() : 0;
    for (int tile = 0; tile < tile_count; ++tile) {
      Fragment products;
      u32 stage;
      turns.wait();
#pragma unroll(HELD_TILES ? HELD_TILES : 1)
      for (int k = 0; k < k_tiles; ++k) {
        stage = ring.acquire();
        const u32 band_tile = HELD_TILES ? band + k * BAND_TILE_BYTES : stage + TILE_BYTES;
        begin_products();
        multiply_tile(products, band_tile + group * WARPGROUP_ROWS * ROW_BYTES, stage, k > 0);
        commit_products();
        turns.pass_after(k);
        wait_products<1>(products);
        if (k > 0) ring.release();
      }
      wait_products(products);
      score_tile(rows, products, shared_pointer<float>(stage + TILE_BYTES + BROUGHT_BYTES), tile);
      ring.release();
    }
    if (HELD_TILES) held.release();
#pragma unroll
    for (int r = 0; r < 2; ++r)
      args.candidates_of(first_row + Fragment::row(2 * r), slice, lane() % QUAD) = rows[r].candidates();
  }
  turns.finish();
}
