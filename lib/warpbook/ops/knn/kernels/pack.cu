// Rounds vectors to tiles of float16 or int8, or copies bits there, and finds the terms of search.cuh.
#include "search.cuh"

struct Packing {
  PackedRows packed;
  Matrix<char> queries;  // with the slots, those that will search the parts; the slots are null if that is not known
  const Slot* slots;
  double largest;  // distance that the result's type holds
  void* copy;      // if not null, receives the rows in row-major order, each padded to four values
};

// Among the lanes' values. NaN, which a later kernel reports, only must not break it.
__device__ inline double nth_smallest(double value, int n) {
  int rank = 0;
  for (int other = 0; other < WARP; ++other) {
    const double theirs = __shfl_sync(ALL_LANES, value, other);
    rank += theirs < value || (theirs == value && other < lane());
  }
  return __shfl_sync(ALL_LANES, value, __ffs(__ballot_sync(ALL_LANES, rank == n) | 1u << 31) - 1);
}

// The value at `share` of the way through the lanes' positive ones, or 0 if there are none.
__device__ inline double typical(double value, double share = 0.5) {
  const int zeros = __popc(__ballot_sync(ALL_LANES, value == 0));
  return nth_smallest(value, min(zeros + int((WARP - zeros) * share), WARP - 1));
}

// A lane's value from each warp. All instances of Sampled::reduce share the memory.
__device__ inline double& of_warp(int warp) {
  __shared__ double values[WARP][WARP];
  return values[warp][lane()];
}

// One of 32 vectors spread through a matrix. Each lane has its own, and the block's warps share out the columns.
template <class T>
struct Sampled {
  Matrix<T> matrix;
  const T* row;
  double stretch = 1;

  __device__ double at(i64 column) const { return matrix.at(row, column) * stretch; }

  template <class Combine, class Term>
  __device__ double reduce(Combine combine, Term term) const {
    double value = 0;
#pragma unroll 4
    for (i64 column = threadIdx.x / WARP; column < matrix.dim; column += WARP) value = combine(value, term(column));
    __syncthreads();
    of_warp(threadIdx.x / WARP) = value;
    __syncthreads();
    value = 0;
    for (int warp = 0; warp < WARP; ++warp) value = combine(value, of_warp(warp));
    return value;
  }

  __device__ double length() const { return sqrt(reduce(Sum(), [&](i64 i) { return at(i) * at(i); })); }
  __device__ void stretch_to(double wanted) {
    const double own = length();
    stretch = own > 0 ? wanted / own : 0;
  }

  // For int8 one vector in ten is clipped a little. For float16 a typical one peaks at 16, mid-way through the range.
  // It makes way for a distant one, as long as it stays clear of the subnormals.
  template <class Stored>
  __device__ double scale(const double* centre, double otherwise) const {
    const double peak = reduce(Max(), [&](i64 i) { return fabs(at(i) - centre[i]); });
    const double usual = typical(peak, sizeof(Stored) == 1 ? 0.9 : 0.5), room = 0x1p13 * usual / warp_reduce(peak, Max());
    const double scale = (sizeof(Stored) == 1 ? 127 : fmin(fmax(room, 0x1p-6), 16.)) / usual;
    return isfinite(scale) ? fmin(fmax(scale, 1e-140), 1e140) : otherwise;  // two scales' product must fit float64
  }
};

