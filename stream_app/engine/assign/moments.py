"""The sums that covariates and ratios need of closing units. stats/extras.py has their layout."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stream_app.engine.assign import covariates
from stream_app.engine.assign.attribution import Rewards
from stream_app.engine.assign.grid import Grid
from stream_app.engine.assign.state import ShardState
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import Rows
from stream_app.engine.texts import Integers
from stream_app.stats import extras
from stream_app.stats.arrays import Floats


class Moments(NamedTuple):
    name: str
    metric: int  # they go with the tallies that have it
    by_row: Floats  # [row of the grid, number]


def moments_of(
    state: ShardState,
    slot: int,
    own: Integers,
    units: Rows,
    tickets: Rows | None,
    grid: Grid,
    rewards: Rewards,
) -> Iterator[Moments]:
    """`own` are the experiment's places among the closing windows, by which `units` and `tickets` go."""
    config, rows, size = state.header.configs[slot], grid.row[own], len(grid.table)
    inverse = TICKETS / tickets[own] if config.is_external and tickets is not None else None

    def values(metric: int) -> Floats:
        every, chosen = np.zeros(len(units)), rewards.metric == metric
        every[rewards.unit[chosen]] = rewards.values[chosen]
        return every[own]

    def summed(*columns: Floats) -> Floats:
        """In the order of the units, so they are the same on any machine."""
        if inverse is not None:
            columns += (*(x * inverse for x in columns), *(x * inverse * inverse for x in columns))
        return np.stack([np.bincount(rows, each, size) for each in columns], axis=1)

    for metric in config.covariate_ids:
        given, low, high = covariates.reined(state, units[own].astype(np.int64), slot, metric)
        is_known, y = ~np.isnan(given), values(metric)
        known, x = is_known.astype(np.float64), np.where(is_known, given, 0)
        sums = summed(np.ones(len(own)), known, x, x * x, y, known * y, x * y)
        yield Moments(extras.name_of(extras.COVARIATE, metric), metric, sums)
        yield Moments(extras.name_of(extras.REACH, metric), metric, np.broadcast_to([-low, high], (size, 2)))
    for index, ratio in enumerate(config.ratios):
        of, per = values(ratio.of), values(ratio.per)
        yield Moments(
            extras.name_of(extras.RATIO, index), ratio.of, summed(of, per, of * of, of * per, per * per)
        )
