// The scan of product codes for few queries, by a table of every codeword's share. It stands in for `score_rows`.
#include "../../ivf/kernels/index.cuh"

constexpr int THREADS = 256, ROWS_EACH = 8;  // a thread for each codeword, and enough rows to pay for the tables
constexpr int TABLES = 32;                   // slices whose tables fit in static shared memory at once

template <int DSUB, int NBITS>
__global__ void __launch_bounds__(THREADS) score_by_tables(const Scan scan, i64 splits) {
  using Codec = ProductCodes<DSUB, NBITS>;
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
