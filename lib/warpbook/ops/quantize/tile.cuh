// Moves a tile of rows between global and shared memory, and shares its columns out among threads.
//
// Packed rows have odd lengths, so few of them start on a 16-byte boundary. Consecutive rows are still one run
// of bytes, which a block can move at the speed of a copy. All the awkward access then happens in shared memory.
#pragma once
#include "common.cuh"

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
      copy_run(shared, global.data, [](uint4* to, const uint4* from) { fetch(to, from); });
    else if (team.row < height)
      copy_row(team, row(team), 1, global.from(team.row, 0).data, global.column_stride);
    await_fetches();
    __syncthreads();
  }

  __device__ void store(Team team) const {
    __syncthreads();
    if (is_one_run())
      copy_run(global.data, shared, [](uint4* to, const uint4* from) { *to = *from; });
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

  // Moves 16 bytes a thread, then the few elements before the first boundary and after the last.
  template <class Copy>
  __device__ void copy_run(T* to, const T* from, Copy copy_vector) const {
    constexpr int VECTOR = 16 / sizeof(T);
    const u32 size = height * width, thread = threadIdx.x;
    const u32 head = min(size, u32(-u64(global.data) % 16 / sizeof(T)));
    const u32 vectors = (size - head) / VECTOR, tail = head + vectors * VECTOR;
#pragma unroll 4
    for (u32 i = thread; i < vectors; i += THREADS)
      copy_vector(reinterpret_cast<uint4*>(to + head) + i, reinterpret_cast<const uint4*>(from + head) + i);
    const u32 edge = thread < head ? thread : tail + thread - head;
    if (edge < size) to[edge] = from[edge];
  }

  static __device__ void fetch(uint4* to, const uint4* from) {
#if ARCH >= 80
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from));
#else
    *to = __ldg(from);
#endif
  }

  static __device__ void await_fetches() {
#if ARCH >= 80
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }
};
