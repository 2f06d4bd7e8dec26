// One warp's product, summed in float64 straight from global memory. It needs no scaling and no guard,
// so it serves float64, thin float32 shapes, and values that are not finite.
#pragma once
#include "mma.cuh"
#include "problem.cuh"

// ROWS rows of an operand over 64 bytes of k. Lane l holds every eighth run of rows, starting with run l / 4,
// and quarter l % 4 of the k values. Any order of rows and of k gives the same product, so loads choose it.
template <class T, int ROWS, Layout LAYOUT>
struct Slab {
  static constexpr int LANE_ROWS = ROWS / 8, LANE_K = 16 / sizeof(T), DEPTH = 4 * LANE_K;
  static constexpr int RUN = LAYOUT != ALONG_ROWS ? 1 : LANE_ROWS < LANE_K ? LANE_ROWS : LANE_K;
  T values[LANE_ROWS][LANE_K];

  static __device__ int row(int group, int i) { return (i / RUN * 8 + group) * RUN + i % RUN; }

  // `from` is this lane's first value; rows and k past the given counts read as zero.
  __device__ __forceinline__ void load(const Operand<T>& x, const T* from, int rows_left, int k_left) {
#pragma unroll
    for (int i = 0; i < LANE_ROWS; i += RUN) {
      const T* start = from + 8 * i * (LAYOUT == ALONG_ROWS ? 1 : x.row_stride);
      if constexpr (LAYOUT == ALONG_K) {
        const auto run = read<LANE_K>(start, 8 * i < rows_left && k_left > 0);
#pragma unroll
        for (int j = 0; j < LANE_K; ++j) values[i][j] = run[j];
      } else {
#pragma unroll
        for (int j = 0; j < LANE_K; ++j) {
          const auto run = read<RUN>(start + j * x.k_stride, 8 * i < rows_left && j < k_left);
#pragma unroll
          for (int r = 0; r < RUN; ++r) values[i + r][j] = run[r];
        }
      }
    }
  }

  template <int N>
  static __device__ __forceinline__ AlignedVector<T, N> read(const T* from, bool inside) {
    AlignedVector<T, N> run = {};
    if (inside) run = *reinterpret_cast<const AlignedVector<T, N>*>(from);
    return run;
  }
};

// A warp's ROWS x COLUMNS block of sums.
template <class T, int ROWS, int COLUMNS, Layout A_LAYOUT, Layout B_LAYOUT>
struct Float64Block {
  using ASlab = Slab<T, ROWS, A_LAYOUT>;
  using BSlab = Slab<T, COLUMNS, B_LAYOUT>;
  static constexpr int ACROSS = COLUMNS / 8, SUMS = ROWS * COLUMNS / WARP;
  double sums[SUMS / 4][4] = {};

  // Where a lane's sum number `i` lies in the block.
  static __device__ int row(int i) { return ASlab::row(lane() / 4, i / 4 / ACROSS * 2 + i % 4 / 2); }
  static __device__ int column(int i) { return BSlab::row(lane() % 4 * 2 + i % 2, i / 4 % ACROSS); }

  __device__ __forceinline__ void add(const ASlab& a, const BSlab& b) {
#pragma unroll
    for (int j = 0; j < ASlab::LANE_K; ++j)
#pragma unroll
      for (int f = 0; f < SUMS / 4; ++f)
        multiply_step(sums[f], {a.values[f / ACROSS * 2][j], a.values[f / ACROSS * 2 + 1][j]}, b.values[f % ACROSS][j]);
  }

  // Adds every EVERY-th slab of [k_begin, k_end), with loads running PREFETCH slabs before their use.
  template <int EVERY, int PREFETCH>
  __device__ __forceinline__ void accumulate(const Problem<T>& p, i64 top, i64 left, i64 k_begin, i64 k_end) {
    constexpr int STEP = EVERY * ASlab::DEPTH;
    const int lane_k = lane() % 4 * ASlab::LANE_K;
    const i64 a_row = top + ASlab::row(lane() / 4, 0), b_row = left + BSlab::row(lane() / 4, 0);
    const int a_rows = min(p.a.rows - a_row, i64(ROWS)), b_rows = min(p.b.rows - b_row, i64(COLUMNS));
    const T *a_from = p.a.at(a_row, k_begin + lane_k), *b_from = p.b.at(b_row, k_begin + lane_k);
    int to_add = k_end - k_begin, to_load = to_add - lane_k;  // the planner keeps each split under 2^30
    ASlab a[PREFETCH];
    BSlab b[PREFETCH];
    auto load = [&](int slot) {
      a[slot].load(p.a, a_from, a_rows, to_load);
      b[slot].load(p.b, b_from, b_rows, to_load);
      a_from += STEP * p.a.k_stride, b_from += STEP * p.b.k_stride, to_load -= STEP;
    };
#pragma unroll
    for (int slot = 0; slot < PREFETCH; ++slot) load(slot);
#pragma unroll 1
    for (; to_add > 0; to_add -= PREFETCH * STEP) {
#pragma unroll
      for (int slot = 0; slot < PREFETCH; ++slot) {
        if (to_add > slot * STEP) add(a[slot], b[slot]);
        load(slot);
      }
    }
  }

