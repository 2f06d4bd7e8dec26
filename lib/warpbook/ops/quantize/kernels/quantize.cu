// Row-wise quantization, for rows that one block can take.
#include "clipping.cuh"

constexpr int PIECE_BYTES = 12 << 10;

// Each block takes one tile of whole rows. With SEARCH it looks for a better range than the full one.
template <class T, int BITS, class Scale, bool ALIGNED, bool SEARCH>
__global__ void __launch_bounds__(THREADS) quantize(Conversion<T> task) {
  extern __shared__ uint4 buffer[];
  const Team team(task.log_lanes);
  const u32 tile_rows = THREADS >> team.log_lanes, columns = task.values.dim;
  const i64 first_row = i64(blockIdx.x) * tile_rows;
  const int height = min(task.values.rows - first_row, i64(tile_rows));
  const Tile<T> values(buffer, task.values, first_row, 0, height, columns);
  const Tile<u8> packed(values.end(), task.packed, first_row, 0, height, task.packed.dim);
  const Row<T, ALIGNED> row = {team, values.row(team), team.row < height ? values.width : 0};

  values.load(team);
  const Range range = across_team(range_of(row), team);
  auto encoding = Encoding<BITS, Scale>::of_full_range(range);
  if constexpr (SEARCH) encoding = best_encoding(row, range, encoding);
  if (team.row < height) {
    u8* codes = packed.row(team) + task.code_start;
    encode_row(row, encoding, codes);
    if (team.lane == 0) encoding.end_row(task, packed.row(team), 1, codes + code_bytes<BITS>(columns));
  }
  packed.store(team);
}

// Each block takes one wide row. Shared memory holds as much of it as fits, and the codes leave a piece at a time.
// A row of several spans is measured backwards, so that its first need not be read again.
template <class T, int BITS, class Scale, bool ALIGNED>
__global__ void __launch_bounds__(WIDE_THREADS) quantize_wide(Conversion<T> task) {
  constexpr int PIECE = PIECE_BYTES * 8 / BITS;
  extern __shared__ uint4 buffer[];
  const Team team(__ffs(WIDE_THREADS) - 1);
  const i64 columns = task.values.dim;
  const auto span_from = [&](i64 column) {
    return Tile<T, WIDE_THREADS>(buffer, task.values, blockIdx.x, column, 1, min(columns - column, task.span));
  };

  Range range = Range::empty();
  for (i64 column = (task.spans - 1) * task.span; column >= 0; column -= task.span) {
    const auto values = span_from(column);
    values.load(team);
    range.include(range_of(Row<T, ALIGNED>{team, values.shared, values.width}));
    __syncthreads();
  }

  const auto encoding = Encoding<BITS, Scale>::of_full_range(across_team(range, team));
  for (i64 column = 0; column < columns; column += task.span) {
    const auto values = span_from(column);
    if (column > 0) values.load(team);
    for (int start = 0; start < values.width; start += PIECE) {
      const int width = min(values.width - start, PIECE), bytes = code_bytes<BITS>(width);
      const bool ends_row = column + start + width == columns;
      const Tile<u8, WIDE_THREADS> packed(values.end(), task.packed, blockIdx.x,
                                          task.code_start + (column + start) * BITS / 8, 1,
                                          bytes + ends_row * task.tail_bytes);
      encode_row(Row<T, ALIGNED>{team, values.shared + start, width}, encoding, packed.shared);
      if (ends_row && team.lane == 0)
        encoding.end_row(task, element(task.packed, blockIdx.x, 0), task.packed.column_stride, packed.shared + bytes);
      packed.store(team);
      __syncthreads();
    }
  }
}
