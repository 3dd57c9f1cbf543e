"""The numbers of a tally: a row of exact integers for each arm, so that tallies add up in any order."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.log.records import Tally

Cells = NDArray[np.int64]
Count = TypeVar("Count", int, Cells)

ENTERED = 0
CLOSED = 1
# Then five columns a metric. A reward is whole steps of its metric plus a remainder, in parts of a step.
# Squares are in whole steps squared, and have up to 62 bits, so their halves are summed apart.
SUMS, REMAINDERS, SQUARES_HIGH, SQUARES_LOW, CAPPED = (slice(first, None, 5) for first in range(2, 7))
PARTS_OF_A_STEP = 10_000
LOW_BITS = 31


def width(metrics: Count) -> Count:
    """The columns of a tally with so many metrics, which is also the first column of the next one."""
    return 2 + 5 * metrics


def columns_of(metrics: list[int]) -> list[int]:
    """Those that a tally of these metrics takes from one of all."""
    return [ENTERED, CLOSED, *(column for id_ in metrics for column in range(width(id_), width(id_ + 1)))]


def cells_of(tally: Tally) -> Cells:
    return np.frombuffer(tally.packed_cells, "<i8").reshape(len(tally.tickets), -1)


def inverse_of(tally: Tally) -> NDArray[np.float64]:
    return np.frombuffer(tally.packed_inverse, "<f8").reshape(-1, len(tally.tickets))


def sums_of(cells: Cells) -> NDArray[np.float64]:
    return cells[:, SUMS] + cells[:, REMAINDERS] / PARTS_OF_A_STEP


def squares_of(cells: Cells) -> NDArray[np.float64]:
    return cells[:, SQUARES_HIGH] * float(1 << LOW_BITS) + cells[:, SQUARES_LOW]
