"""One state of an IVF index: what it has learnt, and its lists."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from warpbook.index.codecs.codec import Codec, StorageError
from warpbook.index.codecs.rotation import rotated
from warpbook.index.codecs.scalar import Int8
from warpbook.index.files.contents import Run, ScalarCoding
from warpbook.index.ivf.engine import Engine
from warpbook.index.ivf.lists import Batch, Lists
from warpbook.index.ivf.quantizer import Design, Quantizer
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

    def __len__(self) -> int:
        return 0 if self.lists is None else self.lists.count

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.quantizer, self.lists) if part is not None)

    @property
    def parts(self) -> tuple[Quantizer, Lists]:
        """Of a trained store."""
        assert self.quantizer is not None and self.lists is not None
        return self.quantizer, self.lists

    def _lists(self) -> Lists:
        if self.lists is not None:
            return self.lists
        dim, coding = self.design.dim, self.design.coding
        scalars, tails = isinstance(coding, ScalarCoding), coding == ScalarCoding("int8")
        codes = self.engine.empty_pool(dim, coding.code_size(dim), scalars=scalars, tails=tails)
        kept = self.engine.empty_pool(dim, 4 * dim, scalars=True) if self.design.keeps_vectors else None
        return Lists.empty(self.design.nlist, codes, kept, self.id_storage)

    def trained(self, quantizer: Quantizer) -> Self:
        return replace(self, quantizer=quantizer, lists=self._lists())

    def like_faiss(self) -> Self:
        learnt = self.quantizer and replace(self.quantizer, codec=self.quantizer.codec.clipping())
        return replace(self, design=self.design._replace(like_faiss=True), quantizer=learnt)

    def reserving(self, rows: int) -> Self:
        lists = self._lists()
        return replace(self, lists=replace(lists.with_room(rows + lists.removed), reserved=max(rows, lists.reserved)))

    def emptied(self) -> Self:
        return self if self.lists is None else replace(self, lists=replace(self.lists, reserved=0).emptied())

    def prepared(self, x: Array) -> Array:
        """Rows on the device as the index takes them."""
        with np.errstate(over="ignore"):  # the infinity is reported later
            x = array_module(x).ascontiguousarray(x, np.float32)
        return self.engine.unit_rows(x) if self.design.metric == "cosine" else x

    def added(self, call: Call, x: Array, ids: Array, max_memory: int | None, progress: bool) -> Self:
        quantizer, lists = self.parts
        if lists.removed > FEW_DEAD * lists.stored and lists.count + len(x) <= lists.reserved < lists.stored + len(x):
            lists = self._compacted(lists)  # the promised room is taken by the dead
        lists = lists.with_room(lists.stored + len(x), spare=True)
        bad = array_module(lists.ledger).zeros(1, np.int32)
        chunk_rows = self._chunk_rows(call, x, max_memory)
        for rows, chunk, _ in stream_rows(call.card, x, chunk_rows, dtype=np.float32, progress=progress):
            if rows.start and to_host(bad)[0]:  # waiting for the chunk before also lets Ctrl-C be heard
                break
            lists = self.engine.append(lists, quantizer.encode(self.prepared(chunk), ids[rows], bad))
        if to_host(bad)[0]:
            require_finite(x, "x")
            if (wider := quantizer.codec.widened()) is not quantizer.codec:
                return self._recoded(wider).added(call, x, ids, max_memory, progress)
            if self.design.coding in (ScalarCoding("float16"), ScalarCoding("int8")):
                storage = quantizer.codec.c_name.lower()
                raise StorageError(
                    f"x holds a value that is infinite in {storage}; scale it down, or use storage='float32'"
                )
            raise ValueError("x holds a value that is infinite in float32; every value must be finite")
        return replace(self, lists=lists if len(self) else lists.trimmed())

    def _chunk_rows(self, call: Call, x: Array, max_memory: int | None) -> int:
        # At most two upload buffers or a conversion, unit rows, float16 tiles, residuals and codes, and a rotation in
        # float64; then each list's share of the nominations and counts. A list has entries in two ledgers.
        dim, nlist = self.design.dim, self.design.nlist
        row_bytes, fixed_bytes = (44 if self.design.rotates else 24) * dim + 400 + nlist // 32, 64 * nlist
        if max_memory is None and len(x) * row_bytes <= SMALL_BYTES:
            return max(1, len(x))
        rows = rows_that_fit(call.card, max_memory, row_bytes, fixed_bytes)
        return rows if is_cupy(x) else max(1, min(rows, HOST_CHUNK_BYTES // (4 * dim)))

    def with_runs(self, call: Call, runs: Iterable[Run], rows: int) -> Self:
        """With that many rows more, which are already coded."""
        lists = self.parts[1]
        lists = lists.with_room(lists.stored + rows)
        for labels, codes, ids, vectors in runs:
            kept = None if vectors is None else call.place(np.ascontiguousarray(vectors).view(np.uint8))
            codes = call.place(np.ascontiguousarray(codes))
            lists = self.engine.append(lists, Batch(call.place(labels), codes, ids, kept))
        return replace(self, lists=lists if len(self) else lists.trimmed())

    def without(self, call: Call, ids: Array) -> Self:
        if not (len(self) and len(ids)):
            return self
        ids = to_host(ids) if len(ids) == 1 else ids
        lists = self.parts[1]
        dead, left = self.engine.hide(lists, Filter(deny=IdSet(ids[ids != -1])))
        removed = lists.stored - int(left.sum())
        if removed == lists.removed:
            return self
        lists = replace(lists, dead=dead, removed=removed)
        return replace(self, lists=self._compacted(lists) if removed > MOST_DEAD * lists.stored else lists)

    def _compacted(self, lists: Lists) -> Lists:
        new = lists.emptied(lists.count)
        for batch in self._batches(lists):
            new = self.engine.append(new, batch)
        return new

    def _recoded(self, codec: Codec) -> Self:
        """The same rows in the same lists, coded anew."""
        quantizer, lists = self.parts
        new, bad = lists.emptied(lists.count), array_module(lists.ledger).zeros(1, np.int32)
        for run in lists.runs():
            rows, labels = self.engine.decode(quantizer.codec, lists.codes, lists, run), lists.labels_at(run)
            new = self.engine.append(new, Batch(labels, codec.encode(rows, labels, bad), lists.ids_at(run)))
        return replace(self, quantizer=replace(quantizer, codec=codec), lists=new)

    def _batches(self, lists: Lists) -> Iterator[Batch]:
        for run in lists.runs():
            kept = None if lists.kept is None else lists.kept.rows_at(run)
            yield Batch(lists.labels_at(run), lists.codes.rows_at(run), lists.ids_at(run), kept)

    def runs(self) -> Iterator[Run]:
        """Every row, on the host."""
        for labels, codes, ids, kept in () if self.lists is None else self._batches(self.lists):
            vectors = None if kept is None else to_host(kept).view(np.float32)
            yield Run(to_host(labels), to_host(codes), to_host(ids), vectors)

    def ids(self) -> Array:
        return np.empty(0, np.int64) if self.lists is None else self.lists.ids_at(self.lists.slots(self.lists.dead))

    def stretches(self, ids: Array) -> Array | None:
        """With 8-bit storage, how much each of these ids' first rows has stretched its steps."""
        quantizer, lists = self.parts
        if not isinstance(quantizer.codec, Int8):
            return None
        return to_host(lists.codes.tails_at(self.engine.locate(lists, ids)[0])).view(np.float32)

    def vectors(self, call: Call, ids: Array) -> tuple[Array, Array]:
        quantizer, lists = self.parts
        if not (len(self) and len(ids)):
            return call.output(None, (0, self.design.dim), np.float32), np.zeros(len(ids), bool)
        slots, known = self.engine.locate(lists, ids)
        if quantizer.kept_codec is not None and lists.kept is not None:
            return self.engine.decode(quantizer.kept_codec, lists.kept, lists, slots), known
        vectors = self.engine.decode(quantizer.codec, lists.codes, lists, slots)
        if quantizer.rotation is not None:
            for rows in chunk_slices(len(slots), max(1, DECODED_VALUES // self.design.dim)):
                vectors[rows] = rotated(vectors[rows], quantizer.rotation.T)
        return vectors, known
