// Searches that go straight to the haystack, the table built from them, and the check for order.
#include "batch.cuh"

constexpr int THREADS = 256;

// How many keys precede the cut. Each step is one trip to memory, in which LANES threads test a key each
// and keep one of LANES + 1 pieces. LANES is a whole warp, or 1 for a plain binary search.
template <int LANES, class Key>
__device__ i64 count_preceding(const Haystack<Key>& haystack, Cut<Key> cut) {
  if (cut.after_all) return haystack.size;
  i64 low = 0;
  // The answer is one of `choices` positions from `low` on.
  for (u64 choices = haystack.size + 1; choices > 1;) {
    u64 piece = (choices + LANES) / (LANES + 1), last = choices - piece;
    if constexpr (LANES == 1) {
      if (cut.follows(haystack[low + last - 1])) low += last;
    } else {
      // The last pieces overlap, so that every piece has the same length.
      bool precedes = cut.follows(haystack[low + min((lane() + 1) * piece, last) - 1]);
      low += min(__popc(__ballot_sync(ALL_LANES, precedes)) * piece, last);
    }
    choices = piece;
  }
  return low;
}

template <class Key, class Needle, int LANES>
__global__ void __launch_bounds__(THREADS) search_directly(Batch<Key, Needle> batch) {
  i64 i = grid_thread() / LANES;
  if (i >= batch.size) return;
  Needle needle = batch[i];
  i64 position = count_preceding<LANES>(batch.haystack, batch.cut(needle));
  if (threadIdx.x % LANES == 0) batch.answer(i, needle, position);
}

// Narrow keys have so few cuts that we can search for them all. The table is indexed by a limit's bits.
template <class Key, int LANES>
__global__ void __launch_bounds__(THREADS) build_table(Haystack<Key> haystack, i64* table) {
  Bits<Key> limit = grid_thread() / LANES;  // the blocks divide the entries evenly
  i64 position = count_preceding<LANES>(haystack, Cut<Key>{bit_cast<Key>(limit), false});
  if (threadIdx.x % LANES == 0) table[limit] = position;
}

// A thread takes several needles at once, because one narrow load each would leave the memory idle.
template <class Key, class Needle, int EACH>
__global__ void __launch_bounds__(THREADS)
search_table(Batch<Key, Needle> batch, const i64* __restrict__ table) {
  i64 start = i64(blockIdx.x) * THREADS * EACH + threadIdx.x;
  Needle needles[EACH];
  i64 positions[EACH];
#pragma unroll
  for (int j = 0; j < EACH; ++j) needles[j] = batch[min(start + j * THREADS, batch.size - 1)];
#pragma unroll
  for (int j = 0; j < EACH; ++j) {
    Cut<Key> cut = batch.cut(needles[j]);
    positions[j] = cut.after_all ? batch.haystack.size : table[bit_cast<Bits<Key>>(cut.limit)];
  }
#pragma unroll
  for (int j = 0; j < EACH; ++j) {
    if (i64 i = start + j * THREADS; i < batch.size) batch.answer(i, needles[j], positions[j]);
  }
}

// Lowers `position` to the first key that sorts before its predecessor.
template <class Key>
__global__ void __launch_bounds__(THREADS) find_disorder(Haystack<Key> haystack, u64* position) {
  for (i64 i = grid_thread() + 1; i < haystack.size; i += grid_threads()) {
    if (compare(haystack[i - 1], haystack[i]) > 0) {
      atomicMin(position, u64(i));
      return;
    }
  }
}
