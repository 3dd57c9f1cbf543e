"""A learner in calendar time. It steers by open and recent units, and proves by closed ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.model.config import ExperimentConfig
from stream_app.stats import external, pairs, steering
from stream_app.stats.arrays import Bools, Floats, normalised
from stream_app.stats.cohorts import Closed, Place
from stream_app.stats.contest import Contest, winner_level
from stream_app.stats.cycle import Cycle
from stream_app.stats.evidence import Evidence, scales_of
from stream_app.stats.floors import CycleFloors, raised_to, watch_floors
from stream_app.stats.growth import widened_learner
from stream_app.stats.learner import Allocation, Learner
from stream_app.stats.memory import Remembered, State
from stream_app.stats.pace import Pace, capacity_of
from stream_app.stats.policies import POLICIES, Policy
from stream_app.stats.race import NOBODY, Race, has_changed
from stream_app.stats.sample_ratio import MISMATCH_LEVEL
from stream_app.stats.silence import silent_arms
from stream_app.stats.stretches import Stretches
from stream_app.stats.summary import Interval, Summary, effects, pair_level, summarise
from stream_app.stats.window import Window

_SHORTEST_SHARE = 1 / 512
# A longer pause, as a share of a cycle, leaves that cycle without some of its days.
_LONGEST_PAUSE = 1 / 14
# A summary's fields that are by metric, and the axis of the metrics in each.
_METRIC_AXES = {
    **dict.fromkeys(("estimate", "lower", "upper", "lift", "lift_lower", "lift_upper"), -3),
    **dict.fromkeys(("means", "variances"), -2),
}


# Those of a saved state that say which arms are named.
CLAIMS = ("calendar.race.winner", "calendar.race.good_enough", "calendar.race.withdrawn")
_OPEN_SUMS = ".cohorts.sums"


def is_read_alone(name: str) -> bool:
    """Whether this part of a saved state is of use without a learner."""
    return name in CLAIMS or name.endswith(_OPEN_SUMS)


def open_sums(config: ExperimentConfig, saved: Callable[[str], Floats]) -> Floats:
    """[M, K]: what the units whose windows are open have scored so far, by a learner's saved state."""
    windows = range(len(config.metric_groups()))
    return _by_metric(config, [saved(f"window{index}{_OPEN_SUMS}").sum(axis=0) for index in windows], -2)


def _by_metric(config: ExperimentConfig, by_window: list[Floats], axis: int) -> Floats:
    order = np.argsort([index for group in config.metric_groups() for index in group.ids])
    joined: Floats = np.concatenate(by_window, axis=axis).take(order, axis=axis)
    return joined


def _flow_of(config: ExperimentConfig) -> tuple[object, ...]:
    """What sets how many units each arm gets in a day."""
    return config.arms, config.weights, config.traffic, config.layer


