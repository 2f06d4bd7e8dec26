"""warpbook inside a PyTorch model. Needs PyTorch 2.9 or later. See docs/torch.md."""

from warpbook import released
from warpbook.torch.bags import QuantizedEmbedding, QuantizedEmbeddingBag
from warpbook.torch.operators import linear, matmul
from warpbook.torch.routing import accelerate, disable, enable

__all__ = ["QuantizedEmbedding", "QuantizedEmbeddingBag", "accelerate", "disable", "enable", "linear", "matmul"]

released.publish(globals())
