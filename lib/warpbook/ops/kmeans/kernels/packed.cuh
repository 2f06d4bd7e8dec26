// What packing makes of rows and centres.
//
// Both are moved to an origin among the centres, scaled by a power of two and rounded to float16. Each row has a
// scale of its own; the centres share one, so that their scores compare. Centres are also sorted along one direction,
// so that those which float16 cannot tell apart lie side by side. A centre's position in that order is its slot.
#pragma once
#include "matrix.cuh"
#include "scores.cuh"

struct alignas(16) RowSizes {
  Sizes scaled;
  int shift;    // the scale is 2^shift
  int needs_no_search;  // its label is 0: it is not finite, or all its inner products are zero
};

// The bits of positive numbers, gathered by atomicMax from zero. The shortest length is stored inverted.
struct CentreSizes {
  u32 peak, longest, inverted_shortest, largest_error;
  u64 longest_square;  // a double, of the centres as given; only for inner products
};

struct PackedRows {
  Matrix<float> values;
  const float* origin;  // null for inner products
  char* tiles;          // as tall as a band; those of one band follow each other
  RowSizes* sizes;
  int* bad;  // or null; set if a row is not finite
  int band_rows;
};

struct PackedCentres {
  Matrix<float> values;
  const float* origin;
  char* tiles;
  CentreSizes* sizes;
  u32* keys;      // by id: what the centres are sorted by
  int* ids;       // by slot: -1 for padding, and for a centre that repeats another or is not finite
  float* biases;  // by slot: a score is this less the product, so it is infinite where the id is -1
  float* lifts;   // by slot: see RowCosts in candidates.cuh; infinite likewise
  int tile_count;
  bool inner_product;
};

// Brings a magnitude, given as float bits, just under float16's limit.
__device__ inline int shift_for(u32 peak) { return min(126, 141 - int(peak >> 23)); }

// Eight lanes share a vector, and each reads every eighth chunk of it. Beyond its columns it is zero.
constexpr int OCTET = ROW_CHUNKS;

__device__ inline int first_column() { return lane() % OCTET * CHUNK_VALUES; }

template <Layout LAYOUT>
__device__ __forceinline__ void load_chunk(float (&chunk)[CHUNK_VALUES], const Matrix<float>& matrix, const float* row,
                                           int column) {
#pragma unroll
  for (int first = 0; first < CHUNK_VALUES; first += 4) {
    const Quad<float> quad = matrix.quad<LAYOUT>(row, column + first);
#pragma unroll
    for (int j = 0; j < 4; ++j) chunk[first + j] = quad.value[j];
  }
}
