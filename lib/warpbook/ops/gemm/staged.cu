// Large products summed in float64: a block stages 128 rows of each operand through shared memory.
#include "loader.cuh"
#include "wide.cuh"

constexpr int THREADS = 256, SIDE = 128, WARP_ROWS = 32, WARP_COLUMNS = 64;
constexpr int SLAB_K = 8, DEPTH = ARCH == 75 ? SLAB_K : 2 * SLAB_K;  // two stages must fit in Turing's 64 KB

// Lies as the operand does, padded so that four rows of four values meet no bank twice.
template <bool ALONG_K>
struct Patch {
  double values[ALONG_K ? SIDE : DEPTH][(ALONG_K ? DEPTH : SIDE) + 4];

  __device__ double& at(int row, int k) { return ALONG_K ? values[row][k] : values[k][row]; }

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

// Two stages take turns: while one is multiplied, the next is on its way through registers.
template <class T, bool A_ALONG_K, bool B_ALONG_K, int MODE = 0>
__global__ void __launch_bounds__(THREADS) multiply_staged(Problem<T> p) {
  using Block = WideBlock<double, WARP_ROWS, WARP_COLUMNS, STRIDED, STRIDED>;
  struct Stage {
    Patch<A_ALONG_K> a;
    Patch<B_ALONG_K> b;
  }* const stages = reinterpret_cast<Stage*>(dynamic_shared());
  const Share share = p.template share<SIDE, SIDE>(blockIdx.x);
  const i64 top = i64(share.tile_m) * SIDE, left = i64(share.tile_n) * SIDE;
  const int warp = threadIdx.x / WARP, own_top = warp / 2 * WARP_ROWS, own_left = warp % 2 * WARP_COLUMNS;

  in_pieces(p, share, 1, [&](i64 k_begin, i64 k_end) {
    PatchLoader<T, SIDE, DEPTH, THREADS, A_ALONG_K> a;
    PatchLoader<T, SIDE, DEPTH, THREADS, B_ALONG_K> b;
    auto fetch = [&](i64 k) { a.fetch(p.a, top, k, k_end), b.fetch(p.b, left, k, k_end); };
    auto deliver = [&](int stage) {
      a.deliver([&](int row, int k, double value) { stages[stage].a.at(row, k) = value; });
      b.deliver([&](int row, int k, double value) { stages[stage].b.at(row, k) = value; });
    };
    Block block;
    fetch(k_begin);
    deliver(0);
    fetch(k_begin + DEPTH);
    __syncthreads();
    int stage = 0;
#pragma unroll 1
    for (i64 k = k_begin; k < k_end; k += DEPTH, stage ^= 1)
#pragma unroll
      for (int slab_k = 0; slab_k < DEPTH; slab_k += SLAB_K) {
        const bool last = slab_k + SLAB_K == DEPTH;
        if (last) deliver(stage ^ 1);
        if (last && MODE & 1) fetch(k + 2 * DEPTH);
        const auto a_slab = stages[stage].a.template slab<Block::ASlab>(own_top, slab_k);
        const auto b_slab = stages[stage].b.template slab<Block::BSlab>(own_left, slab_k);
        if (last) {  // with a slab in hand, so that the tensor cores have work straight after the barrier
          __syncthreads();
          if (!(MODE & 1)) fetch(k + 2 * DEPTH);
        }
        block.template add<(MODE & 2) != 0>(a_slab, b_slab);
      }
    block.store(p, share.split, top + own_top, left + own_left);
  });
}
