// Every codec, as kernels read it. row.cuh says what a codec offers.
#pragma once
#include "int8.cuh"
#include "product.cuh"
#include "rabitq.cuh"
#include "scalars.cuh"
