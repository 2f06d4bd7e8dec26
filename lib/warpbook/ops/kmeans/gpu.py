"""k-means and product quantization on the current GPU: its `Steps`."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from warpbook.ops.kmeans import plan, steps
from warpbook.ops.kmeans.gpu_clusters import CLUSTERS, cheapest_partners, cluster_sums, joined_means, squared_distances
from warpbook.ops.kmeans.gpu_nearest import KERNELS, Centres, card_of, find_origin, kernels_for, pack_rows
from warpbook.ops.kmeans.sampling import CODEBOOK_ITERATIONS, NOT_FINITE, ROWS_PER_CENTRE, draw, sample
from warpbook.ops.kmeans.updating import last
from warpbook.runtime.arrays import Array
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import WARP, c_type, ceil_div, compile_ahead, kernel, launch
from warpbook.runtime.lazy import cp
from warpbook.runtime.structs import Bool, Pointer, Struct, i32, i64

__all__ = [
    "Centres",
    "Encoder",
    "Rows",
    "cheapest_partners",
    "cluster_sums",
    "joined_means",
    "squared_distances",
    "train_centres",
    "train_codebooks",
]

UPDATE, ENCODE = KERNELS / "update.cu", KERNELS / "encode.cu"

LONG_ITERATION = 2**41  # multiply-adds, some 10 ms. The host waits for each such iteration, so Ctrl-C is heard.
EXPONENT_BLOCKS = 8  # to an SM, which then has all the threads that it can hold


class SumLayout(Struct, source=UPDATE):
    rows: i64
    parts: i64
    width: i64
    k: i64
    copies: i64
    bins: i64
    span: i64
    top: i64


class Update(Struct, source=UPDATE, name="Update<int>"):
    x: Pointer
    layout: SumLayout
    sums: Pointer
    counts: Pointer
    old_labels: Pointer
    labels: Pointer
    old_centres: Pointer
    centres: Pointer
    first_rows: Pointer
    probe_start: i64
    last_move: Pointer
    iteration: i64
    warp_pieces: i32
    spherical: Bool


class Encoding(Struct, source=ENCODE):
    x: Pointer
    centres: Pointer
    labels: Pointer
    codebooks: Pointer
    codes: Pointer
    rows: i64
    parts: i32
    words: i32


class BitPacking(Struct, source=ENCODE):
    codes: Pointer
    packed: Pointer
    rows: i64
    parts: i32
    nbits: i32
    code_size: i32


def compile_training(card: Card, dim: int, spherical: bool = False, m: int = 0) -> None:
    """Starts compiling, side by side, what it takes to train centres and use them; and `m` codebooks, if any."""
    compile_ahead(card, *kernels_for(card, dim, spherical), *_update_kernels("i32"))
    if m and dim > m * plan.MAX_NARROW_WIDTH:
        compile_ahead(card, *kernels_for(card, dim // m, False))
    elif m:
        compile_ahead(card, (ENCODE, plan.encode_kernel(dim // m)), *_update_kernels("u8"))


def _update_kernels(label: str) -> list[tuple[Path, str]]:
    return [(UPDATE, name) for name in ("measure_exponents<>", f"move_centres<{label}>", f"accumulate<{label}>")]


def compile_clustering(card: Card, dim: int, spherical: bool) -> None:
    """The same for `kmeans`, with its start."""
    compile_training(card, dim, spherical)
    distances = f"squared_distances<{'ROWS' if dim % 4 else 'ALIGNED_ROWS'}>"
    names = distances, "sum_spans<>", "join_means<>", "sum_clusters<>", "cheapest_partners<>"
    compile_ahead(card, *((CLUSTERS, name) for name in names))


class Rows:
    """Holds the rows' float16 tiles. With `check` it waits for the GPU, to refuse rows that are not finite."""

    def __init__(self, values: Array, k: int, spherical: bool, check: bool = True) -> None:
        self.values, self._spherical, self._card = values, spherical, card_of(values)
        self._origin, bad = None if spherical else find_origin(values), cp.zeros(1, np.int32) if check else None
        chunks = plan.row_chunks(len(values), k)
        self._packed = [(chunk, pack_rows(self._card, values[chunk], self._origin, bad)) for chunk in chunks]
        if bad is not None and bad[0]:
            raise ValueError(NOT_FINITE)

    def nearest(self, centres: Array, exact: bool = True) -> Array:
        labels = cp.empty(len(self.values), np.int32)
        self.assign(centres[None], labels, exact)
        return labels

    def assign(self, centres: Array, labels: Array, exact: bool = False) -> None:
        """`centres` is 1 × k × dim, as `_lloyd` holds them."""
        # The window allows for rounding errors that all point the same way. Independent ones are sqrt(dim) times
        # smaller, and a rare second-nearest centre does training no harm.
        window_share = 1.0 if exact else min(1.0, 2 / math.sqrt(self.values.shape[1]))
        prepared = Centres(centres[0], self._spherical, self._origin)
        for chunk, rows in self._packed:
            prepared.assign(rows, labels[chunk], window_share)

    def iterate(self, centres: Array, probe_starts: Iterable[int]) -> Iterator[Array]:
        start = centres[None].copy()
        moves = _lloyd(self.values, 1, np.int32, self.assign, start, probe_starts, self._spherical, stops=True)
        return (moved[0] for moved in islice(moves, 1, None))


