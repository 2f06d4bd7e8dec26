// Quantizes rows so wide that each is split among many blocks, in three launches:
//
//   measure_spans      a block for each span finds its range
//   choose_encodings   a block for each row joins those ranges, and tells every span the row's encoding
//   encode_spans       a block for each span reads it again, and writes its codes
//
// They need no scratch. Each leaves its note for the next at the start of the bytes that the span's codes will fill.
#include "clipping.cuh"

constexpr int SHORTEST_SPAN = 128;

template <int BITS, class T>
__device__ u8* note_of(const Job<T>& job, i64 row, i64 span) {
  static_assert(sizeof(Encoding<BITS, float>) <= SHORTEST_SPAN * BITS / 8, "a span's codes must have room for a note");
  return element(job.packed, row, span * job.span * BITS / 8);
}

// The spans of all rows, numbered one after another. The last of a row runs to its end.
struct Span {
  i64 row, number, column;
  bool ends_row;
  int width;

  template <class T>
  __device__ Span(const Job<T>& job, u32 index)
    : row(index / u32(job.spans)), number(index % u32(job.spans)), column(number * job.span),
      ends_row(number == job.spans - 1), width(ends_row ? job.values.dim - column : job.span) {}
};

// Like a `Row`, but read where it lies.
template <class T>
struct GlobalRow {
  Team team;
  const T* values;
  i64 width, stride;

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 8
    for (i64 column = team.lane; column < width; column += WIDE_THREADS) visit(float(values[column * stride]));
  }
};

template <class T, int BITS, class Scale, bool ALIGNED>
__global__ void __launch_bounds__(THREADS) measure_spans(Job<T> job) {
  extern __shared__ uint4 buffer[];
  const Team team(job.log_lanes);
  const Span span(job, blockIdx.x);
  const Tile<T> values(buffer, job.values, span.row, span.column, 1, span.width);
  values.load(team);
  const Range range = across_team(range_of(Row<T, ALIGNED>{team, values.shared, span.width}), team);
  if (team.lane == 0) write_bytes(note_of<BITS>(job, span.row, span.number), job.packed.column_stride, range);
}

template <class T, int BITS, class Scale, bool SEARCH>
__global__ void __launch_bounds__(WIDE_THREADS) choose_encodings(Job<T> job) {
  const Team team(__ffs(WIDE_THREADS) - 1);
  const i64 row = blockIdx.x;
  Range range = Range::empty();
#pragma unroll 4
  for (i64 span = team.lane; span < job.spans; span += WIDE_THREADS)
    range.include(read_bytes<Range>(note_of<BITS>(job, row, span), job.packed.column_stride));
  range = across_team(range, team);

  auto encoding = Encoding<BITS, Scale>::of_full_range(range);
  if constexpr (SEARCH) {
    const GlobalRow<T> whole = {team, job.values.row(row), job.values.dim, job.values.column_stride};
    encoding = best_encoding(whole, range, encoding);
  }
  for (i64 span = team.lane; span < job.spans; span += WIDE_THREADS)
    write_bytes(note_of<BITS>(job, row, span), job.packed.column_stride, encoding);
}

template <class T, int BITS, class Scale, bool ALIGNED>
__global__ void __launch_bounds__(THREADS) encode_spans(Job<T> job) {
  extern __shared__ uint4 buffer[];
  const Team team(job.log_lanes);
  const Span span(job, gridDim.x - 1 - blockIdx.x);  // backwards, since the cache still holds what was measured last
  const int bytes = code_bytes<BITS>(span.width);
  const Tile<T> values(buffer, job.values, span.row, span.column, 1, span.width);
  const Tile<u8> packed(values.end(), job.packed, span.row, span.column * BITS / 8, 1,
                        bytes + span.ends_row * sizeof(Trailer<Scale>));
  const auto encoding = read_bytes<Encoding<BITS, Scale>>(packed.global, packed.column_stride);
  values.load(team);
  encode_row(Row<T, ALIGNED>{team, values.shared, span.width}, encoding, packed.shared);
  if (span.ends_row && team.lane == 0) encoding.end_row(packed.shared + bytes, job.refused);
  packed.store(team);
}
