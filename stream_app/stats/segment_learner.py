"""A learner whose units come by segment. Each segment has its own race, and may have its own propensities."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.model.config import ExperimentConfig
from stream_app.stats import pairs, steering
from stream_app.stats.arrays import Bools, Floats, normalised, ratio
from stream_app.stats.borrowing import Borrowing
from stream_app.stats.calendar_learner import CalendarLearner, Course, by_metric
from stream_app.stats.capacity import capacity_of
from stream_app.stats.contest import Contest, contest_of
from stream_app.stats.floors import CycleFloors
from stream_app.stats.learner import Allocation
from stream_app.stats.policies import Policy
from stream_app.stats.race import Race
from stream_app.stats.segment_window import SegmentWindow, segment_confidence
from stream_app.stats.stretches import Stretches
from stream_app.stats.summary import Interval, Summary

_SHORTEST_SHARE = 1 / 64


def learner_for(config: ExperimentConfig, runs: int | None = None) -> CalendarLearner:
    kind = PersonalLearner if config.personalise else SegmentLearner if config.segments else CalendarLearner
    return kind(config, runs)


class SegmentLearner(CalendarLearner):
    """All that it is told has a segment axis, before those of metrics and arms."""

    REMEMBERED = (*CalendarLearner.REMEMBERED, "segment_race", "segment_recent", "segment_units")
    window_type = SegmentWindow
    windows: list[SegmentWindow]  # type: ignore[assignment]

    def __init__(
        self, config: ExperimentConfig, runs: int | None = None, policy: type[Policy] | None = None
    ) -> None:
        super().__init__(config, runs, policy)
        arms, leading = self.settings.arms, self.windows[0].cohorts.leading
        self.segment_race = Race(arms, self._sign, segment_confidence(config), config.tolerance, leading)
        moments = capacity_of(config).segment_moments
        self.segment_recent = Stretches((*leading, 4, arms, arms), moments, _SHORTEST_SHARE)
        self.segment_units = np.zeros(leading)
        self.courses.append(Course(self.segment_race, self.segment_recent))

    def enter(
        self, epoch: int, propensities: Floats, counts: Floats, drawn_ms: int, inverse: Floats | None = None
    ) -> None:
        self.segment_units = self.segment_units + counts.sum(axis=-1)
        super().enter(epoch, propensities, counts, drawn_ms, inverse)

    def segment_summary(self) -> Summary:
        each = [window.segment_summary() for window in self.windows]
        ratios = self._in_order([window.ratios_by_segment for window in self.windows])
        return self._joined(each, ratios, segment_confidence(self.config))

    def _floors_of(self, epoch: int) -> Floats:
        return np.broadcast_to(self.floors.of(epoch)[..., None, :], self.windows[0].cohorts.shape)


class PersonalLearner(SegmentLearner):
    """Each segment steers by its own units, and by those of the others as far as they look alike."""

    def __init__(
        self, config: ExperimentConfig, runs: int | None = None, policy: type[Policy] | None = None
    ) -> None:
        super().__init__(config, runs, policy)
        self.floors = CycleFloors(self.settings.arms, self.windows[0].cohorts.leading)
        self._steered = self.courses[-1]

    def allocate(self) -> Allocation:
        """Its `propensities` are the segments' own, mixed by their units so far."""
        own = super().allocate()
        mixed = (own.propensities * normalised(self.segment_units + 1e-9)[..., None]).sum(axis=-2)
        return replace(own, propensities=mixed, by_segment=own.propensities)

    def summary(self) -> Summary:
        """Its regret is against each segment's best arm."""
        overall, own = super().summary(), self.windows[0].segment_summary()
        unknown = 0 * overall.even_split_regret + np.where(
            (self.segment_race.start_units > 0).any(-1), np.nan, 0
        )
        *regret, even = (each.sum(axis=-1) + unknown for each in (*own.regret, own.even_split_regret))
        return replace(overall, regret=Interval(*regret), even_split_regret=even)

    def thinning(self, propensities: Floats) -> Floats:
        """[M, K], of one run: the share of its rate of outcomes that an arm keeps under these propensities.

        An arm that loses in the segments that have outcomes is left with the units of those that have none.
        """
        by_window = []
        for window in self.windows:
            closed, opened = window.by_segment, window.cohorts
            units = closed.counts + opened.units.sum(axis=0)
            sizes = units.sum(axis=-1, keepdims=True)
            rates = ratio(np.abs(closed.sums * closed.spans + opened.sums.sum(axis=0)).sum(axis=-1), sizes)
            had, has = (ratio(rates.T @ mix, mix.sum(axis=0)) for mix in (units, sizes * propensities))
            by_window.append(np.where(has < had, ratio(has, had), 1))
        return by_metric(self.config, by_window, -2)

    def _floors_of(self, epoch: int) -> Floats:
        return self.floors.of(epoch)

    def _for_each_policy(self, by_arm: NDArray[Any]) -> NDArray[Any]:
        return by_arm[..., None, :]

    def _steering_contest(self) -> Contest:
        race, recent = self._steered
        sums, in_race = self._since_each(), recent.from_on(race.start_units)
        lent = Borrowing(sums).lend(sums)
        return steering.steering_contest(lent, in_race, self._level, self._sign, self._enabled_in(race))

    def _unbeaten(self) -> Bools:
        race = self.segment_race
        [lent] = Borrowing(self._since_each()).lend((race.sums + self._open_pairs(level=True))[None])
        return contest_of(pairs.leads(lent, self._level, self._sign), self._enabled_in(race)).active
