// A ring of shared-memory stages that one warpgroup fills from global memory while the others multiply.
//
// A block is CONSUMERS threads and then one loading warpgroup. Every consumer takes every stage, in order:
//
//   Ring ring(dynamic_shared());                  // the whole block
//   if (threadIdx.x >= CONSUMERS) {
//     if (ring.is_loader())
//       for (...) { u32 stage = ring.begin_fill(bytes); ring.copy(stage, from, bytes); ring.end_fill(); }
//   } else {
//     for (...) { u32 stage = ring.acquire(); ...; ring.release(); }
//   }
//
// Hopper copies with its bulk engine, and Ampere with cp.async. Turing has plain loads and stores and no mbarrier, so
// there both sides move in step: the loader fills one stage while the consumers read the other.
//
// A stage is refilled only after every consumer has released it. So a ring deadlocks if a consumer waits for more stages
// than there are, counting those that it holds and those that others have yet to read. Both counts are checked here.
#pragma once
#include "tiles.cuh"

constexpr int RING_BARRIER = 4;  // Turing's named barrier. `Turns` uses 1 to 3.
constexpr int MAX_STAGES = ARCH == 75 ? 2 : 16;
constexpr int RING_BARRIER_BYTES = ARCH == 75 ? 0 : 2 * MAX_STAGES * sizeof(u64);

// How many stages fit into `bytes` of shared memory.
__host__ __device__ constexpr int stages_in(int bytes, int stage_bytes) {
  const int stages = (bytes - RING_BARRIER_BYTES) / stage_bytes;
  return stages < MAX_STAGES ? stages : MAX_STAGES;
}

__device__ inline void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}

// For reading a stage with ordinary loads.
template <class T>
__device__ T* shared_pointer(u32 address) { return static_cast<T*>(__cvta_shared_to_generic(address)); }

// On Hopper the loading warpgroup can hand its registers to the consumers. Each role calls one, first in its branch.
template <int REGISTERS>
__device__ __forceinline__ void lower_registers() {
  if constexpr (ARCH == 90) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}

template <int REGISTERS>
__device__ __forceinline__ void raise_registers() {
  if constexpr (ARCH == 90) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(REGISTERS));
}

// HELD is the most stages that a consumer has acquired and not yet released.
// With GATHERS the whole loading warpgroup takes part on Hopper too, and may add cp.async copies of its own to a fill.
template <int STAGE_BYTES, int STAGES, int CONSUMERS, int HELD, bool GATHERS = false>
class Pipeline {
  static_assert(STAGES >= 1 && STAGES <= MAX_STAGES, "the ring must fit into shared memory");
  static_assert(HELD >= 1 && HELD <= STAGES, "deadlock: a consumer would hold more stages than the ring has");

 public:
  static constexpr int DEPTH = STAGES, GROUPS = CONSUMERS / WARPGROUP;
  static constexpr int THREADS = CONSUMERS + WARPGROUP;
  static constexpr int BYTES = STAGES * STAGE_BYTES + RING_BARRIER_BYTES;

