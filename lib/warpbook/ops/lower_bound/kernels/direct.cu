// Searches that go straight to the haystack, the table built from them, and the check for order.
#include "batch.cuh"

constexpr int THREADS = 256;
constexpr int PER_THREAD = 4;  // needles at once: with one narrow load each, threads would leave the memory idle

// How many keys precede the cut. Each step is one trip to memory, in which LANES threads test a key each
// and keep one of LANES + 1 pieces. LANES is a whole warp, or 1 for a plain binary search.
template <int LANES, class Keys, class Key>
__device__ i64 count_preceding(const Keys& haystack, Cut<Key> cut) {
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

template <class Keys, class Needle, int LANES>
__global__ void __launch_bounds__(THREADS) search_directly(Batch<Keys, Needle> batch) {
  i64 i = grid_thread() / LANES;
  if (i >= batch.size) return;
  Needle needle = batch[i];
  Keys haystack = batch.haystacks == 1 ? batch.haystack : batch.haystack.in_batch(u64(i) / batch.needles_each);
  i64 count = count_preceding<LANES>(haystack, batch.cut(needle));
  if (threadIdx.x % LANES == 0) batch.answer(i, needle, haystack, count);
}

// Narrow keys have so few cuts that we can search for them all. The table is indexed by a limit's bits.
template <class Keys, int LANES>
__global__ void __launch_bounds__(THREADS) build_table(Keys haystack) {
  using Key = typename Keys::Key;
  i64* table = static_cast<i64*>(haystack.guide.memory);
  Bits<Key> limit = grid_thread() / LANES;  // the blocks divide the entries evenly
  i64 position = count_preceding<LANES>(haystack, Cut<Key>{bit_cast<Key>(limit), false});
  if (threadIdx.x % LANES == 0) table[limit] = position;
}

template <class Keys, class Needle>
__global__ void __launch_bounds__(THREADS) search_table(Batch<Keys, Needle> batch) {
  using Key = typename Keys::Key;
  const i64* table = static_cast<const i64*>(batch.haystack.guide.memory);
  i64 start = i64(blockIdx.x) * THREADS * PER_THREAD + threadIdx.x;
  Needle needles[PER_THREAD];
  i64 positions[PER_THREAD];
#pragma unroll
  for (int j = 0; j < PER_THREAD; ++j) needles[j] = batch[min(start + j * THREADS, batch.size - 1)];
#pragma unroll
  for (int j = 0; j < PER_THREAD; ++j) {
    Cut<Key> cut = batch.cut(needles[j]);
    positions[j] = cut.after_all ? batch.haystack.size : __ldg(table + bit_cast<Bits<Key>>(cut.limit));
  }
#pragma unroll
  for (int j = 0; j < PER_THREAD; ++j) {
    if (i64 i = start + j * THREADS; i < batch.size) batch.answer(i, needles[j], batch.haystack, positions[j]);
  }
}

template <class Keys>
struct Check {
  Keys haystack;
  i64 count;  // of keys in all haystacks
  u64* first;
  bool descending;
};

// Lowers `first` to the first key that is out of order, counting in the caller's order through all haystacks.
template <class Keys>
__global__ void __launch_bounds__(THREADS) find_disorder(Check<Keys> check) {
  const i64 size = check.haystack.size;
  for (i64 i = grid_thread(); i < check.count; i += grid_threads()) {
    const i64 number = i < size ? 0 : u64(i) / size, position = i - number * size;
    if (position == 0) continue;
    const Keys haystack = check.haystack.in_batch(number);
    const i64 later = check.descending ? size - position : position;
    if (compare(haystack[later - 1], haystack[later]) > 0) {
      atomicMin(check.first, u64(i));
      return;
    }
  }
}
