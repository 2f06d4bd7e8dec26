// Plans a scan on the device: where each visit's bounds go and, for tensor cores, which visits share a list.
#include "visits.cuh"

// One warp a query: fills in `starts`. With `counts`, one thread a visit follows: it counts itself at its list, and every
// TASK_VISITS-th claims a run of tasks.
__global__ void __launch_bounds__(128) place_bounds(const Scan scan, Totals* totals, int* counts, int2* arrivals) {
  const i64 query = grid_thread() / WARP, nprobe = scan.nprobe;
  if (query >= scan.count) {
    const i64 visit = grid_thread() - scan.count * WARP;
    if (const int pages = counts && visit < scan.count * nprobe ? scan.pages_in(scan.probes[visit]) : 0) {
      const int arrival = atomicAdd(&counts[scan.probes[visit] * COUNTS_APART], 1);
      arrivals[visit] = {arrival, arrival % TASK_VISITS ? 0 : int(claim(&totals->tasks, ceil_div(pages, TILE_PAGES)))};
    }
    return;
  }
  i64 start = 0;
  for_each_loaded<4>(scan.probes + query * nprobe, lane(), nprobe, WARP, [&](u32, int list) { start += scan.pages_in(list); });
  start = warp_reduce(start, Sum());
  if (lane() == 0) start = claim(&totals->pages, start);
  start = __shfl_sync(ALL_LANES, start, 0);

  for (i64 probe = lane(); probe - lane() <= nprobe; probe += WARP) {
    const i64 visit = query * nprobe + probe;
    const int pages = probe < nprobe ? scan.pages_in(scan.probes[visit]) : 0, through = warp_inclusive_sum(pages);
    if (probe <= nprobe) scan.starts[visit + query] = start + through - pages;
    start += __shfl_sync(ALL_LANES, through, WARP - 1);
  }
}

// One thread a list: claims a run of places for its visits.
__global__ void __launch_bounds__(128) count_queries_per_list(const GroupedVisits visits, i64 nlist) {
  const i64 list = grid_thread();
  const int count = list < nlist ? visits.counts[list * COUNTS_APART] : 0, through = warp_inclusive_sum(count);
  const int first = lane() == WARP - 1 ? claim(&visits.totals->visits, through) : 0;
  const int mine = __shfl_sync(ALL_LANES, first, WARP - 1) + through - count;
  if (list < nlist) visits.group_starts[list] = mine;
}

// One thread a visit: puts it in its list's group, and writes the tasks that it opens.
__global__ void __launch_bounds__(256) group_queries_by_list(const Scan scan, const GroupedVisits visits) {
  const i64 visit = grid_thread();
  if (visit >= scan.count * scan.nprobe) return;
  const int query = u32(visit) / u32(scan.nprobe), list = scan.probes[visit], pages = scan.pages_in(list);
  if (pages == 0) return;
  const int2 arrival = visits.arrivals[visit];
  const int grouped = visits.group_starts[list] + arrival.x, source = visits.anchor ? query : visit;
  const float bias = visits.anchor ? least_centre_score(visits.probe_bounds[visit], scan.codes.dim) : 0;
  reinterpret_cast<uint4&>(visits.grouped[grouped]) = {__float_as_uint(bias), scan.start_of(query, visit), u32(source), 0};
  if (arrival.x % TASK_VISITS == 0)
    for (int tile = 0; tile * TILE_PAGES < pages; ++tile)
      visits.tasks[arrival.y + tile] = {list, tile, grouped, min(TASK_VISITS, visits.counts[list * COUNTS_APART] - arrival.x)};
}

