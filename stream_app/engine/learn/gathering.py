"""Adds up tallies of one epoch, in the shape that their learner takes: by segment, if there are any."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from stream_app.engine.hashing import TICKETS
from stream_app.engine.log import cells
from stream_app.engine.log.records import Detail, Tally
from stream_app.model.config import ExperimentConfig
from stream_app.stats import external, extras
from stream_app.stats.arrays import Floats
from stream_app.stats.extras import Extras


class Gathered(NamedTuple):
    propensities: Floats
    numbers: cells.Cells  # [..., arm, column]
    inverse: Floats | None
    extras: Extras


def gathered(tallies: list[Tally], config: ExperimentConfig) -> Gathered:
    """It has the first one's metrics. A detail may have more of those than its tally, and fewer arms."""
    first, details = tallies[0], [tally.detail for tally in tallies if tally.detail]
    propensities = np.array(first.tickets) / TICKETS
    more = reduce(extras.merged, (_extras_of(each, config) for each in details), Extras())
    if not config.segments:
        inverse = reduce(external.added, map(cells.inverse_of, tallies)) if config.is_external else None
        return Gathered(propensities, np.sum(list(map(cells.cells_of, tallies)), axis=0), inverse, more)

    shape = config.segment_count, len(config.arms)
    numbers = np.zeros((*shape, cells.width(len(first.metrics))), np.int64)
    propensities = np.tile(propensities, (config.segment_count, 1))
    for detail in details:
        own, places = (
            np.s_[list(detail.segments), : detail.arms],
            list(map(detail.metrics.index, first.metrics)),
        )
        numbers[own] += _by_arm(detail, detail.packed_cells, "<i8")[..., cells.columns_of(places)]
        if detail.packed_tickets:
            propensities[own] = _by_arm(detail, detail.packed_tickets, "<u4")[..., 0] / TICKETS
    inverse = None
    if config.is_external:
        inverse = reduce(external.added, (_inverse_of(each, first.metrics, config) for each in details))
    return Gathered(propensities, numbers, inverse, more)


def _by_arm(detail: Detail, packed: bytes, dtype: str = "<f8") -> np.ndarray:
    return np.frombuffer(packed, dtype).reshape(len(detail.segments), detail.arms, -1)


def _for_all(detail: Detail, numbers: Floats, config: ExperimentConfig) -> Floats:
    """[..., number, arm] for every arm and any segments, from [segment, arm, number] for the detail's."""
    every = np.zeros((config.segment_count, numbers.shape[-1], len(config.arms)))
    every[list(detail.segments), :, : detail.arms] = numbers.mT
    return every if config.segments else every[0]


def _inverse_of(detail: Detail, metrics: list[int], config: ExperimentConfig) -> Floats:
    sums = np.frombuffer(detail.packed_inverse, "<f8").reshape(len(detail.segments), -1, detail.arms)
    has_rewards = sums.shape[1] > len(external.rows_of([]))
    rows = external.rows_of(map(detail.metrics.index, metrics if has_rewards else []))
    every = _for_all(detail, sums[:, rows].mT, config)
    least = every[:, external.LEAST]
    least[least == 0] = 1
    return every


def _extras_of(detail: Detail, config: ExperimentConfig) -> Extras:
    found, powers = {}, extras.POWERS if config.is_external else 1
    for name, packed in detail.extras.items():
        every = _for_all(detail, _by_arm(detail, packed), config)
        by_power = (*every.shape[:-2], powers, -1, every.shape[-1])
        found[name] = every if name.startswith(extras.REACH) else every.reshape(by_power)
    return found
