// Pools a run of ids. The rows go from global memory straight to registers, several at a time.
//
//   a lane    keeps VALUES columns' totals
//   a team    of lanes reads one row, or one span of a wide row, with neighbouring lanes on neighbouring words
//   a group   of teams shares a bag's ids; a warp holds one group or several
//
// One lane does the work that an id needs once (range check, padding, weight, scale and bias) and shares the result
// with the team. An id that must not count gets NO_ROW, with a scale and bias that change nothing.
#pragma once
#include "../../quantize/kernels/format.cuh"
#include "arguments.cuh"

constexpr int VALUES = 16;           // one word of codes at 2 bits
constexpr int WORDS_IN_FLIGHT = 16;  // that a lane loads before it uses the first; more would cost it resident warps
template <int BITS> constexpr int SPAN_BYTES = VALUES * WARP * BITS / 8;

__device__ const uint2 NO_ROW[VALUES * WARP / 4] = {};  // so that no load needs a condition

struct Add {
  static constexpr bool IS_LINEAR = true;
  static __device__ float nothing() { return 0; }
  static __device__ float join(float a, float b) { return a + b; }
};

struct Maximum {
  static constexpr bool IS_LINEAR = false;
  static __device__ float nothing() { return -infinity(); }
  static __device__ float join(float a, float b) { return max_or_nan(a, b); }
};

struct Group {
  int log_teams, lanes, teams, size;
  int member, team, lane;  // this thread's place in the group, its team's, and its own in the team

  __device__ Group(int log_lanes, int log_teams)
    : log_teams(log_teams), lanes(1 << log_lanes), teams(1 << log_teams), size(lanes * teams),
      member(::lane() & (size - 1)), team(member >> log_lanes), lane(member & (lanes - 1)) {}
};

template <class Pool>
struct Totals {
  float value[VALUES];
  float common = 0;  // the part of a sum that is the same in every column
  float count = 0;   // of the ids that are not padding

  __device__ Totals() {
    for (float& total : value) total = Pool::nothing();
  }

  // Gives every team the totals of its whole group. Each of the first `members` lanes has counted different ids.
  __device__ void join_teams(Group group, int members) {
#pragma unroll 1
    for (int distance = 1; distance < min(members, group.size); distance *= 2) {
      common += __shfl_xor_sync(ALL_LANES, common, distance);
      count += __shfl_xor_sync(ALL_LANES, count, distance);
    }
    common = __shfl_sync(ALL_LANES, common, lane() - group.member);
    count = __shfl_sync(ALL_LANES, count, lane() - group.member);
#pragma unroll 1
    for (int distance = group.lanes; distance < group.size; distance *= 2)
      for (float& total : value) total = Pool::join(total, __shfl_xor_sync(ALL_LANES, total, distance));
  }
};

// The codes that a lane loads at once, from rows that start on a multiple of ALIGNMENT: 1, 4 or 8.
template <int BITS, int ALIGNMENT>
struct Load {
  static constexpr int BYTES = ALIGNMENT == 8 || BITS == 16 ? 8 : 4;
  static constexpr int CODES = 8 * BYTES / BITS, PER_LANE = VALUES / CODES;
  static constexpr int WORDS = BYTES / 4 + (ALIGNMENT == 1);  // Unaligned bytes reach into one more.
  u32 words[WORDS];

  // `start` is a multiple of BYTES and `last` is the span's last byte. Only words that hold some of the span are read.
  // Unless a scale and bias follow, the last of those may reach beyond the table, and is then read byte by byte.
  __device__ void start_from(u64 row, u32 start, u32 last, bool pair_follows) {
    if constexpr (ALIGNMENT == 8) {
      const uint2 both = __ldg(reinterpret_cast<const uint2*>(row + start));
      words[0] = both.x, words[1] = both.y;
    } else {
      const u32 skew = ALIGNMENT == 4 ? 0 : row % 4;
#pragma unroll
      for (int i = 0; i < WORDS; i++) {
        const u32 place = i ? min(start + 4 * i, (last + skew) / 4 * 4) : start;
        const u8* from = reinterpret_cast<const u8*>(row - skew + place);
        const u32 left = last + skew - place;
        if (ALIGNMENT == 4 || pair_follows || left >= 3) words[i] = __ldg(reinterpret_cast<const u32*>(from));
        else words[i] = __ldg(from) | __ldg(from + min(left, 1u)) << 8 | __ldg(from + left) << 16;
      }
    }
  }

