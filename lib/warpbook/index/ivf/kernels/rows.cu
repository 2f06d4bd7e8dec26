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

// One thread a slot: marks the rows that are dead or not permitted, and counts the others.
__global__ void __launch_bounds__(256) hide_rows(const LiveRows live, const Filter filter, bool* hidden, i64* left) {
  const i64 slot = grid_thread();
  const bool holds_row = slot < live.capacity && live.list_at(slot) >= 0;
  const bool permitted = holds_row && filter.permits(0, live.slots.id(slot));
  if (slot < live.capacity) hidden[slot] = holds_row ? !permitted : live.dead && live.dead[slot];
  if (const int count = __syncthreads_count(permitted); count && threadIdx.x == 0) claim(left, count);
}

// One thread a slot: lowers firsts[i] to the list and slot of any row whose id is wanted[i]. Those ids ascend.
__global__ void __launch_bounds__(256) locate_rows(const LiveRows live, const i64* wanted, i64 count, u64* firsts) {
  const i64 slot = grid_thread();
  const int list = slot < live.capacity ? live.list_at(slot) : -1;
  if (list < 0) return;
  const i64 id = live.slots.id(slot), place = first_not_below(wanted, count, id);
  if (place < count && wanted[place] == id) atomicMin(firsts + place, u64(list) << 32 | slot);
}

// One warp a row of `out`, which is `width` long.
template <class Codec>
__global__ void __launch_bounds__(128)
decode_rows(const Codes codes, const int2* owners, const i64* slots, i64 count, i64 width, float* __restrict__ out) {
  const i64 number = grid_thread() / WARP;
  if (number >= count) return;
  const Row<Codec> row(codes, slots[number], owners[slots[number] / PAGE].x);
#pragma unroll 4
  for (int column = lane(); column < width; column += WARP) out[number * width + column] = Codec::value(row, column);
}

// One thread for every `step`-th page: the squared length of its first row's residual.
template <class Codec>
__global__ void __launch_bounds__(32) sample_residuals(Codes codes, const int2* owners, i64 step, i64 count, float* out) {
  const i64 number = grid_thread();
  if (number >= count) return;
  codes.inner_product = false;
  const Row<Codec> row(codes, number * step * PAGE, owners[number * step].x);
  out[number] = Codec::score(row, row.origin);
}
