"""Finds the placeholders among many ids, by looking closely only at those that end as one does."""

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled
from stream_app.engine.log.records import PackedTexts
from stream_app.engine.texts import bounds_of
from stream_app.model.placeholders import ENDINGS, is_placeholder


def _suspect_endings() -> NDArray[np.bool_]:
    """By the last two bytes of an id."""
    suspect = np.ones((256, 256), bool)
    suspect[:, ord("!") : ord("~") + 1] = False
    for ending in ENDINGS:
        before, last = ending[:-1], ending[-1]
        rows = [ord(before), ord(before.upper())] if before else slice(None)
        suspect[rows, ord(last)] = suspect[rows, ord(last.upper())] = True
    return suspect


_IS_SUSPECT = _suspect_endings()


def placeholder_rows(ids: PackedTexts) -> list[int]:
    """An empty id is none."""
    suspects = _suspects(ids.joined, ids.packed_lengths)
    return [row for row, start, stop in suspects if is_placeholder(ids.joined[start:stop].decode())]


@compiled
def _suspects(joined: bytes, packed_lengths: bytes) -> list[tuple[int, int, int]]:
    """Each one's row, start and stop."""
    bounds, found = bounds_of(joined, packed_lengths), []
    for row in range(len(bounds) - 1):
        start, stop = bounds[row], bounds[row + 1]
        if stop > start and _IS_SUSPECT[joined[stop - 2] if stop - start > 1 else 0, joined[stop - 1]]:
            found.append((row, start, stop))
    return found