// A block chooses one part's frame from medians over 32 rows, which outliers cannot move. A neighbourhood's queries
// may lie far outside it, and so get a scale of their own.
template <class Q, class X, Metric METRIC, class Stored>
__global__ void __launch_bounds__(WARP * WARP) choose_frame(const Packing job) {
  const PackedRows& packed = job.packed;
  const Part part = packed.part(blockIdx.x);
  const auto rows = packed.rows.as<X>();
  Sampled<X> row{rows, rows.row(packed.row_number(part, spread(part.rows)))};
  if (METRIC == COSINE) row.stretch_to(1);

  double* const centre = packed.centres + blockIdx.x * rows.dim;
  for (i64 column = threadIdx.x / WARP; column < rows.dim; column += WARP) {
    const double median = nth_smallest(row.at(column), WARP / 2);
    if (lane() == 0) centre[column] = isfinite(median) ? median : 0;
  }
  __syncwarp();

  Frame frame{0, 0, 0, 1, 0x1p-12};  // float16 rounds by half of its 2^-11 on average
  const float usual_length = METRIC == COSINE ? 1 / typical(row.stretch) : 1;
  frame.typical_length = usual_length > 1e-12f && usual_length < 1e18f ? usual_length : 1;
  frame.row_scale = frame.query_scale = row.template scale<Stored>(centre, 1);
  if (METRIC != L2) frame.centre_length = sqrt(row.reduce(Sum(), [&](i64 i) { return centre[i] * centre[i]; }));
  if (METRIC == INNER_PRODUCT)
    if (const double length = typical(row.length()); length > 1e-140 && length < 1e140) frame.row_length = length;
  if constexpr (sizeof(Stored) == 1) {
    const auto term = [&](i64 i) { return (row.at(i) - centre[i]) * (row.at(i) - centre[i]); };
    const double square = typical(row.reduce(Sum(), term));
    frame.balance = fmax(fmin(sqrt(rows.dim / 12. / square) / frame.row_scale, 0.25), 1e-3);
  }
  if (job.slots) {
    const auto queries = job.queries.as<Q>();
    Sampled<Q> query{queries, queries.row(job.slots[part.first_slot + spread(part.slots)].query)};
    if (METRIC != L2) query.stretch_to(frame.row_length);
    frame.query_scale = query.template scale<Stored>(centre, frame.row_scale);
  }
  frame.longest = (sqrt(job.largest / 8) - frame.centre_length) * frame.row_scale;
  if (threadIdx.x == 0) packed.frames[blockIdx.x] = frame;
}

constexpr int THREADS = 256;  // eight lanes pack a vector

template <Layout LAYOUT, class T>
__device__ double square_of(const Matrix<T>& matrix, const T* row, bool& is_zero) {
  double square = 0;
  int nonzero = 0;
#pragma unroll 4
  for (int column = 4 * (lane() % ROW_CHUNKS); column < matrix.dim; column += 4 * ROW_CHUNKS)
    for (const auto value : matrix.template quad<LAYOUT>(row, column).value)
      square += double(value) * value, nonzero |= value != 0;
  is_zero = !warp_reduce<ROW_CHUNKS>(nonzero, Max());
  return warp_reduce<ROW_CHUNKS>(square, Sum());
}

// With d = stretch * vector - centre: `base` is d . d for L2 and d . centre for the others. The rest are of scale * d.
struct Rounded {
  double base;
  float length, slack;
};

template <class Stored, Layout LAYOUT, Metric METRIC, class T>
__device__ __forceinline__ Rounded pack_vector(const Matrix<T>& matrix, const T* row, double stretch,
                                               const double* __restrict__ centre, double scale, float balance,
                                               char* __restrict__ tiles, i64 position, Quad<Wide<T>>* copy = nullptr) {
  using P = Precision<Stored>;
  const int chunk = lane() % ROW_CHUNKS, dim = matrix.dim, k_tiles = ceil_div(dim, P::TILE);
  tiles += position / TILE_ROWS * k_tiles * TILE_BYTES + chunk_offset(position % TILE_ROWS, chunk);
  Rounding<Stored> rounding;
  double base = 0;
#pragma unroll (16 / P::CHUNK)
  for (int tile = 0; tile < k_tiles; ++tile) {
    // A product may take the columns in any order that both sides share. In this one, the lanes' reads coalesce.
    const auto column_of = [&](int quad) { return tile * P::TILE + (quad * ROW_CHUNKS + chunk) * 4; };
    Quad<Wide<T>> quads[P::CHUNK / 4];
#pragma unroll
    for (int i = 0; i < P::CHUNK / 4; ++i) quads[i] = matrix.template quad<LAYOUT>(row, column_of(i));
    Quad<double> middles;
    float values[P::CHUNK];
#pragma unroll
    for (int i = 0; i < P::CHUNK; ++i) {
      if (i % 4 == 0) middles = Matrix<double>{centre, 1, dim, 0, 1}.quad<LAYOUT>(centre, column_of(i / 4));
      const double value = quads[i / 4].value[i % 4], middle = middles.value[i % 4];
      const double difference = value * stretch - middle;
      base += difference * (METRIC == L2 ? difference : middle);
      values[i] = difference * scale;
    }
    *reinterpret_cast<uint4*>(tiles + i64(tile) * TILE_BYTES) = rounding.pack(values);
#pragma unroll
    for (int i = 0; i < P::CHUNK / 4; ++i)
      if (copy && column_of(i) < dim) copy[column_of(i) / 4] = quads[i];
  }
  rounding.join();
  return {warp_reduce<ROW_CHUNKS>(base, Sum()), rounding.sizes(dim).length, rounding.own_slack(balance, dim)};
}

