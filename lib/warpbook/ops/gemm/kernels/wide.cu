// Float32 products from six bfloat16 ones, straight from the caller's arrays. wide.cuh says how values are split, and
// doubts.cuh which tasks come here.
#include "doubts.cuh"
#include "plain.cuh"
#include "wide.cuh"
#if ARCH >= 80  // Turing has no bfloat16
#include "wide_sums.cuh"

// A stage of the ring holds B's tiles, already split, and then A's values as they lie.
template <int COLUMNS, bool A_ALONG_K>
struct WideStage {
  using A = RawRows<A_ALONG_K ? ALONG_K : ALONG_ROWS, WIDE_K>;
  static constexpr int A_AT = WideTiles<COLUMNS>::BYTES, BYTES = A_AT + A::BYTES;
  using Ring = Pipeline<BYTES, stages_in(MAX_SHARED - WideSums<COLUMNS>::BYTES, BYTES), CONSUMERS, ARCH == 90 ? 2 : 1, true>;

  u32 address;
  Step::Values a[WIDE_STEPS];

  __device__ __forceinline__ static u32 acquire(Ring& ring) {
    const u32 address = ring.acquire();
    publish_tiles();  // here, since in the loaders it would wait for the loads that they have in flight
    return address;
  }

  // Waits for the next stage, and fetches this thread's values of A.
  __device__ __forceinline__ explicit WideStage(Ring& ring) : address(acquire(ring)) {
#pragma unroll
    for (int step = 0; step < WIDE_STEPS; ++step) a[step] = A::fetch(address + A_AT, step);
  }
};

// Notes the largest magnitude of part(x) over all of the loaders' values, and returns it.
template <class Tiles, int SIZE, class Part>
__device__ __forceinline__ float share_peak(const float (&values)[SIZE], u32 stage, typename Tiles::Note note, Part part) {
  constexpr int LOADERS_BARRIER = 3;  // `Turns` has 1 and 2
  float peaks[2] = {};
#pragma unroll
  for (int i = 0; i < SIZE; ++i) peaks[i % 2] = fmaxf(peaks[i % 2], fabsf(part(values[i])));
  Tiles::put(stage, note, fmaxf(peaks[0], peaks[1]));
  sync_threads(LOADERS_BARRIER, WARPGROUP);
  return Tiles::get(stage, note);
}

// Returns the factor that lifts B's values. If they have a rest, it takes that out and fills a stage with it first.
template <int COLUMNS, class B, class Ring>
__device__ __forceinline__ float find_lift(typename B::Values& values, u32& stage, Ring& ring) {
  using Tiles = WideTiles<COLUMNS>;
  const int lift = uniform(Tiles::lift(share_peak<Tiles>(values, stage, Tiles::PEAK, [](float x) { return x; })));
  const auto rest_of = [&](float x) { return fabsf(x) < rest_limit(lift) ? x : 0; };
  if (__builtin_expect(lift != FULL_LIFT, false) && uniform(share_peak<Tiles>(values, stage, Tiles::REST_PEAK, rest_of) != 0)) {
    typename B::Values rest;
#pragma unroll
    for (int i = 0; i < B::SIZE; ++i) {
      rest[i] = rest_of(values[i]);
      values[i] -= rest[i], rest[i] *= power_of_two(lift + REST_LIFT);
    }
    B::store(rest, stage);
    ring.end_fill_with_stores();
    stage = ring.begin_fill(0);
  }
  return power_of_two(lift);
}

// B's loads run one stage ahead of their use, also from one task into the next.
template <int COLUMNS, bool B_ALONG_K, class Stage>
__device__ __forceinline__ void fill_stages(const Arguments<float>& given, const Shape& shape, const Doubts& doubts,
                                            Doubts::Pending next, typename Stage::Ring& ring) {
  using B = WideColumns<COLUMNS, B_ALONG_K>;
  const auto columns_of = [&](const Task& task) { return B(Problem<float>(given, shape, task.batch, 0).b, task); };
  B b = columns_of(next.task(shape));
  typename B::Values loading;
  b.load_next(loading, shape.b);
  for (u32 number = blockIdx.x; next.warps;) {
    const Task task = next.task(shape);
    const Operand<float> a = Problem<float>(given, shape, task.batch, 0).a;
    typename Stage::A rows(a, task);
    const bool in_fours = rows.lies_in_fours(a, task.length());
    next = doubts.pending(shape, number += gridDim.x);
#pragma unroll 1
    for (int k_left = task.length(); k_left > 0; k_left -= WIDE_K) {
      u32 stage = ring.begin_fill(0);
      if (in_fours) rows.copy_next(shape.a, stage + Stage::A_AT, k_left);
      else rows.copy_one_by_one(shape.a, stage + Stage::A_AT, k_left);
      const float factor = find_lift<COLUMNS, B>(loading, stage, ring);
      typename B::Values lifted;
#pragma unroll
      for (int i = 0; i < B::SIZE; ++i) lifted[i] = loading[i] * factor;
      if (k_left <= WIDE_K) b = next.warps ? columns_of(next.task(shape)) : B();
      b.load_next(loading, shape.b);
      B::store(lifted, stage);
      ring.end_fill_with_stores();
    }
  }
}

