// Finding rows by their ids, and decoding them. Reading every id takes a few microseconds for each million, so the index
// keeps no map from ids that every change would have to update.
#include "index.cuh"
#include "filter.cuh"

struct LiveRows {
  Slots slots;
  const i64* used;  // pages
  const bool* dead;
  i64 capacity;  // slots

  // The list of the row in a slot, or -1 if there is none.
  __device__ int list_at(i64 slot) const {
    if (slot / PAGE >= *used || (dead && dead[slot])) return -1;
    const int2 owner = slots.owners[slot / PAGE];
    return slots.is_filled(owner, slot % PAGE) ? owner.x : -1;
  }
};

// Marks the rows that are dead or not permitted. Each block counts its others in `left`, which the host reads.
__global__ void __launch_bounds__(1024) hide_rows(const LiveRows live, const Filter filter, bool* hidden, i64* left) {
  i64 count = 0;
  for (i64 slot = grid_thread(); slot < live.capacity; slot += grid_threads()) {
    const bool holds_row = live.list_at(slot) >= 0, permitted = holds_row && filter.permits(0, live.slots.id(slot));
    hidden[slot] = holds_row ? !permitted : live.dead && live.dead[slot];
    count += permitted;
  }
  count = block_reduce<1024>(count, Sum());
  if (threadIdx.x == 0) left[blockIdx.x] = count;
}

// One thread a slot: lowers firsts[i] to the list and slot of any row whose id is wanted[i]. Those ids ascend.
__global__ void __launch_bounds__(256) locate_rows(const LiveRows live, const i64* wanted, i64 count, u64* firsts) {
  const i64 slot = grid_thread();
  const int list = slot < live.capacity ? live.list_at(slot) : -1;
  if (list < 0) return;
  const i64 id = live.slots.id(slot), place = first_not_below(wanted, count, id);
  if (place < count && wanted[place] == id) atomicMin(firsts + place, u64(list) << 32 | slot);
}

struct FetchedRows {
  const u8* source;    // rows of `row_bytes`, a body and then any tail, which may lie in the host's pinned memory
  const u32* numbers;  // by slot: which of those it has. If null, `slots` are their numbers.
  const i64* slots;    // [count], of which -1 is none
  u64* requests;       // [count] in ascending order, or null
  u8* pages;           // of `pieces` pieces of 16 bytes
  u8* tails;
  u32* places;  // [count], or null: where in the pool each row goes
  i64 count, row_bytes, body_bytes, pieces;

  static constexpr u32 NONE = ~0u;

  // The number of a row, and below it the place in `slots` that asks for it.
  __device__ u64 request(i64 place) const {
    const i64 slot = slots[place];
    return u64(slot < 0 ? NONE : numbers ? numbers[slot] : u32(slot)) << 32 | place;
  }
};

__global__ void __launch_bounds__(256) list_requests(const FetchedRows rows) {
  if (const i64 place = grid_thread(); place < rows.count) rows.requests[place] = rows.request(place);
}

// One warp a row, so that its reads cross the bus as few long ones. A row goes to the slot of a new pool that is its
// place in `slots`. With `requests`, rows are read in order, and only for the first place that asks for them.
template <class Unit>
__device__ void fetch_row(const FetchedRows& rows, i64 turn) {
  constexpr int PIECE = sizeof(uint4), LOAD = WARP * sizeof(Unit), BATCH = 8;  // loads in flight
  const u64 request = rows.requests ? rows.requests[turn] : rows.request(turn);
  const u32 number = request >> 32, place = request;
  if (number == rows.NONE) return;
  const bool repeats = rows.requests && turn && rows.requests[turn - 1] >> 32 == number;
  if (rows.places && lane() == 0)
    rows.places[place] = repeats ? rows.requests[first_not_below(rows.requests, turn, u64(number) << 32)] : place;
  if (repeats) return;

  const u8* from = rows.source + number * rows.row_bytes;
  u8* const body = rows.pages + (place / PAGE * rows.pieces * PAGE + place % PAGE) * PIECE;
  const auto in_body = [&](i64 at) { return body + at / PIECE * PAGE * PIECE + at % PIECE; };
  const auto in_row = [&](i64 at) { return 0 <= at && at < rows.row_bytes; };
  if (const i64 at = rows.body_bytes + lane(); at < rows.pieces * PIECE) *in_body(at) = 0;
  // A warp's loads are aligned, or each would cross the bus as two.
  for (i64 first = lane() * sizeof(Unit) - reinterpret_cast<u64>(from) % LOAD; first < rows.row_bytes; first += BATCH * LOAD) {
    Unit loaded[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (const i64 at = first + i * LOAD; in_row(at)) loaded[i] = *reinterpret_cast<const Unit*>(from + at);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const i64 at = first + i * LOAD;
      u8* const to = at < rows.body_bytes ? in_body(at) : rows.tails + 4 * i64(place) + at - rows.body_bytes;
      if (in_row(at)) *reinterpret_cast<Unit*>(to) = loaded[i];
    }
  }
}

template <class Unit>
__global__ void __launch_bounds__(128) fetch_rows(const FetchedRows rows) {
  for (i64 turn = grid_thread() / WARP; turn < rows.count; turn += grid_threads() / WARP) fetch_row<Unit>(rows, turn);
}

// One thread a value of `out`, whose rows end in zeros. The others may lie in the host's pinned memory.
__global__ void __launch_bounds__(128) pad_rows(const float* rows, i64 count, i64 dim, i64 width, float* __restrict__ out) {
  const i64 row = grid_thread() / width, column = grid_thread() % width;
  if (row < count) out[grid_thread()] = column < dim ? rows[row * dim + column] : 0;
}

// One warp a row of `out`, which is `width` long. If the rows `are_fetched`, the codes hold just them, in order.
template <class Codec>
__global__ void __launch_bounds__(128)
decode_rows(const Codes codes, const int2* owners, const i64* slots, i64 count, i64 width, float* __restrict__ out,
            bool are_fetched) {
  const i64 number = grid_thread() / WARP;
  if (number >= count) return;
  const Row<Codec> row(codes, are_fetched ? number : slots[number], owners[slots[number] / PAGE].x);
#pragma unroll 4
  for (int column = lane(); column < width; column += WARP) out[number * width + column] = Codec::value(row, column);
}

// One warp for every `step`-th page: the squared length of its first row's residual, and the largest value in that.
template <class Codec>
__global__ void __launch_bounds__(128) sample_residuals(const Codes codes, const int2* owners, i64 step, i64 count, float2* out) {
  const i64 number = grid_thread() / WARP;
  if (number >= count) return;
  const Row<Codec> row(codes, number * step * PAGE, owners[number * step].x);
  float square = 0, peak = 0;
  for (int column = lane(); column < codes.dim; column += WARP) {
    const float residual = Codec::value(row, column) - row.origin[column];
    square += residual * residual, peak = fmaxf(peak, fabsf(residual));
  }
  square = warp_reduce(square, Sum()), peak = warp_reduce(peak, Max());
  if (lane() == 0) out[number] = {square, peak};
}
