"""Signs that an experiment's data is not what its design expects. docs/verdicts.md has the thresholds."""

import difflib
import re
from collections.abc import Iterator

import numpy as np

from stream_app.engine.learn.results.facts import Facts
from stream_app.engine.learn.silences import OPEN_UNITS_FACTOR, QUIET_MS
from stream_app.engine.log import cells
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model import wording
from stream_app.model.config import UNIT_MS
from stream_app.model.segments import label_of
from stream_app.model.status import DataWarning, WarningCode
from stream_app.stats import covariates
from stream_app.stats.arrays import Bools, Floats, ratio
from stream_app.stats.calendar_learner import CalendarLearner
from stream_app.stats.race import NOBODY
from stream_app.stats.silence import scoring_units, silent_arms

# Closed units that should have had an outcome of the first metric, and of a watched one, which may be rare.
UNITS_FOR_AN_OUTCOME, UNITS_FOR_A_WATCHED_OUTCOME = 1_000, 5_000
# Outcomes may come in a daily batch.
FIRST_OUTCOME_MS = 25 * UNIT_MS["h"]
FEW_OUTCOMES = 20
LOST_SHARE = 0.1
# Units that go on having outcomes at a steady rate have as many just after the window as in it.
JUST_AFTER_FACTOR = 2
UNEVEN_SHARE, UNEVEN_SCORE = 0.05, 5.0
# Until then an appended arm misses fewer outcomes than the others, as fewer of its windows have closed.
WINDOWS_TO_CATCH_UP = 4
CAPPED_SHARE, CAPPED_SHARE_TO_HOLD = 0.25, 0.5
WIDE_RANGE = 28  # times a typical large value; a cap at the 99th percentile of order values is about 3
UNITS_FOR_A_RANGE = 100
UNITS_FOR_AN_ATTRIBUTE = 1_000
TWO_ARMS_SHARE = 0.1
OVERDUE_SHARE = 0.01
FITTING_SCORE = 4.0  # standard errors; a sample-ratio mismatch takes more


def warnings_of(facts: Facts) -> list[DataWarning]:
    """Those that hold a winner back come first."""
    found = [
        each for index in range(len(facts.row.config.metrics)) for each in _MetricCheck(facts, index).run()
    ]
    found = [
        *_of_the_split(facts),
        *_late_exposures(facts.row),
        *found,
        *_past_guardrails(facts),
        *_missing_attributes(facts),
    ]
    return sorted(found, key=lambda warning: not warning.holds_back)


def _of_the_split(facts: Facts) -> Iterator[DataWarning]:
    row, units = facts.row, sum(facts.row.units)
    if facts.summary.sample_ratio_mismatch:
        found = "The arms did not get the shares of units that they were drawn with"
        if row.config.is_external:
            found = f"The other system's split does not fit the {_declared_split(row)}"
        text = f"{found} (a sample-ratio mismatch). Find the cause before acting on any number here."
        yield DataWarning("sample_ratio", text, None, holds_back=True)
    if row.crossed:
        text = (
            f"The other system has shown {row.crossed:,} of {wording.count(units, 'unit')} more than one "
            "arm. Each counts for one, which blurs the differences. Check that it assigns by this id."
        )
        yield DataWarning("two_arms", text, None, row.crossed >= max(FEW_OUTCOMES, TWO_ARMS_SHARE * units))


def _declared_split(row: ExperimentRow) -> str:
    if not row.config.weights:
        return "propensities that its exposures bring"
    arms = zip(row.config.arms, row.units, row.config.weights, strict=True)
    arm, units, weight = max(arms, key=lambda each: abs(each[1] - each[2] * sum(row.units)) / each[2] ** 0.5)
    if abs(units - weight * sum(row.units)) < FITTING_SCORE * (weight * (1 - weight) * sum(row.units)) ** 0.5:
        return "weights all the time, though its totals do, as with a ramp"
    return f"weights: {arm} has {units / sum(row.units):.1%} of the units, and a weight of {weight:.1%}"


