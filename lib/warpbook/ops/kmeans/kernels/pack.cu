// Rounds rows and centres into float16 tiles, and measures what the rounding lost. An octet packs a row.
// Kernels are templates so that each is compiled only when it is asked for.
#include "nearest.cuh"

constexpr int THREADS = 256;
constexpr u32 INFINITY_BITS = 0x7f800000;

// Float16 loses least near the origin. A warp finds one column of a new one: the median of 32 rows,
// which no outlier can move.
template <class = void>
__global__ void __launch_bounds__(THREADS) find_origin(const float* x, i64 rows, i64 dim, float* origin) {
  const i64 column = grid_thread() / WARP;
  if (column >= dim) return;
  float value = x[lane() * rows / WARP * dim + column];
  if (!(fabsf(value) < 0x1p100f)) value = 0;  // so that subtracting it never overflows
  int rank = 0;
  for (int other = 0; other < WARP; ++other) {
    const float rival = __shfl_sync(ALL_LANES, value, other);
    rank += rival < value || (rival == value && other < lane());
  }
  if (rank == WARP / 2) origin[column] = value;
}

struct MovedRow {
  Matrix matrix;
  const float* origin;  // or null
  i64 row;

  __device__ void load(float (&chunk)[CHUNK_VALUES], int column) const {
    float offsets[CHUNK_VALUES] = {};
    matrix.load(chunk, row, column);
    if (origin) Matrix{origin, matrix.dim}.load(offsets, 0, column);
#pragma unroll
    for (int j = 0; j < CHUNK_VALUES; ++j) chunk[j] -= offsets[j];
  }

  // The largest magnitude as float bits, which order as integers with infinity and NaN last.
  __device__ u32 peak() const {
    u32 peak = 0;
#pragma unroll 2
    for (int column = Matrix::first_column(); column < matrix.dim; column += TILE_K) {
      float chunk[CHUNK_VALUES];
      load(chunk, column);
#pragma unroll
      for (const float value : chunk) peak = max(peak, __float_as_uint(value) & 0x7fffffff);
    }
    return warp_reduce<OCTET>(peak, Max{});
  }

  // Tiles are `height` rows tall, and those of the same rows follow each other. Returns the squares of
  // the row's norm and of its rounding error. A row that is not `usable` is stored as zeros.
  __device__ float2 store(char* tiles, i64 place, int height, int shift, bool usable) const {
    const int k_tiles = ceil_div<int>(matrix.dim, TILE_K), in_tile = u32(place) % height;
    char* to = tiles + (place - in_tile) * k_tiles * ROW_BYTES + chunk_offset(in_tile, lane() % OCTET);
    const float scale = __int_as_float((127 + shift) << 23);
    float norm = 0, rounding = 0;
    for (int k = 0; k < k_tiles; ++k) {
      float chunk[CHUNK_VALUES] = {};
      if (usable) load(chunk, k * TILE_K + Matrix::first_column());
#pragma unroll
      for (float& value : chunk) value *= scale;
      const uint4 packed = pack_chunk(chunk);
      *reinterpret_cast<uint4*>(to + i64(k) * height * ROW_BYTES) = packed;
#pragma unroll
      for (int j = 0; j < CHUNK_VALUES; ++j) {
        const float lost = chunk[j] - __half2float(reinterpret_cast<const __half*>(&packed)[j]);
        norm = fmaf(chunk[j], chunk[j], norm);
        rounding = fmaf(lost, lost, rounding);
      }
    }
    return {warp_reduce<OCTET>(norm, Sum{}), warp_reduce<OCTET>(rounding, Sum{})};
  }
};

// The grid covers whole tiles. The last row fills the rest of its tile.
template <class = void>
__global__ void __launch_bounds__(THREADS)
pack_rows(const float* x, i64 rows, i64 dim, const float* origin, i64 height, char* tiles, RowSizes* sizes, int* bad) {
  const i64 place = grid_thread() / OCTET;
  const MovedRow row = {{x, dim}, origin, min(place, rows - 1)};
  const u32 peak = row.peak();
  const bool finite = peak < INFINITY_BITS;
  const float2 squares = row.store(tiles, place, height, shift_for(peak), finite);
  if (lane() % OCTET == 0) sizes[place] = {sqrtf(squares.x), sqrtf(squares.y), shift_for(peak), finite};
  if (!finite && bad) *bad = 1;
}

__device__ void raise_to(u32* most, u32 bits) {
  bits = block_reduce<THREADS>(bits, Max{});
  if (threadIdx.x == 0) atomicMax(most, bits);
}

template <class = void>
__global__ void __launch_bounds__(THREADS)
measure_centres(const float* centres, i64 k, i64 dim, const float* origin, CentreSizes* sizes) {
  const u32 peak = MovedRow{{centres, dim}, origin, min(grid_thread() / OCTET, k - 1)}.peak();
  raise_to(&sizes->peak, peak < INFINITY_BITS ? peak : 0);
}

// A centre's score is its bias less its product with the row. Padding has an infinite bias.
template <class = void>
__global__ void __launch_bounds__(THREADS)
pack_centres(const float* centres, i64 k, i64 dim, const float* origin, bool inner_product, char* tiles,
             float* biases, CentreSizes* sizes) {
  const i64 place = grid_thread() / OCTET;
  const MovedRow centre = {{centres, dim}, origin, min(place, k - 1)};
  const bool usable = centre.peak() < INFINITY_BITS && place < k;
  const float2 squares = centre.store(tiles, place, TILE_ROWS, shift_for(sizes->peak), usable);
  if (lane() % OCTET == 0) biases[place] = !usable ? infinity() : inner_product ? 0 : squares.x / 2;
  const u32 norm = __float_as_uint(sqrtf(squares.x));
  raise_to(&sizes->largest_norm, norm);
  raise_to(&sizes->inverted_smallest_norm, usable ? ~norm : 0);
  raise_to(&sizes->largest_rounding, __float_as_uint(sqrtf(squares.y)));
}
