// Which kernel computes which task: the float16 split's, in tiled.cu, or the wide split's, in wide.cu.
//
// tiled.cu stores the results that its guard trusts, and lists the other tasks here. wide.cu runs after it, and computes
// those. So that hard data is not multiplied twice, a large product starts with a *sample* of one task for each block,
// in a launch of its own. If many of those are in doubt, all the other tasks go straight to the wide split.
// If only a few tasks are in doubt, each is cut into *pieces* along k, so that the card does not wait for one block.
// Each choice follows from the values alone and never from timing, so the same call gives the same bits.
#pragma once
#include "problem.cuh"

struct Doubts {
  u32* words;       // the counts, a mask of warps for each task, and the list. Null if the wide split runs alone.
  float* pieces;    // room for the results of MAX_PIECES, or null if tasks are not cut
  u32 sample_size;  // 0 if there is no sample
  u32 is_sample;    // whether this launch is the sample

  static constexpr u32 WARPS = 8, ALL_WARPS = (1 << WARPS) - 1;
  static constexpr u32 MAX_PIECES = 128, MOST_OF_A_TASK = 16, PIECE_K = 64;  // a piece's length is a multiple of this
  enum { LISTED, IN_SAMPLE, STORED, COUNTS = STORED + MAX_PIECES / 2 * WARPS };  // where they lie in `words`

  // A task for the wide split, and the warps that have yet to store their rows of it. With no warps, it is no task.
  struct Pending {
    u32 index, warps, piece = 0, pieces = 1;

    __device__ Task task(const Shape& shape) const {
      Task task = shape.task(index);
      if (pieces == 1) return task;
      const u32 units = ceil_div<u32>(task.length(), PIECE_K);
      task.k_end = min(task.k_end, task.k_begin + units * (piece + 1) / pieces * PIECE_K);
      task.k_begin += units * piece / pieces * PIECE_K;
      return task;
    }
  };

  // Every thread of an earlier launch calls it.
  __device__ void clear(const Shape& shape) const {
    for (i64 i = grid_thread(); i < COUNTS + shape.tasks; i += grid_threads()) words[i] = 0;
  }

  // Calls run(index) for each of this block's tasks in the float16 split.
  template <class Run>
  __device__ __forceinline__ void for_each_task(const Shape& shape, Run run) const {
#pragma unroll 1
    for (u32 index = blockIdx.x; index < shape.tasks; index += gridDim.x)
      if (!sample_size || (index == sampled_by(shape, blockIdx.x)) == bool(is_sample)) run(index);
  }

  // A whole warp calls it, in place of storing its results.
  __device__ void add(const Shape& shape, u32 index) const {
    if (lane() != 0 || atomicOr(&warps_of(index), 1 << threadIdx.x / WARP) != 0) return;
    list(shape)[atomicAdd(&words[LISTED], 1)] = index;
    if (is_sample) atomicAdd(&words[IN_SAMPLE], 1);
  }

  // The wide split takes under twice as long, so beyond this rate of doubts it is quicker alone.
  __device__ bool sample_failed() const { return !is_sample && 3 * words[IN_SAMPLE] > sample_size; }

  // The wide split's tasks, counted from 0: the listed ones and then, if the sample failed, all that were not in it.
  __device__ Pending pending(const Shape& shape, u32 number) const {
    if (!words) return {number, number < shape.tasks ? ALL_WARPS : 0};
    const u32 listed = words[LISTED];
    if (pieces && listed > 0 && 2 * listed <= min(gridDim.x, MAX_PIECES) && !sample_failed()) {
      const u32 shortest = shape.k - (shape.splits - 1) * shape.k_per_split;
      const u32 count = min(min(min(gridDim.x, MAX_PIECES) / listed, MOST_OF_A_TASK), ceil_div(shortest, PIECE_K));
      if (number >= listed * count) return {0, 0};
      const u32 index = list(shape)[number / count];
      return {index, warps_of(index), number % count, count};
    }
    if (number < listed) {
      const u32 index = list(shape)[number];
      return {index, warps_of(index)};
    }
    u32 index = number - listed;
    if (!sample_failed() || index >= shape.tasks - sample_size) return {0, 0};
    if (index >= sampled_by(shape, index % sample_size)) index += sample_size;
    return {index, ALL_WARPS};
  }

  // A whole warp calls it once it has stored its piece. If it is the last, it may read the others.
  __device__ bool is_last_piece(const Pending& own, u32 number) const {
    __threadfence(), __syncwarp();
    u32 earlier = 0;
    if (lane() == 0) earlier = atomicAdd(&words[STORED + number / own.pieces * WARPS + threadIdx.x / WARP], 1);
    const bool is_last = __shfl_sync(ALL_LANES, earlier + 1 == own.pieces, 0);
    __threadfence();
    return is_last;
  }

 private:
  __device__ u32& warps_of(u32 index) const { return words[COUNTS + index]; }
  __device__ u32* list(const Shape& shape) const { return words + COUNTS + shape.tasks; }

  // One of the block's own tasks, chosen so that the sample spreads over all of C.
  __device__ u32 sampled_by(const Shape& shape, u32 block) const {
    return block + block * (shape.tasks / sample_size) / sample_size * sample_size;
  }
};
