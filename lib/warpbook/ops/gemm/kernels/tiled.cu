// Float32 products from three float16 ones: low x high, high x low and high x high.
#include "guard.cuh"
#include "pipeline.cuh"
#include "terms.cuh"

constexpr int CONSUMERS = 2 * WARPGROUP;

// Adds one span's sum to `total`, with its scales undone. Each lane holds two pairs of columns' scales for its warp.
__device__ __forceinline__ void add_span(Fragment& total, const Fragment& sum, const float (&of_row)[2], const float2 (&held)[2]) {
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; i += 4) {
    const int holder = i % WARP + lane() % 4;
    const float of_column[2] = {__shfl_sync(ALL_LANES, held[i / WARP].x, holder),
                                __shfl_sync(ALL_LANES, held[i / WARP].y, holder)};
#pragma unroll
    for (int j = 0; j < 4; ++j) total[i + j] += sum[i + j] * (of_row[j / 2] * of_column[j % 2]);
  }
}

// Calls act(i, pointer) for this thread's results that lie inside C, WIDTH adjacent ones at a time.
template <int WIDTH, class Act>
__device__ __forceinline__ void for_each_inside(const Problem<float>& p, int split, i64 top, i64 left, Act act) {
  const i64 row = top + Fragment::row(0), column = left + Fragment::column(0);
  const int rows = min(p.a.rows - row, i64(TILE_ROWS)), columns = min(p.b.rows - column, i64(TILE_ROWS));
  float* const corner = p.output(split, row, column);
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; i += WIDTH) {
    const int down = i / 2 % 2 * 8, across = i / 4 * 8 + i % 2;
    if (down < rows && across < columns)
      act(i, corner + down * p.c_row_stride + across * (WIDTH == 1 ? p.c_column_stride : 1));
  }
}

// Stores a warpgroup's results, whose corner is at (top, left) in C.
__device__ __forceinline__ void store_results(const Problem<float>& p, int split, i64 top, i64 left, Fragment& sums) {
  const float alpha = p.alpha, beta = p.beta;
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; ++i) sums[i] *= alpha;
  if (beta != 0) {  // all reads come before any use, or each would wait for the last
    Fragment old = {};
    for_each_inside<1>(p, split, top, left, [&](int i, float* place) { old[i] = *place; });
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i) sums[i] += beta * old[i];
  }
  if (p.c_column_stride == 1 && (u64(p.c) / sizeof(float) | p.c_row_stride | p.b.rows) % 2 == 0)
    for_each_inside<2>(p, split, top, left,
                       [&](int i, float* place) { *reinterpret_cast<float2*>(place) = {sums[i], sums[i + 1]}; });
  else
    for_each_inside<1>(p, split, top, left, [&](int i, float* place) { *place = sums[i]; });
}

// A warpgroup's half of one share.
template <class Ring>
__device__ __forceinline__ void multiply_share(const Problem<float>& p, const Packed& packed, const Share& share,
                                               Ring& ring) {
  const i64 top = i64(share.tile_m) * TILE_ROWS + threadIdx.x / WARPGROUP * WARPGROUP_ROWS;
  const i64 left = i64(share.tile_n) * TILE_ROWS, b_row = packed.first_b_row + left;
  const i64 own_rows[2] = {top + Fragment::row(0), top + Fragment::row(2)};
  const Profile* profiles = packed.profiles + share.split * packed.rows;
  prefetch_line(profiles + b_row + 4 * lane());
  prefetch_line(profiles + top + Fragment::row(lane() % 4));

  const float* scales = packed.first_scales(share.split);
  const int tiles = ceil_div<int>(share.k_end - share.k_begin, TILE_K);
  Fragment total = {};
  for (int first = 0; first < tiles; first += SPAN_TILES, scales += packed.rows) {
    const float2* pairs = reinterpret_cast<const float2*>(scales + b_row) + lane();  // asked for now, used after the span
    const float2 of_columns[2] = {__ldg(pairs), __ldg(pairs + WARP)};
    const float of_row[2] = {__ldg(scales + own_rows[0]), __ldg(scales + own_rows[1])};
    Fragment sum = {};
#pragma unroll 1
    for (int tile = min(tiles - first, SPAN_TILES); tile > 0; --tile) add_stage(ring, sum);
    add_span(total, sum, of_row, of_columns);
  }

  const Guard guard = {p, share, top, left, {profiles[own_rows[0]], profiles[own_rows[1]]}, profiles + b_row};
  if (__builtin_expect(guard.trusts_at_a_glance(total), true) || guard.mend(total))
    store_results(p, share.split, top, left, total);
  else
    guard.redo_all();
}

// Each block stays on its multiprocessor and takes one share after another.
__global__ void __launch_bounds__(CONSUMERS + WARPGROUP, 1)
multiply_tiles(const Problem<float> p, const Packed packed, i64 shares) {
  constexpr int STAGE_BYTES = 2 * PAIR_BYTES;
  Pipeline<STAGE_BYTES, stages_in(MAX_SHARED, STAGE_BYTES), CONSUMERS> ring(dynamic_shared());
  if (threadIdx.x >= CONSUMERS) {
    lower_registers<24>();
    if (!ring.is_loader()) return;
    for (u32 index = blockIdx.x; index < shares; index += gridDim.x) {
      const Share share = p.share<TILE_ROWS, TILE_ROWS>(index);
      const char* a = packed.pair(i64(share.tile_m) * TILE_ROWS, share.k_begin);
      const char* b = packed.pair(packed.first_b_row + i64(share.tile_n) * TILE_ROWS, share.k_begin);
      for (int k = share.k_end - share.k_begin; k > 0; k -= TILE_K, a += PAIR_BYTES, b += PAIR_BYTES) {
        const u32 stage = ring.begin_fill(STAGE_BYTES);
        ring.copy(stage, b, PAIR_BYTES);
        ring.copy(stage + PAIR_BYTES, a, PAIR_BYTES);
        ring.end_fill();
      }
    }
  } else {
    raise_registers<240>();
    for (u32 index = blockIdx.x; index < shares; index += gridDim.x)
      multiply_share(p, packed, p.share<TILE_ROWS, TILE_ROWS>(index), ring);
  }
}
