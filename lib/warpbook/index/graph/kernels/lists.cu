// Lists each query's candidates by int8 products alone. Nothing here bounds their error: the recall is measured.
//
// A score is q . x - |x|^2 / 2 of the rounded vectors, a whole number that is higher for a nearer row. A first pass
// finds a threshold that enough rows reach, and a second takes those rows. The centres and the lists are met alike.
#include "held.cuh"
#include "matrix.cuh"

constexpr int THREADS = 256;
constexpr int SLAB_WORDS = ROW_BYTES / 4;
constexpr int BUCKETS = 256;
constexpr int NO_SCORE = -(1 << 28), NO_ROW = 2 * NO_SCORE;  // below every score; and the bias of padding
constexpr int THREAD_ROWS = 32, BUCKET_ROWS = 4;             // of a tile, that a thread scores for each query
constexpr int THREAD_BUCKETS = THREAD_ROWS / BUCKET_ROWS;

struct Rounding {
  Matrix<float> vectors;  // contiguous
  const float* origin;
  u32* packed;
  int* biases;
  int slabs;
  float factor;
};

// A warp rounds one vector.
template <class = void>
__global__ void __launch_bounds__(THREADS) round_vectors(const Rounding args) {
  const i64 row = grid_thread() / WARP;
  if (row >= args.vectors.rows) return;
  int square = 0;
  for (int word = lane(); word < args.slabs * SLAB_WORDS; word += WARP) {
    const auto values = args.vectors.quad<ROWS>(args.vectors.row(row), 4 * word);
    const auto origin = args.vectors.quad<ROWS>(args.origin, 4 * word);
    u32 bytes = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int value = __float2int_rn(fminf(fmaxf((values[j] - origin[j]) * args.factor, -127), 127));
      square += value * value, bytes |= u32(value & 255) << 8 * j;
    }
    args.packed[row * args.slabs * SLAB_WORDS + word] = bytes;
  }
  square = warp_reduce(square, Sum{});
  if (lane() == 0) args.biases[row] = -(square / 2);
}

// Some tiles of one list, and some of the queries that visit it.
struct Task { int first_row, rows, first_tile, first_visit, visits; };

struct alignas(8) Candidate { int margin, row; };

struct Join {
  const Task* tasks;
  const uint4 *queries, *rows;
  const int* biases;      // by row
  const int* order;       // the rows, list after list; or null if that is their own order
  const int* visitors;    // likewise the queries
  int* maxima;            // by query and bucket: the highest score of the rows that fall into it
  const int* thresholds;  // by query
  u32* marks;             // by tile, quad lane and query: which of that thread's rows reach the threshold
  int* counts;            // by query. It goes on rising when there is no more room.
  Candidate* candidates;  // `capacity` for each query, in any order
  int query_count, capacity;
  int bucket_shift;  // 2 to this power of tiles in a row fall into the same buckets, which saves atomics
};

enum Reading { MAXIMA, MARKS, CANDIDATES };

// Where a thread's n-th score for one of its two queries lies in the fragment.
__device__ constexpr int score_at(int n, int half) { return n / 2 * 4 + half * 2 + n % 2; }

// Calls `use(n, half, bias)` for each of a thread's scores of a tile. Its biases lie four in a row.
template <class Use>
__device__ __forceinline__ void with_biases(const int* biases, Use use) {
#pragma unroll
  for (int first = 0; first < THREAD_ROWS; first += 4) {
    const auto four = reinterpret_cast<const AlignedVector<int, 4>*>(biases)[first + lane() % 4];
#pragma unroll
    for (int i = 0; i < 8; ++i) use(first + i / 2, i % 2, four[i / 2]);
  }
}

// Raises each of a query's maxima to the highest of its share of the scores. On Hopper a score takes one instruction.
template <int COUNT>
__device__ __forceinline__ void raise_maxima(int (&maxima)[2][COUNT], const IntFragment& products, const int* biases) {
  with_biases(biases, [&](int n, int half, int bias) {
    int& own = maxima[half][n * COUNT / THREAD_ROWS];
    own = __viaddmax_s32(products[score_at(n, half)], bias, own);
  });
}

// A bit for each of a query's margins that is not negative.
__device__ __forceinline__ u32 hits_of(const IntFragment& margins, int half) {
  u32 misses[2] = {};  // in two halves, so that the shifts need not wait for each other
#pragma unroll
  for (int n = THREAD_ROWS - 1; n >= 0; --n) misses[n / 16] = __funnelshift_l(margins[score_at(n, half)], misses[n / 16], 1);
  return ~(misses[0] | misses[1] << 16);
}

__device__ __forceinline__ void add_candidates(const Join& args, const IntFragment& margins, int half, i64 query, int first_row) {
  const int hits = __popc(hits_of(margins, half)), place = atomicAdd(args.counts + query, hits);
  if (place + hits > args.capacity) return;
  Candidate* to = args.candidates + query * args.capacity + place;
#pragma unroll
  for (int n = 0; n < THREAD_ROWS; ++n)
    if (const int i = score_at(n, half); margins[i] >= 0) *to++ = {margins[i], first_row + IntFragment::column(i)};
}

