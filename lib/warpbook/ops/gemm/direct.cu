// Products that read their operands where they lie and sum in float64.
#include "wide.cuh"

// Adds up the blocks of DEEP warps that took turns along k, and stores the result.
template <int DEEP, class Block, class T>
__device__ __forceinline__ void store_together(const Block& block, const Problem<T>& p, int split, i64 top, i64 left) {
  constexpr int SIZE = Block::SUMS * WARP;
  double* sums = reinterpret_cast<double*>(dynamic_shared());  // [DEEP][SIZE]
#pragma unroll
  for (int i = 0; i < Block::SUMS; ++i) sums[threadIdx.x / WARP * SIZE + i * WARP + lane()] = block.sums[i / 4][i % 4];
  __syncthreads();
  for (int i = threadIdx.x / WARP; i < Block::SUMS; i += DEEP) {
    double sum = 0;
#pragma unroll
    for (int warp = 0; warp < DEEP; ++warp) sum += sums[warp * SIZE + i * WARP + lane()];
    p.store(split, top + Block::row(i), left + Block::column(i), sum);
  }
  __syncthreads();
}

// A block is DOWN x ACROSS x DEEP warps, each with ROWS x COLUMNS sums. Warps side by side share operands
// through L1, which suits a large C. Warps in depth take turns along k, which suits a thin one.
template <class T, int ROWS, int COLUMNS, int DOWN, int ACROSS, int DEEP, int AHEAD, Layout A_LAYOUT, Layout B_LAYOUT>
__global__ void __launch_bounds__(WARP * DOWN * ACROSS * DEEP) multiply_direct(Problem<T> p) {
  using Block = WideBlock<T, ROWS, COLUMNS, A_LAYOUT, B_LAYOUT>;
  static_assert(DEEP == 1 || DOWN * ACROSS == 1);
  const Share share = p.template share<DOWN * ROWS, ACROSS * COLUMNS>(blockIdx.x);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);  // tells the compiler that a warp agrees on it
  const i64 top = (i64(share.tile_m) * DOWN + warp % DOWN) * ROWS;
  const i64 left = (i64(share.tile_n) * ACROSS + warp / DOWN % ACROSS) * COLUMNS;
  const int turn = warp / (DOWN * ACROSS) * Block::ASlab::DEPTH;
  if (!p.holds(top, left)) return;

  // Float64 has no wider type to sum in, so a long sum is added to C in pieces, whose errors stay small.
  constexpr bool IN_PIECES = sizeof(T) == sizeof(double);
  constexpr int PIECE = 1024 * DEEP;
  i64 k = share.k_begin;
  do {
    Block block;
    block.template accumulate<DEEP, AHEAD>(p, top, left, k + turn, IN_PIECES ? min(k + PIECE, share.k_end) : share.k_end);
    if constexpr (DEEP == 1) block.store(p, share.split, top, left);
    else store_together<DEEP>(block, p, share.split, top, left);
    p.beta = 1;
  } while (IN_PIECES && (k += PIECE) < share.k_end);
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
