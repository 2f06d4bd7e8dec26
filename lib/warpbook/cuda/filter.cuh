// Whether `allow=` and `deny=` let a query have an id. search/filters.py fills these.
#pragma once
#include "common.cuh"

__device__ inline bool is_marked(const void* bits, i64 id) { return static_cast<const u8*>(bits)[id >> 3] >> (id & 7) & 1; }

// An IdSet on the card.
struct IdSet {
  const i64* ids;  // ascending; or, if `count` is negative, a bit for each id that may be asked about
  i64 count;

  __device__ bool holds(i64 id) const {
    if (count < 0) return is_marked(ids, id);
    i64 first = 0;
    for (i64 left = count; left > 1; left -= left / 2)
      if (ids[first + left / 2] <= id) first += left / 2;
    return count > 0 && ids[first] == id;
  }
};

struct Filter {
  const IdSet* allow;  // null where the caller gave none
  const IdSet* deny;
  i64 allow_step, deny_step;  // 1 for a set to each query, or 0 for one that they share
  const u8* marks;            // a bit for each id, in place of a shared `allow`; or null

  __device__ bool permits(i64 query, i64 id) const {
    if (marks && !is_marked(marks, id)) return false;
    return (!allow || allow[query * allow_step].holds(id)) && !(deny && deny[query * deny_step].holds(id));
  }
};
