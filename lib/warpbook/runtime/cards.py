"""What we know about each kind of card beyond what its driver reports: limits, tuning and peak rates."""

import re
from typing import NamedTuple


class Generation(NamedTuple):
    """The kernels hold the same tuning under ARCH, and the compile test compares the two."""

    arch: int  # which instructions our kernels use: 75, 80 (both portable) or 90 (Hopper's own)
    max_shared: int  # bytes for one block, to which WARPBOOK_ARCH holds a newer card
    kmeans_band_rows: int  # Turing has no room for two stages of a taller band
    tree_blocks_per_sm: int  # of a sorted search: as many as run at once, so that each copies the tree's top once


GENERATIONS = {
    75: Generation(75, 64 << 10, 64, 2),  # Turing
    80: Generation(80, 163 << 10, 192, 3),  # A100
    86: Generation(80, 99 << 10, 192, 3),  # GeForce, L4 and L40; other cards after Turing use the same kernels
    90: Generation(90, 227 << 10, 192, 3),  # Hopper
}
MAX_THREADS_PER_SM = 2048  # on any card


class Rates(NamedTuple):
    """A card's peak rates: TFLOP/s, by the instructions that we use, and GB/s."""

    float32: float
    float16: float  # summed in float32
    float64: float
    memory: float
    sm_count: int


# From NVIDIA's data sheets. A card takes the first row with its capability and, if the row has one, its name.
# Blackwell's data-centre chips reach about a quarter of their float16 peak by mma.sync.
H100 = Rates(67, 989, 67, 3350, 132)
KNOWN_CARDS = [
    (75, r"T4G?", Rates(8.1, 65, 0.25, 320, 40)),
    (75, r"T[0-9]{3,4}|GTX", Rates(2.5, 5, 0.08, 160, 14)),  # no tensor cores
    (75, "", Rates(13.4, 54, 0.42, 616, 68)),
    (80, "", Rates(19.5, 312, 19.5, 1935, 108)),
    (86, r"A10|A40|A[0-9]{4}", Rates(31, 125, 0.5, 600, 72)),
    (86, "", Rates(35.6, 71, 0.56, 936, 82)),
    (89, r"L4", Rates(30, 121, 0.47, 300, 58)),
    (89, r"L40S|Ada", Rates(91, 362, 1.4, 864, 142)),
    (89, "", Rates(83, 165, 1.3, 1008, 128)),
    (90, r"H20", Rates(44, 148, 1, 4000, 78)),
    (90, r"H800", H100._replace(float64=1)),
    (90, r"G?H200", H100._replace(memory=4800)),
    (90, r"PCIe", Rates(51, 756, 51, 2000, 114)),
    (90, "", H100),
    (100, "", Rates(75, 560, 37, 8000, 148)),
    (103, "", Rates(75, 560, 1.2, 8000, 148)),
    (110, "", Rates(8, 65, 0.13, 273, 20)),  # Thor
    (120, r"PRO 6000", Rates(125, 500, 2, 1792, 188)),
    (121, "", Rates(31, 125, 0.5, 273, 48)),  # GB10
]
OTHER_CARD = Rates(105, 210, 1.6, 1792, 170)  # an RTX 5090


def rates_of(capability: int, name: str) -> Rates:
    rows = (rates for kind, words, rates in KNOWN_CARDS if kind == capability and re.search(rf"\b({words})\b", name))
    return next(rows, OTHER_CARD)
