"""One state of an IVF index: what it has learnt, and its lists."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from warpbook.index.codecs import Codec, StorageError
from warpbook.index.codecs.pool import Pool
from warpbook.index.codecs.rotation import rotated
from warpbook.index.files.contents import Run
from warpbook.index.files.open_file import FileRows
from warpbook.index.ids import made
from warpbook.index.ivf import plan
from warpbook.index.ivf.engine import Engine
from warpbook.index.ivf.host_rows import HostRows
from warpbook.index.ivf.lists import Batch, Lists, StoredVectors, beside, changed
from warpbook.index.ivf.quantizer import BadRows, Design, Quantizer, train
from warpbook.index.plan import training
from warpbook.ops.kmeans import sample_rows
from warpbook.runtime.arrays import Array, array_module, is_cupy, to_host
from warpbook.runtime.call import Call
from warpbook.runtime.memory import rows_that_fit
from warpbook.runtime.streaming import chunk_slices, stream_rows
from warpbook.search.filters import Filter, IdSet
from warpbook.search.vectors import require_finite

HOST_CHUNK_BYTES = 32 << 20  # small enough that nearly all of a large batch's copy overlaps the work
SMALL_BYTES = 64 << 20  # scratch that a call takes without asking the driver what is free, which is slow
MOST_DEAD = 1 / 8  # of the stored rows. Dead rows cost memory and search time, and dropping them costs a copy.
FEW_DEAD = 1 / 64  # are never worth that copy, or each upsert into a full index would make one
DECODED_VALUES = 1 << 23  # at a time


@dataclass(frozen=True, eq=False)
class IVFStore:
    """A `Store`. Its lists are made when first needed, so that an untrained index allocates nothing."""

    design: Design
    engine: Engine
    id_storage: str
    quantizer: Quantizer | None = None
    lists: Lists | None = None
    taken: int = 0  # rows that were ever added, which shows how many have replaced others

    def __len__(self) -> int:
        return 0 if self.lists is None else self.lists.count

    @property
    def nbytes(self) -> int:
        """With what a GPU's searches keep, whether or not one has come yet."""
        own = sum(part.nbytes for part in (self.quantizer, self.lists) if part is not None)
        if self.quantizer is None or self.engine.xp is np:
            return own
        return own + plan.kept_bytes(self.design.codec, self.design.nlist, len(self.parts[1].ids))

    @property
    def host_nbytes(self) -> int:
        return int(self.lists.host_rows.codes.nbytes) if self.lists and self.lists.host_rows else 0

    @property
    def most_exact(self) -> StoredVectors:
        quantizer, lists = self.parts
        return StoredVectors(quantizer.codecs[-1], lists.pools[-1], lists)

    @property
    def parts(self) -> tuple[Quantizer, Lists]:
        """Of a trained store."""
        assert self.quantizer is not None and self.lists is not None
        return self.quantizer, self.lists

    def _lists(self) -> Lists:
        if self.lists is not None:
            return self.lists
        design, xp = self.design, self.engine.xp
        lists = Lists.empty(design.nlist, tuple(codec.empty_pool(xp) for codec in design.codecs), self.id_storage)
        if design.full is None or design.refine_on == "device":
            return lists
        host_rows = HostRows(np.empty((0, design.full.empty_pool(np).row_bytes), np.uint8), is_pinned=xp is not np)
        return replace(lists, pools=(lists.pools[0], Pool.of_numbers(xp)), host_rows=host_rows)

    def trained(self, quantizer: Quantizer) -> Self:
        return replace(self, quantizer=quantizer, lists=self._lists())

    def as_in_faiss(self) -> Self:
        store = replace(self, design=self.design._replace(codec=self.design.codec.as_in_faiss()))
        if self.quantizer is None:
            return store
        codec = self.quantizer.codecs[0]
        return store._with_codec(codec.as_in_faiss().around(codec.origins), replace(self.parts[1]))

    def _with_codec(self, codec: Codec, lists: Lists) -> Self:
        quantizer = self.parts[0]
        return replace(self, quantizer=replace(quantizer, codecs=(codec, *quantizer.codecs[1:])), lists=lists)

    def reserving(self, rows: int) -> Self:
        lists = self._lists()
        return replace(self, lists=replace(lists.with_room(rows + lists.removed), reserved=max(rows, lists.reserved)))

    def renumbered(self, call: Call) -> Self:
        if self.lists is None or not len(self):
            return self
        ids = array_module(self.lists.ids).zeros_like(self.lists.ids)
        ids[beside(self.lists.slots(self.lists.dead), ids)] = array_module(ids).arange(len(self), dtype=ids.dtype)
        return replace(self, lists=replace(self.lists, ids=ids))

    def emptied(self) -> Self:
        return self if self.lists is None else replace(self, lists=replace(self.lists, reserved=0).emptied())

    def prepared(self, x: Array) -> Array:
        """Rows on the device as the index takes them."""
        if x.dtype != np.float32 or not x.flags.c_contiguous:
            with np.errstate(over="ignore"):  # the infinity is reported later
                x = array_module(x).ascontiguousarray(x, np.float32)
        return self.engine.unit_rows(x) if self.design.metric == "cosine" else x

    def added(self, call: Call, x: Array, ids: Array, max_memory: int | None, progress: bool) -> Self:
        quantizer, lists = self.parts
        if lists.removed > FEW_DEAD * lists.stored and lists.count + len(x) <= lists.reserved < lists.stored + len(x):
            lists = self._compacted(lists)  # the promised room is taken by the dead
        total, bad = lists.stored + len(x), BadRows(call)
        if max_memory is None and not progress and call.holds(x) and self._is_small(x):
            coded = quantizer.encode(self.prepared(x), bad.flag)  # first, so that the card works while the host does
            lists = self._appended(lists.with_room(total, spare=True), Batch(*coded, ids))
            del coded
        else:
            lists, chunk_rows = lists.with_room(total, spare=True), self._chunk_rows(call, x, max_memory)
            for rows, chunk, _ in stream_rows(call.card, x, chunk_rows, dtype=np.float32, progress=progress):
                if rows.start and bad:  # waiting for the chunk before also lets Ctrl-C be heard
                    break
                coded = quantizer.encode(self.prepared(chunk), bad.flag)
                lists = self._appended(lists, Batch(*coded, made(ids)[rows]))
                del coded  # the budget holds one chunk's
        added = changed(self, lists=lists, taken=self.taken + len(x))  # before the wait
        if bad:
            require_finite(x, "x")
            if (wider := (codec := quantizer.codecs[0]).widened()) is not codec:
                return self._recoded(wider).added(call, x, ids, max_memory, progress)
            # The other codecs hold whatever float32 does.
            if narrow := " or ".join(codec.storage for codec in quantizer.codecs if codec.encode_kernels):
                raise StorageError(f"x holds a value that is infinite in {narrow}; scale it down, or store float32")
            raise ValueError("x holds a value that is infinite in float32; every value must be finite")
        return added if len(self) else changed(added, lists=lists.trimmed())

    def _appended(self, lists: Lists, batch: Batch) -> Lists:
        """The batch's full rows may lie on the host if that is where they go."""
        if lists.host_rows is None:
            return self.engine.append(lists, batch)
        return self._with_numbers(lists, batch, *lists.host_rows.appended(batch.codes[1]))

    def _with_numbers(self, lists: Lists, batch: Batch, host_rows: HostRows, numbers: Array) -> Lists:
        codes = batch.codes[0], self.engine.xp.asarray(numbers.view(np.uint8).reshape(-1, 4))
        return self.engine.append(replace(lists, host_rows=host_rows), batch._replace(codes=codes))

    def _is_small(self, x: Array) -> bool:
        return 0 < len(x) * plan.add_bytes(x.shape[1], self.design.nlist, self.design.rotates)[0] <= SMALL_BYTES

    def _chunk_rows(self, call: Call, x: Array, max_memory: int | None) -> int:
        if max_memory is None and self._is_small(x):
            return len(x)
        dim = self.design.codec.dim
        row_bytes, fixed_bytes = plan.add_bytes(dim, self.design.nlist, self.design.rotates)
        rows = rows_that_fit(call.card, max_memory, row_bytes, fixed_bytes)
        return rows if is_cupy(x) else max(1, min(rows, HOST_CHUNK_BYTES // (4 * dim)))

    def with_runs(self, call: Call, runs: Iterable[Run], rows: int) -> Self:
        """With that many rows more, which are already coded."""
        lists = self.parts[1]
        lists = lists.with_room(lists.stored + rows, spare=bool(len(self)))
        for run in runs:
            codes = [call.place(np.ascontiguousarray(run.codes))]
            if run.vectors is not None:
                full = np.ascontiguousarray(run.vectors).view(np.uint8)
                codes.append(full if lists.host_rows else call.place(full))
            lists = self._appended(lists, Batch(call.place(run.labels), tuple(codes), run.ids))
        return replace(self, lists=lists if len(self) else lists.trimmed(), taken=self.taken + rows)

    def with_file(self, call: Call, runs: Iterable[Run], file: FileRows) -> Self:
        """This empty store with rows whose full ones stay in the `file`, at the numbers in the runs' `vectors`."""
        lists = self.parts[1]
        assert lists.host_rows is not None
        host_rows, lists = replace(lists.host_rows, file=file), replace(lists, host_rows=None).with_room(len(file))
        for run in runs:
            batch = Batch(call.place(run.labels), (call.place(np.ascontiguousarray(run.codes)),), run.ids)
            lists = self._with_numbers(lists, batch, host_rows, np.ascontiguousarray(run.vectors))
        return replace(self, lists=replace(lists, host_rows=host_rows).trimmed())

    def without(self, call: Call, ids: Array) -> Self:
        if not (len(self) and len(ids)):
            return self
        ids = to_host(ids) if len(ids) == 1 else ids
        lists = self.parts[1]
        dead, left = self.engine.hide(lists, Filter(deny=IdSet(ids[ids != -1])))
        removed = lists.stored - left
        if removed == lists.removed:
            return self
        lists = replace(lists, dead=dead, removed=removed)
        return replace(self, lists=self._compacted(lists) if removed > MOST_DEAD * lists.stored else lists)

    def _compacted(self, lists: Lists) -> Lists:
        new = lists.emptied(lists.count)
        if (old := lists.host_rows) and new.host_rows:
            new = replace(new, host_rows=new.host_rows.with_room(min(old.count, max(lists.count, lists.reserved))))
        for batch in _batches(lists):
            if old and new.host_rows:
                numbers = to_host(batch.codes[1]).view(np.uint32)[:, 0]
                new = self._with_numbers(new, batch, *new.host_rows.with_rows_of(old, numbers))
            else:
                new = self.engine.append(new, batch)
        return new

    def _recoded(self, codec: Codec) -> Self:
        """The same rows in the same lists, coded anew."""
        quantizer, lists = self.parts
        new, bad = replace(lists.emptied(lists.count), host_rows=lists.host_rows), self.engine.xp.zeros(1, np.int32)
        for run, (labels, (_, *full), ids) in zip(lists.runs(), _batches(lists), strict=True):
            rows = self.engine.decode(StoredVectors(quantizer.codecs[0], lists.pools[0], lists), run)
            new = self.engine.append(new, Batch(labels, (codec.encode(rows, labels, bad), *full), ids))
        return self._with_codec(codec, new)

    def runs(self) -> Iterator[Run]:
        """Every row, on the host."""
        if (lists := self.lists) is not None:
            for run in lists.runs():
                full = [] if self.design.full is None else [self.engine.decode(self.most_exact, run)]
                yield Run(*map(to_host, (lists.labels_at(run), lists.pools[0].rows_at(run), lists.ids_at(run), *full)))

    def ids(self) -> Array:
        return np.empty(0, np.int64) if self.lists is None else self.lists.ids_at(self.lists.slots(self.lists.dead))

    def rounding(self, ids: Array) -> tuple[Array, Array] | None:
        """As of the codec, for the first row of each id."""
        vectors, slots = self.most_exact, self.engine.locate(self.parts[1], ids)[0]
        parts = chunk_slices(len(slots), max(1, DECODED_VALUES // vectors.codec.dim))
        return vectors.codec.rounding(to_host(vectors.codes_at(slots[part])) for part in parts)

    def vectors(self, call: Call, ids: Array) -> tuple[Array, Array]:
        if not (len(self) and len(ids)):
            return call.output(None, (0, self.design.codec.dim), np.float32), np.zeros(len(ids), bool)
        slots, known = self.engine.locate(self.parts[1], ids)
        return self.rows_at(slots), known

    def rows_at(self, slots: Array) -> Array:
        """From the most exact storage, and not rotated."""
        quantizer, vectors = self.parts[0], self.engine.decode(self.most_exact, slots)
        if quantizer.rotation is not None and self.design.full is None:
            for rows in chunk_slices(len(slots), max(1, DECODED_VALUES // vectors.shape[1])):
                vectors[rows] = rotated(vectors[rows], quantizer.rotation.T)
        return vectors

    def retrained(self, call: Call, nlist: int, seed: int) -> Self:
        """The same rows, around centres that are learnt from them."""
        design, old = self.design._replace(nlist=nlist), self.parts[1]
        slots, dim = old.slots(old.dead), design.codec.dim
        wanted, iterations = training(max(nlist, design.codec.training_rows), dim, call.card is not None)
        picked = slots[call.place(sample_rows(len(slots), wanted, seed))]
        learnt = train(design, self.rows_at(picked), seed, None, iterations)
        store = replace(self, design=design, lists=None).trained(learnt)
        lists, bad = store.parts[1].with_room(max(len(slots), old.reserved)), self.engine.xp.zeros(1, np.int32)
        for part in chunk_slices(len(slots), max(1, 4 * DECODED_VALUES // dim)):
            coded = learnt.encode(self.rows_at(slots[part]), bad)
            lists = self._appended(lists, Batch(*coded, old.ids_at(slots[part])))
        if to_host(bad)[0]:
            raise StorageError(f"a vector lies too far from its new centre for {design.codec.storage}; use more lists")
        return replace(store, lists=replace(lists, reserved=old.reserved).trimmed())


def _batches(lists: Lists) -> Iterator[Batch]:
    for run in lists.runs():
        yield Batch(lists.labels_at(run), tuple(pool.rows_at(run) for pool in lists.pools), lists.ids_at(run))
