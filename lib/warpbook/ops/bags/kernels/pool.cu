// Pooled lookups in one launch, whatever the tables and however ragged the bags.
// Most warps pool a few short bags each; the others look for pieces of long ones. See docs/internals/bags.md.
#include "rows.cuh"

constexpr int THREADS = 64;  // A block holds its registers until its last warp ends, so it is small.
// Warps mostly wait for memory, so a few spilt registers cost less than fewer warps. Tables of mixed bits would spill
// more, and so would unaligned rows.
template <int BITS, int ALIGNMENT> constexpr int BLOCKS_PER_SM = ALIGNMENT == 1 ? (BITS ? 10 : 8) : BITS ? 16 : 12;
constexpr int LOG_WARP = 5;
constexpr int ROUND_STEPS = 16;  // A round's start and end cost about as much as this many ids do for each team.
constexpr int PREFETCHING_BLOCKS = 256;
constexpr int FAN_IN = 16;  // pieces joined at a time: a million ids take three levels

// What a warp pools: one piece of a long bag, or up to 32 bags. It takes those in rounds, with a bag for each group.
struct Task {
  i64 bag;  // the first, numbered within its table
  int bag_count, log_teams;
  u32 table, span;
  Mode mode;
  u32 first_slot, piece, pieces;  // 0, unless it is a piece
  i64 begin;                      // Lane i holds the ids of bag i,
  int length;                     // with the length −1 if it is not this warp's to write.
};

// A bag's ids, kept inside the array whatever the offsets say.
struct Extent {
  i64 begin, length;
  bool is_valid;

  __device__ Extent(const Bags& bags, i64 bag) {
    const i64 first = bags.offset(bag), end = bags.offset(bag + 1);
    is_valid = 0 <= first && first <= end && end <= bags.id_count && (bag > 0 || first == 0);
    begin = min(max(first, 0ll), bags.id_count);
    length = min(max(end, begin), bags.id_count) - begin;
  }

  __device__ bool is_long(const Pieces& pieces) const { return length > 1ll << pieces.log_size; }
};