  // Code i, less `origin`. Integer conversion is eight times slower than arithmetic, so the code's bits become the
  // mantissa of a float whose exponent gives their lowest bit the value 1.
  __device__ float code(int i, u32 skew, float origin) const {
    u32 word = words[i * BITS / 32];
    if constexpr (ALIGNMENT == 1) word = __funnelshift_r(word, words[i * BITS / 32 + 1], 8 * skew);
    const u32 half = i * BITS % 32 < 16 ? word : word >> 16;
    if constexpr (BITS == 16) {
      return __half2float(__ushort_as_half(half));
    } else if constexpr (BITS == 8) {
      return __uint_as_float(__byte_perm(word, 127 + 23 << 23, 0x7650 + i % 4)) - (float(1 << 23) + origin);
    } else {
      const int shift = i * BITS % 16;
      const u32 mask = (1 << BITS) - 1 << shift, exponent = 127 + 23 - shift << 23;
      u32 bits;  // half & mask | exponent
      asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(half), "r"(mask), "r"(exponent));
      return __uint_as_float(bits) - (float(1 << 23 - shift) + origin);
    }
  }
};

template <class Scale, bool ALIGNED>
__device__ ScaleBias<float> read_scale_bias(const u8* from, int bits, bool* failed) {
  u32 words[sizeof(Scale) / 2];
  for (int i = 0; i < sizeof(Scale) / 2; i++)
    words[i] = ALIGNED ? __ldg(reinterpret_cast<const u32*>(from) + i) : read_bytes<u32>(from + 4 * i, 1);
  ScaleBias<Scale> pair;
  memcpy(&pair, words, sizeof pair);
  if (failed && !pair.is_plausible(bits)) *failed = true;
  return {float(pair.scale), float(pair.bias)};
}

// The row that one place in the ids names. Its values are (code − origin) × scale + base, the weight included.
// In a sum the origin is the code nearest to zero, so that the two parts never cancel.
template <int BITS, int ALIGNMENT, class Pool>
struct Row {
  const u8* codes;  // of one span
  bool counts, exists;
  float scale = 0, base = Pool::nothing(), origin = 0;

  __device__ Row(const Bags& bags, const Table& table, u32 span, RawIndex raw_id, bool is_in_bag) {
    const i64 id = raw_id.value(bags.wide_ids);
    counts = is_in_bag && !(bags.has_padding && id == bags.padding_id);
    exists = counts && u64(id) < u64(table.rows);
    codes = exists ? table.data + span_start(table, span) + id * table.row_stride : reinterpret_cast<const u8*>(NO_ROW);
  }

  static __device__ i64 span_start(const Table& table, u32 span) { return table.code_start + i64(span) * SPAN_BYTES<BITS>; }

  __device__ void read_scale(const Bags& bags, const Table& table, u32 span, i64 place, bool* failed) {
    ScaleBias<float> own = {scale, base};
    if (exists) {
      const u8* pair = codes + ((table.code_start ? 0 : table.code_bytes) - span_start(table, span));
      const float weight = bags.weights ? __ldg(bags.weights + place) : 1;
      if constexpr (BITS == 16) own = {1, 0};
      else if (table.scale_bytes == 4) own = read_scale_bias<float, (ALIGNMENT > 1)>(pair, BITS, failed);
      else own = read_scale_bias<__half, (ALIGNMENT > 1)>(pair, BITS, failed);
      own = {own.scale * weight, own.bias * weight};
    } else if (counts) {
      own = own.not_a_number();
      if (failed) *failed = true;
    }
    scale = own.scale, base = own.bias;
    if constexpr (Pool::IS_LINEAR && BITS < 16) {
      constexpr int TOP_CODE = (1 << BITS) - 1;
      origin = rintf(__saturatef(__fdividef(-base, scale * TOP_CODE)) * TOP_CODE);
      base = fmaf(origin, scale, base);
    }
  }
};

