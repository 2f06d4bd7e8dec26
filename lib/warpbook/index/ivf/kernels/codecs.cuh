// How kernels read each codec of index/codecs. One thread reads one row, so a warp's loads from a page lie side by side.
//
//   Row<Codec>(codes, slot, list)
//   Codec::value(row, column)                    one value of the decoded row
//   Codec::score(row, query)                     the one definition of a row's score
//   Codec::decode<Stored>(row, slab, decoding)   one slab of its residual, into the thread's row of a tile
#pragma once
#include "index.cuh"
#include "scores.cuh"

// A run of scalars is read once, and in L1 it would only evict what the rows share. Bytes share their lines.
__device__ inline uint4 load_piece(const uint4* from) {
  uint4 to;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(from));
  return to;
}
__device__ inline u8 load_piece(const u8* from) { return __ldg(from); }

// The block copies `count` floats to shared memory, where a value that all lanes want costs less than it does in L1.
__device__ __forceinline__ const float* stage(const float* from, int count, float* room) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) room[i] = from[i];
  return room;
}

template <class Codec>
struct Row {
  const Codes& codes;
  const typename Codec::Unit* pieces;  // PAGE apart
  const float* origin;
  float stretch = 1;

  __device__ Row(const Codes& codes, i64 slot, i64 list)
      : codes(codes),
        pieces(reinterpret_cast<const typename Codec::Unit*>(codes.pool + slot / PAGE * codes.page_bytes) + slot % PAGE),
        origin(codes.origin(list)) {
    if constexpr (Codec::STRETCHES) stretch = __ldg(codes.tails + slot);
  }

  __device__ typename Codec::Unit piece(u32 number) const { return load_piece(pieces + u64(number) * PAGE); }
};

// What decoding a row into tiles needs, and what it learns on the way.
struct Decoding {
  float unit;           // a float16 tile holds the residual over this
  const float* offset;  // in shared memory, or null: the list's origin less the point that queries are taken from
  char* tile;
  float square = 0, cross = 0;  // the residual times itself, and times `offset`
  float tile_square = 0;        // at least the squared length of what the tiles hold
  bool overflows = false;       // a value may be beyond float16, so the tiles hold zeros and the row has no bound

  __device__ void store(int chunk, uint4 bytes) const {
    *reinterpret_cast<uint4*>(tile + chunk_offset(threadIdx.x, chunk)) = bytes;
  }
};

template <int N>
__device__ __forceinline__ void load_floats(const float* from, float (&to)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4) reinterpret_cast<float4&>(to[i]) = *reinterpret_cast<const float4*>(from + i);
}

// What the three scalar codecs share. `Self::unpack` turns PIECES pieces into RUN values: the residual's if RESIDUAL,
// and otherwise the row's.
template <class Self, class Value>
struct Scalars {
  using Unit = uint4;
  static constexpr int RUN = sizeof(Value) == 1 ? 16 : 8, PIECES = RUN * sizeof(Value) / sizeof(Unit);
  static constexpr bool RESIDUAL = sizeof(Value) < 4, STRETCHES = sizeof(Value) == 1;
  static constexpr float SQUARE_ERROR = 0;  // of Decoding::square, beyond that of summing
  struct Run { Unit pieces[PIECES]; };
  struct alignas(16) Values { float at[RUN]; };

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
    if constexpr (sizeof(Value) == 4) return stored;
    else if constexpr (sizeof(Value) == 2) return row.origin[column] + float(stored);
    else return row.origin[column] + fmaf((stored - 128) * row.stretch, row.codes.table[column], Self::middles(row.codes)[column]);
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
        load_floats(query + column, q.at);
        if constexpr (RESIDUAL) load_floats(row.origin + column, c.at);
#pragma unroll
        for (int i = 0; i < RUN; ++i) {
          const float difference = q.at[i] - c.at[i] - r.at[i];
          sum = INNER_PRODUCT ? fmaf(-q.at[i], RESIDUAL ? c.at[i] + r.at[i] : r.at[i], sum) : fmaf(difference, difference, sum);
        }
      }
    }
    return sum;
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
        Values r = Self::unpack(row, runs[run], column), other;
        if constexpr (!RESIDUAL) {
          load_floats(row.origin + column, other.at);
#pragma unroll
          for (int i = 0; i < RUN; ++i) r.at[i] -= other.at[i];
        }
