// Rearranges complex matrices, so that the real kernels can multiply them. complex.py says how.
#include "problem.cuh"

struct Complex {
  double real, imaginary;

  // A real factor scales each part alone, so that infinity in one does not make NaN of the other.
  template <class T>
  __device__ Complex times(const AlignedVector<T, 2>& x) const {
    if (imaginary == 0) return {real * x[0], real * x[1]};
    return {real * x[0] - imaginary * x[1], real * x[1] + imaginary * x[0]};
  }
  __device__ void operator+=(Complex x) { real += x.real, imaginary += x.imaginary; }
};

constexpr int SIDE = 16;

// C = alpha A + beta C + bias, for m x n complex matrices of any strides. A and the bias may be null. With EXPANDS, each
// value is followed by i times itself, half of C's row stride further on.
//
// A warp takes 4 x 8 values, so that it reads and writes whole sectors of memory whichever way each matrix lies.
template <class T, bool EXPANDS>
__global__ void __launch_bounds__(SIDE * SIDE)
combine(const Arguments<AlignedVector<T, 2>> given, const Shape shape, const double alpha_imaginary, const double beta_imaginary) {
  const Task task = shape.task(blockIdx.x);
  const Problem<AlignedVector<T, 2>> p(given, shape, task.batch, 0);
  const int warp = threadIdx.x / WARP;
  const i64 row = i64(task.tile_m) * SIDE + warp / 2 * 4 + lane() / 8, column = i64(task.tile_n) * SIDE + warp % 2 * 8 + lane() % 8;
  if (!p.holds(row, column)) return;
  AlignedVector<T, 2>* const place = p.output(row, column);
  Complex sum = {};
  if (given.a) sum += Complex{p.alpha, alpha_imaginary}.times(*p.a.at(row, column));
  if (p.beta != 0 || beta_imaginary != 0) sum += Complex{p.beta, beta_imaginary}.times(*place);
  if (given.bias) sum += Complex{1, 0}.times(p.bias[row * p.bias_strides.row + column * p.bias_strides.column]);
  *place = {T(sum.real), T(sum.imaginary)};
  if (EXPANDS) place[p.c_strides.row / 2] = {T(-sum.imaginary), T(sum.real)};
}
