// The index as kernels see it, and the one definition of a row's score.
#pragma once
#include "common.cuh"

constexpr int PAGE = 32;  // rows; a page holds byte 0 of each of their codes, then byte 1, and so on

__device__ inline i64 pages_for(i64 rows) { return ceil_div<i64>(rows, PAGE); }

// Claims `count` units of whatever `used` counts, and returns the first.
__device__ inline i64 take(i64* used, i64 count) { return atomicAdd(reinterpret_cast<u64*>(used), u64(count)); }

// N values that move in one load.
template <typename T, int N>
struct alignas(sizeof(T) * N) Piece {
  T values[N];
};

// The longest piece, of at most `most` values, that sub-vectors of this length divide into.
__device__ constexpr int piece_length(int length, int most) { return length % most ? piece_length(length, most / 2) : most; }

// gpu.py fills this in, field by field.
struct Index {
  const float* origins;    // [nlist][dim]: what each list's codes are residuals from
  const float* codebooks;  // [m][2^nbits][dim / m]
  const __half* scaled_codebooks;
  const u8* codes;             // [pages][code_size][PAGE]
  const void* ids;             // [pages][PAGE], null when they are on the host
  const int2* owners;          // [pages]: the list, and the page's number within it
  const int* directory;        // the pages in use, list after list
  const i64* first_page;       // [nlist + 1]: where each list starts in the directory
  const i64* sizes;            // [nlist]
  i64 dim, m, code_size, id_bytes, inner_product;

  __device__ int pages_in(i64 list) const { return first_page[list + 1] - first_page[list]; }

  __device__ const u8* row(i64 page, int place) const { return codes + page * code_size * PAGE + place; }

  // One sub-vector's share of a score. A row's score is the sum of its shares, in order; lower is better.
  template <int DSUB, int NBITS>
  __device__ float share(const float* query, const float* origin, int sub, int code) const {
    constexpr int N = piece_length(DSUB, 4);
    using Floats = Piece<float, N>;
    const float* codeword = codebooks + i64((sub << NBITS) + code) * DSUB;
    float sum = 0;
#pragma unroll 4
    for (int i = 0; i < DSUB; i += N) {
      const Floats q = *reinterpret_cast<const Floats*>(query + sub * DSUB + i);
      const Floats c = *reinterpret_cast<const Floats*>(origin + sub * DSUB + i);
      const Floats r = *reinterpret_cast<const Floats*>(codeword + i);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const float difference = q.values[j] - c.values[j] - r.values[j];
        sum = inner_product ? fmaf(-q.values[j], c.values[j] + r.values[j], sum) : fmaf(difference, difference, sum);
      }
    }
    return sum;
  }
};

// Codes are a little-endian bit stream.
template <int NBITS>
__device__ int code_of(const u8* row, u32 sub) {
  if constexpr (NBITS == 8) return __ldg(row + u64(sub) * PAGE);
  const u32 bit = sub * NBITS;
  const u8* byte = row + u64(bit / 8) * PAGE;
  const int next = 8 % NBITS && bit % 8 + NBITS > 8 ? __ldg(byte + PAGE) : 0;
  return (__ldg(byte) | next << 8) >> bit % 8 & (1 << NBITS) - 1;
}

// The bound of a group that holds no row. It fails every comparison, and `fminf` passes over it.
__device__ inline float no_row() { return __int_as_float(0x7fffffff); }
