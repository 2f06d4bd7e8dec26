// A query's nearest centres. The centres were scanned as one list of float32 rows, which left a bound for each.
//
// Probes need no order, so few need measuring: a histogram finds about where the nprobe-th bound lies, centres well
// before that are in, those well after it are out, and measuring settles the dozen or so in between.
#pragma once
#include "ranking.cuh"
#include "visits.cuh"

constexpr int THREADS = 128;
constexpr int BINS = 4 * THREADS;    // so that a bin is about as wide as the bounds' error
constexpr int ROUND = 32 * THREADS;  // centres between two looks at the borderline ones: a bit of a word for each thread
constexpr int BATCH = 128;           // measured before the collector makes room again
constexpr int SHARERS = 8;           // lanes that measure one centre

struct CentreRows {
  const float* values;  // [nlist][dim], without padding
  int dim;
  float longest, mean_square;  // of their distances from the scan's origin, which is their mean
  float length;                // their usual one if inner products pick the lists, and else 0
};

// A whole warp calls it, SHARERS lanes for each centre. A sum of four squares is as exact in float32 as the result.
__device__ inline float centre_score(const float* query, const float* centre, int dim, bool inner_product) {
  constexpr int LOADS = 4, STEP = 4 * SHARERS;
  double sum = 0;
  const auto add = [&](Quad<float> q, Quad<float> c) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (inner_product) sum -= double(q[i]) * c[i];
      else squares = fmaf(q[i] - c[i], q[i] - c[i], squares);
    if (!inner_product) sum += squares;
  };
  if ((dim | u64(centre) / 4 | u64(query) / 4) % 4 == 0) {
    for_each_loaded<LOADS>(reinterpret_cast<const Quad<float>*>(centre), lane() % SHARERS, dim / 4, SHARERS,
                           [&](u32 i, Quad<float> c) { add(reinterpret_cast<const Quad<float>*>(query)[i], c); });
  } else {
    for (int first = lane() % SHARERS * 4; first < dim; first += STEP) {
      Quad<float> q, c;
#pragma unroll
      for (int i = 0; i < 4; ++i) q[i] = first + i < dim ? query[first + i] : 0, c[i] = first + i < dim ? centre[first + i] : 0;
      add(q, c);
    }
  }
  return warp_reduce<SHARERS>(sum, Sum());
}

// A query beside the centres' mean. The whole warp makes it.
struct CentredQuery {
  float square = 0x1p-100f, magnitude = 0, product = 0;

  __device__ CentredQuery(const Scan& scan, const float* query) {
    square += warmed(scan.codes.origins, scan.codes.dim, WARP);
    for_each_loaded<12>(query, lane(), scan.codes.dim, WARP, [&](u32 i, float value) {
      const float origin = scan.codes.origins[i], u = value - (scan.codes.inner_product ? 0 : origin);
      square += u * u, magnitude += fabsf(u * origin), product += u * origin;
    });
    square = warp_reduce(square, Sum()), magnitude = warp_reduce(magnitude, Sum()), product = warp_reduce(product, Sum());
  }

  // The most by which two centres' bounds can be in the wrong order: twice what visits.cu and multiply.cu take off.
  __device__ float window(const Scan& scan, float longest) const {
    const float summing = summing_error(scan.codes.dim), error = (4.1f * HALF_ERROR + 5 * summing) * sqrtf(square) * longest;
    const float width = scan.codes.inner_product ? error + 4 * summing * magnitude : 2 * error + 4 * summing * (square + longest * longest);
    return square + magnitude + longest * longest < 0x1p108f ? width + 0x1p-97f : infinity();
  }
};

