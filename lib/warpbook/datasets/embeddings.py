"""Real vectors that anyone can make again: a sentence encoder's embeddings of lines of text."""

import random
import re
import sysconfig
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from warpbook.runtime.arrays import Array

TEXT_SUFFIXES = (".py", ".pyi", ".md", ".rst", ".h", ".cuh", ".hpp")
LEAST_WORDS = 5  # a shorter line is mostly punctuation
TELLING_WORDS = 14  # lines that agree in so many first words count as one, since the model reads little more
LONGEST_LINE = 200  # characters; generated files have lines of megabytes
BATCH_TOKENS = 1 << 17  # fills a GPU, in about 1 GB for a small encoder


def file_lines(path: Path, rows: int | None) -> list[str]:
    """Blank lines too, so that a row's number is its line's."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            return [line.rstrip("\n") for line in file][:rows]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8 text: {error}") from None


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


def embed(lines: Sequence[str], model: str, tokens: int, device: str) -> Array:
    """A float32 row of unit length for each line: the mean of the model's last states over its first `tokens`."""
    return np.concatenate(list(_batches(lines, model, tokens, device)))


def _batches(lines: Sequence[str], model: str, tokens: int, device: str) -> Iterator[Array]:
    import torch
    from transformers import AutoModel, AutoTokenizer

    device = device if torch.cuda.is_available() else "cpu"
    source = str(Path(model).expanduser())
    wrapper = AutoTokenizer.from_pretrained(source)
    if not wrapper.is_fast:
        raise ValueError(f"{model} has no fast tokenizer, which embedding needs; choose a model with a tokenizer.json")
    tokenizer = wrapper.backend_tokenizer  # the wrapper is slower than a GPU's network
    tokenizer.enable_truncation(tokens)
    tokenizer.enable_padding()
    network = AutoModel.from_pretrained(source).to(device, torch.float32 if device == "cpu" else torch.float16).eval()
    step = max(1, BATCH_TOKENS // tokens)
    with torch.inference_mode(), tqdm(total=len(lines), unit="line", disable=None, leave=False) as bar:
        for start in range(0, len(lines), step):
            batch = tokenizer.encode_batch(lines[start : start + step])
            both = np.array([(line.ids, line.attention_mask) for line in batch])
            ids, mask = torch.from_numpy(both).to(device).transpose(0, 1).contiguous()
            states = network(ids, attention_mask=mask).last_hidden_state.float()
            yield torch.nn.functional.normalize((states * mask[..., None]).sum(1)).cpu().numpy()
            bar.update(len(batch))
