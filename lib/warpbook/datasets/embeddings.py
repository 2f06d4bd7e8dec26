"""Real vectors that anyone can make again: a sentence encoder's embeddings of lines of text."""

import random
import re
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from warpbook.runtime.arrays import Array

TEXT_SUFFIXES = (".py", ".pyi", ".md", ".rst", ".h", ".cuh", ".hpp")
LEAST_WORDS = 5  # a shorter line is mostly punctuation
TELLING_WORDS = 14  # lines that agree in so many first words count as one
LONGEST_LINE = 200  # characters; generated files have lines of megabytes
TOKENIZED_LINES = 1 << 15
BATCH_TOKENS = 1 << 17  # fills a GPU, in about 1 GB for a small encoder


def file_lines(path: Path, rows: int | None) -> list[str]:
    """Blank lines too, so that a row's number is its line's."""
    with path.expanduser().open(encoding="utf-8-sig") as file:
        return [line.rstrip("\n") for line in islice(file, rows)]


def package_lines(rows: int | None) -> list[str]:
    """Distinct lines of the installed packages, shuffled. Like any corpus, they have clusters and near-duplicates."""
    root = Path(sysconfig.get_paths()["purelib"])
    files = sorted(path for path in root.rglob("*") if path.suffix in TEXT_SUFFIXES and path.is_file())
    distinct: dict[str, str] = {}
    with ProcessPoolExecutor() as pool:
        for lines in pool.map(_lines_by_words, files, chunksize=64):
            distinct |= lines
    return random.Random(0).sample(list(distinct.values()), min(len(distinct), rows or len(distinct)))


def _lines_by_words(path: Path) -> dict[str, str]:
    lines = path.read_text("utf-8", errors="ignore").splitlines()
    words = (re.findall("[A-Za-z]{2,}", line[:LONGEST_LINE]) for line in lines)
    return {
        " ".join(own[:TELLING_WORDS]).lower(): line.strip()[:LONGEST_LINE]
        for line, own in zip(lines, words, strict=True)
        if len(own) >= LEAST_WORDS
    }


def embed(lines: Sequence[str], model: str, tokens: int | None, device: str) -> tuple[Array, int]:
    """A float32 row of unit length for each line, and the number of lines that were cut.

    A row is the mean of the model's last states over the line's first `tokens`: by default, as many as it can read.
    """
    import torch
    from transformers import AutoModel, AutoTokenizer

    device = device if torch.cuda.is_available() else "cpu"
    source = str(Path(model).expanduser())
    wrapper = AutoTokenizer.from_pretrained(source)
    if not wrapper.is_fast:
        raise ValueError(f"{model} has no fast tokenizer, which embedding needs; choose a model with a tokenizer.json")
    tokenizer = wrapper.backend_tokenizer  # the wrapper is slower than a GPU's network
    network = AutoModel.from_pretrained(source, use_kernels=False)  # which would need another package
    network = network.to(device, torch.float32 if device == "cpu" else torch.float16).eval()
    limit = min(wrapper.model_max_length, getattr(network.config, "max_position_embeddings", sys.maxsize))
    if tokens is not None and tokens > limit:
        raise ValueError(f"--tokens is {tokens:,}; {model} reads at most {limit:,}")
    tokenizer.enable_truncation(tokens or limit)
    tokenizer.no_padding()
    vectors, cut = np.empty((len(lines), network.config.hidden_size), np.float32), 0
    with torch.inference_mode(), tqdm(total=len(lines), unit="line", disable=None, leave=False) as bar:
        for start in range(0, len(lines), TOKENIZED_LINES):
            encoded = tokenizer.encode_batch(lines[start : start + TOKENIZED_LINES])
            cut += sum(bool(line.overflowing) for line in encoded)
            for rows, padded in _padded_batches([line.ids for line in encoded]):
                ids, mask = torch.from_numpy(padded).to(device)
                states = network(ids, attention_mask=mask).last_hidden_state.float()
                vectors[start + rows] = torch.nn.functional.normalize((states * mask[..., None]).sum(1)).cpu().numpy()
                bar.update(len(rows))
    return vectors, cut


def _padded_batches(lines: list[list[int]]) -> Iterator[tuple[Array, Array]]:
    """Row numbers, and their tokens stacked on their masks. Lines of like length go together, so little is padding."""
    lengths = np.array([len(line) for line in lines])
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = max(1, lengths[order[0]])
        rows, order = np.split(order, [max(1, BATCH_TOKENS // longest)])
        mask = np.arange(longest) < lengths[rows, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = [token for row in rows for token in lines[row]]
        yield rows, np.stack([ids, mask])
