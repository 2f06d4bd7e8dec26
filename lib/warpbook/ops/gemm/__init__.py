"""Matrix products with the BLAS contract: C = alpha A B + beta C."""

from warpbook.ops.gemm.calls import GemmPlan, gemm
from warpbook.ops.gemm.geometry import Geometry

__all__ = ["GemmPlan", "Geometry", "gemm"]
