// The codecs that store each value by itself.
#pragma once
#include "row.cuh"

constexpr float WHOLE = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

template <int N>
__device__ __forceinline__ void load_floats(const float* from, float (&to)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) reinterpret_cast<float4&>(to[i]) = *reinterpret_cast<const float4*>(from + i);
}

// `Self::unpack` turns PIECES pieces into RUN values: the residual's if RESIDUAL,
// and otherwise the row's.
template <class Self, class Value>
struct Scalars {
  using Unit = uint4;
  static constexpr int RUN = sizeof(Value) == 1 ? 16 : 8, PIECES = RUN * sizeof(Value) / sizeof(Unit);
  static constexpr bool RESIDUAL = sizeof(Value) < 4, HAS_TAIL = false, SHORT_OFFSET = false, COPIES_BYTES = true;
  static constexpr int STAGED_TABLES = 0;
  static constexpr float SQUARE_ERROR = 0;
  struct Run { Unit pieces[PIECES]; };
  using Values = AlignedVector<float, RUN>;

  __device__ static float widen(const Row<Self>&, Value stored, int) { return stored; }

  // Loads several runs at once, so that they wait for memory together. Past the row's end they are zeros.
  template <int RUNS>
  __device__ __forceinline__ static void load(const Row<Self>& row, int first, Run (&runs)[RUNS]) {
#pragma unroll
    for (int i = 0; i < RUNS * PIECES; ++i) {
      const bool inside = first + i / PIECES * RUN < row.codes.dim;
      runs[i / PIECES].pieces[i % PIECES] = inside ? row.piece(first / RUN * PIECES + i) : Unit{};
    }
  }

  __device__ static float value(const Row<Self>& row, int column) {
    constexpr int EACH = sizeof(Unit) / sizeof(Value);
    const Value stored = reinterpret_cast<const Value*>(row.pieces + i64(column / EACH) * PAGE)[column % EACH];
    return RESIDUAL ? row.origin[column] + Self::widen(row, stored, column) : Self::widen(row, stored, column);
  }

  __device__ __forceinline__ static float score(const Row<Self>& row, const float* query) {
    return row.codes.inner_product ? score_by<true>(row, query) : score_by<false>(row, query);
  }