// Eight lanes a query or visit: rounds q - a (q for inner product) as multiply.cu takes it, and works out its Terms.
//
// A thread of a product wants one 4-byte word from each 16-byte chunk. So each run of four chunks is stored transposed,
// and the thread finds its four words side by side.
// With TABLES, the tiles hold a codec's own int8 values.
template <class Stored, bool TABLES = false>
__global__ void __launch_bounds__(128) pack_queries(const Scan scan, const GroupedVisits visits) {
  using P = Precision<Stored>;
  constexpr int TEAM = ROW_CHUNKS, WORD = P::CHUNK / 4;
  constexpr bool BYTES = sizeof(Stored) == 1;
  const i64 count = visits.anchor ? scan.count : scan.count * scan.nprobe;
  const int number = min(grid_thread() / TEAM, count - 1), member = lane() % TEAM, dim = scan.codes.dim;
  const int query = visits.anchor ? number : number / int(scan.nprobe);
  const bool inner_product = scan.codes.inner_product;
  const float *vector = scan.query(query), *origin = visits.anchor ? visits.anchor : scan.codes.origin(scan.list_of(number));

  const auto load = [&](const float* row, int slab, float(&values)[P::CHUNK]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int first = slab * P::TILE + (member / 4 * 4 + i) * P::CHUNK + member % 4 * WORD;
      AlignedVector<float, WORD> word = {};
      if (dim % WORD == 0 && first < dim) word = *reinterpret_cast<const AlignedVector<float, WORD>*>(row + first);
#pragma unroll
      for (int j = 0; j < WORD; ++j) values[i * WORD + j] = dim % WORD && first + j < dim ? row[first + j] : word[j];
    }
  };

  // `product` is the part of a score that is this vector times a constant one: the origin, or the 8-bit midpoints.
  float u[P::CHUNK], c[P::CHUNK], steps[P::CHUNK], square = 0, peak = 0, product = 0, magnitude = 0;
  const auto load_operand = [&](int slab) {
    load(vector, slab, u), load(origin, slab, c);
    if constexpr (TABLES) load(scan.codes.steps(), slab, steps);
#pragma unroll
    for (int i = 0; i < P::CHUNK; ++i) u[i] -= inner_product ? 0 : c[i], steps[i] = TABLES ? steps[i] : 1;
  };
  for (int slab = 0; slab < visits.slabs; ++slab) {
    load_operand(slab);
    if constexpr (TABLES) load(scan.codes.midpoints(), slab, c);
#pragma unroll
    for (int i = 0; i < P::CHUNK; ++i) {
      square += u[i] * u[i];
      if constexpr (BYTES) peak = fmaxf(peak, fabsf(u[i] * steps[i]));
      if (TABLES || (inner_product && !visits.anchor)) product += u[i] * c[i], magnitude += fabsf(u[i] * c[i]);
    }
  }
  square = warp_reduce<TEAM>(square, Sum()) + 0x1p-100f;  // squares that underflowed are still covered
  product = warp_reduce<TEAM>(product, Sum()), magnitude = warp_reduce<TEAM>(magnitude, Sum());
  if constexpr (BYTES) peak = warp_reduce<TEAM>(peak, Max()) + 0x1p-110f;

  // Scores that could overflow get the bound -infinity, which leaves them all to select.cu.
  const bool in_range = square + magnitude < 0x1p110f, is_mine = grid_thread() / TEAM < count;
  const float length = sqrtf(square), summing = summing_error(dim);
  const float unit = BYTES ? peak / P::LARGEST : __int_as_float(__float_as_int(length) & 0x7f800000) * 0x1p-14f, inverse = 1 / unit;
  Rounding<Stored> rounding;
  for (int slab = 0; slab < visits.slabs; ++slab) {
    load_operand(slab);
#pragma unroll
    for (int i = 0; i < P::CHUNK; ++i) u[i] = in_range ? (BYTES ? u[i] * steps[i] : u[i]) * inverse : 0;
    const uint4 chunk = BYTES ? rounding.pack(u) : pack_chunk(u);  // float16's worst error is near enough to its real one
    if (is_mine) visits.packed[(i64(number) * visits.slabs + slab) * ROW_CHUNKS + member] = chunk;
  }
  if constexpr (BYTES) rounding.join();
  if (!is_mine || member) return;

  // With tables a tile is exact. `summing` is also for the float32 sums that select.cu measures with.
  const Sizes own = BYTES ? rounding.sizes(dim) : Sizes{length * inverse, HALF_ERROR * length * inverse};
  const float times = inner_product ? 1 : 2, scale = times * unit * (TABLES ? 1 : visits.unit);
  const float slack = scale * product_slack<Stored>(own, {1, TABLES ? 0 : BYTES ? BYTE_ERROR : HALF_ERROR}, dim) + times * summing * length * visits.unit;
  const float own_term = inner_product || visits.anchor ? 0 : (1 - 3 * summing) * square;
  const float bias = own_term - times * (product + 2 * summing * magnitude) - 0x1p-99f;
  if (!scan.probes && visits.grouped) visits.grouped[number] = {0, scan.start_of(query, number), number};
  visits.packed_terms[number] = in_range ? Terms{bias, -scale, slack * (1 + summing)} : Terms{-infinity()};
}
