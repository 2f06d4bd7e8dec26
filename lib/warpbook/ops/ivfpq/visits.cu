// Plans a search on the device, and bounds scores on tensor cores where many queries visit the same lists.
//
// A visit is one query probing one list. Visits are gathered by list, so that a tile of the list is decoded once and
// multiplied by all of its visitors. The products are in float16, so each has its worst error taken off: what comes
// out is never above the true score, and select.cu computes true scores for the few rows that could matter.
#include "index.cuh"
#include "tiles.cuh"

constexpr int TILE_PAGES = TILE_ROWS / PAGE;
constexpr int TASK_VISITS = 4 * WARPGROUP_ROWS;  // enough to pay for decoding, few enough to share out a popular list
constexpr float FAINT = 0x1p-28f;  // float16 rounds x by at most 2^-11 * sqrt(x * x + FAINT), subnormals included

struct Totals { i64 pages, tasks, visits; };

// One tile of a list, and a run of its visitors.
struct alignas(16) Task { int list, tile, first_visit, visits; };

// A row's bound is bias + scale * product + weight * (the row's norm: squared for L2, plain for inner product).
struct alignas(16) Terms { float bias, scale, weight; u32 start; };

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

// Decodes one slab of 64 dimensions of a row into a tile, and returns the sum of their squares.
template <int DSUB, int NBITS>
__device__ __forceinline__ float decode_slab(const Index& index, const u8* row, int slab, char* tile) {
  constexpr int N = piece_length(DSUB, CHUNK_VALUES), PIECES = TILE_K / N;
  using Halves = Piece<__half, N>;
  union { Halves pieces[PIECES]; uint4 chunks[ROW_CHUNKS]; __half2 pairs[TILE_K / 2]; } decoded = {};
  const auto piece = [&](int i) {
    const u32 column = u32(slab) * TILE_K + i * N, sub = column / DSUB, codeword = (sub << NBITS) + code_of<NBITS>(row, sub);
    return *reinterpret_cast<const Halves*>(index.scaled_codebooks + u64(codeword) * DSUB + column % DSUB);
  };
  const int columns = index.dim - slab * TILE_K;
  if (columns >= TILE_K) {  // no branches, so that the loads are all in flight together
#pragma unroll
    for (int i = 0; i < PIECES; ++i) decoded.pieces[i] = piece(i);
  } else {
#pragma unroll
    for (int i = 0; i < PIECES; ++i)
      if (i * N < columns) decoded.pieces[i] = piece(i);
  }
#pragma unroll
  for (int i = 0; i < ROW_CHUNKS; ++i) *reinterpret_cast<uint4*>(tile + chunk_offset(threadIdx.x, i)) = decoded.chunks[i];
  float2 squares = {};
#pragma unroll
  for (int i = 0; i < TILE_K / 2; ++i) {
    const float2 pair = __half22float2(decoded.pairs[i]);
    squares.x += pair.x * pair.x, squares.y += pair.y * pair.y;
  }
  return squares.x + squares.y;
}

// One warpgroup a task: writes the least bound of every GROUP consecutive rows, for each visitor.
// Shared memory is half a tile of visitors, then the decoded rows: every slab if RESIDENT, else one at a time.
template <int DSUB, int NBITS, int GROUP, bool RESIDENT>
__global__ void __launch_bounds__(WARPGROUP, RESIDENT ? 4 : 3)
multiply_visits(const Index index, const Task* tasks, const uint4* __restrict__ packed, const Terms* terms, float* bounds) {
  constexpr int RUN = 4 * GROUP;  // the rows behind one 16-byte store
  constexpr int LOADS = WARPGROUP_ROWS * ROW_CHUNKS / WARPGROUP, ROWS_A_LOAD = WARPGROUP / ROW_CHUNKS;
  __shared__ __align__(8) float norms[TILE_ROWS];
  char *visitors = dynamic_shared(), *decoded = visitors + TILE_BYTES / 2;
  const Task task = tasks[blockIdx.x];
  const int slabs = ceil_div<int>(index.dim, TILE_K), quad = lane() % 4;
  const int rows = min(index.sizes[task.list] - i64(task.tile) * TILE_ROWS, i64(TILE_ROWS));

  uint4 ahead[LOADS];
  const auto fetch = [&](int first, int slab) {
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const i64 visit = task.first_visit + min(first + i * ROWS_A_LOAD + int(threadIdx.x) / ROW_CHUNKS, task.visits - 1);
      ahead[i] = packed[(visit * slabs + slab) * ROW_CHUNKS + threadIdx.x % ROW_CHUNKS];
    }
  };
  fetch(0, 0);

  // Each thread decodes one column of the product. Rows are dealt to the columns so that the 32 results which a
  // thread ends up holding for a visitor are runs of consecutive rows, and their minima need no shuffles.
  const int held = threadIdx.x / 8 * 2 + threadIdx.x % 2, holder = threadIdx.x % 8 / 2;
  const int position = (held / RUN * 4 + holder) * RUN + held % RUN, present = position < rows ? position : 0;
  const u8* row = index.row(index.directory[index.first_page[task.list] + task.tile * TILE_PAGES + present / PAGE], present % PAGE);

  float norm2;
  const auto decode = [&](int slab, char* tile) {
    norm2 = (slab ? norm2 : index.dim * FAINT) + decode_slab<DSUB, NBITS>(index, row, slab, tile);
    norms[threadIdx.x] = position >= rows ? no_row() : index.inner_product ? sqrtf(norm2) : norm2;
  };
  if constexpr (RESIDENT)
    for (int slab = 0; slab < slabs; ++slab) decode(slab, decoded + slab * TILE_BYTES);

  for (int first = 0; first < task.visits; first += WARPGROUP_ROWS) {
    Fragment products;
    for (int slab = 0; slab < slabs; ++slab) {
      char* tile = decoded + (RESIDENT ? slab * TILE_BYTES : 0);
      __syncthreads();  // the last product has been read
#pragma unroll
      for (int i = 0; i < LOADS; ++i)
        *reinterpret_cast<uint4*>(visitors + chunk_offset(i * ROWS_A_LOAD + threadIdx.x / ROW_CHUNKS, threadIdx.x % ROW_CHUNKS)) = ahead[i];
      if constexpr (!RESIDENT) decode(slab, tile);
      publish_tiles();
      __syncthreads();
      if (slab + 1 < slabs) fetch(first, slab + 1);
      else if (first + WARPGROUP_ROWS < task.visits) fetch(first + WARPGROUP_ROWS, 0);
      begin_products();
      multiply_tile(products, shared_address(visitors), shared_address(tile), slab > 0);
      commit_products();
      wait_products(products);
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int visit = first + Fragment::row(2 * half);
      if (visit >= task.visits) continue;
      const Terms own = terms[task.first_visit + visit];
      float4* out = reinterpret_cast<float4*>(bounds + (i64(own.start) + task.tile * TILE_PAGES) * (PAGE / GROUP));
#pragma unroll
      for (int run = 0; run < 32 / RUN; ++run) {
        float least[4];
#pragma unroll
        for (int j = 0; j < RUN; ++j) {
          const int n = run * RUN + j, i = n / 2 * 4 + 2 * half + n % 2;
          const float bound = fmaf(own.scale, products[i], own.weight * norms[Fragment::column(i)]);
          least[j / GROUP] = j % GROUP ? fminf(least[j / GROUP], bound) : bound;
        }
        if ((run * 4 + quad) * RUN / PAGE * PAGE < rows)
          out[run * 4 + quad] = {least[0] + own.bias, least[1] + own.bias, least[2] + own.bias, least[3] + own.bias};
      }
    }
  }
}
