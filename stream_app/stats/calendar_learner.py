"""A learner in calendar time. It steers by open and recent units, and proves by closed ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.model.config import ExperimentConfig
from stream_app.stats import external, extras, pairs, steering
from stream_app.stats.arrays import Bools, Floats, Ints, normalised
from stream_app.stats.capacity import capacity_of
from stream_app.stats.cohorts import Closed, Place
from stream_app.stats.contest import Contest, winner_level
from stream_app.stats.cycle import Cycle
from stream_app.stats.evidence import Evidence, scales_of
from stream_app.stats.extras import Extras
from stream_app.stats.floors import CycleFloors, raised_to, watch_floors, watched_arms
from stream_app.stats.growth import widened_learner
from stream_app.stats.learner import Allocation, Learner
from stream_app.stats.memory import Remembered, State
from stream_app.stats.pace import Pace
from stream_app.stats.policies import POLICIES, Policy
from stream_app.stats.race import CHANGE_LEVEL, NOBODY, Race, has_changed
from stream_app.stats.ratios import RatioEvidence
from stream_app.stats.sample_ratio import MISMATCH_LEVEL
from stream_app.stats.silence import silent_arms
from stream_app.stats.stretches import Stretches
from stream_app.stats.summary import Interval, Summary, pair_level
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
CLAIMS = tuple(
    f"calendar.{race}.{claim}"
    for race in ("race", "segment_race")
    for claim in ("winner", "good_enough", "withdrawn")
)
_OPEN_SUMS = ".cohorts.sums"


def is_read_alone(name: str) -> bool:
    """Whether this part of a saved state is of use without a learner."""
    return name in CLAIMS or name.endswith(_OPEN_SUMS)


def open_sums(config: ExperimentConfig, saved: Callable[[str], Floats]) -> Floats:
    """[..., M, K]: what the units whose windows are open have scored so far, by a learner's saved state."""
    windows = range(len(config.metric_groups()))
    return by_metric(config, [saved(f"window{index}{_OPEN_SUMS}").sum(axis=0) for index in windows], -2)


def by_metric(config: ExperimentConfig, by_window: list[Floats], axis: int) -> Floats:
    order = np.argsort([index for group in config.metric_groups() for index in group.ids])
    joined: Floats = np.concatenate(by_window, axis=axis).take(order, axis=axis)
    return joined


def _flow_of(config: ExperimentConfig) -> tuple[object, ...]:
    """What sets how many units each arm gets in a day."""
    return config.arms, config.weights, config.traffic, config.layer


class Course(NamedTuple):
    """A race, and the recent stretches by which its claims are reviewed."""

    race: Race
    recent: Stretches


