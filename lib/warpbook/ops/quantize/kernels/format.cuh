// The packed row: its codes, filling each byte from the low bits up, then its scale and its bias, unaligned.
#pragma once
#include "common.cuh"

template <int BITS>
__device__ u32 code_bytes(u32 columns) {
  return (columns * BITS + 7) / 8;
}

// The scale and bias that end a row.
template <class Scale>
struct Trailer {
  Scale scale, bias;

  // Marks a row that decodes to NaN throughout. The bits are NumPy's, so that both devices write the same bytes.
  static __device__ Trailer not_a_number() {
    if constexpr (sizeof(Scale) == 4) return {__uint_as_float(0x7fc00000), __uint_as_float(0x7fc00000)};
    else return {__ushort_as_half(0x7e00), __ushort_as_half(0x7e00)};
  }

  static __device__ Trailer read(const u8* from, i64 stride) {
    Trailer trailer;
#pragma unroll
    for (int i = 0; i < sizeof trailer; i++) reinterpret_cast<u8*>(&trailer)[i] = from[i * stride];
    return trailer;
  }
};

// The codes of four columns take BITS / 2 bytes, which one instruction can move only if they are aligned.
template <int BITS, bool ALIGNED>
__device__ u32 read_codes(const u8* from) {
  if constexpr (ALIGNED && BITS == 8) return *reinterpret_cast<const u32*>(from);
  if constexpr (ALIGNED && BITS == 4) return *reinterpret_cast<const u16*>(from);
  u32 codes = 0;
#pragma unroll
  for (int i = 0; i < BITS / 2; i++) codes |= u32(from[i]) << 8 * i;
  return codes;
}

template <int BITS, bool ALIGNED>
__device__ void write_codes(u8* to, u32 codes) {
  if constexpr (ALIGNED && BITS == 8) *reinterpret_cast<u32*>(to) = codes;
  else if constexpr (ALIGNED && BITS == 4) *reinterpret_cast<u16*>(to) = codes;
  else memcpy(to, &codes, BITS / 2);
}
