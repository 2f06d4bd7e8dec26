// The scan on tensor cores: a tile of a list is decoded once, and multiplied by all of its visits.
//
// Each product has its worst error taken off, so what comes out is never above the score that select.cu would measure.
#include "held.cuh"
#include "visits.cuh"

constexpr float MOST_UNIT = 0x1p25f;  // of a tile's values. Beyond it, the terms of a bound leave float32's range.

__host__ __device__ constexpr int blocks_by_registers(int held) { return held <= 2 ? 4 : held <= 4 ? 3 : 2; }  // on an SM

// A thread's latest candidate. It is written only when the next one comes, so that nothing waits for its place.
struct Nominee {
  int query, place = 0x7fffffff;
  u32 address;
  float bound;

  __device__ void write(const Candidates& to) const {
    if (place < to.capacity) to.bounds[query * to.capacity + place] = bound, to.addresses[query * to.capacity + place] = address;
  }
};

// From a row's sums. `offset_square` is that of the list's origin less the anchor.
template <class Codec, bool BYTES>
__device__ __forceinline__ RowTerms terms_of(const Codes& codes, const Decoding& sums, float stretch, float offset_square) {
  if (BYTES ? !(stretch * sums.unit <= MOST_UNIT && sums.tile_square < infinity()) : sums.overflows) return {-infinity(), 0, 0, 0};
  const float summing = summing_error(codes.dim);
  float cross_error = summing * sqrtf(sums.square);
  if constexpr (Codec::SQUARE_ERROR > 0) cross_error = (summing + Codec::SQUARE_ERROR) * sqrtf(sums.tile_square) * sums.unit;
  const float l2_bias = (1 - 3 * summing - Codec::SQUARE_ERROR) * sums.square + 2 * (sums.cross - cross_error * sqrtf(offset_square));
  return {(codes.inner_product ? 0 : l2_bias) + sums.bias, stretch * sqrtf(sums.tile_square), stretch, 0};
}

// One warp a page of the directory, for int8 tiles. These sums take longer than all the rest of decoding.
// Dynamic shared memory holds a page's share of a tile, and the list's origin less the anchor.
template <class Codec>
__global__ void __launch_bounds__(PAGE) find_row_terms(const Scan scan, const float* anchor, double unit, RowTerms* out) {
  const i64 slot = i64(scan.directory[blockIdx.x]) * PAGE + threadIdx.x;
  const Row<Codec> row(scan.codes, slot, scan.slots.owners[slot / PAGE].x);
  float* const offset = reinterpret_cast<float*>(dynamic_shared() + PAGE * ROW_BYTES);
  float offset_square = 0, inverse = 0;
  for (int i = threadIdx.x; i < scan.codes.dim; i += PAGE) offset[i] = row.origin[i] - anchor[i], offset_square += offset[i] * offset[i];
  offset_square = warp_reduce(offset_square, Sum());
  __syncwarp();
  Decoding sums{float(unit), offset};
  sums.tile = dynamic_shared();
  if constexpr (Codec::HAS_TAIL)
    for (int slab = 0; slab * Precision<i8>::TILE < scan.codes.dim; ++slab) Codec::template decode<i8>(row, slab, sums);
  else inverse = Codec::measure_rounding(row, sums);
  RowTerms terms = terms_of<Codec, true>(scan.codes, sums, Codec::HAS_TAIL ? row.tail : 1 / inverse, offset_square);
  terms.inverse = inverse;
  out[slot] = terms;
}

