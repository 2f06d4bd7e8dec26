// Rounds vectors to float16 tiles, and finds the terms of scores.cuh, which bound the error that this can cause.
#include "matrix.cuh"
#include "scores.cuh"
#include "tiles.cuh"

// Chooses frame[0, dim), a centre, and frame[dim], a scale, from medians over 32 rows, which outliers cannot move.
template <class T, Metric METRIC>
__global__ void __launch_bounds__(1024) choose_frame(Matrix<T> rows, double* frame) {
  const auto nth_smallest = [](double value, int n) {
    int rank = 0;
    for (int other = 0; other < WARP; ++other) {
      const double theirs = __shfl_sync(ALL_LANES, value, other);
      rank += theirs < value || (theirs == value && other < lane());
    }
    return __shfl_sync(ALL_LANES, value, __ffs(__ballot_sync(ALL_LANES, rank == n) | 1u << 31) - 1);
  };
  __shared__ double reaches[WARP][WARP + 1];  // [sampled row][warp]: its largest value, in that warp's columns
  const T* row = rows.row((2 * lane() + 1) * rows.rows / (2 * WARP));
  double reach = 0;
  for (i64 column = threadIdx.x / WARP; column < rows.dim; column += WARP) {
    const double value = rows.at(row, column), centre = METRIC == L2 ? nth_smallest(value, WARP / 2) : 0;
    if (lane() == 0) frame[column] = centre;
    reach = fmax(reach, fabs(value - centre));
  }
  reaches[lane()][threadIdx.x / WARP] = reach;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  for (int warp = 0; warp < WARP; ++warp) reach = fmax(reach, reaches[lane()][warp]);
  const int at_centre = __popc(__ballot_sync(ALL_LANES, reach == 0));
  const double typical = nth_smallest(reach, (at_centre + WARP) / 2);
  // A typical row peaks near 16, mid-way through float16's range. The scale's square must fit float64.
  if (lane() == 0) frame[rows.dim] = METRIC == COSINE || typical == 0 ? 1 : fmin(fmax(16 / typical, 1e-140), 1e140);
}

constexpr int THREADS = 256;
constexpr float LARGEST_HALF = 65504, HALF_ROUNDING = 0x1p-11f;

// Eight lanes pack a row, and row r goes to position r * shuffle % rows. The grid covers whole tiles.
// `terms` takes a float2 (low and high bias) for each database row, or the QueryTerms of each query.
// `largest` is the largest distance that the result can hold. `copy`, if given, receives the rows in row-major order.
template <class T, Layout LAYOUT, Metric METRIC, bool IS_QUERY>
__global__ void __launch_bounds__(THREADS)
pack(Matrix<T> rows, const double* __restrict__ frame, i64 shuffle, double largest, char* __restrict__ tiles,
     void* terms, Quad<Wide<T>>* __restrict__ copy) {
  constexpr bool UNIT_LENGTH = METRIC == COSINE || (METRIC == INNER_PRODUCT && IS_QUERY);
  const i64 number = grid_thread() / ROW_CHUNKS;
  const int chunk = threadIdx.x % ROW_CHUNKS, dim = rows.dim, k_tiles = ceil_div(dim, TILE_K);
  const u32 position = number < rows.rows ? u64(number * shuffle) % u32(rows.rows) : number;
  const T* row = rows.row(min(number, rows.rows - 1));

  const double frame_scale = frame[dim];
  double scale = frame_scale, length_squared = 0;
  if constexpr (UNIT_LENGTH) {
    for (int column = 4 * chunk; column < dim; column += 4 * ROW_CHUNKS)
      for (const double value : rows.template quad<LAYOUT>(row, column).value) length_squared += value * value;
    length_squared = warp_reduce<ROW_CHUNKS>(length_squared, Sum());
    scale = length_squared == 0 ? 0 : rsqrt(length_squared);
  }

  float square = 0, error_square = 0;
  char* out = tiles + i64(position / TILE_ROWS) * k_tiles * TILE_BYTES + chunk_offset(position % TILE_ROWS, chunk);
#pragma unroll 2
  for (int tile = 0; tile < k_tiles; ++tile) {
    const int first = tile * TILE_K + chunk * CHUNK_VALUES;
    const Quad<Wide<T>> quads[2] = {rows.template quad<LAYOUT>(row, first), rows.template quad<LAYOUT>(row, first + 4)};
    float clamped[CHUNK_VALUES];
#pragma unroll
    for (int i = 0; i < CHUNK_VALUES; ++i) {
      const double centre = METRIC == L2 && first + i < dim ? frame[first + i] : 0;
      const float value = (quads[i / 4].value[i % 4] - centre) * scale;
      clamped[i] = fminf(fmaxf(value, -LARGEST_HALF), LARGEST_HALF);
      const float error = value - __half2float(__float2half_rn(clamped[i]));
      square += value * value, error_square += error * error;
    }
    *reinterpret_cast<uint4*>(out + i64(tile) * TILE_BYTES) = pack_chunk(clamped);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (copy && number < rows.rows && first + 4 * i < dim) copy[number * ceil_div(dim, 4) + first / 4 + i] = quads[i];
  }
  square = warp_reduce<ROW_CHUNKS>(square, Sum());
  error_square = warp_reduce<ROW_CHUNKS>(error_square, Sum());
  if (chunk != 0) return;

  const float summing = summing_error(dim), balance = HALF_ROUNDING / 2;
  float slack = METRIC == L2 ? 0.6f * (balance * square + error_square / balance) + summing * square
                             : 1.05f * (sqrtf(error_square) + (HALF_ROUNDING + summing) * sqrtf(square));
  slack += 1e-12f;  // for squares that underflow float32

  // Distances that might overflow, and NaN, must reach the exact kernel, which reports them.
  bool usable = slack < infinity();
  if (METRIC != COSINE) usable &= UNIT_LENGTH ? length_squared < largest / 8 : square < largest / 8 * scale * scale;
  if (IS_QUERY && UNIT_LENGTH) usable &= length_squared > 1e-280;  // else its length is lost to underflow
  const float half_square = usable && METRIC == L2 ? square / 2 : 0;
  if (!usable) slack = infinity();

  if constexpr (IS_QUERY) {
    const double factor = METRIC == L2 ? scale * scale / 2 : METRIC == COSINE ? 1 : scale * frame_scale;
    // The rows' slack already covers the rounding of a query of unit length.
    static_cast<QueryTerms*>(terms)[position] = {half_square, usable && UNIT_LENGTH ? 0 : slack, factor};
  } else {
    static_cast<float2*>(terms)[position] = {-slack - half_square, slack - half_square};
  }
}
