"""The kernels' structs, and a plan's product stated in them. Their headers explain the fields."""

from pathlib import Path

from warpbook.ops.gemm import geometry
from warpbook.ops.gemm.geometry import Matrix, Product
from warpbook.ops.gemm.tilings import Tiling, count_tasks
from warpbook.runtime.kernels import ceil_div
from warpbook.runtime.structs import Pointer, Struct, f64, i64, u32

KERNELS = Path(__file__).parent / "kernels"


class Arguments(Struct, source=KERNELS / "problem.cuh", name="Arguments<float>"):
    a: Pointer
    b: Pointer
    bias: Pointer
    c: Pointer
    alpha: f64
    beta: f64


class Strides(Struct, source=KERNELS / "problem.cuh"):
    row: i64
    column: i64


class Axis(Struct, source=KERNELS / "problem.cuh"):
    size: i64
    a: i64
    b: i64
    bias: i64
    c: i64


class Shape(Struct, source=KERNELS / "problem.cuh"):
    m: i64
    n: i64
    k: i64
    k_per_split: i64
    a: Strides
    b: Strides
    bias: Strides
    c: Strides
    inner: Axis
    middle: Axis
    outer: Axis
    tiles_m: u32
    tiles_n: u32
    splits: u32
    tasks: u32


class Packed(Struct, source=KERNELS / "split.cuh"):
    a: Pointer
    b: Pointer
    stats: Pointer
    columns: u32
    k_tiles: u32
    a_blocks: u32
    a_warps: u32
    b_warps: u32


class Doubts(Struct, source=KERNELS / "doubts.cuh"):
    words: Pointer
    pieces: Pointer
    sample_size: u32
    is_sample: u32


arguments = Arguments(a=0, b=0, bias=0, c=0, alpha=0, beta=0).filler("a", "b", "bias", "c", "alpha", "beta")


def shape(product: Product, plan: Tiling) -> bytes:
    m, n, k = product.sizes
    axes = (*product.axes, *[geometry.Axis(1, 0, 0, 0, 0)] * 3)
    inner, middle, outer = (Axis(**axis._asdict()) for axis in axes[:3])
    return bytes(
        Shape(
            m=m,
            n=n,
            k=k,
            k_per_split=plan.k_per_split,
            a=_strides(product.a),
            b=_strides(product.b.transposed),
            bias=_strides(product.bias or Matrix(m, n, 0, 0)),
            c=_strides(product.c),
            inner=inner,
            middle=middle,
            outer=outer,
            tiles_m=ceil_div(m, plan.rows),
            tiles_n=ceil_div(n, plan.columns),
            splits=plan.splits,
            tasks=count_tasks(plan, product),
        )
    )


def into_partials(product: Product, splits: int) -> Product:
    """The same sums, with each split's written to a dense matrix of its own, which lies the same way round as C."""
    (m, n, _), axes = product.sizes, []
    stride = splits * m * n
    for axis in product.axes:
        axes.append(axis._replace(bias=0, c=stride))
        stride *= axis.size
    dense = Matrix(m, n, 1, m) if product.c.is_column_major else Matrix(m, n, n, 1)
    return product._replace(c=dense, bias=None, axes=tuple(axes))


def _strides(matrix: Matrix) -> Strides:
    return Strides(row=matrix.row_stride, column=matrix.column_stride)
