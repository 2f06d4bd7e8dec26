// Appending a batch to the paged lists: rank, allot, scatter. The work follows the batch, never the index.
//
// Rows keep their order within a list, so the same input gives the same index. Which page of the pool
// a list gets depends on timing, and nothing outside the pool can tell.
#include "index.cuh"

constexpr int SEGMENT = 512;  // rows ranked by one block, each against all the others

// A ledger is every list's size, then every list's last page, then the number of pages in use.
// `old` is the one from before the batch, which stays as it is.

// ranks[row]: earlier rows of its segment that join the same list. counts[segment][list] starts at zero.
__global__ void __launch_bounds__(SEGMENT)
rank_rows(const int* labels, i64 rows, i64 nlist, int* ranks, int* counts, const i64* old, i64* ledger) {
  __shared__ int4 segment[SEGMENT / 4];
  const i64 row = grid_thread();
  const int label = row < rows ? labels[row] : -1, me = threadIdx.x;
  reinterpret_cast<int*>(segment)[me] = label;
  __syncthreads();
  if (row == 0) ledger[2 * nlist] = old[2 * nlist];  // the next kernel counts on from there
  if (row >= rows) return;
  int rank = 0;
  for (int i = 0; i < me / 4; ++i) {
    const int4 four = segment[i];
    rank += (four.x == label) + (four.y == label) + (four.z == label) + (four.w == label);
  }
  for (int i = me / 4 * 4; i < me; ++i) rank += reinterpret_cast<int*>(segment)[i] == label;
  ranks[row] = rank;
  atomicAdd(&counts[blockIdx.x * nlist + label], 1);
}

// One thread a list: turns its counts into offsets, and takes its new pages from the pool in one run.
__global__ void __launch_bounds__(64)
allot_pages(int* counts, i64 segments, i64 nlist, const i64* old, i64* ledger, i64* first_new) {
  const i64 list = grid_thread();
  if (list >= nlist) return;
  constexpr int BATCH = 16;  // loads in flight
  int added = 0;
  for (i64 first = 0; first < segments; first += BATCH) {
    int count[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) count[i] = first + i < segments ? counts[(first + i) * nlist + list] : 0;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (count[i]) counts[(first + i) * nlist + list] = added;
      added += count[i];
    }
  }
  const i64 pages = pages_for(old[list] + added) - pages_for(old[list]);
  if (pages) first_new[list] = take(&ledger[2 * nlist], pages);
  ledger[list] = old[list] + added;
  ledger[nlist + list] = pages ? first_new[list] + pages - 1 : old[nlist + list];
}

// One thread a row. With ids kept on the host, `pool_ids` is null and `slots` tells the host where each row went.
template <typename Id>
__global__ void __launch_bounds__(128)
scatter_rows(const int* labels, const int* ranks, const int* offsets, const i64* old, const i64* first_new,
             const u8* __restrict__ codes, const i64* ids, i64 rows, i64 nlist, i64 code_size,
             u8* __restrict__ pool, int2* owners, Id* pool_ids, i64* slots) {
  const i64 row = grid_thread();
  if (row >= rows) return;
  const int list = labels[row];
  const i64 position = old[list] + offsets[row / SEGMENT * nlist + list] + ranks[row];
  const i64 beyond = position / PAGE - pages_for(old[list]);
  const i64 page = beyond < 0 ? old[nlist + list] : first_new[list] + beyond;
  const int place = position % PAGE;
  if (place == 0) owners[page] = {list, int(position / PAGE)};
#pragma unroll 8
  for (i64 byte = 0; byte < code_size; ++byte) pool[(page * code_size + byte) * PAGE + place] = codes[row * code_size + byte];
  if (pool_ids) pool_ids[page * PAGE + place] = ids[row];
  else slots[row] = page * PAGE + place;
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
