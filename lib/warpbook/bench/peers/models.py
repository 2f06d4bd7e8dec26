"""The models notebook's helpers: a network with a batch of real text, its passes, and the products in them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

from warpbook.bench.harness.cases import Skip

UNTRAINED = "untrained"  # a small encoder with random weights, which needs no download
TEMPERATURE = 20  # of the contrastive loss, as sentence encoders are trained


@dataclass(frozen=True)
class Network:
    """A model from token ids to hidden states, and one batch for it."""

    model: Any
    batch: Any

    def infer(self) -> Any:
        import torch

        with torch.no_grad():
            return self._embed()

    def train(self) -> list[Any]:
        """Returns the gradients of one step, and changes nothing."""
        import torch

        learning = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad(self.loss(), learning, allow_unused=True)
        return [gradient for gradient in gradients if gradient is not None]

    def loss(self) -> Any:
        """Each even sequence must pick out the next."""
        import torch

        vectors = self._embed()
        scores = TEMPERATURE * vectors[:-1:2] @ vectors[1::2].T
        return torch.nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))

    def in_float64(self) -> "Network":
        return replace(self, model=copy.deepcopy(self.model).double())

    def _embed(self) -> Any:
        states = self.model(self.batch)
        means = getattr(states, "last_hidden_state", states).mean(1)
        return means / means.norm(dim=1, keepdim=True)


def _require_torch(device: str) -> None:
    try:
        import torch
    except ModuleNotFoundError:
        raise Skip("torch is not installed: install warpbook's extra `models`") from None
    if device != "cpu" and not torch.cuda.is_available():
        raise Skip("this PyTorch was built without CUDA")


def train(kind: str, width: int, windows: int, steps: int, device: str) -> Network:
    """One of the networks of networks.py, trained here. Raises `Skip` with the reason."""
    _require_torch(device)
    from warpbook.bench.peers.networks import trained

    return trained(kind, width, windows, steps, device)


def load(model: str, sequences: int, tokens: int, device: str) -> Network:
    """A Hugging Face model by name or from a folder, reading Python's own manual. Raises `Skip` with the reason."""
    _require_torch(device)
    import torch

    try:
        network, ids = _untrained() if model == UNTRAINED else _pretrained(model)
    except ModuleNotFoundError as error:
        raise Skip(f"{error.name} is not installed: install warpbook's extra `models`") from None
    except (OSError, ValueError) as error:
        raise Skip(f"cannot load the model {model!r}: {error}") from None
    most = getattr(getattr(network, "config", None), "max_position_embeddings", tokens)
    if tokens > most:
        raise Skip(f"tokens is {tokens}; this model reads at most {most}")
    batch = torch.tensor(ids)[torch.arange(sequences * tokens) % len(ids)].reshape(sequences, tokens)
    return Network(network.float().eval().to(device), batch.to(device))  # without dropout, so that passes compare


def manual() -> str:
    return " ".join(topics.values())


def _pretrained(model: str) -> tuple[Any, list[int]]:
    from transformers import AutoModel, AutoTokenizer

    source = str(Path(model).expanduser())
    # Fused attention and downloaded kernels would hide the products.
    network = AutoModel.from_pretrained(source, attn_implementation="eager", use_kernels=False)
    ids = AutoTokenizer.from_pretrained(source)(manual(), verbose=False)["input_ids"]
    return network.get_encoder() if network.config.is_encoder_decoder else network, ids


def _untrained() -> tuple[Any, list[int]]:
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(64, 2, 256, activation="gelu", batch_first=True)
        return torch.nn.Sequential(torch.nn.Embedding(256, 64), layer), list(manual().encode())


class RecordedProduct(NamedTuple):
    direction: str  # "forward" or "backward"
    operands: tuple[Any, ...]  # a, b and perhaps a bias, with the strides that the model gave them


def products(network: Network, least_flops: float, every: int) -> dict[int, RecordedProduct]:
    """Every so many of one training step's products that have at least so much work, by their place among those."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    multiplying = {getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm")}
    found: dict[int, RecordedProduct] = {}
    count = 0

    class Recorder(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal count
            if operator in multiplying and 2 * args[-2].numel() * args[-1].shape[-1] >= least_flops:
                if count % every == 0:
                    direction = "forward" if torch.is_grad_enabled() else "backward"
                    found[count] = RecordedProduct(direction, tuple(x.detach() for x in (*args[-2:], *args[:-2])))
                count += 1
            return operator(*args, **(kwargs or {}))

    with Recorder():
        network.train()
    return found


def flops(network: Network, training: bool) -> int:
    """The work in all of a pass's products."""
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        network.train() if training else network.infer()
    return int(counter.get_total_flops())


@contextmanager
def tf32() -> Iterator[None]:
    import torch

    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
