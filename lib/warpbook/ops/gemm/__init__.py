"""Matrix products with the BLAS contract: C = alpha A B + beta C."""

from warpbook.ops.gemm.calls import gemm
from warpbook.ops.gemm.geometry import Geometry
from warpbook.ops.gemm.plan import GemmPlan

__all__ = ["GemmPlan", "Geometry", "gemm"]
