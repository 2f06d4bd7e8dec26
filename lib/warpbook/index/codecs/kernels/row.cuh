// A row in a pool of codes. One thread reads one row, so a warp's loads from a page lie side by side. A codec offers:
//
//   Unit                                  the type of a piece
//   STAGED_TABLES, HAS_TAIL               as in Python
//   SHORT_OFFSET                          whether it wants Decoding::offset as int16, where its tiles are int8
//   SQUARE_ERROR                          of Decoding::square and cross, beyond that of summing
//   value(row, column)                    one value of the decoded row
//   score(row, query)                     the one definition of a row's score
//   decode<Stored>(row, slab, decoding)   one slab of its residual, into the thread's row of a tile
//   copy_bytes(row, slab, inverse, to)    if COPIES_BYTES: the same for an int8 tile, without the row's sums
//
// A codec with a tail goes into int8 tiles exactly: its residuals are midpoint + tail * step * (the tile's value), and its
// tables start with each dimension's step and then its midpoint. A row of floats is rounded by a step of its own.
#pragma once
#include "scores.cuh"

constexpr int PAGE = 32;  // rows; a page holds the first piece of each of their codes, then the second, and so on

constexpr float BYTE_ERROR = 0.008f;  // of floats that are rounded to int8, as a share of Decoding::tile_square's root

struct Codes {
  const u8* pool;
  const float* tails;    // by slot
  const float* origins;  // [nlist][dim]: what each list's rows are residuals from
  const float* tables;   // what the codec has learnt
  i64 page_bytes;
  int dim;  // with the zeros that pad a row to whole pieces
  int inner_product;

  __device__ const float* origin(i64 list) const { return origins + list * dim; }
  __device__ const float* steps() const { return tables; }
  __device__ const float* midpoints() const { return tables + dim; }
};

// A run of scalars is read once, and in L1 it would only evict what the rows share. Bytes share their lines.
__device__ inline uint4 load_piece(const uint4* from) {
  uint4 to;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w) : "l"(from));
  return to;
}
__device__ inline u32 load_piece(const u32* from) { return __ldg(from); }
__device__ inline u8 load_piece(const u8* from) { return __ldg(from); }

// Starts a page on its way into L2, so that the few loads which a decoding thread has in flight wait less.
__device__ inline void prefetch_page(const Codes& codes, i64 page) {
#if ARCH == 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(codes.pool + page * codes.page_bytes), "r"(int(codes.page_bytes)));
#endif
}

// Calls `visit(i, from[i])` for every `step`-th i from `first`. An unrolled loop would still wait for each load in turn.
template <int LOADS, class T, class Visit>
__device__ __forceinline__ void for_each_loaded(const T* from, u32 first, u32 end, u32 step, Visit visit) {
#pragma unroll 1
  for (; first < end; first += LOADS * step) {
    T loaded[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) loaded[i] = from[first + i * step < end ? first + i * step : first];
#pragma unroll
    for (int i = 0; i < LOADS; ++i)
      if (first + i * step < end) visit(first + i * step, loaded[i]);
  }
}

// The block copies `count` floats to shared memory, where a value that all lanes want costs less than it does in L1.
__device__ __forceinline__ const float* stage(const float* from, int count, float* room) {
  for_each_loaded<6>(from, threadIdx.x, count, blockDim.x, [&](u32 i, float value) { room[i] = value; });
  return room;
}

template <class Codec>
struct Row {
  const Codes& codes;
  const typename Codec::Unit* pieces;  // PAGE apart
  const float* origin;
  float tail = 1;

  __device__ Row(const Codes& codes, i64 slot, i64 list)
      : codes(codes),
        pieces(reinterpret_cast<const typename Codec::Unit*>(codes.pool + slot / PAGE * codes.page_bytes) + slot % PAGE),
        origin(codes.origin(list)) {
    if constexpr (Codec::HAS_TAIL) tail = __ldg(codes.tails + slot);
  }

  __device__ typename Codec::Unit piece(u32 number) const { return load_piece(pieces + u64(number) * PAGE); }
};

// What decoding a row into tiles needs, and what it learns on the way.
struct Decoding {
  float unit;           // a tile that is not exact holds the residual over this
  const float* offset;  // in shared memory, or null: the list's origin less the point that queries are taken from
  float offset_step;    // if `offset` holds int16: what one of those is worth
  char* tile;
  float square = 0, cross = 0;  // the residual times itself, and times `offset`
  float tile_square = 0;        // at least the squared length of what the tiles hold
  float bias = 0;               // at most what the row's score has beyond that of the decoded row
  bool overflows = false;       // a value may be beyond float16, so the tiles hold zeros and the row has no bound

  __device__ void store(int chunk, uint4 bytes) const {
    *reinterpret_cast<uint4*>(tile + chunk_offset(threadIdx.x, chunk)) = bytes;
  }
};
