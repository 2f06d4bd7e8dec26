// From the bitmaps that the marking scan fills to each neighbourhood's list of rows.
//
// No precision can tell a row from its exact copies, but only the first k of them can be among the nearest k.
#include "search.cuh"

struct Marks {
  PackedRows packed;
  const u32* marked;   // `words` for each neighbourhood, with a bit for each packed row, in ascending order
  u32* copies;         // the same, for those that equal the anchor
  const i64* anchors;  // a row of each neighbourhood
  i64 words;
};

// A warp takes 32 words, and the grid is that many warps x neighbourhoods.
template <class X, Layout LAYOUT>
__global__ void __launch_bounds__(128) find_copies(const Marks marks) {
  const auto rows = marks.packed.rows.as<X>();
  const X* const anchor = rows.row(marks.anchors[blockIdx.y]);
  const i64 word = grid_thread(), at = blockIdx.y * marks.words + word;
  const u32 marked = word < marks.words ? marks.marked[at] : 0;
  u32 copies = 0;
  for (u32 owners = __ballot_sync(ALL_LANES, marked); owners; owners &= owners - 1) {
    const int owner = __ffs(owners) - 1;
    bool same = __shfl_sync(ALL_LANES, marked, owner) >> lane() & 1;
    const X* row = same ? rows.row(marks.packed.row_number(marks.packed.whole, (word - lane() + owner) * 32 + lane())) : anchor;
    for (int column = 0; same && column < rows.dim; column += 16)  // most rows differ at once
#pragma unroll
      for (int quad = 0; quad < 16; quad += 4) {
        const auto a = rows.template quad<LAYOUT>(anchor, column + quad), b = rows.template quad<LAYOUT>(row, column + quad);
#pragma unroll
        for (int i = 0; i < 4; ++i) same &= a.value[i] == b.value[i];
      }
    if (const u32 found = __ballot_sync(ALL_LANES, same); lane() == owner) copies = found;
  }
  if (word < marks.words) marks.copies[at] = copies;
}

struct Listing {
  i64 first_word, last_word;
  i64 kept_copies;
  i64* counts;        // written if there are no `starts`
  const i64* starts;  // of each neighbourhood in `numbers`
  i64* numbers;
};

constexpr int LIST_THREADS = WARP * WARP;

// The sum over all lower threads of the block, and then over all.
__device__ inline int2 block_sums(int value) {
  __shared__ int of_warp[WARP];
  const int within_warp = warp_inclusive_sum(value);
  __syncthreads();  // an earlier sum may still be reading
  if (lane() == WARP - 1) of_warp[threadIdx.x / WARP] = within_warp;
  __syncthreads();
  const int warps = warp_inclusive_sum(of_warp[lane()]);
  const int before = __shfl_sync(ALL_LANES, warps - of_warp[lane()], threadIdx.x / WARP);
  return {before + within_warp - value, __shfl_sync(ALL_LANES, warps, WARP - 1)};
}

// A block counts, or lists, one neighbourhood's marked rows within a span of words.
__global__ void __launch_bounds__(LIST_THREADS) list_rows(const Marks marks, const Listing listing) {
  i64 listed = 0, copies_seen = 0;
  for (i64 first = listing.first_word; first < listing.last_word; first += LIST_THREADS) {
    const i64 word = first + threadIdx.x, at = blockIdx.x * marks.words + word;
    u32 marked = word < listing.last_word ? marks.marked[at] : 0;
    u32 surplus = word < listing.last_word && marks.copies ? marks.copies[at] : 0;
    if (copies_seen < listing.kept_copies) {
      const auto [before, all] = block_sums(__popc(surplus));
      for (i64 seen = copies_seen + before; surplus && seen < listing.kept_copies; ++seen) surplus &= surplus - 1;
      copies_seen += all;
    }
    marked &= ~surplus;
    const auto [before, all] = block_sums(__popc(marked));
    if (listing.starts)
      for (i64* to = listing.numbers + listing.starts[blockIdx.x] + listed + before; marked; marked &= marked - 1)
        *to++ = marks.packed.row_number(marks.packed.whole, word * 32 + __ffs(marked) - 1);
    listed += all;
  }
  if (!listing.starts && threadIdx.x == 0) listing.counts[blockIdx.x] = listed;
}
