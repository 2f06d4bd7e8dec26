// Stores a warpgroup's results. All blocks finish their tiles together, and one burst of stores would stall them all,
// so results leave a part at a time while the next tile is multiplied.
#pragma once
#include "problem.cuh"
#include "tiles.cuh"

class Outbox {
 public:
  // Turns `sums` into C's new values. They must then stay as they are until all have been sent.
  __device__ __forceinline__ void post(const Problem<float>& p, int split, i64 top, i64 left, Fragment& sums) {
    const i64 row = top + Fragment::row(0), column = left + Fragment::column(0);
    corner = p.output(split, row, column);
    rows = min(p.a.rows - row, i64(TILE_ROWS)), columns = min(p.b.rows - column, i64(TILE_ROWS));
    unsent = Fragment::SIZE;
    const float alpha = p.alpha, beta = p.beta;
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i) sums[i] *= alpha;
    if (beta != 0) {  // all reads come before any use, or each would wait for the last
      Fragment old = {};
      visit<1, Fragment::SIZE>(p, [&](int i, float* place) { old[i] = *place; });
#pragma unroll
      for (int i = 0; i < Fragment::SIZE; ++i) sums[i] += beta * old[i];
    }
  }

  // Registers can only be indexed by constants, so the first part is sent and the rest move up, with zeros behind.
  template <int PART = 8>
  __device__ __forceinline__ void send_part(const Problem<float>& p, Fragment& values) {
    if (unsent == 0) return;
    if (p.c_column_stride == 1 && (u64(p.c) / sizeof(float) | p.c_row_stride | p.b.rows) % 2 == 0)
      visit<2, PART>(p, [&](int i, float* place) { *reinterpret_cast<float2*>(place) = {values[i], values[i + 1]}; });
    else
      visit<1, PART>(p, [&](int i, float* place) { *place = values[i]; });
#pragma unroll
    for (int i = 0; i < Fragment::SIZE; ++i) values[i] = i + PART < Fragment::SIZE ? values[i + PART] : 0;
    corner += 2 * PART * p.c_column_stride, columns -= 2 * PART, unsent -= PART;
  }

  __device__ __forceinline__ void send_rest(const Problem<float>& p, Fragment& values) {
#pragma unroll 1
    while (unsent) send_part(p, values);
  }

 private:
  float* corner;
  int rows, columns, unsent = 0;

  // Calls act(i, pointer) for those of the first COUNT values that lie inside C, WIDTH adjacent ones at a time.
  template <int WIDTH, int COUNT, class Act>
  __device__ __forceinline__ void visit(const Problem<float>& p, Act act) const {
#pragma unroll
    for (int i = 0; i < COUNT; i += WIDTH) {
      const int down = i / 2 % 2 * 8, across = i / 4 * 8 + i % 2;
      if (down < rows && across < columns) act(i, corner + down * p.c_row_stride + across * (WIDTH == 1 ? p.c_column_stride : 1));
    }
  }
};
