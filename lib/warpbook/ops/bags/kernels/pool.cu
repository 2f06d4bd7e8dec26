// Pooled lookups in one launch, whatever the tables and however ragged the bags.
// Most warps pool a few short bags each; the others look for pieces of long ones. See docs/internals/bags.md.
#include "rows.cuh"

constexpr int THREADS = 64;  // A block holds its registers until its last warp ends, so it is small.
// Warps mostly wait for memory, so a few spilt registers cost less than fewer warps. Several tables would spill more,
// and unaligned rows too many.
template <int BITS, int ALIGNMENT> constexpr int BLOCKS_PER_SM = ALIGNMENT == 1 ? 1 : BITS ? 16 : 12;
constexpr int LOG_WARP = 5;
constexpr int FAN_IN = 16;   // pieces joined at a time: a million ids take three levels

// What one group pools. A short bag is its own only piece.
struct Task {
  i64 bag, begin;  // The bag is numbered within its table.
  int length, log_teams;
  u32 table, span, first_slot, piece, pieces;
  bool writes;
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
    const u32 early = __ballot_sync(ALL_LANES, tried < count && start_of(first + tried) <= position);
    const Count skipped = max(__popc(early) - 1, 0) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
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
      const u32 earlier = lane() == 0 ? atomicAdd(pieces.arrivals + slot(first + apart), 1) : 0;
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
      totals.join_teams(group);
    }
    piece = first;
  }
  return true;
}

// A lane holds its columns in runs of RUN neighbours.
template <int RUN, class Pool, class Out>
__device__ void write_bag(const Pooling<Out>& call, const Table& table, const Task& task, Group group, Totals<Pool>& totals) {
  const i64 stride = call.out_column_stride, span_start = i64(task.span) * (VALUES * WARP);
  const int width = min(table.columns - span_start, i64(VALUES * WARP));
  Out* out = call.out + task.bag * call.out_row_stride + (table.first_column + span_start) * stride;
  const float factor = call.bags.mean ? __frcp_rn(max(totals.count, 1.0f)) : 1;
  const auto column = [&](int i) { return (i / RUN * group.lanes + group.lane) * RUN + i % RUN; };
  const auto result = [&](int i) {
    return Out(Pool::IS_LINEAR ? (totals.value[i] + totals.common) * factor : totals.count > 0 ? totals.value[i] : 0);
  };
  if (stride == 1 && width % 4 == 0 && u64(out) % sizeof(Quad<Out>) == 0) {
#pragma unroll
    for (int i = 0; i < VALUES; i += 4)
      if (column(i) < width)
        *reinterpret_cast<Quad<Out>*>(out + column(i)) = {result(i), result(i + 1), result(i + 2), result(i + 3)};
  } else {
#pragma unroll
    for (int i = 0; i < VALUES; i++)
      if (column(i) < width) out[column(i) * stride] = result(i);
  }
}

template <int BITS, int ALIGNMENT, class Pool, class Out>
__device__ void run_task(const Pooling<Out>& call, const Table& table, const Task& task) {
  const Group group(table.log_lanes, task.log_teams);
  auto totals = pool_rows<BITS, ALIGNMENT, Pool>(call.bags, table, group, task.span, task.begin, task.length, call.failed);
  if (join_pieces(call.pieces, task, group, totals) && task.writes && group.team == 0)
    write_bag<Load<BITS, ALIGNMENT>::CODES>(call, table, task, group, totals);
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
  const i64 skipped = i64(task.piece) << log_size;
  task.begin = extent.begin + skipped;
  task.length = task.piece + 1 < task.pieces ? 1 << log_size : extent.length - skipped;
  task.log_teams = LOG_WARP - table.log_lanes;
  task.writes = true;
  return task.span < table.spans;
}

