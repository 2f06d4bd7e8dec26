// A thread takes a *quad*, four columns of the result, whichever table they belong to. It repeats the work on each id
// that a team shares, but starts sooner and writes the result in order. That suits small calls, and one id in each bag.
#pragma once
#include "rows.cuh"

constexpr int FEW_SINGLES = 2, MANY_SINGLES = 8;  // the bags that a thread has in flight, in a small and a large call
constexpr u32 IDS_IN_FLIGHT = 8;                 // of one bag

// Four columns of a table, whose rows and their stride 31 bits can count. Neighbouring lanes may have other bits.
struct Columns {
  struct Loaded { u32 codes, rest[2]; };  // the rest is the scale and bias, or more codes of 16 bits

  const u8* first_codes;
  int rows, stride, bits, shift, to_rest;
  bool has_float_scale;

  __device__ Columns(const Table& table, int bits, u32 column)
    : rows(table.rows), stride(table.row_stride), bits(bits), shift(column * bits % 32),
      has_float_scale(bits < 16 && table.scale_bytes == 4) {
    const int start = table.code_start + column / 4 * (bits / 2) & ~3;
    first_codes = table.data + start;
    to_rest = bits == 16 ? 4 : (table.code_start ? 0 : table.code_bytes) - start;
  }

  __device__ Loaded load(int row) const {
    const u8* codes = first_codes + i64(row) * stride;
    const u32* rest = reinterpret_cast<const u32*>(codes + to_rest);
    return {__ldg(reinterpret_cast<const u32*>(codes)), {__ldg(rest), has_float_scale ? __ldg(rest + 1) : 0}};
  }

  __device__ ScaleBias<float> pair(const Loaded& loaded, bool* failed = nullptr) const {
    return has_float_scale ? scale_bias<float>(loaded.rest, bits, failed) : scale_bias<__half>(loaded.rest, bits, failed);
  }

  __device__ Quad<float> values(const Loaded& loaded) const {
    const auto [scale, bias] = pair(loaded);
    const float2 halves = __half22float2(reinterpret_cast<const __half2&>(loaded.codes));
    Quad<float> values = {halves.x, halves.y, scale, bias};
    if (bits == 16) return values;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const u32 code = loaded.codes >> shift + i * bits & (1 << bits) - 1;
      values[i] = fmaf(__uint_as_float(code | 127 + 23 << 23) - float(1 << 23), scale, bias);  // as in `Load`
    }
    return values;
  }
};

// Calls `use(i, value)` for N values from place `first` on. Those past the `last` repeat it.
template <int N, class Use>
__device__ void read_indices(const void* array, bool wide, u32 first, u32 last, Use use) {
  if (wide) {
#pragma unroll
    for (int i = 0; i < N; i++) use(i, __ldg(static_cast<const i64*>(array) + min(first + i, last)));
  } else {
#pragma unroll
    for (int i = 0; i < N; i++) use(i, __ldg(static_cast<const i32*>(array) + min(first + i, last)));
  }
}

// Starts to load the rows of `count` ids, from 1 to N.
template <int N>
struct Fetched {
  Columns::Loaded rows[N];
  u32 padding = 0, unknown = 0;  // a bit for each

  __device__ Fetched(const Bags& bags, const Columns& columns, u32 first, u32 count) {
    u32 numbers[N];
    read_indices<N>(bags.ids, bags.wide_ids, first, first + count - 1, [&](int i, i64 id) {
      const bool exists = u64(id) < columns.rows;
      numbers[i] = exists ? id : 0, padding |= bags.is_padding(id) << i, unknown |= !exists << i;
    });
    unknown &= ~padding;
#pragma unroll
    for (int i = 0; i < N; i++) rows[i] = columns.load(numbers[i]);
  }

  __device__ bool has_bad_row(const Columns& columns) const {
    bool is_bad = false;
#pragma unroll
    for (int i = 0; i < N; i++)
      if (columns.bits < 16 && !(padding >> i & 1)) columns.pair(rows[i], &is_bad);
    return is_bad;
  }
};

