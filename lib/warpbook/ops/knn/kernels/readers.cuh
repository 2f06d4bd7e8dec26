// What the two scans do with each tile of products. A thread sees 4 of the tile's rows against 32 of its queries.
#pragma once
#include "tiles.cuh"

struct Products {
  static constexpr int ROWS = 4, QUERIES = 32;
  Fragment halves[2];  // the tile's first 64 rows, and its last

  __device__ __forceinline__ float& at(int row, int query) {
    return halves[row / 2][query / 2 * 4 + row % 2 * 2 + query % 2];
  }
  // Which of the tile's rows and queries those are. `place` is the thread's in its quad.
  __device__ static int tile_row(int row) { return row / 2 * WARPGROUP_ROWS + Fragment::row(row % 2 * 2); }
  __device__ static int tile_query(int query, int place = lane() % 4) { return query / 2 * 8 + place * 2 + query % 2; }
};

// A warpgroup's part of a scan: 128 queries against a span of tiles.
struct Work {
  int first_query, queries, first_tile, last_tile, rows, span, spans;
  const float2* biases;

  template <bool HIGH>
  __device__ __forceinline__ void load_biases(float (&bias)[Products::ROWS], int tile) const {
    const float* of_tile = &biases[min(tile, last_tile - 1) * TILE_ROWS].x + HIGH;
#pragma unroll
    for (int row = 0; row < Products::ROWS; ++row) bias[row] = __ldg(of_tile + 2 * Products::tile_row(row));
  }
};

// Keeps a thread's best low score for each query, which makes 32 `scores` for each query and span.
// Every row of its tiles must be a real one.
struct Sampler {
  static constexpr bool PRESETS_PRODUCTS = false;
  struct Arguments { float* scores; };

  const Arguments out;
  const Work work;
  float best[Products::QUERIES], bias[Products::ROWS];

  __device__ __forceinline__ Sampler(Arguments out, Work work, char*) : out(out), work(work) {
#pragma unroll
    for (float& score : best) score = -infinity();
  }

  __device__ __forceinline__ void before_tile(Products&, int tile) { work.load_biases<false>(bias, tile); }

  __device__ __forceinline__ void after_tile(Products& products, int tile) {
#pragma unroll
    for (int i = 0; i < Products::QUERIES; ++i)
#pragma unroll
      for (int row = 0; row < Products::ROWS; ++row) best[i] = fmaxf(best[i], products.at(row, i) + bias[row]);
  }

  __device__ __forceinline__ void finish() {
#pragma unroll
    for (int i = 0; i < Products::QUERIES; ++i)
      if (const i64 query = work.first_query + Products::tile_query(i); query < work.queries)
        out.scores[(query * work.spans + work.span) * 32 + threadIdx.x % WARPGROUP / 4] = best[i];
  }
};

// Records the rows whose high score reaches the query's threshold. The products start at bias - threshold, so the test
// is a sign bit, and one shift per pair collects those bits. A warp queues its hits in shared memory and hands them
// over in bulk, since each costs an atomic's round trip.
struct Nominator {
  static constexpr bool PRESETS_PRODUCTS = true;
  static constexpr int QUEUED_PER_LANE = 8, QUEUE_SIZE = QUEUED_PER_LANE * WARP;
  struct Arguments { const float* thresholds; int* counts; u32* nominees; i64 capacity; };
  struct alignas(8) Hits { u32 queries, owner; };  // a bit for each query; 4 * the row's position + `place`

  const Arguments out;
  const Work work;
  Hits* const queue;
  int queued = 0;
  u32 open;  // a bit for each query that exists and has room for more nominees
  float threshold[Products::QUERIES], bias[Products::ROWS];

  __device__ __forceinline__ Nominator(Arguments out, Work work, char* shared)
      : out(out), work(work), queue(reinterpret_cast<Hits*>(shared) + threadIdx.x / WARP * QUEUE_SIZE) {
    open = open_queries(false);
    load_thresholds();
    work.load_biases<true>(bias, work.first_tile);
  }

