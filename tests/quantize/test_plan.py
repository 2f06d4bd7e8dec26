import numpy as np
import pytest

from warpbook.ops.quantize import plan
from warpbook.ops.quantize.format import FORMATS

WIDTHS = {int(width) + offset for width in np.geomspace(2, 1e9, 200) for offset in (-1, 0, 1)}


@pytest.mark.parametrize("itemsize", [1, 2, 4, 8])
def test_plans_fit_every_card(itemsize, card):
    for format in FORMATS:
        for columns in WIDTHS:
            for tile in (
                plan.tiles(card, 10**6, columns, itemsize, format),
                plan.wide_tiles(card, columns, itemsize, format),
            ):
                assert plan.THREADS % tile.rows == 0
                assert tile.shared + plan.STATIC_SHARED <= card.max_shared
                assert (tile.spans - 1) * tile.span < columns <= tile.spans * tile.span
                assert tile.spans == 1 or (tile.rows == 1 and tile.span % 4 == 0)


@pytest.mark.parametrize("itemsize", [1, 4])
def test_every_span_of_a_split_row_has_room_for_its_partial_result(itemsize, card):
    for format in FORMATS:
        for columns in WIDTHS:
            way, tile = plan.quantizing(card, 3, columns, itemsize, format, search=True)
            if way == "split":
                last = columns - (tile.spans - 1) * tile.span
                assert min(last, tile.span) >= plan.SHORTEST_SPAN and tile.span % 4 == 0
                assert plan.tile_bytes(1, max(last, tile.span), itemsize, format) <= tile.shared <= card.max_shared


def test_a_few_very_wide_rows_fill_the_card(card):
    way, tile = plan.quantizing(card, 4, 2**24, 4, FORMATS[3], search=False)
    assert way == "split" and 4 * tile.spans > 10 * card.sm_count
