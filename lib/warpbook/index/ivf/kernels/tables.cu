// Bounds by lookup table, for lists that few queries visit. A visit is one query probing one list.
#include "index.cuh"

constexpr int THREADS = 256, ROWS_EACH = 8;  // enough rows to pay for building the tables
constexpr int TABLES = 32;                   // sub-quantizers whose tables are in shared memory at once

// Writes the least score of every `group` consecutive rows. `splits` blocks share each visit.
template <int DSUB, int NBITS>
__global__ void __launch_bounds__(THREADS)
look_up(const Index index, const float* queries, const i64* probes, const i64* starts, i64 nprobe, i64 splits,
        i64 group, float* bounds) {
  __shared__ float tables[TABLES][1 << NBITS];
  const i64 visit = blockIdx.x / splits, query = visit / nprobe, list = probes[visit], size = index.sizes[list];
  const int* pages = index.directory + index.first_page[list];
  const float *vector = queries + query * index.dim, *origin = index.origins + list * index.dim;
  float* out = bounds + starts[visit + query] * (PAGE / group);

  for (i64 first = blockIdx.x % splits * THREADS * ROWS_EACH; first < size; first += splits * THREADS * ROWS_EACH) {
    float scores[ROWS_EACH] = {};
    for (int slab = 0; slab < index.m; slab += TABLES) {
      const int subs = min(TABLES, int(index.m) - slab);
      __syncthreads();
      if (threadIdx.x < 1 << NBITS) {
#pragma unroll 8
        for (int sub = 0; sub < subs; ++sub) tables[sub][threadIdx.x] = index.share<DSUB, NBITS>(vector, origin, slab + sub, threadIdx.x);
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < ROWS_EACH; ++i) {
        const i64 position = first + i * THREADS + threadIdx.x;
        if (position >= size) break;
        const u8* row = index.row(pages[position / PAGE], position % PAGE);
#pragma unroll 8
        for (int sub = 0; sub < subs; ++sub) scores[i] += tables[sub][code_of<NBITS>(row, slab + sub)];
      }
    }
#pragma unroll
    for (int i = 0; i < ROWS_EACH; ++i) {
      const i64 position = first + i * THREADS + threadIdx.x;
      if (position / PAGE >= pages_for(size)) break;
      float least = position < size ? fminf(scores[i], infinity()) : no_row();
      for (int step = 1; step < group; step *= 2) least = fminf(least, __shfl_xor_sync(ALL_LANES, least, step));
      if ((position & group - 1) == 0) out[position >> __ffs(group) - 1] = least;
    }
  }
}
