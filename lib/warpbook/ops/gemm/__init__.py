"""Matrix products with the BLAS contract: C = alpha A B + beta C."""

from warpbook.ops.gemm.api import gemm
from warpbook.ops.gemm.geometry import Geometry
from warpbook.ops.gemm.prepared import GemmPlan

__all__ = ["GemmPlan", "Geometry", "gemm"]
