// Float32 products from three float16 ones. split.cuh says how values are split, and guard.cuh when that is trusted.
#include "doubts.cuh"
#include "guard.cuh"
#include "output.cuh"
#include "rows.cuh"

// A stage of the ring holds a pair of tiles of B, a tile of A and, for a task's first and last tile of k, B's stats.
template <int COLUMNS, Layout LAYOUT>
struct Stage {
  using A = Rows<LAYOUT>;
  static constexpr int B_BYTES = pair_bytes(COLUMNS), STATS_AT = B_BYTES + A::BYTES;
  static constexpr int STATS_BYTES = TileStats<float>::bytes(COLUMNS), BYTES = STATS_AT + ceil_div(STATS_BYTES, 1024) * 1024;
  static constexpr bool HOLDS_A = A::BYTES > 0, MAY_BE_EVEN = LAYOUT == STRIDED;  // only packing learns whether A is even
  static constexpr int COUNT = stages_in(MAX_SHARED - !HOLDS_A * sizeof(PackedSteps), BYTES);
  static constexpr int HELD = ARCH == 90 ? 2 : 1;  // the second is for looking ahead
  using Ring = Pipeline<BYTES, COUNT, CONSUMERS, HELD, LAYOUT != STRIDED>;

  u32 address;

  __device__ explicit Stage(Ring& ring) : address(ring.acquire()) {}
  __device__ __forceinline__ auto fetch(int run) const { return A::fetch_run(address + B_BYTES, run); }
  __device__ TileStats<const float> stats() const { return {shared_pointer<float>(address + STATS_AT), COLUMNS}; }
  __device__ bool a_is_even(const OwnRuns& own) const {
    const PackedSteps* first = HOLDS_A ? shared_pointer<PackedSteps>(address + B_BYTES) : own.from;
    return MAY_BE_EVEN && first->is_even[threadIdx.x / WARPGROUP * 4 + lane() % 4];
  }
};

// Sums `tiles` tiles of k, in units of each column's scale. It is given the first stage, and leaves the last in its place.
template <int COLUMNS, bool IS_EVEN, class Stage>
__device__ __forceinline__ Results<COLUMNS> sum_products(typename Stage::Ring& ring, Stage& stage, OwnRuns own, int tiles,
                                                         bool b_has_tiny, RowStats (&rows)[2]) {
  Sums<COLUMNS> sums;
  const auto note = [&](const RunScales& x) { rows[0].note(x.up[0], x.has_tiny[0]), rows[1].note(x.up[1], x.has_tiny[1]); };
  const auto raise_floor = [&](int half) {  // only data with tiny values pays for it
    if (b_has_tiny || __any_sync(ALL_LANES, rows[half].needs_floor())) rows[half].floor += sums.least_recent(half);
  };
  const auto fold = [&](int half, int step, int steps) {
    if (step == 0) raise_floor(half);
#pragma unroll
    for (int i = 0; i < steps; ++i) sums.fold(half, step + i);
  };
#if ARCH == 90
  // All other work is spread over the steps, to be done while the tensor cores are busy.
  constexpr int CHAIN = IS_EVEN ? 2 : 1;
  auto run = stage.fetch(0);
  RunScales scales = run.measure();
#pragma unroll 1
  for (; tiles > 0; --tiles) {
    const u32 b = uniform(stage.address);
#pragma unroll
    for (int step = 0; step < STEPS; step += CHAIN) {
      const bool moves_on = step + CHAIN == STEPS && tiles > 1;
      if (step % 2 == 0) note(scales);
      Step a[CHAIN];
#pragma unroll
      for (int i = 0; i < CHAIN; ++i) a[i] = run[(step + i) % 2];
      add_chain(sums.recent, a, scales.up, b, step, [&] {
        if (moves_on) stage = Stage(ring);
        do {  // once; without a branch, ptxas would wait first and work afterwards
          if (tiles % 2 == 0) fold(0, step, CHAIN);  // so a result is folded after every eight steps
          else fold(1, step, CHAIN);
        } while (opaque(tiles) < 0);
      });
      // Here, the additions that end a chain hide the wait for the next run.
      if ((step + CHAIN) % 2 == 0) run = stage.fetch((step + CHAIN) / 2 % RUNS), scales = run.measure();
      if (moves_on) ring.release();
    }
  }
  constexpr float SPARE = IS_EVEN ? 1 : 3;  // what the roundings leave of the error bound
#else
  const u32 own_row = opaque(chunk_offset(lane() / 16 * 8 + lane() % 8, lane() / 8 % 2));
#pragma unroll 1
  for (;; --tiles) {
    const u32 b = stage.address + own_row;
    ColumnParts<COLUMNS> ahead;
    if (!IS_EVEN) ahead = {b, 0, 0};
#pragma unroll
    for (int i = 0; i < RUNS; ++i) {
      decltype(stage.fetch(i)) run;
      if constexpr (Stage::HOLDS_A) run = stage.fetch(i);
      else run = own.take(i, tiles > 1);
      const RunScales scales = run.measure();
      note(scales);
#pragma unroll
      for (int part = 0; part < (IS_EVEN ? COLUMNS / 16 : 2); ++part) {
        do {  // once; without a branch, ptxas would mix the parts until it spills
          if (IS_EVEN) add_even_run(sums.recent, {run[0], run[1]}, scales.up, b, i, 16 * part);
          else add_step(sums.recent, run[part], scales.up, b, 2 * i + part, ahead);
        } while (opaque(tiles) < 0);
      }
    }
    if (tiles == 1) break;
    ring.release();
    if (tiles % 2) fold(0, 0, STEPS), fold(1, 0, STEPS);  // likewise after every eight steps
    stage = Stage(ring);
  }
  constexpr float SPARE = IS_EVEN ? 0.5f : 3;
#endif
  raise_floor(0), raise_floor(1);
  rows[0].allow(SPARE), rows[1].allow(SPARE);
#pragma unroll
  for (int i = 0; i < sums.total.SIZE; ++i) sums.total[i] += sums.recent[i];
  return sums.total;
}

