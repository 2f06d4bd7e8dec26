"""Row-wise quantization of embedding tables in FBGEMM's formats, and the parts of it that the lookups share."""

from warpbook.ops.quantize.api import as_whole_numbers, dequantize_rowwise, quantize_rowwise
from warpbook.ops.quantize.cpu import gather, narrow, read_codes, read_scales_and_biases
from warpbook.ops.quantize.encoding import is_plausible
from warpbook.ops.quantize.errors import require_format
from warpbook.ops.quantize.flags import Flag, take_shortcut
from warpbook.ops.quantize.format import Format, choose_format, packed_columns, result_type
from warpbook.ops.quantize.gpu import result_c_type

__all__ = [
    "Flag",
    "Format",
    "as_whole_numbers",
    "choose_format",
    "dequantize_rowwise",
    "gather",
    "is_plausible",
    "narrow",
    "packed_columns",
    "quantize_rowwise",
    "read_codes",
    "read_scales_and_biases",
    "require_format",
    "result_c_type",
    "result_type",
    "take_shortcut",
]