// Copies a task's rows into tiles, and their biases beside them. A thread reads its words of a query four at a time,
// so the words of each half of a slab are transposed to match. So are the pairs of biases.
template <int SLABS>
__device__ __forceinline__ void load_tiles(const Join& args, const Task& task, int tile_count, char* tiles, int* biases) {
#pragma unroll 2
  for (int i = threadIdx.x; i < tile_count * TILE_ROWS * 2 * SLABS; i += blockDim.x) {
    const int place = i / (2 * SLABS), part = i % (2 * SLABS), at = task.first_row + min(place, task.rows - 1);
    const i64 row = args.order ? __ldg(args.order + at) : at;
    uint4 from[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) from[j] = __ldg(args.rows + (row * 2 * SLABS + part) * 4 + j);
    if (part == 0) biases[place & ~14 | (place & 6) << 1 | (place & 8) >> 2] = place < task.rows ? __ldg(args.biases + row) : NO_ROW;
    char* const tile = tiles + (place / TILE_ROWS * SLABS + part / 2) * TILE_BYTES;
    const auto to = [&](int j) -> uint4& { return *reinterpret_cast<uint4*>(tile + chunk_offset(place % TILE_ROWS, part % 2 * 4 + j)); };
    to(0) = {from[0].x, from[1].x, from[2].x, from[3].x}, to(1) = {from[0].y, from[1].y, from[2].y, from[3].y};
    to(2) = {from[0].z, from[1].z, from[2].z, from[3].z}, to(3) = {from[0].w, from[1].w, from[2].w, from[3].w};
  }
  publish_tiles();
  __syncthreads();
}

// As many as have the registers. Hopper reads the tiles without any.
__host__ __device__ constexpr int groups_for(int held) { return ARCH == 90 && held == 1 ? 4 : held <= (ARCH == 90 ? 3 : 2) ? 3 : 2; }

// A block takes a task. Its warpgroups each take 64 visitors at a time through all of its tiles, and never wait for each
// other, so one multiplies while the others gather queries or read scores. A vector is PASSES times HELD slabs.
template <Reading READING, int HELD, int PASSES>
__global__ void __launch_bounds__(groups_for(HELD) * WARPGROUP, 1) join(const Join args) {
  constexpr int SLABS = HELD * PASSES, STEP = groups_for(HELD) * WARPGROUP_ROWS;
  const Task task = args.tasks[blockIdx.x];
  const int tile_count = ceil_div(task.rows, TILE_ROWS), quad = lane() % 4;
  char* const tiles = dynamic_shared();
  int* const biases = reinterpret_cast<int*>(tiles + tile_count * SLABS * TILE_BYTES);
  const auto visitor = [&](int first, int half) {
    const int at = task.first_visit + min(first + IntFragment::row(2 * half), task.visits - 1);
    return args.visitors ? __ldg(args.visitors + at) : at;
  };
  int first = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0) * WARPGROUP_ROWS;  // uniform, as the compiler now knows
  int next[2] = {visitor(first, 0), visitor(first, 1)};
  load_tiles<SLABS>(args, task, tile_count, tiles, biases);

  for (; first < task.visits; first += STEP) {
    const int queries[2] = {next[0], next[1]};
    HeldSlab held[HELD];
    const auto fetch = [&](int pass) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4* from = args.queries + (i64(queries[half]) * SLABS + pass * HELD) * ROW_CHUNKS + quad;
#pragma unroll
        for (int i = 0; i < 2 * HELD; ++i) held[i / 2].rows[half][i % 2] = __ldg(from + 4 * i);
      }
    };
    if (PASSES == 1) fetch(0);
    int thresholds[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      thresholds[half] = READING == MAXIMA ? 0 : __ldg(args.thresholds + queries[half]);
      next[half] = visitor(first + STEP, half);
    }

    const bool is_visitor[2] = {first + IntFragment::row(0) < task.visits, first + IntFragment::row(2) < task.visits};
    int maxima[2][THREAD_BUCKETS];
#pragma unroll
    for (int i = 0; i < 2 * THREAD_BUCKETS; ++i) maxima[i % 2][i / 2] = NO_SCORE;

