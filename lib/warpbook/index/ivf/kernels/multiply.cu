// Bounds on tensor cores: a tile of a list is decoded once, and multiplied by all of its visitors.
//
// The products are in float16, so each has its worst error taken off. What comes out is never above the true score,
// and select.cu computes true scores for the few rows that could matter.
#include "visits.cuh"

// Decodes one slab of 64 dimensions of a row into a tile, and returns the sum of their squares.
template <int DSUB, int NBITS>
__device__ __forceinline__ float decode_slab(const Index& index, const u8* row, int slab, char* tile) {
  constexpr int N = piece_length(DSUB, CHUNK_VALUES), PIECES = TILE_K / N;
  using Halves = Piece<__half, N>;
  union { Halves pieces[PIECES]; uint4 chunks[ROW_CHUNKS]; __half2 pairs[TILE_K / 2]; } decoded = {};
  const auto piece = [&](int i) {
    const u32 column = u32(slab) * TILE_K + i * N, sub = column / DSUB, codeword = (sub << NBITS) + code_of<NBITS>(row, sub);
    return *reinterpret_cast<const Halves*>(index.scaled_codebooks + u64(codeword) * DSUB + column % DSUB);
  };
  const int columns = index.dim - slab * TILE_K;
  if (columns >= TILE_K) {  // no branches, so that the loads are all in flight together
#pragma unroll
    for (int i = 0; i < PIECES; ++i) decoded.pieces[i] = piece(i);
  } else {
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      if (i * N < columns) decoded.pieces[i] = piece(i);
  }
#pragma unroll
  for (int i = 0; i < ROW_CHUNKS; ++i) *reinterpret_cast<uint4*>(tile + chunk_offset(threadIdx.x, i)) = decoded.chunks[i];
  float2 squares = {};
#pragma unroll
  for (int i = 0; i < TILE_K / 2; ++i) {
    const float2 pair = __half22float2(decoded.pairs[i]);
    squares.x += pair.x * pair.x, squares.y += pair.y * pair.y;
  }
  return squares.x + squares.y;
}

// One warpgroup a task: writes the least bound of every GROUP consecutive rows, for each visitor.
// Shared memory is half a tile of visitors, then the decoded rows: every slab if RESIDENT, else one at a time.
template <int DSUB, int NBITS, int GROUP, bool RESIDENT>
__global__ void __launch_bounds__(WARPGROUP, RESIDENT ? 4 : 3)
multiply_visits(const Index index, const Task* tasks, const uint4* __restrict__ packed, const Terms* terms, float* bounds) {
  constexpr int RUN = 4 * GROUP;  // the rows behind one 16-byte store
  constexpr int LOADS = WARPGROUP_ROWS * ROW_CHUNKS / WARPGROUP, ROWS_A_LOAD = WARPGROUP / ROW_CHUNKS;
  __shared__ __align__(8) float norms[TILE_ROWS];
  char *visitors = dynamic_shared(), *decoded = visitors + TILE_BYTES / 2;
  const Task task = tasks[blockIdx.x];
  const int slabs = ceil_div<int>(index.dim, TILE_K), quad = lane() % 4;
  const int rows = min(index.sizes[task.list] - i64(task.tile) * TILE_ROWS, i64(TILE_ROWS));

  uint4 ahead[LOADS];
  const auto fetch = [&](int first, int slab) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const i64 visit = task.first_visit + min(first + i * ROWS_A_LOAD + int(threadIdx.x) / ROW_CHUNKS, task.visits - 1);
      ahead[i] = packed[(visit * slabs + slab) * ROW_CHUNKS + threadIdx.x % ROW_CHUNKS];
    }
  };
  fetch(0, 0);

  // Each thread decodes one column of the product. Rows are dealt to the columns so that the 32 results which a
  // thread ends up holding for a visitor are runs of consecutive rows, and their minima need no shuffles.
  const int held = threadIdx.x / 8 * 2 + threadIdx.x % 2, holder = threadIdx.x % 8 / 2;
  const int position = (held / RUN * 4 + holder) * RUN + held % RUN, present = position < rows ? position : 0;
  const u8* row = index.row(index.directory[index.first_page[task.list] + task.tile * TILE_PAGES + present / PAGE], present % PAGE);

  float norm2;
  const auto decode = [&](int slab, char* tile) {
    norm2 = (slab ? norm2 : index.dim * FAINT) + decode_slab<DSUB, NBITS>(index, row, slab, tile);
    norms[threadIdx.x] = position >= rows ? no_row() : index.inner_product ? sqrtf(norm2) : norm2;
  };
  if constexpr (RESIDENT)
    for (int slab = 0; slab < slabs; ++slab) decode(slab, decoded + slab * TILE_BYTES);

  for (int first = 0; first < task.visits; first += WARPGROUP_ROWS) {
    Fragment products;
    for (int slab = 0; slab < slabs; ++slab) {
      char* tile = decoded + (RESIDENT ? slab * TILE_BYTES : 0);
      __syncthreads();  // the last product has been read
#pragma unroll
      for (int i = 0; i < LOADS; ++i)
        *reinterpret_cast<uint4*>(visitors + chunk_offset(i * ROWS_A_LOAD + threadIdx.x / ROW_CHUNKS, threadIdx.x % ROW_CHUNKS)) = ahead[i];
      if constexpr (!RESIDENT) decode(slab, tile);
      publish_tiles();
      __syncthreads();
      if (slab + 1 < slabs) fetch(first, slab + 1);
      else if (first + WARPGROUP_ROWS < task.visits) fetch(first + WARPGROUP_ROWS, 0);
      begin_products();
      multiply_tile(products, shared_address(visitors), shared_address(tile), slab > 0);
      commit_products();
      wait_products(products);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int visit = first + Fragment::row(2 * half);
      if (visit >= task.visits) continue;
      const Terms own = terms[task.first_visit + visit];
      float4* out = reinterpret_cast<float4*>(bounds + (i64(own.start) + task.tile * TILE_PAGES) * (PAGE / GROUP));
#pragma unroll
      for (int run = 0; run < 32 / RUN; ++run) {
        float least[4];
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
          const int n = run * RUN + j, i = n / 2 * 4 + 2 * half + n % 2;
          const float bound = fmaf(own.scale, products[i], own.weight * norms[Fragment::column(i)]);
          least[j / GROUP] = j % GROUP ? fminf(least[j / GROUP], bound) : bound;
        }
        if ((run * 4 + quad) * RUN / PAGE * PAGE < rows)
          out[run * 4 + quad] = {least[0] + own.bias, least[1] + own.bias, least[2] + own.bias, least[3] + own.bias};
      }
    }
  }
}
