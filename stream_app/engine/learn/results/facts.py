"""All that the checks and the verdict read of an experiment, under either rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np

from stream_app.engine.learn.arrivals import Arrivals
from stream_app.engine.learn.counting import arrivals_of, thinning_of
from stream_app.engine.learn.figures import open_sums_of, so_far_of
from stream_app.engine.learn.silences import Stopped
from stream_app.engine.log import cells
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.config import ExperimentConfig
from stream_app.model.segments import Segment, each_of
from stream_app.stats.arrays import Bools, Floats
from stream_app.stats.calendar_learner import CalendarLearner
from stream_app.stats.contest import Contest
from stream_app.stats.evidence import Evidence
from stream_app.stats.learner import Learner
from stream_app.stats.pairs import WEIGHT
from stream_app.stats.race import NOBODY, Race
from stream_app.stats.segment_learner import SegmentLearner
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
    stopped: Stopped
    learner: Learner
    segment: Segment = field(default_factory=dict)  # if these are one segment's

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

    @property
    def leader(self) -> int:
        return int(self.contest.deficit.argmin()) if self.favourite == NOBODY else self.favourite

    @cached_property
    def segments(self) -> list["Facts"]:
        return list(_of_segments(self, self.learner)) if isinstance(self.learner, SegmentLearner) else []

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
        is_fresh = np.array([*is_fresh, *(is_fresh[each.of] | is_fresh[each.per] for each in config.ratios)])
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
    closed = Scores(*_closed(config, evidence))
    entered = row.units_by_metric()
    seen = Scores(entered, so_far, np.maximum(arrivals.silences.squares[:, :-1], closed.squares[:metrics]))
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
        arrivals.silences.stopped(entered, now_ms, config.grace_ms, thinning_of(row, learner)),
        learner,
    )


def _closed(config: ExperimentConfig, evidence: list[tuple[list[int], Evidence]]) -> Floats:
    """The three of `Scores`. A ratio has those of the metric that it divides by."""
    *leading, arms = evidence[0][1].counts.shape
    scores = np.zeros((3, *leading, len(config.metrics), arms))
    for ids, own in evidence:
        columns = own.counts[..., None, :], own.sums * own.spans, own.squares * own.spans**2
        scores[..., ids, :] = np.broadcast_arrays(*columns)
    return scores[..., [*range(len(config.metrics)), *(each.per for each in config.ratios)], :]


def _of_segments(facts: Facts, learner: SegmentLearner) -> Iterator[Facts]:
    """Recent stretches and the checks of the data are kept for the whole population alone."""
    row, config, summary = facts.row, facts.row.config, learner.segment_summary()
    closed = _closed(config, [(window.metrics, window.by_segment) for window in learner.windows])
    numbers, steps = row.by_segment(), [[metric.steps_per_unit] for metric in config.metrics]
    so_far = cells.sums_of(numbers).mT / steps + open_sums_of(row)
    weights = learner.segment_race.sums[WEIGHT], learner.windows[0].by_segment.pair_weight
    has_restarted = ~np.isclose(*weights, rtol=1e-6, atol=0)
    recent, harms = (Interval(*(np.nan * x for x in each)) for each in (facts.recent, facts.harms[0]))
    arrays = {
        each.name: x for each in fields(summary) if isinstance(x := getattr(summary, each.name), np.ndarray)
    }
    for id_, segment in enumerate(each_of(config.segments)):
        units = np.broadcast_to(numbers[id_, :, cells.ENTERED].astype(np.float64), so_far.shape[1:])
        yield replace(
            facts,
            summary=replace(summary, **{name: each[id_] for name, each in arrays.items()}),
            recent=recent,
            closed=Scores(*closed[:, id_]),
            so_far=Scores(units, so_far[id_], closed[2, id_, : len(steps)]),
            race=learner.segment_race.of(id_),
            harms=(harms, harms),
            has_restarted=bool(has_restarted[id_].any()),
            segment=segment,
        )