def _late_exposures(row: ExperimentRow) -> Iterator[DataWarning]:
    units = sum(row.units)
    if row.overdue and row.overdue >= OVERDUE_SHARE * units:
        text = (
            f"The exposures of {row.overdue:,} of {wording.count(units, 'unit')} came after outcomes of "
            "their time had stopped waiting, so those outcomes are lost. Send exposures sooner, or raise the "
            f"grace from {wording.duration(row.config.grace_ms)} to more than their delay, such as 26h for a "
            "nightly export."
        )
        yield DataWarning("late_exposures", text, None, row.overdue >= max(FEW_OUTCOMES, LOST_SHARE * units))


def _past_guardrails(facts: Facts) -> Iterator[DataWarning]:
    config = facts.row.config
    for index, arm in np.argwhere(facts.past_guardrail).tolist():
        metric = config.reported[index]
        text = (
            f"{config.arms[arm]} is proven to harm {metric.name} past its guardrail of "
            f"{wording.setting_percent(metric.guardrail or 0)}. Take it out in the system that assigns it."
        )
        yield DataWarning("past_guardrail", text, metric.name, holds_back=False)


def _missing_attributes(facts: Facts) -> Iterator[DataWarning]:
    config, check = facts.row.config, "Check that exposures send it under that name, in the same letter case."
    if config.segments and sum(facts.row.units) >= UNITS_FOR_AN_ATTRIBUTE:
        units = facts.row.by_segment()[..., cells.ENTERED].sum(axis=1)
        by_value = units.reshape([len(values) + 1 for values in config.segments.values()])
        for axis, name in enumerate(config.segments):
            if not np.delete(by_value, -1, axis).any():
                text = f"No unit has had one of the listed values of {name!r}, so all count as other. {check}"
                yield DataWarning("missing_attribute", text, None, holds_back=False)
    windows = facts.learner.windows if isinstance(facts.learner, CalendarLearner) else []
    for name, covariate in (each for window in windows for each in window.covariates.items()):
        units, known = (covariate.sums[column].sum() for column in (covariates.UNITS, covariates.KNOWN))
        if units >= UNITS_FOR_AN_ATTRIBUTE and not known:
            text = f"No closed unit has had a number as its covariate {name.partition(':')[2]!r}. {check}"
            yield DataWarning("missing_attribute", text, None, holds_back=False)


