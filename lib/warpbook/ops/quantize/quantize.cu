// Row-wise quantization. A block copies a tile of rows into shared memory, finds the range of each, encodes
// it, and copies the packed rows out. The arithmetic is that of cpu.py, operation for operation.
#include <cuda_bf16.h>

#include "format.cuh"
#include "tile.cuh"

#if ARCH >= 90
#define IN_CLUSTERS_OF(blocks) __cluster_dims__(blocks, 1, 1)
#else
#define IN_CLUSTERS_OF(blocks)
#endif

// The least and greatest of some values. A NaN among them, which fmaxf would drop, stays in `high`.
struct Range {
  float low, high;

  static __device__ Range empty() { return {infinity(), -infinity()}; }

  __device__ void include(float value) { include({value, value}); }

  __device__ void include(Range other) {
    low = fminf(low, other.low);
#if ARCH >= 80
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(high) : "f"(other.high));
#else
    high = other.high > high || isnan(other.high) ? other.high : high;
#endif
  }
};

// Gives each run of `lanes` threads in a warp the range of them all.
__device__ Range across_lanes(Range range, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2)
    range.include({__shfl_xor_sync(ALL_LANES, range.low, distance), __shfl_xor_sync(ALL_LANES, range.high, distance)});
  return range;
}

__device__ Range across_team(Range range, Team team) {
  range = across_lanes(range, min(team.lanes, WARP));
  if (team.lanes <= WARP) return range;
  __shared__ Range of_warp[32];
  if (team.lane % WARP == 0) of_warp[threadIdx.x / WARP] = range;
  __syncthreads();
  const int warps = team.lanes / WARP;
  return across_lanes(of_warp[team.row * warps + (team.lane & (warps - 1))], warps);
}

template <int BLOCKS>
__device__ Range across_cluster(Range range) {
#if ARCH >= 90
  __shared__ Range of_block;
  if (threadIdx.x == 0) of_block = range;
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  range = across_lanes(*static_cast<Range*>(__cluster_map_shared_rank(&of_block, threadIdx.x % BLOCKS)), BLOCKS);
  __cluster_barrier_arrive();  // No block may exit while another still reads its shared memory.
  __cluster_barrier_wait();
#endif
  return range;
}

// How one row's values turn into codes.
template <int BITS, class Scale>
struct Encoder {
  static constexpr u32 TOP_CODE = (1 << BITS) - 1;
  Trailer<Scale> trailer;
  float bias, inverse;
  bool fits;

  __device__ explicit Encoder(Range range) {
    trailer.bias = Scale(range.low);
    bias = float(trailer.bias);
    const float extent = range.high - bias;
    trailer.scale = Scale(extent / TOP_CODE);
    if constexpr (sizeof(Scale) == 4) {
      inverse = TOP_CODE / (extent + 1e-8f);
    } else {
      if (float(trailer.scale) == 0) trailer.scale = Scale(1.0f);
      inverse = 1 / float(trailer.scale);
    }
    fits = isfinite(float(trailer.scale));  // A bias that is not finite spoils the scale too.
    if (!fits) trailer = trailer.not_a_number(), inverse = 0;
  }

  // The conversion rounds to even, and takes negative numbers and NaN to 0.
  __device__ u32 operator()(float value) const {
    return min(__float2uint_rn((value - bias) * inverse), TOP_CODE);
  }

  __device__ void end_row(u8* after_codes, bool* refused) const {
    memcpy(after_codes, &trailer, sizeof trailer);
    if (refused && !fits) *refused = true;
  }
};

template <bool ALIGNED, class T>
__device__ void measure_row(Team team, const T* values, int width, Range& range) {
  for_each_quad(team, width, [&](int quad) {
    const auto four = reinterpret_cast<const Quad<T, ALIGNED>*>(values)[quad];
    for (T value : four.at) range.include(float(value));
  });
  if constexpr (!ALIGNED)
    for (int i = 0; i < width % 4; i++) range.include(float(values[width - 1 - i]));
}

