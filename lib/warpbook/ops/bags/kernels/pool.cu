// Pooled lookups in one launch, whatever the tables and however ragged the bags.
//
// Most warps pool a few short bags each. A long bag would hold its warp long after the rest had finished, so the
// launch begins with a warp for every so many ids. It looks up which bag lies there, and if that is long it pools one
// piece of it. The pieces are joined in a fixed tree, so the sum has the same order on every run.
#include "rows.cuh"

constexpr int THREADS = 64;  // A block keeps its registers until its last warp is done, so ragged bags want small ones.
constexpr int FAN_IN = 16;   // pieces joined at a time: a million ids take three levels

// What one group pools. A short bag is its own only piece.
struct Task {
  i64 bag, begin;  // The bag is numbered within its table.
  int length;
  u32 span, first_slot, piece, pieces;
  bool writes;
};

// A bag's ids, kept inside the array whatever the offsets say.
struct Extent {
  i64 begin, length;
  bool is_sound;

  __device__ Extent(const Bags& bags, i64 bag) {
    const i64 first = bags.offset(bag), end = bags.offset(bag + 1);
    is_sound = 0 <= first && first <= end && end <= bags.id_count && (bag > 0 || first == 0);
    begin = min(max(first, 0ll), bags.id_count);
    length = min(max(end, begin), bags.id_count) - begin;
  }

  __device__ bool is_long(const Pieces& pieces) const { return length > 1ll << pieces.log_size; }
};

// The last bag that begins at or before `position`. Each step tries 32 places at once.
__device__ i64 bag_at(const Bags& bags, i64 position) {
  i64 first = 0;
  for (i64 count = bags.count; count > 1;) {
    const i64 step = ceil_div<i64>(count, WARP), tried = lane() * step;
    const u32 early = __ballot_sync(ALL_LANES, tried < count && bags.offset(first + tried) <= position);
    const i64 skipped = max(__popc(early) - 1, 0) * step;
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
        partial(piece)[VALUES * group.lanes] = group.lane == 0 ? totals.count : 0;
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
        totals.count += __ldcg(from + VALUES * group.lanes);
      }
      totals.join_teams(group);
    }
    piece = first;
  }
  return true;
}

template <int BITS, class Pool, class Out>
__device__ void write_bag(const Job<Out>& job, const Table& table, const Task& task, Group group, Totals<Pool>& totals) {
  constexpr int PER_WORD = 32 / BITS;
  struct alignas(4 * sizeof(Out)) Four { Out at[4]; };
  const i64 stride = job.out_column_stride, span_start = i64(task.span) * VALUES << group.log_lanes;
  const int width = min(table.columns - span_start, i64(VALUES * WARP));
  Out* out = job.out + task.bag * job.out_row_stride + (table.first_column + span_start) * stride;
  const bool in_fours = stride == 1 && width % 4 == 0 && u64(out) % sizeof(Four) == 0;
  const float factor = job.bags.mean ? 1 / totals.count : 1;
#pragma unroll
  for (int first = 0; first < VALUES; first += 4) {
    const int column = (first / PER_WORD * group.lanes + group.lane) * PER_WORD + first % PER_WORD;
    Four four;
    for (int i = 0; i < 4; i++) four.at[i] = Out(totals.count > 0 ? totals.value[first + i] * factor : 0.0f);
    if (in_fours) {
      if (column < width) *reinterpret_cast<Four*>(out + column) = four;
    } else {
      for (int i = 0; i < 4; i++)
        if (column + i < width) out[(column + i) * stride] = four.at[i];
    }
  }
}

template <int BITS, bool ALIGNED, class Pool, class Out>
__device__ void run_task(const Job<Out>& job, const Table& table, const Task& task, Group group) {
  auto totals = pool_rows<BITS, ALIGNED, Pool>(job.bags, table, group, task.span, task.begin, task.length, job.refused);
  if (join_pieces(job.pieces, task, group, totals) && task.writes && group.team == 0)
    write_bag<BITS>(job, table, task, group, totals);
}

// BITS is that of the only table, or 0 for several. ALIGNED says that every row and trailer starts on a whole word.
template <int BITS, bool ALIGNED, class Pool, class Out>
__global__ void __launch_bounds__(THREADS) pool(Job<Out> job) {
  const Bags& bags = job.bags;
  const Pieces& pieces = job.pieces;
  const u32 piece_warps = pieces.slots * pieces.most_spans;
  // The shuffle shows the compiler that a warp's lanes branch alike.
  u32 warp = blockIdx.x * (THREADS / WARP) + __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
  Table table = job.table;
  Task task = {};
  int log_teams;

  if (warp < piece_warps) {
    const u32 slot = warp / pieces.most_spans;
    if (i64(slot) << pieces.log_size >= bags.id_count) return;
    task.span = warp % pieces.most_spans;
    task.bag = bag_at(bags, i64(slot) << pieces.log_size);
    const Extent extent(bags, task.bag);
    task.first_slot = (extent.begin + (1ll << pieces.log_size) - 1) >> pieces.log_size;
    task.piece = slot - task.first_slot;
    task.pieces = extent.length >> pieces.log_size;  // The last takes the remainder too.
    if (!extent.is_long(pieces) || task.piece >= task.pieces) return;
    if constexpr (BITS == 0) table = job.tables[task.bag / bags.per_table], task.bag %= bags.per_table;
    if (task.span >= table.spans) return;
    const i64 skipped = i64(task.piece) << pieces.log_size;
    task.begin = extent.begin + skipped;
    task.length = task.piece + 1 < task.pieces ? 1 << pieces.log_size : extent.length - skipped;
    task.writes = true;
    log_teams = 5 - table.log_lanes;
  } else {
    warp -= piece_warps;
    if (warp >= job.bag_warps) return;
    i64 earlier_bags = 0;
    if constexpr (BITS == 0) {
      const Strip strip = job.strips[warp / job.warps_per_strip];
      warp = strip.number * job.warps_per_strip + warp % job.warps_per_strip;
      table = job.tables[strip.table];
      earlier_bags = strip.table * bags.per_table;
    }
    log_teams = min(job.log_teams, 5 - table.log_lanes);
    task.bag = (i64(warp) * WARP + lane()) >> (table.log_lanes + log_teams);
    if (table.spans > 1) task.bag = warp / table.spans, task.span = warp % table.spans;  // then a team is a warp
    if (task.bag < bags.per_table) {
      const Extent extent(bags, earlier_bags + task.bag);
      if (job.refused && !extent.is_sound) *job.refused = true;
      task.writes = !extent.is_long(pieces);
      task.begin = extent.begin;
      task.length = task.writes ? extent.length : 0;
    }
  }

  const Group group(table.log_lanes, log_teams);
  const int bits = BITS ? BITS : table.bits;
  if (bits == 8) run_task<8, ALIGNED, Pool>(job, table, task, group);
  else if (bits == 4) run_task<4, ALIGNED, Pool>(job, table, task, group);
  else run_task<2, ALIGNED, Pool>(job, table, task, group);
}
