// Float32 products from three float16 ones: high x high, high x low and low x high.
#include "pipeline.cuh"
#include "split.cuh"
#include "wide.cuh"

constexpr int CONSUMERS = 2 * WARPGROUP, STAGE_BYTES = 2 * PAIR_BYTES, WARP_ROWS = 16;
using Ring = Pipeline<STAGE_BYTES, stages_in(MAX_SHARED, STAGE_BYTES), CONSUMERS>;

// One span's sum. Tensor cores truncate as they accumulate, so each tile's sum restarts and is added with rounding.
__device__ __forceinline__ void multiply_span(Ring& ring, int tiles, Fragment& sum) {
  sum = {};
  Fragment partial;
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const u32 stage = ring.acquire();
    const u32 a = stage + threadIdx.x / WARPGROUP * WARPGROUP_ROWS * ROW_BYTES, b = stage + PAIR_BYTES;
    begin_products();
    multiply_tile(partial, a + TILE_BYTES, b, false);  // small terms first
    multiply_tile(partial, a, b + TILE_BYTES, true);
    multiply_tile(partial, a, b, true);
    commit_products();
    wait_products(partial);
    ring.release();
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i) sum[i] += partial[i];
  }
}

__device__ __forceinline__ void multiply_share(Ring& ring, const Packed& packed, const Share& share, i64 a_row, i64 b_row,
                                               Fragment& total) {
  total = {};
  const float* scales = packed.first_scales(share.split);
  for (int tiles = ceil_div<int>(share.k_end - share.k_begin, TILE_K); tiles > 0; tiles -= SPAN_TILES) {
    // Asked for now and used after the span. Each lane keeps two pairs of columns for the whole warp.
    const float2* column_scales = reinterpret_cast<const float2*>(scales + b_row) + lane();
    const float2 held[2] = {__ldg(column_scales), __ldg(column_scales + WARP)};
    const float of_row[2] = {__ldg(scales + a_row + Fragment::row(0)), __ldg(scales + a_row + Fragment::row(2))};
    scales += packed.rows;
    Fragment sum;
    multiply_span(ring, min(tiles, SPAN_TILES), sum);
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; i += 4) {
      const int holder = i % WARP + lane() % 4;
      const float of_column[2] = {__shfl_sync(ALL_LANES, held[i / WARP].x, holder),
                                  __shfl_sync(ALL_LANES, held[i / WARP].y, holder)};
#pragma unroll
      for (int j = 0; j < 4; ++j) total[i + j] += sum[i + j] * (of_row[j / 2] * of_column[j % 2]);
    }
  }
}

// Redoes one result in float64, with the warp's lanes along k.
__device__ inline void redo_one(const Problem<float>& p, const Share& share, i64 row, i64 column) {
  double sum = 0;
#pragma unroll 16
  for (i64 k = share.k_begin + lane(); k < share.k_end; k += WARP)
    sum += double(__ldg(p.a.at(row, k))) * __ldg(p.b.at(column, k));
  sum = warp_reduce(sum, Sum());
  if (lane() == 0) p.store(share.split, row, column, sum);
}

// Redoes all of a warp's results in float64.
__device__ inline void redo_all(const Problem<float>& p, const Share& share, i64 top, i64 left) {
  constexpr int COLUMNS = 64;
#pragma unroll 1
  for (i64 first = left; first < min(left + TILE_ROWS, p.b.rows); first += COLUMNS) {
    WideBlock<float, WARP_ROWS, COLUMNS, STRIDED, STRIDED> block;
    block.accumulate<1, 1>(p, top, first, share.k_begin, share.k_end);
    block.store(p, share.split, top, first);
  }
}

// Bit i says that value i of this thread's Fragment lies inside C.
__device__ __forceinline__ u64 inside_mask(const Problem<float>& p, i64 top, i64 left) {
  const int columns = max(min(p.b.rows - left, i64(TILE_ROWS)) - Fragment::column(0), 0ll);
  const int groups = columns / 8, rest = columns % 8;  // a group is four values, of which two share a column
  const u64 of_columns = groups == 16 ? ~0ull : ((1ull << 4 * groups) - 1) | (rest > 1 ? 15ull : 5ull * rest) << 4 * groups;
  const u64 upper = top + Fragment::row(0) < p.a.rows ? 0x3333333333333333 : 0;
  const u64 lower = top + Fragment::row(2) < p.a.rows ? 0xCCCCCCCCCCCCCCCC : 0;
  return of_columns & (upper | lower);
}

