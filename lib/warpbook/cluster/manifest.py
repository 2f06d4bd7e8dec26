"""The JSON file that makes a folder of Faiss files one sharded index."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, PositiveInt, StringConstraints, ValidationError

from warpbook.runtime.files import replacing

NAME = "manifest.json"

FileName = Annotated[str, StringConstraints(pattern=r"^[\w-]+\.faiss$")]  # so it cannot lead out of the folder


class IndexFile(BaseModel):
    file: FileName
    rows: NonNegativeInt


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    dim: PositiveInt
    nlist: PositiveInt
    storage: str | None = None  # an IVF index has this, and an IVF-PQ index the next four
    m: PositiveInt | None = None
    nbits: PositiveInt | None = None
    rotate: bool | None = None
    refine: NonNegativeInt | NonNegativeFloat | None = None
    metric: str
    nprobe: PositiveInt
    trained: IndexFile  # what training learnt, without rows, from which later shards are made
    shards: list[IndexFile]

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / NAME).read_bytes())
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise ValueError(f"{folder / NAME} is not a sharded index's manifest ({cause})") from None

    def write(self, folder: Path) -> None:
        with replacing(folder / NAME) as file:
            file.write(self.model_dump_json(indent=1, exclude_none=True).encode())

    def files(self) -> set[str]:
        return {entry.file for entry in (self.trained, *self.shards)}
