// Measuring rows for a query, and keeping the best.
#pragma once
#include "index.cuh"
#include "filter.cuh"
#include "ranking.cuh"

constexpr int THREADS = 128;  // of a block, unless its kernel takes a TEAM

// A row is known by its address: 32 times its page's place in the directory, plus its place in the page.
// So ties go to the lower list, and then to the earlier row.
constexpr u32 NOWHERE = ~0u;

__device__ inline i64 slot_of(const Scan& scan, u32 address) { return i64(scan.directory[address / PAGE]) * PAGE + address % PAGE; }

__device__ inline u32 address_of(const Scan& scan, i64 slot) {
  const int2 owner = scan.slots.owners[slot / PAGE];
  return (scan.first_page[owner.x] + owner.y) * PAGE + slot % PAGE;
}

// A query's score for a row, or `no_row` if there is none there that it may have. Adjacent lanes take a group's rows.
template <class Codec>
struct Measure {
  const Scan& scan;
  const Filter& filter;
  u32 number = blockIdx.x;
  Codes codes = scan.codes;
  const float* query = scan.query(number);

  __device__ __forceinline__ float operator()(u32 address, i64 fetched_to = -1) const {
    if (address == NOWHERE) return no_row();
    const i64 slot = slot_of(scan, address);
    const int2 owner = scan.slots.owners[slot / PAGE];
    const Row<Codec> row(codes, fetched_to < 0 ? slot : fetched_to, owner.x);
    const bool present = scan.slots.is_filled(owner, slot % PAGE) && !scan.hides(slot);
    const float zero = READS_ORIGIN<Codec> && scan.group >= 4 ? warmed(row.origin, codes.dim, scan.group) : 0;
    if (!present) return no_row();
    if ((filter.allow || filter.deny) && !filter.permits(number, scan.slots.id(slot))) return no_row();
    return fminf(Codec::score(row, query) + zero, infinity());
  }
};

// Where the best k go. Rows of the outputs are `width` long.
struct BestRows {
  Found* spill;  // in place of shared memory, where `capacity` entries do not fit there
  float* distances;
  i64* ids;
  i64 k, capacity, width;  // capacity is at least k + THREADS
  i64 gives_slots;         // in place of ids

  template <int TEAM = THREADS>
  __device__ TopK<Found, TEAM> collector(Found bound = Found::last()) const {
    __shared__ int offered;
    return {spill ? spill + blockIdx.x * capacity : reinterpret_cast<Found*>(dynamic_shared()), &offered, int(capacity), bound};
  }

  template <class Codec, int TEAM>
  __device__ __forceinline__ void collect(TopK<Found, TEAM>& top, const Measure<Codec>& measure, u32 address) const {
    top.make_room(TEAM, k);
    if (const float score = measure(address); !isnan(score)) top.offer(Found::of(score, address));
  }

  __device__ void report(const Scan& scan, const Found* entries, int found, i64 query = blockIdx.x, int team = THREADS) const {
    for (i64 i = threadIdx.x % team; i < width; i += team) {
      const float score = i < found ? entries[i].value() : 3.4028235e38f;
      const i64 slot = i < found ? slot_of(scan, entries[i].id) : -1;
      distances[query * width + i] = scan.codes.inner_product ? 0 - score : score;
      ids[query * width + i] = slot < 0 || gives_slots ? slot : scan.slots.id(slot);
    }
  }
};
