// Row-wise dequantization. A block copies a tile of packed rows into shared memory, decodes it, and copies it out.
#include "format.cuh"
#include "tile.cuh"

template <int BITS, bool ALIGNED, class T>
__device__ void decode_row(Team team, const u8* packed, float scale, float bias, T* values, int width) {
  // Rounded to float32 first and then to T, as FBGEMM does.
  const auto decode = [=](u32 codes, int i) { return T(fmaf(codes >> i * BITS & (1 << BITS) - 1, scale, bias)); };
  for_each_quad(team, width, [&](int quad) {
    const u32 codes = read_codes<BITS, ALIGNED>(packed + quad * (BITS / 2));
    Four<T, ALIGNED> four;
    for (int i = 0; i < 4; i++) four[i] = decode(codes, i);
    reinterpret_cast<Four<T, ALIGNED>*>(values)[quad] = four;
  });
  if (!ALIGNED && team.lane == 0)
    for (int column = width / 4 * 4; column < width; column++)
      values[column] = decode(packed[column * BITS / 8], column % (8 / BITS));
}

// Each block takes one tile.
template <class T, int BITS, class Scale, bool ALIGNED, class Index>
__global__ void __launch_bounds__(THREADS) dequantize(Conversion<T> task) {
  extern __shared__ uint4 buffer[];
  const Matrix<u8>& table = task.packed;
  const Team team(task.log_lanes);
  const u32 tile_rows = THREADS >> team.log_lanes, spans = task.spans;
  const i64 first_row = i64(blockIdx.x / spans) * tile_rows, column = blockIdx.x % spans * task.span;
  const int height = min(task.values.rows - first_row, i64(tile_rows));
  const int width = min(task.values.dim - column, task.span);

  // Whole packed rows are one run of bytes only with their scales and biases, so those come along.
  const int bytes = spans == 1 ? table.dim : code_bytes<BITS>(width), skipped = spans == 1 ? task.code_start : 0;
  const i64 first_byte = task.code_start - skipped + column * BITS / 8;
  const Tile<T> values(buffer, task.values, first_row, column, height, width);
  const Tile<u8> packed(values.end(), table, task.rows ? 0 : first_row, first_byte, height, bytes);

  i64 row = first_row + team.row;
  if (task.rows && team.row < height) row = static_cast<const Index*>(task.rows)[row * task.rows_stride];
  const bool exists = team.row < height && u64(row) < u64(table.rows);

  auto pair = ScaleBias<Scale>::not_a_number();
  const i64 pair_start = task.code_start ? 0 : table.dim - sizeof pair;
  if (exists) pair = read_bytes<ScaleBias<Scale>>(element(table, row, pair_start), table.column_stride);
  if (task.rows) {
    if (exists) packed.copy_row(team, packed.row(team), 1, packed.global + row * table.row_stride, table.column_stride);
    __syncthreads();
  } else {
    packed.load(team);
  }

  if (team.row < height) {
    decode_row<BITS, ALIGNED>(team, packed.row(team) + skipped, pair.scale, pair.bias, values.row(team), width);
    if (task.failed && !(exists && pair.is_plausible(BITS))) *task.failed = true;
  }
  values.store(team);
}