// Only the card knows how long each table's bags are. So a table gets the warps that give every bag one team, and one
// more for every so many of its ids, and then has as many teams as those allow. Numbers `warp` within its table.
template <class Out>
__device__ bool find_table(const Pooling<Out>& call, u32& warp, Task& task) {
  const Bags& bags = call.bags;
  const u32 warps_per_lane = ceil_div<i64>(bags.per_table, WARP);
  const auto first_id = [&](u32 table) { return min(max(bags.offset(table * bags.per_table), 0ll), bags.id_count); };
  const auto first_warp = [&](u32 table) {
    return call.tables[table].earlier_lanes * warps_per_lane + u32(first_id(table) >> call.log_ids_per_warp);
  };
  if (call.failed && warp == 0)  // Offsets that fall between tables may leave bags without a warp to check them.
    for (u32 table = lane(); table < call.table_count; table += WARP)
      if (bags.offset(table * bags.per_table) > bags.offset((table + 1) * bags.per_table) ||
          bags.offset(table * bags.per_table) != (table ? first_id(table) : 0))
        *call.failed = true;

  task.table = last_before(warp, call.table_count, first_warp);
  const Table& table = call.tables[task.table];
  const u32 least = (table.spans << table.log_lanes) * warps_per_lane;
  const u32 extra = (first_id(task.table + 1) >> call.log_ids_per_warp) - (first_id(task.table) >> call.log_ids_per_warp);
  warp -= first_warp(task.table);
  while (table.log_lanes + task.log_teams < LOG_WARP && u64(least) << task.log_teams + 1 <= u64(least) + extra)
    task.log_teams++;
  return warp < least << task.log_teams;
}

// Gives each group of a warp its bag, unless that is long.
template <bool SEVERAL, class Out>
__device__ bool find_bags(const Pooling<Out>& call, u32 warp, Task& task) {
  if (warp >= call.bag_warps || (SEVERAL && !find_table(call, warp, task))) return false;
  if (!SEVERAL) task.log_teams = call.log_teams;
  const Table& table = table_of<SEVERAL>(call, task.table);
  task.bag = (i64(warp) * WARP + lane()) >> (table.log_lanes + task.log_teams);
  if (table.spans > 1) task.bag = warp / table.spans, task.span = warp % table.spans;  // Then a team is a warp.
  if (task.bag < call.bags.per_table) {
    const Extent extent(call.bags, task.table * call.bags.per_table + task.bag);
    if (call.failed && !extent.is_valid) *call.failed = true;
    task.writes = !extent.is_long(call.pieces);
    task.begin = extent.begin;
    task.length = task.writes ? extent.length : 0;
  }
  return true;
}

// BITS is that of the only table, or 0 for several. Every row and trailer starts on a multiple of ALIGNMENT.
template <int BITS, int ALIGNMENT, class Pool, class Out>
__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM<BITS, ALIGNMENT>) pool(const __grid_constant__ Pooling<Out> call) {
  constexpr bool SEVERAL = BITS == 0;
  // The two kinds of block alternate, so that rows are being fetched while most slots are found to be empty.
  const u32 piece_warps = call.pieces.slots * call.pieces.most_spans, block = blockIdx.x;
  const u32 piece_blocks = ceil_div<u32>(piece_warps, THREADS / WARP), mixed = min(piece_blocks, gridDim.x - piece_blocks);
  const bool seeks_piece = block < 2 * mixed ? block % 2 == 0 : mixed < piece_blocks;
  // The shuffle shows the compiler that a warp's lanes branch alike.
  const u32 in_block = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  const u32 warp = (block < 2 * mixed ? block / 2 : block - mixed) * (THREADS / WARP) + in_block;
  Task task = {};
  if (!(seeks_piece ? find_piece<SEVERAL>(call, warp, task) : find_bags<SEVERAL>(call, warp, task))) return;

  const Table& table = table_of<SEVERAL>(call, task.table);
  const int bits = SEVERAL ? table.bits : BITS;
  constexpr int OF_WORDS = ALIGNMENT < 4 ? ALIGNMENT : 4;
  if (bits == 8) run_task<8, ALIGNMENT, Pool>(call, table, task);
  else if (bits == 4) run_task<4, OF_WORDS, Pool>(call, table, task);
  else run_task<2, OF_WORDS, Pool>(call, table, task);
}
