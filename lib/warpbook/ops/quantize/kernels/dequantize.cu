// Row-wise dequantization. A block copies a tile of packed rows into shared memory, decodes it, and copies it out.
#include "format.cuh"
#include "tile.cuh"

template <int BITS, bool ALIGNED, class T>
__device__ void decode_row(Team team, const u8* packed, float scale, float bias, T* values, int width) {
  // Rounded to float32 first and then to T, as FBGEMM does.
  const auto decode = [=](u32 codes, int i) { return T(fmaf(codes >> i * BITS & (1 << BITS) - 1, scale, bias)); };
  for_each_quad(team, width, [&](int quad) {
    const u32 codes = read_codes<BITS, ALIGNED>(packed + quad * (BITS / 2));
    Quad<T, ALIGNED> four;
    for (int i = 0; i < 4; i++) four.at[i] = decode(codes, i);
    reinterpret_cast<Quad<T, ALIGNED>*>(values)[quad] = four;
  });
  if (!ALIGNED && team.lane == 0)
    for (int column = width / 4 * 4; column < width; column++)
      values[column] = decode(packed[column * BITS / 8], column % (8 / BITS));
}

// Each block takes one tile. Row i of `out` is row chosen[i] of the table, or row i if `chosen` is null.
template <class T, int BITS, class Scale, bool ALIGNED, int THREADS, class Index>
__global__ void __launch_bounds__(THREADS)
    dequantize(Job job, u8* table_data, i64 table_rows, const Index* chosen, i64 chosen_stride, T* out, bool* refused) {
  extern __shared__ uint4 buffer[];
  const Team team(job.log_lanes);
  const u32 tile_rows = THREADS >> team.log_lanes, spans = job.spans;
  const i64 first_row = i64(blockIdx.x / spans) * tile_rows, column = blockIdx.x % spans * job.span;
  const int height = min(job.rows - first_row, i64(tile_rows)), width = min(job.columns - column, job.span);

  // Whole packed rows are one run of bytes only with their trailers, so those come along.
  const int bytes = code_bytes<BITS>(width) + (spans == 1) * 2 * sizeof(Scale);
  const Matrix<u8> table = job.packed(table_data);
  const Tile<T, THREADS> values(buffer, job.values(out).from(first_row, column), height, width);
  const Tile<u8, THREADS> packed(values.end(), table.from(chosen ? 0 : first_row, column * BITS / 8), height, bytes);

  i64 row = first_row + team.row;
  if (chosen && team.row < height) row = chosen[row * chosen_stride];
  const bool exists = team.row < height && u64(row) < u64(table_rows);
  if (refused && team.row < height && !exists) *refused = true;

  auto trailer = Trailer<Scale>::not_a_number();
  if (exists) trailer = trailer.read(table.from(row, (job.columns * BITS + 7) / 8).data, table.column_stride);
  if (chosen) {
    if (exists) packed.copy_row(team, packed.row(team), 1, packed.global.from(row, 0).data, table.column_stride);
    __syncthreads();
  } else {
    packed.load(team);
  }

  if (team.row < height)
    decode_row<BITS, ALIGNED>(team, packed.row(team), trailer.scale, trailer.bias, values.row(team), width);
  values.store(team);
}
