// Moves a tile of rows between global and shared memory, and shares its columns out among threads.
#pragma once
#include "matrix.cuh"

constexpr int THREADS = 128, WIDE_THREADS = 512;  // plan.py gives the reasons

// The whole block copies 16-byte vectors from global to shared memory, or back.
template <int BLOCK>
__device__ void copy_in(uint4* shared, const uint4* global, u32 count) {
#pragma unroll 4
  for (u32 i = threadIdx.x; i < count; i += BLOCK) {
    if constexpr (ARCH >= 80)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared_address(shared + i)), "l"(global + i));
    else
      shared[i] = __ldg(global + i);
  }
}

template <int BLOCK>
__device__ void copy_out(uint4* global, const uint4* shared, u32 count) {
  if constexpr (ARCH == 90) {  // the bulk engine stores, and shared memory must last until it has read
    if (threadIdx.x == 0 && count)
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
                   "cp.async.bulk.wait_group.read 0;" :: "l"(global), "r"(shared_address(shared)), "r"(16 * count) : "memory");
  } else {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += BLOCK) global[i] = shared[i];
  }
}

// The threads that work on one row of a tile: a power of two of them, from one to the whole block.
struct Team {
  int log_lanes, lanes, row, lane;

  __device__ explicit Team(int log_lanes)
    : log_lanes(log_lanes), lanes(1 << log_lanes), row(threadIdx.x >> log_lanes), lane(threadIdx.x & (lanes - 1)) {}
};

// Gives each run of `lanes` threads in a warp what `include` makes of all their parts.
template <class Part>
__device__ Part across_lanes(Part part, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    u32 words[sizeof part / 4];
    memcpy(words, &part, sizeof part);
    for (u32& word : words) word = __shfl_xor_sync(ALL_LANES, word, distance);
    Part other;
    memcpy(&other, words, sizeof other);
    part.include(other);
  }
  return part;
}

template <class Part>
using OfWarps = Part[WIDE_THREADS / WARP];

// The same for each team. The whole block must call it.
template <class Part>
__device__ Part across_team(Part part, Team team) {
  part = across_lanes(part, min(team.lanes, WARP));
  if (team.lanes <= WARP) return part;
  __shared__ OfWarps<Part> of_warp;
  if (team.lane % WARP == 0) of_warp[threadIdx.x / WARP] = part;
  __syncthreads();
  const int warps = team.lanes / WARP;
  part = of_warp[team.row * warps + (team.lane & (warps - 1))];
  __syncthreads();  // before a later call writes there again
  return across_lanes(part, warps);
}

// Four neighbouring columns, the fewest whose codes fill whole bytes at every bit rate.
template <class T, bool ALIGNED>
using Four = AlignedVector<T, 4, widest_access((ALIGNED ? 4 : 1) * sizeof(T))>;

// Calls visit(quad) for this thread's share of the whole quads in a row of `width` columns.
template <class Visit>
__device__ void for_each_quad(Team team, int width, Visit visit) {
  const u32 quads = u32(width) / 4;
  const int count = (quads + team.lanes - 1 - team.lane) >> team.log_lanes;
  // Rows of 64 or 128 columns all start in the same bank. So each team starts at the bank where the team
  // before it stops, and wraps round. The mask keeps that offset under 16 quads and under the row's length.
  const u32 mask = 15 & 0x7fffffffu >> __clz(quads | 1);
  u32 quad = team.lane + (team.row * (team.lanes - quads) & mask);
#pragma unroll 4
  for (int i = 0; i < count; i++, quad += team.lanes) {
    quad = min(quad, quad - quads);
    visit(quad);
  }
}

// A team's row of values in shared memory.
template <class T, bool ALIGNED>
struct Row {
  Team team;
  const T* values;
  int width;

  // Calls visit(value) for this thread's share.
  template <class Visit>
  __device__ void for_each(Visit visit) const {
    for_each_quad(team, width, [&](int quad) {
      const auto four = reinterpret_cast<const Four<T, ALIGNED>*>(values)[quad];
      for (T value : four.value) visit(float(value));
    });
    if (!ALIGNED && team.lane == 0)
      for (int column = width / 4 * 4; column < width; column++) visit(float(values[column]));
  }
};