// Any bag that is not long.
template <class Pool, class Out>
__device__ void pool_quad(const Pooling<Out>& call, const Columns& columns, u32 bag, Mode mode, Out* out) {
  const Bags& bags = call.bags;
  const Extent extent(bags, bag);
  if (call.failed && !extent.is_valid) *call.failed = true;
  if (extent.is_long(call.pieces)) return;
  Quad<float> totals = {Pool::nothing(), Pool::nothing(), Pool::nothing(), Pool::nothing()};
  u32 counted = 0, unknown = 0;
#pragma unroll 1
  for (u32 first = extent.begin, end = first + extent.length; first < end; first += IDS_IN_FLIGHT) {
    const u32 count = min(end - first, IDS_IN_FLIGHT);
    const Fetched<IDS_IN_FLIGHT> fetched(bags, columns, first, count);
    const u32 wanted = (1 << count) - 1 & ~fetched.padding;
    counted += __popc(wanted), unknown |= fetched.unknown;
#pragma unroll
    for (int i = 0; i < IDS_IN_FLIGHT; i++) {
      if (!(wanted >> i & 1)) continue;
      const Quad<float> values = columns.values(fetched.rows[i]);
      const float weight = bags.weight(first + i);
      for (int j = 0; j < 4; j++) totals[j] = Pool::join(totals[j], values[j] * weight);
    }
    if (call.failed && (unknown || fetched.has_bad_row(columns))) *call.failed = true;
  }
  const float factor = unknown ? ScaleBias<float>::not_a_number().scale : mode == MEAN ? __frcp_rn(counted) : 1;
  for (float& total : totals.value) total = counted ? total * factor : 0;
  store(out, totals);
}

// Fetches the rows of up to N bags on the guess that bag n holds just id n, and that all is well with it.
// Returns whether that was so, and they are written.
template <int N, class Out>
__device__ bool copy_singles(const Pooling<Out>& call, const Columns& columns, u32 first, u32 count, Out* out) {
  const Bags& bags = call.bags;
  const Fetched<N> fetched(bags, columns, first, count);
  bool is_wrong = fetched.unknown;
  if (const u32 last = min(first + count, u32(bags.offset_count - 1)); bags.offsets)
    read_indices<N + 1>(bags.offsets, bags.wide_offsets, first, last,
                        [&](int i, i64 offset) { is_wrong |= offset != min(first + i, last); });
  if (is_wrong || (call.failed && fetched.has_bad_row(columns))) return false;
#pragma unroll
  for (int i = 0; i < N; i++, out += call.out_row_stride) {
    if (i == count) break;
    const bool is_padding = fetched.padding >> i & 1;
    Quad<float> values = columns.values(is_padding ? Columns::Loaded{} : fetched.rows[i]);
    const float weight = is_padding ? 1 : bags.weight(first + i);
    for (float& value : values.value) value *= weight;
    store(out, values);
  }
  return true;
}

template <bool SEVERAL, int BITS, class Pool, class Out>
__device__ void pool_by_quads(const Pooling<Out>& call, u32 thread) {
  const u32 rows = call.bags.per_table, quad = thread % call.quads, first_row = thread / call.quads * call.quad_bags;
  if (first_row >= rows) return;
  const u32 number = SEVERAL ? __ldg(call.table_of_quad + quad) : 0;
  const u32 first = number * rows + first_row, count = min(call.quad_bags, rows - first_row);
  const Mode mode = Mode(call.modes ? call.modes[number] : call.mode);
  if ((mode == MAXIMUM) == Pool::IS_LINEAR) return;

  const Table& table = table_of<SEVERAL>(call, number);
  const Columns columns(table, BITS ? BITS : table.bits, 4 * quad - table.first_column);
  Out* out = call.out + first_row * call.out_row_stride + 4 * quad;
  if (call.quad_bags == FEW_SINGLES && copy_singles<FEW_SINGLES>(call, columns, first, count, out)) return;
  if (call.quad_bags == MANY_SINGLES && copy_singles<MANY_SINGLES>(call, columns, first, count, out)) return;
#pragma unroll 1
  for (u32 i = 0; i < count; i++) pool_quad<Pool>(call, columns, first + i, mode, out + i * call.out_row_stride);
}