class _MetricCheck:
    def __init__(self, facts: Facts, index: int) -> None:
        self._facts, self._index, self._config = facts, index, facts.row.config
        self._metric, self._arrivals = self._config.metrics[index], facts.arrivals
        self._counted = facts.arrivals.counted[index]
        self._lost = facts.arrivals.late[index] + facts.arrivals.early[index]
        self._missed = self._lost + facts.arrivals.just_after[index]
        self._similar = self._similar_names()
        plain = _plain(self._metric.name)
        self._misspellings = sum(count for other, count in self._similar.items() if _plain(other) == plain)

    def run(self) -> Iterator[DataWarning]:
        if self._facts.so_far.squares[self._index].any():
            yield from list(self._silent_arms()) or self._silent_in_segments()
            yield from self._stopped()
            yield from self._misspelt()
            if self._metric.kind == "sum":
                yield from self._range()
        else:
            yield from self._no_outcomes()
        yield from self._uncounted()

    def _warning(self, code: WarningCode, text: str, could_explain: bool = True) -> DataWarning:
        return DataWarning(code, text, self._metric.name, holds_back=bool(could_explain) and self._index == 0)

    def _no_outcomes(self) -> Iterator[DataWarning]:
        facts, name, arrivals = self._facts, self._metric.name, self._arrivals
        enough = UNITS_FOR_A_WATCHED_OUTCOME if self._index else UNITS_FOR_AN_OUTCOME
        wait_ms = QUIET_MS if self._similar or arrivals.unmatched[self._index] else FIRST_OUTCOME_MS
        began_ms = max(arrivals.first_drawn_ms, facts.row.metrics_joined_ms.get(self._index, 0))
        has_waited = facts.now_ms - began_ms > wait_ms + self._config.grace_ms
        is_overdue = arrivals.silences.closed[self._index, -1] >= enough or (
            has_waited and facts.so_far.units[self._index].sum() >= enough * OPEN_UNITS_FACTOR
        )
        if not (is_overdue or max(self._missed.sum(), self._misspellings) >= FEW_OUTCOMES):
            return
        if self._similar:
            cause = self._similar_sentence()
        elif self._counted.any():
            cause = (
                f"{wording.count(int(self._counted.sum()), 'outcome')} came, and their values scored nothing."
            )
        elif self._missed.any():
            cause = self._causes()
        elif facts.row.late:
            cause = f"{wording.count(facts.row.late, 'outcome')} came late, after the window had closed."
        elif unmatched := int(arrivals.unmatched[self._index]):
            cause = (
                f"{wording.count(unmatched, 'outcome')} of that name matched no unit. "
                "Check that exposures and outcomes use the same ids."
            )
        else:
            cause = "Check that it is being sent, under this name and with the exposures' ids."
        yield self._warning("no_outcomes", f"No outcome has counted for {name}. {cause}")

    def _silent_arms(self) -> Iterator[DataWarning]:
        facts, index = self._facts, self._index
        closed, so_far = facts.closed, facts.so_far
        # An appended arm's open units are younger than the others', so their outcomes may be yet to come.
        head_starts_ms = facts.row.head_starts_ms(self._arrivals.first_drawn_ms)
        is_overdue = self._arrivals.silences.is_overdue(head_starts_ms, facts.now_ms, self._config.grace_ms)
        has_had_time = (is_overdue | (head_starts_ms == 0))[index]
        silent = silent_arms(so_far.units[index] / 2, so_far.sums[index], so_far.squares[index])
        silent &= has_had_time
        silent |= silent_arms(closed.units[index], closed.sums[index], closed.squares[index])
        silent &= so_far.squares[index] <= 0
        if index == 0 and self._metric.better == "lower":
            silent |= has_had_time & silent_arms(
                so_far.units[0] / 2, so_far.sums[0] / 2, so_far.squares[0] / 2, or_nearly=True
            )
        silent &= facts.enabled
        # It is no surprise if only a new arm has errors.
        if silent.any() and not (self._is_watched_harm and so_far.squares[index, 0] <= 0):
            yield self._warning(
                "no_outcomes",
                f"{'Almost no' if so_far.squares[index, silent].any() else 'No'} outcome of "
                f"{self._metric.name} has counted for {self._names(silent)}, though other arms have many. "
                "Check the tracking there, or disable an arm that is broken.",
            )

    def _silent_in_segments(self) -> Iterator[DataWarning]:
        """An arm that is broken on one platform would otherwise pass for that segment's taste."""
        labels, arms = list[str](), np.zeros(len(self._config.arms), bool)
        for own in self._facts.segments:
            units, sums, squares = (
                x[self._index] for x in (own.closed.units, own.closed.sums, own.closed.squares)
            )
            # Segments are many, so twice as many outcomes must be missing.
            silent = silent_arms(units / 2, sums, squares) & own.enabled & (own.so_far.sums[self._index] == 0)
            if silent.any() and not (self._is_watched_harm and squares[0] <= 0):
                labels, arms = [*labels, label_of(own.segment)], arms | silent
        if labels:
            yield self._warning(
                "no_outcomes",
                f"For {wording.names(labels)}, no outcome of {self._metric.name} has counted for "
                f"{self._names(arms)}, though other arms have many. Check the tracking there.",
                could_explain=False,
            )

    def _stopped(self) -> Iterator[DataWarning]:
        facts, index, silences, name = self._facts, self._index, self._arrivals.silences, self._metric.name
        if self._is_watched_harm:
            return
        found = facts.stopped
        alone = found.alone[index] & facts.enabled
        if found.everywhere[index] or alone.any():
            where = f" for {self._names(alone)}" if alone.any() else ""
            units = found.units[index, :-1][alone].sum() if alone.any() else found.units[index, -1]
            yield self._warning(
                "outcomes_stopped",
                f"Outcomes of {name} have stopped{where}: the latest {units:,.0f} units have had none. "
                + (self._similar_sentence() if self._similar else "Check what sends them."),
            )
        elif (missed := silences.missed_units[index] * facts.enabled).any():
            yield self._warning(
                "outcomes_stopped",
                f"{missed.sum():,.0f} units of {self._names(missed > 0)} had no outcome of {name}. "
                "The all-time effects include those units; the verdict uses only later ones.",
                could_explain=False,
            )

    def _uncounted(self) -> Iterator[DataWarning]:
        counted, lost, missed = self._counted, self._lost, self._missed
        if missed.sum() < FEW_OUTCOMES:
            return
        name, shares = self._metric.name, ratio(missed, missed + counted)
        # Even losses take the same share from each arm; even stragglers come at the same rate for each unit.
        by_outcomes, by_units = self._leanings()
        uneven = _exceeds(missed, missed + counted, by_outcomes)
        uneven &= _exceeds(missed, self._facts.so_far.units[self._index], by_units)
        uneven &= (
            (shares[:, None] - shares >= UNEVEN_SHARE) & self._facts.enabled & self._facts.enabled[:, None]
        )
        caught_up_ms = self._facts.now_ms - WINDOWS_TO_CATCH_UP * self._facts.wait_ms(self._index)
        for arm, joined_ms in self._facts.row.arms_joined_ms.items():
            uneven[:, arm] &= joined_ms < caught_up_ms
        if uneven.any():
            more, less = np.unravel_index(((shares[:, None] - shares) * uneven).argmax(), uneven.shape)
            arms = self._config.arms
            yield self._warning(
                "uncounted_outcomes",
                f"{shares[more]:.0%} of the {name} outcomes of {arms[more]} did not count, against "
                f"{shares[less]:.0%} for {arms[less]}. {self._causes()}",
                self._could_explain(uneven),
            )
        elif (
            lost.sum() >= max(FEW_OUTCOMES, LOST_SHARE * (lost + counted).sum())
            or missed.sum() >= JUST_AFTER_FACTOR * counted.sum() + FEW_OUTCOMES
        ):
            share = missed.sum() / (missed + counted).sum()
            text = f"{share:.0%} of the {name} outcomes did not count. {self._causes()}"
            yield self._warning("uncounted_outcomes", text, lost.sum() >= counted.sum())

    def _leanings(self) -> tuple[Floats, Floats]:
        """[i, j]: at most how many times more of i's outcomes than of j's are of some segment; and of its
        units. It is not known of which segment a missed outcome was, and segments may lose unequal shares."""
        config = self._config
        if not (config.personalise or (config.segments and config.is_external and not config.weights)):
            return np.ones(()), np.ones(())
        closed = [own.closed for own in self._facts.segments]
        scoring = [scoring_units(own.sums[self._index], own.squares[self._index]) for own in closed]
        return _leaning(np.array(scoring)), _leaning(np.array([own.units[self._index] for own in closed]))

    def _could_explain(self, uneven: Bools) -> bool:
        """Whether the outcomes that were missed would take half of the favourite's lead."""
        facts, arm = self._facts, self._facts.favourite
        if arm == NOBODY:
            return True
        sign, units = (1 if self._metric.better == "higher" else -1), facts.so_far.units[self._index]
        counted, missed = sign * ratio(self._counted, units), sign * ratio(self._missed, units)
        rivals = uneven[:, arm] if sign > 0 else uneven[arm]
        return bool((rivals & (missed - missed[arm] >= (counted[arm] - counted) / 2)).any())

    def _could_be_half_the_lead(self, outcomes: int) -> bool:
        """If all were of one arm, which nothing shows."""
        arm, units = self._facts.favourite, self._facts.so_far.units[self._index]
        if arm == NOBODY:
            return bool(outcomes >= self._counted.sum())
        rates, rivals = ratio(self._counted, units), self._facts.enabled & (np.arange(len(units)) != arm)
        short = units if self._metric.better == "higher" else units[arm]
        return bool((outcomes >= np.abs(rates[arm] - rates) * short / 2)[rivals].any())

    def _causes(self) -> str:
        arrivals, config = self._arrivals, self._config
        grace, skew, window = map(
            wording.duration, (config.grace_ms, config.skew_ms, config.window_of(self._metric))
        )
        causes = {
            f"came late, after the window had closed; raise the grace from {grace}": arrivals.late,
            f"were early, over {skew} before their exposures; check the clocks": arrivals.early,
            f"came late, soon after the window of {window}; it may be too short": arrivals.just_after,
        }
        counts = {text: int(counter[self._index].sum()) for text, counter in causes.items()}
        return " ".join(f"{n:,} {text}." for text, n in counts.items() if n >= self._missed.sum() / 5)

    def _misspelt(self) -> Iterator[DataWarning]:
        """A merely similar name is likely to be another event, so here only the spelling may differ."""
        if self._misspellings >= max(FEW_OUTCOMES, LOST_SHARE * self._counted.sum()):
            yield self._warning(
                "similar_metric", self._similar_sentence(), self._could_be_half_the_lead(self._misspellings)
            )

    def _range(self) -> Iterator[DataWarning]:
        facts, index, name, (low, high) = self._facts, self._index, self._metric.name, self._metric.range
        total, squares = facts.so_far.sums[index].sum(), facts.so_far.squares[index].sum()
        capped, limits = facts.row.capped[index], f"[{low:g}, {high:g}]"
        # Each arm, and then all together. Where values of both signs cancel, their squares still count.
        sums, own_squares = (
            np.append(x[index], x[index].sum()) for x in (facts.closed.sums, facts.closed.squares)
        )
        counts = np.append(self._arrivals.capped[index], capped)
        scoring = np.maximum(scoring_units(sums, own_squares), own_squares / max(-low, high) ** 2)
        share = ((counts >= FEW_OUTCOMES / 2) * ratio(counts, np.maximum(scoring, counts))).max()
        if share >= CAPPED_SHARE:
            yield self._warning(
                "capped",
                f"The {name} of {wording.count(capped, 'unit')} was capped to the range {limits}, which "
                "hides differences between the arms. Check the unit of measure, such as cents, or widen the "
                "range in a new experiment.",
                share >= CAPPED_SHARE_TO_HOLD,
            )
        elif scoring_units(total, squares) >= UNITS_FOR_A_RANGE and high - low > WIDE_RANGE * squares / abs(
            total
        ):
            cap = float(f"{5 * squares / abs(total):.1g}")
            better = f"[{max(low, -cap):g}, {min(high, cap):g}]"
            yield self._warning(
                "wide_range",
                f"The range of {name}, {limits}, is far wider than its values, so results take many times "
                f"more units. A new experiment with about {better} would end sooner.",
                could_explain=False,
            )

    @property
    def _is_watched_harm(self) -> bool:
        return self._config.is_watched_harm(self._index)

    def _similar_names(self) -> dict[str, int]:
        names = [_plain(metric.name) for metric in self._config.metrics]
        return {
            other: count
            for other, count in self._facts.row.similar_names.items()
            if difflib.get_close_matches(_plain(other), names, 1, 0) == [names[self._index]]
        }

    def _similar_sentence(self) -> str:
        name = self._metric.name
        other = max(self._similar, key=lambda other: (_plain(other) == _plain(name), self._similar[other]))
        sent = wording.count(self._similar[other], "outcome")
        return f"{sent} came as {other!r}, which does not count as {name!r}; send that name."

    def _names(self, arms: Bools) -> str:
        return wording.names([self._config.arms[arm] for arm in np.flatnonzero(arms)])


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()).removesuffix("s")


def _leaning(counts: Floats) -> Floats:
    """From [segment, arm]. A small segment's split is mostly chance, so it is shrunk to that of all."""
    totals = counts.sum(axis=0)
    shares = ratio(counts, totals) + FEW_OUTCOMES / max(totals.sum(), 1)
    leaning: Floats = np.maximum((shares[:, :, None] / shares[:, None]).max(axis=0), 1)
    return leaning


def _exceeds(events: np.ndarray, exposure: np.ndarray, allowed: Floats) -> Bools:
    """[i, j]: whether i has more of the pair's events than `allowed` times j's rate can explain."""
    own = exposure[:, None] * allowed
    both, part = events[:, None] + events, ratio(own, own + exposure)
    exceeds: Bools = events[:, None] - both * part > UNEVEN_SCORE * np.sqrt(both * part * (1 - part) + 1)
    return exceeds