template <bool ALIGNED, class T, int BITS, class Scale>
__device__ void encode_row(Team team, const T* values, int width, Encoder<BITS, Scale> encode, u8* packed) {
  for_each_quad(team, width, [&](int quad) {
    const auto four = reinterpret_cast<const Quad<T, ALIGNED>*>(values)[quad];
    u32 codes = 0;
    for (int i = 0; i < 4; i++) codes += encode(float(four.at[i])) << i * BITS;
    write_codes<BITS, ALIGNED>(packed + quad * (BITS / 2), codes);
  });
  if (!ALIGNED && width % 4 && team.lane == 0) {
    u32 codes = 0;
    for (int i = 0; i < width % 4; i++) codes += encode(float(values[width / 4 * 4 + i])) << i * BITS;
    write_codes<BITS, false>(packed + width / 4 * (BITS / 2), codes);  // The trailer overwrites any excess.
  }
}

// Each block takes THREADS >> log_lanes whole rows.
template <class T, int BITS, class Scale, bool ALIGNED, int THREADS>
__global__ void __launch_bounds__(THREADS)
    quantize(T* x, i64 x_row_stride, i64 x_column_stride, u8* out, i64 out_row_stride, i64 out_byte_stride,
             i64 rows, i64 columns, bool* refused, i64 log_lanes) {
  extern __shared__ uint4 buffer[];
  const Team team(log_lanes);
  const u32 tile_rows = THREADS >> team.log_lanes, bytes = code_bytes<BITS>(columns);
  const i64 first_row = i64(blockIdx.x) * tile_rows;
  const int height = min(rows - first_row, i64(tile_rows));
  const Tile<T, THREADS> values(buffer, Matrix<T>{x, x_row_stride, x_column_stride}.from(first_row, 0), height, columns);
  const Tile<u8, THREADS> packed(values.end(), Matrix<u8>{out, out_row_stride, out_byte_stride}.from(first_row, 0),
                                 height, bytes + sizeof(Trailer<Scale>));

  values.load(team);
  Range range = Range::empty();
  if (team.row < height) measure_row<ALIGNED>(team, values.row(team), values.width, range);
  range = across_team(range, team);
  if (team.row < height) {
    const Encoder<BITS, Scale> encode(range);
    encode_row<ALIGNED>(team, values.row(team), values.width, encode, packed.row(team));
    if (team.lane == 0) encode.end_row(packed.row(team) + bytes, refused);
  }
  packed.store(team);
}

// A row too wide for one tile is cut into spans, which BLOCKS blocks take in turn. That is more than one only on
// Hopper, whose clusters let the whole row stay on the chip. A block with several spans reads all but its last
// twice: the second time backwards, while L2 is most likely to hold them still.
template <class T, int BITS, class Scale, bool ALIGNED, int THREADS, int BLOCKS>
__global__ void __launch_bounds__(THREADS) IN_CLUSTERS_OF(BLOCKS)
    quantize_wide(T* x, i64 x_row_stride, i64 x_column_stride, u8* out, i64 out_row_stride, i64 out_byte_stride,
                  i64 rows, i64 columns, bool* refused, i64 span) {
  extern __shared__ uint4 buffer[];
  const Team team(__ffs(THREADS) - 1);
  const i64 row = blockIdx.x / BLOCKS, step = BLOCKS * span;
  const auto values_from = [&](i64 column) {
    const Matrix<T> corner = Matrix<T>{x, x_row_stride, x_column_stride}.from(row, column);
    return Tile<T, THREADS>(buffer, corner, 1, min(columns - column, span));
  };

  Range range = Range::empty();
  i64 column = blockIdx.x % BLOCKS * span;
  for (;; column += step) {
    const auto values = values_from(column);
    values.load(team);
    measure_row<ALIGNED>(team, values.shared, values.width, range);
    if (column + step >= columns) break;
    __syncthreads();
  }

  const Encoder<BITS, Scale> encode(across_cluster<BLOCKS>(across_team(range, team)));
  for (;;) {
    const auto values = values_from(column);
    const bool ends_row = column + span >= columns;
    const int bytes = code_bytes<BITS>(values.width);
    const Matrix<u8> corner = Matrix<u8>{out, out_row_stride, out_byte_stride}.from(row, column * BITS / 8);
    const Tile<u8, THREADS> packed(values.end(), corner, 1, bytes + ends_row * sizeof(Trailer<Scale>));
    encode_row<ALIGNED>(team, values.shared, values.width, encode, packed.shared);
    if (ends_row && team.lane == 0) encode.end_row(packed.shared + bytes, refused);
    packed.store(team);
    if ((column -= step) < 0) break;
    __syncthreads();
    values_from(column).load(team);
  }
}
