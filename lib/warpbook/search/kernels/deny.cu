// Strikes from a search's results the rows that a query's own filter denies.
#include "filter.cuh"

struct Denial {
  Filter filter;
  const i64* ids;      // of each row; null where they are row numbers
  const i64* queries;  // of each entry; null where each query has `width` entries in turn
  i64* rows;
  i64 count, width;
};

// Replaces each row that its query may not have by -1.
__global__ void __launch_bounds__(128) drop_denied(const Denial job) {
  const i64 i = grid_thread();
  if (i >= job.count || job.rows[i] < 0) return;
  const i64 query = job.queries ? job.queries[i] : i / job.width;
  if (!job.filter.permits(query, job.ids ? job.ids[job.rows[i]] : job.rows[i])) job.rows[i] = -1;
}
