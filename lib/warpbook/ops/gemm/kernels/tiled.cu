// Float32 products from three float16 ones. split.cuh says how values are split, and guard.cuh when that is trusted.
#include "guard.cuh"
#include "pipeline.cuh"
#include "results.cuh"
#include "rows.cuh"

// A stage of the ring holds a pair of tiles of B, and then a tile of A.
template <int COLUMNS, Layout LAYOUT>
struct Stage {
  static constexpr int B_BYTES = pair_bytes(COLUMNS), BYTES = B_BYTES + Rows<LAYOUT>::BYTES;
  static constexpr int COUNT = stages_in(MAX_SHARED, BYTES);
  using Ring = Pipeline<BYTES, COUNT, CONSUMERS, LAYOUT != STRIDED>;

  u32 address;

  __device__ explicit Stage(Ring& ring) : address(ring.acquire()) {}
  __device__ __forceinline__ Step step(int step) const {
    return Rows<LAYOUT>::step(Ring::template pointer<char>(address + B_BYTES), step);
  }
};

// Hides a value's origin from the compiler.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ inline void prefetch_line(const void* at) { asm volatile("prefetch.global.L1 [%0];" :: "l"(at)); }

// Sums `tiles` tiles of k, in units of each column's scale. All other work is done while the tensor cores are busy.
template <int COLUMNS, class Stage>
__device__ __forceinline__ Results<COLUMNS> sum_products(typename Stage::Ring& ring, const Turns& turns, int tiles,
                                                         Record (&rows)[2]) {
  constexpr bool LOOKS_AHEAD = Stage::COUNT > 1 && ARCH >= 80;  // a consumer may then hold two stages
  Sums<COLUMNS> sums;
  const auto raise_floor = [&](int half) {  // only data with tiny values pays for it
    if (__any_sync(ALL_LANES, rows[half].tiny_scales > 0)) rows[half].floor += sums.least_recent(half);
  };
  Stage stage(ring);
  Step a = stage.step(0);
#pragma unroll 1
  for (; tiles > 0; --tiles) {
    const u32 b = uniform(stage.address);
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      const bool is_last = step + 1 == STEPS;
      add_step(sums.recent, a, b, step, turns, [&] {
        rows[0].note(a.up[0]), rows[1].note(a.up[1]);
        if (step % 2 == 0) raise_floor(step / 2);
        if (opaque(tiles) > 0) sums.fold(step);  // always; without a branch, ptxas would wait first and work afterwards
        if (is_last && LOOKS_AHEAD && tiles > 1) stage = Stage(ring);
      });
      if (is_last) ring.release();
      if (is_last && !LOOKS_AHEAD && tiles > 1) stage = Stage(ring);
      a = stage.step((step + 1) % STEPS);
    }
  }
  raise_floor(0), raise_floor(1);
#pragma unroll
  for (int i = 0; i < sums.total.SIZE; ++i) sums.total[i] += sums.recent[i];
  return sums.total;
}

template <int COLUMNS, class Stage, bool FAST_FLOAT64>
__device__ __forceinline__ void multiply_share(const Arguments<float>& given, const Shape& shape, const Packed& packed,
                                               u32 index, typename Stage::Ring& ring, const Turns& turns) {
  const Share share = shape.share(index);
  const i64 top = i64(share.tile_m) * TILE_ROWS, left = i64(share.tile_n) * COLUMNS;
  const i64 first = packed.first_column(shape, Packed::slot<&Axis::b>(shape, share.batch), share.split, share.tile_n);
  if (threadIdx.x < COLUMNS / 2) {  // at least a thread for each sector
    const i64 column = left + 2 * threadIdx.x;
    prefetch_line(packed.up + first + 2 * threadIdx.x);
    prefetch_line(packed.profiles + first + 2 * threadIdx.x);
    if (given.bias && column < shape.n) prefetch_line(given.bias + column * shape.bias.column);
  }
  Record rows[2];
  const int tiles = ceil_div<int>(share.k_end - share.k_begin, TILE_K);
  Results<COLUMNS> results = sum_products<COLUMNS, Stage>(ring, turns, tiles, rows);

  const Problem<float> p(given, shape, share.batch, share.split);
  Guard<COLUMNS> guard = {p, share, top, left, packed.profiles + first, {rows[0], rows[1]}};
#pragma unroll
  for (int i = 0; i < results.SIZE; i += 8) {
    const float4 up = __ldg(reinterpret_cast<const float4*>(packed.up + first + results.column(i)));
#pragma unroll
    for (int j = i; j < i + 4; j += 2) results[j] *= up.x, results[j + 1] *= up.y, results[j + 4] *= up.z, results[j + 5] *= up.w;
  }
  if (!__builtin_expect(guard.trusts_at_a_glance(results), true) && !guard.mend(results)) {
    if constexpr (FAST_FLOAT64) return guard.redo_in_float64();
    else guard.redo_in_float32(results);
  }
  store_results(p, top, left, results);
}

// Each block stays on its multiprocessor and takes one share after another: TILE_ROWS x COLUMNS results.
template <int COLUMNS, Layout A_LAYOUT, bool FAST_FLOAT64>
__global__ void __launch_bounds__(CONSUMERS + WARPGROUP, 1)
multiply_tiles(const Arguments<float> given, const Shape shape, const Packed packed) {
  using Own = Stage<COLUMNS, A_LAYOUT>;
  typename Own::Ring ring(dynamic_shared());
  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == CONSUMERS / WARPGROUP) {
    lower_registers<24>();
    if (!ring.is_loader()) return;
    for (u32 index = blockIdx.x; index < shape.shares; index += gridDim.x) {
      const Share share = shape.share(index);
      Rows<A_LAYOUT> a(given, shape, packed, share);
      const char* b = packed.b_tile(shape, Packed::slot<&Axis::b>(shape, share.batch), share.tile_n, share.k_begin);
#pragma unroll 1
      for (int k_left = share.k_end - share.k_begin; k_left > 0; k_left -= TILE_K, b += Own::B_BYTES) {
        const u32 stage = ring.begin_fill(Own::B_BYTES + a.BULK_BYTES);
        ring.copy(stage, b, Own::B_BYTES);
        a.load_next(ring, shape, stage + Own::B_BYTES, k_left);
        ring.end_fill();
      }
    }
  } else {
    raise_registers<240>();
    const Turns turns(warpgroup);
    for (u32 index = blockIdx.x; index < shape.shares; index += gridDim.x)
      multiply_share<COLUMNS, Own, FAST_FLOAT64>(given, shape, packed, index, ring, turns);
  }
}
