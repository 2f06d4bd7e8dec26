// What the scans do with each tile of products. A thread sees 4 of the tile's rows against 32 of its queries.
#pragma once
#include "search.cuh"

constexpr int THREAD_ROWS = 4, THREAD_QUERIES = 32;

// Which of the tile's rows and queries those are.
__device__ inline int tile_row(int row) { return row / 2 * WARPGROUP_ROWS + Fragment::row(row % 2 * 2); }
__device__ inline int tile_query(int query) { return query / 2 * 8 + lane() % 4 * 2 + query % 2; }

template <class T>
struct Products {
  FragmentOf<T> halves[2];  // the tile's first 64 rows, and its last

  __device__ __forceinline__ T& at(int row, int query) { return halves[row / 2][query / 2 * 4 + row % 2 * 2 + query % 2]; }
};

__device__ inline int bits_of(int value) { return value; }
__device__ inline int bits_of(float value) { return __float_as_int(value); }

// A warpgroup's share of a scan: a tile of queries against a span of their part's tiles.
struct Work {
  QueryTile queries;
  int first_tile, last_tile, span;
  const Bias* biases;  // the part's

  __device__ __forceinline__ int slot(int query) const { return queries.first_slot + tile_query(query); }
  __device__ __forceinline__ bool has(int query) const { return tile_query(query) < queries.slots; }
  __device__ __forceinline__ const Bias* bias(int tile, int row) const {
    return biases + max(min(tile, last_tile - 1), 0) * TILE_ROWS + tile_row(row);
  }
};

template <class Stored>
__device__ __forceinline__ auto as_score(float bias) {
  constexpr float BEYOND = 4 * SCORE_RANGE<Stored>;
  const float finite = fminf(fmaxf(bias, -BEYOND), BEYOND);  // NaN becomes the lowest
  if constexpr (sizeof(Stored) == 1) return __float2int_ru(finite);
  else return finite;
}

// Rows that a thread has yet to hand over. They lie in local memory, which leaves all shared memory to the pipeline.
struct alignas(16) Hits {
  u32 queries;  // a bit for each
  Candidate candidate;
};
constexpr int QUEUE_SIZE = 12;  // as many as the registers can hand over at once

// Keeps a thread's best low score for each query, which makes 32 scores for each query and span.
template <class Stored>
struct Sampler {
  using Score = typename Precision<Stored>::Product;
  static constexpr bool SAMPLES = true;

  const ScanState& state;
  const Work work;
  Score best[THREAD_QUERIES];
  float2 bias[THREAD_ROWS];

  __device__ __forceinline__ Sampler(const ScanState& state, Work work, Hits*) : state(state), work(work) {
#pragma unroll
    for (Score& score : best) score = as_score<Stored>(-infinity());
  }

  __device__ __forceinline__ void before_tile(Products<Score>&, int tile) {
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) bias[row] = __ldg(reinterpret_cast<const float2*>(work.bias(tile, row)));
  }

  __device__ __forceinline__ void after_tile(Products<Score>& products, int tile) {
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      const Score low = as_score<Stored>(bias[row].x - (1 + float(state.slack_share)) * bias[row].y);
#pragma unroll
      for (int i = 0; i < THREAD_QUERIES; ++i) best[i] = max(best[i], products.at(row, i) + low);
    }
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int i = 0; i < THREAD_QUERIES; ++i)
      if (work.has(i)) state.sampled_scores(work.slot(i))[work.span * 32 + threadIdx.x % WARPGROUP / 4] = best[i];
  }
};

// Finds the pairs whose high score reaches the query's threshold. The products start at bias - threshold, so the test
// is a sign bit. Most rows reach no query, which their largest product shows at half the cost of gathering those bits.
template <class Stored>
struct Comparer {
  using Score = typename Precision<Stored>::Product;
  static constexpr bool SAMPLES = false;

