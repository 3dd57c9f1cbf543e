"""A large table is not in the processor's cache, so loops ask for rows some turns before they need them."""

import numpy as np

from stream_app.engine.assign.tables import Heads
from stream_app.engine.compiled import inlined
from stream_app.engine.instructions import prefetch
from stream_app.engine.log.records import Rows

TURNS_AHEAD = 12


@inlined
def prefetch_chain(rows: Rows, heads: Heads, near_key: np.uint64, far_key: np.uint64) -> None:
    """The first row of one key's chain, whose head an earlier turn asked for as its `far_key`."""
    mask = np.uint64(len(heads) - 1)
    prefetch(heads, far_key & mask)
    prefetch(rows, np.int64(heads[near_key & mask]) - 1)


@inlined
def turns_ahead(number: int, count: int) -> tuple[int, int]:
    """The near and the far one."""
    return min(number + TURNS_AHEAD, count - 1), min(number + 2 * TURNS_AHEAD, count - 1)