template <int COLUMNS, class Stage, class Turns>
__device__ __forceinline__ void sum_products(typename Stage::Ring& ring, const Turns& turns, int length, Results<COLUMNS>& results) {
  WideSums<COLUMNS> sums(shared_address(dynamic_shared()) + Stage::Ring::BYTES, length);
  Stage stage(ring);
#pragma unroll 1
  for (; length > 0; length -= WIDE_K) {
    typename WideSums<COLUMNS>::Parts a[WIDE_STEPS];
    sums.split(stage.a, a, stage.address, [&] { return ring.release(), Stage::acquire(ring); });
    const u32 b = uniform(stage.address);
    turns.wait();
    const auto started = [&] {
      turns.pass_after(0);
      if (length > WIDE_K) stage = Stage(ring);
    };
    sums.add(a, b, started, [&] { ring.release(); });
  }
  sums.finish(results);
}

// Each warp leaves its results for a piece in the scratch. The last to do so adds them all up in order, and returns true.
template <int COLUMNS>
__device__ __forceinline__ bool join_pieces(const Doubts& doubts, const Doubts::Pending& own, u32 number, Results<COLUMNS>& results) {
  constexpr int QUADS = Results<COLUMNS>::SIZE / 4;
  const auto start_of = [&](u32 piece) { return reinterpret_cast<float4*>(doubts.pieces) + piece * QUADS * CONSUMERS + threadIdx.x; };
#pragma unroll
  for (int i = 0; i < QUADS; ++i) __stcg(start_of(number) + i * CONSUMERS, {results[4 * i], results[4 * i + 1], results[4 * i + 2], results[4 * i + 3]});
  if (!doubts.is_last_piece(own, number)) return false;
  double sums[QUADS][4] = {};
#pragma unroll 1
  for (u32 piece = 0; piece < uniform(own.pieces); ++piece)
#pragma unroll
    for (int i = 0; i < QUADS; ++i) {
      const float4 x = __ldcg(start_of(number - own.piece + piece) + i * CONSUMERS);
      sums[i][0] += x.x, sums[i][1] += x.y, sums[i][2] += x.z, sums[i][3] += x.w;
    }
#pragma unroll
  for (int i = 0; i < results.SIZE; ++i) results[i] = sums[i / 4][i % 4];
  return true;
}
#endif

// Each block stays on its multiprocessor and takes one task after another. Both operands may have any strides, and
// A_ALONG_K and B_ALONG_K say whether the one along k is the shorter.
template <int COLUMNS, bool A_ALONG_K, bool B_ALONG_K, bool FAST_FLOAT64>
__global__ void __launch_bounds__(CONSUMERS + WARPGROUP, 1)
multiply_wide(const Arguments<float> given, const Shape shape, const Doubts doubts) {
  await_earlier_launches();
  Doubts::Pending own = doubts.pending(shape, blockIdx.x);
  if (!uniform(own.warps)) return;
  const auto is_mine = [&] { return uniform(own.warps >> threadIdx.x / WARP & 1); };
#if ARCH == 75
  for (u32 number = blockIdx.x; own.warps; own = doubts.pending(shape, number += gridDim.x))
    if (is_mine()) multiply_plainly<COLUMNS, FAST_FLOAT64>(given, shape, own.index);
#else
  using Stage = WideStage<COLUMNS, A_ALONG_K>;
  using Registers = RegisterSplit<104, 200>;
  typename Stage::Ring ring(dynamic_shared());
  const int warpgroup = uniform(threadIdx.x / WARPGROUP);
  if (warpgroup == CONSUMERS / WARPGROUP) {
    Registers::for_loaders();
    fill_stages<COLUMNS, B_ALONG_K, Stage>(given, shape, doubts, own, ring);
  } else {
    Registers::for_consumers();
    const Turns<typename Stage::Ring, ARCH == 90> turns(warpgroup);
    for (u32 number = blockIdx.x; uniform(own.warps); own = doubts.pending(shape, number += gridDim.x)) {
      Results<COLUMNS> results;
      sum_products<COLUMNS, Stage>(ring, turns, uniform(own.task(shape).length()), results);
      if (!is_mine() || (uniform(own.pieces > 1) && !join_pieces(doubts, own, number, results))) continue;
      const bool are_finite = __all_sync(ALL_LANES, results.are_finite());
      if (are_finite) store_results(given, shape, uniform(own.index), results);
      else multiply_plainly<COLUMNS, FAST_FLOAT64>(given, shape, uniform(own.index));
    }
    turns.finish();
  }
#endif
}
