// The limit for pooled lookups: reads every byte of the rows that some ids name, and does nothing else.
#include "common.cuh"

constexpr int THREADS = 256, LOADS = 8;  // for each thread, all in flight at once

// What one block reads: 16-byte vectors, of which every row takes `per_row`.
struct Share {
  const uint4* table;
  const i64* ids;
  i64 last_vector;  // The last whole one stands in for the table's few bytes after it.
  u32 row_bytes, per_row, first, end;
};

__global__ void __launch_bounds__(THREADS) read_rows(const Share* shares, u32* sink) {
  const Share share = shares[blockIdx.x];
  i64 starts[LOADS];
  uint4 vectors[LOADS];
  const auto number = [&](int i) { return min(share.first + i * THREADS + threadIdx.x, share.end - 1); };
  for (int i = 0; i < LOADS; i++) starts[i] = __ldg(share.ids + number(i) / share.per_row) * share.row_bytes;
  for (int i = 0; i < LOADS; i++) {
    const i64 last = min((starts[i] + share.row_bytes - 1) / 16, share.last_vector);
    vectors[i] = __ldg(share.table + min(starts[i] / 16 + number(i) % share.per_row, last));
  }
  u32 digest = 0;
  for (uint4 vector : vectors) digest ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  if (digest == 0x9e3779b9) *sink = digest;  // Almost never, but the compiler must now keep the loads.
}
