// The one definition of a distance on the GPU. It follows cpu.py to the bit: float64, left to right, no fused
// multiply-add, and one rounding at the end. Every other kernel only nominates rows for it.
#pragma once
#include "matrix.cuh"
#include "select.cuh"

template <class Q, class X> using Distance = decltype(Wide<Q>() + Wide<X>());

// The product of two floats is exact in float64, so there fusing changes nothing.
template <class Q, class X>
__device__ __forceinline__ double add_product(double sum, double a, double b) {
  return sizeof(Distance<Q, X>) == 4 ? __fma_rn(a, b, sum) : __dadd_rn(sum, __dmul_rn(a, b));
}

// A left-to-right sum wants one lane per row, but memory wants one row across the lanes. So a warp passes 32 columns
// of its 32 rows at a time through shared memory. The 16 spare bytes a row keep lanes out of each other's banks.
template <class X, int QUERIES>
struct alignas(16) Slab {
  static constexpr int WIDTH = 32, QUADS = WIDTH / 4;
  Wide<X> rows[WARP][WIDTH + 16 / sizeof(Wide<X>)];
  double queries[QUERIES][WIDTH + 2];

  __device__ Quad<Wide<X>>& row_quad(int row, int quad) { return reinterpret_cast<Quad<Wide<X>>*>(rows[row])[quad]; }
  __device__ Quad<double>& query_quad(int i, int quad) { return reinterpret_cast<Quad<double>*>(queries[i])[quad]; }

  template <Layout LAYOUT, class Q>
  __device__ __forceinline__ void load(const Matrix<Q>& from_queries, i64 first_query, const Matrix<X>& database,
                                       i64 row, i64 column) {
    const auto row_of = [](int i) { return LAYOUT == COLUMNS ? lane() : i * WARP / QUADS + lane() / QUADS; };
    const auto quad_of = [](int i) { return LAYOUT == COLUMNS ? i : lane() % QUADS; };
    const i64 offset = row * database.row_stride;
    Quad<Wide<X>> loaded[QUADS];
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const X* source = database.data + (LAYOUT == COLUMNS ? offset : __shfl_sync(ALL_LANES, offset, row_of(i)));
      loaded[i] = database.template quad<LAYOUT>(source, column + 4 * quad_of(i));
    }
    __syncwarp();  // the previous columns have been read
#pragma unroll
    for (int i = 0; i < QUERIES; ++i) {
      const Q* query = from_queries.row(min(first_query + i, from_queries.rows - 1));
      queries[i][lane()] = from_queries.at(query, column + lane());
    }
#pragma unroll
    for (int i = 0; i < QUADS; ++i) row_quad(row_of(i), quad_of(i)) = loaded[i];
    __syncwarp();
  }
};

// `exact_distances` for packed bits. The slab holds 32 words of each row and query, in place of 32 values.
template <Layout LAYOUT, int QUERIES>
__device__ __forceinline__ void hamming_distances(float (&distances)[QUERIES], const Matrix<u8>& queries, i64 first_query,
                                                  const Matrix<u8>& database, i64 row, Slab<u8, QUERIES>& slab) {
  const i64 offset = row * database.row_stride;
  u32 counts[QUERIES] = {};
  for (i64 column = 0; column < database.dim; column += 4 * WARP) {
    u32 words[WARP];
#pragma unroll
    for (int i = 0; i < WARP; ++i)
      words[i] = word_at<LAYOUT>(database, database.data + __shfl_sync(ALL_LANES, offset, i), column + 4 * lane());
    __syncwarp();  // the previous columns have been read
#pragma unroll
    for (int i = 0; i < QUERIES; ++i) {
      const u8* query = queries.row(min(first_query + i, queries.rows - 1));
      reinterpret_cast<u32*>(slab.queries[i])[lane()] = word_at<ROWS>(queries, query, column + 4 * lane());
    }
#pragma unroll
    for (int i = 0; i < WARP; ++i) reinterpret_cast<u32*>(slab.rows[i])[lane()] = words[i];
    __syncwarp();
    const int quads = ceil_div(int(min(database.dim - column, i64(4 * WARP))), 16);
    for (int quad = 0; quad < quads; ++quad) {
      const uint4 x = reinterpret_cast<const uint4*>(slab.rows[lane()])[quad];
#pragma unroll
      for (int i = 0; i < QUERIES; ++i) {
        const uint4 q = reinterpret_cast<const uint4*>(slab.queries[i])[quad];
        counts[i] += __popc(q.x ^ x.x) + __popc(q.y ^ x.y) + __popc(q.z ^ x.z) + __popc(q.w ^ x.w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < QUERIES; ++i) distances[i] = counts[i];
}

// Each lane's distances from its own `row` to QUERIES consecutive queries. The whole warp calls it, with valid rows.
template <Metric METRIC, Layout LAYOUT, int QUERIES, class Q, class X, class D>
__device__ __forceinline__ void exact_distances(D (&distances)[QUERIES], const Matrix<Q>& queries,
                                                i64 first_query, const Matrix<X>& database, i64 row,
                                                Slab<X, QUERIES>& slab) {
  if constexpr (METRIC == HAMMING) return hamming_distances<LAYOUT>(distances, queries, first_query, database, row, slab);
  double sums[QUERIES] = {}, row_square = 0, query_square = 0;  // lane i sums the squares of query i
  for (i64 column = 0; column < database.dim; column += slab.WIDTH) {
    slab.template load<LAYOUT>(queries, first_query, database, row, column);
    const int quads = ceil_div(int(min(database.dim - column, i64(slab.WIDTH))), 4);
#pragma unroll (QUERIES <= 2 ? 4 : 1)
    for (int quad = 0; quad < quads; ++quad) {
      const auto stored = slab.row_quad(lane(), quad);
      const double x[4] = {stored.value[0], stored.value[1], stored.value[2], stored.value[3]};
#pragma unroll
      for (int i = 0; i < QUERIES; ++i) {
        const auto q = slab.query_quad(i, quad);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const double difference = q.value[j] - x[j];
          sums[i] = METRIC == L2 ? __dadd_rn(sums[i], __dmul_rn(difference, difference))
                                 : add_product<Q, X>(sums[i], q.value[j], x[j]);
        }
      }
      if constexpr (METRIC == COSINE) {
        const auto q = slab.query_quad(lane() % QUERIES, quad);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          row_square = add_product<X, X>(row_square, x[j], x[j]);
          query_square = add_product<Q, Q>(query_square, q.value[j], q.value[j]);
        }
      }
    }
  }
  const double row_norm = sqrt(row_square), query_norm = sqrt(query_square);
#pragma unroll
  for (int i = 0; i < QUERIES; ++i) {
    if constexpr (METRIC == COSINE) {
      const double norms = __dmul_rn(row_norm, __shfl_sync(ALL_LANES, query_norm, i));
      sums[i] = norms == 0 ? 0 : sums[i] / norms;
      if (fabs(sums[i]) > 1) sums[i] = copysign(1., sums[i]);
    }
    distances[i] = sums[i];
  }
}
