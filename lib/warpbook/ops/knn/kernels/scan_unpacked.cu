// The scan for one tile of queries and rows that were never packed. Packing would read the rows, write tiles and read
// those again. Here each row is read once, rounded to float16 in registers, and multiplied from there.
//
// The terms are those of search.cuh. They are summed in float32, whose errors the slack includes. The scan gives up
// once any query has too many candidates, so its answer only counts if no query is left in doubt.
#include "search.cuh"
#include "select.cuh"

constexpr int GROUPS = 3, THREADS = GROUPS * WARPGROUP, STEPS = TILE_K / STEP_K;
constexpr int THREAD_QUERIES = 32;
constexpr float BEYOND = 4 * SCORE_RANGE<__half>;

// Shared memory holds the queries' tiles, the centre as floats, and then this. Only sampling needs `best`.
struct QueryTable {
  float thresholds[TILE_ROWS], offsets[TILE_ROWS];
  u32 best[TILE_ROWS][32 + 4];  // ordered keys; the padding keeps a warp's lanes in different banks
};

// A lane's four adjacent columns of a row are its share of one step. This gives the queries' columns the same order.
__device__ inline void load_queries(char* tiles, const char* packed, int k_tiles) {
#pragma unroll 4
  for (int i = threadIdx.x; i < k_tiles * TILE_ROWS * ROW_CHUNKS; i += THREADS) {
    const int query = i / ROW_CHUNKS, chunk = (i ^ query) % ROW_CHUNKS;  // `query` counts on through the tiles
    const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(packed) + i);
    const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (int w = 0; w < 4; ++w)
      reinterpret_cast<u32*>(tiles + chunk_offset(query, w / 2 * 4 + chunk / 4 * 2 + w % 2))[chunk % 4] = words[w];
  }
}

// A row's score is  stretch * product + (1 - stretch) * offset(query) + bias.
//
// Only cosines have a stretch. A row's length is not known until it has been multiplied, so it is centred as if it had
// the typical length, and the stretch, which is that length over its own, makes up for the difference.
struct RowTerms {
  float stretch, bias, slack;
  bool usable;  // if not, the row must be measured
};

template <Metric METRIC>
struct RowSums {
  float square = 0, along_centre = 0;  // of the centred and scaled values
  float own_square = 0;
  u32 bits = 0;  // tell a zero row from one whose squares underflow

  __device__ __forceinline__ float add(float value, float centre, float scale) {
    const float scaled = (value - centre) * scale;
    square += scaled * scaled;
    if (METRIC != L2) along_centre += scaled * centre;
    if (METRIC == COSINE) own_square += value * value, bits |= __float_as_uint(value);
    return scaled;
  }

  // The whole warp calls it, and four lanes share a row.
  __device__ __forceinline__ RowTerms terms(const Frame& frame, float scale, int dim) const {
    Rounding<__half> rounding{warp_reduce<4>(square, Sum())};
    // float16 moves a value by at most 2^-11 of itself, or by 2^-25.
    rounding.rounding_square = rounding.error_square = 0x1p-22f * rounding.square + 0x1p-50f * dim;
    const float length = rounding.sizes(dim).length, summing = summing_error(dim) / 8;  // each lane sums a quarter
    const float row_scale = frame.row_scale, centre_length = frame.centre_length;
    RowTerms row = {1, METRIC == L2 ? -rounding.square / 2 : scale * warp_reduce<4>(along_centre, Sum())};
    row.usable = scale > 1e-20f && scale < 1e20f && (METRIC == COSINE || length < frame.longest);
    if (METRIC == COSINE) {
      const float own = warp_reduce<4>(own_square, Sum());
      const bool is_zero = !warp_reduce<4>(bits << 1, Max());
      row.stretch = is_zero ? 0 : float(frame.typical_length) * rsqrtf(own);
      row.usable &= is_zero || (own > 1e-24f && own < infinity());
      row.bias *= row.stretch;
      row.slack = row_scale * row_scale * (summing + 0x1p-21f * (1 + row.stretch) * (1 + centre_length));
    }
    row.slack += row.stretch * row.stretch * rounding.own_slack<1>(frame.balance, dim) + 1e-12f;
    row.slack += METRIC == L2 ? 2 * summing * fabsf(row.bias)
                              : summing * row.stretch * length * centre_length * row_scale + 0x1p-20f * fabsf(row.bias);
    row.usable &= fmaxf(1, row.stretch) * length < Precision<__half>::LARGEST;
    row.usable &= fabsf(row.bias) + row.slack < SCORE_RANGE<__half>;
    return row;
  }
};

