"""Drives the engine's learner as the learn stage does, for many runs at once."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from stream_app.model.config import (
    DEFAULT_TOLERANCE,
    RULES,
    ExperimentConfig,
    Metric,
    check_range,
    check_segments,
)
from stream_app.simulation.world import World
from stream_app.stats.arrays import Floats, Ints
from stream_app.stats.extras import Extras
from stream_app.stats.learner import Allocation, Learner
from stream_app.stats.segment_learner import learner_for


class Batch(NamedTuple):
    """The units of one step."""

    start_ms: int
    end_ms: int
    propensities: Floats
    counts: Floats
    epoch: int = 0
    extras: Extras | None = None  # once they have closed

    @property
    def drawn_ms(self) -> int:
        return (self.start_ms + self.end_ms) // 2


class Standing(NamedTuple):
    """One value a run, and -1 for no arm."""

    winner: Ints
    good_enough: Ints
    race_start_ms: Floats  # units drawn earlier play no part in the next verdict
    judged_ms: int | None = None  # verdicts rest on the units drawn before this; None for all closed units
    by_segment: tuple["Standing", ...] = ()


class Driver(Protocol):
    propensities: Floats  # for the next units

    @property
    def learner(self) -> Learner: ...

    @property
    def sees_open_windows(self) -> bool: ...

    def enter(self, batch: Batch) -> Batch:
        """Returns it with its epoch."""

    def sight(self, batch: Batch, sums: Floats, squares: Floats) -> None: ...

    def close(self, batch: Batch, sums: Floats, squares: Floats, now_ms: int) -> None: ...

    def settle(self, now_ms: int) -> Standing: ...


class LiveDriver:
    """The runs share their epochs' numbers: one starts if any run would start one."""

    def __init__(
        self,
        world: World,
        runs: int,
        policy: str = "exp3eg",
        exploration_decay: float = 0.25,
        confidence: float = 0.95,
        tolerance: float = DEFAULT_TOLERANCE,
        personalise: bool = False,
    ) -> None:
        check_range("tolerance, a share of the control's mean,", tolerance, 0, 1)
        scale = world.scale()
        metrics = [
            Metric("first", "sum", (scale.low, scale.high), "higher" if scale.higher_is_better else "lower")
        ]
        if world.watched is not None:
            metrics.append(Metric("watched", better="lower"))
        config = ExperimentConfig(
            name="simulated",
            arms=tuple(map(str, range(world.means.shape[-1]))),
            metrics=tuple(metrics),
            window_ms=world.window_ms,
            policy=policy,
            exploration_decay=exploration_decay,
            confidence=confidence,
            cycle_ms=world.cycle_ms,
            tolerance=tolerance,
            rules=RULES,
            segments={"segment": tuple(map(str, range(1, world.segment_count)))} if world.segments else {},
            personalise=personalise,
            covariates={"first": "flag"} if world.flag else {},
        )
        check_segments(config)
        self.learner = learner_for(config, runs)
        self.sees_open_windows = self.learner.policy.steers
        self._allocation = self.learner.allocate()
        self.propensities, self._active = self._propensities_of(self._allocation), self._allocation.active
        self._race_start_ms = np.zeros(runs)
        self.learner.start_epoch(0)
        if self.learner.cycle:
            # Live, the first unit comes at the start of the first step, and not in its middle.
            self.learner.cycle.begin(0)

    def enter(self, batch: Batch) -> Batch:
        epoch = self.learner.pace.epoch
        self.learner.enter(epoch, batch.propensities, batch.counts, batch.drawn_ms)
        return batch._replace(epoch=epoch)

    def sight(self, batch: Batch, sums: Floats, squares: Floats) -> None:
        self.learner.sight(batch.epoch, sums, squares)

    def close(self, batch: Batch, sums: Floats, squares: Floats, now_ms: int) -> None:
        race = self.learner.race
        restarts = race.restarts
        drawn = batch.epoch, batch.drawn_ms, batch.propensities, batch.counts
        self.learner.close(0, *drawn, sums, squares, more=batch.extras)
        self.learner.advance(now_ms)
        left_out = race.is_waiting | (race.restarts > restarts)
        self._race_start_ms = np.where(left_out, batch.end_ms, self._race_start_ms)

    def settle(self, now_ms: int) -> Standing:
        learner, race, cycle = self.learner, self.learner.race, self.learner.cycle
        learner.advance(now_ms)
        is_due, may_move = learner.needs_epoch, learner.pace.may_move(learner.now_ms)
        by_segment = self.propensities.reshape(len(self._active), learner.config.segment_count, -1)
        held = replace(self._allocation, by_segment=by_segment, active=self._active)
        new = learner.allocate()
        starts = new.calls_for_an_epoch(held, is_due=is_due, may_move=may_move)
        if starts.any():
            by_run = np.expand_dims(starts, tuple(range(1, self.propensities.ndim)))
            self.propensities = np.where(by_run, self._propensities_of(new), self.propensities)
            self._active = np.where(starts[:, None], new.active, self._active)
            learner.start_epoch(learner.pace.epoch + 1)
        self._allocation = new
        judged_ms = cycle.end_ms(cycle.closing - 1) if cycle else None
        overall = Standing(new.winner, race.good_enough, self._race_start_ms, judged_ms)
        # A segment's effects never change, so it does not matter when its race began.
        segments = (
            overall._replace(winner=winner, good_enough=good_enough)
            for own, _ in learner.courses[1:]
            for winner, good_enough in zip(own.winner.T, own.good_enough.T, strict=True)
        )
        return overall._replace(by_segment=tuple(segments))

    def _propensities_of(self, allocation: Allocation) -> Floats:
        """[run, segment, K] if there are segments."""
        if allocation.by_segment is not None:
            return allocation.by_segment
        config, common = self.learner.config, allocation.propensities
        return common[:, None].repeat(config.segment_count, axis=1) if config.segments else common
