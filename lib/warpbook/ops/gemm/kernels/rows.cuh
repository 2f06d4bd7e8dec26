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
    const i64 top = i64(task.tile_m) * TILE_ROWS;
    from = a.at(top + own_row(), task.k_begin + own_k()), rows_left = min(a.rows - top, i64(TILE_ROWS)) - own_row();
  }

  // Whether copy_next can read so many values of k.
  __device__ static bool lies_in_fours(const Operand<float>& x, int length) {
    return LAYOUT == ALONG_K ? in_runs_of_four(x.data, x.k_stride, x.row_stride, length)
                             : in_runs_of_four(x.data, x.row_stride, x.k_stride, x.rows);
  }

  // Every loading thread calls it, once for each tile of k. What lies past an edge is filled with zeros.
  __device__ __forceinline__ void copy_next(const Strides& strides, u32 to, int k_left) {
    const int lines_left = LAYOUT == ALONG_K ? (own_k() < k_left ? rows_left : 0) : (rows_left > 0 ? k_left - own_k() : 0);
    const i64 stride = opaque(LINES_APART * (LAYOUT == ALONG_K ? strides.row : strides.column));
    const float* source = from;
    const u32 first = to + offset(first_line(), chunk());
    const auto copy = [&](int line, bool exists) {
      const u32 place = (first ^ offset(line, 0) % LINE_BYTES) + line * LINE_BYTES;
      if constexpr (ARCH >= 80)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(place), "l"(source), "r"(exists ? 16 : 0) : "memory");
      else
        *shared_pointer<float4>(place) = exists ? __ldg(reinterpret_cast<const float4*>(source)) : float4{};
      source = reinterpret_cast<const float*>(opaque(i64(source + stride)));  // or else each would take a multiplication
    };
    if (lines_left > LINES - LINES_APART) {
#pragma unroll
      for (int line = 0; line < LINES; line += LINES_APART) copy(line, true);
    } else {
#pragma unroll 4
      for (int line = 0; line < LINES; line += LINES_APART) copy(line, line < lines_left);
    }
    from += DEPTH * strides.column;
  }

  // The same for any strides, from Ampere on.
  __device__ __forceinline__ void copy_one_by_one(const Strides& strides, u32 to, int k_left) {
    constexpr int LINE = 4 * LINE_CHUNKS, DOWN = LAYOUT == ALONG_K ? WARPGROUP / LINE : 0, ON = LAYOUT == ALONG_K ? 0 : WARPGROUP / LINE;
    const int along = threadIdx.x % LINE, line = threadIdx.x % WARPGROUP / LINE;
    int row = LAYOUT == ALONG_K ? line : along, k = LAYOUT == ALONG_K ? along : line;
    const float* source = from + (row - own_row()) * strides.row + (k - own_k()) * strides.column;
#pragma unroll 8
    for (int i = 0; i < TILE_ROWS * DEPTH / WARPGROUP; ++i, row += DOWN, k += ON, source += DOWN * strides.row + ON * strides.column) {
      const int bytes = row - own_row() < rows_left && k < k_left ? 4 : 0;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" :: "r"(to + offset_of_value(row, k)), "l"(source), "r"(bytes) : "memory");
    }
    from += DEPTH * strides.column;
  }

  // Every address is found from a thread's first, since the main loop has no registers to keep more in.
  __device__ __forceinline__ static Step::Values fetch(u32 tile, int step) {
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
  static constexpr int LINE_BYTES = LINE_CHUNKS * CHUNK_BYTES, LINES_APART = WARPGROUP / LINE_CHUNKS;

  __device__ static u32 first_line() { return threadIdx.x % WARPGROUP / LINE_CHUNKS; }
  __device__ static u32 chunk() { return threadIdx.x % LINE_CHUNKS; }
  __device__ static int own_row() { return LAYOUT == ALONG_K ? first_line() : 4 * chunk(); }
  __device__ static int own_k() { return LAYOUT == ALONG_K ? 4 * chunk() : first_line(); }

  // The XOR puts what a warp reads for one step into different banks.
  __device__ static u32 offset(u32 line, u32 chunk) {
    return (line * LINE_CHUNKS + (chunk ^ (LAYOUT == ALONG_K ? line % 2 * 4 : line / 4 % 4 * 2))) * CHUNK_BYTES;
  }
  __device__ static u32 offset_of_value(u32 row, u32 k) {
    const u32 along = LAYOUT == ALONG_K ? k : row;
    return offset(LAYOUT == ALONG_K ? row : k, along / 4) + along % 4 * sizeof(float);
  }

  const float* from;
  int rows_left;
};

// The float16 split's A.
template <Layout LAYOUT>
struct Rows : RawRows<LAYOUT, TILE_K> {
  static constexpr int BULK_BYTES = 0;

  __device__ Rows(const Arguments<float>& given, const Shape& shape, const Packed&, const Task& task)
      : Rows::RawRows(Problem<float>(given, shape, task.batch, 0).a, task) {}

  template <class Ring>
  __device__ __forceinline__ void load_next(const Ring&, const Shape& shape, u32 to, int k_left) { this->copy_next(shape.a, to, k_left); }

  __device__ __forceinline__ static RawRun fetch_run(u32 tile, int run) {
    return {{Rows::fetch(tile, 2 * run), Rows::fetch(tile, 2 * run + 1)}};
  }
};

// Packed ahead, from any strides. That also pays where many tiles of C would each split the same values.
template <>
struct Rows<STRIDED> {
  static constexpr int BYTES = ARCH == 80 ? 0 : sizeof(PackedSteps);  // see OwnRuns
  static constexpr int BULK_BYTES = BYTES ? BYTES - 1024 + CHUNK_BYTES : 0;  // less its padding

  __device__ Rows(const Arguments<float>&, const Shape& shape, const Packed& packed, const Task& task)
      : from(packed.a_tile(shape, Packed::slot<&Axis::a>(shape, task.batch), task.tile_m, task.k_begin)) {}

  template <class Ring>
  __device__ __forceinline__ void load_next(const Ring& ring, const Shape&, u32 to, int) {
    if constexpr (BYTES > 0) ring.copy(to, from++, BULK_BYTES);
  }

  __device__ __forceinline__ static PackedRun fetch_run(u32 tile, int run) {
    return shared_pointer<PackedSteps>(tile)->get(run, threadIdx.x);
  }

  const PackedSteps* from;
};

// Most cards between Turing and Hopper have no room for two stages with packed rows. There each consumer copies its own
// runs into one tile beside the ring, and refills a run's place as soon as it has read it.
struct OwnRuns {
  PackedSteps* tile;
  const PackedSteps* from;

  __device__ __forceinline__ void start() const { copy(0, 0, true), copy(0, 1, true); }

  __device__ __forceinline__ PackedRun take(int run, bool has_more_tiles) {
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    const PackedRun taken = tile->get(run, threadIdx.x);
    copy(1, run, has_more_tiles);
    from += run == RUNS - 1;
    return taken;
  }

 private:
  __device__ __forceinline__ void copy(int tiles_ahead, int run, bool exists) const {
    const PackedSteps& source = from[tiles_ahead];
    const auto chunk = [](uint4& to, const uint4& x) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared_address(&to)), "l"(&x) : "memory");
    };
    if (const u32 own = threadIdx.x; exists) {
#pragma unroll
      for (int i = 2 * run; i < 2 * run + 2; ++i) chunk(tile->high[i][own], source.high[i][own]), chunk(tile->low[i][own], source.low[i][own]);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared_address(&tile->ups[run][own])), "l"(&source.ups[run][own]) : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }
};