// The last of `count` sorted items that starts at or before `position`. Each step tries 32 of them at once.
template <class Count, class Start>
__device__ Count last_before(i64 position, Count count, Start start_of) {
  Count first = 0;
  while (count > 1) {
    const Count step = ceil_div<Count>(count, WARP), tried = lane() * step;
    const u32 early = __ballot_sync(ALL_LANES, (start_of(first + min(tried, count - 1)) <= position) & (tried < count));
    const Count skipped = max(__popc(early) - 1, 0) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
}

// How many warps of this launch have come here before. The first finds whatever the memory held, and puts in the tag.
__device__ u32 arrive(u64* counter, u64 tag) {
  const u64 seen = __ldcg(counter);
  if (seen / 256 != tag / 256) atomicCAS(counter, seen, tag);
  return atomicAdd(counter, 1ull) % 256;
}

// The last warp to reach a node of the tree joins its children and climbs on. Returns whether this one got to the top.
template <class Pool>
__device__ bool join_pieces(const Pieces& pieces, const Task& task, Group group, Totals<Pool>& totals) {
  const auto slot = [&](u32 piece) { return u64(task.first_slot + piece) * pieces.most_spans + task.span; };
  const auto partial = [&](u32 piece) { return pieces.partials + slot(piece) * pieces.partial_size + group.lane; };
  u32 piece = task.piece;
#pragma unroll 1
  for (u32 apart = 1; apart < task.pieces; apart *= FAN_IN) {
    const u32 first = piece & ~(apart * FAN_IN - 1), children = min(ceil_div(task.pieces - first, apart), u32(FAN_IN));
    if (children > 1) {
      if (group.team == 0) {
#pragma unroll
        for (int i = 0; i < VALUES; i++) partial(piece)[i * group.lanes] = totals.value[i];
        partial(piece)[VALUES * group.lanes] = group.lane == 0 ? totals.common : 0;
        partial(piece)[(VALUES + 1) * group.lanes] = group.lane == 0 ? totals.count : 0;
      }
      __threadfence();
      __syncwarp();
      // No other node of any level has the same second child, so that one's counter serves.
      const u32 earlier = lane() == 0 ? arrive(pieces.arrivals + slot(first + apart), pieces.tag) : 0;
      if (__shfl_sync(ALL_LANES, earlier, 0) != children - 1) return false;
      __threadfence();

      totals = {};
#pragma unroll 1
      for (u32 child = group.team; child < children; child += group.teams) {
        const float* from = partial(first + child * apart);
#pragma unroll
        for (int i = 0; i < VALUES; i++) totals.value[i] = Pool::join(totals.value[i], __ldcg(from + i * group.lanes));
        totals.common += __ldcg(from + VALUES * group.lanes);
        totals.count += __ldcg(from + (VALUES + 1) * group.lanes);
      }
      totals.join_teams(group, WARP);
    }
    piece = first;
  }
  return true;
}

// The results are marked as the first to leave the cache, so that popular rows stay there.
template <class Out>
__device__ void store(Out* to, Quad<Out> values) {
  if constexpr (sizeof(Out) == 4) __stcs(reinterpret_cast<uint4*>(to), reinterpret_cast<uint4&>(values));
  else __stcs(reinterpret_cast<uint2*>(to), reinterpret_cast<uint2&>(values));
}

// Where a task's results go.
template <class Out>
struct Target {
  Out* first_row;
  int width;
  bool takes_quads;  // whether four columns can be stored at once

  __device__ Target(const Pooling<Out>& call, const Table& table, const Task& task) {
    const i64 span_start = i64(task.span) * (VALUES * WARP);
    first_row = call.out + task.bag * call.out_row_stride + (table.first_column + span_start) * call.out_column_stride;
    width = min(table.columns - span_start, i64(VALUES * WARP));
    takes_quads = call.out_column_stride == 1 && (width | call.out_row_stride | u64(first_row) / sizeof(Out)) % 4 == 0;
  }
};

// Writes bag `number` of the task. A lane holds its columns in runs of RUN neighbours. The whole warp must call it.
template <int RUN, class Pool, class Out>
__device__ void write_bag(const Pooling<Out>& call, Target<Out> target, const Task& task, int number, bool writes,
                          Group group, Totals<Pool>& totals) {
  const float factor = task.mode == MEAN ? __frcp_rn(max(totals.count, 1.0f)) : 1;
  float* value = totals.value;
#pragma unroll
  for (int i = 0; i < VALUES; i++)
    value[i] = Pool::IS_LINEAR ? fmaf(value[i], factor, totals.common * factor) : totals.count > 0 ? value[i] : 0;

  // A store of half a 32-byte sector costs as much as a whole one. So two lanes trade halves of their eight floats.
  const bool trades = RUN > 4 && sizeof(Out) == 4 && group.lanes > 1, odd = group.lane % 2;
  if (trades) {
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      if (i % 8 >= 4) continue;
      const float received = __shfl_xor_sync(ALL_LANES, odd ? value[i] : value[i + 4], 1);
      value[i] = odd ? received : value[i], value[i + 4] = odd ? value[i + 4] : received;
    }
  }
  const int first = trades ? (group.lane - odd) * RUN + 4 * odd : group.lane * RUN, second_four = trades ? RUN : 4;
  const auto column = [&](int i) {
    return first + i / RUN * group.lanes * RUN + i % RUN / 8 * 8 + i % RUN / 4 % 2 * second_four + i % 4;
  };

  const int end = writes && group.team == 0 ? target.width : 0;
  Out* out = target.first_row + number * call.out_row_stride;
  if (target.takes_quads) {
#pragma unroll
    for (int i = 0; i < VALUES; i += 4)
      if (column(i) < end)
        store(out + column(i), {value[i], value[i + 1], value[i + 2], value[i + 3]});
  } else {
#pragma unroll 1  // Unrolled, it would keep 16 offsets in registers from round to round.
    for (int i = 0; i < VALUES; i += 4) {
      for (int j = 0; j < 4; j++)
        if (column(i) + j < end) out[(column(i) + j) * call.out_column_stride] = Out(value[j]);
      for (int j = 4; j < VALUES; j++) value[j - 4] = value[j];
    }
  }
}

