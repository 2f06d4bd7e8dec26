// Appending a batch to the paged lists: rank, allocate, scatter. The work follows the batch, never the index.
//
// Rows keep their order within a list, so the same input gives the same index. Which page of the pool
// a list gets depends on timing, and nothing outside the pool can tell.
#include "index.cuh"

constexpr int SEGMENT = 512;  // rows ranked by one block, each against all the others
constexpr int ROW_LANES = 8;  // that copy a row

struct PoolCopy {
  const u8* rows;  // [rows][pieces], or null where the lists have no such pool
  u8* pages;
  const u32* row_tails;  // [rows], or null where codes have none
  u32* tails;
  i64 pieces, piece_bytes;
};

// A ledger is every list's size, then every list's last page, then the number of pages in use.
struct AppendedRows {
  const int* labels;
  i64* ids;
  i64 first_id;
  bool counts_up;  // Then the ids are yet to be written, from the first on.
  PoolCopy codes, full_rows;
  const i64* old;  // the ledger from before the batch, which stays as it is
  i64* ledger;
  int* ranks;      // [rows]: earlier rows of its segment that join the same list
  int* counts;     // [segments][nlist], which then become offsets
  i64* first_new;  // [nlist]: the first page that a list is given
  int2* owners;
  void* pool_ids;  // null where ids are kept on the host. Then `slots` tells the host where each row went.
  i64* slots;
  i64 rows, nlist;
};

__global__ void __launch_bounds__(SEGMENT) rank_rows(const AppendedRows batch) {
  __shared__ int4 segment[SEGMENT / 4];
  const i64 row = grid_thread();
  const int label = row < batch.rows ? batch.labels[row] : -1, me = threadIdx.x;
  reinterpret_cast<int*>(segment)[me] = label;
  for (i64 list = me; list < batch.nlist; list += SEGMENT) batch.counts[blockIdx.x * batch.nlist + list] = 0;
  __syncthreads();
  if (row == 0) batch.ledger[2 * batch.nlist] = batch.old[2 * batch.nlist];  // the next kernel counts on from there
  if (row >= batch.rows) return;
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < me / 4; ++i) {
    const int4 four = segment[i];
    rank += (four.x == label) + (four.y == label) + (four.z == label) + (four.w == label);
  }
  for (int i = me / 4 * 4; i < me; ++i) rank += reinterpret_cast<int*>(segment)[i] == label;
  batch.ranks[row] = rank;
  atomicAdd(&batch.counts[blockIdx.x * batch.nlist + label], 1);
}

// One thread a list: turns its counts into offsets, and takes its new pages from the pool in one run.
__global__ void __launch_bounds__(64) allocate_pages(const AppendedRows batch) {
  const i64 list = grid_thread(), nlist = batch.nlist, segments = ceil_div<i64>(batch.rows, SEGMENT);
  if (list >= nlist) return;
  constexpr int BATCH = 16;  // loads in flight
  int added = 0;
  for (i64 first = 0; first < segments; first += BATCH) {
    int count[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) count[i] = first + i < segments ? batch.counts[(first + i) * nlist + list] : 0;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (count[i]) batch.counts[(first + i) * nlist + list] = added;
      added += count[i];
    }
  }
  const i64 pages = pages_for(batch.old[list] + added) - pages_for(batch.old[list]);
  if (pages) batch.first_new[list] = claim(&batch.ledger[2 * nlist], pages);
  batch.ledger[list] = batch.old[list] + added;
  batch.ledger[nlist + list] = pages ? batch.first_new[list] + pages - 1 : batch.old[nlist + list];
}

template <class Unit>
__device__ void copy_row(const PoolCopy& pool, i64 row, i64 page, int place) {
  const Unit* from = reinterpret_cast<const Unit*>(pool.rows) + row * pool.pieces;
  Unit* to = reinterpret_cast<Unit*>(pool.pages) + page * pool.pieces * PAGE + place;
#pragma unroll 4
  for (i64 piece = lane() % ROW_LANES; piece < pool.pieces; piece += ROW_LANES) to[piece * PAGE] = __ldg(from + piece);
  if (pool.row_tails && lane() % ROW_LANES == 0) pool.tails[page * PAGE + place] = pool.row_tails[row];
}

// `Unit` is a piece of a row's code.
template <class Id, class Unit>
__global__ void __launch_bounds__(128) scatter_rows(const AppendedRows batch) {
  const i64 row = grid_thread() / ROW_LANES;
  if (row >= batch.rows) return;
  const int list = batch.labels[row];
  const i64 position = batch.old[list] + batch.counts[row / SEGMENT * batch.nlist + list] + batch.ranks[row];
  const i64 beyond = position / PAGE - pages_for(batch.old[list]);
  const i64 page = beyond < 0 ? batch.old[batch.nlist + list] : batch.first_new[list] + beyond;
  const int place = position % PAGE;
  copy_row<Unit>(batch.codes, row, page, place);
  if (batch.full_rows.piece_bytes == sizeof(uint4)) copy_row<uint4>(batch.full_rows, row, page, place);
  else if (batch.full_rows.rows) copy_row<u32>(batch.full_rows, row, page, place);  // the number of a row on the host
  if (lane() % ROW_LANES) return;
  if (place == 0) batch.owners[page] = {list, int(position / PAGE)};
  if (batch.counts_up) batch.ids[row] = batch.first_id + row;
  if (batch.pool_ids) static_cast<Id*>(batch.pool_ids)[page * PAGE + place] = batch.ids[row];
  else batch.slots[row] = page * PAGE + place;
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