  template <class Out>
  __device__ __forceinline__ void store(const Problem<Out>& p, i64 top, i64 left) {
    const int rows = min(p.a.rows - top, i64(ROWS)), columns = min(p.b.rows - left, i64(COLUMNS));
    Out* corner = p.output(top, left);
    const Out* corner_bias = p.bias + top * p.bias_strides.row + left * p.bias_strides.column;
    auto inside = [&](int i) { return row(i) < rows && column(i) < columns; };
    auto place = [&](int i) { return corner + row(i) * p.c_strides.row + column(i) * p.c_strides.column; };
    const bool in_runs = p.c_strides.column == 1 && (u64(p.c) / sizeof(Out) | p.c_strides.row | p.b.rows) % WIDTH == 0;
    if (in_runs && p.beta == 0 && !p.bias) return store_runs(p, corner, rows, columns);
    constexpr int BATCH = SUMS < 16 ? SUMS : 16;  // reads come before writes, or each would wait for the last
#pragma unroll
    for (int first = 0; first < SUMS; first += BATCH) {
      Out old[BATCH], bias[BATCH];
#pragma unroll
      for (int i = first; i < first + BATCH; ++i) {
        const Out* added = corner_bias + row(i) * p.bias_strides.row + column(i) * p.bias_strides.column;
        old[i - first] = p.beta != 0 && inside(i) ? *place(i) : 0;
        bias[i - first] = p.bias && inside(i) ? *added : 0;
      }
#pragma unroll
      for (int i = first; i < first + BATCH; ++i)
        if (inside(i)) *place(i) = p.alpha * sums[i / 4][i % 4] + (p.beta * old[i - first] + bias[i - first]);
    }
  }

 private:
  static constexpr int RUN = BSlab::RUN, WIDTH = RUN > 1 && sizeof(T) == sizeof(float) ? 4 : 2;

  // A lane holds 2 RUN adjacent columns, and stores them WIDTH at a time.
  template <class Out>
  __device__ __forceinline__ void store_runs(const Problem<Out>& p, Out* corner, int rows, int columns) const {
#pragma unroll
    for (int own_row = 0; own_row < ROWS / 8; ++own_row) {
      const auto number = [&](int own_column) {
        const int block = own_column / (2 * RUN) * RUN + own_column % RUN;
        return (own_row / 2 * ACROSS + block) * 4 + own_row % 2 * 2 + own_column / RUN % 2;
      };
      Out* const start = corner + row(number(0)) * p.c_strides.row;
#pragma unroll
      for (int first = 0; first < 2 * ACROSS; first += WIDTH) {
        AlignedVector<Out, WIDTH> run;
#pragma unroll
        for (int j = 0; j < WIDTH; ++j) run[j] = p.alpha * sums[number(first + j) / 4][number(first + j) % 4];
        const int at = column(number(first));
        if (row(number(0)) < rows && at < columns) *reinterpret_cast<AlignedVector<Out, WIDTH>*>(start + at) = run;
      }
    }
  }
};

// Calls add_to_c(k_begin, k_end) over a task. Float64 has no wider type to sum in, so there a long sum is
// added to C in pieces, whose rounding errors stay small. `chains` is how many sums run side by side.
template <class T, class AddToC>
__device__ __forceinline__ void in_pieces(Problem<T>& p, const Task& task, int chains, AddToC add_to_c) {
  if constexpr (sizeof(T) < sizeof(double)) {
    add_to_c(task.k_begin, task.k_end);
  } else {
    const int piece = 2048 * chains;
    for (i64 k = task.k_begin; k < task.k_end; k += piece, p.beta = 1, p.bias = nullptr)
      add_to_c(k, min(k + piece, task.k_end));
  }
}
