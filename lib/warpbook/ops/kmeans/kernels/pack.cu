// Rounds rows and centres into float16 tiles, and measures what the rounding lost. An octet packs a vector.
// Kernels are templates so that each is compiled only when it is asked for.
#include "packed.cuh"

constexpr int THREADS = 256;
constexpr u32 INFINITY_BITS = 0x7f800000, LAST_KEY = 0xffffffff;

// Float16 loses least near the origin. A warp finds one column of a better origin: the median of 32 rows,
// which no outlier can move.
template <class = void>
__global__ void __launch_bounds__(THREADS) find_origin(Matrix<float> x, float* origin) {
  const i64 column = grid_thread() / WARP;
  if (column >= x.dim) return;
  float value = x.at(x.row(spread(x.rows)), column);
  if (!(fabsf(value) < 0x1p100f)) value = 0;  // so that subtracting it never overflows
  int rank = 0;
  for (int other = 0; other < WARP; ++other) {
    const float rival = __shfl_sync(ALL_LANES, value, other);
    rank += rival < value || (rival == value && other < lane());
  }
  if (rank == WARP / 2) origin[column] = value;
}

// One column of a direction that no data is likely to be orthogonal to: a hash, between -1 and 1.
__device__ float direction(u32 column) { return int(scrambled(column)) * 0x1p-31f; }

// A row of a matrix, less an origin. The last row stands in for those beyond it.
template <Layout LAYOUT>
struct Vector {
  const Matrix<float>& matrix;
  const float *values, *origin;

  __device__ Vector(const Matrix<float>& matrix, i64 row, const float* origin = nullptr)
      : matrix(matrix), values(matrix.row(min(row, matrix.rows - 1))), origin(origin) {}

  __device__ void load(float (&chunk)[CHUNK_VALUES], int column) const {
    float offsets[CHUNK_VALUES] = {};
    load_chunk<LAYOUT>(chunk, matrix, values, column);
    if (origin) load_chunk<LAYOUT>(offsets, {origin, 1, matrix.dim, 0, 1}, origin, column);
#pragma unroll
    for (int j = 0; j < CHUNK_VALUES; ++j) chunk[j] -= offsets[j];
  }

  // Combines term(value, column) over the vector, starting from zero.
  template <class Term, class Combine>
  __device__ auto reduce(Term term, Combine combine) const {
    decltype(term(0.f, 0)) result = 0;
#pragma unroll 2
    for (int column = first_column(); column < matrix.dim; column += TILE_K) {
      float chunk[CHUNK_VALUES];
      load(chunk, column);
#pragma unroll
      for (int j = 0; j < CHUNK_VALUES; ++j) result = combine(result, term(chunk[j], column + j));
    }
    return warp_reduce<OCTET>(result, combine);
  }

  // The largest magnitude as float bits, which order as integers with infinity and NaN last.
  __device__ u32 peak() const {
    return reduce([](float value, int) { return __float_as_uint(value) & 0x7fffffff; }, Max{});
  }

  __device__ double square() const { return reduce([](float value, int) { return double(value) * value; }, Sum{}); }

  // Its position along the direction, as bits that order as the positions do.
  __device__ u32 key() const {
    const u32 bits = __float_as_uint(reduce([](float value, int column) { return value * direction(column); }, Sum{}));
    return bits >> 31 ? ~bits : bits | 1u << 31;
  }

  // Into tiles that are `height` rows tall. A vector that is not `usable` is stored as zeros.
  __device__ Rounding<__half> store(char* tiles, i64 slot, int height, int shift, bool usable) const {
    const int k_tiles = ceil_div<int>(matrix.dim, TILE_K), in_tile = u32(slot) % height;
    char* to = tiles + (slot - in_tile) * k_tiles * ROW_BYTES + chunk_offset(in_tile, lane() % OCTET);
    const float scale = __int_as_float((127 + shift) << 23);
    Rounding<__half> rounding;
    for (int k = 0; k < k_tiles; ++k) {
      float chunk[CHUNK_VALUES] = {};
      if (usable) load(chunk, k * TILE_K + first_column());
#pragma unroll
      for (float& value : chunk) value *= scale;
      *reinterpret_cast<uint4*>(to + i64(k) * height * ROW_BYTES) = rounding.pack(chunk);
    }
    rounding.join();
    return rounding;
  }
};

