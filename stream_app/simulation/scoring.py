"""Watches a learner through a simulated experiment and scores it against the truth."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.simulation.calendar import DAY_MS
from stream_app.simulation.driver import Driver
from stream_app.simulation.loop import Step, play
from stream_app.simulation.verdicts import Verdicts, first
from stream_app.simulation.world import World
from stream_app.stats.arrays import Bools, Floats, ratio
from stream_app.stats.evidence import Evidence
from stream_app.stats.learner import Learner
from stream_app.stats.segment_learner import SegmentLearner

CHECKPOINTS = 200


@dataclass(frozen=True)
class Scores:
    # One value a run. A time is infinite if the thing never happened.
    regret: Floats
    even_split_regret: Floats
    worst_error: Floats  # of any pair, at the end
    half_width: Floats  # of the widest interval, at the end
    missed: Bools  # whether any interval of the first metric ever missed
    named_at: Floats  # units assigned when a winner was first named
    named_day: Floats
    wrong_winner: Bools
    outdated_winner: Bools
    withdrawn_day: Floats
    good_enough_day: Floats
    good_enough_gap: Floats
    alarm_day: Floats  # when some arm was first proven worse than the control on the watched metric
    # [run, segment], with no column if there are none.
    segment_regret: Floats
    segment_half_width: Floats
    segment_missed: Bools
    segment_named_at: Floats
    segment_named_day: Floats
    segment_wrong_winner: Bools
    # One row a checkpoint, summed over runs so that batches add up.
    units: Floats
    regret_sums: Floats
    propensity_sums: Floats  # [checkpoint, arm]
    error_sums: Floats  # [checkpoint, arm, arm]


class _Truth:
    """What the intervals promise to hold: each pair's effect over closed units, under the pair's weights."""

    def __init__(self, world: World, evidence: Evidence) -> None:
        self._world, self._evidence = world, evidence
        self._weight, self._total = np.zeros((2, *evidence.pair_weight.shape))
        self.effects = _differences(world.means) + self._total

    def add(self, means: Floats) -> None:
        if self._world.effects_change:
            weight = self._evidence.pair_weight.copy()
            self._total = self._total + (weight - self._weight) * _differences(means)
            self._weight, self.effects = weight, ratio(self._total, weight)


class _BySegment:
    """Scores each segment as the whole is scored."""

    def __init__(self, world: World, runs: int) -> None:
        self._means = world.segments.means if world.segments else np.zeros((0, 0))
        self.verdicts = [Verdicts(replace(world, means=own, segments=None), runs) for own in self._means]
        self.regret, self.half_width = np.zeros((2, runs, len(self._means)))
        self.missed = np.zeros(self.regret.shape, bool)

    def note(self, step: Step, learner: Learner, regret: Floats) -> None:
        if not isinstance(learner, SegmentLearner):
            return
        for verdicts, standing in zip(self.verdicts, step.standing.by_segment, strict=True):
            verdicts.note(step._replace(standing=standing))
        summary = learner.segment_summary()
        lower, upper = summary.lower[:, :, 0], summary.upper[:, :, 0]
        self.regret, self.half_width = self.regret + regret, _widest_half(lower, upper)
        self.missed |= (_differences(self._means) < lower).any(axis=(-2, -1))

    def column_each(self, values: Iterable[NDArray[Any]]) -> NDArray[Any]:
        return np.reshape(list(values), self.regret.shape[::-1]).T


def score(
    world: World, driver: Driver, rng: np.random.Generator, on_step: Callable[[], None] = lambda: None
) -> Scores:
    """Looks at every interval after every step."""
    learner = driver.learner
    (runs,) = learner.settings.runs
    truth, verdicts = _Truth(world, learner.evidence), Verdicts(world, runs)
    by_segment = _BySegment(world, runs)
    regret, even_split_regret, alarm_day = np.zeros(runs), np.zeros(runs), np.full(runs, np.inf)
    missed = np.zeros(truth.effects.shape, dtype=np.bool_)
    checkpoints = set(np.ceil(np.linspace(0, world.epochs, CHECKPOINTS + 1)).tolist())
    rows = []
    for number, step in enumerate(play(world, driver, rng, truth.add), start=1):
        gaps = world.gaps(step.means)
        lost = np.vecdot(step.counts, gaps).reshape(runs, -1)
        regret += lost.sum(axis=1)
        even_split_regret += (step.counts.sum(axis=-1) * gaps.mean(axis=-1)).reshape(runs, -1).sum(axis=1)
        verdicts.note(step)
        by_segment.note(step, learner, lost)
        effects = learner.effects()
        estimate, lower, upper = (array[:, 0] for array in effects)
        # [j, i]'s lower limit is minus [i, j]'s upper one, so this sees both sides.
        missed |= truth.effects < lower
        if world.watched is not None:
            harms = np.asarray((effects.lower[:, 1, 1:, 0] > 0).any(axis=-1))
            alarm_day = first(alarm_day, harms, step.end_ms / DAY_MS)
        if number in checkpoints:
            errors = np.abs(estimate - truth.effects)
            split = world.segments.shares @ step.propensities if world.segments else step.propensities
            rows.append((np.sum(step.units + np.zeros(runs)), regret.sum(), split.sum(0), errors.sum(0)))
        on_step()
    units, regret_sums, propensity_sums, error_sums = (np.array(x) for x in zip(*rows, strict=True))
    return Scores(
        regret=regret,
        even_split_regret=even_split_regret,
        worst_error=errors.max(axis=(-2, -1)),
        half_width=_widest_half(lower, upper),
        missed=np.asarray(missed.any(axis=(-2, -1))),
        named_at=verdicts.named_at,
        named_day=verdicts.named_day,
        wrong_winner=verdicts.wrong,
        outdated_winner=verdicts.outdated(),
        withdrawn_day=verdicts.withdrawn_day,
        good_enough_day=verdicts.good_enough_day,
        good_enough_gap=verdicts.good_enough_gap,
        alarm_day=alarm_day,
        segment_regret=by_segment.regret,
        segment_half_width=by_segment.half_width,
        segment_missed=by_segment.missed,
        segment_named_at=by_segment.column_each(own.named_at for own in by_segment.verdicts),
        segment_named_day=by_segment.column_each(own.named_day for own in by_segment.verdicts),
        segment_wrong_winner=by_segment.column_each(own.wrong for own in by_segment.verdicts),
        units=units,
        regret_sums=regret_sums,
        propensity_sums=propensity_sums,
        error_sums=error_sums,
    )


def _widest_half(lower: Floats, upper: Floats) -> Floats:
    halves: Floats = (upper - lower).max(axis=(-2, -1)) / 2
    return halves


def _differences(means: Floats) -> Floats:
    differences: Floats = means[..., :, None] - means[..., None, :]
    return differences
