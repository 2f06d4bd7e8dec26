// Keeping the best of few entries.
#pragma once
#include "select.cuh"

using Found = Entry<float, u32>;

// `top.keep(k)` for entries that all differ. Each of a sort's stages waits for shared memory, which other blocks keep busy.
// So with few entries each thread counts those that come before its own, and has no reason to wait between its loads.
template <int TEAM>
__device__ __forceinline__ int keep_distinct(TopK<Found, TEAM>& top, int k) {
  constexpr int MOST = 128, EACH = MOST / TEAM;
  const int found = top.size();
  if (found > MOST) return top.keep(k);
  Found own[EACH];
  int ranks[EACH] = {};
#pragma unroll
  for (int i = 0; i < EACH; ++i) own[i] = i * TEAM + threadIdx.x < found ? top.entries[i * TEAM + threadIdx.x] : Found::last();
  if (threadIdx.x == 0 && found % 8)
    for (int i = found; i % 8; ++i) top.entries[i] = Found::last();
  __syncthreads();
  if (threadIdx.x / WARP * WARP < found)
    for (int first = 0; first < found; first += 8) {
      const auto others = *reinterpret_cast<const AlignedVector<Found, 8>*>(top.entries + first);
#pragma unroll
      for (int j = 0; j < 8 * EACH; ++j) ranks[j / 8] += others[j % 8] < own[j / 8];
    }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (i * TEAM + threadIdx.x < found) top.entries[ranks[i]] = own[i];
  if (threadIdx.x == 0) *top.count = min(found, k);
  __syncthreads();
  if (found >= k) top.bound = top.entries[k - 1];
  return min(found, k);
}
