// The wide split: a float32 value as the exact sum of three bfloat16 ones, high + middle + low.
//
// Bfloat16 has float32's exponent, so nothing needs packing. The price is six products for each step, where the float16
// split takes three.
//
// The parts of the very smallest values would underflow, so both operands are *lifted* by a power of two, as far as their
// largest values allow. What is then still too small is the *rest*, which is lifted further and multiplied apart.
#pragma once
#include "rows.cuh"
#include "sums.cuh"

constexpr int WIDE_STEPS = 2, WIDE_K = WIDE_STEPS * STEP_K;  // in a stage of the ring
enum Part { HIGH, MIDDLE, LOW, PARTS };

// Lifts are given as exponents.
constexpr int FULL_LIFT = 24;             // leaves no rest, even of the smallest subnormal value
constexpr int REST_LIFT = 2 * FULL_LIFT;  // more, for the rest
constexpr float LEAST_WHOLE = 0x1p-102f;  // from here up, a lifted value's parts are all normal
constexpr int LARGEST_EXPONENT = 126;     // of a lifted value, whose high part may round up

__device__ inline float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }
__device__ inline int exponent_of(float magnitude) { return (__float_as_int(magnitude) >> 23) - 127; }

// Smaller magnitudes than this belong to the rest.
__device__ inline float rest_limit(int lift) { return lift < FULL_LIFT ? LEAST_WHOLE * power_of_two(-lift) : 0; }

// Two values, with each part's pair in one word.
__device__ __forceinline__ void split_in_three(float x, float y, u32& high, u32& middle, u32& low) {
  const auto take = [&](u32& part) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(part) : "f"(y), "f"(x));
    x -= __uint_as_float(part << 16), y -= __uint_as_float(part & 0xffff0000);
  };
  take(high), take(middle), take(low);
}

// The reverse of load_matrices.
__device__ __forceinline__ void store_matrices(u32 address, const u32 (&from)[4]) {
#if ARCH == 90
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               :: "r"(address), "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]) : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) shared_pointer<u32>(__shfl_sync(ALL_LANES, address, 8 * i + lane() / 4))[lane() % 4] = from[i];
#endif
}

// B's parts fill a tile and a half, as six steps: the high ones of both steps of k, then the middle ones, then the low.
template <int COLUMNS>
struct WideTiles {
  static constexpr int BYTES = 2 * COLUMNS * ROW_BYTES;

  __device__ static constexpr int tile_at(int part) { return part / 2 * COLUMNS * ROW_BYTES; }
  __device__ static constexpr int step_in_tile(int part, int step) { return part % 2 * WIDE_STEPS + step; }

  // In the room that is left, each loading warp notes its largest magnitude, and that of its rest.
  enum Note { PEAK, REST_PEAK };

  __device__ static void put(u32 tiles, Note note, float own) {
    const u32 largest = __reduce_max_sync(ALL_LANES, __float_as_uint(own));
    if (lane() == 0) notes(tiles, note)[threadIdx.x % WARPGROUP / WARP] = __uint_as_float(largest);
  }
  __device__ static float get(u32 tiles, Note note) {
    const Quad<float> x = notes(tiles, note);
    return fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3]));
  }

  // B has one lift for a whole stage. Unless that is the full one, a stage with only the rest comes first.
  __device__ static int lift(float peak) { return peak < 0x1p102f ? FULL_LIFT : -1; }

 private:
  __device__ static Quad<float>& notes(u32 tiles, Note note) {
    return *shared_pointer<Quad<float>>(tiles + tile_at(LOW) + chunk_offset(0, 2 * WIDE_STEPS + note));
  }
};

// The loading warpgroup's reader of B. A thread holds groups of four values that run along k or across the columns:
// choose whichever has the shorter stride. They are dealt out so that its parts fill whole chunks of the tiles, in the
// order that split.cuh explains, and meet no bank twice.
template <int COLUMNS, bool ALONG>
class WideColumns {
  static constexpr int GROUPS = COLUMNS * WIDE_K / 4 / WARPGROUP, PAIRS = GROUPS / 2;
  using Tiles = WideTiles<COLUMNS>;

 public:
  static constexpr int SIZE = 4 * GROUPS;
  using Values = float[SIZE];

  WideColumns() = default;  // it has nothing to read