  template <bool INNER_PRODUCT>
  __device__ __forceinline__ static float score_by(const Row<Self>& row, const float* query) {
    constexpr int RUNS = 8 / PIECES;  // 128 bytes in flight for each thread
    float sum = 0;
    for (int first = 0; first < row.codes.dim; first += RUNS * RUN) {
      Run runs[RUNS];
      load(row, first, runs);
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const int column = first + run * RUN;
        if (column >= row.codes.dim) break;
        Values r = Self::unpack(row, runs[run], column), q, c = {};
        load_floats(query + column, q.value);
        if constexpr (RESIDUAL) load_floats(row.origin + column, c.value);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          const float difference = q[i] - c[i] - r[i];
          sum = INNER_PRODUCT ? fmaf(-q[i], RESIDUAL ? c[i] + r[i] : r[i], sum) : fmaf(difference, difference, sum);
        }
      }
    }
    return sum;
  }

  // A run's residual, which it adds to the row's sums.
  __device__ __forceinline__ static Values residual(const Row<Self>& row, const Run& run, int column, Decoding& to) {
    Values r = Self::unpack(row, run, column), other;
    if constexpr (!RESIDUAL) {
      load_floats(row.origin + column, other.value);
#pragma unroll
      for (int i = 0; i < RUN; ++i) r[i] -= other[i];
    }
#pragma unroll
    for (int i = 0; i < RUN; ++i) to.square += r[i] * r[i];
    if (to.offset) {
      load_floats(to.offset + column, other.value);
#pragma unroll
      for (int i = 0; i < RUN; ++i) to.cross += r[i] * other[i];
    }
    return r;
  }

  template <class Stored>
  __device__ __forceinline__ static void decode(const Row<Self>& row, int slab, Decoding& to) {
    constexpr int RUNS = Precision<Stored>::TILE / RUN, CHUNKS = ROW_CHUNKS / RUNS;
    constexpr bool AS_STORED = sizeof(Stored) == sizeof(Value);  // then the tile takes the codes themselves
    const float inverse = 1 / to.unit;
    Run runs[RUNS];
    load(row, slab * RUNS * RUN, runs);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      const int column = (slab * RUNS + run) * RUN;
      uint4 chunks[CHUNKS] = {};
      if (column < row.codes.dim) {
        Values r = residual(row, runs[run], column, to);
        if constexpr (AS_STORED) {
          chunks[0] = Self::as_chunk(runs[run], to);
        } else {
          // The floor covers values that float16 rounds to subnormals, and squares that underflowed.
          to.tile_square = to.square * inverse * inverse + row.codes.dim * 0x1p-14f;
          to.overflows = !(to.tile_square < 4e9f);
#pragma unroll
          for (int i = 0; i < RUN; ++i) r[i] *= inverse;
#pragma unroll
          for (int i = 0; i < CHUNKS; ++i)
            if (!to.overflows) chunks[i] = pack_chunk(reinterpret_cast<const float(&)[CHUNK_VALUES]>(r[i * CHUNK_VALUES]));
        }
      }
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) to.store(run * CHUNKS + i, chunks[i]);
    }
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_value(const Row<Self>& row, Decoding& sums, Visit visit) {
#pragma unroll 4
    for (int column = 0; column < row.codes.dim; column += RUN) {
      Run run[1];
      load(row, column, run);
      const Values r = residual(row, run[0], column, sums);
#pragma unroll
      for (int i = 0; i < RUN; ++i) visit(r[i]);
    }
  }

  // Finds the row's sums, and what to multiply its residual by for rounding to int8, which it returns.
  // A row that rounding moves by more than its share counts as so much longer.
  __device__ static float measure_rounding(const Row<Self>& row, Decoding& to) {
    float peak = 0, error_square = 0;
    for_each_value(row, to, [&](float value) { peak = fmaxf(peak, fabsf(value)); });
    const float inverse = Self::at_most(126.9f / peak);
    Decoding unused{1, nullptr};
    for_each_value(row, unused, [&](float value) {
      const float error = fmaf(value, inverse, __fsub_rn(WHOLE, fmaf(value, inverse, WHOLE)));
      error_square += error * error;
    });
    to.tile_square = fmaxf(to.square * inverse * inverse, error_square * (1.001f / (BYTE_ERROR * BYTE_ERROR))) + 1;
    return inverse;
  }

  // One slab of an int8 tile, for a row whose sums are known.
  __device__ __forceinline__ static void copy_bytes(const Row<Self>& row, int slab, float inverse, const Decoding& to) {
    constexpr int EACH = 16 / RUN, CHUNKS = ROW_CHUNKS / PIECES;  // runs to a chunk, and chunks that are loaded together
#pragma unroll
    for (int first = 0; first < ROW_CHUNKS; first += CHUNKS) {
      Run runs[CHUNKS * EACH];
      const int column = (slab * ROW_CHUNKS + first) * 16;
      load(row, column, runs);
#pragma unroll
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        AlignedVector<u32, 4> words = {};
#pragma unroll
        for (int i = chunk * EACH; i < (chunk + 1) * EACH; ++i)
          if (column + i * RUN < row.codes.dim) Self::to_bytes(row, runs[i], column + i * RUN, inverse, words.value + i % EACH * RUN / 4);
        to.store(first + chunk, {words[0], words[1], words[2], words[3]});
      }
    }
  }
};

struct Float32 : Scalars<Float32, float> {
  __device__ __forceinline__ static Values unpack(const Row<Float32>&, const Run& run, int) { return reinterpret_cast<const Values&>(run); }

  __device__ static float at_most(float inverse) { return fminf(inverse, 0x1p55f); }

  __device__ __forceinline__ static void to_bytes(const Row<Float32>& row, const Run& run, int column, float inverse, u32* words) {
    Decoding unused{1, nullptr};
    const Values r = residual(row, run, column, unused);
    const auto pair = [&](int i) {
      return __byte_perm(__float_as_uint(fmaf(r[i], inverse, WHOLE)), __float_as_uint(fmaf(r[i + 1], inverse, WHOLE)), 0x40);
    };
    words[0] = __byte_perm(pair(0), pair(2), 0x5410), words[1] = __byte_perm(pair(4), pair(6), 0x5410);
  }
};

struct Float16 : Scalars<Float16, __half> {
  __device__ __forceinline__ static Values unpack(const Row<Float16>&, const Run& run, int) {
    Values values;
#pragma unroll
    for (int i = 0; i < RUN; ++i) values[i] = reinterpret_cast<const __half*>(&run)[i];
    return values;
  }

  __device__ __forceinline__ static uint4 as_chunk(const Run& run, Decoding& to) {
    to.tile_square = to.square;
    return run.pieces[0];
  }

  __device__ static float at_most(float inverse) { return __half2float(__float2half_rz(fminf(inverse, 65504))); }

  // In float16, adding 1536 leaves the nearest integer in the low byte.
  __device__ __forceinline__ static void to_bytes(const Row<Float16>&, const Run& run, int, float inverse, u32* words) {
    const auto pair = [&](int i) {
      const __half2 rounded = __hfma2(reinterpret_cast<const __half2*>(&run)[i], __float2half2_rn(inverse), __float2half2_rn(1536));
      return reinterpret_cast<const u32&>(rounded);
    };
    words[0] = __byte_perm(pair(0), pair(1), 0x6420), words[1] = __byte_perm(pair(2), pair(3), 0x6420);
  }
};
