// Pools a run of ids. The rows go from global memory straight to registers, several at a time.
//
//   a lane    keeps VALUES columns' totals
//   a team    of lanes reads one row, or one span of a wide row, with neighbouring lanes on neighbouring words
//   a group   of teams shares a bag's ids; a warp holds one group or several
//
// All that is done once for an id (range, padding, weight, scale and bias) falls to a single lane, which passes the
// outcome to the team. An id that must not count gets NO_ROW, with a scale and bias that change nothing.
#pragma once
#include "../../quantize/kernels/format.cuh"
#include "job.cuh"

constexpr int VALUES = 16;           // one word of codes at 2 bits
constexpr int WORDS_IN_FLIGHT = 16;  // that a lane loads before it uses the first; more would cost it resident warps

__device__ const u32 NO_ROW[VALUES * WARP / 4] = {};  // so that no load needs a condition

struct Add {
  static __device__ float nothing() { return 0; }
  static __device__ float join(float a, float b) { return a + b; }
};

// Unlike fmaxf it keeps a NaN, which marks a bad id or row.
struct Greatest {
  static __device__ float nothing() { return -infinity(); }
  static __device__ float join(float a, float b) {
#if ARCH >= 80
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return b > a || isnan(b) ? b : a;
#endif
  }
};

struct Group {
  int log_lanes, lanes, teams, size;
  int member, team, lane;  // this thread's place in the group, its team's, and its own in the team

  __device__ Group(int log_lanes, int log_teams)
    : log_lanes(log_lanes), lanes(1 << log_lanes), teams(1 << log_teams), size(lanes * teams),
      member(::lane() & (size - 1)), team(member >> log_lanes), lane(member & (lanes - 1)) {}
};

template <class Pool>
struct Totals {
  float value[VALUES];
  float count = 0;  // of the ids that are not padding; it only ever divides a float

  __device__ Totals() {
    for (float& total : value) total = Pool::nothing();
  }

  // Gives every team the totals of its whole group. Each lane has counted different ids.
  __device__ void join_teams(Group group) {
#pragma unroll 1
    for (int distance = 1; distance < group.size; distance *= 2) {
      count += __shfl_xor_sync(ALL_LANES, count, distance);
      if (distance >= group.lanes)
        for (float& total : value) total = Pool::join(total, __shfl_xor_sync(ALL_LANES, total, distance));
    }
  }
};

// Four bytes of codes as they were loaded. In a row that does not start on a whole word they straddle two.
template <bool ALIGNED>
struct Word {
  u32 low, high;

  // `start` is a multiple of 4 and `last` is the span's last byte. Only words that hold some of its bytes are read.
  __device__ void load(u64 row, u32 start, u32 last) {
    const u32 skew = ALIGNED ? 0 : row % 4;
    low = __ldg(reinterpret_cast<const u32*>(row - skew + start));
    if (!ALIGNED) high = __ldg(reinterpret_cast<const u32*>(row - skew + min(start + 4, (last + skew) / 4 * 4)));
  }

  __device__ u32 codes(u32 skew) const { return ALIGNED ? low : __funnelshift_r(low, high, 8 * skew); }
};

// Code i of a word as a float. Converting would run at an eighth of the speed of arithmetic, so the code stays where
// it is, under an exponent that gives its lowest bit the value 1.
template <int BITS>
__device__ float code_of(u32 word, int i) {
  const int shift = i * BITS % 16;
  const u32 half = i * BITS < 16 ? word : word >> 16, mask = (1 << BITS) - 1 << shift, exponent = 127 + 23 - shift << 23;
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(half), "r"(mask), "r"(exponent));  // half & mask | exponent
  return __uint_as_float(bits) - __uint_as_float(exponent);
}

