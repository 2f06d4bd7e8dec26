"""k-means and product quantization on the current GPU. `cpu.py` has the same public names."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpbook.ops.kmeans.gpu_nearest import Centres, PackedRows, card_of, find_origin, row_chunks
from warpbook.ops.kmeans.sampling import CODEBOOK_ITERATIONS, NOT_FINITE, ROWS_PER_CENTRE, draw, sample
from warpbook.runtime.arrays import Array, array_module
from warpbook.runtime.devices import Card
from warpbook.runtime.kernels import c_type, ceil_div, kernel, launch, record

__all__ = ["Centres", "Encoder", "train_centres", "train_codebooks"]

UPDATE, ENCODE = Path(__file__).parent / "kernels/update.cu", Path(__file__).parent / "kernels/encode.cu"

MAX_NARROW_WIDTH = 40  # The codebook of a wider piece outgrows static shared memory; it takes tensor cores.
SPREAD_SUMS = 2**15  # Atomics on fewer addresses than this wait for each other.
MAX_COPIES = 64
WARP_VALUES = 512  # A warp that adds more than this is the last to finish.
LONG_ITERATION = 2**41  # multiply-adds, some 10 ms. The host waits for each such iteration, so Ctrl-C is heard.


class Layout(NamedTuple):
    """How the clusters' sums are kept; update.cu explains it."""

    rows: int
    parts: int
    width: int
    k: int
    copies: int
    bins: int
    span: int
    top: int


