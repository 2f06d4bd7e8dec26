// Plans a search on the device: where each visit's bounds go and, for tensor cores, which visits share a list.
#include "visits.cuh"

constexpr int TASK_VISITS = 4 * WARPGROUP_ROWS;  // enough to pay for decoding, few enough to share out a popular list

struct Totals { i64 pages, tasks, visits; };

// One warp a query. starts[query][probe] is where a visit's bounds begin, in pages, with one more entry for the end.
// With `visitors`, each visit also takes a turn at its list, and every TASK_VISITS-th claims a run of tasks.
__global__ void __launch_bounds__(128)
lay_out(const Index index, const i64* probes, i64 queries, i64 nprobe, Totals* totals, i64* starts, int* visitors, int2* turns) {
  const i64 query = grid_thread() / WARP;
  if (query >= queries) return;
  i64 start = 0;
  for (i64 probe = lane(); probe < nprobe; probe += WARP) start += index.pages_in(probes[query * nprobe + probe]);
  start = warp_reduce(start, Sum());
  if (lane() == 0) start = take(&totals->pages, start);
  start = __shfl_sync(ALL_LANES, start, 0);

  for (i64 probe = lane(); probe - lane() <= nprobe; probe += WARP) {
    const i64 visit = query * nprobe + probe;
    const int pages = probe < nprobe ? index.pages_in(probes[visit]) : 0, through = warp_inclusive_sum(pages);
    if (probe <= nprobe) starts[visit + query] = start + through - pages;
    start += __shfl_sync(ALL_LANES, through, WARP - 1);
    if (visitors && pages) {
      const int turn = atomicAdd(&visitors[probes[visit]], 1);
      turns[visit] = {turn, turn % TASK_VISITS ? 0 : int(take(&totals->tasks, ceil_div(pages, TILE_PAGES)))};
    }
  }
}

// One thread a list: claims a run of packed rows for its visitors.
__global__ void __launch_bounds__(128) seat_visitors(const int* visitors, i64 nlist, Totals* totals, int* first_visit) {
  const i64 list = grid_thread();
  const int count = list < nlist ? visitors[list] : 0, through = warp_inclusive_sum(count);
  const int first = lane() == WARP - 1 ? take(&totals->visits, through) : 0;
  const int mine = __shfl_sync(ALL_LANES, first, WARP - 1) + through - count;
  if (list < nlist) first_visit[list] = mine;
}

// Eight lanes a visit: packs q - origin (q for inner product) into float16, and works out its Terms.
// The scaled codebooks times `unit` are the true ones, and no decoded row is longer than `longest`.
__global__ void __launch_bounds__(128)
pack_visits(const Index index, const float* queries, const i64* probes, const i64* starts, const int* visitors,
            const int2* turns, const int* first_visit, i64 visits, i64 nprobe, double unit, double longest,
            uint4* packed, Terms* terms, Task* tasks) {
  constexpr int TEAM = 8;
  const int visit = min(grid_thread() / TEAM, visits - 1), query = visit / int(nprobe), member = lane() % TEAM;
  const int list = probes[visit], dim = index.dim, chunks = ceil_div(dim, TILE_K) * ROW_CHUNKS;
  const float *vector = queries + query * index.dim, *origin = index.origins + list * index.dim;
  const auto load = [&](const float* row, int first, float(&values)[CHUNK_VALUES]) {
#pragma unroll
    for (int i = 0; i < CHUNK_VALUES; i += 4) {
      Piece<float, 4> four = {};
      if (dim % 4 == 0 && first + i < dim) four = *reinterpret_cast<const Piece<float, 4>*>(row + first + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) values[i + j] = dim % 4 && first + i + j < dim ? row[first + i + j] : four.values[j];
    }
  };

  float q[CHUNK_VALUES], c[CHUNK_VALUES], norm2 = 0, product = 0, magnitude = 0;
  for (int chunk = member; chunk < chunks; chunk += TEAM) {
    load(vector, chunk * CHUNK_VALUES, q), load(origin, chunk * CHUNK_VALUES, c);
#pragma unroll
    for (int i = 0; i < CHUNK_VALUES; ++i) {
      if (index.inner_product) product += q[i] * c[i], magnitude += fabsf(q[i] * c[i]);
      else q[i] -= c[i];
      norm2 += q[i] * q[i];
    }
  }
  norm2 = warp_reduce<TEAM>(norm2, Sum()) + 0x1p-100f;  // squares that underflowed are still covered
  product = warp_reduce<TEAM>(product, Sum()), magnitude = warp_reduce<TEAM>(magnitude, Sum());
  const int pages = index.pages_in(list);
  if (grid_thread() / TEAM >= visits || pages == 0) return;

  // Scores that could overflow get the bound -infinity, which leaves them all to select.cu.
  const bool in_range = norm2 + magnitude + float(longest * longest) < 0x1p120f;
  const float own_unit = __int_as_float(__float_as_int(sqrtf(norm2)) & 0x7f800000) * 0x1p-14f, inverse = 1 / own_unit;
  const int2 turn = turns[visit];
  const int seat = first_visit[list] + turn.x;
  for (int chunk = member; chunk < chunks; chunk += TEAM) {
    load(vector, chunk * CHUNK_VALUES, q), load(origin, chunk * CHUNK_VALUES, c);
#pragma unroll
    for (int i = 0; i < CHUNK_VALUES; ++i) q[i] = in_range ? (index.inner_product ? q[i] : q[i] - c[i]) * inverse : 0;
    packed[i64(seat) * chunks + chunk] = pack_chunk(q);
  }
  if (turn.x % TASK_VISITS == 0)
    for (int tile = member; tile * TILE_PAGES < pages; tile += TEAM)
      tasks[turn.y + tile] = {list, tile, seat, min(TASK_VISITS, visitors[list] - turn.x)};
  if (member) return;

  // Rounding both operands moves a product, or a squared norm, by 2^-10 of the norms multiplied. `summing` covers every
  // float32 sum on both sides, the tensor cores' truncation included. For L2, 2 |u| |r| <= |u|^2 + |r|^2.
  const float row_unit = unit, summing = (dim + 16) * 0x1p-21f, slack = 0x1.1p-10f + summing;
  Terms out = {-infinity(), 0, 0, u32(starts[visit + query])};
  if (in_range && index.inner_product) {
    out.bias = -product - summing * magnitude - 0x1p-100f;
    out.scale = -own_unit * row_unit;
    out.weight = -slack * sqrtf(norm2) * row_unit;
  } else if (in_range) {
    out.bias = (1 - slack - summing) * norm2 - 2 * dim * FAINT * row_unit * row_unit - 0x1p-99f;
    out.scale = -2 * own_unit * row_unit;
    out.weight = (1 - 2 * slack - summing) * row_unit * row_unit;
  }
  terms[seat] = out;
}
