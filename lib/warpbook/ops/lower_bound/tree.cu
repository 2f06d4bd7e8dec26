// Many needles: narrow each one down through two levels of samples, then finish in the haystack.
//
//   top       every `fanout`-th sample     shared memory   binary search
//   samples   every `spacing`-th key       L2              a window or two
//   haystack                               DRAM            a window or two
//
// Both levels start with the first key and are padded with the last, so a cut that lies inside the
// haystack's range always has a known key on either side.
#include "batch.cuh"

#ifndef TREE_THREADS
#define TREE_THREADS 512
#define TREE_BLOCKS 3
#define GUESSES 4
#define SAMPLE_BYTES 32
#define LOAD 0
#endif

template <class Key>
struct Tree {
  // In breadth-first order, so that a level's nodes spread over the banks: the root at 1, and the
  // children of i at 2i and 2i + 1. There are 2^levels slots.
  Key* top;
  Key* samples;
  i64 levels, fanout, spacing, sample_count;
};

template <class Key>
__global__ void __launch_bounds__(256) build_tree(Haystack<Key> haystack, Tree<Key> tree) {
  i64 i = grid_thread(), slots = 1 << tree.levels, last = haystack.size - 1;
  if (i < slots) {
    int node = max(int(i), 1), depth = 31 - __clz(node);
    i64 rank = ((2 * node + 1) << (tree.levels - 1 - depth)) - slots - 1;
    tree.top[i] = haystack[min(rank * tree.fanout * tree.spacing, last)];
  } else if ((i -= slots) < tree.sample_count) {
    tree.samples[i] = haystack[min(i * tree.spacing, last)];
  }
}

// The keys before `low` precede the cut, and those from `high` on do not.
// `below` and `above` are the keys at low - 1 and at high.
template <class Key>
struct Bracket {
  int low, high;
  Key below, above;
};

// Neighbouring keys, read in as few instructions as possible.
template <class Key, int WIDTH>
struct alignas(WIDTH * sizeof(Key) < 16 ? WIDTH * sizeof(Key) : 16) Window {
  Key keys[WIDTH];
};

template <class W>
__device__ W load(const W* p) {
  if constexpr (sizeof(W) >= 16) {
    uint4 v[sizeof(W) / 16];
#pragma unroll
    for (int j = 0; j < sizeof(W) / 16; ++j) {
#if LOAD == 0
      v[j] = __ldg((const uint4*)p + j);
#elif LOAD == 1
      v[j] = __ldcg((const uint4*)p + j);
#elif LOAD == 2
      asm("ld.global.nc.L2::64B.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v[j].x), "=r"(v[j].y), "=r"(v[j].z), "=r"(v[j].w) : "l"((const uint4*)p + j));
#elif LOAD == 3
      asm("ld.global.nc.L2::128B.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v[j].x), "=r"(v[j].y), "=r"(v[j].z), "=r"(v[j].w) : "l"((const uint4*)p + j));
#endif
    }
    W w;
    memcpy(&w, v, sizeof w);
    return w;
  } else {
    return *p;
  }
}

// Shrinks the bracket to one position, by reading aligned windows of `keys`.
//
// Between two nearby samples most data is close to a straight line, so the first windows are placed
// by interpolation. Where that is failing, they halve the bracket instead: hard data costs at most
// GUESSES more windows than bisection would. Every window removes a position, even from unsorted keys.
template <int WIDTH, class Key>
__device__ void close_in(Bracket<Key>& bracket, const Key* keys, i64 step, Cut<Key> cut) {
  auto& [low, high, below, above] = bracket;
  int skew = reinterpret_cast<u64>(keys) / sizeof(Key) % WIDTH;
  for (int guesses = GUESSES; low < high; --guesses) {
    float share = fraction(below, above, cut.limit);
    if (guesses <= 0 || !(share >= 0 && share <= 1)) share = 0.5f;
    int guess = min(low + int(share * (high - low)), high - 1);
    int start = ((guess + skew) & -WIDTH) - skew;
    auto window = load(reinterpret_cast<const Window<Key, WIDTH>*>(keys + (WIDTH == 1 ? start * step : start)));
    Key front = window.keys[0], back = window.keys[WIDTH - 1];
    if (!cut.follows(front)) {
      if (equal(front, above)) guesses = 0;  // in a run of duplicates, values say nothing of positions
      high = max(start, low), above = front;
    } else if (cut.follows(back)) {
      if (equal(back, below)) guesses = 0;
      low = min(start + WIDTH, high), below = back;
    } else {
      int passed = 1;
      below = front, above = back;
#pragma unroll
      for (int j = 1; j < WIDTH - 1; ++j) {
        if (cut.follows(window.keys[j])) ++passed, below = window.keys[j];
        if (!cut.follows(window.keys[WIDTH - 1 - j])) above = window.keys[WIDTH - 1 - j];
      }
      low = high = min(max(start + passed, low), high);
    }
  }
}

template <int WIDTH, class Key>
__device__ i64 descend(const Haystack<Key>& haystack, const Tree<Key>& tree, const Key* top, Cut<Key> cut) {
  int node = 1, levels = tree.levels, fanout = tree.fanout, spacing = tree.spacing;
#pragma unroll 4
  for (int level = 0; level < levels; ++level) node = 2 * node + cut.follows(top[node]);
  int rank = node - (1 << levels);
  if (cut.after_all || rank == (1 << levels) - 1) return haystack.size;
  if (rank == 0) return 0;

  // The neighbours are where the path last turned right, and where it last turned left.
  Bracket<Key> bracket{(rank - 1) * fanout + 1, rank * fanout, top[node >> __ffs(node)], top[node >> __ffs(~node)]};
  close_in<(SAMPLE_BYTES > sizeof(Key) ? SAMPLE_BYTES / sizeof(Key) : 1)>(bracket, tree.samples, 1, cut);

  i64 last = haystack.size - 1, base = min(i64(bracket.low - 1) * spacing, last);
  bracket.low = 1, bracket.high = min(i64(spacing), last - base);
  const Key* keys = haystack.keys + base * haystack.step;
  if (base >= WIDTH && base + spacing + WIDTH <= last) {
    close_in<WIDTH>(bracket, keys, haystack.step, cut);
  } else {
    close_in<1>(bracket, keys, haystack.step, cut);  // a window might stick out of the haystack
  }
  return base + bracket.low;
}

// WIDTH keys make a window of the haystack. A strided haystack has windows of one key.
template <class Key, class Needle, int WIDTH>
__global__ void __launch_bounds__(TREE_THREADS, TREE_BLOCKS)
search_tree(Batch<Key, Needle> batch, Tree<Key> tree) {
  uint4* top = reinterpret_cast<uint4*>(dynamic_shared());
  i64 i = grid_thread();
  Needle next = batch[min(i, batch.size - 1)];
  for (int j = threadIdx.x; j < (sizeof(Key) << tree.levels) / sizeof(uint4); j += TREE_THREADS) {
    top[j] = reinterpret_cast<const uint4*>(tree.top)[j];
  }
  __syncthreads();
  for (; i < batch.size; i += grid_threads()) {
    Needle needle = next;
    if (i + grid_threads() < batch.size) next = batch[i + grid_threads()];
    batch.answer(i, needle, descend<WIDTH>(batch.haystack, tree, reinterpret_cast<Key*>(top), batch.cut(needle)));
  }
}
