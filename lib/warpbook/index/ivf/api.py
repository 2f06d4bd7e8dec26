"""`IVFPQIndex`: checks each call, picks the device's path, and moves the index from one state to the next."""

import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np

from warpbook.index.codecs.quantizer import Quantizer, kmeans_for
from warpbook.index.files import faiss_file
from warpbook.index.ivf import cpu, gpu
from warpbook.index.ivf.arguments import as_float32, as_ids, chunks, new_ids, require_ids_fit
from warpbook.index.ivf.lists import RUN_ROWS, Lists
from warpbook.ops.kmeans.sampling import ROWS_PER_CENTRE, sample
from warpbook.ops.knn.vectors import METRICS, as_vectors, require_finite
from warpbook.runtime.arrays import Array, ArrayLike, array_module, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.checks import one_of, whole_number
from warpbook.runtime.devices import choose_card
from warpbook.runtime.files import replacing
from warpbook.runtime.memory import refuse_capture, scratch_budget
from warpbook.runtime.streaming import chunk_slices

ID_STORAGES = ("int64", "int32", "host")
DECODED_VALUES = 1 << 23  # at a time


class State(NamedTuple):
    """Replaced in one assignment, so an index is never half changed, and readers need no lock."""

    quantizer: Quantizer | None = None
    lists: Lists | None = None
    next_id: int = 0