// Bags of at most one id need no totals. Lane i finds the row of bag i, and then the lanes take the results' quads in order.
template <int BITS, class Pool, class Out>
__device__ void copy_rows(const Pooling<Out>& call, const Table& table, const Task& task, Target<Out> target) {
  constexpr int STEPS = WORDS_IN_FLIGHT / Load<BITS, 4>::WORDS;
  RawIndex id = {};
  if (task.length > 0) id = RawIndex::load(call.bags.ids, call.bags.wide_ids, task.begin);
  Row<BITS, 4, Pool> own(call.bags, table, task.span, id, task.length > 0);

  const int log_quads = table.log_lanes + 2, quads = task.bag_count << log_quads;
  const auto column_of = [&](int quad) { return 4 * (quad & (1 << log_quads) - 1); };
#pragma unroll 1
  for (int first = 0; first < quads; first += STEPS * WARP) {
    Load<BITS, 4> codes[STEPS];
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step % 4 == 0 && step > 0 && first + step * WARP >= quads) break;
      const int quad = first + step * WARP + lane();
      const u32 byte = u32(min(column_of(quad), target.width - 4)) * BITS / 8;
      codes[step].start_from(__shfl_sync(ALL_LANES, u64(own.codes), quad >> log_quads), byte / 4 * 4, byte + 7, true);
    }
    if (first == 0) own.read_scale(call.bags, table, task.span, task.begin, call.failed);
    if (!own.counts) own.base = 0;
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
      if (step > 0 && first + step * WARP >= quads) break;
      const int quad = first + step * WARP + lane(), number = quad >> log_quads, column = column_of(quad);
      const float scale = __shfl_sync(ALL_LANES, own.scale, number), base = __shfl_sync(ALL_LANES, own.base, number);
      const float origin = __shfl_sync(ALL_LANES, own.origin, number);
      codes[step].words[0] >>= column * BITS & 31;
      Quad<Out> values;
#pragma unroll
      for (int i = 0; i < 4; i++) values[i] = fmaf(codes[step].code(i, 0, origin), scale, base);
      Out* out = target.first_row + number * call.out_row_stride + column;
      if (quad < quads && column < target.width) store(out, values);
    }
  }
}

template <int BITS, int ALIGNMENT, class Pool, class Out>
__device__ void run_task(const Pooling<Out>& call, const Table& table, const Task& task) {
  constexpr int RUN = Load<BITS, ALIGNMENT>::CODES;
  const Target<Out> target(call, table, task);
  if constexpr (ALIGNMENT > 1)
    if (target.takes_quads && __all_sync(ALL_LANES, lane() >= task.bag_count || u32(task.length) <= 1))
      return copy_rows<BITS, Pool>(call, table, task, target);
  const Group group(table.log_lanes, task.log_teams);
  const int log_size = table.log_lanes + task.log_teams;
#pragma unroll 1
  for (int first = 0; first < task.bag_count; first += WARP >> log_size) {
    const int number = first + (lane() >> log_size), length = __shfl_sync(ALL_LANES, task.length, number);
    const i64 begin = __shfl_sync(ALL_LANES, task.begin, number);
    auto totals = pool_rows<BITS, ALIGNMENT, Pool>(call.bags, table, group, task.span, begin, length, call.failed);
    // A piece leaves by a way of its own. Otherwise the compiler doubts that lanes are together in the next round.
    if (task.pieces) {
      if (join_pieces(call.pieces, task, group, totals)) write_bag<RUN>(call, target, task, 0, true, group, totals);
      return;
    }
    write_bag<RUN>(call, target, task, number, length >= 0, group, totals);
  }
}

template <bool SEVERAL, class Out>
__device__ const Table& table_of(const Pooling<Out>& call, u32 number) {
  if constexpr (SEVERAL) return call.tables[number];
  else return call.table;
}

