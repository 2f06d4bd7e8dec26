// Small haystacks, as in bucketing and in batches: a block copies one into shared memory and searches it there.
// Of a larger one it copies the last key of every `spacing`, and takes the last steps in global memory.
#include "batch.cuh"
#include "heap.cuh"

constexpr int MAX_THREADS = 1024;
constexpr int BLOCKS_PER_SM = __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 ? 2 : 1;
constexpr int PER_THREAD = 4;  // needles at once: with one load each, threads would leave the memory idle

// The tree and the spare place at 0 hold 2^levels keys. The haystack is padded to that with its last.
__host__ __device__ constexpr int levels_for(i64 size) {
  int levels = 0;
  while (i64(1) << levels < size) ++levels;
  return levels;
}

// Given the first key of each cut's run of `spacing`, counts the keys that precede it. The run's last does not.
template <class Keys, class Key>
__device__ __forceinline__ void search_runs(const Keys& haystack, int spacing, const Cut<Key> (&cuts)[PER_THREAD],
                                            int (&counts)[PER_THREAD]) {
  for (int step = spacing / 2; step > 0; step /= 2) {
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j)
      counts[j] += cuts[j].follows(haystack[min(counts[j] + step, int(haystack.size)) - 1]) * step;
  }
}

template <bool SAMPLED, class Keys, class Needle>
__device__ __forceinline__ void copy_and_search(const Batch<Keys, Needle>& batch) {
  using Key = typename Keys::Key;
  Key* nodes = reinterpret_cast<Key*>(dynamic_shared());
  const u32 blocks_each = gridDim.x / u32(batch.haystacks), number = blockIdx.x / blocks_each;
  const Keys haystack = batch.haystack.in_batch(number);
  const int size = haystack.size, spacing = SAMPLED ? haystack.guide.spacing : 1, threads = blockDim.x;
  const int levels = levels_for(ceil_div(size, spacing));

  const i64 end = (number + 1) * batch.needles_each, stride = i64(blocks_each) * threads * PER_THREAD;
  i64 start = end - batch.needles_each + i64(blockIdx.x % blocks_each) * threads * PER_THREAD + threadIdx.x;
  Needle needles[PER_THREAD];
  auto load_needles = [&] {
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) needles[j] = batch[min(start + j * threads, end - 1)];
  };

  load_needles();  // they arrive together with the keys
#pragma unroll 8
  for (int rank = threadIdx.x; rank < 1 << levels; rank += threads) {
    nodes[node_of(rank, levels)] = haystack[min((rank + 1) * spacing, size) - 1];
  }
  __syncthreads();

  const Key last = nodes[0];
  while (start < end) {
    Cut<Key> cuts[PER_THREAD];
    u32 leaves[PER_THREAD];
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) cuts[j] = batch.cut(needles[j]);
    descend(nodes, levels, cuts, leaves);
    int counts[PER_THREAD];
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) counts[j] = (leaves[j] - (1 << levels)) * spacing;
    search_runs(haystack, spacing, cuts, counts);
#pragma unroll
    for (int j = 0; j < PER_THREAD; ++j) {
      int count = cuts[j].after_all || cuts[j].follows(last) ? size : min(counts[j], size);
      if (i64 i = start + j * threads; i < end) batch.answer(i, needles[j], haystack, count);
    }
    if ((start += stride) < end) load_needles();
  }
}

template <class Keys, class Needle, bool SAMPLED>
__global__ void __launch_bounds__(MAX_THREADS, BLOCKS_PER_SM) search_resident(Batch<Keys, Needle> batch) {
  const bool is_contiguous =
      batch.columns == batch.size && batch.needle_steps.column == 1 && batch.answer_steps.column == 1;
  if (!is_contiguous || batch.answer_bytes != 8) return copy_and_search<SAMPLED>(batch);
  // Addresses cost more than a search of few keys does, so the commonest call gets a copy in which these are constants.
  batch.columns = batch.size, batch.needle_steps.column = batch.answer_steps.column = 1, batch.answer_bytes = 8;
  copy_and_search<SAMPLED>(batch);
}
