"""The numbers of a tally: a row of exact integers for each arm, so that tallies add up in any order."""

from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from stream_app.engine.log.records import Tally
from stream_app.stats.external import LEAST, rows_of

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


def with_arms(tally: Tally, arms: int) -> Tally:
    """As its shard would have made it, had it known of the arms that were appended since."""
    more = arms - len(tally.arms)
    if not more:
        return tally
    inverse = np.pad(inverse_of(tally), [(0, 0), (0, more)])
    inverse[LEAST : LEAST + 1, -more:] = 1
    return replace(
        tally,
        arms=list(range(arms)),
        tickets=tally.tickets + [0] * more,
        packed_cells=np.pad(cells_of(tally), [(0, more), (0, 0)]).tobytes(),
        packed_inverse=inverse.tobytes(),
    )


def with_metrics(tally: Tally, metrics: list[int]) -> Tally:
    """Only these of those that it has."""
    if metrics == tally.metrics:
        return tally
    places = list(map(tally.metrics.index, metrics))
    inverse = inverse_of(tally)[rows_of(places)].tobytes() if tally.packed_inverse else b""
    return replace(
        tally,
        metrics=metrics,
        packed_cells=cells_of(tally)[:, columns_of(places)].tobytes(),
        packed_inverse=inverse,
    )


def inverse_of(tally: Tally) -> NDArray[np.float64]:
    return np.frombuffer(tally.packed_inverse, "<f8").reshape(-1, len(tally.tickets))


def sums_of(cells: Cells) -> NDArray[np.float64]:
    return cells[..., SUMS] + cells[..., REMAINDERS] / PARTS_OF_A_STEP


def squares_of(cells: Cells) -> NDArray[np.float64]:
    return cells[..., SQUARES_HIGH] * float(1 << LOW_BITS) + cells[..., SQUARES_LOW]