__device__ inline int warp_max(int value) {
#if ARCH >= 80
  return __reduce_max_sync(ALL_LANES, value);
#else
  return __shfl_sync(ALL_LANES, warp_reduce(value, Max()), 0);
#endif
}

// The totals of one span of the rows that `length` ids from `begin` name. The whole warp must call it.
// A row's base is the same in every column, so a sum adds it up only once.
template <int BITS, int ALIGNMENT, class Pool>
__device__ Totals<Pool> pool_rows(const Bags& bags, const Table& table, Group group, u32 span, i64 begin, int length,
                                  bool* failed) {
  using Codes = Load<BITS, ALIGNMENT>;
  constexpr int STEPS = BITS >= 8 ? WORDS_IN_FLIGHT * 2 / BITS : WORDS_IN_FLIGHT / 2;
  const u32 last_byte = min(table.code_bytes - i64(span) * SPAN_BYTES<BITS>, i64(SPAN_BYTES<BITS>)) - 1;
  const int batch = min(STEPS, group.lanes) * group.teams, longest = warp_max(length);
  const int first_source = lane() - group.member + group.team;

  Totals<Pool> totals;
  int place = group.member < batch ? group.member : longest;  // of this lane's id in the bag
  RawIndex next_id = {};
  if (place < length) next_id = RawIndex::load(bags.ids, bags.wide_ids, begin + place);
  for (int left = longest; left > 0; left -= batch, place += batch) {
    const int steps = min(batch, left + group.teams - 1) >> group.log_teams;
    Row<BITS, ALIGNMENT, Pool> own(bags, table, span, next_id, place < length);

    Codes codes[STEPS][Codes::PER_LANE];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step > 0 && step >= steps) break;
      const u64 row = __shfl_sync(ALL_LANES, u64(own.codes), first_source + step * group.teams);
#pragma unroll
      for (int i = 0; i < Codes::PER_LANE; i++) {  // Lanes past the end of the row repeat its last load.
        const u32 number = min(u32(i * group.lanes + group.lane), last_byte / Codes::BYTES);
        codes[step][i].start_from(row, number * Codes::BYTES, last_byte, BITS < 16 && !table.code_start);
      }
    }
    if (place + batch < length) next_id = RawIndex::load(bags.ids, bags.wide_ids, begin + place + batch);

    own.read_scale(bags, table, span, begin + place, failed);
    totals.count += own.counts;
    if (Pool::IS_LINEAR) totals.common += own.base;

#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step > 0 && step >= steps) break;
      const int source = first_source + step * group.teams;
      const float scale = __shfl_sync(ALL_LANES, own.scale, source);
      const float bias = Pool::IS_LINEAR ? 0 : __shfl_sync(ALL_LANES, own.base, source);
      const float origin = Pool::IS_LINEAR && BITS < 16 ? __shfl_sync(ALL_LANES, own.origin, source) : 0;
      const u32 skew = ALIGNMENT > 1 ? 0 : __shfl_sync(ALL_LANES, u32(u64(own.codes) % 4), source);
#pragma unroll
      for (int i = 0; i < VALUES; i++) {
        const float code = codes[step][i / Codes::CODES].code(i % Codes::CODES, skew, origin);
        float& total = totals.value[i];
        total = Pool::IS_LINEAR ? fmaf(code, scale, total) : Pool::join(total, fmaf(code, scale, bias));
      }
    }
  }
  totals.join_teams(group, longest);
  return totals;
}
