"""A learner in calendar time. It steers by open and recent units, and proves by closed ones."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_app.model.config import ExperimentConfig
from stream_app.stats import pairs, steering
from stream_app.stats.arrays import Bools, Floats, Ints, normalised
from stream_app.stats.cohorts import Closed, Place
from stream_app.stats.contest import Contest, winner_level
from stream_app.stats.cycle import Cycle
from stream_app.stats.evidence import Evidence, scales_of
from stream_app.stats.learner import Allocation, Learner
from stream_app.stats.memory import Remembered, State
from stream_app.stats.pace import Pace, capacity_of
from stream_app.stats.policies import Policy
from stream_app.stats.race import NOBODY, Race, has_changed
from stream_app.stats.silence import silent_arms
from stream_app.stats.stretches import Stretches
from stream_app.stats.summary import Interval, Summary, effects, lifts, summarise
from stream_app.stats.window import Window

_SHORTEST_SHARE = 1 / 512
# A watched metric with no guardrail needs no more traffic once this much harm is excluded.
_HARM_WORTH_WATCHING = 0.1
# With no outcome in so many closed units, there is nothing to watch.
_UNITS_TO_SEE_AN_OUTCOME = 10_000
_BY_METRIC = ("estimate", "lower", "upper", "lift", "lift_lower", "lift_upper", "means", "variances")


class CalendarLearner(Learner, Remembered):
    """Tell it of units as they `enter`, of outcomes as they are `sighted`, and of windows as they `close`.

    Then `advance` its clock, and `allocate`. `evidence` is that of the first metric's window.
    """

    REMEMBERED = (
        *("now_ms", "first_epoch", "entered", "enabled", "enabled_epochs", "floors", "earlier_floors"),
        *("floors_epoch", "pace", "cycle", "race", "recent"),
    )

    def __init__(
        self, config: ExperimentConfig, runs: int | None = None, policy: type[Policy] | None = None
    ) -> None:
        arms, scales, metrics = len(config.arms), scales_of(config), config.windows()
        first, *others = ([scales[index] for index in ids] for ids in metrics.values())
        settings = config.exploration_decay, config.confidence, config.planned_units
        super().__init__(arms, first, policy or config.policy, *settings, runs)
        self.config, shape, room = config, self.settings.runs, capacity_of(config)
        evidence = [self.evidence, *(Evidence(arms, some, shape) for some in others)]
        self.windows = [
            Window(length_ms, ids, own, room.watched_moments, room.waiting)
            for (length_ms, ids), own in zip(metrics.items(), evidence, strict=True)
        ]
        self.now_ms = 0
        self.first_epoch = 0  # earlier ones were drawn under the first rules
        self.entered = np.zeros((*shape, arms))
        self.enabled, self.enabled_epochs = np.ones((*shape, arms), bool), np.zeros(arms, np.int64)
        # What each arm is promised throughout a cycle: from `floors_epoch` on, and before it.
        self.floors = self.earlier_floors = np.full((*shape, arms), steering.HEDGE / arms)
        self.floors_epoch = 0
        self.pace = Pace(self.windows, room.cohorts)
        self.cycle = Cycle(config.cycle_ms, 0, arms, shape)
        self.race = Race(arms, first[0].sign, config.confidence, config.tolerance, shape)
        self.recent = Stretches((*shape, 4, arms, arms), room.moments, _SHORTEST_SHARE)
        self._level, self._sign = winner_level(arms, config.confidence), first[0].sign

    def enter(self, epoch: int, propensities: Floats, counts: Floats, drawn_ms: int) -> None:
        self.entered = self.entered + counts
        self.now_ms = max(self.now_ms, drawn_ms)
        self.pace.count(counts)
        if self.cycle and epoch >= self.cycle.first_epoch:
            self.cycle.begin(drawn_ms)
        # The units of the first rules are one cohort of many propensities, so they do not steer.
        steers = epoch >= self.first_epoch
        for window in self.windows:
            window.cohorts.enter(
                self._cohort(epoch), propensities * steers, self._floors_of(epoch), counts, drawn_ms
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
    ) -> None:
        """`window` is an index into `windows`, and `sums` and `squares` have its metrics."""
        tally = Closed(propensities, self._floors_of(epoch), counts, sums, squares)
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
            last_cycle = cycle.last_scores() if cycle else None
            gone = self.race.review(self.total, self.recent, last_cycle, self.enabled)
            self.race.is_waiting = self.race.is_waiting | (gone & bool(cycle))
        return bool(released)

    @property
    def total(self) -> Floats:
        """The first metric's pair sums, under the weights of the intervals."""
        return self.evidence.pairs(0)

    @property
    def needs_epoch(self) -> bool:
        """Whether a cycle has begun whose floors are not set, or the youngest cohort has grown too long."""
        return self.policy.steers and (self._cycle_has_turned() or self.pace.is_overdue(self.now_ms))

    def contest(self) -> Contest:
        return self.race.contest(self.total, self.enabled)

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
        """An arm that is enabled again is held to its guardrails by its new units alone."""
        self.enabled[..., arm] = enabled
        self.race.drop_claims(self.total, self.enabled, arm)
        if enabled:
            self.enabled_epochs[arm] = self.pace.epoch + 1
            for window in self.windows:
                window.forget(arm)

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

    def open_sums(self) -> Floats:
        """[M, K]: what the units whose windows are open have scored so far."""
        return self._by_metric([window.cohorts.sums.sum(axis=0) for window in self.windows], -2)

    def effects(self) -> Interval:
        each = [effects(window.evidence, self.settings.confidence) for window in self.windows]
        return Interval(*(self._by_metric(list(parts), -3) for parts in zip(*each, strict=True)))

    def recent_effects(self) -> Interval:
        each = [
            window.latest_effects(self.cycle.length_ms, self.settings.confidence) for window in self.windows
        ]
        return Interval(*(self._by_metric(list(parts), -3) for parts in zip(*each, strict=True)))

    def summary(self) -> Summary:
        each = [super().summary()]
        each += [summarise(window.evidence, self.settings.confidence, None) for window in self.windows[1:]]
        joined: dict[str, Any] = {
            field.name: self._by_metric(
                [getattr(one, field.name) for one in each], -2 if field.name in _BY_METRIC[-2:] else -3
            )
            for field in fields(Summary)
            if field.name in _BY_METRIC
        }
        # Regret is against one best arm, and there is none if effects have changed.
        unknown = np.where(has_changed(self.recent) | (self.race.restarts > 0), np.nan, 0)
        regret, even = Interval(*(x + unknown for x in each[0].regret)), each[0].even_split_regret + unknown
        return replace(each[0], regret=regret, even_split_regret=even, **joined)

    def state(self) -> State:
        state = super().state() | self.save("calendar")
        for index, window in enumerate(self.windows):
            state |= window.save(f"window{index}") | (window.evidence.save(f"window{index}") if index else {})
        return state

    def restore(self, state: Mapping[str, NDArray[Any]]) -> None:
        super().restore(state)
        self.load("calendar", state)
        for index, window in enumerate(self.windows):
            window.load(f"window{index}", state)
            if index:
                window.evidence.load(f"window{index}", state)
        if self.cycle.length_ms != self.config.cycle_ms:
            self._change_cycle()

    def take_over(self, old: Learner, winner: int, entered: Floats, epoch: int, now_ms: int) -> None:
        """Goes on from the first rules, whose last epoch was `epoch`."""
        super().restore(old.state())
        total = self.total
        self.first_epoch = self.floors_epoch = self.cycle.first_epoch = epoch + 1
        self.now_ms = now_ms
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
            self._change_cycle()

    def _change_cycle(self) -> None:
        """A claim that no whole cycle has tested is set aside, and the race begins with the next epoch."""
        arms, runs, race = self.settings.arms, self.settings.runs, self.race
        self.cycle = Cycle(self.config.cycle_ms, self.pace.epoch + 1, arms, runs)
        race.is_waiting = np.zeros(runs, bool)
        if self.cycle:
            self._set_floors(np.full((*runs, arms), steering.HEDGE / arms))
            race.winner, race.good_enough = np.full(runs, NOBODY), np.full(runs, NOBODY)
            race.pass_over(self.total, np.ones(runs, bool))
        else:
            race.pass_over(np.zeros_like(race.start), race.restarts == 0)
            self._look()

    def _fold_closed(self, window: Window, place: Place, tally: Closed) -> None:
        cycle, is_first = self.cycle, window is self.windows[0]
        in_cycle = bool(cycle) and place.epoch >= cycle.first_epoch
        if is_first and in_cycle and (number := cycle.number(place.drawn_ms)) > cycle.closing:
            self._end_cycle(number)
        errors = window.evidence.errors_of(tally.propensities, tally.counts, tally.sums, tally.squares)
        efficient = weighted = errors.pair_sums(pairs.efficient_shares(tally.propensities))
        if in_cycle and self.policy.steers:
            weighted = errors.pair_sums(pairs.level_shares(tally.propensities, tally.floors))
        window.evidence.add(errors, weighted)
        units = float(tally.counts.sum(axis=-1).mean())
        window.follow(efficient, units, place.drawn_ms)
        for arm in np.flatnonzero(place.epoch < self.enabled_epochs).tolist():
            window.forget(arm)
        if is_first:
            self.recent.add(efficient[..., 0, :, :, :], units, place.drawn_ms)
            if in_cycle:
                cycle.add(*errors.inflated(0), place.drawn_ms)
            if (left_out := self.race.is_waiting | (bool(cycle) and not in_cycle)).any():
                self.race.pass_over(self.total, left_out)

    def _look(self) -> None:
        self.race.look(self.total, self.enabled, self.recent.units)

    def _end_cycle(self, following: int) -> None:
        self._look()
        self.cycle.closing, self.race.is_waiting = following, np.zeros_like(self.race.is_waiting)

    def _steer(self) -> Floats:
        first, race = self.windows[0], self.race
        opened = self._open_pairs(pairs.efficient_shares(first.cohorts.propensities))
        contest = steering.steering_contest(self.recent, race, opened, self._level, self._sign, self.enabled)
        seen = self.evidence.with_counts(self.entered)
        propensities = normalised(self.policy.allocate(seen, contest)[0] * self.enabled)
        if self._sign < 0:
            # An arm whose tracking is broken would look the best.
            silent = silent_arms(self.entered, *self._first_metric_so_far()) & self.enabled
            propensities = np.where(
                silent.any(axis=-1, keepdims=True), normalised(self.enabled), propensities
            )
        if not self.cycle:
            floors = self._watch_floors(contest.deficit.argmin(axis=-1))
            return steering.raised_to(propensities, floors) if floors.any() else propensities
        if self._cycle_has_turned():
            self.cycle.drawing = self.cycle.number(self.now_ms)
            self._set_floors(self._next_floors(contest))
        # A winner in doubt needs traffic, or it could never be withdrawn.
        hedge = (
            steering.HEDGE / self.settings.arms * (np.arange(self.settings.arms) == race.winner[..., None])
        )
        return steering.raised_to(propensities, np.maximum(self.floors, hedge) * self.enabled)

    def _next_floors(self, steered: Contest) -> Floats:
        """An arm keeps its hedge while it may yet win, and half of it until its defeat is proven."""
        cohorts, race, hedge = self.windows[0].cohorts, self.race, steering.HEDGE / self.settings.arms
        opened = self._open_pairs(pairs.level_shares(cohorts.propensities, cohorts.floors))
        unbeaten = race.contest(self.total + opened, self.enabled).active & (race.winner < 0)[..., None]
        least = np.minimum(self.settings.floor(self.entered.sum(axis=-1, keepdims=True)), hedge)
        floors = np.select([steered.active, unbeaten], [hedge, np.maximum(hedge / 2, least)], least)
        return np.asarray(np.maximum(floors, self._watch_floors(steered.deficit.argmin(axis=-1))))

    def _watch_floors(self, leader: Ints) -> Floats:
        """The control's and the leader's, while that is not known to harm a watched metric or to be safe."""
        undecided = np.zeros(self.settings.runs, bool)
        for window in self.windows if len(self.config.metrics) > 1 else ():
            evidence, confidence = window.evidence, self.settings.confidence
            lift = lifts(evidence, confidence, effects(evidence, confidence))
            for place, index in enumerate(window.metrics):
                if index:
                    metric, sign = self.config.metrics[index], evidence.scales[place].sign
                    ends = [-sign * pairs.row_of(x[..., place, :, :], leader)[..., 0] for x in lift[1:]]
                    limit = _HARM_WORTH_WATCHING if metric.guardrail is None else metric.guardrail
                    is_open = (np.maximum(*ends) > limit) & (np.minimum(*ends) <= (metric.guardrail or 0))
                    is_used = evidence.squares[..., place, :].any(axis=-1)
                    undecided |= is_open & (is_used | (evidence.units[..., 0] < _UNITS_TO_SEE_AN_OUTCOME))
        arms = np.arange(self.settings.arms)
        pair = ((arms == 0) | (arms == leader[..., None])) & (undecided & (leader > 0))[..., None]
        floors: Floats = steering.WATCH_FLOOR * pair
        return floors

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

    def _set_floors(self, floors: Floats) -> None:
        self.earlier_floors, self.floors, self.floors_epoch = self.floors, floors, self.pace.epoch + 1

    def _floors_of(self, epoch: int) -> Floats:
        return self.floors if epoch >= self.floors_epoch else self.earlier_floors

    def _cohort(self, epoch: int) -> int:
        return max(epoch, self.first_epoch - 1)

    def _by_metric(self, by_window: list[Floats], axis: int) -> Floats:
        order = np.argsort([index for window in self.windows for index in window.metrics])
        joined: Floats = np.concatenate(by_window, axis=axis).take(order, axis=axis)
        return joined