  // `memory` is BYTES of shared memory. Tiles in it must start at multiples of 1024 bytes.
  __device__ explicit Pipeline(char* memory) : stages(shared_address(memory)) {
    if constexpr (ARCH >= 80) {
      if (threadIdx.x == 0) {  // lanes would take turns anyway, and racecheck then misreads their addresses
#pragma unroll
        for (int stage = 0; stage < STAGES; ++stage) {
          asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(full(stage)), "n"(LOADERS + (ARCH == 90 && GATHERS)));
          asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(empty(stage)), "n"(CONSUMERS));
        }
        publish_tiles();
      }
    }
    __syncthreads();
  }

  __device__ static bool is_loader() { return threadIdx.x - CONSUMERS < LOADERS; }

  // Waits for a free stage, into which the copies that follow must bring `bytes` in all.
  __device__ u32 begin_fill(int bytes) {
    if constexpr (ARCH >= 80) wait(empty(next.stage), next.lap ^ 1);
    else if (STAGES == 1) sync_threads(RING_BARRIER, THREADS);
    if constexpr (ARCH == 90) {
      if (starts_bulk_copies())
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(full(next.stage)), "r"(bytes) : "memory");
    }
    return stages + next.stage * STAGE_BYTES;
  }

  // Addresses and size are multiples of 16 bytes.
  __device__ void copy(u32 to, const void* from, int bytes) const {
    if constexpr (ARCH == 90) {
      if (starts_bulk_copies())
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :: "r"(to), "l"(from), "r"(bytes), "r"(full(next.stage)) : "memory");
    } else if constexpr (ARCH == 80) {
#pragma unroll 8
      for (int first = 0; first < bytes / CHUNK_BYTES; first += LOADERS) {
        const int chunk = first + threadIdx.x % LOADERS;  // in this form, a fixed size needs no tests
        if (chunk < bytes / CHUNK_BYTES)
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                       :: "r"(to + chunk * CHUNK_BYTES), "l"(static_cast<const uint4*>(from) + chunk) : "memory");
      }
    } else {
#pragma unroll 8
      for (int chunk = threadIdx.x - CONSUMERS; chunk < bytes / CHUNK_BYTES; chunk += LOADERS)
        shared_pointer<uint4>(to)[chunk] = __ldg(static_cast<const uint4*>(from) + chunk);
    }
  }

  __device__ void end_fill() {
    if constexpr (ARCH == 80 || (ARCH == 90 && GATHERS))
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(full(next.stage)) : "memory");
    if constexpr (ARCH == 75) sync_threads(RING_BARRIER, THREADS);
    next.advance();
  }

  // In place of end_fill, where loaders that gather have also written to the stage themselves.
  __device__ void end_fill_with_stores() {
    static_assert(ARCH >= 80 && GATHERS);
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(full(next.stage)) : "memory");
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(full(next.stage)) : "memory");
    next.advance();
  }

  // Waits for the next filled stage. A consumer may hold up to HELD, but on Turing must be done with earlier ones.
  __device__ u32 acquire() {
    if constexpr (ARCH >= 80) {
      wait(full(next.stage), next.lap);
    } else {
      if (STAGES == 1) sync_threads(RING_BARRIER, THREADS);  // lets the loader have the only stage
      sync_threads(RING_BARRIER, THREADS);
    }
    const u32 address = stages + next.stage * STAGE_BYTES;
    next.advance();
    return address;
  }

  // Gives back the oldest stage that this consumer holds.
  __device__ void release() {
    if constexpr (ARCH >= 80) asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(empty(oldest.stage)) : "memory");
    oldest.advance();
  }

 private:
  static constexpr u32 LOADERS = ARCH == 90 && !GATHERS ? 1 : WARPGROUP;

  __device__ static bool starts_bulk_copies() { return !GATHERS || threadIdx.x == CONSUMERS; }

  struct Position {
    int stage = 0;
    u32 lap = 0;
    __device__ void advance() {
      if (++stage == STAGES) stage = 0, ++lap;
    }
  };

  __device__ u32 barrier(int i) const { return stages + STAGES * STAGE_BYTES + 8 * i; }
  __device__ u32 full(int stage) const { return barrier(stage); }
  __device__ u32 empty(int stage) const { return barrier(STAGES + stage); }

  __device__ static void wait(u32 mbarrier, u32 lap) {
    u32 done;
    do {
#if ARCH == 90
      asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
#else
      asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
#endif
                   : "=r"(done) : "r"(mbarrier), "r"(lap & 1) : "memory");
    } while (!done);
  }

  const u32 stages;
  Position next, oldest;
};

// Makes a ring's consuming warpgroups use the tensor cores in turn, so that one multiplies while the others read their
// products. A turn lasts for LENGTH stages, and with a LENGTH of 0 nobody waits.
template <class Ring, int LENGTH>
class Turns {
  static_assert(LENGTH <= Ring::DEPTH, "deadlock: no stage of a turn is refilled until the other warpgroups have had theirs");
  static_assert(!LENGTH || (ARCH >= 80 && Ring::GROUPS > 1 && Ring::GROUPS < RING_BARRIER),
                "deadlock: turns need two or three warpgroups, and Turing's ring keeps them in step");

 public:
  __device__ __forceinline__ explicit Turns(int group) : group(group) {
    if (LENGTH && group == Ring::GROUPS - 1) pass();
  }

  __device__ __forceinline__ void wait() const {
    if (LENGTH) sync_threads(1 + group, 2 * WARPGROUP);
  }

  // Follows the start of each stage's products. `stage` counts from 0 at `wait`.
  __device__ __forceinline__ void pass_after(int stage) const {
    if (LENGTH && stage == LENGTH - 1) pass();
  }

  // Takes the turn that is left over, once every warpgroup has had the same number.
  __device__ __forceinline__ void finish() const {
    if (group == 0) wait();
  }

 private:
  __device__ __forceinline__ void pass() const {
    asm volatile("bar.arrive %0, %1;" :: "r"(1 + (group + 1) % Ring::GROUPS), "n"(2 * WARPGROUP) : "memory");
  }

  const int group;
};