template <class Scale, bool ALIGNED>
__device__ Trailer<float> read_trailer(const u8* from, int bits, bool* refused) {
  u32 words[sizeof(Scale) / 2];
  for (int i = 0; i < sizeof(Scale) / 2; i++)
    words[i] = ALIGNED ? __ldg(reinterpret_cast<const u32*>(from) + i) : read_bytes<u32>(from + 4 * i, 1);
  Trailer<Scale> trailer;
  memcpy(&trailer, words, sizeof trailer);
  if (refused && !trailer.is_plausible(bits)) *refused = true;
  return {float(trailer.scale), float(trailer.bias)};
}

// The totals of one span of the rows that `length` ids from `begin` name. The whole warp must call it.
template <int BITS, bool ALIGNED, class Pool>
__device__ Totals<Pool> pool_rows(const Bags& bags, const Table& table, Group group, u32 span, i64 begin, int length,
                                  bool* refused) {
  constexpr int PER_WORD = 32 / BITS, WORDS = VALUES / PER_WORD;
  constexpr int MOST_STEPS = WORDS_IN_FLIGHT / (ALIGNED ? WORDS : 2 * WORDS), STEPS = MOST_STEPS < 8 ? MOST_STEPS : 8;
  const i64 span_start = i64(span) * (4 * WORDS) << group.log_lanes, trailer_start = table.code_bytes - span_start;
  const u32 last_byte = min(trailer_start, i64(4 * WORDS * WARP)) - 1;
  const int batch = min(STEPS, group.lanes) * group.teams, longest = __shfl_sync(ALL_LANES, warp_reduce(length, Max()), 0);
  const int first_source = lane() - group.member + group.team;

  Totals<Pool> totals;
  int place = group.member < batch ? group.member : longest;  // of this lane's id in the bag
  Number next_id = {};
  if (place < length) next_id = Number::load(bags.ids, bags.wide_ids, begin + place);
  for (int left = longest; left > 0; left -= batch, place += batch) {
    const i64 id = next_id.value(bags.wide_ids);
    const bool counts = place < length && !(bags.has_padding && id == bags.padding_id);
    const bool exists = counts && u64(id) < u64(table.rows);
    const u8* own_row = exists ? table.data + span_start + id * table.row_stride : reinterpret_cast<const u8*>(NO_ROW);

    Word<ALIGNED> words[STEPS][WORDS];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step * group.teams >= min(batch, left)) break;
      const u64 row = __shfl_sync(ALL_LANES, u64(own_row), first_source + step * group.teams);
#pragma unroll
      for (int i = 0; i < WORDS; i++)  // Lanes past the end of the row repeat its last word.
        words[step][i].load(row, 4 * min(u32(i * group.lanes + group.lane), last_byte / 4), last_byte);
    }
    if (place + batch < length) next_id = Number::load(bags.ids, bags.wide_ids, begin + place + batch);

    Trailer<float> own = {0, Pool::nothing()};
    if (exists) {
      const float weight = bags.weights ? __ldg(bags.weights + begin + place) : 1;
      own = table.scale_bytes == 4 ? read_trailer<float, ALIGNED>(own_row + trailer_start, BITS, refused)
                                   : read_trailer<__half, ALIGNED>(own_row + trailer_start, BITS, refused);
      own = {own.scale * weight, own.bias * weight};
    } else if (counts) {
      own = own.not_a_number();
      if (refused) *refused = true;
    }
    totals.count += counts;

#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step * group.teams >= min(batch, left)) break;
      const int source = first_source + step * group.teams;
      const float scale = __shfl_sync(ALL_LANES, own.scale, source), bias = __shfl_sync(ALL_LANES, own.bias, source);
      const u32 skew = ALIGNED ? 0 : __shfl_sync(ALL_LANES, u32(u64(own_row) % 4), source);
#pragma unroll
      for (int i = 0; i < VALUES; i++) {
        const float code = code_of<BITS>(words[step][i / PER_WORD].codes(skew), i % PER_WORD);
        totals.value[i] = Pool::join(totals.value[i], fmaf(code, scale, bias));
      }
    }
  }
  totals.join_teams(group);
  return totals;
}
