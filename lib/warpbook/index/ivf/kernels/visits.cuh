// What visits.cu hands to multiply.cu. A visit is one query probing one list.
#pragma once
#include "index.cuh"
#include "tiles.cuh"

constexpr int TILE_PAGES = TILE_ROWS / PAGE;
constexpr float FAINT = 0x1p-28f;  // float16 rounds x by at most 2^-11 * sqrt(x * x + FAINT), subnormals included

// One tile of a list, and a run of its visitors.
struct alignas(16) Task { int list, tile, first_visit, visits; };

// A row's bound is bias + scale * product + weight * (the row's norm: squared for L2, plain for inner product).
struct alignas(16) Terms { float bias, scale, weight; u32 start; };
