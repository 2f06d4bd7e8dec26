// Many needles in a large haystack: narrow each one down in cache, so that it costs one or two trips to memory.
// docs/internals/lower_bound.md draws its levels: the top, the cells and the samples.
//
// The top and the samples start with the first key and are padded with the last, so a cut that lies inside the
// haystack's range always has a known key on either side.
#include "batch.cuh"
#include "heap.cuh"

constexpr int THREADS = 512;
constexpr int BLOCKS_PER_SM = ARCH == 75 ? 2 : 3;  // Turing has 1,024 threads, and four would leave too few registers
constexpr int BUILD_THREADS = 256;                 // so that a large card builds all spans at once
constexpr int LEVELS = 10;                         // a deeper top takes more instructions than it saves
constexpr int NODES = 1 << LEVELS, SPANS = NODES - 2;
constexpr int MAX_FANOUT = 4096;
constexpr int BURST_BYTES = 64;  // what one trip to memory brings into L2
constexpr int MAX_DEVIATION = 2;  // places by which rounding can move evenly spaced keys off their line
constexpr int SMOOTH_LANES = 27;  // of 32 samples, about 30 lie near their line for random keys, and 16 for bursts
// A scattered needle holds several lines of L1 while it is searched, and with more at once they evict each other's.
constexpr int THREADS_IF_SCATTERED = 320;

template <class Key>
struct alignas(16) Top {
  Key nodes[NODES];
  u8 strides[NODES];  // by span: it keeps every so many of its samples, or with 0 none
};

// A guide's memory holds the top, then the samples, then the cells.
template <class Key>
struct Tree {
  Top<Key>* top;
  Key* samples;
  u16* cells;  // for each span, fanout + 1 times: the first of its samples that lies in this cell or beyond

  __device__ explicit Tree(Guide guide)
      : top(static_cast<Top<Key>*>(guide.memory)),
        samples(reinterpret_cast<Key*>(top + 1)),
        cells(reinterpret_cast<u16*>(samples + SPANS * (guide.fanout + 1))) {}

  __device__ static constexpr i64 bytes(int fanout) {
    return sizeof(Top<Key>) + SPANS * (fanout + 1) * (sizeof(Key) + sizeof(u16));
  }
};

__device__ inline int cell_at(float fraction, int fanout) { return min(int(fraction * fanout), fanout - 1); }
__device__ inline int kept_of(int fanout, int stride) { return stride == 1 ? fanout : (fanout + 1) / 2; }

// Whether the samples in between could be guessed from their neighbours, to within twice the spread of random keys.
template <class Keys>
__device__ bool is_smooth(const Keys& haystack, i64 base, int length) {
  const int spacing = haystack.guide.spacing, first = haystack.guide.fanout / 2 * lane() / WARP * 2;
  const auto sample = [&](int j) { return haystack[base + min(i64(first + j) * spacing, i64(length))]; };
  const float error = abs(fraction_of(sample(0), sample(2), sample(1)) - 0.5f);
  return __popc(__ballot_sync(ALL_LANES, error <= rsqrtf(2.f * spacing))) >= SMOOTH_LANES;
}

// One block for each span.
template <class Keys>
__global__ void __launch_bounds__(BUILD_THREADS) build_tree(Keys haystack) {
  using Key = typename Keys::Key;
  __shared__ u16 cell_of[MAX_FANOUT];
  const Tree<Key> tree(haystack.guide);
  const int span = blockIdx.x, fanout = haystack.guide.fanout, spacing = haystack.guide.spacing;
  const i64 last = haystack.size - 1, base = min(i64(span) * fanout * spacing, last);
  const int length = min(i64(fanout) * spacing, last - base);

  // Each lane compares one key with the line. They are unevenly spaced, so that a periodic pattern cannot pass.
  const int place = length * (lane() + float(lane() * lane() % 31) / 31) / WARP;
  const Key below = haystack[base], above = haystack[base + length], tried = haystack[base + min(place, length)];
  const bool is_even = __all_sync(ALL_LANES, abs(fraction_of(below, above, tried) * length - place) <= MAX_DEVIATION);
  const int stride = is_even || compare(below, above) == 0 ? 0 : 1 + is_smooth(haystack, base, length);
  if (threadIdx.x == 0) {
    tree.top->nodes[node_of(span, LEVELS)] = below;
    tree.top->strides[span] = stride;
    if (span == SPANS - 1) {
      tree.top->nodes[node_of(SPANS, LEVELS)] = tree.top->nodes[0] = above;
      tree.top->strides[SPANS] = tree.top->strides[SPANS + 1] = 0;
    }
  }
  if (stride == 0) return;

  Key* samples = tree.samples + span * (fanout + 1);
  const int kept = kept_of(fanout, stride);
#pragma unroll 4
  for (int j = threadIdx.x; j <= kept; j += BUILD_THREADS) {
    Key key = samples[j] = haystack[base + min(j * stride * spacing, length)];
    if (j < kept) cell_of[j] = cell_at(fraction_of(below, above, key), kept);
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell <= kept; cell += BUILD_THREADS) {
    int low = 1, high = kept;
    while (low < high) {
      int middle = (low + high) / 2;
      if (cell_of[middle] < cell) low = middle + 1;
      else high = middle;
    }
    tree.cells[span * (fanout + 1) + cell] = low;
  }
}

