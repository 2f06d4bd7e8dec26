// What the kernels of one scan hand to each other. structs.py has the same structs, and docs/internals/knn.md the derivation.
//
// Rows and queries are moved to a centre, scaled and rounded. With a similarity taken as a negative distance,
//
//     offset(query) - factor(query) * distance  =  product + bias(row)
//
// before rounding. The right side is the pair's score, and rounding moves it by at most the row's slack plus the
// query's. A vector that the tiles cannot hold gets an infinite slack, which is true of any distance.
#pragma once
#include "matrix.cuh"
#include "scores.cuh"

// Rows that share a centre, and the queries that search them. A first scan has one part; a neighbourhood is another.
struct Part {
  i64 first_row, rows, first_tile;
  i64 step, shuffle;  // position p of its tiles holds its row p * step % rows, and `shuffle` is the inverse
  i64 first_slot, slots;

  __device__ u32 position_of(u32 row) const { return u64(row) * u32(shuffle) % u32(rows); }
};

struct Frame {
  double row_scale, query_scale;
  double centre_length, row_length;  // before scaling; a typical row's
  double balance;                    // for own_slack
  double longest;                    // the distances of a row that is longer than this, scaled, might overflow
  double typical_length;             // of the rows for cosines, as a float holds it; else 1
};

// `high` is the bias plus the slack: infinite for a row that must be measured, and minus that for one that is not there.
struct alignas(8) Bias {
  float high, slack;
};

// A row's place among the packed ones. Those that only pad a part's last tile stand for its first row.
struct Place {
  int part;
  bool exists;
  i64 position, number;
};

struct PackedRows {
  Matrix<char> rows;
  const i64* numbers;  // of the rows that were packed, ascending within a part; null for all
  Part whole;          // the only part, if `parts` is null
  const Part* parts;
  const int* tile_parts;
  Frame* frames;
  double* centres;
  char* tiles;
  Bias* biases;

  __device__ Part part(int number) const { return parts ? parts[number] : whole; }
  __device__ i64 row_number(const Part& part, i64 i) const { return numbers ? numbers[part.first_row + i] : i; }
  __device__ i64 row_at(const Part& part, u32 position) const {
    return row_number(part, u64(position) * u32(part.step) % u32(part.rows));
  }

  // Of the i-th row before the shuffle, with each part padded to whole tiles.
  __device__ Place place_of(i64 i) const {
    const int number = parts ? tile_parts[i / TILE_ROWS] : 0;
    const Part own = part(number);
    const i64 first = own.first_tile * TILE_ROWS;
    const u32 within = i - first;
    const bool exists = within < own.rows;
    return {number, exists, first + (exists ? own.position_of(within) : within), row_number(own, exists ? within : 0)};
  }
};

// A query's place in a scan. A scan lists the queries that it leaves in doubt in the same form, for the next.
struct Slot {
  int query, part;
  i64 anchor;    // the first of too many candidates that the scan could not tell apart, or one of the two below
  double limit;  // a distance beyond which no row is wanted
};
constexpr i64 BAD_BOUND = -1;  // the bound was wrong, and a scan with a better one may do
constexpr i64 ZERO_QUERY = -2;  // a zero query, whose product with every row is 0

// The slots that one tile of queries holds.
struct QueryTile {
  int part, first_slot, slots;
};

struct QueryTerms {
  double offset, factor, slack;
  double bound, threshold;  // every row within this distance is nominated, since its high score reaches that
  bool is_zero;
};

struct alignas(8) Candidate {
  u32 position;
  float margin;  // at least its high score less the threshold
};

struct Status {
  int not_finite, doubts, hits;
};

struct ScanState {
  PackedRows packed;
  Matrix<char> queries;
  double largest;  // distance that the result's type holds
  // In a first scan `slots` and `query_tiles` are null: every query takes part, in order, with the one `limit`.
  const Slot* slots;
  const QueryTile* query_tiles;
  i64 slot_count;
  double limit;
  // The sample is the rows' first tiles, and its score at `rank` gives the bound. Rank 0 takes no sample.
  i64 halvings, rank, sample_spans;
  double slack_share;  // by this much of the slack, sampled scores are lowered
  i64 spans, capacity;
  // Scratch. All but the first and last have an entry, or `capacity` entries, for each slot.
  char* packed_queries;
  QueryTerms* terms;
  u32* thresholds;  // as the scan's products are: float or int
  int* counts;
  u32* firsts;  // the least position among the candidates that found no room
  Candidate* candidates;
  Slot* doubts;
  Status* status;
  bool* alarm;  // on the host; set with `not_finite` or `doubts`, so that most searches need not fetch the status

  __device__ Slot slot(int i) const { return slots ? slots[i] : Slot{i, 0, BAD_BOUND, limit}; }
  __device__ QueryTile query_tile(int i) const {
    return query_tiles ? query_tiles[i] : QueryTile{0, i * TILE_ROWS, min(TILE_ROWS, int(slot_count) - i * TILE_ROWS)};
  }
  // The sample's are spent before the first candidate is written.
  __device__ float* sampled_scores(i64 slot) const { return reinterpret_cast<float*>(candidates + slot * capacity); }
};

// Products stay below half of this, biases are held within it, thresholds within twice it, and infinite biases become
// four times it. So bias - threshold + product cannot overflow int32, and has the sign that infinities would give.
template <class Stored> constexpr float SCORE_RANGE = sizeof(Stored) == 1 ? 0x1p28f : 0x1p60f;

// The high score that every row reaches whose rounded distance is `bound` or less.
template <class D>
__device__ double threshold_for(const QueryTerms& terms, D bound, double range) {
  // Sums a little above the bound round to it. The 1e-300 is for float64 products that underflow.
  const double beyond = (nextafter(bound, D(infinity())) + 1e-300) * terms.factor;
  const double threshold = terms.offset - terms.slack - beyond;
  return fmin(fmax(threshold, -2 * range), 2 * range);  // NaN becomes the lowest
}