def train_centres(
    x: Array, k: int, *, iterations: int = 10, seed: int = 0, spherical: bool = False, start: Array | None = None
) -> Array:
    compile_training(card_of(x), x.shape[1], spherical)
    rows, (first_rows, probe_starts) = Rows(x, k, spherical, check=False), draw(len(x), k, iterations, seed)
    first = first_rows if start is None else start[None].copy()
    return last(_lloyd(x, 1, np.int32, rows.assign, first, probe_starts, spherical))[0]


def train_codebooks(x: Array, coarse: steps.Centres, m: int, nbits: int, *, seed: int = 0) -> Array:
    """Narrow slices all train in the same launches."""
    card = card_of(x)
    compile_training(card, x.shape[1], coarse.inner_product, m)
    x = sample(x, ROWS_PER_CENTRE << nbits, seed)
    residuals = _residuals(x, coarse.values, coarse.nearest(x))
    if x.shape[1] > m * plan.MAX_NARROW_WIDTH:
        parts = (cp.ascontiguousarray(part) for part in cp.hsplit(residuals, m))
        return cp.stack([train_centres(part, 2**nbits, iterations=CODEBOOK_ITERATIONS, seed=seed) for part in parts])

    def assign(codebooks: Array, labels: Array) -> None:
        _encode_narrow(card, residuals, None, None, codebooks, labels)

    return last(_lloyd(residuals, m, np.uint8, assign, *draw(len(x), 2**nbits, CODEBOOK_ITERATIONS, seed)))


def _lloyd(
    x: Array,
    parts: int,
    label_type: type,
    assign: Callable[[Array, Array], None],
    start: Array,
    probe_starts: Iterable[int],
    spherical: bool = False,
    stops: bool = False,
) -> Iterator[Array]:
    """k centres for each of `parts` slices of the columns: at the start, and after each iteration.

    `start` is the numbers of k rows, or the parts × k × width centres, which are overwritten.
    `assign(centres, labels)` fills in the labels. If it `stops`, an iteration that moves no centre is the last.
    """
    card, rows, width, label = card_of(x), len(x), x.shape[1] // parts, c_type(label_type)
    from_rows = start.ndim == 1
    k = len(start) if from_rows else start.shape[1]
    lowest, top = _exponents(card, x)
    copies, bins, span, warp_pieces = plan.sums(rows, parts, width, k, lowest, top)
    first = Update(
        x=x,
        layout=SumLayout(rows=rows, parts=parts, width=width, k=k, copies=copies, bins=bins, span=span, top=top),
        sums=cp.zeros(copies * bins * parts * k * width, np.int64),
        counts=cp.zeros(copies * parts * k, np.int64),
        old_labels=None,
        labels=None,
        old_centres=None,
        centres=cp.empty((parts, k, width), np.float32) if from_rows else start,
        first_rows=cp.asarray(start) if from_rows else None,
        probe_start=0,
        last_move=cp.zeros(1, np.int64) if stops else None,
        iteration=0,
        warp_pieces=warp_pieces,
        spherical=spherical,
    )
    if from_rows:
        launch(card, UPDATE, f"move_centres<{label}>", WARP * parts * k, first)
    yield (centres := first.centres)

    fill = first.filler("old_labels", "labels", "old_centres", "centres", "first_rows", "probe_start", "iteration")
    labels, old_labels = (cp.empty(rows * parts, label_type) for _ in range(2))
    moved, stream, done = cp.empty_like(centres), cp.cuda.get_current_stream(), None
    aside = cp.cuda.Stream(non_blocking=True) if stops else None
    for iteration, probe_start in enumerate(probe_starts):
        assign(centres, labels)
        if aside is not None and iteration:  # Asked only now, and on another stream, so that the card stays busy.
            aside.wait_event(done)
            if first.last_move.get(stream=aside)[0] < iteration:
                return
        before = old_labels.data.ptr if iteration else 0
        update = fill(before, labels.data.ptr, centres.data.ptr, moved.data.ptr, 0, probe_start, iteration + 1)
        launch(card, UPDATE, f"accumulate<{label}>", WARP * ceil_div(rows * parts, warp_pieces), update)
        launch(card, UPDATE, f"move_centres<{label}>", WARP * parts * k, update)
        centres, moved, labels, old_labels = moved, centres, old_labels, labels
        if stops:
            done = stream.record()
        elif x.size * k > LONG_ITERATION:
            stream.synchronize()
        yield centres


