// The lists as kernels see them, and one search of them. structs.py fills these in.
//
// A search goes: probes.cu picks each query's lists; visits.cu lays out where their bounds go; direct.cu or multiply.cu
// scans them, which gives a lower bound on the scores of each group of rows; and select.cu measures the rows that those
// bounds cannot rule out. For a second round, widening.cu takes the place of the first two.
// A score is a squared distance or a negated similarity, so lower is always better.
#pragma once
#include "../../codecs/kernels/codecs.cuh"

__device__ inline i64 pages_for(i64 rows) { return ceil_div<i64>(rows, PAGE); }

// Claims `count` units of whatever `used` counts, and returns the first.
__device__ inline i64 claim(i64* used, i64 count) { return atomicAdd(reinterpret_cast<u64*>(used), u64(count)); }

// Which slots hold rows, and whose.
struct Slots {
  const void* ids;     // [pages][PAGE], null where a kernel is to give slots instead
  const int2* owners;  // [pages]: the list, and the page's number within it
  const i64* sizes;    // [nlist]
  i64 id_bytes;

  __device__ i64 id(i64 slot) const {
    return !ids ? slot : id_bytes == 4 ? static_cast<const int*>(ids)[slot] : static_cast<const i64*>(ids)[slot];
  }
  __device__ bool is_filled(int2 owner, int place) const { return i64(owner.y) * PAGE + place < sizes[owner.x]; }
};

struct Totals {
  i64 pages, tasks, visits;
};

// As `levels_of` in stopping.py gives them.
struct alignas(16) Levels { float nearest, last, mean, most; };

constexpr int NOT_FINITE = -1;  // in place of the probes that a query wants, where its distance from a centre is not

// A *visit* is one query probing one list. Without `probes`, every query visits list 0: that is how centres are scanned.
struct Scan {
  Codes codes;
  Slots slots;
  const int* directory;   // the pages in use, list after list
  const i64* first_page;  // [nlist + 1]: where each list starts in the directory
  const bool* hidden;     // by slot, or null: rows that are dead or filtered out
  const float* queries;   // [count][dim]
  const int* probes;      // [count][nprobe]
  u32* starts;            // [count][nprobe + 1]: where each visit's bounds begin, in pages, and where the last one's end
  float* bounds;          // the least of each `group` consecutive rows
  i64 count, nprobe, group;

  __device__ int pages_in(i64 list) const { return first_page[list + 1] - first_page[list]; }
  __device__ int list_of(i64 visit) const { return probes ? probes[visit] : 0; }
  __device__ u32 start_of(i64 query, i64 visit) const { return probes ? starts[visit + query] : query * pages_in(0); }
  __device__ const float* query(i64 number) const { return queries + number * codes.dim; }
  __device__ bool hides(i64 slot) const { return hidden && hidden[slot]; }
  __device__ i64 slot_at(i64 list, i64 position) const {
    return i64(directory[first_page[list] + position / PAGE]) * PAGE + position % PAGE;
  }
};

// What a scan with a limit keeps: the groups of rows whose bound is within it, in no order.
struct Candidates {
  const float* centre_bounds;  // [count][centres], as the scan of the centres left them
  const u16* visitors;         // by place
  int* counts;                 // [count]. One goes on rising when there is no more room.
  float* bounds;               // [count][capacity]
  u32* addresses;              // beside `bounds`: of each group's first row
  i64 centres, capacity;
};

// The bound of a group that holds no row. It fails every comparison, and `fminf` passes over it.
__device__ inline float no_row() { return __int_as_float(0x7fffffff); }

template <class Codec> constexpr bool READS_ORIGIN = true;
template <> constexpr bool READS_ORIGIN<Float32> = false;

// A score reads the query and the origin a few values at a time, and each read that missed L1 would wait alone. So the
// `team` of lanes that share such a vector first ask for all of it. It gives zero for finite values, to add to the score.
__device__ __forceinline__ float warmed(const float* vector, int dim, int team) {
  constexpr int SECTOR = 8;
  float zero = 0;
  for_each_loaded<6>(vector, (threadIdx.x & team - 1) * SECTOR, dim, team * SECTOR, [&](u32, float value) { zero = fmaf(0.f, value, zero); });
  return zero;
}

// A warp scores one page of a list, for a query. A lane that has no row there gets `no_row`.
template <class Codec>
__device__ __forceinline__ float score_in_page(const Scan& scan, i64 query, i64 list, i64 position) {
  const i64 slot = scan.slot_at(list, position);
  if (lane() == 0 && !scan.hidden) prefetch_page(scan.codes, slot / PAGE);
  const bool present = position < scan.slots.sizes[list] && !scan.hides(slot);
  float zero = warmed(scan.query(query), scan.codes.dim, WARP);
  if constexpr (READS_ORIGIN<Codec>) zero += warmed(scan.codes.origin(list), scan.codes.dim, WARP);
  return present ? fminf(Codec::score(Row<Codec>(scan.codes, slot, list), scan.query(query)) + zero, infinity()) : no_row();
}

// Writes the least score of every group. A warp calls it for the rows of one page.
__device__ inline void write_bound(const Scan& scan, float* bounds, i64 position, bool present, float score) {
  float least = present ? fminf(score, infinity()) : no_row();
  for (int step = 1; step < scan.group; step *= 2) least = fminf(least, __shfl_xor_sync(ALL_LANES, least, step));
  if ((position & scan.group - 1) == 0) bounds[position >> __ffs(scan.group) - 1] = least;
}

// The place of the first of these ascending values that is not below `value`, or `count`.
template <class T>
__device__ i64 first_not_below(const T* values, i64 count, T value) {
  i64 first = 0;
  for (i64 left = count; left > 1; left -= left / 2)
    if (values[first + left / 2 - 1] < value) first += left / 2;
  return first + (count > 0 && values[first] < value);
}
