// Multiplies packed rows by packed queries on tensor cores, and shows each tile of products to a reader while it is
// still in registers. No product is ever written to memory.
#include "pipeline.cuh"
#include "readers.cuh"

template <int GROUPS, int RESIDENT>
struct ScanMemory {
  static constexpr int QUERY_BYTES = GROUPS * RESIDENT * TILE_BYTES;
  static constexpr int STAGE_BYTES = (RESIDENT ? 1 : 1 + GROUPS) * TILE_BYTES;
  static constexpr int STAGES = stages_in(MAX_SHARED - QUERY_BYTES, STAGE_BYTES);
};

template <class Stored, class T>
__device__ __forceinline__ void multiply(FragmentOf<T>& products, u32 rows, u32 queries, bool keep) {
  if constexpr (IS_BITS<Stored>) multiply_bit_tile(products, rows, queries, keep);
  else multiply_tile(products, rows, queries, keep);
}

// Each of a block's GROUPS warpgroups owns a tile of queries, of the same part, and scans one span of that part's rows.
// RESIDENT is the number of tiles along a vector if the queries stay in shared memory, or 0 if they stream through it.
template <template <class> class Reading, class Stored, int GROUPS, int RESIDENT>
__global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1) scan(const __grid_constant__ ScanState state) {
  using Reader = Reading<Stored>;
  using Memory = ScanMemory<GROUPS, RESIDENT>;
  constexpr int CONSUMERS = GROUPS * WARPGROUP, QUERY_BYTES = Memory::QUERY_BYTES, STAGE_BYTES = Memory::STAGE_BYTES;
  using Ring = Pipeline<STAGE_BYTES, Memory::STAGES, CONSUMERS, 2>;
  // Left alone, two warpgroups multiply together and then read together, while the tensor cores idle.
  constexpr int TURN = ARCH == 90 && GROUPS == 2 && RESIDENT <= Memory::STAGES ? RESIDENT : 0;
  constexpr int UNROLLED = ARCH == 90 && RESIDENT ? RESIDENT : 1;

  const int k_tiles = RESIDENT ? RESIDENT : ceil_div(int(state.queries.dim), Precision<Stored>::TILE);
  const u32 spans = Reader::SAMPLES ? state.sample_spans : state.spans;
  const int query_blocks = gridDim.x / spans, query_block = blockIdx.x % query_blocks, span = blockIdx.x / query_blocks;
  const Part part = state.packed.part(state.query_tile(query_block * GROUPS).part);
  const bool some = Reader::SAMPLES && state.halvings;
  const u32 tiles = some ? int(part.rows) / TILE_ROWS >> state.halvings : ceil_div(int(part.rows), TILE_ROWS);
  const int first_tile = tiles * span / spans, last_tile = tiles * (span + 1) / spans;
  const char* const query_tiles = state.packed_queries + i64(query_block) * GROUPS * k_tiles * TILE_BYTES;
  const char* const row_tiles = state.packed.tiles + part.first_tile * k_tiles * TILE_BYTES;

  char* const shared = dynamic_shared();
#pragma unroll 8
  for (int chunk = threadIdx.x; chunk < QUERY_BYTES / CHUNK_BYTES; chunk += Ring::THREADS)
    reinterpret_cast<uint4*>(shared)[chunk] = __ldg(reinterpret_cast<const uint4*>(query_tiles) + chunk);
  publish_tiles();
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
    const Bias* const biases = state.packed.biases + part.first_tile * TILE_ROWS;
    Hits queue[QUEUE_SIZE];
    Reader reader(state, Work{state.query_tile(query_block * GROUPS + group), first_tile, last_tile, span, biases}, queue);
    Products<typename Reader::Score> products;
    auto& [top, bottom] = products.halves;
    const Turns<Ring, TURN> turns(group);

    // At the head of the loop, the compiler would put off `before_tile` until the warpgroup's turn had come.
    reader.before_tile(products, first_tile);
    for (int tile = first_tile; tile < last_tile; reader.before_tile(products, ++tile)) {
      turns.wait();
#pragma unroll UNROLLED
      for (int k = 0; k < k_tiles; ++k) {
        const u32 stage = ring.acquire();
        const u32 query_tile = RESIDENT ? shared_address(shared) + (group * RESIDENT + k) * TILE_BYTES
                                        : stage + (1 + group) * TILE_BYTES;
        const bool keep = !Reader::SAMPLES || k > 0;
        begin_products();
        multiply<Stored>(top, stage, query_tile, keep);
        multiply<Stored>(bottom, stage + WARPGROUP_ROWS * ROW_BYTES, query_tile, keep);
        commit_products();
        turns.pass_after(k);
        wait_products<1>(top);
        if (ARCH != 90 || k > 0) ring.release();  // Hopper still reads this stage, but is done with the one before
      }
      wait_products(top);
      wait_products(bottom);
      if (ARCH == 90) ring.release();
      reader.after_tile(products, tile);
    }
    reader.finish();
    turns.finish();
  }
}
