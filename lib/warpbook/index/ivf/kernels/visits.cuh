// What visits.cu hands to multiply.cu.
//
// With r a row's residual from its list's origin c, and a any point, an L2 score is
//
//   |q - c|^2  +  |r|^2 + 2 (c - a) . r  -  2 (q - a) . r
//
// which is a term for the visit, one for the row, and a product. Where lists lie close together beside their own width,
// `a` is one *anchor* for them all, and each query is packed once. Otherwise rounding q - a would hide the differences
// between rows, so `a` is c, and each visit is packed. An inner product's score is -q . c - q . r.
#pragma once
#include "index.cuh"

constexpr int TILE_PAGES = TILE_ROWS / PAGE;
constexpr int TASK_VISITS = 16 * WARPGROUP_ROWS;  // enough to pay for decoding, few enough to share out a popular list
constexpr int COUNTS_APART = 8;                   // atomics on one sector take turns
constexpr float HALF_ERROR = 0x1.02p-11f;         // of a vector that is rounded to float16, as a share of its length

// One tile of a list, and a run of its visits. Grouped by list, those have consecutive *places*.
struct alignas(16) Task { int list, tile, first_place, visits; };

// A row's bound is bias + (the row's own bias) + scale * product - slack * (its length in the tile).
struct alignas(16) Terms {
  float bias, scale, slack;
  float limit;  // in a second round, the highest bound that makes a candidate
};

// What an anchored visit adds to its query's bias, given a bound on the score of its list's centre.
__device__ inline float least_centre_score(float bound, int dim) { return bound - 3 * summing_error(dim) * fabsf(bound); }

// A visit among those of its list. Scattered writes are slow, so it has all that differs from its source's Terms.
struct alignas(16) Visit {
  float bias;
  u32 start;
  int source;  // which of `packed` it is
};

// A row's part of its bounds. Its residual is `stretch` times what the tile holds, and floats go there times `inverse`.
struct alignas(16) RowTerms { float bias, length, stretch, inverse; };

// Where the centres are scanned, a query's number is its place, and all that is `by visit` or `by list` is null.
struct GroupedVisits {
  const float* anchor;        // [dim], or null where each visit is packed
  const RowTerms* row_terms;  // by slot, or null where decoding is to find them
  const float* probe_bounds;  // by visit: at most the score of the list's centre
  uint4* packed;              // by query or visit: `slabs` rows of a tile
  Terms* packed_terms;        // likewise
  int* counts;                // by list, COUNTS_APART: its visits
  int2* arrivals;             // by visit: how many came to its list before it, and the first of any tasks that it opens
  int* group_starts;          // by list
  Visit* grouped;             // by place
  Task* tasks;
  Totals* totals;
  int slabs;
  float unit;  // a tile holds residuals over this; with a codec's own int8 values it is the largest step
};
