// The scan on tensor cores: a tile of a list is decoded once, and multiplied by all of its visits.
//
// Each product has its worst error taken off, so what comes out is never above the score that select.cu would measure.
#include "tiles.cuh"
#include "visits.cuh"

constexpr float MOST_UNIT = 0x1p25f;  // of a tile's values. Beyond it, the terms of a bound leave float32's range.

// Queries are gathered from all over memory and used once, so they stay in registers, and the main loop needs no barrier.
// This is a thread's share of one slab of them. Of each of its two rows, it has the (lane % 4)-th word of every chunk.
struct HeldSlab {
  uint4 rows[2][2];

  __device__ __forceinline__ u32 word(int row, int chunk) const { return reinterpret_cast<const u32*>(rows[row])[chunk]; }
};

// As `multiply_tile`. The slab must stay as it is until the products have been waited for.
template <class T>
__device__ __forceinline__ void multiply_held(FragmentOf<T>& d, const HeldSlab& slab, u32 b, bool keep) {
#pragma unroll
  for (int step = 0; step < ROW_CHUNKS / 2; ++step) {
    const u32 a[4] = {slab.word(0, 2 * step), slab.word(1, 2 * step), slab.word(0, 2 * step + 1), slab.word(1, 2 * step + 1)};
    multiply_tile_step(d, a, b, step, keep || step);
  }
}

__host__ __device__ constexpr int blocks_by_registers(int held) { return held <= 2 ? 4 : held <= 4 ? 3 : 2; }  // on an SM

// One warpgroup a task: writes the least bound of every GROUP consecutive rows, for each query.
// A product takes PASSES, each over HELD slabs. If the decoded rows are not RESIDENT, each pass decodes its own.
// Dynamic shared memory holds the decoded tiles, the codec's tables if STAGED, and the list's origin less the anchor.
template <class Codec, class Stored, int HELD, int PASSES, bool RESIDENT, int GROUP>
__global__ void __launch_bounds__(WARPGROUP, blocks_by_registers(HELD))
multiply_visits(const Scan scan, const GroupedVisits visits) {
  constexpr int SLABS = HELD * PASSES, TILES = RESIDENT ? SLABS : HELD;
  constexpr int RUN = 4 * GROUP;  // the rows behind one 16-byte store
  constexpr bool BYTES = sizeof(Stored) == 1, STAGED = RESIDENT && BYTES;
  __shared__ __align__(16) float2 row_terms[TILE_ROWS];  // bias and length
  __shared__ __align__(8) float stretches[BYTES ? TILE_ROWS : 2];
  char* const tiles = dynamic_shared();
  float* const room = reinterpret_cast<float*>(tiles + TILES * TILE_BYTES);
  const int dim = scan.codes.dim, quad = lane() % 4;

  Task task;
  if (visits.tasks) {
    task = visits.tasks[blockIdx.x];
    if (blockIdx.x >= visits.totals->tasks) return;  // the host only knew how many there could be
  } else {
    const int list_tiles = ceil_div(scan.pages_in(0), TILE_PAGES), runs = gridDim.x / list_tiles;
    const int each = ceil_div(int(scan.count), runs * WARPGROUP_ROWS) * WARPGROUP_ROWS, first = blockIdx.x / list_tiles * each;
    task = {0, int(blockIdx.x % list_tiles), first, min(each, int(scan.count) - first)};
    if (task.visits <= 0) return;
  }
  const int rows = min(scan.slots.sizes[task.list] - i64(task.tile) * TILE_ROWS, i64(TILE_ROWS));

  // A thread serves two queries of every 64. It learns where they lie a round before it loads them.
  const auto grouped = [&](int first, int half) { return task.first_place + min(first + Fragment::row(2 * half), task.visits - 1); };
  int sources[2];
  const auto find = [&](int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) sources[half] = visits.sources ? __ldg(visits.sources + grouped(first, half)) : grouped(first, half);
  };
  HeldSlab held[HELD];
  const auto fetch = [&](int pass) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4* from = visits.packed + (i64(sources[half]) * SLABS + pass * HELD) * ROW_CHUNKS + quad;