#pragma unroll
        for (int i = 0; i < RUN; ++i) to.square += r.at[i] * r.at[i];
        if (to.offset) {
          load_floats(to.offset + column, other.at);
#pragma unroll
          for (int i = 0; i < RUN; ++i) to.cross += r.at[i] * other.at[i];
        }
        if constexpr (AS_STORED) {
          chunks[0] = Self::as_chunk(runs[run], to);
        } else {
          // The floor covers values that float16 rounds to subnormals, and squares that underflowed.
          to.tile_square = to.square * inverse * inverse + row.codes.dim * 0x1p-14f;
          to.overflows = !(to.tile_square < 4e9f);
#pragma unroll
          for (int i = 0; i < RUN; ++i) r.at[i] *= inverse;
#pragma unroll
          for (int i = 0; i < CHUNKS; ++i)
            if (!to.overflows) chunks[i] = pack_chunk(reinterpret_cast<const float(&)[CHUNK_VALUES]>(r.at[i * CHUNK_VALUES]));
        }
      }
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) to.store(run * CHUNKS + i, chunks[i]);
    }
  }
};

struct Float32 : Scalars<Float32, float> {
  __device__ __forceinline__ static Values unpack(const Row<Float32>&, const Run& run, int) { return reinterpret_cast<const Values&>(run); }
};

struct Float16 : Scalars<Float16, __half> {
  __device__ __forceinline__ static Values unpack(const Row<Float16>&, const Run& run, int) {
    Values values;
#pragma unroll
    for (int i = 0; i < RUN; ++i) values.at[i] = reinterpret_cast<const __half*>(&run)[i];
    return values;
  }

  __device__ __forceinline__ static uint4 as_chunk(const Run& run, Decoding& to) {
    to.tile_square = to.square;
    return run.pieces[0];
  }
};

// A residual is middle + stretch * step * (code - 128). An int8 tile takes code - 128, the steps go to the query's side,
// and the stretch multiplies the product.
struct Int8 : Scalars<Int8, u8> {
  __device__ static const float* middles(const Codes& codes) { return static_cast<const float*>(codes.second); }

  // Moves the steps and middles to `room`, which holds two floats for each dimension.
  __device__ __forceinline__ static void stage_tables(Codes& codes, float* room) {
    codes.table = stage(codes.table, codes.dim, room), codes.second = stage(middles(codes), codes.dim, room + codes.dim);
  }

  __device__ __forceinline__ static Values unpack(const Row<Int8>& row, const Run& run, int column) {
    Values values, steps;
    load_floats(row.codes.table + column, steps.at), load_floats(middles(row.codes) + column, values.at);
    const float zero = -(0x1p23f + 128) * row.stretch;  // exact, since a stretch has seven bits
#pragma unroll
    for (int i = 0; i < RUN; ++i) {  // as the low byte of 2^23, a code is a float without a slow conversion
      const u32 bits = __byte_perm(reinterpret_cast<const u32*>(&run)[i / 4], 0x4B000000, 0x7440 + i % 4);
      values.at[i] = fmaf(fmaf(__uint_as_float(bits), row.stretch, zero), steps.at[i], values.at[i]);
    }
    return values;
  }

  __device__ __forceinline__ static uint4 as_chunk(const Run& run, Decoding& to) {
    uint4 chunk = run.pieces[0];
    int square = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int word = reinterpret_cast<int*>(&chunk)[i] ^= 0x80808080;
      square = __dp4a(word, word, square);
    }
    to.tile_square += square;
    return chunk;
  }
};

// The longest piece, of at most `most` values, that slices of this length divide into.
__device__ constexpr int piece_length(int length, int most) { return length % most ? piece_length(length, most / 2) : most; }