def _exponents(card: Card, x: Array) -> tuple[int, int]:
    """The lowest and highest biased exponent among the values that are not zero. Waits for the GPU."""
    spread = cp.zeros(2, np.int32)
    kernel(card, UPDATE, "measure_exponents<>")(EXPONENT_BLOCKS * card.sm_count, x, x.size, spread)
    top, depth = spread.get().tolist()
    if top == 255:
        raise ValueError(NOT_FINITE)
    return min(top, 255 - depth), top


class Encoder:
    """Narrow pieces have a kernel of their own, and wide ones go through `Centres`."""

    def __init__(self, codebooks: Array) -> None:
        m, words, width = codebooks.shape
        self.codebooks, self._card = codebooks, card_of(codebooks)
        self._wide_books = [Centres(book) for book in codebooks] if width > plan.MAX_NARROW_WIDTH else []
        self._nbits = words.bit_length() - 1
        self.code_size = ceil_div(m * self._nbits, 8)

    @property
    def nbytes(self) -> int:
        return sum(book.nbytes for book in self._wide_books) or self.codebooks.nbytes

    def encode(self, x: Array, centres: Array | None, labels: Array | None) -> Array:
        rows, m = len(x), len(self.codebooks)
        if not rows:
            return cp.empty((0, self.code_size), np.uint8)
        codes = cp.empty((rows, m), np.uint8)
        if self._wide_books:
            parts = cp.hsplit(x if centres is None else _residuals(x, centres, labels), m)
            for number, (book, part) in enumerate(zip(self._wide_books, parts, strict=True)):
                codes[:, number] = book.nearest(part)  # which reads a slice of the columns where it lies
        else:
            _encode_narrow(self._card, x, centres, labels, self.codebooks, codes)
        if self._nbits == 8:
            return codes
        packed = cp.empty((rows, self.code_size), np.uint8)
        arguments = BitPacking(
            codes=codes, packed=packed, rows=rows, parts=m, nbits=self._nbits, code_size=self.code_size
        )
        launch(self._card, ENCODE, "pack_bits<>", packed.size, arguments)
        return packed


def _residuals(x: Array, centres: Array, labels: Array) -> Array:
    nearest = centres.take(labels, axis=0)
    return cp.subtract(x, nearest, out=nearest)


def _encode_narrow(
    card: Card, x: Array, centres: Array | None, labels: Array | None, codebooks: Array, codes: Array
) -> None:
    parts, words, width = codebooks.shape
    if x.data.ptr % 16 and width % 2 == 0:  # The kernel reads up to four values at a time.
        x = x.copy()
    arguments = Encoding(
        x=x, centres=centres, labels=labels, codebooks=codebooks, codes=codes, rows=len(x), parts=parts, words=words
    )
    encode = kernel(card, ENCODE, plan.encode_kernel(width))
    blocks = ceil_div(len(x), plan.encoded_rows(width) * encode.threads) * parts
    encode.enqueue(cp.cuda.get_current_stream().ptr, blocks, bytes(arguments))
