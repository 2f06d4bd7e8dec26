// The smallest user of the tile core: C (128 x 128) = A * B^T, from packed tiles.
#include "pipeline.cuh"

using Ring = Pipeline<2 * TILE_BYTES, stages_in(MAX_SHARED, 2 * TILE_BYTES), 2 * WARPGROUP, 1>;

__global__ void __launch_bounds__(TILE_ROWS) pack(const float* matrix, char* tiles, i64 k) {
  for (int chunk = 0; chunk < ROW_CHUNKS; ++chunk) {
    float values[CHUNK_VALUES];
    for (int i = 0; i < CHUNK_VALUES; ++i) values[i] = matrix[threadIdx.x * k + blockIdx.x * TILE_K + chunk * CHUNK_VALUES + i];
    *reinterpret_cast<uint4*>(tiles + blockIdx.x * TILE_BYTES + chunk_offset(threadIdx.x, chunk)) = pack_chunk(values);
  }
}

__global__ void __launch_bounds__(Ring::THREADS, 1) product(const char* a, const char* b, float* c, i64 k_tiles) {
  Ring ring(dynamic_shared());
  const int first_row = threadIdx.x / WARPGROUP * WARPGROUP_ROWS;
  if (first_row == TILE_ROWS) {
    for (int k = 0; k < k_tiles && ring.is_loader(); ++k) {
      const u32 stage = ring.begin_fill(2 * TILE_BYTES);
      ring.copy(stage, a + k * TILE_BYTES, TILE_BYTES);
      ring.copy(stage + TILE_BYTES, b + k * TILE_BYTES, TILE_BYTES);
      ring.end_fill();
    }
    return;
  }
  Fragment sum;
  for (int k = 0; k < k_tiles; ++k) {
    const u32 stage = ring.acquire();
    begin_products();
    multiply_tile(sum, stage + first_row * ROW_BYTES, stage + TILE_BYTES, k > 0);
    commit_products();
    wait_products(sum);
    ring.release();
  }
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; ++i) c[(first_row + sum.row(i)) * TILE_ROWS + sum.column(i)] = sum[i];
}
