// Splits B into tiles, and A too where that is not done as it is read. Their strides, offsets and edges end here.
#include "split.cuh"

constexpr int WARPS = CONSUMERS / WARP, WARP_COLUMNS = 8;

// COUNT adjacent values of a row, with zeros from `k_end` on. Rows past the last repeat it, and so raise no new doubts.
template <int COUNT>
__device__ __forceinline__ void load_run(float (&to)[COUNT], const Operand<float>& x, i64 row, i64 k, i64 k_end) {
  const float* from = x.at(min(row, x.rows - 1), k);
  if (x.k_stride == 1 && u64(from) % sizeof(float4) == 0 && k + COUNT <= k_end) {
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
      const float4 four = __ldg(reinterpret_cast<const float4*>(from + i));
      to[i] = four.x, to[i + 1] = four.y, to[i + 2] = four.z, to[i + 3] = four.w;
    }
  } else {
    const int left = min(k_end - k, i64(COUNT));
#pragma unroll
    for (int i = 0; i < COUNT; ++i) to[i] = i < left ? __ldg(from + i * x.k_stride) : 0;
  }
}

// A block does for one tile of A what the consumers would.
__device__ __forceinline__ void pack_rows(const float* data, const Shape& shape, const Packed& packed, u32 index) {
  const i64 k = i64(Shape::take(index, packed.k_tiles)) * TILE_K;
  const u32 tile_m = Shape::take(index, shape.tiles_m), slot = index;
  const Operand<float> a = {data + Packed::offset<&Axis::a>(shape, slot), shape.m, shape.a.row, shape.a.column};
  const i64 row = i64(tile_m) * TILE_ROWS + threadIdx.x / WARP * 16 + lane() / 4;
  float values[STEPS][2][4];
#pragma unroll
  for (int i = 0; i < 2 * STEPS; ++i)
    load_run(values[i / 2][i % 2], a, row + i % 2 * 8, k + i / 2 * STEP_K + lane() % 4 * 4, shape.k);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) packed.a_tile(shape, slot, tile_m, k)->put(step, threadIdx.x, Step(values[step]));
}

// Combines over a column: four lanes in each of `warps` warps.
template <class Combine>
__device__ __forceinline__ float over_column(float value, int warps, Combine combine) {
  __shared__ float of_warp[WARPS][WARP_COLUMNS];
  value = warp_reduce<4>(value, combine);
  if (warps == 1) return value;
  __syncthreads();  // an earlier call may still be reading
  if (lane() % 4 == 0) of_warp[threadIdx.x / WARP][lane() / 4] = value;
  __syncthreads();
  const int first = threadIdx.x / WARP & -warps;
  value = of_warp[first][lane() / 4];
  for (int warp = 1; warp < warps; ++warp) value = combine(value, of_warp[first + warp][lane() / 4]);
  return value;
}

__device__ __forceinline__ float peak_of(const float (&values)[STEP_K]) {
  float peak = 0;
#pragma unroll
  for (const float x : values) peak = fmaxf(peak, fabsf(x));
  return peak;
}

// Stores one step of a column in a pair of tiles, and returns how many of its values are tiny.
__device__ __forceinline__ int put_step(const float (&x)[STEP_K], Scale scale, char* pair, int place, int columns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint4 high, low;
    split_pair(x[2 * half], x[2 * half + 1], scale.down, LOW_BOOST, high.x, low.x);
    split_pair(x[2 * half + 4], x[2 * half + 5], scale.down, LOW_BOOST, high.y, low.y);
    split_pair(x[2 * half + 8], x[2 * half + 9], scale.down, LOW_BOOST, high.z, low.z);
    split_pair(x[2 * half + 12], x[2 * half + 13], scale.down, LOW_BOOST, high.w, low.w);
    char* to = pair + chunk_offset(place, lane() % 4 * 2 + half);
    *reinterpret_cast<uint4*>(to) = high;
    *reinterpret_cast<uint4*>(to + columns * ROW_BYTES) = low;
  }
  int tiny = 0;
#pragma unroll
  for (const float value : x) tiny += smallness(value) < smallness(B_TINY * scale.up);
  return tiny;
}

// A warp takes a tile's depth of eight columns at a time, and a lane one step of that.
//
// A column's scale rests on its peak, which is not known until all of it has been read. So the scale is guessed from
// the first values, and only if a later one outgrows it does the block go round again.
__device__ __forceinline__ void pack_columns(const float* data, const Shape& shape, const Packed& packed, u32 index) {
  constexpr float HEADROOM = 8;  // spares all but heavy tails a second round, and costs 3 of the 27 bits of range
  const u32 warps = packed.warps_along, width = WARPS / warps * WARP_COLUMNS;
  u32 warp = threadIdx.x / WARP;
  const int own_k = Shape::take(warp, warps) * TILE_K + lane() % 4 * STEP_K;
  const u32 in_tile = Shape::take(index, packed.columns / width) * width + warp * WARP_COLUMNS + lane() / 4;
  const u32 tile_n = Shape::take(index, shape.tiles_n), split = Shape::take(index, shape.splits), slot = index;
  const i64 column = i64(tile_n) * packed.columns + in_tile;
  const Operand<float> b = {data + Packed::offset<&Axis::b>(shape, slot), shape.n, shape.b.row, shape.b.column};
  const i64 k_begin = split * shape.k_per_split, k_end = min(shape.k, k_begin + shape.k_per_split);
  const bool has_more = k_end - k_begin > warps * TILE_K;

  float next[STEP_K];
  load_run(next, b, column, k_begin + own_k, k_end);
  float peak = over_column(peak_of(next), warps, Max());
  Scale scale(has_more ? fminf(peak * HEADROOM, 0x1p127f) : peak);
  int tiny;
  float length;
  for (bool again = false;; again = true) {
    tiny = length = 0;
    for (i64 k = k_begin + own_k; k - lane() % 4 * STEP_K < k_end; k += warps * TILE_K) {
      float now[STEP_K];
#pragma unroll
      for (int i = 0; i < STEP_K; ++i) now[i] = next[i], length += fabsf(next[i]) * scale.down;
      if (has_more) load_run(next, b, column, k + warps * TILE_K, k_end);
      peak = fmaxf(peak, peak_of(now));
      tiny += put_step(now, scale, packed.b_tile(shape, slot, tile_n, k), place_of(in_tile), packed.columns);
    }
    if (!has_more) break;
    peak = over_column(peak, warps, Max());
    if (again || !__syncthreads_or(peak * scale.down >= TOP)) break;
    scale = Scale(peak);
    load_run(next, b, column, k_begin + own_k, k_end);
  }

  const float all_tiny = over_column(tiny, warps, Sum()), all_length = over_column(length, warps, Sum());
  if (own_k == 0) {
    const i64 at = packed.first_column(shape, slot, split, tile_n) + in_tile;
    packed.up[at] = scale.up, packed.profiles[at] = {scale.up, peak * scale.down, all_length, all_tiny};
  }
}

// B's blocks come first, since they take longer.
__global__ void __launch_bounds__(CONSUMERS, 4) pack(const Arguments<float> given, const Shape shape, const Packed packed) {
  if (blockIdx.x < packed.b_blocks) pack_columns(given.b, shape, packed, blockIdx.x);
  else pack_rows(given.a, shape, packed, blockIdx.x - packed.b_blocks);
}