class IVFPQIndex:
    """Approximate nearest neighbours among vectors that are compressed to `m` codes of `nbits` bits each.

    Each vector is kept in the list of its nearest of `nlist` centres, and a search reads `nprobe` of the lists.
    `id_storage` is "int64" or "int32" to keep ids beside the codes, or "host" to keep them off the GPU.
    """

    def __init__(
        self,
        dim: int,
        nlist: int,
        m: int,
        nbits: int = 8,
        *,
        metric: str = "l2",
        id_storage: str = "int64",
        device: str | None = None,
    ) -> None:
        self.dim, self.nlist = whole_number(dim, "dim", at_least=1), whole_number(nlist, "nlist", at_least=1)
        self.m, self.nbits = (
            whole_number(m, "m", at_least=1),
            one_of(whole_number(nbits, "nbits"), "nbits", range(4, 9)),
        )
        if max(self.dim, self.nlist) > faiss_file.MAX_SIZE:
            raise ValueError(f"dim is {dim} and nlist is {nlist}; each must be at most {faiss_file.MAX_SIZE}")
        if self.dim % self.m:
            raise ValueError(f"m is {m}; it must divide dim, which is {dim}")
        self.metric = one_of(metric, "metric", METRICS)
        self.id_storage = one_of(id_storage, "id_storage", ID_STORAGES)
        self.nprobe = 1
        self._card = choose_card(device)
        self._path: Any = cpu if self._card is None else gpu
        self._state, self._writing = State(), threading.Lock()

    @property
    def nprobe(self) -> int:
        """How many lists a search reads unless told otherwise."""
        return self._nprobe

    @nprobe.setter
    def nprobe(self, value: int) -> None:
        self._nprobe = min(whole_number(value, "nprobe", at_least=1), 2**63 - 1)

    @property
    def device(self) -> str:
        return "cpu" if self._card is None else f"cuda:{self._card.index}"

    @property
    def is_trained(self) -> bool:
        return self._state.quantizer is not None

    @property
    def list_sizes(self) -> Array:
        """How many vectors each list holds, as a NumPy array."""
        lists = self._state.lists
        with self._call("list_sizes"):
            return np.zeros(self.nlist, np.int64) if lists is None else to_host(lists.sizes).copy()

    @property
    def nbytes(self) -> int:
        """The memory of the centres, the codebooks and the lists, reserved room and ids on the host included."""
        return sum(part.nbytes for part in self._state[:2] if part is not None)

    def __len__(self) -> int:
        lists = self._state.lists
        return 0 if lists is None else lists.count

    def __repr__(self) -> str:
        held = f"{len(self):,} vectors" if self.is_trained else "untrained"
        options = f"metric={self.metric!r}, id_storage={self.id_storage!r}, device={self.device!r}"
        return f"<IVFPQIndex({self.dim}, {self.nlist}, {self.m}, {self.nbits}, {options}), {held}>"

    def train(self, x: ArrayLike, *, seed: int = 0) -> None:
        """Learns the centres and codebooks from at most 256 rows of `x` for each. No other row is read."""
        seed, centres = whole_number(seed, "seed"), max(self.nlist, 2**self.nbits)
        with self._writing, self._call("train", x) as call:
            x = as_vectors(x, "x", self.dim)
            if len(self):
                raise ValueError(f"the index already holds {len(self):,} vectors; only an empty index can be trained")
            if len(x) < centres:
                raise ValueError(
                    f"x has {len(x)} rows; training {self.nlist} centres and {2**self.nbits} codewords "
                    f"needs at least {centres} rows"
                )
            with Call(None if is_cupy(x) else "cpu", x):  # on whichever GPU holds it
                rows = sample(x, ROWS_PER_CENTRE * centres, seed)
            rows = self._prepared(call.place(rows))
            kmeans, inner_product = kmeans_for(rows), self.metric != "l2"
            try:
                coarse_rows = sample(rows, ROWS_PER_CENTRE * self.nlist, seed)
                values = kmeans.train_centres(coarse_rows, self.nlist, seed=seed, spherical=inner_product)
                coarse = kmeans.Centres(values, inner_product)
                codebooks = kmeans.train_codebooks(rows, coarse, self.m, self.nbits, seed=seed)
            except ValueError:
                require_finite(x, "x")
                raise
            self._commit(Quantizer(coarse, codebooks, inner_product), self._lists(), self._state.next_id)

    def reserve(self, n: int) -> None:
        """Makes room for `n` vectors in all, so that adding up to that many allocates no more."""
        n = whole_number(n, "n")
        with self._writing, self._call("reserve"):
            self._commit(self._state.quantizer, self._lists().with_room(n), self._state.next_id)

    def add(
        self, x: ArrayLike, ids: ArrayLike | None = None, *, max_memory: int | None = None, progress: bool = False
    ) -> Any:
        """Adds all rows of `x` or, if it fails, none, and returns their ids.

        Without `ids`, rows are numbered on from the highest id that the index has held.
        Host input is streamed through the GPU, within `max_memory` bytes of scratch.
        """
        with self._writing, self._call("add", x, ids) as call:
            quantizer, lists, next_id = self._trained("add")
            x = as_vectors(x, "x", self.dim)
            lists, bad = lists.with_room(lists.count + len(x), spare=True), array_module(lists.codes).zeros(1, np.int32)
            ids, highest = new_ids(call, x, ids, next_id, self.id_storage)
            for rows, chunk in chunks(call, x, self.nlist, max_memory, progress):
                if rows.start and to_host(bad)[0]:  # waiting for the chunk before also lets Ctrl-C be heard
                    break
                labels, codes = quantizer.encode(self._prepared(chunk), bad)
                lists = self._path.append(self._card, lists, labels, codes, ids[rows])
            if to_host(bad)[0]:
                require_finite(x, "x")
                raise ValueError("x holds a value that is infinite in float32; every value must be finite")
            result = call.result(ids)
            self._commit(quantizer, lists, max(next_id, highest + 1))
            return result

    def search(
        self,
        queries: ArrayLike,
        k: int,
        nprobe: int | None = None,
        *,
        max_memory: int | None = None,
        progress: bool = False,
    ) -> tuple[Any, Any]:
        """The distances and ids of each query's best `k` vectors in the `nprobe` lists nearest to it.

        Squared L2 distances ascend, and similarities descend. Where the lists run out, ids are -1.
        """
        k = whole_number(k, "k", at_least=1)
        nprobe = min(self.nlist, self.nprobe if nprobe is None else whole_number(nprobe, "nprobe", at_least=1))
        with self._call("search", queries) as call:
            quantizer, lists, _ = state = self._trained("search")
            queries = as_vectors(queries, "queries", self.dim)
            distances, ids = (call.output(None, (len(queries), k), dtype) for dtype in (np.float32, np.int64))
            # A third each for the queries with their probes and best rows, for finding the probes, and for the scan.
            third = scratch_budget(self._card, max_memory) // 3
            chunk_rows = max(1, third // (12 * self.dim + 32 * nprobe + 32 * min(k, lists.count)))
            for rows in chunk_slices(len(queries), chunk_rows, progress=progress):
                chunk = self._prepared(call.place(queries[rows]))
                try:
                    probes = quantizer.probes(chunk, nprobe, third)
                except ValueError:
                    require_finite(queries, "queries")
                    raise
                self._path.search(self._card, *state[:2], chunk, probes, (distances[rows], ids[rows]), third)
                del chunk, probes  # the next ones take their place
            return call.result(distances), call.result(ids)

    def remove(self, ids: ArrayLike) -> int:
        """Removes every vector that has one of `ids`, and returns how many there were."""
        with self._writing, self._call("remove", ids):
            wanted, (quantizer, old, next_id) = to_host(as_ids(ids)), self._state
            if old is None or not len(slots := old.find(wanted)[0]):
                return 0
            new = old.emptied()
            for run in old.runs_without(slots):
                new = self._path.append(self._card, new, old.labels_at(run), old.codes_at(run), old.ids_at(run))
            self._commit(quantizer, new, next_id)
            return len(slots)

    def reconstruct(self, ids: ArrayLike) -> Any:
        """The vectors that the codes of `ids` stand for, one row each. A repeated id gives its first vector."""
        with self._call("reconstruct", ids) as call:
            quantizer, lists, _ = self._trained("reconstruct")
            slots = lists.first_slots(to_host(as_ids(ids)))
            vectors = call.output(None, (len(slots), self.dim), np.float32)
            for rows in chunk_slices(len(slots), max(1, DECODED_VALUES // self.dim)):
                run = call.place(slots[rows])
                vectors[rows] = quantizer.origins[lists.labels_at(run)] + quantizer.residuals(lists.codes_at(run))
            return call.result(vectors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file that `faiss.read_index` opens. Until it is complete, an earlier one stays whole."""
        with replacing(path) as file:
            self._write(file, self._state)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        metric: str | None = None,
        id_storage: str = "int64",
        device: str | None = None,
    ) -> Self:
        """Opens a Faiss `IndexIVFPQ` file. Cosine is stored as inner product, and `metric="cosine"` restores it."""
        with Path(path).open("rb") as file:
            data = np.memmap(file, np.uint8, "r") if os.fstat(file.fileno()).st_size else np.empty(0, np.uint8)
        return cls._read(np.asarray(data), os.fspath(path), metric, id_storage, device)

    def __reduce__(self) -> tuple[Any, tuple[bytes, str, str, int]]:
        file, state = io.BytesIO(), self._state
        self._write(file, state)
        return self._unpickle, (file.getvalue(), self.metric, self.id_storage, state.next_id)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self._copy_to(self.device)

    __copy__ = __deepcopy__

    def _copy_to(self, device: str | None) -> Self:
        return self._unpickle(*self.__reduce__()[1], device)

    @classmethod
    def _unpickle(cls, data: bytes, metric: str, id_storage: str, next_id: int, device: str | None = None) -> Self:
        index = cls._read(np.frombuffer(data, np.uint8), "the pickled index", metric, id_storage, device)
        index._state = index._state._replace(next_id=next_id)
        return index

    def _write(self, file: BinaryIO, state: State) -> None:
        quantizer, lists, _ = state
        shape, inner_product = (self.dim, self.nlist, self.m, self.nbits, self.nprobe), self.metric != "l2"
        if quantizer is None or lists is None:
            untrained = faiss_file.Description(*shape, inner_product, inner_product, True, None, None)
            return faiss_file.write(file, untrained, np.empty(0, np.int64), [])
        with self._call("save"):
            options = (inner_product, quantizer.coarse.inner_product, quantizer.by_residual)
            learnt = to_host(quantizer.coarse.values), to_host(quantizer.codebooks)
            faiss_file.write(
                file, faiss_file.Description(*shape, *options, *learnt), to_host(lists.sizes), lists.each()
            )

    @classmethod
    def _read(cls, data: Array, name: str, metric: str | None, id_storage: str, device: str | None) -> Self:
        stored, stored_lists = faiss_file.read(data, name)
        allowed = METRICS[1:] if stored.inner_product else METRICS[:1]
        metric = one_of(allowed[0] if metric is None else metric, f"metric for {name}", allowed)
        index = cls(stored.dim, stored.nlist, stored.m, metric=metric, id_storage=id_storage, device=device)
        index.nbits, index.nprobe = stored.nbits, stored.nprobe  # Faiss also makes codes of under 4 bits
        if stored.centres is None:
            return index
        lowest = min((int(ids.min()) for _, _, ids in stored_lists), default=0)
        highest = max((int(ids.max()) for _, _, ids in stored_lists), default=-1)
        require_ids_fit(name, lowest, highest, id_storage, negative=True)
        with index._call("load") as call:
            centres, codebooks = call.place(stored.centres), call.place(stored.codebooks)
            coarse = kmeans_for(centres).Centres(centres, stored.centres_inner_product)
            lists = index._lists().with_room(sum(len(ids) for _, _, ids in stored_lists))
            for labels, codes, ids in faiss_file.batches(stored_lists, RUN_ROWS):
                lists = index._path.append(index._card, lists, call.place(labels), call.place(codes), ids)
            quantizer = Quantizer(coarse, codebooks, stored.inner_product, stored.by_residual)
            index._commit(quantizer, lists, max(0, highest + 1))
        return index

    @contextmanager
    def _call(self, what: str, *operands: ArrayLike) -> Iterator[Call]:
        """However a call ends, its kernels have: the next may come on another stream, or free what they read."""
        with Call(self._card or "cpu", *operands) as call:
            if self._card is not None:
                refuse_capture(f"IVFPQIndex.{what}")
            try:
                yield call
            finally:
                self._path.wait()

    def _commit(self, quantizer: Quantizer | None, lists: Lists, next_id: int) -> None:
        self._path.wait()
        self._state = State(quantizer, lists, next_id)

    def _trained(self, what: str) -> tuple[Quantizer, Lists, int]:
        quantizer, lists, next_id = self._state
        if quantizer is None or lists is None:
            raise ValueError(f"the index is not trained; call train() before {what}()")
        return quantizer, lists, next_id

    def _lists(self) -> Lists:
        xp = np if self._card is None else sys.modules["cupy"]
        return self._state.lists or Lists.empty(xp, self.nlist, (self.m * self.nbits + 7) // 8, self.id_storage)

    def _prepared(self, x: Array) -> Array:
        return self._path.unit_rows(self._card, as_float32(x)) if self.metric == "cosine" else as_float32(x)
