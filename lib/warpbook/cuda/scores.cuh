// What a float16 product says about a distance, where a similarity counts as a negative distance.
//
// With q and x the packed vectors, and the row's two biases, the tensor cores' scores enclose the true value:
//
//     q . x + low bias - slack  <=  half_square - distance * factor  <=  q . x + high bias + slack
//
// docs/knn.md derives the terms. A vector that float16 cannot hold gets infinite ones, which are true of any distance,
// so a poor centre or scale costs time but never changes an answer.
#pragma once

struct QueryTerms {
  double half_square, slack, factor;
};

// Relative. Tensor cores may lose 1.5 units in the last place per product; the rest covers our own float32 sums.
__device__ inline float summing_error(int dim) { return (dim + 64) * 0x1p-22f; }
