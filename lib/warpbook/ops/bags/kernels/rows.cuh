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

__device__ const uint2 NO_ROW[VALUES * WARP / 8] = {};  // so that no load needs a condition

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

  // Gives every team the totals of its whole group. Each lane has counted different ids.
  __device__ void join_teams(Group group) {
#pragma unroll 1
    for (int distance = 1; distance < group.size; distance *= 2) {
      common += __shfl_xor_sync(ALL_LANES, common, distance);
      count += __shfl_xor_sync(ALL_LANES, count, distance);
      if (distance >= group.lanes)
        for (float& total : value) total = Pool::join(total, __shfl_xor_sync(ALL_LANES, total, distance));
    }
  }
};

// The codes that a lane loads at once, from rows that start on a multiple of ALIGNMENT: 1, 4 or 8.
template <int BITS, int ALIGNMENT>
struct Load {
  static constexpr int BYTES = ALIGNMENT == 8 ? 8 : 4, CODES = 8 * BYTES / BITS, PER_LANE = VALUES / CODES;
  u32 low, high;  // Four unaligned bytes take both, since they straddle two words.

  // `start` is a multiple of BYTES and `last` is the span's last byte. Only words that hold some of the span are read.
  __device__ void start_from(u64 row, u32 start, u32 last) {
    if constexpr (ALIGNMENT == 8) {
      const uint2 both = __ldg(reinterpret_cast<const uint2*>(row + start));
      low = both.x, high = both.y;
    } else {
      const u32 skew = ALIGNMENT == 4 ? 0 : row % 4;
      low = __ldg(reinterpret_cast<const u32*>(row - skew + start));
      if (ALIGNMENT == 1) high = __ldg(reinterpret_cast<const u32*>(row - skew + min(start + 4, (last + skew) / 4 * 4)));
    }
  }

  // Code i, less `origin`. Integer conversion is eight times slower than arithmetic, so the code's bits become the
  // mantissa of a float whose exponent gives their lowest bit the value 1.
  __device__ float code(int i, u32 skew, float origin) const {
    const u32 word = ALIGNMENT == 1 ? __funnelshift_r(low, high, 8 * skew) : i * BITS < 32 ? low : high;
    const int shift = i * BITS % 16;
    const u32 mask = (1 << BITS) - 1 << shift, exponent = 127 + 23 - shift << 23;
    u32 bits;
    if constexpr (BITS == 8)
      return __uint_as_float(__byte_perm(word, 127 + 23 << 23, 0x7650 + i % 4)) - (float(1 << 23) + origin);
    const u32 half = i * BITS % 32 < 16 ? word : word >> 16;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(half), "r"(mask), "r"(exponent));  // half & mask | exponent
    return __uint_as_float(bits) - (float(1 << 23 - shift) + origin);
  }
};

template <class Scale, bool ALIGNED>
__device__ Trailer<float> read_trailer(const u8* from, int bits, bool* failed) {
  u32 words[sizeof(Scale) / 2];
  for (int i = 0; i < sizeof(Scale) / 2; i++)
    words[i] = ALIGNED ? __ldg(reinterpret_cast<const u32*>(from) + i) : read_bytes<u32>(from + 4 * i, 1);
  Trailer<Scale> trailer;
  memcpy(&trailer, words, sizeof trailer);
  if (failed && !trailer.is_plausible(bits)) *failed = true;
  return {float(trailer.scale), float(trailer.bias)};
}

