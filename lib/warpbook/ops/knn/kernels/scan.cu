// Multiplies packed rows by packed queries on tensor cores, and shows each tile of products to a reader while it is
// still in registers. No product is ever written to memory.
#include "pipeline.cuh"
#include "readers.cuh"

// Scans the first `rows` positions, cut into `spans`. Each of a block's GROUPS warpgroups owns a tile of queries.
// RESIDENT is the number of tiles along a vector if the queries stay in shared memory, or 0 if they stream through it.
template <class Reader, int GROUPS, int RESIDENT>
__global__ void __launch_bounds__((GROUPS + 1) * WARPGROUP, 1)
scan(const char* query_tiles, i64 queries, const char* row_tiles, const float2* biases, i64 rows, i64 tiles_along,
     i64 spans, typename Reader::Arguments arguments) {
  constexpr int CONSUMERS = GROUPS * WARPGROUP, QUERY_BYTES = GROUPS * RESIDENT * TILE_BYTES;
  constexpr int STAGE_BYTES = (RESIDENT ? 1 : 1 + GROUPS) * TILE_BYTES;
  constexpr int QUEUE_BYTES = CONSUMERS / WARP * Nominator::QUEUE_SIZE * sizeof(Nominator::Hits);
  using Ring = Pipeline<STAGE_BYTES, stages_in(MAX_SHARED - QUERY_BYTES - QUEUE_BYTES, STAGE_BYTES), CONSUMERS>;
  // Left alone, two warpgroups multiply together and then read together, while the tensor cores idle.
  constexpr bool TAKE_TURNS = ARCH == 90 && GROUPS == 2 && RESIDENT > 0;

  const int k_tiles = RESIDENT ? RESIDENT : tiles_along, query_blocks = gridDim.x / u32(spans);
  const int query_block = blockIdx.x % query_blocks, span = blockIdx.x / query_blocks;
  const u32 tiles = ceil_div(int(rows), TILE_ROWS);
  const int first_tile = tiles * span / u32(spans), last_tile = tiles * (span + 1) / u32(spans);
  query_tiles += i64(query_block) * GROUPS * k_tiles * TILE_BYTES;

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
    const int first_query = query_block * CONSUMERS + group * WARPGROUP;
    const Work work{first_query, int(queries), first_tile, last_tile, int(rows), span, int(spans), biases};
    Reader reader(arguments, work, shared + QUERY_BYTES + Ring::BYTES);
    Products products;
    auto& [top, bottom] = products.halves;
    const int my_turn = 1 + group, their_turn = 2 - group;  // named barriers
    if (TAKE_TURNS && group == 1) signal_threads(their_turn, CONSUMERS);

    // At the head of the loop, the compiler would put off `before_tile` until the warpgroup's turn had come.
    reader.before_tile(products, first_tile);
    for (int tile = first_tile; tile < last_tile; reader.before_tile(products, ++tile)) {
      const bool they_go_on = group == 0 || tile + 1 < last_tile;
      if (TAKE_TURNS) sync_threads(my_turn, CONSUMERS);
#pragma unroll (ARCH == 90 && RESIDENT ? RESIDENT : 1)
      for (int k = 0; k < k_tiles; ++k) {
        const u32 stage = ring.acquire();
        const u32 query_tile = RESIDENT ? shared_address(shared) + (group * RESIDENT + k) * TILE_BYTES
                                        : stage + (1 + group) * TILE_BYTES;
        const bool keep = Reader::PRESETS_PRODUCTS || k > 0;
        begin_products();
        multiply_tile(top, stage, query_tile, keep);
        multiply_tile(bottom, stage + WARPGROUP_ROWS * ROW_BYTES, query_tile, keep);
        commit_products();
        if (TAKE_TURNS && k == k_tiles - 1 && they_go_on) signal_threads(their_turn, CONSUMERS);
        wait_products<1>(top);
        if (ARCH != 90 || k > 0) ring.release();  // Hopper still reads this stage, but is done with the one before
      }
      wait_products(top);
      wait_products(bottom);
      if (ARCH == 90) ring.release();
      reader.after_tile(products, tile);
    }
    reader.finish();
  }
}
