// Appending a batch to the paged lists: rank, allot, scatter. The work follows the batch, never the index.
//
// Rows keep their order within a list, so the same input gives the same index. Which page of the pool
// a list gets depends on timing, and nothing outside the pool can tell.
#include "index.cuh"

constexpr int SEGMENT = 512;  // rows ranked by one block, each against all the others

struct PoolCopy {
  const u8* batch;  // [rows][pieces], or null where the lists have no such pool
  u8* pages;
  const u32* batch_tails;  // [rows], or null where codes have none
  u32* tails;
  i64 pieces;
};

// A ledger is every list's size, then every list's last page, then the number of pages in use.
struct Append {
  const int* labels;
  const i64* ids;
  PoolCopy codes, kept;
  const i64* old;  // the ledger from before the batch, which stays as it is
  i64* ledger;
  int* ranks;      // [rows]: earlier rows of its segment that join the same list
  int* counts;     // [segments][nlist], which start at zero, and then become offsets
  i64* first_new;  // [nlist]: the first page that a list is allotted
  int2* owners;
  void* pool_ids;  // null where ids are kept on the host. Then `slots` tells the host where each row went.
  i64* slots;
  i64 rows, nlist;
};

__global__ void __launch_bounds__(SEGMENT) rank_rows(const Append job) {
  __shared__ int4 segment[SEGMENT / 4];
  const i64 row = grid_thread();
  const int label = row < job.rows ? job.labels[row] : -1, me = threadIdx.x;
  reinterpret_cast<int*>(segment)[me] = label;
  __syncthreads();
  if (row == 0) job.ledger[2 * job.nlist] = job.old[2 * job.nlist];  // the next kernel counts on from there
  if (row >= job.rows) return;
  int rank = 0;
  for (int i = 0; i < me / 4; ++i) {
    const int4 four = segment[i];
    rank += (four.x == label) + (four.y == label) + (four.z == label) + (four.w == label);
  }
  for (int i = me / 4 * 4; i < me; ++i) rank += reinterpret_cast<int*>(segment)[i] == label;
  job.ranks[row] = rank;
  atomicAdd(&job.counts[blockIdx.x * job.nlist + label], 1);
}

// One thread a list: turns its counts into offsets, and takes its new pages from the pool in one run.
__global__ void __launch_bounds__(64) allot_pages(const Append job) {
  const i64 list = grid_thread(), nlist = job.nlist, segments = ceil_div<i64>(job.rows, SEGMENT);
  if (list >= nlist) return;
  constexpr int BATCH = 16;  // loads in flight
  int added = 0;
  for (i64 first = 0; first < segments; first += BATCH) {
    int count[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) count[i] = first + i < segments ? job.counts[(first + i) * nlist + list] : 0;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (count[i]) job.counts[(first + i) * nlist + list] = added;
      added += count[i];
    }
  }
  const i64 pages = pages_for(job.old[list] + added) - pages_for(job.old[list]);
  if (pages) job.first_new[list] = take(&job.ledger[2 * nlist], pages);
  job.ledger[list] = job.old[list] + added;
  job.ledger[nlist + list] = pages ? job.first_new[list] + pages - 1 : job.old[nlist + list];
}

template <class Unit>
__device__ void copy_row(const PoolCopy& pool, i64 row, i64 page, int place) {
  const Unit* from = reinterpret_cast<const Unit*>(pool.batch) + row * pool.pieces;
  Unit* to = reinterpret_cast<Unit*>(pool.pages) + page * pool.pieces * PAGE + place;
#pragma unroll 8
  for (i64 piece = 0; piece < pool.pieces; ++piece) to[piece * PAGE] = __ldg(from + piece);
  if (pool.batch_tails) pool.tails[page * PAGE + place] = pool.batch_tails[row];
}

// One thread a row. `Unit` is a piece of its code.
template <class Id, class Unit>
__global__ void __launch_bounds__(128) scatter_rows(const Append job) {
  const i64 row = grid_thread();
  if (row >= job.rows) return;
  const int list = job.labels[row];
  const i64 position = job.old[list] + job.counts[row / SEGMENT * job.nlist + list] + job.ranks[row];
  const i64 beyond = position / PAGE - pages_for(job.old[list]);
  const i64 page = beyond < 0 ? job.old[job.nlist + list] : job.first_new[list] + beyond;
  const int place = position % PAGE;
  if (place == 0) job.owners[page] = {list, int(position / PAGE)};
  copy_row<Unit>(job.codes, row, page, place);
  if (job.kept.batch) copy_row<uint4>(job.kept, row, page, place);
  if (job.pool_ids) static_cast<Id*>(job.pool_ids)[page * PAGE + place] = job.ids[row];
  else job.slots[row] = page * PAGE + place;
}

// One warp a row, for the cosine metric. In double precision no square overflows. A row of zeros stays as it is.
__global__ void __launch_bounds__(128) unit_rows(const float* x, i64 rows, i64 dim, float* out) {
  const i64 first = grid_thread() / WARP * dim;
  if (first >= rows * dim) return;
  double norm2 = 0;
  for (i64 i = first + lane(); i < first + dim; i += WARP) norm2 += double(x[i]) * x[i];
  norm2 = warp_reduce(norm2, Sum());
  const double scale = norm2 == 0 ? 1 : 1 / sqrt(norm2);
  for (i64 i = first + lane(); i < first + dim; i += WARP) out[i] = x[i] * scale;
}