// The totals of one span of the rows that `length` ids from `begin` name. The whole warp must call it.
//
// A sum takes each value as (code − origin) × scale, plus the value of that origin. The second part is the same in every
// column, so it is added up only once. A row's origin is the code nearest to zero, so that the parts never cancel.
template <int BITS, int ALIGNMENT, class Pool>
__device__ Totals<Pool> pool_rows(const Bags& bags, const Table& table, Group group, u32 span, i64 begin, int length,
                                  bool* failed) {
  using Codes = Load<BITS, ALIGNMENT>;
  constexpr int SPAN_BYTES = VALUES * WARP * BITS / 8;
  constexpr int STEPS = BITS == 8 ? WORDS_IN_FLIGHT / 4 : WORDS_IN_FLIGHT / 2;
  const i64 span_start = i64(span) * SPAN_BYTES, trailer_start = table.code_bytes - span_start;
  const u32 last_byte = min(trailer_start, i64(SPAN_BYTES)) - 1;
  const int batch = min(STEPS, group.lanes) * group.teams;
  const int longest = __shfl_sync(ALL_LANES, warp_reduce(length, Max()), 0);
  const int first_source = lane() - group.member + group.team;

  Totals<Pool> totals;
  int place = group.member < batch ? group.member : longest;  // of this lane's id in the bag
  RawIndex next_id = {};
  if (place < length) next_id = RawIndex::load(bags.ids, bags.wide_ids, begin + place);
  for (int left = longest; left > 0; left -= batch, place += batch) {
    const int steps = min(batch, left + group.teams - 1) >> group.log_teams;
    const i64 id = next_id.value(bags.wide_ids);
    const bool counts = place < length && !(bags.has_padding && id == bags.padding_id);
    const bool exists = counts && u64(id) < u64(table.rows);
    const u8* own_row = exists ? table.data + span_start + id * table.row_stride : reinterpret_cast<const u8*>(NO_ROW);

    Codes codes[STEPS][Codes::PER_LANE];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step > 0 && step >= steps) break;
      const u64 row = __shfl_sync(ALL_LANES, u64(own_row), first_source + step * group.teams);
#pragma unroll
      for (int i = 0; i < Codes::PER_LANE; i++) {  // Lanes past the end of the row repeat its last load.
        const u32 number = min(u32(i * group.lanes + group.lane), last_byte / Codes::BYTES);
        codes[step][i].start_from(row, number * Codes::BYTES, last_byte);
      }
    }
    if (place + batch < length) next_id = RawIndex::load(bags.ids, bags.wide_ids, begin + place + batch);

    Trailer<float> own = {0, Pool::nothing()};
    if (exists) {
      const float weight = bags.weights ? __ldg(bags.weights + begin + place) : 1;
      own = table.scale_bytes == 4 ? read_trailer<float, (ALIGNMENT > 1)>(own_row + trailer_start, BITS, failed)
                                   : read_trailer<__half, (ALIGNMENT > 1)>(own_row + trailer_start, BITS, failed);
      own = {own.scale * weight, own.bias * weight};
    } else if (counts) {
      own = own.not_a_number();
      if (failed) *failed = true;
    }
    totals.count += counts;
    const float own_origin = rintf(__saturatef(__fdividef(-own.bias, own.scale * ((1 << BITS) - 1))) * ((1 << BITS) - 1));
    if (Pool::IS_LINEAR) totals.common += fmaf(own_origin, own.scale, own.bias);

#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step > 0 && step >= steps) break;
      const int source = first_source + step * group.teams;
      const float scale = __shfl_sync(ALL_LANES, own.scale, source);
      const float bias = Pool::IS_LINEAR ? 0 : __shfl_sync(ALL_LANES, own.bias, source);
      const float origin = Pool::IS_LINEAR ? __shfl_sync(ALL_LANES, own_origin, source) : 0;
      const u32 skew = ALIGNMENT > 1 ? 0 : __shfl_sync(ALL_LANES, u32(u64(own_row) % 4), source);
#pragma unroll
      for (int i = 0; i < VALUES; i++) {
        const float code = codes[step][i / Codes::CODES].code(i % Codes::CODES, skew, origin);
        float& total = totals.value[i];
        total = Pool::IS_LINEAR ? fmaf(code, scale, total) : Pool::join(total, fmaf(code, scale, bias));
      }
    }
  }
  totals.join_teams(group);
  return totals;
}
