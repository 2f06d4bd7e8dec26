// Multiplies packed rows by packed queries on tensor cores. No product is ever written to memory.
//
// A warpgroup owns 128 queries, and a thread sees 32 of them against 4 rows of each tile. There are two scans:
//   sampling     keeps each thread's best low score for each query, from which refine.cu chooses the thresholds;
//   nominating   records the rows whose high score reaches the threshold. Its accumulators start at
//                bias[row] - threshold[query], so the test is a sign bit, and one shift per pair collects those bits.
#include "pipeline.cuh"

// Which of its warpgroup's queries a thread's i-th is, given the thread's place in its quad.
__device__ inline int tile_query(int i, int place) { return (i >> 1) * 8 + place * 2 + (i & 1); }

// A warp collects its nominations here and hands them over in bulk, since each costs an atomic's round trip.
struct Queue {
  static constexpr int PER_LANE = 8, CAPACITY = PER_LANE * WARP;
  uint2* entries;  // x: a bit for each of a thread's 32 queries; y: 4 * position + the thread's place in its quad
  int size = 0;

  __device__ void push(u32 hits, u32 position) {
    const u32 lanes = __ballot_sync(ALL_LANES, hits);
    if (hits) entries[size + __popc(lanes & ((1u << lane()) - 1))] = {hits, 4 * position + lane() % 4};
    size += __popc(lanes);
  }

  // Returns whether some query had no room left.
  __device__ __forceinline__ bool flush(int first_query, int* counts, u32* nominees, int capacity) {
    bool full = false;
    __syncwarp();
    uint2 entry[PER_LANE];
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) entry[i] = i * WARP + lane() < size ? entries[i * WARP + lane()] : uint2{};
    for (u32 left = 1; left;) {
      int query[PER_LANE], slot[PER_LANE];
      left = 0;
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        query[i] = first_query + tile_query(__ffs(entry[i].x) - 1, entry[i].y % 4);
        slot[i] = entry[i].x ? atomicAdd(counts + query[i], 1) : -1;
        left |= entry[i].x &= entry[i].x - 1;
      }
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) {
        if (u32(slot[i]) < capacity) nominees[i64(query[i]) * capacity + slot[i]] = entry[i].y / 4;
        full |= slot[i] >= capacity;
      }
    }
    size = 0;
    __syncwarp();
    return __any_sync(ALL_LANES, full);
  }
};

// Where a pair is in a thread's two fragments, each of which covers half of the tile's rows.
__device__ __forceinline__ float& pair(Fragment (&halves)[2], int row, int query) {
  return halves[row / 2][query / 2 * 4 + row % 2 * 2 + query % 2];
}
__device__ inline int tile_row(int row) { return row / 2 * WARPGROUP_ROWS + Fragment::row(row % 2 * 2); }