// Slices of DSUB values, each coded in NBITS of a little-endian bit stream.
template <int DSUB, int NBITS>
struct Product {
  using Unit = u8;
  static constexpr bool STRETCHES = false;
  static constexpr float SQUARE_ERROR = 0x1.1p-10f;  // it is summed from the codewords in float16

  __device__ static int code(const Row<Product>& row, u32 sub) {
    if constexpr (NBITS == 8) return row.piece(sub);
    const u32 bit = sub * NBITS;
    const int next = 8 % NBITS && bit % 8 + NBITS > 8 ? row.piece(bit / 8 + 1) : 0;
    return (row.piece(bit / 8) | next << 8) >> bit % 8 & (1 << NBITS) - 1;
  }

  __device__ static float value(const Row<Product>& row, int column) {
    const int sub = column / DSUB;
    return row.origin[column] + row.codes.table[i64((sub << NBITS) + code(row, sub)) * DSUB + column % DSUB];
  }

  // One slice's share of a score, which is the sum of the shares in order.
  __device__ static float share(const Codes& codes, const float* query, const float* origin, int sub, int code) {
    constexpr int N = piece_length(DSUB, 4);
    using Floats = Piece<float, N>;
    const float* codeword = codes.table + i64((sub << NBITS) + code) * DSUB;
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < DSUB; i += N) {
      const Floats q = *reinterpret_cast<const Floats*>(query + sub * DSUB + i);
      const Floats c = *reinterpret_cast<const Floats*>(origin + sub * DSUB + i);
      const Floats r = *reinterpret_cast<const Floats*>(codeword + i);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const float difference = q.values[j] - c.values[j] - r.values[j];
        sum = codes.inner_product ? fmaf(-q.values[j], c.values[j] + r.values[j], sum) : fmaf(difference, difference, sum);
      }
    }
    return sum;
  }

  __device__ static float score(const Row<Product>& row, const float* query) {
    float sum = 0;
#pragma unroll(DSUB <= 4 ? 8 : DSUB <= 8 ? 4 : 2)  // some 32 values in flight
    for (int sub = 0; sub < row.codes.dim / DSUB; ++sub) sum += share(row.codes, query, row.origin, sub, code(row, sub));
    return sum;
  }

  template <class Stored>
  __device__ __forceinline__ static void decode(const Row<Product>& row, int slab, Decoding& to) {
    constexpr int N = piece_length(DSUB, CHUNK_VALUES), PIECES = TILE_K / N;
    using Halves = Piece<__half, N>;
    union { Halves pieces[PIECES]; uint4 chunks[ROW_CHUNKS]; __half2 pairs[TILE_K / 2]; } decoded = {};
    const auto piece = [&](int i) {
      const u32 column = u32(slab) * TILE_K + i * N, sub = column / DSUB, codeword = (sub << NBITS) + code(row, sub);
      return *reinterpret_cast<const Halves*>(static_cast<const __half*>(row.codes.second) + u64(codeword) * DSUB + column % DSUB);
    };
    const int columns = row.codes.dim - slab * TILE_K;
    if (columns >= TILE_K) {  // no branches, so that the loads are all in flight together
#pragma unroll
      for (int i = 0; i < PIECES; ++i) decoded.pieces[i] = piece(i);
    } else {
#pragma unroll
      for (int i = 0; i < PIECES; ++i)
        if (i * N < columns) decoded.pieces[i] = piece(i);
    }
#pragma unroll
    for (int i = 0; i < ROW_CHUNKS; ++i) to.store(i, decoded.chunks[i]);
    float2 squares = {};
#pragma unroll
    for (int i = 0; i < TILE_K / 2; ++i) {
      const float2 pair = __half22float2(decoded.pairs[i]);
      squares.x += pair.x * pair.x, squares.y += pair.y * pair.y;
    }
    // float16 rounds x by at most 2^-11 * sqrt(x * x + 2^-28), subnormals included.
    to.tile_square += squares.x + squares.y + TILE_K * 0x1p-28f;
    to.square += fmaxf(squares.x + squares.y - TILE_K * 0x1p-28f, 0) * to.unit * to.unit;
  }
};
