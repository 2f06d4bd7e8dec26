// What k-means asks about labelled rows, in float64: each row's distance from its centre, each cluster's sum, and
// which clusters to join.
#include "matrix.cuh"

constexpr int THREADS = 256;
constexpr int ROW_LANES = 8;  // that share one distance
constexpr int SPAN = 128;     // rows that one thread sums
constexpr int AHEAD = 8;      // rows that it loads at once

struct Distances {
  Matrix<float> rows, centres;
  const int* labels;  // null if there is one centre for all rows
  double* squares;
};

template <Layout LAYOUT>
__global__ void __launch_bounds__(THREADS) squared_distances(const Distances args) {
  const i64 row = min(grid_thread() / ROW_LANES, args.rows.rows - 1);
  const float *values = args.rows.row(row), *centre = args.centres.row(args.labels ? args.labels[row] : 0);
  double sum = 0;
#pragma unroll 4
  for (int column = lane() % ROW_LANES * 4; column < args.rows.dim; column += ROW_LANES * 4) {
    const Quad<float> own = args.rows.quad<LAYOUT>(values, column), other = args.centres.quad<LAYOUT>(centre, column);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const double difference = double(own[j]) - double(other[j]);
      sum = fma(difference, difference, sum);
    }
  }
  sum = warp_reduce<ROW_LANES>(sum, Sum{});
  if (grid_thread() == row * ROW_LANES) args.squares[row] = sum;
}

// The rows are sorted by label and cut into spans of equal length, so every thread has the same work however unequal
// the clusters are, and the order of additions is fixed. What span s adds to cluster c is partial sum s + c. No two
// collide, since labels never fall from one span to the next. Each sum has one more column, for the total weight.
struct Summing {
  Matrix<float> rows;
  const double* weights;  // by row, or null for 1
  const i64* order;       // the rows, by label
  const int* labels;      // in that order
  const i64* starts;      // of each cluster in that order, and the end of the last
  double *partial_sums, *sums;
  i64 k;
};

// A thread sums one column of one span.
template <class = void>
__global__ void __launch_bounds__(THREADS) sum_spans(const Summing args) {
  const Matrix<float>& rows = args.rows;
  const i64 span = grid_thread() / rows.dim, column = grid_thread() - span * rows.dim;
  const i64 first = span * SPAN, end = min(first + SPAN, rows.rows);
  if (first >= end) return;
  int label = args.labels[first];
  double sum = 0, total_weight = 0;
  const auto store = [&] {
    double* partial = args.partial_sums + (span + label) * (rows.dim + 1);
    partial[column] = sum;
    if (column == 0) partial[rows.dim] = total_weight;
    sum = total_weight = 0;
  };
  for (i64 place = first; place < end; place += AHEAD) {
    float values[AHEAD];
    double weights[AHEAD];
    int labels[AHEAD];
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      const i64 at = min(place + j, end - 1), row = args.order[at];
      values[j] = rows.row(row)[column * rows.column_stride];
      weights[j] = place + j >= end ? 0 : args.weights ? args.weights[row] : 1;
      labels[j] = args.labels[at];
    }
#pragma unroll
    for (int j = 0; j < AHEAD; ++j) {
      if (labels[j] != label) store(), label = labels[j];
      sum = fma(weights[j], double(values[j]), sum);
      total_weight += weights[j];
    }
  }
  store();
}

// A thread adds up one column of one cluster's partial sums.
template <class = void>
__global__ void __launch_bounds__(THREADS) sum_clusters(const Summing args) {
  const i64 width = args.rows.dim + 1, cluster = grid_thread() / width, column = grid_thread() - cluster * width;
  if (cluster >= args.k) return;
  const i64 start = args.starts[cluster], end = args.starts[cluster + 1];
  const i64 end_span = start < end ? ceil_div<i64>(end, SPAN) : 0;
  double sum = 0;
#pragma unroll 8
  for (i64 span = start / SPAN; span < end_span; ++span) sum += args.partial_sums[(span + cluster) * width + column];
  args.sums[grid_thread()] = sum;
}

struct Pairing {
  const double* distances;  // `width` for each group, from its mean to those of the groups in `near`
  const i64* near;          // which may list the group itself
  const double* weights;
  double* cheapest;  // each group's added error, and then each group's partner
  i64 groups, width;
};

// A thread finds the group whose joining with its own adds the least squared error.
template <class = void>
__global__ void __launch_bounds__(THREADS) cheapest_partners(const Pairing args) {
  const i64 group = grid_thread();
  if (group >= args.groups) return;
  const double own = args.weights[group];
  double least = infinity();
  i64 partner = group;
  for (i64 i = group * args.width; i < (group + 1) * args.width; ++i) {
    const double theirs = args.weights[args.near[i]], added = args.distances[i] * own * (theirs / (own + theirs));
    if (args.near[i] != group && added < least) least = added, partner = args.near[i];
  }
  args.cheapest[group] = least, args.cheapest[args.groups + group] = partner;
}

// A thread sums one column of one label's means. One upload lists their shares, their numbers, and each label's start.
template <class = void>
__global__ void __launch_bounds__(THREADS) join_means(const Matrix<double> means, const double* listed, double* joined, i64 size) {
  const i64 label = grid_thread() / means.dim, column = grid_thread() - label * means.dim;
  if (grid_thread() >= size) return;
  const double *shares = listed, *order = shares + means.rows, *starts = order + means.rows;
  double sum = 0;
  for (i64 i = starts[label]; i < i64(starts[label + 1]); ++i)
    sum = fma(shares[i], means.row(i64(order[i]))[column * means.column_stride], sum);
  joined[grid_thread()] = sum;
}
