// Quantizes rows so wide that each is split among many blocks, in three launches:
//
//   measure_spans      a block for each span finds its range
//   choose_encodings   a block for each row joins those ranges, and tells every span the row's encoding
//   encode_spans       a block for each span reads it again, and writes its codes
//
// They need no scratch. Each leaves its result for the next in the bytes that the span's codes will fill.
#include "clipping.cuh"

constexpr int SHORTEST_SPAN = 128;

// It lies on a 16-byte boundary where the bytes are contiguous, so that one instruction moves it.
struct Partial {
  u8* place;
  i64 stride;

  template <class T>
  __device__ Partial(const Conversion<T>& task, int bits, i64 row, i64 span)
    : place(element(task.packed, row, task.code_start + span * task.span * bits / 8)),
      stride(task.packed.column_stride) {
    static_assert(15 + sizeof(uint4) <= SHORTEST_SPAN * 2 / 8, "a span's codes must have room for it");
    if (stride == 1) place += -u64(place) % 16;
  }

  template <class Content>
  __device__ Content read() const {
    const uint4 bytes = stride == 1 ? *reinterpret_cast<uint4*>(place) : read_bytes<uint4>(place, stride);
    Content content;
    memcpy(&content, &bytes, sizeof content);
    return content;
  }

  template <class Content>
  __device__ void write(Content content) const {
    uint4 bytes = {};
    static_assert(sizeof content <= sizeof bytes);
    memcpy(&bytes, &content, sizeof content);
    if (stride == 1) *reinterpret_cast<uint4*>(place) = bytes;
    else write_bytes(place, stride, bytes);
  }
};

// The spans of all rows, numbered one after another. The last of a row runs to its end.
struct Span {
  i64 row, number, column;
  bool ends_row;
  int width;

  template <class T>
  __device__ Span(const Conversion<T>& task, u32 index)
    : row(index / u32(task.spans)), number(index % u32(task.spans)), column(number * task.span),
      ends_row(number == task.spans - 1), width(ends_row ? task.values.dim - column : task.span) {}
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
__global__ void __launch_bounds__(THREADS) measure_spans(Conversion<T> task) {
  extern __shared__ uint4 buffer[];
  const Team team(task.log_lanes);
  const Span span(task, blockIdx.x);
  const Tile<T> values(buffer, task.values, span.row, span.column, 1, span.width);
  values.load(team);
  const Range range = across_team(range_of(Row<T, ALIGNED>{team, values.shared, span.width}), team);
  if (team.lane == 0) Partial(task, BITS, span.row, span.number).write(range);
}

template <class T, int BITS, class Scale, bool SEARCH>
__global__ void __launch_bounds__(WIDE_THREADS) choose_encodings(Conversion<T> task) {
  const Team team(__ffs(WIDE_THREADS) - 1);
  const i64 row = blockIdx.x;
  Range range = Range::empty();
#pragma unroll 4
  for (i64 span = team.lane; span < task.spans; span += WIDE_THREADS)
    range.include(Partial(task, BITS, row, span).read<Range>());
  range = across_team(range, team);

  auto encoding = Encoding<BITS, Scale>::of_full_range(range);
  if constexpr (SEARCH) {
    const GlobalRow<T> whole = {team, task.values.row(row), task.values.dim, task.values.column_stride};
    encoding = best_encoding(whole, range, encoding);
  }
  for (i64 span = team.lane; span < task.spans; span += WIDE_THREADS)
    Partial(task, BITS, row, span).write(encoding);
}

template <class T, int BITS, class Scale, bool ALIGNED>
__global__ void __launch_bounds__(THREADS) encode_spans(Conversion<T> task) {
  extern __shared__ uint4 buffer[];
  const Team team(task.log_lanes);
  const Span span(task, gridDim.x - 1 - blockIdx.x);  // backwards, since the cache still holds what was measured last
  const int bytes = code_bytes<BITS>(span.width);
  const Tile<T> values(buffer, task.values, span.row, span.column, 1, span.width);
  const Tile<u8> packed(values.end(), task.packed, span.row, task.code_start + span.column * BITS / 8, 1,
                        bytes + span.ends_row * task.tail_bytes);
  const auto encoding = Partial(task, BITS, span.row, span.number).read<Encoding<BITS, Scale>>();
  values.load(team);
  encode_row(Row<T, ALIGNED>{team, values.shared, span.width}, encoding, packed.shared);
  if (span.ends_row && team.lane == 0)
    encoding.end_row(task, element(task.packed, span.row, 0), task.packed.column_stride, packed.shared + bytes);
  packed.store(team);
}
