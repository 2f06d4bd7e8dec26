// The product of tiles.cuh, with A held in registers. Visitors are gathered from all over memory and used once, so they
// skip shared memory, and a scan's main loop needs no barrier.
#pragma once
#include "tiles.cuh"

// A thread's share of one slab of A. Of each of its two rows, it has the (lane % 4)-th word of every chunk.
struct HeldSlab {
  uint4 rows[2][2];

  __device__ __forceinline__ u32 word(int row, int chunk) const { return reinterpret_cast<const u32*>(rows[row])[chunk]; }
};

#if ARCH == 90

#define HELD_EIGHT(kind, i) kind(d[i]), kind(d[i + 1]), kind(d[i + 2]), kind(d[i + 3]), \
                            kind(d[i + 4]), kind(d[i + 5]), kind(d[i + 6]), kind(d[i + 7])
#define HELD_WGMMA(types, options, kind)                                                         \
  asm volatile(                                                                                  \
      "{.reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128" types " {"    \
      "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"           \
      "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,"     \
      "%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"      \
      "}, {%64,%65,%66,%67}, %68, p" options ";}"                                                \
      : HELD_EIGHT(kind, 0), HELD_EIGHT(kind, 8), HELD_EIGHT(kind, 16), HELD_EIGHT(kind, 24),    \
        HELD_EIGHT(kind, 32), HELD_EIGHT(kind, 40), HELD_EIGHT(kind, 48), HELD_EIGHT(kind, 56)   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(keep)))

__device__ __forceinline__ void multiply_held_step(Fragment& d, const u32 (&a)[4], u64 b, bool keep) {
  HELD_WGMMA("k16.f32.f16.f16", ", 1, 1, 0", "+f");
}
__device__ __forceinline__ void multiply_held_step(IntFragment& d, const u32 (&a)[4], u64 b, bool keep) {
  HELD_WGMMA("k32.s32.s8.s8", "", "+r");
}

#endif

// As `multiply_tile`. The slab must stay as it is until the products have been waited for.
template <class T>
__device__ __forceinline__ void multiply_held(FragmentOf<T>& d, const HeldSlab& slab, u32 b, bool keep) {
  if (ARCH != 90 && !keep) d = {};
#pragma unroll
  for (int step = 0; step < ROW_CHUNKS / 2; ++step) {
    const u32 a[4] = {slab.word(0, 2 * step), slab.word(1, 2 * step), slab.word(0, 2 * step + 1), slab.word(1, 2 * step + 1)};
#if ARCH == 90
    multiply_held_step(d, a, tile_descriptor(b) + 2 * step, keep || step);
#else
#pragma unroll
    for (int column = 0; column < TILE_ROWS; column += 16) {
      u32 b_part[4];
      load_b_step(b_part, b, step, column);
      multiply_step(&d[column / 2], a, b_part);
      multiply_step(&d[column / 2 + 4], a, b_part + 2);
    }
#endif
  }
}