  __device__ __forceinline__ void before_tile(Products& products, int tile) {
    if constexpr (ARCH != 90) load_thresholds();  // only Hopper has the registers to keep them
#pragma unroll
    for (int row = 0; row < Products::ROWS; ++row)
#pragma unroll
      for (int i = 0; i < Products::QUERIES; ++i) products.at(row, i) = bias[row] - threshold[i];
    work.load_biases<true>(bias, tile + 1);
  }

  __device__ __forceinline__ void after_tile(Products& products, int tile) {
    u32 misses[Products::ROWS] = {};
#pragma unroll
    for (int i = Products::QUERIES - 1; i >= 0; --i)
#pragma unroll
      for (int row = 0; row < Products::ROWS; ++row)
        misses[row] = __funnelshift_l(__float_as_uint(products.at(row, i)), misses[row], 1);
    if (__any_sync(ALL_LANES, open & ~(misses[0] & misses[1] & misses[2] & misses[3]))) {
#pragma unroll
      for (int row = 0; row < Products::ROWS; ++row)
        push(open & ~misses[row], tile * TILE_ROWS + Products::tile_row(row));
    }
    if (queued > QUEUE_SIZE - Products::ROWS * WARP && flush()) open = open_queries(true);
  }

  __device__ __forceinline__ void finish() { flush(); }

 private:
  __device__ __forceinline__ void load_thresholds() {
    const float* of_tile = out.thresholds + work.first_query;
#pragma unroll
    for (int i = 0; i < Products::QUERIES; ++i) threshold[i] = of_tile[Products::tile_query(i)];
  }

  __device__ __forceinline__ u32 open_queries(bool some_are_full) const {
    u32 bits = 0;
#pragma unroll 8
    for (int i = 0; i < Products::QUERIES; ++i)
      if (const int query = work.first_query + Products::tile_query(i); query < work.queries)
        bits |= u32(!some_are_full || __ldcg(out.counts + query) <= out.capacity) << i;
    return bits;
  }

  __device__ __forceinline__ void push(u32 queries, u32 position) {
    const bool hit = queries && position < work.rows;
    const u32 lanes = __ballot_sync(ALL_LANES, hit);
    if (hit) queue[queued + __popc(lanes & ((1u << lane()) - 1))] = {queries, 4 * position + lane() % 4};
    queued += __popc(lanes);
  }

  // Empties the queue, with all of a lane's atomics in flight together. Returns whether some query had no room left.
  __device__ __forceinline__ bool flush() {
    __syncwarp();
    Hits hits[QUEUED_PER_LANE];
#pragma unroll
    for (int i = 0; i < QUEUED_PER_LANE; ++i) hits[i] = i * WARP + lane() < queued ? queue[i * WARP + lane()] : Hits{};
    bool full = false;
    for (bool more = true; more;) {
      int query[QUEUED_PER_LANE], slot[QUEUED_PER_LANE];
      more = false;
#pragma unroll
      for (int i = 0; i < QUEUED_PER_LANE; ++i) {
        query[i] = work.first_query + Products::tile_query((__ffs(hits[i].queries) - 1) & 31, hits[i].owner % 4);
        slot[i] = hits[i].queries ? atomicAdd(out.counts + query[i], 1) : -1;
        hits[i].queries &= hits[i].queries - 1;
        more |= hits[i].queries != 0;
      }
#pragma unroll
      for (int i = 0; i < QUEUED_PER_LANE; ++i) {
        if (slot[i] >= int(out.capacity)) full = true;
        else if (slot[i] >= 0) out.nominees[query[i] * out.capacity + slot[i]] = hits[i].owner / 4;
      }
    }
    queued = 0;
    __syncwarp();
    return __any_sync(ALL_LANES, full);
  }
};