// For this block's query. It calls `take(list, bound)` for the centres that are surely among the `nprobe`, and offers
// `best` the scores of all that may be, and of the very nearest. It returns how many of those are.
// If they are more than `best` has room for, some are lost.
template <class Take>
__device__ __forceinline__ int nearest_centres(const Scan& scan, const CentreRows& centres, int nprobe, float width,
                                               TopK<Found, THREADS>& best, bool& not_finite, Take take) {
  __shared__ __align__(16) int bins[BINS];
  __shared__ u16 borderline[ROUND];
  __shared__ int border, borderline_count;
  const int fours = scan.pages_in(0) * (PAGE / 4), me = threadIdx.x;
  const float *vector = scan.query(blockIdx.x), *bounds = scan.bounds + i64(blockIdx.x) * fours * 4;
  const auto* const quads = reinterpret_cast<const Quad<float>*>(bounds);
  reinterpret_cast<int4*>(bins)[me] = {};
  if (me == 0) border = borderline_count = 0;

  // Cut into nprobe or more classes, the centres have at least nprobe bounds up to the worst of the classes' best.
  float lowest = infinity(), highest = -infinity(), enough = -infinity();
  const int classes = ceil_div(nprobe, THREADS) * THREADS;
  for (int first = me; first < classes; first += THREADS) {
    float least = infinity();
    for_each_loaded<8>(quads, first, fours, classes, [&](u32, Quad<float> four) {
      for (const float bound : four.value) least = fminf(least, bound), highest = fmaxf(highest, bound);
    });
    lowest = fminf(lowest, least), enough = fmaxf(enough, least);
  }
  lowest = block_reduce<THREADS>(lowest, Min());
  enough = fminf(block_reduce<THREADS>(enough, Max()), block_reduce<THREADS>(highest, Max()));

  // It never falls as the bound rises, which is all that the comparisons below rely on.
  const float scale = (BINS - 1) / fmaxf(enough - lowest, width);
  const auto bin_of = [&](float bound) { return (bound - lowest) * scale; };
  if (width < infinity()) {
    for_each_loaded<8>(quads, me, fours, THREADS, [&](u32, Quad<float> four) {
      for (const float bound : four.value)
        if (bound <= enough) atomicAdd(bins + int(bin_of(bound)), 1);
    });
    __syncthreads();
    if (me < WARP) {
      constexpr int EACH = BINS / WARP;
      int own = 0;
      for (int i = 0; i < EACH; ++i) own += bins[me * EACH + (i + me / 2) % EACH];  // staggered over the banks
      int before = warp_inclusive_sum(own) - own, bin = me * EACH;
      if (before < nprobe && nprobe <= before + own) {
        while ((before += bins[bin]) < nprobe) ++bin;
        border = bin;
      }
    }
  }
  __syncthreads();

  int taken = 0;
  const float first_borderline = border, first_out = border + 1;
  for (int first = 0; first < 4 * fours; first += ROUND) {
    u32 near = 0;  // Few centres are, but one in a warp would hold up the rest. So they are noted first.
#pragma unroll
    for (int i = 0; i < ROUND / THREADS / 4; ++i) {
      const int at = first / 4 + i * THREADS + me;
      const auto four = quads[min(at, fours - 1)];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const bool is_out = isnan(four[j]) | (width < infinity() & bin_of(four[j] - width) >= first_out);
        near |= u32(!is_out & at < fours) << 4 * i + j;
      }
    }
    for (; near; near &= near - 1) {
      const int bit = __ffs(near) - 1, list = first + 4 * (bit / 4 * THREADS + me) + bit % 4;
      const float bound = bounds[list];
      if (bound > lowest + width && bin_of(bound + width) < first_borderline) take(list, bound), ++taken;
      else borderline[atomicAdd(&borderline_count, 1)] = list - first;
    }
    __syncthreads();
    const int count = borderline_count;
    __syncthreads();
    if (me == 0) borderline_count = 0;
    for (int batch = 0; batch < count; batch += BATCH) {
      best.make_room(BATCH, min(nprobe, best.capacity - BATCH));
      const int end = min(count, batch + BATCH);
      for (int i = batch + me / SHARERS; i - lane() / SHARERS < end; i += THREADS / SHARERS) {
        const int list = first + borderline[min(i, end - 1)];
        const float score = centre_score(vector, centres.values + i64(list) * centres.dim, centres.dim, scan.codes.inner_product);
        not_finite |= !isfinite(score);
        if (i < end && me % SHARERS == 0) best.offer(Found::of(fminf(score, infinity()), list));
      }
    }
    __syncthreads();
  }
  return nprobe - block_reduce<THREADS>(taken, Sum());
}
