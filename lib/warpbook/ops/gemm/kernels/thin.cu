// Matrix-vector and other thin products, which are bound by reading the large operand once.
#include "wide.cuh"

// Adds up the blocks of WARPS warps that took turns along k, and stores the result.
template <int WARPS, class Block, class T>
__device__ __forceinline__ void store_together(const Block& block, const Problem<T>& p, int split, i64 top, i64 left) {
  constexpr int SIZE = Block::SUMS * WARP;
  double* sums = reinterpret_cast<double*>(dynamic_shared());  // [WARPS][SIZE]
#pragma unroll
  for (int i = 0; i < Block::SUMS; ++i) sums[threadIdx.x / WARP * SIZE + i * WARP + lane()] = block.sums[i / 4][i % 4];
  __syncthreads();
  for (int i = threadIdx.x / WARP; i < Block::SUMS; i += WARPS) {
    double sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum += sums[warp * SIZE + i * WARP + lane()];
    p.store(split, top + Block::row(i), left + Block::column(i), sum);
  }
  __syncthreads();
}

// A block computes ROWS x COLUMNS results. Its WARPS warps take turns along k, each AHEAD slabs ahead with its loads.
template <class T, int ROWS, int COLUMNS, int WARPS, int AHEAD, Layout A_LAYOUT, Layout B_LAYOUT>
__global__ void __launch_bounds__(WARP * WARPS) multiply_thin(Problem<T> p) {
  using Block = WideBlock<T, ROWS, COLUMNS, A_LAYOUT, B_LAYOUT>;
  const Share share = p.template share<ROWS, COLUMNS>(blockIdx.x);
  const i64 top = i64(share.tile_m) * ROWS, left = i64(share.tile_n) * COLUMNS;
  const int turn = threadIdx.x / WARP * Block::ASlab::DEPTH;
  in_pieces(p, share, WARPS, [&](i64 k_begin, i64 k_end) {
    Block block;
    block.template accumulate<WARPS, AHEAD>(p, top, left, k_begin + turn, k_end);
    store_together<WARPS>(block, p, share.split, top, left);
  });
}

// C = alpha (the sum of `splits` dense partial products, in a fixed order) + beta C. With none, it scales C.
template <class T>
__global__ void __launch_bounds__(256) add_splits(const Problem<T> p, const T* partials, i64 splits) {
  const i64 size = p.a.rows * p.b.rows, e = grid_thread();
  if (e >= size) return;
  double sum = 0;
#pragma unroll 8
  for (i64 split = 0; split < splits; ++split) sum += partials[split * size + e];
  p.store(0, e / p.b.rows, e % p.b.rows, sum);
}
