"""Compiles CUDA sources with NVRTC and keeps the result on disk. Needs no GPU.

CuPy's own compile step is not used: it adds -ftz=true, which flushes subnormals and so changes answers.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from warpbook.runtime.devices import Card

SHARED_HEADERS = Path(__file__).parents[1] / "cuda"
CACHE_BYTES = 1 << 30


def compile_kernels(card: Card, source: Path, names: Sequence[str]) -> tuple[bytes, list[str]]:
    """A cubin with the kernels `names` (C++ expressions such as "scan<float, 4>"), and their symbols in it."""
    from cuda.core import Program

    program = Program(source.read_text(encoding="utf-8"), "c++", _options(card, source))
    compiled = program.compile("cubin", name_expressions=tuple(names))
    return bytes(compiled.code), [compiled.symbol_mapping[name].decode() for name in names]


def cached_kernel(card: Card, source: Path, name: str) -> tuple[bytes, str]:
    """The cubin and symbol of one kernel, from the disk cache if it is there and whole."""
    from cuda.bindings import nvrtc

    # No path is part of the key, so a cache serves every checkout and environment with the same sources.
    inputs = (nvrtc.nvrtcVersion()[1:], target(card), card.arch, card.max_shared, name, _text_with_headers(source))
    key = _digest(repr(inputs).encode() + Path(__file__).read_bytes())  # this file holds the options
    # An entry is a digest of the rest, the symbol, a newline and the cubin: the driver can crash on a damaged cubin.
    with suppress(OSError), _open_cache() as cache:
        entry = cache.get(key) or b""
        digest, content = entry[:32], entry[32:]
        if digest == _digest(content):
            stored_symbol, _, cubin = content.partition(b"\n")
            return cubin, stored_symbol.decode()
    cubin, (symbol,) = compile_kernels(card, source, [name])
    content = symbol.encode() + b"\n" + cubin
    with suppress(OSError), _open_cache(CACHE_BYTES) as cache:  # a read-only or full cache only costs time
        cache[key] = _digest(content) + content
    return cubin, symbol


def target(card: Card) -> str:
    """What to compile for. A cubin also runs on later cards of its generation: one for sm_100 runs on sm_103."""
    from cuda.bindings import nvrtc

    if card.arch == 90:
        return "sm_90a"
    generation = range(card.capability // 10 * 10, card.capability + 1)
    if known := [capability for capability in nvrtc.nvrtcGetSupportedArchs()[1] if capability in generation]:
        return f"sm_{max(known)}"
    _, major, minor = nvrtc.nvrtcVersion()
    raise ValueError(
        f"{card.name} is sm_{card.capability}, which NVRTC {major}.{minor} cannot compile for; upgrade to a CUDA that "
        "knows it, by installing warpbook's extra `cu13` in a new environment, or use device='cpu'"
    )


def _text_with_headers(source: Path) -> list[str]:
    files = [source.resolve()]
    for file in files:
        for name in re.findall(r'#include "(.+)"', file.read_text(encoding="utf-8")):
            header = (file.parent / name if (file.parent / name).exists() else SHARED_HEADERS / name).resolve()
            if header not in files:
                files.append(header)
    return [file.read_text(encoding="utf-8") for file in files]


def _options(card: Card, source: Path) -> Any:
    from cuda.core import ProgramOptions
    from cuda.pathfinder import find_nvidia_header_directory

    return ProgramOptions(
        name=source.name,
        arch=target(card),
        std="c++17",
        define_macro=[("ARCH", str(card.arch)), ("MAX_SHARED", str(card.max_shared))],
        include_path=[str(source.parent), str(SHARED_HEADERS), find_nvidia_header_directory("cudart")],
    )


def _open_cache(most_bytes: int | None = None) -> Any:
    """With a limit, opening it goes through every entry, so only a writer gives one."""
    from cuda.core.utils import FileStreamProgramCache

    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warpbook"
    return FileStreamProgramCache(os.environ.get("WARPBOOK_CACHE") or default, max_size_bytes=most_bytes)


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
