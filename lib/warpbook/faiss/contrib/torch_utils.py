"""Importing this makes indexes give tensors for tensors on the CPU too, and makes `reconstruct` give tensors."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from warpbook.faiss import tensors

tensors.torch_utils_imported = True


def using_stream(res: object, pytorch_stream: Any = None) -> AbstractContextManager[Any]:
    """Calls on tensors run on `pytorch_stream` inside this. They always run on PyTorch's current stream."""
    return nullcontext() if pytorch_stream is None else torch.cuda.stream(pytorch_stream)
