"""Results get published, so they name a file without the folders that say whose it is."""

import hashlib
import os
import re
import site
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from warpbook.bench.harness.data import sources_of

# In a traceback a path follows a colour code, which ends in a digit and "m".
_PATH_START = re.compile(r"(?:(?<=\dm)|(?<![\w.~]))(?:~|\.\.?|[A-Za-z]:)?[/\\]")
_FOLDER = re.compile(r"[^/\\\n]{0,255}[/\\]")
_IMPORT_ROOTS = {*map(Path, site.getsitepackages()), Path(__file__).parents[3]}


def without_paths(value: Any) -> Any:
    """Text, or lists and dicts of it, with each path on this machine cut down to its file's name.

    A module keeps its package, as in numpy/linalg/_linalg.py.
    """
    if isinstance(value, Mapping):
        # A notebook holds its pictures as base64, which has slashes.
        return {key: item if key == "image/png" else without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    if not isinstance(value, str | Path):
        return value
    text, position = str(value), 0
    if Path.home().name:  # at the end of a path, its name would be left
        text = re.sub(rf"{re.escape(str(Path.home()))}(?![\w./\\-])", "~", text)
    while start := _PATH_START.search(text, position):
        end = start.end()
        while (folder := _FOLDER.match(text, end)) and _is_private_folder(text[start.start() : end], folder[0]):
            end = folder.end()
        if text[start.start() : end].strip("/\\"):
            text, position = text[: start.start()] + text[end:], start.start()
        else:
            position = end
    return text


def _is_private_folder(parent: str, name: str) -> bool:
    # Unlike Path's methods, these take any text.
    return os.path.isdir(os.path.expanduser(parent + name)) and Path(os.path.expanduser(parent)) not in _IMPORT_ROOTS  # noqa: PTH111, PTH112


def published(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A notebook's parameters as its results show them. `data` loses its folders even if they are relative."""
    shown = dict(parameters)
    for path, start in zip(_data_paths(parameters), ("^", "(?<=:queries=)"), strict=False):
        if path.name:
            shown["data"] = re.sub(rf"{start}(\./)?({re.escape(f'{path.parent}{os.sep}')})?", "", str(shown["data"]))
    return dict(without_paths(shown))


def described(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """For run.json: the parameters, and the SHA-256 of each file that `data` names, or of a folder's files."""
    hashes = " ".join(_hash(path.resolve(), path.stat().st_mtime_ns) for path in _data_paths(parameters))
    return {"parameters": published(parameters), "data_sha256": hashes or None}


def _data_paths(parameters: Mapping[str, Any]) -> list[Path]:
    try:
        return [source.path for source in sources_of(str(parameters.get("data") or "")) if source]
    except ValueError:  # a notebook of the user's may mean something else by it
        return []


@cache
def _hash(path: Path, modified: int) -> str:
    digest = hashlib.sha256()
    for part in filter(Path.is_file, [path, *sorted(path.rglob("*"))]):
        with part.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