  // Columns past the last repeat earlier ones.
  __device__ WideColumns(const Operand<float>& b, const Task& task) : k_left(task.length()) {
    in_fours = ALONG ? in_runs_of_four(b.data, b.k_stride, b.row_stride, 0) : in_runs_of_four(b.data, b.row_stride, b.k_stride, b.rows);
    const i64 column = min(i64(task.tile_n) * COLUMNS + own_column(), b.rows - (in_fours && !ALONG ? 4 : 1));
    from = b.at(column, task.k_begin + own_k()), last = min(b.rows - 1 - column, i64(COLUMNS));
  }

  // Starts to load the next WIDE_K values of each column. Those past the end of k are zeros.
  __device__ __forceinline__ void load_next(Values& to, const Strides& strides) {
    if (in_fours && k_left >= WIDE_K) {
      for_each_group(strides, [&](int i, const float* group) { load_fours(reinterpret_cast<float(&)[4]>(to[i]), group); });
    } else {
      const Strides own = {opaque(strides.row), opaque(strides.column)};  // or else all their multiples would be kept
      for_each_group(own, [&](int first, const float* value) {
#pragma unroll
        for (int i = first; i < first + 4; ++i) {
          to[i] = k_of(i) < k_left - own_k() ? __ldg(value) : 0;
          value += ALONG ? own.column : column_of(i) < last ? own.row : 0;
        }
      });
    }
    from += WIDE_K * strides.column, k_left -= WIDE_K;
  }

  __device__ __forceinline__ static void store(const Values& x, u32 tiles) {
    const auto chunk_of = [](int part) { return 2 * Tiles::step_in_tile(part, 0) * CHUNK_BYTES; };
    if constexpr (ALONG) {
      const u32 own = tiles + chunk_offset(thread() / WARP * 8 + lane() % 8, lane() / 8);
#pragma unroll
      for (int i = 0; i < SIZE; i += 8) {
        u32 words[PARTS][4];
#pragma unroll
        for (int j = 0; j < 4; ++j) split_in_three(x[i + 2 * j], x[i + 2 * j + 1], words[HIGH][j], words[MIDDLE][j], words[LOW][j]);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) store_matrices((own ^ chunk_of(part)) + Tiles::tile_at(part) + column_of(i) * ROW_BYTES, words[part]);
      }
    } else {
      using Words = AlignedVector<u32, PAIRS>;
      const u32 k = own_k(), own = tiles + chunk_offset(place_of(own_column()), k / STEP_K * 2 + k / 2 % 2) + k / 4 % 4 * sizeof(u32);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Words words[PARTS];
#pragma unroll
        for (int j = 0; j < PAIRS; ++j) split_in_three(x[8 * j + i], x[8 * j + i + 4], words[HIGH][j], words[MIDDLE][j], words[LOW][j]);
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
          *shared_pointer<Words>((own ^ chunk_of(part) ^ i % 2 * CHUNK_BYTES) + Tiles::tile_at(part) + place_of(i) * ROW_BYTES) = words[part];
      }
    }
  }

 private:
  __device__ static u32 thread() { return threadIdx.x % WARPGROUP; }

  // Where this thread's first value lies in a stage, and how far from there its value number i.
  __device__ static int own_column() { return ALONG ? held_at(thread() / 4) : thread() % 64 * PAIRS / 32 * 16 + thread() % 4 * 4; }
  __device__ static int own_k() { return ALONG ? thread() % 4 * 4 : thread() / 64 * STEP_K + thread() / 8 * PAIRS % 4 * 4 + thread() / 4 % 2 * 2; }
  __device__ static constexpr int column_of(int i) { return ALONG ? i / 8 * 32 : i % 4; }
  __device__ static constexpr int k_of(int i) { return ALONG ? i / 4 % 2 * STEP_K + i % 4 : i / 8 * 4 + i / 4 % 2; }

  template <class Visit>
  __device__ __forceinline__ void for_each_group(const Strides& strides, Visit visit) const {
    const float* group = from;
#pragma unroll
    for (int i = 0; i < SIZE; i += 8) {
      visit(i, group), visit(i + 4, group + k_of(4) * strides.column);
      group += !ALONG ? k_of(8) * strides.column : column_of(i + 8) <= last ? column_of(8) * strides.row : 0;
    }
  }

  const float* from = nullptr;
  int k_left = 0, last = 0;  // the last column, counted from this thread's first
  bool in_fours = false;
};