// The grid covers whole bands.
template <Layout LAYOUT>
__global__ void __launch_bounds__(THREADS) pack_rows(const PackedRows rows) {
  const i64 number = grid_thread() / OCTET;
  const Vector<LAYOUT> row(rows.values, number, rows.origin);
  const u32 peak = row.peak();
  const bool finite = peak < INFINITY_BITS, zero = peak == 0 && !rows.origin;
  const Sizes sizes = row.store(rows.tiles, number, rows.band_rows, shift_for(peak), finite).sizes(rows.values.dim);
  if (lane() % OCTET == 0) rows.sizes[number] = {sizes, shift_for(peak), !finite || zero};
  if (!finite && rows.bad) *rows.bad = 1;
}

template <class Bits>
__device__ void raise_to(Bits* most, Bits bits) {
  bits = block_reduce<THREADS>(bits, Max{});
  if (threadIdx.x == 0) atomicMax(most, bits);
}

// Finds the centres' sort keys and their largest magnitude, which packing needs. The grid covers whole tiles.
template <Layout LAYOUT>
__global__ void __launch_bounds__(THREADS) survey_centres(const PackedCentres centres) {
  const i64 id = grid_thread() / OCTET;
  const Vector<LAYOUT> centre(centres.values, id, centres.origin);
  const u32 peak = centre.peak(), key = centre.key();
  const bool usable = peak < INFINITY_BITS && id < centres.values.rows;
  if (lane() % OCTET == 0) centres.keys[id] = usable ? min(key, LAST_KEY - 1) : LAST_KEY;
  raise_to(&centres.sizes->peak, usable ? peak : 0);
  if (centres.inner_product) {
    const u64 square = __double_as_longlong(Vector<LAYOUT>(centres.values, id).square());
    raise_to(&centres.sizes->longest_square, usable ? square : 0);
  }
}

struct Rank {
  int slot;
  int same_key;  // the last earlier centre with the same key, or -1
};

// Sorts by counting. That compares all pairs, but training scans at least as many, and it needs no further launch.
__device__ Rank rank_of(int id, const u32* keys, int count) {
  const u32 own = keys[id];
  Rank rank = {0, -1};
#pragma unroll 4
  for (int first = 4 * (lane() % OCTET); first < count; first += 4 * OCTET) {
    const Quad<u32> others = *reinterpret_cast<const Quad<u32>*>(keys + first);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const bool same_key = others.value[j] == own && first + j < id;
      rank.slot += others.value[j] < own || same_key;
      if (same_key) rank.same_key = first + j;
    }
  }
  return {warp_reduce<OCTET>(rank.slot, Sum{}), warp_reduce<OCTET>(rank.same_key, Max{})};
}

// Of equal centres only the first can win, so the others are left out: they would tie with it for every row.
__device__ bool repeats(const Matrix<float>& centres, int id, int same_key) {
  int differs = same_key < 0;
  if (!differs)
    for (int column = lane() % OCTET; column < centres.dim; column += OCTET)
      differs |= centres.at(centres.row(id), column) != centres.at(centres.row(same_key), column);
  return !warp_reduce<OCTET>(differs, Max{});
}

template <Layout LAYOUT>
__global__ void __launch_bounds__(THREADS) pack_centres(const PackedCentres centres) {
  const int id = grid_thread() / OCTET;
  const bool listed = centres.keys[id] != LAST_KEY;
  const auto [slot, same_key] = rank_of(id, centres.keys, centres.tile_count * TILE_ROWS);
  const bool usable = !repeats(centres.values, id, listed ? same_key : -1) && listed;
  const Vector<LAYOUT> centre(centres.values, id, centres.origin);
  const auto rounding = centre.store(centres.tiles, slot, TILE_ROWS, shift_for(centres.sizes->peak), usable);
  float bias = rounding.square / 2, lift = 0;
  if (centres.inner_product) {
    bias = 0;
    lift = __longlong_as_double(centres.sizes->longest_square) - Vector<LAYOUT>(centres.values, id).square();
  }
  if (lane() % OCTET == 0) {
    centres.ids[slot] = usable ? id : -1;
    centres.biases[slot] = usable ? bias : infinity();
    centres.lifts[slot] = usable ? lift : infinity();
  }
  const Sizes sizes = rounding.sizes(centres.values.dim);
  raise_to(&centres.sizes->longest, __float_as_uint(sizes.length));
  raise_to(&centres.sizes->inverted_shortest, usable ? ~__float_as_uint(sizes.length) : 0);
  raise_to(&centres.sizes->largest_error, __float_as_uint(sizes.error));
}
