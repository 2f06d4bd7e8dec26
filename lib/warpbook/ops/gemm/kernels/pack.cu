// Splits B into tiles, and A too where that is not done as it is read. Their strides, offsets and edges end here.
#include "doubts.cuh"
#include "loader.cuh"
#include "split.cuh"

constexpr int WARPS = CONSUMERS / WARP, WARP_COLUMNS = 8;

// One step of a column. Rows and columns past the last repeat it, and so raise no new doubts.
__device__ __forceinline__ void load_run(float (&to)[STEP_K], const Operand<float>& x, i64 row, i64 k, i64 k_end) {
  const float* from = x.at(min(row, x.rows - 1), k);
  if (x.k_stride == 1 && u64(from) % sizeof(float4) == 0 && k + STEP_K <= k_end) load_fours(to, from);
  else load_ones(to, from, x.k_stride, max(min(k_end - k, i64(STEP_K)), 0ll));
}

// A lane's part of a tile of A. Inside the matrix no load has a branch before it, so all are in flight at once.
__device__ __forceinline__ void load_steps(Step::Values (&to)[STEPS], const Operand<float>& a, i64 row, i64 k, i64 k_end) {
  const bool in_fours = a.k_stride == 1 && (u64(a.data) / sizeof(float) | a.row_stride) % 4 == 0;
  const int left = min(k_end - k, i64(TILE_K));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float* from = a.at(min(row + 8 * half, a.rows - 1), k);
    if (in_fours && left >= TILE_K - STEP_K + 4) {
#pragma unroll
      for (int step = 0; step < STEPS; ++step) load_fours(to[step].at[half], from + step * STEP_K);
    } else {
#pragma unroll
      for (int step = 0; step < STEPS; ++step) load_ones(to[step].at[half], from + step * STEP_K * a.k_stride, a.k_stride, left - step * STEP_K);
    }
  }
}

// Combines over a row or column: four lanes in each of `warps` warps.
template <class Combine>
__device__ __forceinline__ float along_k(float value, int warps, Combine combine) {
  __shared__ float of_warp[WARPS][WARP / 4];
  value = warp_reduce<4>(value, combine);
  if (warps == 1) return value;
  __syncthreads();  // an earlier call may still be reading
  if (lane() % 4 == 0) of_warp[threadIdx.x / WARP][lane() / 4] = value;
  __syncthreads();
  const int first = threadIdx.x / WARP & -warps;
  value = of_warp[first][lane() / 4];
#pragma unroll 1
  for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warp[first + warp][lane() / 4]);
  return value;
}

// A warp does for one tile of k at a time what one of the consumers' warps would.
__device__ __forceinline__ void pack_rows(const float* data, const Shape& shape, const Packed& packed, u32 index) {
  const u32 warps = packed.a_warps;
  u32 warp = threadIdx.x / WARP;
  const int turn = Shape::pop_digit(warp, warps), own_warp = Shape::pop_digit(index, warps) * (WARPS / warps) + warp;
  const u32 tile_m = Shape::pop_digit(index, shape.tiles_m), split = Shape::pop_digit(index, shape.splits), slot = index;
  const Operand<float> a = {data + Packed::offset<&Axis::a>(shape, slot), shape.m, shape.a.row, shape.a.column};
  const i64 row = i64(tile_m) * TILE_ROWS + own_warp * 16 + lane() / 4;
  const i64 k_begin = split * shape.k_per_split, k_end = min(shape.k, k_begin + shape.k_per_split);
  PackedSteps* const tiles = packed.a_tile(shape, slot, tile_m, k_begin);

  float sums[2] = {}, squares[2] = {};
  for (int tile = turn; k_begin + tile * TILE_K < k_end; tile += warps) {
    Step::Values values[STEPS];
    load_steps(values, a, row, k_begin + tile * TILE_K + lane() % 4 * 4, k_end);
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i)
#pragma unroll
      for (const float x : values[i / 2].at[i % 2]) sums[i % 2] += fabsf(x), squares[i % 2] += x * x;
#pragma unroll
    for (int run = 0; run < RUNS; ++run) tiles[tile].put(run, own_warp * WARP + lane(), {{values[2 * run], values[2 * run + 1]}});
  }
  bool is_even = true;
#pragma unroll
  for (int i = 0; i < 2; ++i) is_even &= are_even(k_end - k_begin, along_k(sums[i], warps, Sum()), along_k(squares[i], warps, Sum()));
  is_even = __all_sync(ALL_LANES, is_even);
  if (turn == 0 && lane() == 0) tiles->is_even[own_warp] = is_even;
}

__device__ __forceinline__ float peak_of(const float (&values)[STEP_K]) {
  float peak = 0;
#pragma unroll
  for (const float x : values) peak = fmaxf(peak, fabsf(x));
  return peak;
}

