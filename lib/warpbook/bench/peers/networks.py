"""Small networks of different kinds, which the models notebook trains on the words of Python's own manual.

Untrained networks flatter a product: they have no peaked softmax, dead units or vanishing gradients. Each network here
takes windows of words and returns its loss. Importing this imports PyTorch.
"""

import re

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from warpbook.bench.peers.models import TEMPERATURE, Network, manual

WINDOW = 64  # words
CLASSES = 16


def _activation(x: Tensor) -> Tensor:
    """ReLU's zeros, but without its kink, at which a last bit of rounding could change the gradient that is checked."""
    return x.relu().square()


class _Words(nn.Module):  # type: ignore[misc]
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding, self.width = nn.Embedding(vocabulary, width), width

    def linear_layers(self, *sizes: tuple[float, float]) -> nn.ModuleList:
        """Their inputs and outputs are given as multiples of the width."""
        return nn.ModuleList(nn.Linear(int(a * self.width), int(b * self.width)) for a, b in sizes)

    def next_word_loss(self, states: Tensor, words: Tensor) -> Tensor:
        scores = states[:, :-1].flatten(0, 1) @ self.embedding.weight.T / self.width**0.5
        return cross_entropy(scores, words[:, 1:].flatten())


class Language(_Words):
    """A transformer that predicts the next word, with its attention written out."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, width)
        self.places = nn.Parameter(torch.randn(WINDOW, width))
        self.blocks = nn.ModuleList(self.linear_layers((1, 3), (1, 1), (1, 4), (4, 1)) for _ in range(2))

    def forward(self, words: Tensor) -> Tensor:
        x = self.embedding(words) + self.places
        future = torch.full((WINDOW, WINDOW), -torch.inf, dtype=x.dtype, device=x.device).triu(1)
        for inputs, output, up, down in self.blocks:
            q, k, v = inputs(nn.functional.rms_norm(x, x.shape[-1:])).unflatten(2, (3, 8, -1)).permute(2, 0, 3, 1, 4)
            weights = (q @ k.mT / q.shape[-1] ** 0.5 + future).softmax(-1)
            x = x + output((weights @ v).transpose(1, 2).flatten(2))
            x = x + down(nn.functional.gelu(up(nn.functional.rms_norm(x, x.shape[-1:]))))
        return self.next_word_loss(x, words)


class Classifier(_Words):
    """Learns a label for each word by heart, so that its gradients are half zeros and span dozens of binary orders."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, width)
        self.hidden, self.labels = self.linear_layers((1, 2), (2, 2), (2, 2)), nn.Linear(2 * width, CLASSES)

    def forward(self, words: Tensor) -> Tensor:
        x = self.embedding(words.flatten())
        for layer in self.hidden:
            x = _activation(layer(nn.functional.rms_norm(x, x.shape[-1:])))
        return cross_entropy(self.labels(x), words.flatten() % CLASSES)


class Autoencoder(_Words):
    """Rebuilds pairs of words from a wide code, nearly all of which it learns to leave at zero."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, width)
        self.embedding.requires_grad_(False)
        self.encoder, self.decoder = self.linear_layers((1, 8), (8, 1))

    def forward(self, words: Tensor) -> Tensor:
        x = self.embedding(words) + self.embedding(words.roll(1, 1))
        code = _activation(self.encoder(x))
        return (self.decoder(code) - x).square().mean() + 4 * code.mean()


class Recurrent(_Words):
    """An LSTM that predicts the next word. Its gates saturate, and its gradients fade from step to step."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, width)
        self.from_word, self.from_state = self.linear_layers((1, 4), (1, 4))

    def forward(self, words: Tensor) -> Tensor:
        words = words.reshape(-1, 8)
        inputs = self.from_word(self.embedding(words))
        state = cell = torch.zeros_like(inputs[:, 0, : self.width])
        states = []
        for step in inputs.unbind(1):
            keep, take, give, new = (step + self.from_state(state)).chunk(4, 1)
            cell = keep.sigmoid() * cell + take.sigmoid() * new.tanh()
            states.append(state := give.sigmoid() * cell.tanh())
        return self.next_word_loss(8 * torch.stack(states, 1), words)


class Retriever(_Words):
    """Two towers, in which each pair of words must pick out the next pair among all those of its batch."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, width)
        self.towers = nn.ModuleList(self.linear_layers((2, 4), (4, 0.5)) for _ in range(2))

    def forward(self, words: Tensor) -> Tensor:
        pairs = self.embedding(words).reshape(-1, 2 * self.width)
        (up, down), (other_up, other_down) = self.towers
        queries = normalize(down(nn.functional.silu(up(pairs[:-1]))))
        answers = normalize(other_down(nn.functional.silu(other_up(pairs[1:]))))
        return cross_entropy(TEMPERATURE * queries @ answers.T, torch.arange(len(queries), device=words.device))


KINDS = {kind.__name__.lower(): kind for kind in (Language, Classifier, Autoencoder, Recurrent, Retriever)}


class Trained(Network):
    def loss(self) -> Tensor:
        return self.model(self.batch)


def trained(kind: str, width: int, windows: int, steps: int, device: str) -> Trained:
    """A network after so many steps of Adam, with a further batch of `windows`."""
    vocabulary, numbers = np.unique(re.findall(r"\w+|\S", manual()), return_inverse=True)
    text = torch.tensor(numbers, device=device).unfold(0, WINDOW, 1)
    starts = np.random.default_rng(0).integers(len(text), size=(steps + 1, windows))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = KINDS[kind](len(vocabulary), width).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for batch in starts[1:]:
        with torch.autocast("cuda", torch.bfloat16, enabled=text.is_cuda):  # only to be done sooner
            loss = model(text[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return Trained(model, text[starts[0]])
