// Scales and splits both operands into tiles, in one pass. Strides, offsets and edges end here.
#include "split.cuh"

constexpr int THREADS = 256, STRIP_ROWS = 16, THREAD_VALUES = STRIP_ROWS * SPAN / THREADS;
constexpr int WARP_ROWS = STRIP_ROWS * WARP / THREADS, LANE_CHUNKS = SPAN / CHUNK_VALUES / WARP;
using Strip = float[STRIP_ROWS][SPAN + 4];  // padded, so that a column does not lie in one bank

// Moves a strip from global to shared memory by way of registers, with a warp's lanes along the shorter stride.
template <bool ALONG_K>
struct StripLoader {
  static constexpr int LINE = ALONG_K ? THREADS : STRIP_ROWS, LINES_PER_ROW = SPAN / THREADS;
  const int own_row = ALONG_K ? 0 : threadIdx.x % LINE, own_k = ALONG_K ? threadIdx.x : threadIdx.x / LINE;
  float values[THREAD_VALUES];

  __device__ static constexpr int row(int i) { return ALONG_K ? i / LINES_PER_ROW : 0; }
  __device__ static constexpr int k(int i) { return ALONG_K ? i % LINES_PER_ROW * THREADS : i * (THREADS / LINE); }

  __device__ __forceinline__ void fetch(const Operand<float>& x, i64 top, i64 k_begin, i64 k_end) {
    const int rows_left = min(x.rows - top, i64(STRIP_ROWS)) - own_row, k_left = int(k_end - k_begin) - own_k;
    const float* from = x.at(top + own_row, k_begin + own_k);
#pragma unroll
    for (int i = 0; i < THREAD_VALUES; ++i) {
      values[i] = row(i) < rows_left && k(i) < k_left ? __ldg(from) : 0;
      from += (row(i + 1) - row(i)) * x.row_stride + (k(i + 1) - k(i)) * x.k_stride;
    }
  }

  __device__ __forceinline__ void deliver(Strip& strip) const {
#pragma unroll
    for (int i = 0; i < THREAD_VALUES; ++i) strip[own_row + row(i)][own_k + k(i)] = values[i];
  }
};

// A warp packs one row of one span, of which `k_left` values exist. Returns the scale that undoes the packing.
__device__ __forceinline__ float pack_row(const float* values, int k_left, char* pairs, int row, Tally& tally) {
  float4 chunks[LANE_CHUNKS][2];
  float peak = 0;
#pragma unroll
  for (int i = 0; i < 2 * LANE_CHUNKS; ++i) {
    const float4 x = chunks[i / 2][i % 2] = reinterpret_cast<const float4*>(values)[(i / 2 * WARP + lane()) * 2 + i % 2];
    peak = fmaxf(fmaxf(fmaxf(peak, fabsf(x.x)), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w)));
  }
  peak = warp_reduce(peak, Max());
  tally.peak = fmaxf(tally.peak, peak);
  const Scale scale(peak);
#pragma unroll
  for (int i = 0; i < LANE_CHUNKS; ++i) {
    const int chunk = i * WARP + lane(), tile = chunk / ROW_CHUNKS;
    if (tile * TILE_K >= k_left) break;
    const float2* x = reinterpret_cast<const float2*>(chunks[i]);
    uint4 high, low;
    tally.split(x[0], scale, high.x, low.x);
    tally.split(x[1], scale, high.y, low.y);
    tally.split(x[2], scale, high.z, low.z);
    tally.split(x[3], scale, high.w, low.w);
    char* to = pairs + tile * PAIR_BYTES + chunk_offset(row, chunk % ROW_CHUNKS);
    *reinterpret_cast<uint4*>(to) = high;
    *reinterpret_cast<uint4*>(to + TILE_BYTES) = low;
  }
  return scale.up;
}

template <bool ALONG_K>
__device__ __forceinline__ void pack_strip(const Operand<float>& x, i64 top, i64 packed_top, int split, i64 k_begin,
                                           i64 k_end, const Packed& packed, Strip& strip) {
  const int first = threadIdx.x / WARP * WARP_ROWS;
  float* scales = packed.first_scales(split) + packed_top + first;
  Tally tallies[WARP_ROWS];
  StripLoader<ALONG_K> loader;
  loader.fetch(x, top, k_begin, k_end);
  for (i64 k = k_begin; k < k_end; k += SPAN, scales += packed.rows) {
    loader.deliver(strip);
    __syncthreads();
    if (k + SPAN < k_end) loader.fetch(x, top, k + SPAN, k_end);
#pragma unroll
    for (int r = 0; r < WARP_ROWS; ++r) {
      const int row = packed_top % TILE_ROWS + first + r;
      const float scale = pack_row(strip[first + r], k_end - k, packed.pair(packed_top, k), row, tallies[r]);
      if (lane() == 0) scales[r] = scale;
    }
    __syncthreads();
  }
#pragma unroll
  for (int r = 0; r < WARP_ROWS; ++r) {
    const Profile profile = tallies[r].profile<WARP>();
    if (lane() == 0) packed.profiles[split * packed.rows + packed_top + first + r] = profile;
  }
}

// One block for each strip of packed rows in each split. Padding rows stay unwritten: no result that is kept reads them.
__global__ void __launch_bounds__(THREADS, 3) pack(const Problem<float> p, const Packed packed) {
  __shared__ alignas(16) Strip strip;
  const int strips = packed.rows / STRIP_ROWS, split = blockIdx.x / strips;
  const i64 packed_top = i64(blockIdx.x % strips) * STRIP_ROWS;
  const bool in_a = packed_top < packed.first_b_row;
  const Operand<float> x = in_a ? p.a : p.b;
  const i64 top = in_a ? packed_top : packed_top - packed.first_b_row;
  const i64 k_begin = split * p.k_per_split, k_end = min(p.k, k_begin + p.k_per_split);
  if (top >= x.rows) return;
  if (llabs(x.k_stride) <= llabs(x.row_stride)) pack_strip<true>(x, top, packed_top, split, k_begin, k_end, packed, strip);
  else pack_strip<false>(x, top, packed_top, split, k_begin, k_end, packed, strip);
}