class CalendarLearner(Learner, Remembered):
    """Tell it of units as they `enter`, of outcomes as they are `sighted`, and of windows as they `close`.

    Then `advance` its clock, and `allocate`. `evidence` is that of the first metric's window.
    """

    REMEMBERED = (
        *("now_ms", "paused_ms", "resumed_ms", "first_epoch", "entered", "enabled", "fresh_epochs"),
        *("cut_epochs", "floors", "pace", "cycle", "race", "recent"),
    )

    def __init__(
        self, config: ExperimentConfig, runs: int | None = None, policy: type[Policy] | None = None
    ) -> None:
        arms, scales, groups = len(config.arms), scales_of(config), config.metric_groups()
        first, *others = ([scales[index] for index in group.ids] for group in groups)
        settings = config.exploration_decay, config.confidence, config.planned_units
        super().__init__(arms, first, policy or config.allocation, *settings, runs, config.weights)
        self.config, shape, room = config, self.settings.runs, capacity_of(config)
        evidence = [self.evidence, *(Evidence(arms, some, shape) for some in others)]
        self.windows = [
            Window(group, own, room.watched_moments, room.cohorts)
            for group, own in zip(groups, evidence, strict=True)
        ]
        for own in evidence:
            own.first_arms = config.first_arms or arms
        self.cut_epochs = np.full(arms, -1)  # by arm: the last that had drawn units when it was disabled
        self.now_ms = self.paused_ms = self.resumed_ms = 0
        self.first_epoch = 0  # earlier ones were drawn under the first rules
        self.entered, self.enabled = np.zeros((*shape, arms)), np.ones((*shape, arms), bool)
        self.fresh_epochs = np.zeros((len(scales), arms), np.int64)  # from which recent stretches count
        self.floors = CycleFloors(arms, shape)
        self.pace = Pace(self.windows, room.cohorts)
        self.cycle = Cycle(config.cycle_ms, 0, arms, shape)
        self.race = Race(arms, first[0].sign, config.confidence, config.tolerance, shape)
        self.recent = Stretches((*shape, 4, arms, arms), room.moments, _SHORTEST_SHARE)
        self._level, self._sign = winner_level(arms, config.confidence), first[0].sign
        self._split_check, self._lasting_mismatch = external.SplitCheck(arms), external.LastingMismatch(arms)
        self._external_floors = {window: external.Floors(arms) for window in self.windows}

    def enter(
        self, epoch: int, propensities: Floats, counts: Floats, drawn_ms: int, inverse: Floats | None = None
    ) -> None:
        """`inverse` has the sums of external.py, if another system drew the units."""
        if inverse is not None:
            self._split_check.enter(counts, inverse, self._declared(propensities))
        self.entered = self.entered + counts
        self.now_ms = max(self.now_ms, drawn_ms)
        self.pace.count(counts)
        cycle = self.cycle
        if cycle and epoch >= cycle.first_epoch and cycle.enter(float(counts.sum(axis=-1).mean()), drawn_ms):
            self.floors.hedge_all(self.pace.epoch + 1)
        # The units of the first rules are one cohort of many propensities, so they do not steer.
        steers = epoch >= max(self.first_epoch, self.clean_epoch)
        for window in (window for window in self.windows if epoch >= window.first_epoch):
            window.cohorts.enter(
                self._cohort(epoch), propensities * steers, self.floors.of(epoch), counts, drawn_ms
            )

    def sight(self, epoch: int, sums: Floats, squares: Floats) -> None:
        """[M, K]: how the rewards that the epoch's open units would have now have changed."""
        for window in self.windows:
            own = sums[..., window.metrics, :], squares[..., window.metrics[0], :]
            window.cohorts.sight(self._cohort(epoch), *own)

    def close(
        self,
        window: int,
        epoch: int,
        drawn_ms: int,
        propensities: Floats,
        counts: Floats,
        sums: Floats,
        squares: Floats,
        *,
        was_sighted: bool = True,
        inverse: Floats | None = None,
    ) -> None:
        """`window` is an index into `windows`, and `sums` and `squares` have its metrics."""
        tally = Closed(propensities, self.floors.of(epoch), counts, sums, squares, inverse)
        slot_ms = self.cycle.slot_start(drawn_ms)
        self.windows[window].cohorts.close(self._cohort(epoch), epoch, slot_ms, tally, was_sighted)

    def advance(self, now_ms: int, *, has_ended: bool = False) -> bool:
        """Folds the closed units whose turn it is, and judges them. Returns whether there were any."""
        self.now_ms, cycle, first = max(self.now_ms, now_ms), self.cycle, self.windows[0]
        released = [
            (each, *tally) for each in self.windows for tally in each.cohorts.release(everything=has_ended)
        ]
        for window, place, tally in released:
            self._fold_closed(window, place, tally)
        if not cycle:
            if released:
                self._look()
        elif cycle.is_nearly_whole() and not len(first.cohorts) and cycle.number(self.now_ms) > cycle.closing:
            self._end_cycle(cycle.closing + 1)
        if released:
            self.race.review(self.recent, cycle.last_scores() if cycle else None, self.enabled)
        return bool(released)

    @property
    def clean_epoch(self) -> int:
        """In earlier ones some arm's first metric was broken, so they neither steer nor race."""
        return int(self.fresh_epochs[0].max())

    @property
    def needs_epoch(self) -> bool:
        """Whether new floors or a fresh start wait for one, or the youngest cohort has grown too long."""
        if max(self.fresh_epochs.max(), self.floors.first_epoch) > self.pace.epoch:
            return True
        return self.policy.steers and (self._cycle_has_turned() or self.pace.is_overdue(self.now_ms))

    @property
    def next_look_ms(self) -> int | None:
        """When the last window of the race's current cycle will close."""
        if not self.cycle or self.cycle.origin_ms < 0:
            return None
        end_ms = self.cycle.end_ms(self.cycle.closing + int(self.race.is_waiting.any()))
        return end_ms + self.windows[0].length_ms + self.config.grace_ms

    @property
    def has_restarted(self) -> bool:
        """Whether the race leaves out units that the evidence has."""
        weights = self.race.sums[pairs.WEIGHT], self.evidence.pair_weight
        return not np.allclose(*weights, rtol=1e-6, atol=0)

    def contest(self) -> Contest:
        return self.race.contest(self.enabled)

    def allocate(self) -> Allocation:
        """Propensities for the next epoch. If `needs_epoch`, they must be used."""
        proof = self.contest()
        if self.policy.steers:
            propensities, active = self._steer(), proof.active
        else:
            propensities, active = self.policy.allocate(self.evidence, proof)
            propensities = propensities if self.enabled.all() else normalised(propensities * self.enabled)
        winner, beaten = self.race.winner, self.race.withdrawn >= 0
        if self.settings.runs:
            return Allocation(propensities, active & self.enabled, winner.copy(), beaten)
        return Allocation(propensities, active & self.enabled, int(winner), bool(beaten))

    def start_epoch(self, number: int) -> None:
        self.pace.start_epoch(number, self.now_ms)

    def switch(self, arm: int, enabled: bool) -> None:
        self.enabled[..., arm] = enabled
        if enabled:
            self.start_afresh(arm, range(len(self.config.metrics)))
        else:
            self.cut_epochs[arm] = self.pace.epoch
            self.race.disqualify(arm, self.enabled)
            if not self.cycle:
                self._look()

    def start_afresh(self, arm: int, metrics: Sequence[int]) -> None:
        """These metrics of the arm were broken, so from the next epoch they are judged by new units alone."""
        self.fresh_epochs[metrics, arm] = self.pace.epoch + 1
        for window in self.windows:
            window.forget(self.fresh_epochs[window.metrics] > self.pace.epoch)
        if 0 in metrics:
            self.windows[0].cohorts.propensities[:] = 0
            self.recent.clear()
            self.race.start_units = np.zeros(self.settings.runs)
            self.race.restart(np.ones(self.settings.runs, bool))
            self._begin_cycles()

    def pause(self, at_ms: int) -> None:
        self.paused_ms = at_ms

    def resume(self, at_ms: int) -> None:
        """A long pause spoils its cycle, unless pauses come so often that they are part of the rhythm."""
        if self.cycle and at_ms - self.paused_ms > _LONGEST_PAUSE * self.cycle.length_ms:
            if self.paused_ms - self.resumed_ms >= self.cycle.length_ms:
                self._begin_cycles()
            self.resumed_ms = at_ms

    def follow_change(self, old: ExperimentConfig) -> None:
        """After `restore` of what a learner of the `old` settings saved."""
        race, config, everywhere = self.race, self.config, np.ones(self.settings.runs, bool)
        if config.tolerance < old.tolerance:
            race.good_enough = np.full(self.settings.runs, NOBODY)
        if config.cycle_ms != old.cycle_ms:
            if config.cycle_ms:  # no whole one has tested the claims so far
                race.restart(everywhere)
            elif self._is_steady().all():  # so this is the first race, as it would have been
                race.restart(everywhere)
                race.judged, race.restarts = self.evidence.pairs(0), np.zeros_like(race.restarts)
            self._begin_cycles()
        elif POLICIES[old.allocation].steers != self.policy.steers or _flow_of(old) != _flow_of(config):
            self._begin_cycles()  # units would weigh otherwise in mid-cycle
        if len(config.arms) > len(old.arms):  # no claim has met the new arm
            race.winner, race.good_enough = np.full((2, *self.settings.runs), NOBODY)
        if not self.cycle:
            self._look()

    def grow_from(self, old: ExperimentConfig, saved: State) -> None:
        """Takes what a learner of the `old` design saved, which may have had fewer arms or metrics."""
        runs = self.settings.runs[0] if self.settings.runs else None
        alike = msgspec.structs.replace(old, policy=self.config.policy, cycle_ms=self.config.cycle_ms)
        blank = CalendarLearner(alike, runs)
        self.restore(
            widened_learner(saved, blank.state(), self.state(), len(old.arms), len(self.config.arms))
        )
        for stretches in (self.recent, *(window.recent for window in self.windows)):
            stretches.thin_out(stretches.units)
        self.follow_change(old)

    def harms(self) -> tuple[Interval, Interval]:
        """[M, arm but the control]: since each arm's fresh start; and, strictly, over the latest period."""
        level, found = pair_level(self.settings.arms, 1 - self.settings.confidence), []
        for window in self.windows:
            latest = window.recent.latest_period(self.cycle.length_ms)
            lately = window.harms(np.s_[latest : latest + 1], min(level, window.strict_level))
            found.append(np.array([window.harms(np.s_[:1], level), lately])[:, :, 0])
        since, lately = _by_metric(self.config, found, -2)
        return Interval(*since), Interval(*lately)

    def past_guardrails(self) -> tuple[Bools, Floats]:
        """[M, K]: whether an enabled arm is proven to harm the metric past its guardrail, and its harm."""
        shape = (*self.settings.runs, len(self.config.metrics), self.settings.arms)
        proven, harm = np.zeros(shape, bool), np.zeros(shape)
        for window in self.windows:
            limits = np.array([self.config.metrics[index].guardrail for index in window.metrics], float)
            if not np.isnan(limits).all():
                own = np.s_[..., window.metrics, 1:]
                proven[own], harm[own] = window.past_guardrails(limits, self._level)
        return proven & self.enabled[..., None, :], harm

    def effects(self) -> Interval:
        each = [effects(window.evidence, self.settings.confidence) for window in self.windows]
        return Interval(*(_by_metric(self.config, list(parts), -3) for parts in zip(*each, strict=True)))

    def recent_effects(self) -> Interval:
        each = [
            window.latest_effects(self.cycle.length_ms, self.settings.confidence) for window in self.windows
        ]
        return Interval(*(_by_metric(self.config, list(parts), -3) for parts in zip(*each, strict=True)))

    def summary(self) -> Summary:
        each = [super().summary()]
        each += [summarise(window.evidence, self.settings.confidence, None) for window in self.windows[1:]]
        joined: dict[str, Any] = {
            name: _by_metric(self.config, [getattr(one, name) for one in each], axis)
            for name, axis in _METRIC_AXES.items()
        }
        if self.config.is_external:
            p_value = np.minimum(self._split_check.p_value(), self._lasting_mismatch.p_value)
            joined |= {"sample_ratio_p": p_value[()], "sample_ratio_mismatch": p_value < MISMATCH_LEVEL}
        # Regret is against one best arm, and there is none if effects have changed or arms have joined.
        has_grown = self.config.first_arms > 0
        unknown = np.where(has_changed(self.recent) | ~self._is_steady() | has_grown, np.nan, 0)
        regret, even = Interval(*(x + unknown for x in each[0].regret)), each[0].even_split_regret + unknown
        return replace(each[0], regret=regret, even_split_regret=even, **joined)

    def state(self) -> State:
        state = super().state() | self.save("calendar")
        for index, window in enumerate(self.windows):
            state |= window.save(f"window{index}") | (window.evidence.save(f"window{index}") if index else {})
        for name, part in self._external_parts().items():
            state |= part.save(name)
        return state

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        super().restore(state)
        self.load("calendar", state)
        for index, window in enumerate(self.windows):
            window.load(f"window{index}", state)
            if index:
                window.evidence.load(f"window{index}", state)
        for name, part in self._external_parts().items():
            part.load(name, state)

    def take_over(self, old: Learner, winner: int, entered: Floats, epoch: int, now_ms: int) -> None:
        """Goes on from the first rules, whose last epoch was `epoch`."""
        super().restore(old.state())
        total = self.evidence.pairs(0)
        self.first_epoch = self.cycle.first_epoch = epoch + 1
        self.now_ms = self.paused_ms = now_ms
        self.start_epoch(epoch)
        units = float(self.evidence.units.mean())
        self.recent.add(total, units, 0)
        self.windows[0].follow(self.evidence.pairs(), units, 0)
        self.windows[0].cohorts.closed = units
        self.entered = self.evidence.counts.copy()
        if (opened := entered - self.entered).any():
            self.enter(epoch, opened * 0, opened, now_ms)
        self.race.adopt(winner, total)
        if self.cycle:
            self.race.restart(np.array(True))

    def _external_parts(self) -> Mapping[str, Remembered]:
        floors = {f"window{index}.floors": each for index, each in enumerate(self._external_floors.values())}
        checks = {"split_check": self._split_check, "lasting_mismatch": self._lasting_mismatch}
        return {**checks, **floors} if self.config.is_external else {}

    def _declared(self, propensities: Floats) -> Floats | None:
        """Without weights, an external experiment's epochs say nothing of its split."""
        return propensities if self.config.weights else None

    def _is_steady(self) -> Bools:
        """Whether no claim has been withdrawn, and no arm was broken."""
        return np.asarray((self.race.start_units == 0) & (self.race.withdrawn < 0) & (self.clean_epoch == 0))

    def _begin_cycles(self) -> None:
        """They are counted again from the next epoch. The units of an unfinished one leave the race."""
        race, epoch = self.race, self.pace.epoch + 1
        self.cycle = Cycle(self.config.cycle_ms, epoch, self.settings.arms, self.settings.runs)
        race.is_waiting = np.zeros_like(race.is_waiting)
        if self.cycle:
            race.unjudged = np.zeros_like(race.unjudged)
            self.floors.hedge_all(epoch)

    def _fold_closed(self, window: Window, place: Place, tally: Closed) -> None:
        cycle, is_first = self.cycle, window is self.windows[0]
        in_cycle = bool(cycle) and place.epoch >= cycle.first_epoch
        if is_first and in_cycle and (number := cycle.number(place.drawn_ms)) > cycle.closing:
            self._end_cycle(number)
        plain = tally.counts, tally.sums, tally.squares
        if tally.inverse is None:
            errors = window.evidence.errors_of(tally.propensities, *plain)
        else:
            declared = self._declared(tally.propensities)
            errors = self._external_floors[window].errors_of(window.evidence, plain, tally.inverse, declared)
            if is_first:
                self._lasting_mismatch.add(tally.counts, tally.inverse, declared, place.drawn_ms)
        # A unit that lost its arm while its window was open says nothing of that arm.
        whole = errors.propensities * (place.epoch > self.cut_epochs)
        efficient = weighted = errors.pair_sums(pairs.efficient_shares(whole))
        if in_cycle and self.policy.steers:
            weighted = errors.pair_sums(pairs.level_shares(whole, tally.floors))
        window.evidence.add(errors, weighted)
        units = float(tally.counts.sum(axis=-1).mean())
        window.follow(efficient, units, place.drawn_ms)
        window.forget(self.fresh_epochs[window.metrics] > place.epoch)
        if is_first and place.epoch >= self.clean_epoch:
            self.recent.add(efficient[..., 0, :, :, :], units, place.drawn_ms)
            if in_cycle:
                cycle.add(*errors.inflated(0), place.drawn_ms)
            if in_cycle or not cycle:
                self.race.add(weighted[..., 0, :, :, :])

    def _look(self) -> None:
        self.race.look(self.enabled, self.recent.units)

    def _end_cycle(self, following: int) -> None:
        self._look()
        self.cycle.closing = following

    def _steer(self) -> Floats:
        race, floors, cohorts = self.race, self.floors, self.windows[0].cohorts
        opened = self._open_pairs(pairs.efficient_shares(cohorts.propensities))
        contest = steering.steering_contest(self.recent, race, opened, self._level, self._sign, self.enabled)
        seen, leader = self.evidence.with_counts(self.entered), np.asarray(contest.deficit.argmin(axis=-1))
        propensities = normalised(self.policy.allocate(seen, contest)[0] * self.enabled)
        if self._sign < 0:
            # An arm whose tracking is broken would look the best.
            silent = silent_arms(self.entered, *self._first_metric_so_far(), or_nearly=True) & self.enabled
            even = normalised(self.enabled)
            propensities = np.where(silent.any(axis=-1, keepdims=True), even, propensities)
        if not self.cycle:
            watched = watch_floors(self.config, self.windows, leader)
            return raised_to(propensities, watched) if watched.any() else propensities
        if self._cycle_has_turned():
            self.cycle.drawing = self.cycle.number(self.now_ms)
            opened = self._open_pairs(pairs.level_shares(cohorts.propensities, cohorts.floors))
            unbeaten = race.contest(self.enabled, opened).active & (race.winner < 0)[..., None]
            usual = self.settings.floor(self.entered.sum(axis=-1, keepdims=True))
            watched = watch_floors(self.config, self.windows, leader)
            floors.promise(
                np.maximum(floors.for_race(contest.active, unbeaten, usual), watched), self.pace.epoch + 1
            )
        # A winner in doubt needs traffic, or it could never be withdrawn.
        hedge = floors.hedge * (np.arange(self.settings.arms) == race.winner[..., None])
        return raised_to(propensities, np.maximum(floors.current, hedge) * self.enabled)

    def _open_pairs(self, shares: Floats) -> Floats:
        first = self.windows[0]
        return steering.open_sums(
            first.cohorts, shares, self.evidence.scales[0], first.length_ms, self.now_ms
        )

    def _first_metric_so_far(self) -> tuple[Floats, Floats]:
        evidence, cohorts, span = self.evidence, self.windows[0].cohorts, self.evidence.scales[0].span
        return (
            evidence.sums[..., 0, :] + cohorts.sums[..., 0, :].sum(axis=0) / span,
            evidence.squares[..., 0, :] + cohorts.squares.sum(axis=0) / span**2,
        )

    def _cycle_has_turned(self) -> bool:
        return bool(self.cycle) and self.cycle.number(self.now_ms) > self.cycle.drawing

    def _cohort(self, epoch: int) -> int:
        return max(epoch, self.first_epoch - 1)
