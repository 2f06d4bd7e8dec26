// Large float64 products: a block stages a few values of k for a tile of C through shared memory.
#include "loader.cuh"
#include "float64.cuh"

constexpr int ROWS = 128, COLUMNS = 128, WARP_ROWS = 32, WARP_COLUMNS = 64;
constexpr int WARPS_DOWN = ROWS / WARP_ROWS, THREADS = WARP * WARPS_DOWN * COLUMNS / WARP_COLUMNS;
constexpr int SLAB_K = 8, DEPTH = ARCH == 75 ? SLAB_K : 2 * SLAB_K;  // two stages must fit in Turing's 64 KB
constexpr int STAGES = MAX_SHARED < 128 << 10 ? 2 : 3;
static_assert(STAGES >= 2, "a stage must fill while another is read");

// Lies as the operand does, padded so that four rows of four values meet no bank twice.
template <int SIDE, bool ALONG_K>
struct Patch {
  double values[ALONG_K ? SIDE : DEPTH][(ALONG_K ? DEPTH : SIDE) + 4];

  __device__ double& at(int row, int k) { return ALONG_K ? values[row][k] : values[k][row]; }

  __device__ __forceinline__ void start_filling(const Operand<double>& x, i64 top, i64 k_begin, i64 k_end) {
    using Loader = PatchLoader<double, SIDE, DEPTH, THREADS, ALONG_K>;
    Loader::for_each(x, top, k_begin, k_end, [&](int i, const double* from, bool exists) {
      double& to = at(Loader::row(i), Loader::k(i));
      if constexpr (ARCH >= 80)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;"
                     :: "r"(shared_address(&to)), "l"(from), "r"(exists ? 8 : 0) : "memory");
      else
        to = exists ? __ldg(from) : 0;
    });
  }

  template <class Slab>
  __device__ __forceinline__ Slab slab(int top, int k) {
    Slab slab;
#pragma unroll
    for (int i = 0; i < Slab::LANE_ROWS; ++i)
#pragma unroll
      for (int j = 0; j < Slab::LANE_K; ++j) slab.values[i][j] = at(top + Slab::row(lane() / 4, i), k + 4 * j + lane() % 4);
    return slab;
  }
};

template <bool A_ALONG_K, bool B_ALONG_K>
struct Stage {
  Patch<ROWS, A_ALONG_K> a;
  Patch<COLUMNS, B_ALONG_K> b;
};

// Waits until all but the last PENDING stages are filled, and every thread has come this far.
template <int PENDING>
__device__ __forceinline__ void await_stage() {
  if constexpr (ARCH >= 80) asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
  __syncthreads();
}

// The stages take turns: while one is multiplied, the others are being filled.
template <bool A_ALONG_K, bool B_ALONG_K>
__global__ void __launch_bounds__(THREADS, 1) multiply_staged(const Arguments<double> given, const Shape shape) {
  using Block = Float64Block<double, WARP_ROWS, WARP_COLUMNS, STRIDED, STRIDED>;
  static_assert(STAGES * sizeof(Stage<A_ALONG_K, B_ALONG_K>) <= MAX_SHARED, "the stages must fit into shared memory");
  const auto stages = reinterpret_cast<Stage<A_ALONG_K, B_ALONG_K>*>(dynamic_shared());
  const Task task = shape.task(blockIdx.x);
  Problem<double> p(given, shape, task.batch, task.split);
  const i64 top = i64(task.tile_m) * ROWS, left = i64(task.tile_n) * COLUMNS;
  const int warp = threadIdx.x / WARP, own_top = warp % WARPS_DOWN * WARP_ROWS, own_left = warp / WARPS_DOWN * WARP_COLUMNS;

  in_pieces(p, task, 1, [&](i64 k_begin, i64 k_end) {
    auto fill = [&](int turn, i64 k) {  // even past the end: without a branch, it is scheduled among the products
      stages[turn].a.start_filling(p.a, top, k, k_end), stages[turn].b.start_filling(p.b, left, k, k_end);
      if constexpr (ARCH >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
    };
#pragma unroll 1
    for (int turn = 0; turn < STAGES - 1; ++turn) fill(turn, k_begin + turn * DEPTH);
    Block block;
    int turn = 0, idle = STAGES - 1;
#pragma unroll 1
    for (i64 k = k_begin; k < k_end; k += DEPTH, idle = turn, turn = (turn + 1) % STAGES) {
      await_stage<STAGES - 2>();
#pragma unroll
      for (int slab_k = 0; slab_k < DEPTH; slab_k += SLAB_K) {
        const auto a = stages[turn].a.template slab<Block::ASlab>(own_top, slab_k);
        const auto b = stages[turn].b.template slab<Block::BSlab>(own_left, slab_k);
        if (slab_k == 0) fill(idle, k + (STAGES - 1) * DEPTH);
        block.add(a, b);
      }
    }
    await_stage<0>();
    block.store(p, top + own_top, left + own_left);
  });
}