// Finds the piece, if there is one, that belongs in a slot.
template <bool SEVERAL, class Out>
__device__ bool find_piece(const Pooling<Out>& call, u32 warp, Task& task) {
  const Bags& bags = call.bags;
  const int log_size = call.pieces.log_size;
  const u32 slot = warp / call.pieces.most_spans;
  if (i64(slot) << log_size >= bags.id_count) return false;
  task.span = warp % call.pieces.most_spans;
  task.bag = last_before(i64(slot) << log_size, bags.count, [&](i64 bag) { return bags.offset(bag); });
  const Extent extent(bags, task.bag);
  task.first_slot = (extent.begin + (1ll << log_size) - 1) >> log_size;
  task.piece = slot - task.first_slot;
  task.pieces = extent.length >> log_size;  // The last takes the remainder too.
  if (!extent.is_long(call.pieces) || task.piece >= task.pieces) return false;

  if (SEVERAL) task.table = task.bag / bags.per_table, task.bag %= bags.per_table;
  const Table& table = table_of<SEVERAL>(call, task.table);
  task.log_teams = LOG_WARP - table.log_lanes;
  const i64 skipped = i64(task.piece) << log_size;
  task.begin = extent.begin + skipped;
  task.length = task.piece + 1 < task.pieces ? 1 << log_size : extent.length - skipped;
  task.bag_count = 1;
  return task.span < table.spans;
}

// Only the card knows how long each table's bags are. So a table gets the warps that give every team the most bags that
// it may have, and one more for every so many of its ids. It doubles its teams for as long as those warps suffice.
// Returns `log_teams` as in plan.py, and numbers `warp` within its table.
template <class Out>
__device__ int find_table(const Pooling<Out>& call, u32& warp, Task& task) {
  const Bags& bags = call.bags;
  const u32 sets = ceil_div<u64>(bags.per_table, WARP);  // of 32 bags
  const auto first_id = [&](u32 table) { return min(max(bags.offset(table * bags.per_table), 0ll), bags.id_count); };
  const auto extra_warps_before = [&](u32 table) { return u32(first_id(table) >> call.log_ids_per_warp); };
  const auto first_warp = [&](u32 table) { return call.earlier_warps[table] * sets + extra_warps_before(table); };
  if (call.failed && warp == 0)  // Offsets that fall between tables may leave bags without a warp to check them.
    for (u32 table = lane(); table < call.table_count; table += WARP)
      if (bags.offset(table * bags.per_table) > bags.offset((table + 1) * bags.per_table) ||
          bags.offset(table * bags.per_table) != (table ? first_id(table) : 0))
        *call.failed = true;

  task.table = last_before(warp, call.table_count, first_warp);
  const Table& table = call.tables[task.table];
  const u32 ends = first_warp(task.table + lane() % 2), first = __shfl_sync(ALL_LANES, ends, 0);
  const int log_rounds = min(call.log_rounds, table.log_lanes);
  const u32 least = sets * table.spans << table.log_lanes - log_rounds;
  const u32 granted = max(__shfl_sync(ALL_LANES, ends, 1) - first, least), more_bits = __clz(least) - __clz(granted);
  const int doublings = more_bits - (least << more_bits > granted);
  warp -= first;
  return min(doublings - log_rounds, LOG_WARP - table.log_lanes);
}

// As many ids as bags nearly always means one in each, so no table earns more warps. Then all tables' warps for a set
// of 32 samples are neighbours, and the result is written from start to end.
template <class Out>
__device__ int find_table_in_set(const Pooling<Out>& call, u32& warp, Task& task) {
  const uint2 own = __ldg(call.set_warps + warp % call.warps_per_set);
  const Table& table = call.tables[task.table = own.x];
  const int log_rounds = min(call.log_rounds, table.log_lanes);
  warp = warp / call.warps_per_set * (table.spans << table.log_lanes - log_rounds) + own.y;
  return -log_rounds;
}