// Bit i says that value i fails the guard.
__device__ __forceinline__ u64 doubt_mask(const Fragment& total, const Profile* rows, const Profile* columns, i64 k) {
  const Profile of_row[2] = {rows[Fragment::row(0)], rows[Fragment::row(2)]};
  u64 doubts = 0;
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; ++i)
    doubts |= u64(!trusted(total[i], of_row[i / 2 % 2], columns[Fragment::column(i)], k)) << i;
  return doubts;
}

__device__ __forceinline__ void store(const Problem<float>& p, float* corner, Fragment& total, u64 mask) {
  float* const rows[2] = {corner + Fragment::row(0) * p.c_row_stride, corner + Fragment::row(2) * p.c_row_stride};
  auto place = [&](int i) { return rows[i / 2 % 2] + Fragment::column(i) * p.c_column_stride; };
  const float alpha = p.alpha, beta = p.beta;
  // All reads come before any write, or each would wait for the last.
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; ++i) total[i] *= alpha;
  if (beta != 0) {
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i)
      if (mask >> i & 1) total[i] += beta * *place(i);
  }
  if (mask == ~0ull && p.c_column_stride == 1 && (u64(rows[0]) | u64(rows[1])) % sizeof(float2) == 0) {
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; i += 2)
      *reinterpret_cast<float2*>(rows[i / 2 % 2] + Fragment::column(i)) = {total[i], total[i + 1]};
  } else {
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i)
      if (mask >> i & 1) *place(i) = total[i];
  }
}

// Stores the results that the guard trusts, and redoes the others.
__device__ __forceinline__ void finish(const Problem<float>& p, const Share& share, i64 top, i64 left, Fragment& total,
                                       u64 doubts) {
  constexpr int MOST_SINGLES = 16;  // about as slow as redoing all of them together
  const u64 inside = inside_mask(p, top, left);
  doubts &= inside;
  if (warp_reduce(__popcll(doubts), Sum()) > MOST_SINGLES)
    return redo_all(p, share, top + threadIdx.x % WARPGROUP / WARP * WARP_ROWS, left);
  store(p, p.output(share.split, top, left), total, inside & ~doubts);
  while (const u32 lanes = __ballot_sync(ALL_LANES, doubts != 0)) {
    const int owner = __ffs(lanes) - 1, i = __ffsll(doubts) - 1;
    redo_one(p, share, top + __shfl_sync(ALL_LANES, Fragment::row(i), owner),
             left + __shfl_sync(ALL_LANES, Fragment::column(i), owner));
    if (lane() == owner) doubts &= doubts - 1;
  }
}

// Each block stays on its multiprocessor and takes every gridDim.x-th share, so loads run on under the stores.
__global__ void __launch_bounds__(Ring::THREADS, 1) multiply_tiles(const Problem<float> p, const Packed packed, i64 shares) {
  Ring ring(dynamic_shared());
  if (threadIdx.x >= CONSUMERS) {
    lower_registers<24>();
    if (!ring.is_loader()) return;
    for (u32 index = blockIdx.x; index < shares; index += gridDim.x) {
      const Share share = p.share<TILE_ROWS, TILE_ROWS>(index);
      const char* a = packed.pair(i64(share.tile_m) * TILE_ROWS, share.k_begin);
      const char* b = packed.pair(packed.first_b_row + i64(share.tile_n) * TILE_ROWS, share.k_begin);
      for (int k = share.k_end - share.k_begin; k > 0; k -= TILE_K, a += PAIR_BYTES, b += PAIR_BYTES) {
        const u32 stage = ring.begin_fill(STAGE_BYTES);
        ring.copy(stage, a, PAIR_BYTES);
        ring.copy(stage + PAIR_BYTES, b, PAIR_BYTES);
        ring.end_fill();
      }
    }
  } else {
    raise_registers<240>();
    for (u32 index = blockIdx.x; index < shares; index += gridDim.x) {
      const Share share = p.share<TILE_ROWS, TILE_ROWS>(index);
      const i64 top = i64(share.tile_m) * TILE_ROWS + threadIdx.x / WARPGROUP * WARPGROUP_ROWS;
      const i64 left = i64(share.tile_n) * TILE_ROWS;
      Fragment total;
      multiply_share(ring, packed, share, top, packed.first_b_row + left, total);
      const Profile* profiles = packed.profiles + share.split * packed.rows;
      const i64 k = share.k_end - share.k_begin;
      finish(p, share, top, left, total, doubt_mask(total, profiles + top, profiles + packed.first_b_row + left, k));
    }
  }
}
