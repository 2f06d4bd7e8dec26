// The parts of a packed row, none of which need be aligned. format.py has the layouts.
#pragma once
#include <cuda_bf16.h>

#include "common.cuh"

template <int BITS>
__device__ u32 code_bytes(u32 columns) { return (columns * BITS + 7) / 8; }

// Unlike fmaxf it keeps a NaN, which marks a bad id or row.
__device__ inline float max_or_nan(float a, float b) {
  if constexpr (ARCH < 80) return b > a || isnan(b) ? b : a;
  else asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class Scale>
struct ScaleBias {
  Scale scale, bias;

  // Marks a row that decodes to NaN throughout. The bits are NumPy's, so that both devices write the same bytes.
  static __device__ ScaleBias not_a_number() {
    if constexpr (sizeof(Scale) == 4) return {__uint_as_float(0x7fc00000), __uint_as_float(0x7fc00000)};
    else return {__ushort_as_half(0x7e00), __ushort_as_half(0x7e00)};
  }

  // Whether quantizing can store this pair: see `is_plausible` in encoding.py.
  __device__ bool is_plausible(int bits) const {
    const float least = sizeof(Scale) == 4 ? 0 : -(fabsf(float(bias)) * 0x1p-10f + 0x1p-24f);
    const float middle = __fmul_rn(float(scale), (1 << bits - 1) - 1) + float(bias);
    return (isfinite(middle) && float(scale) >= least) || (isnan(float(scale)) && isnan(float(bias)));
  }
};

// Reads anything out of a packed row, whose bytes have no alignment and lie `stride` apart.
template <class T>
__device__ T read_bytes(const u8* from, i64 stride) {
  T value;
#pragma unroll
  for (int i = 0; i < sizeof value; i++) reinterpret_cast<u8*>(&value)[i] = from[i * stride];
  return value;
}

template <class T>
__device__ void write_bytes(u8* to, i64 stride, T value) {
#pragma unroll
  for (int i = 0; i < sizeof value; i++) to[i * stride] = reinterpret_cast<const u8*>(&value)[i];
}

// The codes of four columns take BITS / 2 bytes, which one instruction can move only if they are aligned.
template <int BITS, bool ALIGNED>
__device__ u32 read_codes(const u8* from) {
  if constexpr (ALIGNED && BITS == 8) return *reinterpret_cast<const u32*>(from);
  if constexpr (ALIGNED && BITS == 4) return *reinterpret_cast<const u16*>(from);
  u32 codes = 0;
  memcpy(&codes, from, BITS / 2);
  return codes;
}

template <int BITS, bool ALIGNED>
__device__ void write_codes(u8* to, u32 codes) {
  if constexpr (ALIGNED && BITS == 8) *reinterpret_cast<u32*>(to) = codes;
  else if constexpr (ALIGNED && BITS == 4) *reinterpret_cast<u16*>(to) = codes;
  else memcpy(to, &codes, BITS / 2);
}