// One warpgroup a task: finds the least bound of every GROUP consecutive rows, for each query. It writes them all, or if
// it NOMINATES only those within the query's limit.
// A product takes PASSES, each over HELD slabs. If the decoded rows are not RESIDENT, each pass decodes its own.
// Dynamic shared memory holds the decoded tiles, the codec's tables if STAGED, and the list's origin less the anchor.
template <class Codec, class Stored, int HELD, int PASSES, bool RESIDENT, int GROUP, bool NOMINATES = false>
__global__ void __launch_bounds__(WARPGROUP, blocks_by_registers(HELD))
multiply_visits(const Scan scan, const GroupedVisits visits, const Candidates candidates) {
  constexpr int SLABS = HELD * PASSES, TILES = RESIDENT ? SLABS : HELD;
  constexpr int RUN = 4 * GROUP, GROUPS = 32 / GROUP;  // the rows behind one 16-byte store, and a thread's groups for a query
  constexpr bool BYTES = sizeof(Stored) == 1, STAGED = RESIDENT && BYTES && Codec::HAS_TAIL;
  constexpr bool MAY_COPY = BYTES && Codec::COPIES_BYTES, MUST_COPY = BYTES && !Codec::HAS_TAIL;
  __shared__ Quad<float> biases[8][4], stretches[BYTES ? 8 : 1][4], lengths[GROUPS / 4][4];  // by fours, and by holder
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
    for (int half = 0; half < 2; ++half) {
      const int place = grouped(first, half);
      sources[half] = NOMINATES ? __ldg(candidates.visitors + place) : __ldg(&visits.grouped[place].source);
    }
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
  if (const int first = threadIdx.x * PAGE; first < rows) prefetch_page(scan.codes, scan.slot_at(task.list, i64(task.tile) * TILE_ROWS + first) / PAGE);
  Codes codes = scan.codes;
  const bool copies = MUST_COPY || (MAY_COPY && visits.row_terms);
  if (STAGED && !copies) codes.tables = stage(codes.tables, Codec::STAGED_TABLES * dim, room);
  const Row<Codec> row(codes, slot, task.list);
  const bool present = position < rows && !scan.hides(slot);

  float* offset = nullptr;
  float offset_square = 0, offset_step = 0;
  if (visits.anchor && !scan.codes.inner_product && !copies) {
    offset = room + STAGED * Codec::STAGED_TABLES * dim;
    for (int i = threadIdx.x; i < dim; i += WARPGROUP) {
      offset[i] = row.origin[i] - visits.anchor[i];
      offset_square += offset[i] * offset[i];
    }
    offset_square = block_reduce<WARPGROUP>(offset_square, Sum());
    if constexpr (sizeof(Stored) == 1 && Codec::SHORT_OFFSET) {
      offset_step = fminf(fmaxf(sqrtf(offset_square) / 32000, 0x1p-70f), 0x1p100f);
      for (int i = threadIdx.x; i < dim; i += WARPGROUP)
        reinterpret_cast<short*>(offset)[i] = __float2int_rn((row.origin[i] - visits.anchor[i]) / offset_step);
      __syncthreads();
    }
  }
  if (STAGED && !copies) __syncthreads();

  Decoding decoding{visits.unit, offset, offset_step};
  const auto decode = [&](int first_slab) {
    RowTerms terms;
    if (copies) {
      terms = visits.row_terms[slot];
#pragma unroll 1
      for (int i = 0; i < TILES; ++i) {
        decoding.tile = tiles + i * TILE_BYTES;
        if constexpr (MAY_COPY) Codec::copy_bytes(row, first_slab + i, terms.inverse, decoding);
      }
    } else if constexpr (!MUST_COPY) {
      if (first_slab == 0) decoding = {visits.unit, offset, offset_step};
#pragma unroll 1
      for (int i = 0; i < TILES; ++i) {
        decoding.tile = tiles + i * TILE_BYTES;
        Codec::template decode<Stored>(row, first_slab + i, decoding);
      }
      terms = terms_of<Codec, BYTES>(scan.codes, decoding, BYTES ? row.tail : 1, offset_square);
    }
    if constexpr (BYTES) stretches[place / 4][holder][place % 4] = terms.stretch;
    biases[place / 4][holder][place % 4] = present ? terms.bias : no_row();
    float length = present ? terms.length : 0;
#pragma unroll
    for (int rows_apart = 1; rows_apart < GROUP; rows_apart *= 2)
      length = fmaxf(length, __shfl_xor_sync(ALL_LANES, length, rows_apart == 1 ? 1 : 4 * rows_apart));
    if (place % GROUP == 0) lengths[place / RUN][holder][place / GROUP % 4] = length;
    publish_tiles();
    __syncthreads();
  };
  if constexpr (HELD <= 3) fetch(0);  // otherwise decoding needs the registers
  if constexpr (RESIDENT) decode(0);
  if constexpr (HELD > 3) fetch(0);

  const u32 first_address = u32(scan.first_page[task.list] + task.tile * TILE_PAGES) * PAGE;
  Nominee nominee;
  for (int first = 0; first < task.visits; first += WARPGROUP_ROWS) {
    FragmentOf<typename Precision<Stored>::Product> products;
    const int queries[2] = {sources[0], sources[1]};
    Terms own[2];
    float centres[2];
    uint2 visit[2];  // its bias and start
#pragma unroll 1
    for (int pass = 0; pass < PASSES; ++pass) {
      if constexpr (!RESIDENT) {
        __syncthreads();  // the last tiles have been read
        decode(pass * HELD);
      }
      const bool is_last = pass == PASSES - 1;
      if (is_last) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          own[half] = visits.packed_terms[queries[half]];
          if constexpr (NOMINATES) centres[half] = __ldg(candidates.centre_bounds + queries[half] * candidates.centres + task.list);
          else visit[half] = __ldg(reinterpret_cast<const uint2*>(visits.grouped + grouped(first, half)));
        }
        find(first + WARPGROUP_ROWS);
      }
      begin_products();
#pragma unroll
      for (int i = 0; i < HELD; ++i)
        multiply_held(products, held[i], shared_address(tiles) + (RESIDENT * pass * HELD + i) * TILE_BYTES, pass || i);
      commit_products();
      wait_products(products);
      if (!NOMINATES && is_last) own[0].bias += __uint_as_float(visit[0].x), own[1].bias += __uint_as_float(visit[1].x);
      if (!is_last || first + WARPGROUP_ROWS < task.visits) fetch(is_last ? 0 : pass + 1);
      if constexpr (GROUP == 1) __syncwarp();  // or the biases are loaded before that, and spill
    }

    Quad<float> least[2][GROUPS / 4];
    u32 near = 0;  // a bit for each of `least`
