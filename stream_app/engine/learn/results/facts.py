"""All that the checks and the verdict read of an experiment, under either rules."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stream_app.engine.learn.arrivals import Arrivals
from stream_app.engine.learn.counting import arrivals_of
from stream_app.engine.learn.figures import so_far_of
from stream_app.engine.learn.silences import Stopped
from stream_app.engine.log.rows import ExperimentRow
from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.calendar_learner import CalendarLearner
from stream_app.stats.contest import Contest
from stream_app.stats.race import NOBODY, Race
from stream_app.stats.summary import Interval, Summary


@dataclass(frozen=True)
class Scores:
    """By metric and arm, in natural units."""

    units: Floats
    sums: Floats
    squares: Floats


@dataclass(frozen=True)
class Facts:
    row: ExperimentRow
    summary: Summary
    recent: Interval
    arrivals: Arrivals
    closed: Scores  # that are folded
    so_far: Scores
    enabled: Bools
    race: Race
    # By metric and arm but the control, as shares of its mean: since the arm's fresh start, and lately.
    harms: tuple[Interval, Interval]
    past_guardrail: Bools  # by metric and arm, of an external experiment. Any other's arm is disabled
    is_fresh: Bools  # by metric and arm: whether all-time effects hold a time when the pair was broken
    has_restarted: bool  # whether the race leaves out some of the all-time effects' units
    now_ms: int
    next_look_ms: int | None  # when the units of the current cycle will have closed

    @property
    def first_results_ms(self) -> int | None:
        return self.arrivals.first_drawn_ms + self.wait_ms(0) if self.arrivals.first_drawn_ms else None

    @cached_property
    def contest(self) -> Contest:
        return self.race.contest(self.enabled)

    @property
    def ahead(self) -> int:
        """The arm that has beaten every other so far."""
        active = self.contest.active
        return int(active.argmax()) if active.sum() == 1 and self.enabled.sum() > 1 else NOBODY

    @property
    def favourite(self) -> int:
        """The arm that the verdict would name."""
        named = (int(self.race.winner), int(self.race.good_enough))
        return next((arm for arm in named if arm != NOBODY), self.ahead)

    @cached_property
    def stopped(self) -> Stopped:
        return self.arrivals.silences.stopped(self.so_far.units, self.now_ms, self.row.config.grace_ms)

    def wait_ms(self, metric: int) -> int:
        config = self.row.config
        return config.window_of(config.metrics[metric]) + config.grace_ms


def facts_of(row: ExperimentRow) -> Facts:
    config, learner, arrivals = row.config, row.learner(), arrivals_of(row)
    arms, metrics = len(config.arms), len(config.metrics)
    summary = learner.summary()
    so_far = so_far_of(row)
    if isinstance(learner, CalendarLearner):
        race, recent, now_ms = learner.race, learner.recent_effects(), learner.now_ms
        evidence = [(window.metrics, window.evidence) for window in learner.windows]
        harms, next_look_ms = learner.harms(), learner.next_look_ms
        is_fresh = learner.fresh_epochs + learner.fresh_epochs[:, :1] > 0
        has_restarted = learner.has_restarted
    else:
        race = Race(arms, learner.evidence.scales[0].sign, config.confidence, 0.0, ())
        race.adopt(row.winner, learner.evidence.pairs(0))
        recent, now_ms = Interval(*np.full((3, metrics, arms, arms), np.nan)), row.epoch_ms
        unknown = Interval(*np.full((3, metrics, arms - 1), np.nan))
        harms, is_fresh, has_restarted, next_look_ms = (
            (unknown, unknown),
            np.zeros((metrics, arms), bool),
            False,
            None,
        )
        evidence = [(list(range(metrics)), learner.evidence)]
    past_guardrail = np.zeros((metrics, arms), bool)
    if config.is_external and isinstance(learner, CalendarLearner):
        past_guardrail = learner.past_guardrails()[0]
    closed = Scores(*np.zeros((3, metrics, arms)))
    for ids, own in evidence:
        closed.units[ids], closed.sums[ids] = own.counts, own.sums * own.spans
        closed.squares[ids] = own.squares * own.spans**2
    entered = row.units_by_metric()
    seen = Scores(entered, so_far, np.maximum(arrivals.silences.squares[:, :-1], closed.squares))
    enabled = np.array([arm not in row.disabled for arm in range(arms)])
    return Facts(
        row,
        summary,
        recent,
        arrivals,
        closed,
        seen,
        enabled,
        race,
        harms,
        past_guardrail,
        is_fresh,
        has_restarted,
        now_ms,
        next_look_ms,
    )