// What gpu.py tells a kernel: both sides of the conversion, and how they are cut into tiles.
template <class T>
struct Conversion {
  Matrix<T> values;
  Matrix<u8> packed;
  i64 log_lanes, span, spans;  // A tile is THREADS >> log_lanes rows by `span` columns; `spans` lie side by side.
  i64 code_start, tail_bytes;  // Before a row's codes and after them. Its scale and bias come first if there is room.
  bool* failed;                // If not null, it is set on meeting a bad row.
  const void* rows;            // If not null, the values are decoded from these rows of the table.
  i64 rows_stride;
};

// A matrix view is for reading. A kernel's output is the one that it may write.
template <class T>
__device__ T* element(const Matrix<T>& matrix, i64 row, i64 column) {
  return const_cast<T*>(matrix.row(row)) + column * matrix.column_stride;
}

// The 16-byte vectors in a buffer, whose content may start and end anywhere within one.
__host__ __device__ constexpr u32 buffer_vectors(u32 content_bytes) { return content_bytes / 16 + 2; }

// A rectangle of a matrix, with a dense copy of it in shared memory.
template <class T, int BLOCK = THREADS>
struct Tile {
  T* global;
  i64 row_stride, column_stride;
  uint4* buffer;
  T* shared;
  int height, width;

  // The copy starts up to 15 bytes into the buffer, so that both sides reach a 16-byte boundary together.
  __device__ Tile(uint4* buffer, const Matrix<T>& matrix, i64 row, i64 column, int height, int width)
    : global(element(matrix, row, column)), row_stride(matrix.row_stride), column_stride(matrix.column_stride),
      buffer(buffer), shared(reinterpret_cast<T*>(buffer) + u64(global) % 16 / sizeof(T)), height(height), width(width) {}

  __device__ T* row(Team team) const { return shared + team.row * width; }

  // Where the next tile's buffer may start.
  __device__ uint4* end() const { return buffer + buffer_vectors(height * width * sizeof(T)); }

  __device__ void load(Team team) const {
    if (is_one_run())
      copy_run(shared, global, copy_in<BLOCK>);
    else if (team.row < height)
      copy_row(team, row(team), 1, global + team.row * row_stride, column_stride);
    if constexpr (ARCH >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  }

  __device__ void store(Team team) const {
    if constexpr (ARCH == 90) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    if (is_one_run())
      copy_run(global, shared, copy_out<BLOCK>);
    else if (team.row < height)
      copy_row(team, global + team.row * row_stride, column_stride, row(team), 1);
  }

  __device__ void copy_row(Team team, T* __restrict__ to, i64 to_stride, const T* __restrict__ from,
                           i64 from_stride) const {
    const int count = (width + team.lanes - 1 - team.lane) >> team.log_lanes;
#pragma unroll 8
    for (int i = 0, column = team.lane; i < count; i++, column += team.lanes)
      to[column * to_stride] = from[column * from_stride];
  }

 private:
  __device__ bool is_one_run() const { return column_stride == 1 && (height == 1 || row_stride == width); }

  // Moves whole vectors, then the few elements before the first and after the last. Those go to the block's last
  // threads, since its first may be waiting for the vectors.
  template <class Copy>
  __device__ void copy_run(T* to, const T* from, Copy copy_vectors) const {
    constexpr int VECTOR = 16 / sizeof(T);
    const u32 size = height * width, head = min(size, u32(-u64(global) % 16 / sizeof(T)));
    const u32 vectors = (size - head) / VECTOR;
    copy_vectors(reinterpret_cast<uint4*>(to + head), reinterpret_cast<const uint4*>(from + head), vectors);
    const u32 thread = BLOCK - 1 - threadIdx.x, edge = thread < head ? thread : thread + vectors * VECTOR;
    if (edge < size) to[edge] = from[edge];
  }
};
