"""Row-wise quantization of embedding tables, in FBGEMM's fused formats."""

from warpbook.ops.quantize.api import dequantize_rowwise, quantize_rowwise

__all__ = ["dequantize_rowwise", "quantize_rowwise"]
