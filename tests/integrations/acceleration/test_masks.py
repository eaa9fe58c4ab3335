"""A mask is recognised if and only if a band describes it."""

import itertools

import pytest
import torch

from infini.integrations.acceleration.masks import recognise


def band_mask(queries, keys, begin, end, is_causal, window):
    def sees(query, key):
        own = end - queries + query
        is_near = window < 0 or key >= own - window
        return begin <= key < end and is_near and (not is_causal or key <= own)

    return tuple(tuple(sees(query, key) for key in range(keys)) for query in range(queries))


def masks_of(band, queries, keys):
    spans = zip(band.begin, band.end, strict=True)
    return [band_mask(queries, keys, *span, band.is_causal, band.window) for span in spans]


@pytest.mark.parametrize(("queries", "keys"), [(1, 5), (3, 3), (2, 5), (3, 4), (4, 2)])
def test_every_small_mask(queries, keys):
    kinds = [(False, -1), *((True, window) for window in range(-1, keys))]
    spans = itertools.combinations_with_replacement(range(keys + 1), 2)
    bands = {band_mask(queries, keys, *span, *kind) for span in spans for kind in kinds}
    rows = itertools.product((False, True), repeat=keys)
    for mask in itertools.product(rows, repeat=queries):
        band = recognise(torch.tensor([[mask]]))
        assert (band is not None) == (mask in bands)
        assert band is None or masks_of(band, queries, keys) == [mask]


def test_sequences_have_their_own_ends_but_share_a_window():
    masks = [band_mask(4, 9, begin, end, True, 2) for begin, end in ((0, 9), (6, 8), (3, 3))]
    assert masks_of(recognise(torch.tensor(masks)[:, None]), 4, 9) == masks
    masks[1] = band_mask(4, 9, 0, 9, True, 1)
    assert recognise(torch.tensor(masks)[:, None]) is None


@pytest.mark.parametrize(
    ("hidden", "begin", "is_band"),
    [
        (-torch.inf, 0, True),
        (torch.finfo(torch.float32).min, 0, True),
        (-1e4, 0, False),
        (torch.nan, 0, False),
        (torch.finfo(torch.float32).min, 1, False),
    ],
)
def test_an_added_mask_needs_to_hide_keys_wholly_and_leave_one(hidden, begin, is_band):
    mask = torch.where(torch.tensor([[band_mask(3, 3, begin, 3, True, -1)]]), 0, hidden)
    assert (recognise(mask) is not None) == is_band
