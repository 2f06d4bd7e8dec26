// Pools a run of ids. The rows go from global memory straight to registers, several at a time.
//
//   a lane    keeps VALUES columns' totals
//   a team    of lanes reads one row, or one span of a wide row, with neighbouring lanes on neighbouring words
//   a group   of teams shares a bag's ids; a warp holds one group or several
//
// All that is done once for an id (range, padding, weight, scale and bias) falls to a single lane, which passes the
// outcome to the team. An id that must not count becomes a null row whose scale and bias change nothing.
#pragma once
#include "../../quantize/kernels/format.cuh"
#include "job.cuh"

constexpr int VALUES = 16;           // one word of codes at 2 bits
constexpr int WORDS_IN_FLIGHT = 16;  // that a lane loads before it uses the first; more would cost it resident warps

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

// The four bytes from `start` in a row whose codes end at `end`. What lies past that is of no account.
template <bool ALIGNED>
__device__ u32 load_word(const u8* row, int start, int end) {
  const int skew = ALIGNED ? 0 : u64(row) % 4;
  const u32* word = reinterpret_cast<const u32*>(row + start - skew);
  const u32 low = row && start < end ? __ldg(word) : 0;
  if constexpr (ALIGNED) return low;
  const u32 high = row && start + 4 - skew < end ? __ldg(word + 1) : 0;  // The trailer keeps it inside the row.
  return __funnelshift_r(low, high, 8 * skew);
}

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
  struct alignas(4) Words { Trailer<Scale> trailer; };
  const auto trailer = ALIGNED ? reinterpret_cast<const Words*>(from)->trailer : read_bytes<Trailer<Scale>>(from, 1);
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
  const int span_end = min(trailer_start, i64(4 * WORDS * WARP));
  const int batch = min(STEPS, group.lanes) * group.teams, longest = warp_reduce(length, Max());
  const int first_source = lane() - group.member + group.team;

  Totals<Pool> totals;
  int place = group.member < batch ? group.member : longest;  // of this lane's id in the bag
  i64 next_id = place < length ? bags.id(begin + place) : 0;
  for (int left = longest; left > 0; left -= batch, place += batch) {
    const i64 id = next_id;
    const bool counts = place < length && !(bags.has_padding && id == bags.padding_id);
    const u8* own_row = counts && u64(id) < u64(table.rows) ? table.data + span_start + id * table.row_stride : nullptr;
    if (place + batch < length) next_id = bags.id(begin + place + batch);
    const float weight = counts && bags.weights ? __ldg(bags.weights + begin + place) : 1;

    u32 words[STEPS][WORDS];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      const u64 address = __shfl_sync(ALL_LANES, u64(own_row), first_source + step * group.teams);
      const u8* row = step < group.lanes ? reinterpret_cast<const u8*>(address) : nullptr;
#pragma unroll
      for (int i = 0; i < WORDS; i++) words[step][i] = load_word<ALIGNED>(row, 4 * (i * group.lanes + group.lane), span_end);
    }

    Trailer<float> own = {0, Pool::nothing()};
    if (own_row) {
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
      const float scale = __shfl_sync(ALL_LANES, own.scale, first_source + step * group.teams);
      const float bias = __shfl_sync(ALL_LANES, own.bias, first_source + step * group.teams);
#pragma unroll
      for (int i = 0; i < VALUES; i++) {
        const float code = code_of<BITS>(words[step][i / PER_WORD], i % PER_WORD);
        totals.value[i] = Pool::join(totals.value[i], fmaf(code, scale, bias));
      }
    }
  }
  totals.join_teams(group);
  return totals;
}
