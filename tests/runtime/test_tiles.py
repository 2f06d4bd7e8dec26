from pathlib import Path

import numpy as np
import pytest

from warpbook.runtime.devices import choose_card
from warpbook.runtime.kernels import kernel

SOURCE = Path(__file__).with_name("tile_product.cu")


@pytest.mark.sanitize
@pytest.mark.parametrize("k_tiles", [1, 23])
def test_tile_product_of_small_integers_is_exact(gpu_path, k_tiles):
    import cupy as cp

    card = choose_card(gpu_path)
    a, b = np.random.default_rng(0).integers(-8, 9, (2, 128, 64 * k_tiles)).astype(np.float32)
    tiles, c = cp.empty((2, a.size), np.float16), cp.full((128, 128), np.nan, np.float32)
    for matrix, packed in zip((a, b), tiles, strict=True):
        kernel(card, SOURCE, "pack")(k_tiles, cp.asarray(matrix), packed, 64 * k_tiles)
    kernel(card, SOURCE, "product")(1, tiles[0], tiles[1], c, k_tiles, shared=card.max_shared)
    np.testing.assert_array_equal(c.get(), a @ b.T)
