// How a tile of A gets into a stage of the ring, and from there into Steps.
#pragma once
#include "loader.cuh"
#include "pipeline.cuh"
#include "split.cuh"

// Float32 values as they lie, copied 16 bytes at a time and split by the consumers. A tall operand is then read once,
// where packing would write it and read it again. A *line* is the tile's contiguous direction: a row, or a value of k.
template <Layout LAYOUT, int DEPTH>
struct RawRows {
  static constexpr int BYTES = TILE_ROWS * DEPTH * sizeof(float);

  __device__ RawRows(const Operand<float>& a, const Task& task) {
    const int row = LAYOUT == ALONG_K ? first_line() : 4 * chunk();
    from = a.at(i64(task.tile_m) * TILE_ROWS + row, task.k_begin + own_k());
    rows_left = min(a.rows - i64(task.tile_m) * TILE_ROWS, i64(TILE_ROWS)) - row;
  }

  // Whether load_next can read it.
  __device__ static bool lies_in_fours(const Operand<float>& a, const Task& task) {
    return LAYOUT == ALONG_K ? in_runs_of_four(a.data, a.k_stride, a.row_stride, task.length())
                             : in_runs_of_four(a.data, a.row_stride, a.k_stride, a.rows);
  }

  // Every loading thread calls it, once for each tile of k. What lies past an edge is filled with zeros.
  template <class Ring>
  __device__ __forceinline__ void load_next(const Ring&, const Shape& shape, u32 to, int k_left) {
    const int lines_left = LAYOUT == ALONG_K ? (own_k() < k_left ? rows_left : 0) : (rows_left > 0 ? k_left - own_k() : 0);
    const i64 stride = LINES_APART * (LAYOUT == ALONG_K ? shape.a.row : shape.a.column);
    const float* source = from;
#pragma unroll
    for (int line = 0; line < LINES; line += LINES_APART, source += stride) {
      const u32 place = to + offset(first_line() + line, chunk());
      const bool exists = line < lines_left;
      if constexpr (ARCH >= 80)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(place), "l"(source), "r"(exists ? 16 : 0) : "memory");
      else
        *shared_pointer<float4>(place) = exists ? __ldg(reinterpret_cast<const float4*>(source)) : float4{};
    }
    from += DEPTH * shape.a.column;
  }

  // The same for any strides, from Ampere on.
  __device__ __forceinline__ static void load_one_by_one(const Operand<float>& a, const Task& task, u32 to, int k_left) {
    using Loader = PatchLoader<float, TILE_ROWS, DEPTH, WARPGROUP, LAYOUT == ALONG_K>;
    Loader::for_each(a, i64(task.tile_m) * TILE_ROWS, task.k_end - k_left, task.k_end, [&](int i, const float* source, bool exists) {
      const u32 line = LAYOUT == ALONG_K ? Loader::row(i) : Loader::k(i), along = LAYOUT == ALONG_K ? Loader::k(i) : Loader::row(i);
      const u32 place = to + offset(line, along / 4) + along % 4 * sizeof(float);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" :: "r"(place), "l"(source), "r"(exists ? 4 : 0) : "memory");
    });
  }

  // Every address is found from a thread's first, since the main loop has no registers to keep more in.
  __device__ __forceinline__ static Step::Values fetch(u32 tile, int step) {
    constexpr int LINE_BYTES = LINE_CHUNKS * CHUNK_BYTES;
    const u32 row = threadIdx.x / WARP * 16 + lane() / 4u, quad = lane() % 4u;
    Step::Values fetched;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float(&to)[4] = fetched.at[half];
      if constexpr (LAYOUT == ALONG_K) {
        const u32 first = (tile + offset(row, quad)) ^ step % 2 * 4 * CHUNK_BYTES;
        const float4 x = *shared_pointer<float4>(first + step / 2 * 8 * CHUNK_BYTES + half * 8 * LINE_BYTES);
        to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
      } else {
        const u32 first = (tile + offset(4 * quad, row / 4) + row % 4 * u32(sizeof(float))) ^ half * 2 * CHUNK_BYTES;
#pragma unroll
        for (int j = 0; j < 4; ++j) to[j] = *shared_pointer<float>(first + (step * STEP_K + j) * LINE_BYTES);
      }
    }
    return fetched;
  }

 private:
  static constexpr int LINES = LAYOUT == ALONG_K ? TILE_ROWS : DEPTH, LINE_CHUNKS = BYTES / LINES / CHUNK_BYTES;
  static constexpr int LINES_APART = WARPGROUP / LINE_CHUNKS;

  __device__ static u32 first_line() { return threadIdx.x % WARPGROUP / LINE_CHUNKS; }
  __device__ static u32 chunk() { return threadIdx.x % LINE_CHUNKS; }
  __device__ static int own_k() { return LAYOUT == ALONG_K ? 4 * chunk() : first_line(); }

  // The XOR puts what a warp reads for one step into different banks.
  __device__ static u32 offset(u32 line, u32 chunk) {
    return (line * LINE_CHUNKS + (chunk ^ (LAYOUT == ALONG_K ? line % 2 * 4 : line / 4 % 4 * 2))) * CHUNK_BYTES;
  }

  const float* from;
  int rows_left;
};

// The float16 split's A.
template <Layout LAYOUT>
struct Rows : RawRows<LAYOUT, TILE_K> {
  static constexpr int BULK_BYTES = 0;

  __device__ Rows(const Arguments<float>& given, const Shape& shape, const Packed&, const Task& task)
      : RawRows<LAYOUT, TILE_K>(Problem<float>(given, shape, task.batch, 0).a, task) {}
};

// Packed ahead, from any strides. That also pays where many tiles of C would each split the same values.
template <>
struct Rows<STRIDED> {
  static constexpr int BYTES = sizeof(PackedSteps), BULK_BYTES = BYTES - 1024 + CHUNK_BYTES;  // less its padding

  __device__ Rows(const Arguments<float>&, const Shape& shape, const Packed& packed, const Task& task)
      : from(packed.a_tile(shape, Packed::slot<&Axis::a>(shape, task.batch), task.tile_m, task.k_begin)) {}

  template <class Ring>
  __device__ __forceinline__ void load_next(const Ring& ring, const Shape&, u32 to, int) { ring.copy(to, from++, BULK_BYTES); }

  __device__ __forceinline__ static Step fetch(u32 tile, int step) {
    return shared_pointer<PackedSteps>(tile)->get(step, threadIdx.x);
  }

 private:
  const PackedSteps* from;
};