// Relative, for the float64 sums both here and in exact.cuh.
__device__ inline double float64_error(i64 dim) { return (dim + 8) * 0x1p-50; }

// The grid covers whole tiles.
template <class X, Layout LAYOUT, Metric METRIC, class Stored>
__global__ void __launch_bounds__(THREADS, sizeof(Stored) == 2 && LAYOUT == ALIGNED_ROWS ? 4 : 3) pack_rows(const Packing job) {
  const PackedRows& packed = job.packed;
  const auto rows = packed.rows.as<X>();
  const auto [part_number, exists, position, number] = packed.place_of(grid_thread() / ROW_CHUNKS);
  const Frame frame = packed.frames[part_number];

  double stretch = 1;
  if constexpr (METRIC == COSINE) {
    bool is_zero;
    const double square = square_of<LAYOUT>(rows, rows.row(number), is_zero);
    stretch = is_zero ? 0 : rsqrt(square);
  }
  auto* copied = job.copy && exists ? static_cast<Quad<Wide<X>>*>(job.copy) + number * ceil_div(rows.dim, 4ll) : nullptr;
  const auto [base, length, rounding_slack] = pack_vector<Stored, LAYOUT, METRIC>(
      rows, rows.row(number), stretch, packed.centres + part_number * rows.dim, frame.row_scale, frame.balance,
      packed.tiles, position, copied);
  if (lane() % ROW_CHUNKS != 0) return;

  const double bias = frame.row_scale * frame.query_scale * (METRIC == L2 ? -base / 2 : base);
  const double slack = rounding_slack + (product_error<Stored>(rows.dim) + float64_error(rows.dim)) * fabs(bias) +
                       float64_error(rows.dim) * frame.centre_length * frame.query_scale * length + 1e-12;
  // Distances that might overflow, and NaN, must reach the exact kernel, which reports them.
  const float high = __double2float_ru(bias + slack), range = SCORE_RANGE<Stored>;
  const bool usable = high <= range && (METRIC == COSINE || length < frame.longest);
  packed.biases[position] = !exists  ? Bias{-infinity(), 0}
                            : usable ? Bias{fmaxf(high, -range), __double2float_ru(slack)}
                                     : Bias{infinity(), infinity()};
}

// The grid covers whole tiles. An inner product's query may be stretched, and at a row's length it lies nearest the centre.
template <class Q, Layout LAYOUT, Metric METRIC, class Stored>
__global__ void __launch_bounds__(THREADS) pack_queries(const ScanState state) {
  const auto queries = state.queries.as<Q>();
  const int position = grid_thread() / ROW_CHUNKS;
  const QueryTile tile = state.query_tile(position / TILE_ROWS);
  const Frame frame = state.packed.frames[tile.part];
  const bool exists = position % TILE_ROWS < tile.slots;
  const int slot = exists ? tile.first_slot + position % TILE_ROWS : 0;  // any query pads a tile with finite products
  const Q* query = queries.row(state.slot(slot).query);

  bool is_zero = false;
  double stretch = 1, square = 0;
  if constexpr (METRIC != L2) {
    square = square_of<LAYOUT>(queries, query, is_zero);
    stretch = is_zero ? 1 : frame.row_length * rsqrt(square);
  }
  const auto [base, length, rounding_slack] = pack_vector<Stored, LAYOUT, METRIC>(
      queries, query, stretch, state.packed.centres + tile.part * queries.dim, frame.query_scale, frame.balance,
      state.packed_queries, position);
  if (lane() % ROW_CHUNKS != 0 || !exists) return;

  const double scales = frame.row_scale * frame.query_scale, centre = frame.centre_length;
  const double offset = scales * (METRIC == L2 ? base / 2 : -(base + centre * centre));
  const double factor = scales * (METRIC == L2 ? 0.5 : METRIC == COSINE ? 1 : stretch);
  const double summed = fabs(offset) + centre * frame.row_scale * (length + centre * frame.query_scale);
  const double slack = rounding_slack + float64_error(queries.dim) * summed + 1e-12;
  bool usable = slack < infinity() && factor > 1e-300 && factor < 1e300;
  if (METRIC != COSINE) usable &= (METRIC == L2 ? base : square) < state.largest / 8;
  if (METRIC != L2) usable &= square > 1e-280;  // else its length is lost to underflow
  state.terms[slot] = usable ? QueryTerms{offset, factor, slack} : QueryTerms{0, 1, infinity(), 0, 0, is_zero};
}

