// Row-wise quantization. A block copies a tile of rows into shared memory, finds the range of each, encodes
// it, and copies the packed rows out. The arithmetic is that of cpu.py, operation for operation.
#include <cuda_bf16.h>

#include "format.cuh"
#include "tile.cuh"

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

// Each block takes one tile of whole rows.
template <class T, int BITS, class Scale, bool ALIGNED, int THREADS>
__global__ void __launch_bounds__(THREADS) quantize(Job job, T* x, u8* out, bool* refused) {
  extern __shared__ uint4 buffer[];
  const Team team(job.log_lanes);
  const u32 tile_rows = THREADS >> team.log_lanes, bytes = code_bytes<BITS>(job.columns);
  const i64 first_row = i64(blockIdx.x) * tile_rows;
  const int height = min(job.rows - first_row, i64(tile_rows));
  const Tile<T, THREADS> values(buffer, job.values(x).from(first_row, 0), height, job.columns);
  const Tile<u8, THREADS> packed(values.end(), job.packed(out).from(first_row, 0), height, bytes + 2 * sizeof(Scale));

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

// Each block takes one wide row. Shared memory holds as much of it as fits, and the codes leave PIECE columns at a
// time. A row of several spans is measured backwards, so that its first need not be read again.
template <class T, int BITS, class Scale, bool ALIGNED, int THREADS, int PIECE>
__global__ void __launch_bounds__(THREADS) quantize_wide(Job job, T* x, u8* out, bool* refused) {
  extern __shared__ uint4 buffer[];
  const Team team(__ffs(THREADS) - 1);
  const auto span_from = [&](i64 column) {
    return Tile<T, THREADS>(buffer, job.values(x).from(blockIdx.x, column), 1, min(job.columns - column, job.span));
  };

  Range range = Range::empty();
  for (i64 column = (job.spans - 1) * job.span; column >= 0; column -= job.span) {
    const auto values = span_from(column);
    values.load(team);
    measure_row<ALIGNED>(team, values.shared, values.width, range);
    __syncthreads();
  }

  const Encoder<BITS, Scale> encode(across_team(range, team));
  for (i64 column = 0; column < job.columns; column += job.span) {
    const auto values = span_from(column);
    if (column > 0) values.load(team);
    for (int start = 0; start < values.width; start += PIECE) {
      const int width = min(values.width - start, PIECE), bytes = code_bytes<BITS>(width);
      const bool ends_row = column + start + width == job.columns;
      const Tile<u8, THREADS> packed(values.end(), job.packed(out).from(blockIdx.x, (column + start) * BITS / 8), 1,
                                     bytes + ends_row * 2 * sizeof(Scale));
      encode_row<ALIGNED>(team, values.shared + start, width, encode, packed.shared);
      if (ends_row && team.lane == 0) encode.end_row(packed.shared + bytes, refused);
      packed.store(team);
      __syncthreads();
    }
  }
}
