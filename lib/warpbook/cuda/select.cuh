// Top-k selection: entries that order by (value, id), and a team of threads that keeps the smallest.
#pragma once
#include "common.cuh"

// Unsigned keys that sort as the values do. Adding zero gives -0 and +0 one key.
__device__ inline u32 ordered_key(float value) {
  const u32 bits = __float_as_uint(__fadd_rn(value, 0.f));
  return bits ^ (u32(int(bits) >> 31) | 1u << 31);
}
__device__ inline u64 ordered_key(double value) {
  const u64 bits = __double_as_longlong(__dadd_rn(value, 0.));
  return bits ^ (u64(i64(bits) >> 63) | 1ull << 63);
}
__device__ inline float key_value(u32 key) { return __uint_as_float(key ^ (u32(int(~key) >> 31) | 1u << 31)); }
__device__ inline double key_value(u64 key) { return __longlong_as_double(key ^ (u64(i64(~key) >> 63) | 1ull << 63)); }

// Similarities are negated for selection, so that smaller is always nearer. Applied twice, this gives the value back.
template <class T>
__device__ T nearest_first(T value, bool descending) { return descending ? 0 - value : value; }

// A float or double with a u32 or u64 id. Ties go to the lower id. Negate the value to select the largest.
template <class Value, class Id>
struct alignas(sizeof(Value) + sizeof(Id) > 8 ? 16 : 8) Entry {
  using Key = decltype(ordered_key(Value()));
  Id id;
  Key key;

  __device__ static Entry of(Value value, Id id) { return {id, ordered_key(value)}; }
  __device__ static Entry last() { return {~Id(0), ~Key(0)}; }  // after every other entry
  __device__ bool is_last() const { return id == ~Id(0); }
  __device__ Value value() const { return key_value(key); }
  __device__ bool operator<(const Entry& other) const {
    if constexpr (sizeof(Entry) == 8) return (u64(key) << 32 | id) < (u64(other.key) << 32 | other.id);
    else return key < other.key || (key == other.key && id < other.id);
  }
};

// A team is any one warp of a block if THREADS is 32, and otherwise the whole block.
template <int THREADS>
__device__ void sync_team() {
  if constexpr (THREADS == 32) __syncwarp();
  else __syncthreads();
}

// Bitonic sort in shared or global memory. Every exchange points the same way, so `count` can be any number.
// The team must have synchronized since the entries were written, and has again on return.
template <int THREADS, class E>
__device__ void sort_entries(E* entries, int count) {
  for (int half = 1; half < count; half *= 2)
    for (int stride = half; stride > 0; stride /= 2) {
      for (int pair = threadIdx.x % THREADS;; pair += THREADS) {
        const int low = 2 * pair - (pair & (stride - 1));
        if (low >= count) break;
        const int high = low ^ (stride == half ? 2 * half - 1 : stride);
        if (high >= count) continue;
        const E a = entries[low], b = entries[high];
        if (b < a) entries[low] = b, entries[high] = a;
      }
      // Up to a stride of 32, each warp stays within its own runs of 64 entries.
      if (stride > 32 || (stride == 1 && half >= 32)) sync_team<THREADS>();
      else __syncwarp();
    }
  sync_team<THREADS>();
}

// The smallest entries of a stream. Those within `bound` are appended to a buffer, and a full buffer is
// sorted and cut, which lowers the bound; most of a long stream then costs one comparison an entry.
//
//   TopK<E, THREADS> best(buffer, &counter, capacity);    // capacity >= k + the largest `incoming`
//   for (...) { best.make_room(THREADS, k); if (...) best.offer(E::of(value, id)); }
//   const int found = best.keep(k);                       // buffer[0, found) is sorted
//
// Any thread may call `offer`. The whole team makes the other calls together.
template <class E, int THREADS>
struct TopK {
  E* entries;
  int* count;  // in shared memory
  int capacity;
  E bound;

  __device__ TopK(E* entries, int* count, int capacity, E bound = E::last())
      : entries(entries), count(count), capacity(capacity), bound(bound) {
    if (threadIdx.x % THREADS == 0) *count = 0;
    sync_team<THREADS>();
  }

  __device__ void offer(E entry) {
    if (!(bound < entry)) entries[atomicAdd(count, 1)] = entry;
  }

  __device__ int size() const {
    sync_team<THREADS>();
    const int size = *count;
    sync_team<THREADS>();
    return size;
  }

  // Lets the team offer `incoming` more entries in all, without losing any of the smallest k.
  __device__ void make_room(int incoming, int k) {
    if (size() + incoming > capacity) keep(k);
  }

  // Sorts the buffer, drops all but the smallest k, and returns how many are left.
  __device__ int keep(int k) {
    const int found = size();
    sort_entries<THREADS>(entries, found);
    if (found < k) return found;
    bound = entries[k - 1];
    if (threadIdx.x % THREADS == 0) *count = k;
    sync_team<THREADS>();
    return k;
  }
};
