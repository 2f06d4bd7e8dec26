// What packing hands to the scan for nearest centres.
//
// Rows and centres are moved to an origin among the centres, scaled by a power of two and rounded to
// float16. Each row has a scale of its own; the centres share one, so that their scores compare.
#pragma once
#include "tiles.cuh"

// Sizes are lengths of vectors, after scaling.
struct alignas(16) RowSizes {
  float norm, rounding;
  int shift;  // the scale is 2^shift
  int finite;
};

// Float bits, gathered by atomicMax from zero. The smallest norm is inverted to that end.
struct CentreSizes {
  u32 peak, largest_norm, inverted_smallest_norm, largest_rounding;
};

// Brings a magnitude, given as float bits, just under float16's limit.
__device__ inline int shift_for(u32 peak) { return min(126, 141 - int(peak >> 23)); }

// A float32 matrix, read a chunk at a time by an octet of lanes. Beyond its columns it is zero.
constexpr int OCTET = ROW_CHUNKS;

struct Matrix {
  const float* values;
  i64 dim;

  __device__ void load(float (&chunk)[CHUNK_VALUES], i64 row, int column) const {
    const float* from = values + row * dim + column;
    if (dim % 4 == 0 && u64(values) % 16 == 0) {
#pragma unroll
      for (int j = 0; j < CHUNK_VALUES; j += 4) {
        const float4 four = column + j < dim ? __ldg(reinterpret_cast<const float4*>(from + j)) : float4{};
        chunk[j] = four.x, chunk[j + 1] = four.y, chunk[j + 2] = four.z, chunk[j + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int j = 0; j < CHUNK_VALUES; ++j) chunk[j] = column + j < dim ? __ldg(from + j) : 0;
    }
  }

  __device__ static int first_column() { return lane() % OCTET * CHUNK_VALUES; }
};
