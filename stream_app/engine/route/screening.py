"""Finds the placeholders among many ids, by looking closely only at those that end as one does."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.model.placeholders import ENDINGS, is_placeholder

# Fewer than this are quicker to check one by one.
MIN_SCREENED_IDS = 32


def _suspect_endings() -> NDArray[np.bool_]:
    """By the last two bytes of an id."""
    suspect = np.ones((256, 256), bool)
    suspect[:, ord("!") : ord("~") + 1] = False
    for ending in ENDINGS:
        before, last = ending[:-1], ending[-1]
        rows = [ord(before), ord(before.upper())] if before else slice(None)
        suspect[rows, ord(last)] = suspect[rows, ord(last.upper())] = True
    return suspect.ravel()


_IS_SUSPECT = _suspect_endings()


def placeholder_rows(ids: list[Any]) -> list[int]:
    rows = range(len(ids)) if len(ids) < MIN_SCREENED_IDS else _suspects(ids)
    return [row for row in rows if type(ids[row]) is str and is_placeholder(ids[row])]


def _suspects(ids: list[Any]) -> list[int] | range:
    try:
        joined = "\n".join(ids)
    except TypeError:
        if str not in set(map(type, ids)):
            return []
        joined = "\n".join([each if type(each) is str else "1" for each in ids])
    text = np.frombuffer(f"{joined}\n".encode(), np.uint8)
    ends = np.flatnonzero(text == ord("\n"))
    if len(ends) > len(ids):
        return range(len(ids))
    endings = text[ends - 2].astype(np.intp) << 8 | text[ends - 1]
    suspects: list[int] = np.flatnonzero(_IS_SUSPECT[endings]).tolist()
    return suspects
