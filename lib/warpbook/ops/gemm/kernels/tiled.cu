// Float32 products from three float16 ones. split.cuh says how values are split, and guard.cuh when that is trusted.
#include "guard.cuh"
#include "pipeline.cuh"
#include "redo.cuh"
#include "results.cuh"
#include "rows.cuh"

// A stage of the ring holds a pair of tiles of B, a tile of A and, for a share's first and last tile of k, B's profiles.
template <int COLUMNS, Layout LAYOUT>
struct Stage {
  using A = Rows<LAYOUT>;
  static constexpr int B_BYTES = pair_bytes(COLUMNS), PROFILES_AT = B_BYTES + A::BYTES;
  static constexpr int PROFILE_BYTES = Profiles<float>::bytes(COLUMNS), BYTES = PROFILES_AT + ceil_div(PROFILE_BYTES, 1024) * 1024;
  static constexpr int COUNT = stages_in(MAX_SHARED, BYTES);
  static constexpr bool MAY_CHAIN = ARCH == 90 && LAYOUT == STRIDED;  // only packing learns whether A is even
  static constexpr int HELD = COUNT > 1 && ARCH >= 80 ? 2 : 1;  // the second is for looking ahead
  using Ring = Pipeline<BYTES, COUNT, CONSUMERS, HELD, LAYOUT != STRIDED>;

  u32 address;

  __device__ explicit Stage(Ring& ring) : address(ring.acquire()) {}
  __device__ __forceinline__ auto fetch(int step) const { return A::fetch(address + B_BYTES, step); }
  __device__ Profiles<const float> profiles() const { return {shared_pointer<float>(address + PROFILES_AT), COLUMNS}; }
  __device__ bool a_is_even() const {
    return shared_pointer<PackedSteps>(address + B_BYTES)->is_even[threadIdx.x / WARPGROUP * 4 + lane() % 4];
  }
};

// Sums `tiles` tiles of k, in units of each column's scale. It is given the first stage, and leaves the last in its place.
template <int COLUMNS, int CHAIN, class Stage>
__device__ __forceinline__ Results<COLUMNS> sum_products(typename Stage::Ring& ring, Stage& stage, int tiles, bool b_has_tiny,
                                                         Record (&rows)[2]) {
  constexpr bool LOOKS_AHEAD = CHAIN == 1 && Stage::HELD > 1;  // which also takes registers
  Sums<COLUMNS> sums;
  const auto raise_floor = [&](int half) {  // only data with tiny values pays for it
    if (b_has_tiny || __any_sync(ALL_LANES, rows[half].tiny_scales > 0)) rows[half].floor += sums.least_recent(half);
  };
  const auto fold = [&](int half, int step) {
    if (step == 0) raise_floor(half);
#pragma unroll
    for (int i = 0; i < CHAIN; ++i) sums.fold(half, step + i);
  };
  auto next = stage.fetch(0);
#pragma unroll 1
  for (; tiles > 0; --tiles) {
    const u32 b = uniform(stage.address);
#pragma unroll
    for (int step = 0; step < STEPS; step += CHAIN) {
      const bool moves_on = step + CHAIN == STEPS && tiles > 1;
      Step a[CHAIN];
#pragma unroll
      for (int i = 0; i < CHAIN; ++i) a[i] = LOOKS_AHEAD ? next : stage.fetch(step + i);
      add_chain(sums.recent, a, b, step, [&] {
        if (LOOKS_AHEAD && moves_on) stage = Stage(ring);
        do {  // once; without a branch, ptxas would wait first and work afterwards
          if (LOOKS_AHEAD) next = stage.fetch((step + 1) % STEPS);
          rows[0].note(a[0].up[0], CHAIN), rows[1].note(a[0].up[1], CHAIN);
          // A result is folded after every eight chains.
          if (tiles % (2 * CHAIN) == 0) fold(0, step);
          else if (CHAIN == 1 || tiles % (2 * CHAIN) == CHAIN) fold(1, step);
        } while (opaque(tiles) < 0);
      });
      if (moves_on) ring.release();
      if (moves_on && !LOOKS_AHEAD) stage = Stage(ring);
    }
  }
  raise_floor(0), raise_floor(1);
#pragma unroll
  for (int i = 0; i < sums.total.SIZE; ++i) sums.total[i] += sums.recent[i];
  return sums.total;
}