  const ScanState& state;
  const Work work;
  u32 open = 0;  // a bit for each query that exists and wants more rows
  Score threshold[THREAD_QUERIES];
  float bias[THREAD_ROWS];

  __device__ __forceinline__ Comparer(const ScanState& state, Work work) : state(state), work(work) {
#pragma unroll
    for (int i = 0; i < THREAD_QUERIES; ++i) open |= u32(work.has(i)) << i;
    load_thresholds();
    load_biases(work.first_tile);
  }

  __device__ __forceinline__ void before_tile(Products<Score>& products, int tile) {
    if constexpr (ARCH != 90) load_thresholds();  // only Hopper has the registers to keep them
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      const Score high = as_score<Stored>(bias[row]);
#pragma unroll
      for (int i = 0; i < THREAD_QUERIES; ++i) products.at(row, i) = high - threshold[i];
    }
    load_biases(tile + 1);
  }

  // For each row, the bits of its largest product if that is positive, since such floats order as their bits do.
  // If it reaches no query they are negative.
  __device__ __forceinline__ void find_largest(Products<Score>& products, int (&largest)[THREAD_ROWS]) const {
#pragma unroll
    for (int i = 0; i < THREAD_QUERIES; i += 2)
#pragma unroll
      for (int row = 0; row < THREAD_ROWS; ++row) {
        const int one = bits_of(products.at(row, i)), other = bits_of(products.at(row, i + 1));
        largest[row] = i ? __vimax3_s32(largest[row], one, other) : max(one, other);
      }
  }

  // A bit for each open query that a row reaches. A byte at a time, so that the shifts need not wait for each other.
  __device__ __forceinline__ u32 reached(Products<Score>& products, int row) const {
    u32 misses[4] = {};
#pragma unroll
    for (int bit = 7; bit >= 0; --bit)
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) misses[byte] = __funnelshift_l(bits_of(products.at(row, 8 * byte + bit)), misses[byte], 1);
    return open & ~(misses[0] + (misses[1] << 8) + (misses[2] << 16) + (misses[3] << 24));
  }

  // The array has room for a whole last tile. A query that is not open gets a threshold that few rows can reach.
  __device__ __forceinline__ void load_thresholds() {
#pragma unroll
    for (int i = 0; i < THREAD_QUERIES; ++i) threshold[i] = reinterpret_cast<const Score*>(state.thresholds)[work.slot(i)];
    if (__all_sync(ALL_LANES, open == ~0u)) return;
#pragma unroll
    for (int i = 0; i < THREAD_QUERIES; ++i)
      if (!(open >> i & 1)) threshold[i] = Score(2 * SCORE_RANGE<Stored>);
  }

 private:
  __device__ __forceinline__ void load_biases(int tile) {
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) bias[row] = __ldg(&work.bias(tile, row)->high);
  }
};

// Appends those rows to their queries' candidates: in bulk, since each costs an atomic's round trip.
template <class Stored>
struct Nominator : Comparer<Stored> {
  using Base = Comparer<Stored>;
  using Base::state, Base::work, Base::open;

  Hits* const queue;
  int queued = 0;

  __device__ __forceinline__ Nominator(const ScanState& state, Work work, Hits* queue) : Base(state, work), queue(queue) {}

