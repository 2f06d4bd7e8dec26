// The update step of k-means, for `parts` problems side by side: a row of x is `parts` pieces of
// `width` values, and each piece has its own label among its part's k centres.
//
// Sums are in fixed point, because integer atomics give the same bits in any order. Each cluster
// has its own scale, taken from its largest value, so an outlier costs the others no precision.
#include "common.cuh"

constexpr int THREADS = 256;
constexpr i64 PROBE_STRIDE = 2654435761;  // as in sampling.py

// Magnitudes are kept as float bits: they order as integers, with infinity and NaN last.
__global__ void __launch_bounds__(THREADS)
measure_pieces(const float* x, i64 pieces, i64 width, u32* piece_peaks, int* bad) {
  const i64 piece = grid_thread();
  if (piece >= pieces) return;
  u32 peak = 0;
#pragma unroll 8
  for (int j = 0; j < width; ++j) peak = max(peak, __float_as_uint(fabsf(x[piece * width + j])));
  piece_peaks[piece] = peak;
  if (peak >= 0x7f800000) *bad = 1;
}

template <typename Label>
__global__ void __launch_bounds__(THREADS)
measure_clusters(const u32* piece_peaks, const Label* labels, i64 pieces, i64 parts, i64 k,
                 u32* peaks) {
  const i64 piece = grid_thread();
  if (piece >= pieces) return;
  u32* peak = peaks + piece % parts * k + labels[piece];
  if (piece_peaks[piece] > __ldcg(peak)) atomicMax(peak, piece_peaks[piece]);
}

// The largest power of two by which `rows` values up to `peak` can be scaled and summed in 63 bits.
__device__ int fixed_point_shift(u32 peak, i64 rows) {
  return __clzll(rows) - 1 - (int(peak >> 23) - 126);
}

// A warp adds one row. Few clusters would queue on few addresses, so there are `copies` of the sums.
template <typename Label>
__global__ void __launch_bounds__(THREADS)
accumulate(const float* x, const Label* labels, i64 rows, i64 parts, i64 width, i64 k, i64 copies,
           const u32* peaks, u64* sums, u64* counts) {
  const i64 row = grid_thread() / WARP;
  if (row >= rows) return;
  const i64 copy = blockIdx.x % u32(copies) * parts * k;
  const u32 dim = parts * width;
#pragma unroll 4
  for (u32 column = lane(); column < dim; column += WARP) {
    const u32 part = column / u32(width), j = column - part * u32(width);
    const i64 cluster = part * k + labels[row * parts + part];
    const float scaled = ldexpf(x[row * dim + column], fixed_point_shift(peaks[cluster], rows));
    atomicAdd(sums + (copy + cluster) * width + j, u64(__float2ll_rn(scaled)));
    if (j == 0) atomicAdd(counts + copy + cluster, 1ull);
  }
}

// Returns the sum over all copies, and clears them for the next iteration.
__device__ i64 collect(u64* first, i64 copies, i64 stride) {
  u64 total = 0;
  for (i64 copy = 0; copy < copies; ++copy) total += first[copy * stride];
  for (i64 copy = 0; copy < copies; ++copy) first[copy * stride] = 0;
  return total;
}

// Each lane probes one row. Returns the piece that is farthest from its own centre.
template <typename Label>
__device__ i64 worst_served(const float* x, const Label* labels, const float* centres, i64 rows, i64 parts,
                            i64 width, i64 k, i64 cluster, i64 probe_start) {
  const i64 part = cluster / k, probe = cluster % k * WARP + lane();
  const i64 piece = (probe_start + probe * PROBE_STRIDE) % rows * parts + part;
  const float* centre = centres + (part * k + labels[piece]) * width;
  double cost = 0;
  for (int j = 0; j < width; ++j) {
    const double difference = double(x[piece * width + j]) - centre[j];
    cost += difference * difference;
  }
  const double worst = warp_reduce(cost, Max{});
  return __shfl_sync(ALL_LANES, piece, __ffs(__ballot_sync(ALL_LANES, !(cost < worst))) - 1);
}

// A warp moves one centre to its cluster's mean. If the cluster is empty it goes to a badly served
// row instead, or before the first iteration to its row in `first_rows`.
template <typename Label>
__global__ void __launch_bounds__(THREADS)
move_centres(const float* x, const Label* labels, i64 rows, i64 parts, i64 width, i64 k, i64 copies,
             u32* peaks, u64* sums, u64* counts, const i64* first_rows, i64 probe_start,
             bool spherical, const float* old_centres, float* centres) {
  const i64 cluster = grid_thread() / WARP, clusters = parts * k;
  if (cluster >= clusters) return;
  i64 count = 0;
  int shift = 0;
  if (lane() == 0) {
    count = collect(counts + cluster, copies, clusters);
    shift = fixed_point_shift(peaks[cluster], rows);
    peaks[cluster] = 0;
  }
  count = __shfl_sync(ALL_LANES, count, 0);
  shift = __shfl_sync(ALL_LANES, shift, 0);

  i64 seed = 0;
  if (first_rows) seed = first_rows[cluster % k] * parts + cluster / k;
  else if (!count) seed = worst_served(x, labels, old_centres, rows, parts, width, k, cluster, probe_start);

  float* centre = centres + cluster * width;
  double squares = 0;
  for (int j = lane(); j < width; j += WARP) {
    const double sum = collect(sums + cluster * width + j, copies, clusters * width);
    const double mean = count ? ldexp(sum, -shift) / count : x[seed * width + j];
    centre[j] = mean;
    squares += mean * mean;
  }
  if (!spherical) return;
  squares = warp_reduce(squares, Sum{});
  if (squares > 0)
    for (int j = lane(); j < width; j += WARP) centre[j] = centre[j] / sqrt(squares);
}
