// Copies runs of 16-byte vectors between global and shared memory. The whole block calls each function.
#pragma once
#include "common.cuh"

template <int THREADS>
__device__ void copy_in(uint4* shared, const uint4* global, u32 count) {
#pragma unroll 4
  for (u32 i = threadIdx.x; i < count; i += THREADS) {
    if constexpr (ARCH >= 80)
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared_address(shared + i)), "l"(global + i));
    else
      shared[i] = __ldg(global + i);
  }
}

__device__ inline void finish_copy_in() {
  if constexpr (ARCH >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

__device__ inline void prepare_copy_out() {
  if constexpr (ARCH == 90) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}

template <int THREADS>
__device__ void copy_out(uint4* global, const uint4* shared, u32 count) {
  if constexpr (ARCH == 90) {  // the bulk engine stores, and shared memory must last until it has read
    if (threadIdx.x == 0 && count)
      asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
                   "cp.async.bulk.wait_group.read 0;" :: "l"(global), "r"(shared_address(shared)), "r"(16 * count) : "memory");
  } else {
#pragma unroll 4
    for (u32 i = threadIdx.x; i < count; i += THREADS) global[i] = shared[i];
  }
}
