// What gpu.py tells the kernel.
#pragma once
#include "common.cuh"

struct Table {
  const u8* data;
  i64 rows, row_stride;
  i64 columns, code_bytes;
  i64 first_column;  // in the output
  i32 code_start;    // If it is not 0, the scale and bias lie before the codes, and otherwise after them.
  i32 bits, scale_bytes;
  i32 log_lanes;  // A team of this many lanes takes one span of a row,
  u32 spans;      // and this many spans cover it.
};

// An int32 or int64 as it was loaded. Widening it only when it is used lets other loads start meanwhile.
struct RawIndex {
  i32 low, high;

  static __device__ RawIndex load(const void* array, bool wide, i64 index) {
    const i32* words = static_cast<const i32*>(array) + (index << wide);
    return {__ldg(words), __ldg(words + wide)};
  }

  __device__ i64 value(bool wide) const { return wide ? i64(u64(u32(high)) << 32 | u32(low)) : low; }
};

struct Bags {
  const void* ids;
  const void* offsets;   // If null, every bag has `length` ids.
  const float* weights;  // or null
  i64 id_count, offset_count, length;
  i64 per_table, count;  // of bags
  i64 padding_id;
  bool has_padding, wide_ids, wide_offsets;

  // Where a bag begins, as the caller gave it. It ends where the next would begin.
  __device__ i64 offset(i64 bag) const {
    if (!offsets) return bag * length;
    const i64 given = RawIndex::load(offsets, wide_offsets, min(bag, offset_count - 1)).value(wide_offsets);
    return bag < offset_count ? given : id_count;
  }
};

// A long bag is cut into pieces, each with a warp of its own. There is a slot for every 2^log_size ids and every span.
struct Pieces {
  u64* arrivals;    // A counter for each slot. They are not cleared: one that lacks this launch's tag counts as zero.
  float* partials;  // `partial_size` for each slot
  u64 tag;
  u32 blocks, first_block;  // those for pieces start no earlier, unless no others are left
  u32 most_spans, partial_size;
  i32 log_size;
};

enum Mode { SUM, MEAN, MAXIMUM };

template <class Out>
struct Pooling {
  Table table;          // the only one, or else
  const Table* tables;  // several
  const u32* earlier_warps;  // for each table, the least that 32 bags of all earlier tables take
  const uint2* set_warps;    // for each of those that all tables take: its table, and its number there
  const u8* modes;      // for each table; if null, all have `mode`
  Bags bags;
  Pieces pieces;
  Out* out;
  i64 out_row_stride, out_column_stride;
  bool* failed;  // If not null, it is set on meeting a bad id, offset or row.
  u32 table_count;
  u32 warps_per_set;  // how many `set_warps` there are, or 0 if the tables get warps for their ids too
  i32 mode;
  i32 log_rounds, log_ids_per_warp, log_teams;  // plan.py explains them
};