// Stores a lane's two adjacent chunks of a row. Neighbours swap one, so that each store fills whole sectors of memory.
__device__ __forceinline__ void put_chunks(char* tile, int place, const uint4 (&chunks)[2]) {
  const bool is_odd = lane() % 2;
  const uint4 sent = is_odd ? chunks[0] : chunks[1];
  const auto swapped = [](u32 word) { return __shfl_xor_sync(ALL_LANES, word, 1); };
  const uint4 got = {swapped(sent.x), swapped(sent.y), swapped(sent.z), swapped(sent.w)};
  const int chunk = lane() % 4 / 2 * 4 + is_odd;
  *reinterpret_cast<uint4*>(tile + chunk_offset(place, chunk)) = is_odd ? got : chunks[0];
  *reinterpret_cast<uint4*>(tile + chunk_offset(place, chunk + 2)) = is_odd ? chunks[1] : got;
}

// Stores one step of a column in a pair of tiles, and returns how many of its values are tiny.
__device__ __forceinline__ int put_step(const float (&x)[STEP_K], Scale<false> scale, char* pair, int place, int columns) {
  uint4 high[2], low[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    split_pair(x[2 * i], x[2 * i + 1], scale.down, LOW_BOOST, high[i].x, low[i].x);
    split_pair(x[2 * i + 4], x[2 * i + 5], scale.down, LOW_BOOST, high[i].y, low[i].y);
    split_pair(x[2 * i + 8], x[2 * i + 9], scale.down, LOW_BOOST, high[i].z, low[i].z);
    split_pair(x[2 * i + 12], x[2 * i + 13], scale.down, LOW_BOOST, high[i].w, low[i].w);
  }
  put_chunks(pair, place, high), put_chunks(pair + columns * ROW_BYTES, place, low);
  int tiny = 0;
#pragma unroll
  for (const float value : x) tiny += magnitude_key(value) < scale.least_whole_key();
  return tiny;
}

// A warp takes a tile's depth of eight columns at a time, and a lane one step of that.
//
// A column's scale rests on its peak, which is not known until all of it has been read. So the scale is guessed from
// the first values, and only if a later one outgrows it does the block go round again.
__device__ __forceinline__ void pack_columns(const float* data, const Shape& shape, const Packed& packed, u32 index) {
  constexpr float HEADROOM = 8;  // spares all but heavy tails a second round, and costs 3 of the 27 bits of range
  const u32 warps = packed.b_warps, width = WARPS / warps * WARP_COLUMNS;
  u32 warp = threadIdx.x / WARP;
  const int own_k = Shape::pop_digit(warp, warps) * TILE_K + lane() % 4 * STEP_K;
  const u32 in_tile = Shape::pop_digit(index, packed.columns / width) * width + warp * WARP_COLUMNS + lane() / 4;
  const u32 tile_n = Shape::pop_digit(index, shape.tiles_n), split = Shape::pop_digit(index, shape.splits), slot = index;
  const i64 column = i64(tile_n) * packed.columns + in_tile;
  const Operand<float> b = {data + Packed::offset<&Axis::b>(shape, slot), shape.n, shape.b.row, shape.b.column};
  const i64 k_begin = split * shape.k_per_split, k_end = min(shape.k, k_begin + shape.k_per_split);
  const bool has_more = k_end - k_begin > warps * TILE_K;

  float next[STEP_K];
  load_run(next, b, column, k_begin + own_k, k_end);
  float peak = along_k(peak_of(next), warps, Max());
  Scale<false> scale(has_more ? fminf(peak * HEADROOM, 0x1p127f) : peak);
  int tiny;
  float length, squares;
  for (bool again = false;; again = true) {
    tiny = length = squares = 0;
    for (i64 k = k_begin + own_k; k - lane() % 4 * STEP_K < k_end; k += warps * TILE_K) {
      float now[STEP_K];
#pragma unroll
      for (int i = 0; i < STEP_K; ++i) {
        const float scaled = (now[i] = next[i]) * scale.down;
        length += fabsf(scaled), squares += scaled * scaled;
      }
      if (has_more) load_run(next, b, column, k + warps * TILE_K, k_end);
      peak = fmaxf(peak, peak_of(now));
      tiny += put_step(now, scale, packed.b_tile(shape, slot, tile_n, k), place_of(in_tile), packed.columns);
    }
    if (!has_more) break;
    peak = along_k(peak, warps, Max());
    if (again || !__syncthreads_or(peak * scale.down >= TOP)) break;
    scale = Scale<false>(peak);
    load_run(next, b, column, k_begin + own_k, k_end);
  }

  const float all_tiny = along_k(tiny, warps, Sum()), all_length = along_k(length, warps, Sum());
  const bool is_even = are_even(k_end - k_begin, all_length, along_k(squares, warps, Sum()));
  const TileStats<float> stats = {reinterpret_cast<float*>(packed.tile_stats(shape, slot, split, tile_n)), int(packed.columns)};
  if (own_k == 0) stats.put(in_tile, {scale.up / SUMS_LIFT, peak * scale.down, all_length, all_tiny, is_even});
}

// A's blocks come first, since they take longer.
__global__ void __launch_bounds__(CONSUMERS, 3)
pack(const Arguments<float> given, const Shape shape, const Packed packed, const Doubts doubts) {
  await_earlier_launches();
  doubts.clear(shape);
  if (blockIdx.x < packed.a_blocks) pack_rows(given.a, shape, packed, blockIdx.x);
  else pack_columns(given.b, shape, packed, blockIdx.x - packed.a_blocks);
}
