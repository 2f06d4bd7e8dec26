// A row's candidates: the centres that may be its nearest. Three kernels narrow them down in turn.
//
//   scan    float16, on tensor cores, for every centre. Most rows are left with one candidate.
//   choose  float32 differences, for a row with a few.
//   settle  float32 differences in tiles, for rows with many; then float64 for near ties.
//
// No kernel tracks an index. A run is 32 consecutive slots, of which each lane of a quad sees 8, one at each place.
// A lane marks the runs and the places that came near its best score. Their crossings are its candidates.
#pragma once
#include "packed.cuh"

constexpr int QUAD = 4, PLACES = 8, RUN_SLOTS = QUAD * PLACES, TILE_RUNS = TILE_ROWS / RUN_SLOTS;
constexpr int MAX_SLICE_TILES = 32;  // a mask has one bit for each

// Where a place lies in its run, as Fragment::column lays them out.
__device__ inline int slot_in_run(int place, int quad_lane) { return place / 2 * 8 + quad_lane * 2 + place % 2; }

// One lane's candidates for one row, in one slice of the centres.
struct alignas(16) Candidates {
  u32 tiles_of_run[TILE_RUNS], places;
  float best, limit;  // No centre that scored above the limit is the row's nearest.

  // Unmarks a run, and returns its number in the slice; or -1 if none is left.
  __device__ int take_run() {
    int taken = -1;
#pragma unroll
    for (int run = 0; run < TILE_RUNS; ++run)
      if (u32& tiles = tiles_of_run[run]; taken < 0 && tiles) {
        taken = (__ffs(tiles) - 1) * TILE_RUNS + run;
        tiles &= tiles - 1;
      }
    return taken;
  }
};

// The one argument of all three stages.
struct Assignment {
  PackedRows rows;
  PackedCentres centres;
  Candidates* candidates;  // by row, slice and quad lane
  int* labels;
  int bands, slices, slice_tiles;
  int row_lanes;       // that `choose` gives each row
  int block_rows;      // that `settle` gives each block
  float window_share;  // of the scan's bound on its error; below 1, a near tie may go to the wrong centre

  __device__ Candidates& candidates_of(i64 row, int slice, int quad_lane) const {
    return candidates[(row * slices + slice) * QUAD + quad_lane];
  }
  __device__ int first_slot(int slice, int run) const { return slice * slice_tiles * TILE_ROWS + run * RUN_SLOTS; }

  __device__ float limit(i64 row) const {
    float lowest = infinity();
#pragma unroll 2
    for (int slice = 0; slice < slices; ++slice) lowest = fminf(lowest, candidates_of(row, slice, lane() % QUAD).limit);
    return lowest;
  }

  // A lane's candidates, or none if another lane or slice has beaten them.
  __device__ Candidates unbeaten(i64 row, int slice, int quad_lane, float limit) const {
    const Candidates own = candidates_of(row, slice, quad_lane);
    return own.best <= limit ? own : Candidates{};
  }
};

// Goes through the runs that one lane of a row's quad has marked, in all slices.
struct MarkedRuns {
  const Assignment& args;
  i64 row;
  int quad_lane;
  float limit;
  Candidates own = {};
  int slice = -1, run;  // which is -1 once none is left

  __device__ MarkedRuns(const Assignment& args, i64 row, int quad_lane, float limit)
    : args(args), row(row), quad_lane(quad_lane), limit(limit) { advance(); }

  __device__ void advance() {
    while ((run = own.take_run()) < 0 && slice + 1 < args.slices) own = args.unbeaten(row, ++slice, quad_lane, limit);
  }

  // Of the first of these places.
  __device__ int slot(u32 places) const { return args.first_slot(slice, run) + slot_in_run(__ffs(places) - 1, quad_lane); }
};

// What `choose` leaves in place of a label, for `settle`: a bucket, stored as its complement. Rows in one bucket have
// their candidates in the same part of the centres' order, and the last bucket takes the near ties.
constexpr int BUCKETS = 256, NEAR_TIES = BUCKETS - 1;

struct Or { __device__ u32 operator()(u32 a, u32 b) const { return a | b; } };

// A quad counts one row's candidates.
struct CandidateCount {
  float limit;
  int candidates = 0, runs = 0;
  int slot = -1;  // a candidate's

  __device__ CandidateCount(const Assignment& args, i64 row) : limit(args.limit(row)) {
#pragma unroll 2
    for (int slice = 0; slice < args.slices; ++slice) {
      Candidates own = args.unbeaten(row, slice, lane() % QUAD, limit);
#pragma unroll
      for (const u32 tiles : own.tiles_of_run) {
        candidates += __popc(tiles) * __popc(own.places);
        runs += __popc(warp_reduce<QUAD>(tiles, Or{}));
      }
      if (const int run = own.take_run(); run >= 0)
        slot = args.first_slot(slice, run) + slot_in_run(__ffs(own.places) - 1, lane() % QUAD);
    }
    candidates = warp_reduce<QUAD>(candidates, Sum{});
    slot = warp_reduce<QUAD>(slot, Max{});
  }

  // The label, if there is at most one candidate.
  __device__ int label(const Assignment& args) const { return slot < 0 ? 0 : max(0, args.centres.ids[slot]); }
};

// The float32 stages minimise |stretch * row - centre|^2 + lift. No term is negative, so the rounding error is small
// beside the sum, wherever the origin lies. For L2 the stretch is 1 and the lift 0. For inner products the lift is
// |longest centre|^2 - |centre|^2. Any positive stretch then works; the most accurate makes the row that long too.
struct RowCosts {
  float stretch = 1, floor = 0x1p-120f;  // the floor is for squares that underflow, and for float64's own errors

  RowCosts() = default;
  __device__ RowCosts(const Assignment& args, i64 row) {
    if (!args.centres.inner_product) return;
    const float square = __longlong_as_double(args.centres.sizes->longest_square);
    const RowSizes sizes = args.rows.sizes[row];
    stretch = fminf(fmaxf(ldexpf(sqrtf(square) / sizes.scaled.length, sizes.shift), 0x1p-100f), 0x1p100f);
    floor += square * 0x1p-50f * (args.rows.values.dim + 8);
  }

  __device__ float add(float cost, float value, float centre) const {
    const float difference = fmaf(stretch, value, -centre);
    return fmaf(difference, difference, cost);
  }

  // An upper bound on the nearest centre's cost, from the lowest of sums that took `steps` additions each.
  __device__ float limit(float best, int steps) const { return fmaf(best, 1 + (steps + 16) * 0x1.4p-23f, floor); }
};