// Of the thread's i-th query with one of its two rows, for a `bias` that has the slack added or taken off.
template <Metric METRIC>
__device__ __forceinline__ float score(const Fragment& products, int half, int i, float stretch, float bias,
                                       const QueryTable& table) {
  const int place = i / 2 * 4 + half * 2 + i % 2;
  if (METRIC != COSINE) return products[place] + bias;
  return stretch * products[place] + ((1 - stretch) * table.offsets[Fragment::column(place)] + bias);
}

__device__ inline int query_of(int i) { return Fragment::column(i / 2 * 4 + i % 2); }

// Returns whether some query had no room left.
template <Metric METRIC>
__device__ __forceinline__ bool nominate(const ScanState& state, const Fragment& products, int half, RowTerms terms,
                                         int row, const QueryTable& table) {
  const auto margin_of = [&](int i) {
    return score<METRIC>(products, half, i, terms.stretch, terms.bias + terms.slack, table) - table.thresholds[query_of(i)];
  };
  float margin = -BEYOND;  // the largest serves all of the thread's queries, as in readers.cuh
#pragma unroll
  for (int i = 0; i < THREAD_QUERIES; ++i) margin = fmaxf(margin, margin_of(i));
  if (terms.usable && margin < 0) return false;

  u32 reached = terms.usable ? 0 : ~0u;
#pragma unroll
  for (int i = 0; i < THREAD_QUERIES; ++i) reached |= u32(margin_of(i) >= 0) << i;
  const Candidate candidate = {state.packed.whole.position_of(row), terms.usable ? margin : BEYOND};
  for (; reached; reached &= reached - 1) {
    const int query = query_of(__ffs(reached) - 1);
    if (query >= state.slot_count) break;
    const int place = atomicAdd(state.counts + query, 1);
    if (place >= state.capacity) return true;
    state.candidates[query * state.capacity + place] = candidate;
  }
  return false;
}

__device__ inline bool any_in_warpgroup(bool value, int group) {
  u32 any;
  asm volatile("{.reg .pred p, q; setp.ne.b32 p, %1, 0; bar.red.or.pred q, %2, %3, p; selp.u32 %0, 1, 0, q;}"
               : "=r"(any) : "r"(u32(value)), "r"(1 + group), "n"(WARPGROUP) : "memory");
  return any;
}

