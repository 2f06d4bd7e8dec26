// Moves a tile of rows between global and shared memory, and shares its columns out among threads.
//
// Packed rows have odd lengths, so few of them start on a 16-byte boundary. Consecutive rows are still one run
// of bytes, which a block can move at the speed of a copy. All the awkward access then happens in shared memory.
#pragma once
#include "common.cuh"
#include "copy.cuh"

// The threads that work on one row of a tile: a power of two of them, from one to the whole block.
struct Team {
  int log_lanes, lanes, row, lane;

  __device__ explicit Team(int log_lanes)
    : log_lanes(log_lanes), lanes(1 << log_lanes), row(threadIdx.x >> log_lanes), lane(threadIdx.x & (lanes - 1)) {}
};

// Four neighbouring columns, the fewest whose codes fill whole bytes at every bit rate.
// Its alignment tells the compiler whether one instruction may move all four.
template <class T, bool ALIGNED>
struct alignas(!ALIGNED ? sizeof(T) : sizeof(T) < 4 ? 4 * sizeof(T) : 16) Quad {
  T at[4];
};

// Calls visit(quad) for this thread's share of the whole quads in a row of `width` columns.
template <class Visit>
__device__ void for_each_quad(Team team, int width, Visit visit) {
  const u32 quads = u32(width) / 4;
  const int count = (quads + team.lanes - 1 - team.lane) >> team.log_lanes;
  // Rows of 64 or 128 columns all start in the same bank. So each team sets off from the bank where the team
  // before it stops, and wraps round. The mask keeps that head start under both 16 quads and one lap.
  const u32 mask = 15 & 0x7fffffffu >> __clz(quads | 1);
  u32 quad = team.lane + (team.row * (team.lanes - quads) & mask);
#pragma unroll 4
  for (int i = 0; i < count; i++, quad += team.lanes) {
    quad = min(quad, quad - quads);
    visit(quad);
  }
}

// A matrix in global memory, in any layout.
template <class T>
struct Matrix {
  T* data;
  i64 row_stride, column_stride;

  __device__ Matrix from(i64 row, i64 column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

// What gpu.py tells a kernel: the size of the table of values, how its tiles are cut, and the strides of both sides.
struct Job {
  i64 rows, columns;
  i64 log_lanes, span, spans;  // A tile is THREADS >> log_lanes rows by `span` columns; `spans` lie side by side.
  i64 value_strides[2], packed_strides[2];

  template <class T>
  __device__ Matrix<T> values(T* data) const { return {data, value_strides[0], value_strides[1]}; }
  __device__ Matrix<u8> packed(u8* data) const { return {data, packed_strides[0], packed_strides[1]}; }
};

// The top left corner of a matrix, with a dense copy of it in shared memory.
template <class T, int THREADS>
struct Tile {
  Matrix<T> global;
  uint4* buffer;
  T* shared;
  int height, width;

  // The copy starts up to 15 bytes into the buffer, so that both sides reach a 16-byte boundary together.
  __device__ Tile(uint4* buffer, Matrix<T> global, int height, int width)
    : global(global), buffer(buffer), shared(reinterpret_cast<T*>(buffer) + u64(global.data) % 16 / sizeof(T)),
    height(height), width(width) {}

  __device__ T* row(Team team) const { return shared + team.row * width; }

  // Where the next tile's buffer may start.
  __device__ uint4* end() const { return buffer + u32(height * width * sizeof(T)) / 16 + 2; }

  __device__ void load(Team team) const {
    if (is_one_run())
      copy_run(shared, global.data, copy_in<THREADS>);
    else if (team.row < height)
      copy_row(team, row(team), 1, global.from(team.row, 0).data, global.column_stride);
    finish_copy_in();
  }

  __device__ void store(Team team) const {
    prepare_copy_out();
    if (is_one_run())
      copy_run(global.data, shared, copy_out<THREADS>);
    else if (team.row < height)
      copy_row(team, global.from(team.row, 0).data, global.column_stride, row(team), 1);
  }

  __device__ void copy_row(Team team, T* __restrict__ to, i64 to_stride, const T* __restrict__ from,
                           i64 from_stride) const {
    const int count = (width + team.lanes - 1 - team.lane) >> team.log_lanes;
#pragma unroll 8
    for (int i = 0, column = team.lane; i < count; i++, column += team.lanes)
      to[column * to_stride] = from[column * from_stride];
  }

 private:
  __device__ bool is_one_run() const { return global.column_stride == 1 && (height == 1 || global.row_stride == width); }

  // Moves whole vectors, then the few elements before the first and after the last. Those go to the block's last
  // threads, since its first may be waiting for the vectors.
  template <class Copy>
  __device__ void copy_run(T* to, const T* from, Copy copy_vectors) const {
    constexpr int VECTOR = 16 / sizeof(T);
    const u32 size = height * width, head = min(size, u32(-u64(global.data) % 16 / sizeof(T)));
    const u32 vectors = (size - head) / VECTOR;
    copy_vectors(reinterpret_cast<uint4*>(to + head), reinterpret_cast<const uint4*>(from + head), vectors);
    const u32 thread = THREADS - 1 - threadIdx.x, edge = thread < head ? thread : thread + vectors * VECTOR;
    if (edge < size) to[edge] = from[edge];
  }
};