#pragma unroll 1
    for (int tile = 0; tile < tile_count; ++tile) {
      IntFragment products;
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        if (PASSES > 1) fetch(pass);
        begin_products();
#pragma unroll
        for (int i = 0; i < HELD; ++i)
          multiply_held(products, held[i], shared_address(tiles) + (tile * SLABS + pass * HELD + i) * TILE_BYTES, pass || i);
        commit_products();
        wait_products(products);
      }
      const int* const own_biases = biases + tile * TILE_ROWS;
      const int number = task.first_tile + tile, run = number >> args.bucket_shift;
      if constexpr (READING == MAXIMA) {
        raise_maxima(maxima, products, own_biases);
        if (tile + 1 < tile_count && (number + 1) >> args.bucket_shift == run) continue;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          int* const to = args.maxima + i64(queries[half]) * BUCKETS + u32(run) * 4 * THREAD_BUCKETS % BUCKETS + quad;
#pragma unroll
          for (int i = 0; i < THREAD_BUCKETS; ++i) {
            if (is_visitor[half]) atomicMax(to + 4 * i, maxima[half][i]);
            maxima[half][i] = NO_SCORE;
          }
        }
        continue;
      }
      bool is_read[2] = {is_visitor[0], is_visitor[1]};
      if constexpr (READING == CANDIDATES) {  // Most tiles have none.
        int highest[2][1] = {{NO_ROW}, {NO_ROW}};
        raise_maxima(highest, products, own_biases);
        is_read[0] &= highest[0][0] >= thresholds[0], is_read[1] &= highest[1][0] >= thresholds[1];
        if (!__any_sync(ALL_LANES, is_read[0] || is_read[1])) continue;
        __syncwarp();  // after which the biases are read again, rather than kept in registers
      }
      with_biases(own_biases, [&](int n, int half, int bias) { products[score_at(n, half)] += bias - thresholds[half]; });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!is_read[half]) continue;
        if (READING == MARKS) args.marks[i64(number * 4 + quad) * args.query_count + queries[half]] = hits_of(products, half);
        else add_candidates(args, products, half, queries[half], task.first_row + tile * TILE_ROWS);
      }
    }
  }
}

// A warp finds the highest score that `rank` of a query's buckets reach, a bit at a time. So many rows reach it too.
template <class = void>
__global__ void __launch_bounds__(THREADS) find_thresholds(const int* maxima, int* thresholds, i64 queries, i64 rank) {
  const i64 query = grid_thread() / WARP;
  if (query >= queries) return;
  const auto own = reinterpret_cast<const AlignedVector<int, BUCKETS / WARP>*>(maxima)[grid_thread()];
  int threshold = NO_SCORE;
  for (int step = -NO_SCORE; step; step /= 2) {
    int reaching = 0;
#pragma unroll
    for (const int score : own.value) reaching += score >= threshold + step;
    if (warp_reduce(reaching, Sum{}) >= rank) threshold += step;
  }
  if (lane() == 0) thresholds[query] = threshold;
}

// Lane i gets bit i of every lane's word.
__device__ __forceinline__ u32 transposed_bits(u32 word) {
  u32 low = 0xffff;
#pragma unroll
  for (int step = WARP / 2; step; step /= 2, low ^= low << step) {
    const u32 other = __shfl_xor_sync(ALL_LANES, word, step);
    word = lane() & step ? word & ~low | other >> step & low : word & low | other << step & ~low;
  }
  return word;
}

// A warp counts the queries that have marked one centre, or with `ends` it lists them. A block shares a row of marks,
// and transposes it so that each lane has 32 queries' bits for its warp's centre.
template <class = void>
__global__ void __launch_bounds__(THREAD_ROWS * WARP)
list_visitors(const u32* marks, i64 queries, int* counts, const int* ends, int* visitors) {
  constexpr int AHEAD = 4, STEP = THREAD_ROWS * WARP;
  __shared__ u32 turned[AHEAD][THREAD_ROWS][WARP + 1];
  const int n = threadIdx.x / WARP, centre = blockIdx.x / 4 * TILE_ROWS + n / 2 * 8 + blockIdx.x % 4 * 2 + n % 2;
  int listed = ends ? ends[centre] - counts[centre] : 0;
  marks += blockIdx.x * queries + threadIdx.x;
  for (int first = 0; first < queries; first += AHEAD * STEP) {
    u32 words[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) words[i] = first + i * STEP + threadIdx.x < queries ? __ldg(marks + first + i * STEP) : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) turned[i][lane()][n] = transposed_bits(words[i]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      u32 bits = turned[i][n][lane()];
      if (!ends) {
        listed += __popc(bits);
        continue;
      }
      const int end = listed + warp_inclusive_sum(__popc(bits));
      for (; bits; bits &= bits - 1) visitors[end - __popc(bits)] = first + i * STEP + lane() * WARP + __ffs(bits) - 1;
      listed = __shfl_sync(ALL_LANES, end, WARP - 1);
    }
  }
  if (!ends) counts[centre] = warp_reduce(listed, Sum{});
}

// A warp puts a query's best candidates into its row of `ids`, which start as -1. A query that had too many gets none.
template <class = void>
__global__ void __launch_bounds__(THREADS) keep_best(const Join args, i64* ids, i64 width) {
  const i64 query = grid_thread() / WARP;
  if (query >= args.query_count || args.counts[query] > args.capacity) return;
  const Candidate* const candidates = args.candidates + query * args.capacity;
  const int count = args.counts[query];
  for (int i = lane(); i < count; i += WARP) {
    const Candidate own = candidates[i];
    int rank = 0;
#pragma unroll 4
    for (int j = 0; j < count; ++j) {
      const Candidate other = candidates[j];
      rank += other.margin > own.margin || (other.margin == own.margin && other.row < own.row);
    }
    if (rank < width) ids[query * width + rank] = args.order[own.row];
  }
}