// Each warpgroup takes one band of 64 rows after another. With SAMPLES they are the first in the shuffled order, and
// each block leaves 32 low scores for each query. The rows' layout is ALIGNED_ROWS.
template <class X, Metric METRIC, bool SAMPLES>
__global__ void __launch_bounds__(THREADS, 1) scan_unpacked(const __grid_constant__ ScanState state) {
  const auto rows = state.packed.rows.as<X>();
  const Frame frame = *state.packed.frames;
  const int dim = rows.dim, k_tiles = ceil_div(dim, TILE_K), own_column = lane() % 4 * 4;
  const int count = SAMPLES && state.halvings ? (int(rows.rows) / TILE_ROWS >> state.halvings) * TILE_ROWS : rows.rows;
  const int group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that it is uniform
  const int first = (group * gridDim.x + blockIdx.x) * WARPGROUP_ROWS, stride = GROUPS * gridDim.x * WARPGROUP_ROWS;

  // A tile's loads are in flight while the one before is multiplied, also from one band to the next.
  const X* sources[2];
  Quad<X> loaded[STEPS][2];
  const auto load = [&](int band, int k) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (k == 0) {
        const int position = min(band + Fragment::row(2 * half), count - 1);
        sources[half] = rows.row(SAMPLES ? state.packed.row_at(state.packed.whole, position) : position);
      }
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const int column = k * TILE_K + step * STEP_K + own_column;
        loaded[step][half] = column < dim ? *reinterpret_cast<const Quad<X>*>(sources[half] + column) : Quad<X>{};
      }
    }
  };
  load(first, 0);

  char* const tiles = dynamic_shared();
  float* const centre = reinterpret_cast<float*>(tiles + k_tiles * TILE_BYTES);
  QueryTable& table = *reinterpret_cast<QueryTable*>(centre + k_tiles * TILE_K);
  const float scale = frame.row_scale / frame.typical_length;
  load_queries(tiles, state.packed_queries, k_tiles);
  for (int i = threadIdx.x; i < k_tiles * TILE_K; i += THREADS)
    centre[i] = i < dim ? state.packed.centres[i] * frame.typical_length : 0;  // exact but for cosines
  if (const int query = threadIdx.x; query < TILE_ROWS) {
    const bool exists = query < state.slot_count;
    table.thresholds[query] = exists && !SAMPLES ? __uint_as_float(state.thresholds[query]) : infinity();
    table.offsets[query] = exists ? state.terms[query].offset : 0;
    for (int i = 0; SAMPLES && i < 32; ++i) table.best[query][i] = ordered_key(-BEYOND);
  }
  publish_tiles();
  __syncthreads();

  for (int band = first; band < count; band += stride) {
    RowSums<METRIC> sums[2];
    Fragment products = {};
#pragma unroll 1
    for (int k = 0; k < k_tiles; ++k) {
      u32 rounded[STEPS][4];
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const auto middle = *reinterpret_cast<const Quad<float>*>(centre + k * TILE_K + step * STEP_K + own_column);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int half = i % 2, j = i / 2 * 2;
          const float even = sums[half].add(loaded[step][half].value[j], middle.value[j], scale);
          const float odd = sums[half].add(loaded[step][half].value[j + 1], middle.value[j + 1], scale);
          reinterpret_cast<__half2&>(rounded[step][i]) = __floats2half2_rn(even, odd);
        }
      }
      load(band + stride, k + 1 < k_tiles ? k + 1 : 0);
      begin_products();
#pragma unroll
      for (int step = 0; step < STEPS; ++step)
        multiply_tile_step(products, rounded[step], shared_address(tiles) + k * TILE_BYTES, step, true);
      commit_products();
      wait_products(products);
    }

    bool full = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowTerms terms = sums[half].terms(frame, scale, dim);
      const int row = band + Fragment::row(2 * half);
      if constexpr (SAMPLES) {
        const float low = terms.bias - (1 + float(state.slack_share)) * terms.slack;
        if (row < count && terms.usable)
#pragma unroll
          for (int i = 0; i < THREAD_QUERIES; ++i)
            atomicMax(&table.best[query_of(i)][threadIdx.x % WARPGROUP / 4],
                      ordered_key(score<METRIC>(products, half, i, terms.stretch, low, table)));
      } else if (row < count) {
        full |= nominate<METRIC>(state, products, half, terms, row, table);
      }
      __syncwarp();
    }
    if (!SAMPLES && any_in_warpgroup(full, group)) return;
  }

  if constexpr (SAMPLES) {
    __syncthreads();
    for (int query = threadIdx.x / WARP; query < state.slot_count; query += THREADS / WARP)
      state.sampled_scores(query)[blockIdx.x * 32 + lane()] = key_value(table.best[query][lane()]);
  }
}