#pragma unroll
      for (int i = 0; i < 2 * HELD; ++i) held[i / 2].rows[half][i % 2] = __ldg(from + 4 * i);
    }
  };
  find(0);

  // Each thread decodes one column of the product. Rows are dealt to the columns so that the 32 results which a
  // thread ends up holding for a query are runs of consecutive rows, and their minima need no shuffles.
  const int place = threadIdx.x / 8 * 2 + threadIdx.x % 2, holder = threadIdx.x % 8 / 2;
  const int position = (place / RUN * 4 + holder) * RUN + place % RUN;
  const i64 slot = scan.slot_at(task.list, i64(task.tile) * TILE_ROWS + (position < rows ? position : 0));
  Codes codes = scan.codes;
  if constexpr (STAGED) codes.tables = stage(codes.tables, Codec::STAGED_TABLES * dim, room);
  const Row<Codec> row(codes, slot, task.list);
  const bool present = position < rows && !scan.hides(slot);

  float* offset = nullptr;
  float offset_square = 0;
  if (visits.anchor && !scan.codes.inner_product) {
    offset = room + STAGED * Codec::STAGED_TABLES * dim;
    for (int i = threadIdx.x; i < dim; i += WARPGROUP) {
      offset[i] = row.origin[i] - visits.anchor[i];
      offset_square += offset[i] * offset[i];
    }
    offset_square = block_reduce<WARPGROUP>(offset_square, Sum());
  }
  if constexpr (STAGED) __syncthreads();

  Decoding decoding{visits.unit, offset};
  const auto decode = [&](int first_slab) {
    if (first_slab == 0) decoding = {visits.unit, offset};
#pragma unroll 1
    for (int i = 0; i < TILES; ++i) {
      decoding.tile = tiles + i * TILE_BYTES;
      Codec::template decode<Stored>(row, first_slab + i, decoding);
    }
    const float summing = summing_error(dim), square = decoding.square, stretch = BYTES ? row.tail : 1;
    if constexpr (BYTES) {
      decoding.overflows = stretch * visits.unit > MOST_UNIT;
      stretches[threadIdx.x] = decoding.overflows ? 0 : stretch;
    }
    const float l2_bias = (1 - 3 * summing - Codec::SQUARE_ERROR) * square +
                          2 * (decoding.cross - summing * sqrtf(square) * sqrtf(offset_square));
    const float own_bias = (scan.codes.inner_product ? 0 : l2_bias) + decoding.bias;
    const float bias = !present ? no_row() : decoding.overflows ? -infinity() : own_bias;
    row_terms[threadIdx.x] = {bias, decoding.overflows ? 0 : stretch * sqrtf(decoding.tile_square)};
    publish_tiles();
    __syncthreads();
  };
  if constexpr (HELD <= 3) fetch(0);  // otherwise decoding needs the registers
  if constexpr (RESIDENT) decode(0);
  if constexpr (HELD > 3) fetch(0);

  for (int first = 0; first < task.visits; first += WARPGROUP_ROWS) {
    FragmentOf<typename Precision<Stored>::Product> products;
    Terms own[2];
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      if constexpr (!RESIDENT) {
        __syncthreads();  // the last tiles have been read
        decode(pass * HELD);
      }
      const bool is_last = pass == PASSES - 1;
      if (is_last) find(first + WARPGROUP_ROWS);
      if (is_last) own[0] = visits.terms[grouped(first, 0)], own[1] = visits.terms[grouped(first, 1)];
      begin_products();
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        multiply_held(products, held[i], shared_address(tiles) + (RESIDENT * pass * HELD + i) * TILE_BYTES, pass || i);
      commit_products();
      wait_products(products);
      if (!is_last || first + WARPGROUP_ROWS < task.visits) fetch(is_last ? 0 : pass + 1);
    }

#pragma unroll
    for (int run = 0; run < 32 / RUN; ++run) {
      float least[2][4];
#pragma unroll
      for (int j = 0; j < RUN; ++j) {
        const int n = run * RUN + j, i = n / 2 * 4 + n % 2;
        const float4 pair = *reinterpret_cast<const float4*>(row_terms + Fragment::column(n / 2 * 4));
        const float bias = n % 2 ? pair.z : pair.x, length = n % 2 ? pair.w : pair.y;
        const float2 both = BYTES ? *reinterpret_cast<const float2*>(stretches + Fragment::column(n / 2 * 4)) : float2{1, 1};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float product = float(products[i + 2 * half]) * (n % 2 ? both.y : both.x);
          const float bound = fmaf(own[half].scale, product, fmaf(-own[half].slack, length, bias));
          least[half][j / GROUP] = j % GROUP ? fminf(least[half][j / GROUP], bound) : bound;
        }
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (first + Fragment::row(2 * half) >= task.visits || (run * 4 + quad) * RUN / PAGE * PAGE >= rows) continue;
        const auto& [a, b, c, d] = least[half];
        const float bias = own[half].bias;
        float* bounds = scan.bounds + (i64(own[half].start) + task.tile * TILE_PAGES) * (PAGE / GROUP);
        reinterpret_cast<float4*>(bounds)[run * 4 + quad] = {a + bias, b + bias, c + bias, d + bias};
      }
    }
  }
}
