// Float32 products from three float16 ones: low x high, high x low and high x high.
#include "guard.cuh"
#include "outbox.cuh"
#include "terms.cuh"

constexpr int CONSUMERS = 2 * WARPGROUP;

// Adds one span's sum to `total`, with its scales undone. Each lane holds two pairs of columns' scales for its warp.
__device__ __forceinline__ void add_span(Fragment& total, const Fragment& sum, const float (&of_row)[2], const float2 (&held)[2]) {
#pragma unroll
  for (int i = 0; i < Fragment::SIZE; i += 4) {
    const int holder = i % WARP + lane() % 4;
    const float of_column[2] = {__shfl_sync(ALL_LANES, held[i / WARP].x, holder),
                                __shfl_sync(ALL_LANES, held[i / WARP].y, holder)};
#pragma unroll
    for (int j = 0; j < 4; ++j) total[i + j] += sum[i + j] * (of_row[j / 2] * of_column[j % 2]);
  }
}

// A warpgroup's half of one share. `total` comes holding the last share's results, and `outbox` is still sending them.
template <class A, int MODE, class Ring>
__device__ __forceinline__ void multiply_share(const Problem<float>& p, const Packed& packed, const Share& share, i64 top,
                                               Ring& ring, Fragment& total, Outbox& outbox) {
  const i64 left = i64(share.tile_n) * TILE_ROWS, b_row = packed.first_b_row + left;
  const Profile* profiles = packed.profiles + share.split * packed.rows + b_row;
  prefetch_line(profiles + 4 * lane());
  A a(p, packed, share, top);

  const float* scales = packed.first_scales(share.split);
  const int tiles = ceil_div<int>(share.k_end - share.k_begin, TILE_K);
  if (!(MODE & 1)) total = {};
  for (int first = 0; first < tiles; first += SPAN_TILES, scales += packed.rows) {
    const float2* pairs = reinterpret_cast<const float2*>(scales + b_row) + lane();  // asked for now, used after the span
    const float2 of_columns[2] = {__ldg(pairs), __ldg(pairs + WARP)};
    const float of_row[2] = {a.scale(scales, 0), a.scale(scales, 1)};
    Fragment sum = {};
#pragma unroll 1
    for (int tile = min(tiles - first, SPAN_TILES); tile > 0; --tile) {
      a.add_stage(p, ring, sum, [&] { if (MODE & 1 && MODE & 4) outbox.send_part(p, total); });
      if (MODE & 1 && !(MODE & 4)) outbox.send_part(p, total);
    }
    if (MODE & 1 && first == 0) outbox.send_rest(p, total);
    add_span(total, sum, of_row, of_columns);
  }

  const Guard guard = {p, share, top, left, {a.profile(0), a.profile(1)}, profiles};
  if (__builtin_expect(guard.trusts_at_a_glance(total), true) || guard.mend(total)) outbox.post(p, share.split, top, left, total);
  else guard.redo_all(), total = {};
  if (!(MODE & 1)) outbox.send_part<64>(p, total);
}

// Each block stays on its multiprocessor and takes one share after another.
// The blocks of a cluster take tiles one above the other, and so have B in common.
template <class A, int CLUSTER, int MODE>
__global__ void __launch_bounds__(CONSUMERS + WARPGROUP, 1)
#if ARCH == 90
__cluster_dims__(CLUSTER)
#endif
multiply_tiles(const Problem<float> p, const Packed packed, i64 shares) {
  constexpr int STAGE_BYTES = PAIR_BYTES + A::BYTES;
  Pipeline<STAGE_BYTES, stages_in(MAX_SHARED, 2 * PAIR_BYTES), CONSUMERS, CLUSTER> ring(dynamic_shared());
  auto share_of = [&](u32 index) { return p.share<CLUSTER * TILE_ROWS, TILE_ROWS>(index / CLUSTER); };
  auto top_of = [&](const Share& share) { return i64(share.tile_m * CLUSTER + blockIdx.x % CLUSTER) * TILE_ROWS; };
  if (threadIdx.x >= CONSUMERS) {
    lower_registers<24>();
    if (!ring.is_loader()) return;
    for (u32 index = blockIdx.x; index < shares; index += gridDim.x) {
      const Share share = share_of(index);
      const char* a = packed.pair(top_of(share), share.k_begin);
      const char* b = packed.pair(packed.first_b_row + i64(share.tile_n) * TILE_ROWS, share.k_begin);
      for (int k = share.k_end - share.k_begin; k > 0; k -= TILE_K, a += PAIR_BYTES, b += PAIR_BYTES) {
        const u32 stage = ring.begin_fill(STAGE_BYTES);
        ring.copy_common(stage, b, PAIR_BYTES);
        if (A::BYTES) ring.copy(stage + PAIR_BYTES, a, A::BYTES);
        ring.end_fill();
      }
    }
    ring.drain();
  } else {
    raise_registers<240>();
    Fragment total = {};
    Outbox outbox;
    for (u32 index = blockIdx.x; index < shares; index += gridDim.x) {
      const Share share = share_of(index);
      multiply_share<A, MODE>(p, packed, share, top_of(share) + threadIdx.x / WARPGROUP * WARPGROUP_ROWS, ring, total, outbox);
    }
    if (MODE & 1) outbox.send_rest(p, total);
  }
}