class CalendarLearner(Learner, Remembered):
    """Tell it of units as they `enter`, of outcomes as they are `sighted`, and of windows as they `close`.

    Then `advance` its clock, and `allocate`. `evidence` is that of the first metric's window.
    """

    window_type = Window
    REMEMBERED: ClassVar[tuple[str, ...]] = (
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
        for own in evidence:
            own.first_arms = config.first_arms or arms
        self.windows = [self.window_type(config, *each, room) for each in zip(groups, evidence, strict=True)]
        self.ratios = self._in_order([window.ratios for window in self.windows])
        self.cut_epochs = np.full(arms, -1)  # by arm: the last that had drawn units when it was disabled
        self.now_ms = self.paused_ms = self.resumed_ms = 0
        self.first_epoch = 0  # earlier ones were drawn under the first rules
        self.entered, self.enabled = np.zeros((*shape, arms)), np.ones((*shape, arms), bool)
        self.fresh_epochs = np.zeros((len(scales), arms), np.int64)  # from which recent stretches count
        self.floors = CycleFloors(arms, shape)
        self.pace = Pace(self.windows, room.cohorts, config.segment_count if config.personalise else 1)
        self.cycle = Cycle(config.cycle_ms, 0, arms, self.windows[0].cohorts.leading)
        self.race = Race(arms, first[0].sign, config.confidence, config.tolerance, shape)
        self.recent = Stretches((*shape, 4, arms, arms), room.moments, _SHORTEST_SHARE)
        self._steered = Course(self.race, self.recent)
        self.courses = [self._steered]
        self._level, self._sign = winner_level(arms, config.confidence), first[0].sign
        self._split_check, self._lasting_mismatch = external.SplitCheck(arms), external.LastingMismatch(arms)
        self._external_floors = {window: external.Floors(arms) for window in self.windows}

    def enter(
        self, epoch: int, propensities: Floats, counts: Floats, drawn_ms: int, inverse: Floats | None = None
    ) -> None:
        """`inverse` has the sums of external.py, if another system drew the units."""
        by_arm = self.windows[0].cohorts.pooled(counts)
        if inverse is not None:
            self._split_check.enter(by_arm, external.pooled(inverse), self._declared(propensities))
        self.entered = self.entered + by_arm
        self.now_ms = max(self.now_ms, drawn_ms)
        self.pace.count(by_arm)
        cycle = self.cycle
        if cycle and epoch >= cycle.first_epoch and cycle.enter(float(by_arm.sum(axis=-1).mean()), drawn_ms):
            self.floors.hedge_all(self.pace.epoch + 1)
        # The units of the first rules are one cohort of many propensities, so they do not steer.
        steers = epoch >= max(self.first_epoch, self.clean_epoch)
        for window in (window for window in self.windows if epoch >= window.first_epoch):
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
        inverse: Floats | None = None,
        more: Extras | None = None,
    ) -> None:
        """`window` is an index into `windows`, and `sums` and `squares` have its metrics."""
        tally = Closed(propensities, self._floors_of(epoch), counts, sums, squares, inverse, more or {})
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
        for race, recent in self.courses if released else ():
            race.review(
                recent, cycle.last_scores(race.winner.shape) if cycle else None, self._enabled_in(race)
            )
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
            for race, _ in self.courses:
                race.disqualify(arm, self._enabled_in(race))
            if not self.cycle:
                self._look()

    def start_afresh(self, arm: int, metrics: Sequence[int]) -> None:
        """These metrics of the arm were broken, so from the next epoch they are judged by new units alone."""
        self.fresh_epochs[metrics, arm] = self.pace.epoch + 1
        for window in self.windows:
            self._forget_broken(window, self.pace.epoch)
        if 0 in metrics:
            self.windows[0].cohorts.propensities[:] = 0
            for race, recent in self.courses:
                recent.clear()
                race.start_units = np.zeros(race.winner.shape)
                race.restart(np.ones(race.winner.shape, bool))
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
        config, is_steady = self.config, self._is_steady().all()
        for (race, _), evidence in zip(
            self.courses, (self.evidence, self.windows[0].predictor), strict=False
        ):
            shape = race.winner.shape
            if config.tolerance < old.tolerance:
                race.good_enough = np.full(shape, NOBODY)
            if (
                config.cycle_ms and config.cycle_ms != old.cycle_ms
            ):  # no whole one has tested the claims so far
                race.restart(np.ones(shape, bool))
            elif config.cycle_ms != old.cycle_ms and is_steady and not race.start_units.any():
                # So this is the first race, as it would have been.
                race.restart(np.ones(shape, bool))
                race.judged, race.restarts = evidence.pairs(0), np.zeros_like(race.restarts)
            if len(config.arms) > len(old.arms):  # no claim has met the new arm
                race.winner, race.good_enough = np.full((2, *shape), NOBODY)
        is_reweighed = POLICIES[old.allocation].steers != self.policy.steers or _flow_of(old) != _flow_of(
            config
        )
        if config.cycle_ms != old.cycle_ms or is_reweighed:  # units would weigh otherwise in mid-cycle
            self._begin_cycles()
        if not self.cycle:
            self._look()

    def grow_from(self, old: ExperimentConfig, saved: State) -> None:
        """Takes what a learner of the `old` design saved, which may have had fewer arms or metrics."""
        runs = self.settings.runs[0] if self.settings.runs else None
        alike = msgspec.structs.replace(old, policy=self.config.policy, cycle_ms=self.config.cycle_ms)
        blank = type(self)(alike, runs)
        self.restore(
            widened_learner(saved, blank.state(), self.state(), len(old.arms), len(self.config.arms))
        )
        parts: list[Course | Window | RatioEvidence] = [*self.courses, *self.windows, *self.ratios]
        for part in parts:
            part.recent.thin_out(part.recent.units)
        self.follow_change(old)

    def harms(self) -> tuple[Interval, Interval]:
        """[M, arm but the control]: since each arm's fresh start; and, strictly, over the latest period."""
        level = pair_level(self.settings.arms, 1 - self.settings.confidence)

        def of(part: Window | RatioEvidence) -> Floats:
            latest = part.recent.latest_period(self.cycle.length_ms)
            lately = part.harms(np.s_[latest : latest + 1], min(level, self._strict_level))
            return np.array([part.harms(np.s_[:1], level), lately])[:, :, 0]

        since, lately = self._reported(list(map(of, self.windows)), list(map(of, self.ratios)), -2)
        return Interval(*since), Interval(*lately)

    def past_guardrails(self) -> tuple[Bools, Floats]:
        """[M, K]: whether an enabled arm is proven to harm the metric past its guardrail, and its harm."""
        reported, ratio_ids = self.config.reported, range(len(self.config.metrics), len(self.config.reported))
        shape = (*self.settings.runs, len(reported), self.settings.arms)
        proven, harm = np.zeros(shape, bool), np.zeros(shape)
        limits = np.array([metric.guardrail for metric in reported], float)
        parts: list[tuple[list[int] | int, Window | RatioEvidence]] = [(w.metrics, w) for w in self.windows]
        for ids, part in (*parts, *zip(ratio_ids, self.ratios, strict=True)):
            if not np.isnan(limits[ids]).all():
                whole = part.harms(np.s_[:1], self._level)
                recent = part.harms(np.s_[1:], min(self._level, self._strict_level))
                estimate, least, _ = (np.concatenate(each) for each in zip(whole, recent, strict=True))
                is_past, own = least > limits[ids, None], np.s_[..., ids, 1:]
                proven[own] = is_past.any(axis=0)
                harm[own] = np.take_along_axis(estimate, is_past.argmax(axis=0)[None], axis=0)[0]
        return proven & self.enabled[..., None, :], harm

    def effects(self) -> Interval:
        confidence = self.settings.confidence
        each = [np.array(window.effects(confidence)) for window in self.windows]
        ratios = [np.array(own.effects_and_lifts(confidence)[0]) for own in self.ratios]
        return Interval(*self._reported(each, ratios, -3))

    def recent_effects(self) -> Interval:
        confidence, cycle_ms = self.settings.confidence, self.cycle.length_ms
        each = [np.array(window.latest_effects(cycle_ms, confidence)) for window in self.windows]
        ratios = [
            np.array(own.effects_and_lifts(confidence, own.recent.latest_period(cycle_ms))[0])
            for own in self.ratios
        ]
        return Interval(*self._reported(each, ratios, -3))

    def summary(self) -> Summary:
        """Its metrics are those that the design reports, ratios too."""
        confidence, (first, *others) = self.settings.confidence, self.windows
        each = [first.summary(confidence, self.policy.paper_result(self.evidence))]
        summary = self._joined(
            each + [window.summary(confidence) for window in others], self.ratios, confidence
        )
        if self.config.is_external:
            p_value = np.minimum(self._split_check.p_value(), self._lasting_mismatch.p_value)
            summary = replace(
                summary, sample_ratio_p=p_value[()], sample_ratio_mismatch=p_value < MISMATCH_LEVEL
            )
        # Regret is against one best arm, and there is none if effects have changed or arms have joined.
        has_grown = self.config.first_arms > 0
        unknown = np.where(has_changed(self.recent) | ~self._is_steady() | has_grown, np.nan, 0)
        regret, even = Interval(*(x + unknown for x in summary.regret)), summary.even_split_regret + unknown
        return replace(summary, regret=regret, even_split_regret=even)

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

    def _joined(self, by_window: list[Summary], ratios: list[RatioEvidence], confidence: float) -> Summary:
        of_ratios = []
        for own in ratios:
            effect, lift = own.effects_and_lifts(confidence)
            of_ratios.append((*effect, *lift, own.means(), np.nan * own.means()))
        joined: dict[str, Any] = {
            name: self._reported([getattr(x, name) for x in by_window], [x[place] for x in of_ratios], axis)
            for place, (name, axis) in enumerate(_METRIC_AXES.items())
        }
        return replace(by_window[0], **joined)

    def _reported(self, by_window: list[Floats], by_ratio: list[Floats], axis: int) -> Floats:
        ratios = (np.expand_dims(each, axis) for each in by_ratio)
        return np.concatenate([by_metric(self.config, by_window, axis), *ratios], axis=axis)

    def _in_order(self, by_window: list[dict[str, RatioEvidence]]) -> list[RatioEvidence]:
        named = {name: each for own in by_window for name, each in own.items()}
        return [named[extras.name_of(extras.RATIO, index)] for index in range(len(self.config.ratios))]

    @property
    def _strict_level(self) -> float:
        return CHANGE_LEVEL / self.settings.arms

    def _enabled_in(self, race: Race) -> Bools:
        return np.broadcast_to(self.enabled.reshape(-1, self.settings.arms)[0], race.proven_lead.shape)

    def _floors_of(self, epoch: int) -> Floats:
        return self.floors.of(epoch)

    def _forget_broken(self, window: Window, epoch: int) -> None:
        """Recent stretches leave out the units of this epoch where a metric of their arm was broken."""
        is_broken = self.fresh_epochs > epoch
        window.forget(is_broken[window.metrics])
        for design, own in zip(self.config.ratios, self.ratios, strict=True):
            if own in window.ratios.values():
                own.forget(is_broken[design.of] | is_broken[design.per])

    def _external_parts(self) -> Mapping[str, Remembered]:
        floors = {f"window{index}.floors": each for index, each in enumerate(self._external_floors.values())}
        checks = {"split_check": self._split_check, "lasting_mismatch": self._lasting_mismatch}
        return {**checks, **floors} if self.config.is_external else {}

    def _declared(self, propensities: Floats) -> Floats | None:
        """Without weights, an external experiment's epochs say nothing of its split."""
        return self.windows[0].cohorts.common(propensities) if self.config.weights else None

    def _is_steady(self) -> Bools:
        """Whether no claim has been withdrawn, and no arm was broken."""
        return np.asarray((self.race.start_units == 0) & (self.race.withdrawn < 0) & (self.clean_epoch == 0))

    def _begin_cycles(self) -> None:
        """They are counted again from the next epoch. The units of an unfinished one leave the race."""
        epoch, leading = self.pace.epoch + 1, self.windows[0].cohorts.leading
        self.cycle = Cycle(self.config.cycle_ms, epoch, self.settings.arms, leading)
        for race, _ in self.courses:
            race.is_waiting = np.zeros_like(race.is_waiting)
            if self.cycle:
                race.unjudged = np.zeros_like(race.unjudged)
        if self.cycle:
            self.floors.hedge_all(epoch)

    def _fold_closed(self, window: Window, place: Place, tally: Closed) -> None:
        cycle, is_first = self.cycle, window is self.windows[0]
        in_cycle = bool(cycle) and place.epoch >= cycle.first_epoch
        if is_first and in_cycle and (number := cycle.number(place.drawn_ms)) > cycle.closing:
            self._end_cycle(number)
        plain = tally.counts, tally.sums, tally.squares
        if tally.inverse is None:
            errors = window.predictor.errors_of(tally.propensities, *plain)
        else:
            declared = self._declared(tally.propensities)
            errors = self._external_floors[window].errors_of(window.predictor, plain, tally.inverse, declared)
            if is_first:
                pooled = window.cohorts.pooled(tally.counts), external.pooled(tally.inverse)
                self._lasting_mismatch.add(*pooled, declared, place.drawn_ms)
        errors = window.sharpen(errors, tally.extras)
        # A unit that lost its arm while its window was open says nothing of that arm.
        whole = errors.propensities * (place.epoch > self.cut_epochs)
        floors = tally.floors if in_cycle and self.policy.steers else None
        folded = window.add(errors, tally.extras, whole, floors, place.drawn_ms)
        self._forget_broken(window, place.epoch)
        if is_first and place.epoch >= self.clean_epoch:
            units = window.cohorts.units_in(tally.counts)
            if in_cycle:
                cycle.add(*errors.inflated(0), place.drawn_ms)
            for (race, recent), (efficient, weighted) in zip(self.courses, folded, strict=True):
                recent.add(efficient[..., 0, :, :, :], units, place.drawn_ms)
                if in_cycle or not cycle:
                    race.add(weighted[..., 0, :, :, :])

    def _look(self) -> None:
        for race, recent in self.courses:
            race.look(self._enabled_in(race), recent.units)

    def _end_cycle(self, following: int) -> None:
        self._look()
        self.cycle.closing = following

    def _steer(self) -> Floats:
        race, floors, contest = self._steered.race, self.floors, self._steering_contest()
        enabled, entered = self._enabled_in(race), self._for_each_policy(self.entered)
        leader = np.asarray(contest.deficit.argmin(axis=-1))
        propensities = normalised(
            self.policy.allocate(self.evidence.with_counts(entered), contest)[0] * enabled
        )
        if self._sign < 0:
            # An arm whose tracking is broken would look the best.
            so_far = map(self._for_each_policy, self._first_metric_so_far())
            silent = silent_arms(entered, *so_far, or_nearly=True) & enabled
            propensities = np.where(silent.any(axis=-1, keepdims=True), normalised(enabled), propensities)
        if not self.cycle:
            watched = self._watch_floors(leader)
            return raised_to(propensities, watched) if watched.any() else propensities
        if self._cycle_has_turned():
            self.cycle.drawing = self.cycle.number(self.now_ms)
            unbeaten = self._unbeaten() & (race.winner < 0)[..., None]
            usual = self.settings.floor(entered.sum(axis=-1, keepdims=True))
            promised = np.maximum(
                floors.for_race(contest.active, unbeaten, usual), self._watch_floors(leader)
            )
            floors.promise(promised, self.pace.epoch + 1)
        # A winner in doubt needs traffic, or it could never be withdrawn.
        hedge = floors.hedge * (np.arange(self.settings.arms) == race.winner[..., None])
        return raised_to(propensities, np.maximum(floors.current, hedge) * enabled)

    def _for_each_policy(self, by_arm: NDArray[Any]) -> NDArray[Any]:
        """In the shape of the propensities."""
        return by_arm

    def _steering_contest(self) -> Contest:
        in_race = self.recent.from_on(self.race.start_units)
        return steering.steering_contest(self._since_each(), in_race, self._level, self._sign, self.enabled)

    def _since_each(self) -> Floats:
        return self._steered.recent.since_each() + self._open_pairs(level=False)

    def _unbeaten(self) -> Bools:
        return self.race.contest(self.enabled, self._open_pairs(level=True)).active

    def _watch_floors(self, leader: Ints) -> Floats:
        return watch_floors(self._for_each_policy(watched_arms(self.config, self.windows)), leader)

    def _open_pairs(self, *, level: bool) -> Floats:
        first, scale = self.windows[0], self.evidence.scales[0]
        return steering.open_sums(
            first.cohorts,
            scale,
            first.length_ms,
            self.now_ms,
            level=level,
            by_segment=self.config.personalise,
        )

    def _first_metric_so_far(self) -> tuple[Floats, Floats]:
        evidence, cohorts, span = self.evidence, self.windows[0].cohorts, self.evidence.scales[0].span
        return (
            evidence.sums[..., 0, :] + cohorts.pooled(cohorts.sums[..., 0, :].sum(axis=0)) / span,
            evidence.squares[..., 0, :] + cohorts.pooled(cohorts.squares.sum(axis=0)) / span**2,
        )

    def _cycle_has_turned(self) -> bool:
        return bool(self.cycle) and self.cycle.number(self.now_ms) > self.cycle.drawing

    def _cohort(self, epoch: int) -> int:
        return max(epoch, self.first_epoch - 1)