  __device__ __forceinline__ void after_tile(Products<typename Base::Score>& products, int tile) {
    int largest[THREAD_ROWS];
    Base::find_largest(products, largest);
    if (__all_sync(ALL_LANES, (largest[0] & largest[1] & largest[2] & largest[3]) < 0)) return;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      if (largest[row] < 0) continue;
      // Registers cannot be indexed, but a row seldom reaches two of a thread's queries, so the largest margin serves all.
      const float margin = sizeof(Stored) == 1 ? __int2float_ru(largest[row]) : __int_as_float(largest[row]);
      queue[queued++] = {Base::reached(products, row), {u32(tile * TILE_ROWS + tile_row(row)), margin}};
    }
    if (__any_sync(ALL_LANES, queued > QUEUE_SIZE - THREAD_ROWS) && flush()) close_full_queries();
  }

  __device__ __forceinline__ void finish() { flush(); }

 private:
  __device__ __forceinline__ void close_full_queries() {
#pragma unroll 8
    for (int i = 0; i < THREAD_QUERIES; ++i)
      if (work.has(i) && __ldcg(state.counts + work.slot(i)) > state.capacity) open &= ~(1u << i);
    if constexpr (ARCH == 90) Base::load_thresholds();
  }

  // Empties the queue, with all of a lane's atomics in flight together. Returns whether some query had no room left.
  __device__ __forceinline__ bool flush() {
    Hits hits[QUEUE_SIZE];
#pragma unroll
    for (int i = 0; i < QUEUE_SIZE; ++i) hits[i] = i < queued ? queue[i] : Hits{};
    bool full = false;
    for (bool more = true; more;) {
      int slot[QUEUE_SIZE], place[QUEUE_SIZE];
      more = false;
#pragma unroll
      for (int i = 0; i < QUEUE_SIZE; ++i) {
        slot[i] = work.slot((__ffs(hits[i].queries) - 1) & 31);
        place[i] = hits[i].queries ? atomicAdd(state.counts + slot[i], 1) : -1;
        hits[i].queries &= hits[i].queries - 1;
        more |= hits[i].queries != 0;
      }
#pragma unroll
      for (int i = 0; i < QUEUE_SIZE; ++i) {
        if (place[i] >= int(state.capacity)) full = true, atomicMin(state.firsts + slot[i], hits[i].candidate.position);
        else if (place[i] >= 0) state.candidates[slot[i] * state.capacity + place[i]] = hits[i].candidate;
      }
    }
    queued = 0;
    return __any_sync(ALL_LANES, full);
  }
};

// Sets those rows' bits in the bitmap of each query's neighbourhood. Here a slot's `anchor` is its neighbourhood's
// number, by which the slots are sorted, and the bitmaps lie in place of the candidates, `capacity` words to each.
template <class Stored>
struct Marker : Comparer<Stored> {
  using Base = Comparer<Stored>;
  using Base::state, Base::work;

  u32 starts = 0;  // a bit for each query whose neighbourhood is not that of the one before
  u32 rows, stride, row_of[THREAD_ROWS];  // in the coming tile, as counted before the shuffle

  __device__ __forceinline__ Marker(const ScanState& state, Work work, Hits*) : Base(state, work) {
#pragma unroll 8
    for (int i = 1; i < THREAD_QUERIES; ++i)
      if (work.has(i)) starts |= u32(neighbourhood(i) != neighbourhood(i - 1)) << i;
    const u64 step = state.packed.whole.step;
    rows = state.packed.whole.rows, stride = TILE_ROWS * step % rows;
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) row_of[row] = (work.first_tile * TILE_ROWS + tile_row(row)) * step % rows;
  }

  __device__ __forceinline__ void after_tile(Products<typename Base::Score>& products, int tile) {
#pragma unroll
    for (int row = 0; row < THREAD_ROWS; ++row) {
      for (u32 queries = Base::reached(products, row); queries;) {
        const int query = __ffs(queries) - 1;
        u32* const marks = reinterpret_cast<u32*>(state.candidates) + neighbourhood(query) * state.capacity;
        atomicOr(marks + row_of[row] / 32, 1u << row_of[row] % 32);
        const u32 later_starts = starts & ~1u << query;
        queries &= -(later_starts & -later_starts);  // on to the next neighbourhood, if there is one
      }
      row_of[row] += stride;
      if (row_of[row] >= rows) row_of[row] -= rows;
    }
  }

  __device__ __forceinline__ void finish() {}

 private:
  __device__ __forceinline__ i64 neighbourhood(int query) const { return __ldg(&state.slots[work.slot(query)].anchor); }
};