template <int COLUMNS, class Stage, bool FAST_FLOAT64>
__device__ __forceinline__ void multiply_share(const Arguments<float>& given, const Shape& shape, u32 index,
                                               typename Stage::Ring& ring) {
  const int tiles = ceil_div<u32>(shape.share(index).length(), TILE_K);
  Stage stage(ring);
  bool is_even = Stage::MAY_CHAIN && stage.a_is_even(), b_has_tiny = false;
#pragma unroll
  for (int i = 0; i < COLUMNS; i += WARP) {
    const Profile column = stage.profiles()[i + lane()];
    is_even &= column.is_even, b_has_tiny |= column.tiny > 0;
  }
  b_has_tiny = __any_sync(ALL_LANES, b_has_tiny);

  Record rows[2];
  Results<COLUMNS> results = Stage::MAY_CHAIN && __all_sync(ALL_LANES, is_even)
                                 ? sum_products<COLUMNS, 1 + Stage::MAY_CHAIN>(ring, stage, tiles, b_has_tiny, rows)
                                 : sum_products<COLUMNS, 1>(ring, stage, tiles, b_has_tiny, rows);
#pragma unroll
  for (int i = 0; i < results.SIZE; i += 8) {
    const float4 up = stage.profiles().four_ups(results.column(i));
#pragma unroll
    for (int j = i; j < i + 4; j += 2) results[j] *= up.x, results[j + 1] *= up.y, results[j + 4] *= up.z, results[j + 5] *= up.w;
  }

  // The share is worked out afresh each time, since there are no registers to keep it in.
  Guard<COLUMNS> guard = {stage.profiles(), {rows[0], rows[1]}};
  if (__builtin_expect(guard.trusts_at_a_glance(results, b_has_tiny), true)) {
    ring.release();
  } else {
    const Share share = shape.share(uniform(index));
    const i64 top = i64(share.tile_m) * TILE_ROWS, left = i64(share.tile_n) * COLUMNS;
    const u64 doubts = guard.doubts_among(results, min(shape.m - top, i64(TILE_ROWS)), min(shape.n - left, i64(COLUMNS)));
    const Redo<COLUMNS> redo = {{given, shape, uniform(share.batch), share.split}, share, top, left};
    const bool is_settled = redo.one_by_one(results, redo.without_unmet(results, doubts, guard), guard);
    ring.release();
    if (!is_settled) {
      if constexpr (FAST_FLOAT64) return redo.all_in_float64();
      else redo.all_in_float32(results);
    }
  }
  const Share share = shape.share(uniform(index));
  store_results({given, shape, share.batch, share.split}, i64(share.tile_m) * TILE_ROWS, i64(share.tile_n) * COLUMNS, results);
}

// A block starts with 168 registers for each thread, and the consumers wait until the loaders have given up enough.
constexpr int LOADER_REGISTERS = 24, CONSUMER_REGISTERS = 240;
static_assert(WARPGROUP * LOADER_REGISTERS + CONSUMERS * CONSUMER_REGISTERS <= (WARPGROUP + CONSUMERS) * 168,
              "deadlock: the consumers would wait for registers that the block does not have");

// Each block stays on its multiprocessor and takes one share after another: TILE_ROWS x COLUMNS results.
template <int COLUMNS, Layout A_LAYOUT, bool FAST_FLOAT64>
__global__ void __launch_bounds__(CONSUMERS + WARPGROUP, 1)
multiply_tiles(const Arguments<float> given, const Shape shape, const Packed packed) {
  using Own = Stage<COLUMNS, A_LAYOUT>;
  typename Own::Ring ring(dynamic_shared());
  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == CONSUMERS / WARPGROUP) {
    lower_registers<LOADER_REGISTERS>();
    if (!ring.is_loader()) return;
    for (u32 index = blockIdx.x; index < shape.shares; index += gridDim.x) {
      const Share share = shape.share(index);
      Rows<A_LAYOUT> a(given, shape, packed, share);
      const u32 slot = Packed::slot<&Axis::b>(shape, share.batch);
      const char* b = packed.b_tile(shape, slot, share.tile_n, share.k_begin);
      const char* profiles = packed.tile_profiles(shape, slot, share.split, share.tile_n);
      bool is_first = true;
#pragma unroll 1
      for (int k_left = share.length(); k_left > 0; k_left -= TILE_K, b += Own::B_BYTES, is_first = false) {
        const bool has_profiles = is_first || k_left <= TILE_K;
        const u32 stage = ring.begin_fill(Own::B_BYTES + a.BULK_BYTES + has_profiles * Own::PROFILE_BYTES);
        if (has_profiles) ring.copy(stage + Own::PROFILES_AT, profiles, Own::PROFILE_BYTES);
        ring.copy(stage, b, Own::B_BYTES);
        a.load_next(ring, shape, stage + Own::B_BYTES, k_left);
        ring.end_fill();
      }
    }
  } else {
    raise_registers<CONSUMER_REGISTERS>();
    for (u32 index = blockIdx.x; index < shape.shares; index += gridDim.x)
      multiply_share<COLUMNS, Own, FAST_FLOAT64>(given, shape, index, ring);
  }
}
