// Many needles: narrow each one down through two levels of samples, then finish in the haystack.
//
//   top       every `fanout`-th sample     shared memory   binary search
//   samples   every `spacing`-th key       L2              interpolate, then gallop
//   haystack                               DRAM            interpolate, then gallop
//
// Both levels start with the first key and are padded with the last, so a cut that lies inside the
// haystack's range always has a known key on either side.
#include "batch.cuh"

constexpr int THREADS = 512;
constexpr int BLOCKS_PER_SM = 3;  // four would leave too few registers for wide keys

template <class Key>
struct Tree {
  // In breadth-first order, so that a level's nodes spread over the banks: the root at 1, and the
  // children of i at 2i and 2i + 1.
  Key* top;
  Key* samples;
  i64 fanout, spacing;
};

template <class Key, int LEVELS>
__global__ void __launch_bounds__(256) build_tree(Haystack<Key> haystack, Tree<Key> tree) {
  constexpr int NODES = 1 << LEVELS;
  i64 i = grid_thread(), last = haystack.size - 1;
  if (i < NODES) {
    int node = max(int(i), 1), depth = 31 - __clz(node);
    i64 rank = ((2 * node + 1) << (LEVELS - 1 - depth)) - NODES - 1;
    tree.top[i] = haystack[min(rank * tree.fanout * tree.spacing, last)];
  } else if ((i -= NODES) <= (NODES - 2) * tree.fanout) {
    tree.samples[i] = haystack[min(i * tree.spacing, last)];
  }
}

// The keys before `low` precede the cut, and those from `high` on do not.
// `below` and `above` are the keys at low - 1 and at high.
template <class Key>
struct Bracket {
  int low, high;
  Key below, above;

  // Moves one end to position `at`, and says whether it was the low one.
  __device__ bool test(const Key* keys, i64 step, int at, Cut<Key> cut) {
    Key key = keys[at * step];
    bool precedes = cut.follows(key);
    if (precedes) low = at + 1, below = key;
    else high = at, above = key;
    return precedes;
  }

  // Shrinks to one position. Between two nearby samples most data is close to a straight line, so the
  // first key tested is found by interpolation, and the next ones lie beside it, mostly in the same sector.
  // The strides double until they halve the bracket, so the worst guess only doubles a binary search's steps.
  __device__ void close_in(const Key* keys, i64 step, Cut<Key> cut) {
    if (low >= high) return;
    int count = high - low, guess = min(int(__saturatef(fraction(below, above, cut.limit)) * count), count - 1);
    bool upwards = test(keys, step, low + guess, cut);
    // A guess at the very end is the mark of duplicates or of a gap: after one neighbour, go straight to halving.
    u32 growth = guess == 0 || guess == count - 1 ? ~0u : 1;
    for (u32 stride = 0; low < high; stride = 2 * stride | growth) {
      int skip = min(stride, u32(high - low) / 2);
      test(keys, step, upwards ? low + skip : high - 1 - skip, cut);
    }
  }
};

template <int LEVELS, class Key>
__device__ i64 descend(const Haystack<Key>& haystack, const Tree<Key>& tree, const Key* top, Cut<Key> cut) {
  u32 offset = sizeof(Key);  // of the node in bytes, which saves an instruction per level
#pragma unroll
  for (int level = 0; level < LEVELS; ++level) {
    Key key = *reinterpret_cast<const Key*>(reinterpret_cast<const char*>(top) + offset);
    offset *= 2;
    if (cut.follows(key)) offset += sizeof(Key);
  }
  int node = offset / sizeof(Key), rank = node - (1 << LEVELS), fanout = tree.fanout, spacing = tree.spacing;
  if (cut.after_all || rank == (1 << LEVELS) - 1) return haystack.size;
  if (rank == 0) return 0;

  // The neighbours are where the path last turned right, and where it last turned left.
  Bracket<Key> bracket{(rank - 1) * fanout + 1, rank * fanout, top[node >> __ffs(node)], top[node >> __ffs(~node)]};
  bracket.close_in(tree.samples, 1, cut);

  i64 last = haystack.size - 1, base = min(i64(bracket.low - 1) * spacing, last);
  bracket.low = 1, bracket.high = min(i64(spacing), last - base);
  bracket.close_in(haystack.keys + base * haystack.step, haystack.step, cut);
  return base + bracket.low;
}

template <class Key, class Needle, int LEVELS>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) search_tree(Batch<Key, Needle> batch, Tree<Key> tree) {
  __shared__ Key top[1 << LEVELS];
  i64 i = grid_thread();
  Needle next = batch[min(i, batch.size - 1)];  // always one needle ahead, to hide the wait for it
#pragma unroll 2
  for (int node = threadIdx.x; node < 1 << LEVELS; node += THREADS) top[node] = tree.top[node];
  __syncthreads();
  for (; i < batch.size; i += grid_threads()) {
    Needle needle = next;
    if (i + grid_threads() < batch.size) next = batch[i + grid_threads()];
    batch.answer(i, needle, descend<LEVELS>(batch.haystack, tree, top, batch.cut(needle)));
  }
}