// The keys before `low` precede the cut, and those from `high` on do not.
struct Bracket {
  int low, high;

  __device__ bool is_open() const { return low < high; }

  // Moves one end to position `at`.
  __device__ bool narrow(int at, bool precedes) {
    if (precedes) low = at + 1;
    else high = at;
    return precedes;
  }
};

// How many of a span's samples precede the cut. `fraction_of` keeps the order, so only the cut's own cell is in doubt.
template <class Key>
__device__ int count_samples(const Key* samples, const u16* cell, Cut<Key> cut) {
  Bracket bracket{cell[0], cell[1]};
  auto test = [&](int at) { return bracket.narrow(at, cut.follows(samples[at])); };
  // A crowded cell is mostly one long run of equal keys, and the cut then lies at one of its ends.
  if (bracket.high - bracket.low > 8 && test(bracket.low)) test(bracket.high - 1);
  while (bracket.is_open()) test((bracket.low + bracket.high) / 2);
  return bracket.low;
}

// The cut lies between the keys at `base` and `base + length`, at about `fraction` of the way. Counts the keys before
// it. The search tries that guess, its neighbour, the end of the burst that memory has already sent, and then doubling
// numbers of bursts, until that becomes a binary search.
template <class Keys, class Key>
__device__ i64 gallop(const Keys& haystack, i64 base, int length, float fraction, Cut<Key> cut) {
  constexpr int BURST = BURST_BYTES / sizeof(Key);
  Bracket bracket{1, length};
  if (!bracket.is_open()) return base + length;
  auto test = [&](int at) { return bracket.narrow(at, cut.follows(haystack[base + at])); };

  const int guess = min(max(int(fraction * length + 0.5f), 1), length - 1);
  const bool upwards = test(guess);
  auto step = [&](int skip) { test(upwards ? bracket.low + skip : bracket.high - 1 - skip); };
  if (bracket.is_open()) step(0);
  const int rest_of_burst = (upwards ? -bracket.low : bracket.high) & (BURST - 1);
  if (rest_of_burst && rest_of_burst < bracket.high - bracket.low) step(rest_of_burst - 1);
  for (u32 stride = BURST - 1; bracket.is_open(); stride = 2 * stride + 1) {
    step(min(stride, u32(bracket.high - bracket.low) / 2));
  }
  return base + bracket.low;
}

template <class Keys, class Key>
__device__ i64 count_preceding(const Keys& haystack, const Top<Key>& top, Cut<Key> cut) {
  u32 leaves[1];
  descend(top.nodes, LEVELS, {cut}, leaves);
  const int leaf = leaves[0], span = leaf - NODES - 1;
  if (cut.after_all || span == SPANS) return haystack.size;
  if (span < 0) return 0;

  // The span's ends are where the path last turned right, and where it last turned left.
  float fraction = fraction_of(top.nodes[leaf >> __ffs(leaf)], top.nodes[leaf >> __ffs(~leaf)], cut);
  const int fanout = haystack.guide.fanout, spacing = haystack.guide.spacing;
  int sample = span * fanout, length = fanout * spacing;
  if (const int stride = top.strides[span]) {
    const Tree<Key> tree(haystack.guide);
    const Key* samples = tree.samples + span * (fanout + 1);
    const u16* cell = tree.cells + span * (fanout + 1) + cell_at(fraction, kept_of(fanout, stride));
    const int count = count_samples(samples, cell, cut);
    fraction = fraction_of(samples[count - 1], samples[count], cut);
    sample += (count - 1) * stride, length = spacing * stride;
  }
  const i64 last = haystack.size - 1, base = min(i64(sample) * spacing, last);
  return gallop(haystack, base, min(i64(length), last - base), fraction, cut);
}

// Judged by a pair of neighbours for each lane, and so alike in every warp.
template <class Keys, class Needle>
__device__ bool seem_sorted(const Batch<Keys, Needle>& batch) {
  const i64 i = (batch.size - 1) / WARP * lane();
  const int order = compare(batch[i], batch[min(i + 1, batch.size - 1)]);
  return __all_sync(ALL_LANES, order <= 0) || __all_sync(ALL_LANES, order >= 0);
}

template <class Keys, class Needle>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) search_tree(Batch<Keys, Needle> batch) {
  __shared__ Top<typename Keys::Key> top;
  const bool is_crowded = batch.size > 2 * grid_threads() && !seem_sorted(batch);
  const int threads = is_crowded ? THREADS_IF_SCATTERED : THREADS, stride = gridDim.x * threads;
  i64 i = blockIdx.x * threads + threadIdx.x;
  Needle next = batch[min(i, batch.size - 1)];  // always one needle ahead, to hide the wait for it
  for (int word = threadIdx.x; word < sizeof top / sizeof(uint4); word += THREADS) {
    reinterpret_cast<uint4*>(&top)[word] = static_cast<const uint4*>(batch.haystack.guide.memory)[word];
  }
  __syncthreads();
  if (threadIdx.x >= threads) return;
  for (; i < batch.size; i += stride) {
    Needle needle = next;
    if (i + stride < batch.size) next = batch[i + stride];
    batch.answer(i, needle, batch.haystack, count_preceding(batch.haystack, top, batch.cut(needle)));
  }
}
