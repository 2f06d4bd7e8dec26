// Scales and splits both operands into tiles, in one pass. Strides, offsets and edges end here.
#include "loader.cuh"
#include "split.cuh"

constexpr int THREADS = 256, STRIP_ROWS = 16;
constexpr int WARP_ROWS = STRIP_ROWS * WARP / THREADS, LANE_CHUNKS = SPAN / CHUNK_VALUES / WARP;
using Strip = float[STRIP_ROWS][SPAN + 4];  // padded, so that a column does not lie in one bank

// A warp packs one row of one span, of which `k_left` values exist. Returns the scale that undoes the packing.
__device__ __forceinline__ float pack_row(const float* values, int k_left, char* pairs, int row, Tally& tally) {
  alignas(16) float2 own[LANE_CHUNKS * CHUNK_VALUES / 2];
#pragma unroll
  for (int i = 0; i < 2 * LANE_CHUNKS; ++i)
    reinterpret_cast<float4*>(own)[i] = reinterpret_cast<const float4*>(values)[(i / 2 * WARP + lane()) * 2 + i % 2];
  const Scale scale = tally.scale_for(own);
#pragma unroll
  for (int i = 0; i < LANE_CHUNKS; ++i) {
    const int chunk = i * WARP + lane(), tile = chunk / ROW_CHUNKS;
    if (tile * TILE_K >= k_left) break;
    const float2* x = own + i * CHUNK_VALUES / 2;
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

template <bool LANES_ALONG_K>
__device__ __forceinline__ void pack_strip(const Operand<float>& x, i64 top, i64 packed_top, int split, i64 k_begin,
                                           i64 k_end, const Packed& packed, Strip& strip) {
  const int first = threadIdx.x / WARP * WARP_ROWS;
  float* scales = packed.first_scales(split) + packed_top + first;
  Tally tallies[WARP_ROWS];
  using Loader = PatchLoader<float, STRIP_ROWS, SPAN, THREADS, LANES_ALONG_K>;
  float next[Loader::SIZE];  // a span waits in registers while the one before it is packed
  auto fetch = [&](int i, const float* from, bool exists) { next[i] = exists ? __ldg(from) : 0; };
  Loader::for_each(x, top, k_begin, k_end, fetch);
  for (i64 k = k_begin; k < k_end; k += SPAN, scales += packed.rows) {
#pragma unroll
    for (int i = 0; i < Loader::SIZE; ++i) strip[Loader::row(i)][Loader::k(i)] = next[i];
    __syncthreads();
    if (k + SPAN < k_end) Loader::for_each(x, top, k + SPAN, k_end, fetch);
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
    const Profile profile = tallies[r].profile();
    if (lane() == 0) packed.profiles[split * packed.rows + packed_top + first + r] = profile;
  }
}

// One block for each strip of packed rows in each split.
__global__ void __launch_bounds__(THREADS, 3) pack(const Problem<float> p, const Packed packed) {
  __shared__ alignas(16) Strip strip;
  const int strips = packed.rows / STRIP_ROWS, split = blockIdx.x / strips;
  const i64 packed_top = i64(blockIdx.x % strips) * STRIP_ROWS;
  const bool in_a = packed_top < packed.first_b_row;
  const Operand<float> x = in_a ? p.a : p.b;
  const i64 top = in_a ? packed_top : packed_top - packed.first_b_row;
  const i64 k_begin = split * p.k_per_split, k_end = min(p.k, k_begin + p.k_per_split);
  if (llabs(x.k_stride) <= llabs(x.row_stride)) pack_strip<true>(x, top, packed_top, split, k_begin, k_end, packed, strip);
  else pack_strip<false>(x, top, packed_top, split, k_begin, k_end, packed, strip);
}