template <int COLUMNS, class Stage>
__device__ __forceinline__ void run_task(const Arguments<float>& given, const Shape& shape, const Packed& packed,
                                         const Doubts& doubts, u32 index, typename Stage::Ring& ring) {
  const int tiles = ceil_div<u32>(shape.task(index).length(), TILE_K);
  OwnRuns own = {};
  if constexpr (!Stage::HOLDS_A) {
    own = {reinterpret_cast<PackedSteps*>(dynamic_shared() + Stage::Ring::BYTES), Rows<STRIDED>(given, shape, packed, shape.task(index)).from};
    own.start();
  }
  Stage stage(ring);
  bool is_even = stage.a_is_even(own), b_has_tiny = false;
#pragma unroll
  for (int i = 0; i < COLUMNS; i += WARP) {
    const ColumnStats column = stage.stats()[i + lane()];
    is_even &= column.is_even, b_has_tiny |= column.tiny > 0;
  }
  b_has_tiny = __any_sync(ALL_LANES, b_has_tiny);

  RowStats rows[2];
  Results<COLUMNS> results = Stage::MAY_BE_EVEN && __all_sync(ALL_LANES, is_even)
                                 ? sum_products<COLUMNS, Stage::MAY_BE_EVEN>(ring, stage, own, tiles, b_has_tiny, rows)
                                 : sum_products<COLUMNS, false>(ring, stage, own, tiles, b_has_tiny, rows);
#pragma unroll
  for (int i = 0; i < results.SIZE; i += 8) {
    const float4 up = stage.stats().four_ups(results.column(i));
#pragma unroll
    for (int j = i; j < i + 4; j += 2) results[j] *= up.x, results[j + 1] *= up.y, results[j + 4] *= up.z, results[j + 5] *= up.w;
  }

  // The task is worked out afresh each time, since there are no registers to keep it in.
  Guard<COLUMNS> guard = {stage.stats(), {rows[0], rows[1]}};
  bool is_trusted = guard.trusts_at_a_glance(results, b_has_tiny);
  if (__builtin_expect(!is_trusted, false)) {
    const Task task = shape.task(uniform(index));
    const i64 rows_left = shape.m - i64(task.tile_m) * TILE_ROWS, columns_left = shape.n - i64(task.tile_n) * COLUMNS;
    is_trusted = guard.trusts_each(results, min(rows_left, i64(TILE_ROWS)), min(columns_left, i64(COLUMNS)));
  }
  ring.release();
  if (is_trusted) store_results(given, shape, uniform(index), results);
  else doubts.add(shape, index), __syncwarp();
}

// Each block stays on its multiprocessor and takes one task after another: TILE_ROWS x COLUMNS results.
template <int COLUMNS, Layout A_LAYOUT>
__global__ void __launch_bounds__(CONSUMERS + WARPGROUP, 1)
multiply_tiles(const Arguments<float> given, const Shape shape, const Packed packed, const Doubts doubts) {
  await_earlier_launches();
  if (doubts.sample_size && uniform(doubts.sample_failed())) return;
  using Own = Stage<COLUMNS, A_LAYOUT>;
  using Registers = RegisterSplit<24, 240>;
  typename Own::Ring ring(dynamic_shared());
  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == CONSUMERS / WARPGROUP) {
    Registers::for_loaders();
    if (!ring.is_loader()) return;
    doubts.for_each_task(shape, [&](u32 index) {
      const Task task = shape.task(index);
      Rows<A_LAYOUT> a(given, shape, packed, task);
      const u32 slot = Packed::slot<&Axis::b>(shape, task.batch);
      const char* b = packed.b_tile(shape, slot, task.tile_n, task.k_begin);
      const char* stats = packed.tile_stats(shape, slot, task.split, task.tile_n);
      bool is_first = true;
#pragma unroll 1
      for (int k_left = task.length(); k_left > 0; k_left -= TILE_K, b += Own::B_BYTES, is_first = false) {
        const bool has_stats = is_first || k_left <= TILE_K;
        const u32 stage = ring.begin_fill(Own::B_BYTES + a.BULK_BYTES + has_stats * Own::STATS_BYTES);
        if (has_stats) ring.copy(stage + Own::STATS_AT, stats, Own::STATS_BYTES);
        ring.copy(stage, b, Own::B_BYTES);
        a.load_next(ring, shape, stage + Own::B_BYTES, k_left);
        ring.end_fill();
      }
    });
  } else {
    Registers::for_consumers();
    doubts.for_each_task(shape, [&](u32 index) { run_task<COLUMNS, Own>(given, shape, packed, doubts, index, ring); });
  }
}