def plan_sums(rows: int, parts: int, width: int, k: int, lowest_exponent: int, top_exponent: int) -> Layout:
    span = 64 - 24 - rows.bit_length()  # What 64 bits leave beside a mantissa and the carries of every row.
    copies = min(MAX_COPIES, ceil_div(SPREAD_SUMS, k * parts * width))
    return Layout(rows, parts, width, k, copies, (top_exponent - lowest_exponent) // span + 1, span, top_exponent)


def train_centres(x: Array, k: int, *, iterations: int = 10, seed: int = 0, spherical: bool = False) -> Array:
    """Lloyd's algorithm. Spherical centres have unit length, and take rows by inner product."""
    card, origin = card_of(x), None if spherical else find_origin(x)
    chunks = [(chunk, PackedRows(card, x[chunk], k, origin)) for chunk in row_chunks(len(x), k)]

    # The window allows for rounding errors that all point the same way. Independent ones are sqrt(dim) times
    # smaller, and a rare second-nearest centre does training no harm.
    window_share = min(1.0, 2 / math.sqrt(x.shape[1]))

    def assign(centres: Array, labels: Array) -> None:
        prepared = Centres(centres[0], spherical, origin)
        for chunk, rows in chunks:
            prepared.assign(rows, labels[chunk], window_share)

    return _lloyd(card, x, 1, k, np.int32, assign, iterations, seed, spherical)[0]


def train_codebooks(x: Array, coarse: Centres, m: int, nbits: int, *, seed: int = 0) -> Array:
    """An (m, 2**nbits, dim / m) array: the k-means of each slice of the residuals, all at once."""
    x = sample(x, ROWS_PER_CENTRE << nbits, seed)
    cp, card, residuals = array_module(x), card_of(x), _residuals(x, coarse.values, coarse.nearest(x))
    if x.shape[1] > m * MAX_NARROW_WIDTH:
        parts = (cp.ascontiguousarray(part) for part in cp.hsplit(residuals, m))
        return cp.stack([train_centres(part, 2**nbits, iterations=CODEBOOK_ITERATIONS, seed=seed) for part in parts])

    def assign(codebooks: Array, labels: Array) -> None:
        _encode_narrow(card, residuals, None, None, codebooks, labels)

    return _lloyd(card, residuals, m, 2**nbits, np.uint8, assign, CODEBOOK_ITERATIONS, seed, spherical=False)


def _lloyd(
    card: Card,
    x: Array,
    parts: int,
    k: int,
    label_type: type,
    assign: Callable[[Array, Array], None],
    iterations: int,
    seed: int,
    spherical: bool,
) -> Array:
    """k centres for each of `parts` slices of the columns. `assign(centres, labels)` fills in the labels."""
    cp, (rows, dim), label = array_module(x), x.shape, c_type(label_type)
    width, layout = dim // parts, plan_sums(rows, parts, dim // parts, k, *_exponents(card, x))
    sums = cp.zeros(layout.copies * layout.bins * k * dim, np.int64)
    counts, fields = cp.zeros(layout.copies * k * parts, np.int64), record(*layout)
    first_rows, probe_starts = draw(rows, k, iterations, seed)
    warp_pieces = min(32, ceil_div(WARP_VALUES, width))

    def move(centres: Array | None, labels: Array | None, first_rows: Array | None, probe_start: int) -> Array:
        moved = cp.empty((parts, k, width), np.float32)
        arguments = x, fields, labels, sums, counts, first_rows, probe_start, spherical, centres, moved
        launch(card, UPDATE, f"move_centres<{label}>", 32 * k * parts, *arguments)
        return moved

    centres, labels = move(None, None, cp.asarray(first_rows), 0), None
    for probe_start in probe_starts:
        old_labels, labels = labels, cp.empty(rows * parts, label_type)
        assign(centres, labels)
        arguments = x, fields, labels, sums, counts, old_labels, warp_pieces
        launch(card, UPDATE, f"accumulate<{label}>", 32 * ceil_div(rows * parts, warp_pieces), *arguments)
        centres = move(centres, labels, None, probe_start)
        if x.size * k > LONG_ITERATION:
            cp.cuda.get_current_stream().synchronize()
    return centres


def _exponents(card: Card, x: Array) -> tuple[int, int]:
    """The lowest and highest biased exponent among the values that are not zero. Waits for the GPU."""
    spread = array_module(x).zeros(2, np.int32)
    kernel(card, UPDATE, "measure_exponents<>")(8 * card.sm_count, x, x.size, spread)
    top, depth = spread.get().tolist()
    if top == 255:
        raise ValueError(NOT_FINITE)
    return min(top, 255 - depth), top


class Encoder:
    """Replaces each slice of a residual by the number of its nearest codeword."""

    def __init__(self, codebooks: Array) -> None:
        m, words, width = codebooks.shape
        self.codebooks, self._card = codebooks, card_of(codebooks)
        self._wide_books = [Centres(book) for book in codebooks] if width > MAX_NARROW_WIDTH else []
        self._nbits = words.bit_length() - 1
        self.code_size = ceil_div(m * self._nbits, 8)

    @property
    def nbytes(self) -> int:
        return sum(book.nbytes for book in self._wide_books) or self.codebooks.nbytes

    def encode(self, x: Array, centres: Array | None, labels: Array | None) -> Array:
        """Each row's codes as a little-endian bit stream. Without centres, `x` is the residual."""
        cp, rows, m = array_module(x), len(x), len(self.codebooks)
        if not rows:
            return cp.empty((0, self.code_size), np.uint8)
        codes = cp.empty((rows, m), np.uint8)
        if self._wide_books:
            parts = cp.hsplit(x if centres is None else _residuals(x, centres, labels), m)
            for number, (book, part) in enumerate(zip(self._wide_books, parts, strict=True)):
                codes[:, number] = book.nearest(cp.ascontiguousarray(part))
        else:
            _encode_narrow(self._card, x, centres, labels, self.codebooks, codes)
        if self._nbits == 8:
            return codes
        packed = cp.empty((rows, self.code_size), np.uint8)
        launch(self._card, ENCODE, "pack_bits", packed.size, codes, rows, m, self._nbits, self.code_size, packed)
        return packed


def _residuals(x: Array, centres: Array, labels: Array) -> Array:
    nearest = centres.take(labels, axis=0)
    return array_module(x).subtract(x, nearest, out=nearest)


def rows_per_thread(width: int) -> int:
    """More rows share each read of a codeword, as long as they fit in registers."""
    return 4 if width <= 16 else 2


def _encode_narrow(
    card: Card, x: Array, centres: Array | None, labels: Array | None, codebooks: Array, codes: Array
) -> None:
    parts, words, width = codebooks.shape
    if x.data.ptr % 16 and width % 2 == 0:  # The kernel reads up to four values at a time.
        x = x.copy()
    rows = rows_per_thread(width)
    encode = kernel(card, ENCODE, f"encode<{width}, {rows}>")
    encode(ceil_div(len(x), rows * encode.threads) * parts, x, centres, labels, len(x), codebooks, parts, words, codes)
