"""Matrix products with the BLAS contract: C = alpha A B + beta C."""

from warpbook.ops.gemm.api import gemm, route_of
from warpbook.ops.gemm.geometry import Geometry, product_of
from warpbook.ops.gemm.plan import microseconds_saved
from warpbook.ops.gemm.prepared import GemmPlan, view

__all__ = ["GemmPlan", "Geometry", "gemm", "microseconds_saved", "product_of", "route_of", "view"]