// Gives a warp its run of bags, if there is one left.
template <bool SEVERAL, class Out>
__device__ bool find_bags(const Pooling<Out>& call, u32 warp, Task& task) {
  const int log_teams = !SEVERAL ? call.log_teams
                      : call.warps_per_set ? find_table_in_set(call, warp, task) : find_table(call, warp, task);
  const Table& table = table_of<SEVERAL>(call, task.table);
  if (table.spans > 1) task.span = warp % table.spans, warp /= table.spans;
  const int most_bags = WARP >> table.log_lanes + log_teams;
  task.bag = i64(warp) * most_bags;
  if (task.bag >= call.bags.per_table) return false;
  task.bag_count = min(call.bags.per_table - task.bag, i64(most_bags));
  task.log_teams = max(log_teams, 0);
  task.length = -1;
  if (lane() < task.bag_count) {
    const Extent extent(call.bags, task.table * call.bags.per_table + task.bag + lane());
    if (call.failed && !extent.is_valid) *call.failed = true;
    task.begin = extent.begin;
    if (!extent.is_long(call.pieces)) task.length = extent.length;
  }
  // A round lasts as long as its longest bag. Twice the teams halve that wait, but double the rounds.
  const int spread = warp_max(task.length) + warp_max(task.length < 0 ? -(1 << 30) : -task.length);
  while (table.log_lanes + task.log_teams < LOG_WARP &&
         spread >> task.log_teams > ROUND_STEPS * max(task.bag_count << table.log_lanes + task.log_teams >> LOG_WARP, 1))
    task.log_teams++;
  return true;
}

// A warp reads its table, then offsets, then ids, and the first warps would wait for the memory each time.
// So the first threads start all three on their way to the cache at once.
template <class Out>
__device__ void prefetch_arguments(const Pooling<Out>& call) {
  if (blockIdx.x >= PREFETCHING_BLOCKS) return;
  const u32 byte = 64 * (blockIdx.x * THREADS + threadIdx.x);
  const auto prefetch = [&](u64 array, i64 bytes) {
    if (byte < bytes) asm volatile("prefetch.global.L2 [%0];" :: "l"(array + byte));
  };
  prefetch(u64(call.tables), call.tables ? call.table_count * sizeof(Table) : 0);
  prefetch(u64(call.bags.offsets), 4 * call.bags.offset_count << call.bags.wide_offsets);
  prefetch(u64(call.bags.ids), 4 * call.bags.id_count << call.bags.wide_ids);
}

// BITS is that of all the tables, or 0 if they differ. All codes, scales and biases start on a multiple of ALIGNMENT.
template <bool SEVERAL, int BITS, int ALIGNMENT, class Pool, class Out>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM<BITS, ALIGNMENT>)
pool(const __grid_constant__ Pooling<Out> call) {
  prefetch_arguments(call);
  // Blocks for bags fill the card first. Then the two kinds alternate, so that rows are being fetched while most slots
  // are found to be empty.
  const u32 bag_blocks = gridDim.x - call.pieces.blocks, early = min(call.pieces.first_block, bag_blocks);
  const u32 mixed = min(call.pieces.blocks, bag_blocks - early), late = blockIdx.x - min(blockIdx.x, early);
  const bool seeks_piece = blockIdx.x >= early && (late < 2 * mixed ? late % 2 == 0 : mixed < call.pieces.blocks);
  const u32 block = (seeks_piece ? 0 : blockIdx.x - late) + (late < 2 * mixed ? late / 2 : late - mixed);
  // The shuffle shows the compiler that a warp's lanes branch alike.
  const u32 in_block = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  const u32 warp = block * (THREADS / WARP) + in_block;
  Task task = {};
  if (!(seeks_piece ? find_piece<SEVERAL>(call, warp, task) : find_bags<SEVERAL>(call, warp, task))) return;
  task.mode = Mode(call.modes ? call.modes[task.table] : call.mode);
  if ((task.mode == MAXIMUM) == Pool::IS_LINEAR) return;  // The other launch takes this table.

  const Table& table = table_of<SEVERAL>(call, task.table);
  const int bits = BITS ? BITS : table.bits;
  constexpr int OF_WORDS = ALIGNMENT < 4 ? ALIGNMENT : 4;
  if (bits == 16) run_task<16, ALIGNMENT, Pool>(call, table, task);
  else if (bits == 8) run_task<8, ALIGNMENT, Pool>(call, table, task);
  else if (bits == 4) run_task<4, OF_WORDS, Pool>(call, table, task);
  else run_task<2, OF_WORDS, Pool>(call, table, task);
}
