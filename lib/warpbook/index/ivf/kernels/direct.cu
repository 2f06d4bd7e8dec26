// Scans for lists that few queries visit. Their bounds are the scores themselves. `splits` blocks share each visit.
#include "index.cuh"

constexpr int SCORED_ROWS = 64;  // by a block at a time: so few that the centres alone spread over half a card

template <class Codec>
__global__ void __launch_bounds__(SCORED_ROWS) score_rows(const Scan scan, i64 splits) {
  const u32 visit = blockIdx.x / u32(splits), query = visit / u32(scan.nprobe);
  const i64 list = scan.list_of(visit), size = scan.slots.sizes[list];
  float* bounds = scan.bounds + i64(scan.start_of(query, visit)) * (PAGE / u32(scan.group));
  for (i64 position = blockIdx.x % u32(splits) * SCORED_ROWS + threadIdx.x; position / PAGE < pages_for(size);
       position += splits * SCORED_ROWS) {
    const float score = score_in_page<Codec>(scan, query, list, position);
    write_bound(scan, bounds, position, !isnan(score), score);
  }
}