#pragma unroll
    for (int run = 0; run < GROUPS / 4; ++run) {
#pragma unroll
      for (int four = run * GROUP; four < (run + 1) * GROUP; ++four) {
        const Quad<float> bias = biases[four][quad], stretch = BYTES ? stretches[four][quad] : Quad<float>{1, 1, 1, 1};
#pragma unroll
        for (int n = 4 * four; n < 4 * four + 4; ++n)
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const float bound = fmaf(own[half].scale, float(products[n / 2 * 4 + n % 2 + 2 * half]) * stretch[n % 4], bias[n % 4]);
            float& kept = least[half][run][n / GROUP % 4];
            kept = n % GROUP ? fminf(kept, bound) : bound;
          }
      }
      const Quad<float> length = lengths[run][quad];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const bool is_visit = first + Fragment::row(2 * half) < task.visits;
        const float bias = NOMINATES ? own[half].bias + least_centre_score(centres[half], dim) : own[half].bias;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          least[half][run][i] = fmaf(-own[half].slack, length[i], least[half][run][i]) + bias;
          if constexpr (NOMINATES) near |= u32(is_visit & least[half][run][i] <= own[half].limit) << half * GROUPS + 4 * run + i;
        }
        if (NOMINATES || !is_visit || (run * 4 + quad) * RUN / PAGE * PAGE >= rows) continue;
        float* bounds = scan.bounds + (i64(visit[half].y) + task.tile * TILE_PAGES) * GROUPS;
        reinterpret_cast<Quad<float>*>(bounds)[run * 4 + quad] = least[half][run];
      }
    }

    if constexpr (NOMINATES)
      for (; near; near &= near - 1) {
        static_assert(2 * GROUPS <= 32);
        const int bit = __ffs(near) - 1, group = bit % GROUPS;
        nominee.write(candidates);
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; ++i)
          if (i == bit) nominee.bound = least[i / GROUPS][i % GROUPS / 4][i % 4];
        nominee.query = bit < GROUPS ? queries[0] : queries[1];
        nominee.address = first_address + (group / 4 * 4 + quad) * RUN + group % 4 * GROUP;
        nominee.place = atomicAdd(candidates.counts + nominee.query, 1);
      }
  }
  if constexpr (NOMINATES) nominee.write(candidates);
}
