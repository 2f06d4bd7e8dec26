"""A file and how to read it, in the one piece of text that a command line has room for."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warpbook.datasets.files import matrix_names, read, read_batches
from warpbook.datasets.stored import Options
from warpbook.runtime.arrays import Array

OPTION = re.compile(r"(?:^|:)(name|header|columns|decimal|strict)=")
ANSWERS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Source:
    """The arguments of `read_vectors`, as `FILE[:NAME][:OPTION=VALUE]...` gives them."""

    path: Path
    name: str | None = None
    options: Options = field(default_factory=Options)

    @classmethod
    def parse(cls, text: str) -> "Source":
        """Both the file and the name may hold colons, so the longest path that exists wins."""
        file = text
        while file and not os.path.exists(Path(file).expanduser()):  # noqa: PTH110, Path.exists raises on a long text
            file = file.rpartition(":")[0]
        if not file:
            raise ValueError(f"there is no file {text!r}")
        name, *pairs = OPTION.split(text[len(file) + 1 :])
        options: dict[str, Any] = {"name": name} if name else {}
        for option, value in zip(pairs[::2], pairs[1::2], strict=True):
            if option in options:
                raise ValueError(f"{text!r} gives {option} twice")
            options[option] = value.strip("'\"")  # as our messages spell it
        for option in options.keys() & {"header", "strict"}:
            if options[option].lower() not in ANSWERS:
                raise ValueError(f"{option} is {options[option]!r} in {text!r}; it must be true or false")
            options[option] = ANSWERS[options[option].lower()]
        return cls(Path(file).expanduser(), options.pop("name", None), Options(**options))

    def read(self) -> Array:
        return read(self.path, self.name, self.options)

    def batches(self, batch_size: int = 100_000) -> Iterator[Array]:
        return read_batches(self.path, self.name, self.options, batch_size)

    def matrix_names(self) -> list[str]:
        return matrix_names(self.path, self.options)

    def without(self, ids: str) -> "Source":
        """The same vectors, of which the column `ids` is no dimension."""
        return replace(self, options=replace(self.options, ids=ids))

    def column(self, name: str) -> Array:
        """Another array of the same file that has one value for each row, such as the ids."""
        values = replace(self, name=name).read()
        if values.shape[1] != 1:
            raise ValueError(f"{name!r} in {self.path} has {values.shape[1]} values in each row; it must have one")
        return values[:, 0]
