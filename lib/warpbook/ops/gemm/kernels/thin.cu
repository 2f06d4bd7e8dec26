// Matrix-vector and other thin products, which are bound by reading the large operand once.
#include "float64.cuh"

// Adds up the blocks of WARPS warps that took turns along k, and stores the result.
template <int WARPS, class Block, class T>
__device__ __forceinline__ void store_together(const Block& block, const Problem<T>& p, i64 top, i64 left) {
  constexpr int SIZE = Block::SUMS * WARP;
  double* sums = reinterpret_cast<double*>(dynamic_shared());  // [WARPS][SIZE]
#pragma unroll
  for (int i = 0; i < Block::SUMS; ++i) sums[threadIdx.x / WARP * SIZE + i * WARP + lane()] = block.sums[i / 4][i % 4];
  __syncthreads();
  for (int i = threadIdx.x / WARP; i < Block::SUMS; i += WARPS) {
    double sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) sum += sums[warp * SIZE + i * WARP + lane()];
    p.store(top + Block::row(i), left + Block::column(i), sum);
  }
  __syncthreads();
}

// A block computes ROWS x COLUMNS results. Its WARPS warps take turns along k, each PREFETCH slabs ahead with its loads.
template <class T, int ROWS, int COLUMNS, int WARPS, int PREFETCH, Layout A_LAYOUT, Layout B_LAYOUT>
__global__ void __launch_bounds__(WARP * WARPS) multiply_thin(const Arguments<T> given, const Shape shape) {
  using Block = Float64Block<T, ROWS, COLUMNS, A_LAYOUT, B_LAYOUT>;
  const Task task = shape.task(blockIdx.x);
  Problem<T> p(given, shape, task.batch, task.split);
  const i64 top = i64(task.tile_m) * ROWS, left = i64(task.tile_n) * COLUMNS;
  const int turn = threadIdx.x / WARP * Block::ASlab::DEPTH;
  in_pieces(p, task, WARPS, [&](i64 k_begin, i64 k_end) {
    Block block;
    block.template accumulate<WARPS, PREFETCH>(p, top, left, k_begin + turn, k_end);
    store_together<WARPS>(block, p, top, left);
  });
}

constexpr int SMALL_WARPS = 4;

// The same with a task for each warp, for a k too short to take turns along: above all, batches of small matrices.
template <class T, int ROWS, int COLUMNS, int PREFETCH, Layout A_LAYOUT, Layout B_LAYOUT>
__global__ void __launch_bounds__(WARP * SMALL_WARPS, 4) multiply_small(const Arguments<T> given, const Shape shape) {
  const u32 index = blockIdx.x * SMALL_WARPS + threadIdx.x / WARP;
  if (index >= shape.tasks) return;
  const Task task = shape.task(index);
  Problem<T> p(given, shape, task.batch, task.split);
  const i64 top = i64(task.tile_m) * ROWS, left = i64(task.tile_n) * COLUMNS;
  in_pieces(p, task, 1, [&](i64 k_begin, i64 k_end) {
    Float64Block<T, ROWS, COLUMNS, A_LAYOUT, B_LAYOUT> block;
    block.template accumulate<1, PREFETCH>(p, top, left, k_begin, k_end);
    block.store(p, top, left);
  });
}

// C = alpha (the sum of the splits' dense products, in a fixed order) + beta C + bias. They lie at `given.a`, as
// [batch][split][m][n]. With no splits, it only scales C and adds the bias.
template <class T>
__global__ void __launch_bounds__(256) add_splits(const Arguments<T> given, const Shape shape) {
  constexpr u32 AT_ONCE = 8;  // loads in flight
  await_earlier_launches();
  const i64 size = shape.m * shape.n, batch = grid_thread() / size, e = grid_thread() % size;
  if (batch >= shape.inner.size * shape.middle.size * shape.outer.size) return;
  const T* partials = given.a + batch * shape.splits * size + e;
  double sum = 0;
#pragma unroll 1
  for (u32 first = 0; first < shape.splits; first += AT_ONCE) {
    T some[AT_ONCE];
#pragma unroll
    for (u32 i = 0; i < AT_ONCE; ++i, partials += size) some[i] = first + i < shape.splits ? *partials : 0;
#pragma unroll
    for (const T partial : some) sum += partial;
  }
  Problem<T>(given, shape, batch, 0).store(e / shape.n, e % shape.n, sum);
}
