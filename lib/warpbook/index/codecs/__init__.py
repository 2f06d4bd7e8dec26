"""Codecs turn the rows of an inverted list into bytes, and back. docs/internals/ivf.md says how to add one."""

from warpbook.index.codecs.codec import Codec, StorageError
from warpbook.index.codecs.int8 import Int8Codec
from warpbook.index.codecs.product import ProductCodec
from warpbook.index.codecs.rabitq import RabitqCodec
from warpbook.index.codecs.scalar import Float16Codec, Float32Codec

CODECS: list[type[Codec]] = [Float32Codec, Float16Codec, Int8Codec, RabitqCodec, ProductCodec]
STORAGES = {kind.storage: kind for kind in CODECS if kind.index_class == "IVFIndex"}

__all__ = ["CODECS", "STORAGES", "Codec", "Float32Codec", "ProductCodec", "RabitqCodec", "StorageError"]
