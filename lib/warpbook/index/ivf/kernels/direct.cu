// Scans for lists that few queries visit. Their bounds are the scores themselves. `splits` blocks share each visit.
#include "codecs.cuh"

// Writes the least score of every group. A warp calls it for the rows of one page.
__device__ inline void write_bound(const Scan& scan, float* bounds, i64 position, bool present, float score) {
  float least = present ? fminf(score, infinity()) : no_row();
  for (int step = 1; step < scan.group; step *= 2) least = fminf(least, __shfl_xor_sync(ALL_LANES, least, step));
  if ((position & scan.group - 1) == 0) bounds[position >> __ffs(scan.group) - 1] = least;
}

constexpr int SCORED_ROWS = 64;  // by a block at a time: so few that the centres alone spread over half a card

template <class Codec>
__global__ void __launch_bounds__(SCORED_ROWS) score_rows(const Scan scan, i64 splits) {
  const u32 visit = blockIdx.x / u32(splits), query = visit / u32(scan.nprobe);
  const i64 list = scan.list_of(visit), size = scan.slots.sizes[list];
  float* bounds = scan.bounds + i64(scan.start_of(query, visit)) * (PAGE / u32(scan.group));
  for (i64 position = blockIdx.x % u32(splits) * SCORED_ROWS + threadIdx.x; position / PAGE < pages_for(size);
       position += splits * SCORED_ROWS) {
    const i64 slot = scan.slot_at(list, position);
    const bool present = position < size && !scan.hides(slot);
    const float score = present ? Codec::score(Row<Codec>(scan.codes, slot, list), scan.query(query)) : 0;
    write_bound(scan, bounds, position, present, score);
  }
}

constexpr int THREADS = 256, ROWS_EACH = 8;  // a thread for each codeword, and enough rows to pay for the tables
constexpr int TABLES = 32;                   // slices whose tables fit in static shared memory at once

// Product codes, by a table of every codeword's share.
template <int DSUB, int NBITS>
__global__ void __launch_bounds__(THREADS) look_up(const Scan scan, i64 splits) {
  using Codec = Product<DSUB, NBITS>;
  __shared__ float tables[TABLES][1 << NBITS];
  const u32 visit = blockIdx.x / u32(splits), query = visit / u32(scan.nprobe);
  const i64 list = scan.list_of(visit), size = scan.slots.sizes[list];
  const float *vector = scan.query(query), *origin = scan.codes.origin(list);
  float* bounds = scan.bounds + i64(scan.start_of(query, visit)) * (PAGE / u32(scan.group));
  const int m = scan.codes.dim / DSUB;

  for (i64 first = blockIdx.x % u32(splits) * THREADS * ROWS_EACH; first < size; first += splits * THREADS * ROWS_EACH) {
    float scores[ROWS_EACH] = {};
    for (int slab = 0; slab < m; slab += TABLES) {
      const int subs = min(TABLES, m - slab);
      __syncthreads();
      if (threadIdx.x < 1 << NBITS) {
#pragma unroll 8
        for (int sub = 0; sub < subs; ++sub) tables[sub][threadIdx.x] = Codec::share(scan.codes, vector, origin, slab + sub, threadIdx.x);
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < ROWS_EACH; ++i) {
        const i64 position = first + i * THREADS + threadIdx.x;
        if (position >= size) break;
        const Row<Codec> row(scan.codes, scan.slot_at(list, position), list);
#pragma unroll 8
        for (int sub = 0; sub < subs; ++sub) scores[i] += tables[sub][Codec::code(row, slab + sub)];
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS_EACH; ++i) {
      const i64 position = first + i * THREADS + threadIdx.x;
      if (position / PAGE >= pages_for(size)) break;
      const bool present = position < size && !(scan.hidden && scan.hidden[scan.slot_at(list, position)]);
      write_bound(scan, bounds, position, present, scores[i]);
    }
  }
}
