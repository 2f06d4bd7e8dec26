// A full binary search tree in shared memory, stored breadth first: the root at 1, and the children of i at 2i and
// 2i + 1. In sorted order the keys of one level would all lie in one bank; here they spread over all of them.
#pragma once
#include "order.cuh"

// Where the key of this rank goes. Rank 2^levels - 1, the first that the tree has no room for, goes to 0.
__device__ inline int node_of(int rank, int levels) { return ((rank + 1) | (1 << levels)) >> __ffs(rank + 1); }

// Takes several cuts down at once. Each ends at leaf 2^levels + r, where r of the tree's keys precede it.
template <class Key, int COUNT>
__device__ __forceinline__ void descend(const Key* nodes, int levels, const Cut<Key> (&cuts)[COUNT],
                                        u32 (&leaves)[COUNT]) {
#pragma unroll
  for (u32& offset : leaves) offset = sizeof(Key);  // in bytes, which saves an instruction per level
  for (int level = 0; level < levels; ++level) {
#pragma unroll
    for (int j = 0; j < COUNT; ++j) {
      Key key = *reinterpret_cast<const Key*>(reinterpret_cast<const char*>(nodes) + leaves[j]);
      leaves[j] *= 2;
      if (cuts[j].follows(key)) leaves[j] += sizeof(Key);
    }
  }
#pragma unroll
  for (u32& offset : leaves) offset /= sizeof(Key);
}
