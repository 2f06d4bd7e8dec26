// Bounds in low precision: what a product of rounded vectors says about the product of the true ones.
//
// Packing a vector through `Rounding` finds its length and how far rounding moved it. From two of those,
// `product_slack` bounds the error of a tensor-core product, so that a scan can rule rows out for certain. Whatever it
// cannot rule out is measured by exact.cuh. A poor centre or scale therefore costs time, but never changes an answer.
#pragma once
#include "tiles.cuh"

// The types that tiles hold.
template <class Stored> struct Precision;

template <>
struct Precision<__half> {
  using Product = float;
  static constexpr int CHUNK = CHUNK_VALUES, TILE = TILE_K;  // values to a chunk, and along a tile
  static constexpr float LARGEST = 65504;
  __device__ static float nearest(float value) { return __half2float(__float2half_rn(value)); }
};

template <>
struct Precision<i8> {
  using Product = int;
  static constexpr int CHUNK = 2 * CHUNK_VALUES, TILE = 2 * TILE_K;
  static constexpr float LARGEST = 127;
  __device__ static float nearest(float value) { return __fadd_rn(__fadd_rn(value, 0x1.8p23f), -0x1.8p23f); }
};

// Eight bits of a binary vector. Nothing is rounded, so their products need no bound.
struct Bits { u8 byte; };
template <> struct Precision<Bits> : Precision<i8> {};
template <class Stored> constexpr bool IS_BITS = false;
template <> constexpr bool IS_BITS<Bits> = true;

// Relative. Tensor cores may lose 1.5 units in the last place per product; the rest covers our own float32 sums.
__device__ inline float summing_error(int dim) { return (dim + 64) * 0x1p-22f; }

// The same for one product of stored vectors. Sums in int32 are exact, until they are converted.
template <class Stored>
__device__ inline float product_error(int dim) { return sizeof(Stored) == 1 ? 0x1p-22f : summing_error(dim); }

// Within 2^-22 of the root, which every margin below covers. The exact one would take longer than rounding a short vector.
__device__ inline float quick_root(float square) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(square));
  return square;
}

// Upper bounds on a scaled vector's length, and on its distance from what was stored. NaN if it held NaN.
struct alignas(8) Sizes {
  float length, error;
};

// Rounds a vector a chunk at a time, once it is centred and scaled. Values beyond the type's range are clipped,
// which counts as error like any other.
template <class Stored>
struct Rounding {
  using P = Precision<Stored>;
  float square = 0, error_square = 0;
  float rounding_square = 0, clipping = 0;  // the error's two parts: squared, and as a sum of magnitudes

  // Gives the bytes to store at a chunk_offset.
  __device__ __forceinline__ uint4 pack(const float (&values)[P::CHUNK]) {
    float clipped[P::CHUNK];
#pragma unroll
    for (int i = 0; i < P::CHUNK; ++i) {
      clipped[i] = fminf(fmaxf(values[i], -P::LARGEST), P::LARGEST);
      const float stored = P::nearest(clipped[i]), error = values[i] - stored, rounding = clipped[i] - stored;
      square += values[i] * values[i], error_square += error * error;
      rounding_square += rounding * rounding, clipping += fabsf(values[i] - clipped[i]);
    }
    return pack_chunk(clipped);
  }

  // Joins the sums of the LANES lanes that shared the vector. The whole warp calls it.
  template <int LANES = ROW_CHUNKS>
  __device__ __forceinline__ void join() {
    square = warp_reduce<LANES>(square, Sum());
    error_square = warp_reduce<LANES>(error_square, Sum());
  }

  // The margins are for the float32 sums, for two roundings in centring and scaling, and for squares that underflow.
  __device__ Sizes sizes(int dim) const {
    const float margin = 1 + summing_error(dim), length = quick_root(square) * margin + 1e-15f;
    return {length, quick_root(error_square) * margin + 0x1p-22f * length + 1e-15f};
  }

  // This vector's share of a slack that a scan can add as a bias: a product is off by at most its two vectors' shares.
  // The whole warp calls it, after `join`.
  //
  // With stored vectors a and b and errors e and f, the product is off by a . f + e . b + e . f. Clipping adds at most
  // LARGEST times its sum to the first two. Rounding adds |a| |f| <= (balance |a|^2 + |f|^2 / balance) / 2, which holds
  // for any `balance` that both vectors use, and is tightest where that is the usual error / length.
  template <int LANES = ROW_CHUNKS>
  __device__ float own_slack(float balance, int dim) const {
    const auto [length, error] = sizes(dim);
    const float rounding = quick_root(warp_reduce<LANES>(rounding_square, Sum())) + 0x1p-22f * length + 1e-15f;
    const float stored = length + rounding, clipped = warp_reduce<LANES>(clipping, Sum());
    const float squares = (balance + product_error<Stored>(dim)) * stored * stored + __fdividef(rounding * rounding, balance);
    return ((squares + error * error) / 2 + P::LARGEST * clipped) * (1 + 2 * summing_error(dim));
  }
};

// How far the tensor cores' product of the stored vectors can lie from the true product. If rounding moved a by e and
// b by f, the product moves by a . f + e . (b + f). Either `Sizes` may be the largest over many vectors.
template <class Stored>
__device__ inline float product_slack(Sizes a, Sizes b, int dim) {
  const float summing = product_error<Stored>(dim), stored_a = a.length + a.error, stored_b = b.length + b.error;
  return (a.length * b.error + a.error * stored_b + summing * stored_a * stored_b) * (1 + 0x1p-20f);
}