// Copies a row of bits into its tiles, and counts those that are set. Eight lanes call it.
template <Layout LAYOUT>
__device__ __forceinline__ int pack_bits(const Matrix<u8>& matrix, const u8* row, char* __restrict__ tiles, i64 position) {
  const int chunk = lane() % ROW_CHUNKS, k_tiles = ceil_div(int(matrix.dim), ROW_BYTES);
  tiles += position / TILE_ROWS * k_tiles * TILE_BYTES + chunk_offset(position % TILE_ROWS, chunk);
  int set = 0;
  for (int tile = 0; tile < k_tiles; ++tile) {
    const auto word = [&](int i) { return word_at<LAYOUT>(matrix, row, tile * ROW_BYTES + (i * ROW_CHUNKS + chunk) * 4); };
    const uint4 words = {word(0), word(1), word(2), word(3)};
    *reinterpret_cast<uint4*>(tiles + i64(tile) * TILE_BYTES) = words;
    set += __popc(words.x) + __popc(words.y) + __popc(words.z) + __popc(words.w);
  }
  return warp_reduce<ROW_CHUNKS>(set, Sum());
}

// For bits the terms are whole numbers, and exact:  bits(query) - distance  =  2 * bits(query & row) - bits(row).
template <Layout LAYOUT>
__global__ void __launch_bounds__(THREADS) pack_bit_rows(const Packing job) {
  const auto rows = job.packed.rows.as<u8>();
  const Place place = job.packed.place_of(grid_thread() / ROW_CHUNKS);
  const int set = pack_bits<LAYOUT>(rows, rows.row(place.number), job.packed.tiles, place.position);
  if (lane() % ROW_CHUNKS == 0) job.packed.biases[place.position] = {place.exists ? float(-set) : -infinity(), 0};
}

template <Layout LAYOUT>
__global__ void __launch_bounds__(THREADS) pack_bit_queries(const ScanState state) {
  const auto queries = state.queries.as<u8>();
  const int position = grid_thread() / ROW_CHUNKS;
  const QueryTile tile = state.query_tile(position / TILE_ROWS);
  const bool exists = position % TILE_ROWS < tile.slots;
  const int slot = exists ? tile.first_slot + position % TILE_ROWS : 0;
  const int set = pack_bits<LAYOUT>(queries, queries.row(state.slot(slot).query), state.packed_queries, position);
  if (lane() % ROW_CHUNKS == 0 && exists) state.terms[slot] = {double(set), 1, 0};
}

struct Masking {
  PackedRows packed;
  const bool* mask;
  Bias* biases;
};

// Copies the biases of a single part, with the rows outside `mask` made absent.
__global__ void __launch_bounds__(THREADS) mask_biases(const Masking job) {
  const Part& part = job.packed.whole;
  const i64 position = grid_thread();
  if (position >= ceil_div(part.rows, i64(TILE_ROWS)) * TILE_ROWS) return;
  const bool permitted = position < part.rows && job.mask[job.packed.row_at(part, position)];
  job.biases[position] = permitted ? job.packed.biases[position] : Bias{-infinity(), 0};
}