// Scans the first `rows` positions, cut into `splits` spans, with GROUPS tiles of queries to a block.
// RESIDENT is the number of tiles along a vector if the queries stay in shared memory, or 0 if they stream through it.
// SAMPLING takes whole tiles, and writes 32 `scores` per query and span. Otherwise `counts` and `nominees` are filled.
template <int GROUPS, int RESIDENT, bool SAMPLING>
__global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1)
scan(const char* query_tiles, i64 query_count, const char* row_tiles, const float2* biases, i64 tiles_along, i64 rows,
     i64 splits, float* scores, const float* thresholds, int* counts, u32* nominees, i64 capacity) {
  constexpr int CONSUMERS = GROUPS * WARPGROUP, QUERY_BYTES = GROUPS * RESIDENT * TILE_BYTES;
  constexpr int STAGE_BYTES = (RESIDENT ? 1 : 1 + GROUPS) * TILE_BYTES;
  constexpr int QUEUE_BYTES = CONSUMERS / WARP * Queue::CAPACITY * sizeof(uint2), LIMIT_BYTES = CONSUMERS * sizeof(float);
  constexpr int STAGES = stages_in(MAX_SHARED - QUERY_BYTES - QUEUE_BYTES - LIMIT_BYTES, STAGE_BYTES);
  using Ring = Pipeline<STAGE_BYTES, STAGES, CONSUMERS>;
  // Left alone, two warpgroups multiply together and then test together, while the tensor cores idle.
  constexpr bool TAKE_TURNS = ARCH == 90 && GROUPS == 2 && RESIDENT > 0;

  const int k_tiles = RESIDENT ? RESIDENT : tiles_along, query_blocks = gridDim.x / u32(splits);
  const int query_block = blockIdx.x % query_blocks, split = blockIdx.x / query_blocks;
  const u32 tiles = ceil_div(int(rows), TILE_ROWS);
  const int first_tile = tiles * split / u32(splits), last_tile = tiles * (split + 1) / u32(splits);
  query_tiles += i64(query_block) * GROUPS * k_tiles * TILE_BYTES;

  char* const shared = dynamic_shared();
  char* const queues = shared + QUERY_BYTES + Ring::BYTES;
  float* const limits = reinterpret_cast<float*>(queues + QUEUE_BYTES);
#pragma unroll 8
  for (int chunk = threadIdx.x; chunk < QUERY_BYTES / CHUNK_BYTES; chunk += Ring::THREADS)
    reinterpret_cast<uint4*>(shared)[chunk] = __ldg(reinterpret_cast<const uint4*>(query_tiles) + chunk);
  publish_tiles();
  if (const int query = query_block * CONSUMERS + threadIdx.x; !SAMPLING && threadIdx.x < CONSUMERS)
    limits[threadIdx.x] = thresholds[min(query, int(query_count) - 1)];
  Ring ring(shared + QUERY_BYTES);

  if (threadIdx.x >= CONSUMERS) {
    if constexpr (GROUPS == 2) lower_registers<40>();
    if (!ring.is_loader()) return;
    for (int tile = first_tile; tile < last_tile; ++tile)
      for (int k = 0; k < k_tiles; ++k) {
        const u32 stage = ring.begin_fill(STAGE_BYTES);
        ring.copy(stage, row_tiles + (i64(tile) * k_tiles + k) * TILE_BYTES, TILE_BYTES);
        for (int group = 0; group < (RESIDENT ? 0 : GROUPS); ++group)
          ring.copy(stage + (1 + group) * TILE_BYTES, query_tiles + (group * k_tiles + k) * TILE_BYTES, TILE_BYTES);
        ring.end_fill();
      }
  } else {
    if constexpr (GROUPS == 2) raise_registers<232>();
    const int group = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that it is uniform
    const int first_query = query_block * CONSUMERS + group * WARPGROUP;
    Queue queue{reinterpret_cast<uint2*>(queues) + threadIdx.x / WARP * Queue::CAPACITY};
    Fragment halves[2];
    float of_query[32], bias[4];  // of_query: the best scores, or the thresholds
    const auto load_queries = [&] {
#pragma unroll
      for (int i = 0; i < 32; ++i) of_query[i] = SAMPLING ? -infinity() : limits[group * WARPGROUP + tile_query(i, lane() % 4)];
    };
    const auto load_biases = [&](int tile) {
      const float2* of_tile = biases + min(tile, last_tile - 1) * TILE_ROWS;
#pragma unroll
      for (int row = 0; row < 4; ++row) bias[row] = __ldg(SAMPLING ? &of_tile[tile_row(row)].x : &of_tile[tile_row(row)].y);
    };
    // Called at the foot of the loop: at its head, the compiler would put these sums off until the warpgroup's turn.
    const auto start_tile = [&](int tile) {
      if (SAMPLING) return load_biases(tile);
      if (ARCH != 90) load_queries();  // there are no registers to keep them in
#pragma unroll
      for (int i = 0; i < 4 * 32; ++i) pair(halves, i / 32, i % 32) = bias[i / 32] - of_query[i % 32];
      load_biases(tile + 1);
    };
    const auto open_queries = [&](bool any_may_be_full) {
      u32 bits = 0;
#pragma unroll 8
      for (int i = 0; i < 32; ++i)
        if (const int query = first_query + tile_query(i, lane() % 4); query < int(query_count))
          bits |= u32(!any_may_be_full || __ldcg(counts + query) <= capacity) << i;
      return bits;
    };
    u32 open = open_queries(false);  // a query that runs out of room stops nominating
    load_queries(), load_biases(first_tile), start_tile(first_tile);
    if (TAKE_TURNS && group == 1) signal_threads(1, CONSUMERS);

    for (int tile = first_tile; tile < last_tile; start_tile(++tile)) {
      if (TAKE_TURNS) sync_threads(1 + group, CONSUMERS);
#pragma unroll (ARCH == 90 && RESIDENT ? RESIDENT : 1)
      for (int k = 0; k < k_tiles; ++k) {
        const u32 stage = ring.acquire();
        const u32 queries = RESIDENT ? shared_address(shared) + (group * RESIDENT + k) * TILE_BYTES : stage + (1 + group) * TILE_BYTES;
        begin_products();
        multiply_tile(halves[0], stage, queries, !SAMPLING || k > 0);
        multiply_tile(halves[1], stage + WARPGROUP_ROWS * ROW_BYTES, queries, !SAMPLING || k > 0);
        commit_products();
        if (TAKE_TURNS && k == k_tiles - 1 && (group == 0 || tile + 1 < last_tile)) signal_threads(2 - group, CONSUMERS);
        wait_products<1>(halves[0]);
        if (ARCH != 90 || k > 0) ring.release();  // Hopper is still reading this stage, but is done with the one before
      }
      wait_products(halves[0]), wait_products(halves[1]);
      if (ARCH == 90) ring.release();

      if constexpr (SAMPLING) {
#pragma unroll
        for (int i = 0; i < 4 * 32; ++i) of_query[i % 32] = fmaxf(of_query[i % 32], pair(halves, i / 32, i % 32) + bias[i / 32]);
        continue;
      }
      u32 misses[4] = {};
#pragma unroll
      for (int i = 4 * 32 - 1; i >= 0; --i)
        misses[i % 4] = __funnelshift_l(__float_as_uint(pair(halves, i % 4, i / 4)), misses[i % 4], 1);
      if (__any_sync(ALL_LANES, open & ~(misses[0] & misses[1] & misses[2] & misses[3]))) {
#pragma unroll
        for (int row = 0; row < 4; ++row) {
          const int position = tile * TILE_ROWS + tile_row(row);
          queue.push(position < int(rows) ? open & ~misses[row] : 0, position);
        }
      }
      if (queue.size > (tile + 1 < last_tile ? Queue::CAPACITY - 4 * WARP : 0) && queue.flush(first_query, counts, nominees, capacity))
        open = open_queries(true);
    }

    if constexpr (SAMPLING) {
#pragma unroll
      for (int i = 0; i < 32; ++i)
        if (const int query = first_query + tile_query(i, lane() % 4); query < query_count)
          scores[(query * splits + split) * 32 + threadIdx.x % WARPGROUP / 4] = of_query[i];
    }
  }
}
