"""What an experiment's results say, in plain words."""

from dataclasses import dataclass
from typing import Literal

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.status import Effect, Status
from stream_app.views.effects import against_control, effect_rows, finding

Tone = Literal["good", "open", "bad"]
# Fewer closed units than this may well have no outcome at all.
UNITS_TO_EXPECT_AN_OUTCOME = 1_000


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    details: list[str]
    warnings: list[str]


SAMPLE_RATIO_MISMATCH = Verdict(
    "bad",
    "Do not trust these results",
    details=[
        "The arms did not get the shares of units that they were drawn with (a sample-ratio mismatch). "
        "Find the cause before acting on any number here."
    ],
    warnings=[],
)


def verdict_of(config: ExperimentConfig, status: Status) -> Verdict:
    if status.sample_ratio.mismatch:
        return SAMPLE_RATIO_MISMATCH
    tone, headline, details = _contest(config, status) if status.closed else _before_results(config, status)
    if status.state in FINAL_STATES:
        details = [f"{headline}.", *details]
        headline = f"{status.shipped} was shipped" if status.shipped else "The experiment was stopped"
        tone = tone if status.shipped in (None, status.winner) else "open"
    elif status.state == "paused":
        details.append(f"The experiment is paused: new units get {config.arms[0]} and are not counted.")
    return Verdict(tone, headline, details, _warnings(config, status))


def _before_results(config: ExperimentConfig, status: Status) -> tuple[Tone, str, list[str]]:
    if status.state in FINAL_STATES:
        return "open", "It ended before any unit's window closed", []
    if not status.units:
        return "open", "Waiting for the first unit", ["No exposure has been counted yet."]
    wait = wording.duration(config.window_ms + config.grace_ms)
    entered = f"{wording.count(status.units, 'unit')} entered. Each counts {wait} after its first exposure."
    return "open", "Waiting for the first windows to close", [entered]


def _contest(config: ExperimentConfig, status: Status) -> tuple[Tone, str, list[str]]:
    metric, effects = against_control(config, status)[0]
    control, winner = config.arms[0], status.winner
    if winner is None:
        return _undecided(config, status, metric, effects)
    if status.winner_beaten:
        why = f"Another arm is now significantly better on {metric.name}. The arms' effects may have changed."
        return "bad", f"{winner} won, but has since been beaten", [why]
    details = [f"{winner} has beaten every other arm."] if winner == control else []
    details += [_describe(effect, metric) for effect in effects if effect.arm == winner or len(effects) == 1]
    leads = [e for e in status.effects if e.metric == metric.name and winner in (e.arm, e.versus)]
    if any(finding(lead, metric) == "unclear" for lead in leads):
        details.append(
            f"{winner} has passed the test for being best, although an interval for its lead still holds "
            "zero. Intervals take more evidence, because they also limit how large each difference is."
        )
    return "good", f"{winner} is the best arm for {metric.name}", details


def _undecided(
    config: ExperimentConfig, status: Status, metric: Metric, effects: list[Effect]
) -> tuple[Tone, str, list[str]]:
    control, details = config.arms[0], []
    if better := [effect.arm for effect in effects if finding(effect, metric) == "better"]:
        details.append(f"Significantly better than {control} on {metric.name}: {wording.names(better)}.")
    elif not status.arms[0].active:
        details.append(f"{control} has been beaten on {metric.name}, though the intervals still hold zero.")
    else:
        details.append(f"No arm is significantly better than {control} on {metric.name}.")
    if out := [arm.arm for arm in status.arms if not arm.active]:
        details.append(f"Eliminated: {wording.names(out)}.")
    if len(effects) == 1:
        details.append(_describe(effects[0], metric))
    else:
        sign = 1 if metric.better == "higher" else -1
        leads = {control: 0.0} | {effect.arm: sign * (effect.estimate or 0) for effect in effects}
        details.append(f"The best estimate belongs to {max(leads, key=leads.__getitem__)}.")
    return "open", "No winner was found" if status.state in FINAL_STATES else "No winner yet", details


def _describe(effect: Effect, metric: Metric) -> str:
    (row,) = effect_rows(metric, [effect])
    lift = "" if effect.lift is None else f" ({row.lift})"
    direction = "; lower is better" if metric.better == "lower" else ""
    return (
        f"Against {effect.versus}, {effect.arm} changes {metric.name} by about {row.estimate} "
        f"{wording.effect_unit(metric)}{lift}, with an interval from {row.interval}{direction}."
    )


def _warnings(config: ExperimentConfig, status: Status) -> list[str]:
    warnings = []
    for metric, effects in against_control(config, status)[1:]:
        if worse := [effect.arm for effect in effects if finding(effect, metric) == "worse"]:
            # A long list is cut short, and the arm that gets the traffic must stay in it.
            worse.sort(key=lambda arm: arm not in (status.winner, status.shipped))
            warnings.append(
                f"Significantly worse than {config.arms[0]} on {metric.name}: {wording.names(worse)}."
            )
    silent = [m.name for m in config.metrics if not any(arm.totals[m.name] for arm in status.arms)]
    if silent and status.closed >= UNITS_TO_EXPECT_AN_OUTCOME:
        warnings.append(
            f"No outcome has counted for {wording.names(silent)}. "
            "Check the metric's name, the unit's id and the window."
        )
    return warnings


def regret_sentence(config: ExperimentConfig, status: Status) -> str:
    metric, regret = config.metrics[0], status.regret
    if regret.estimate is None or not regret.even_split:
        return "The arms' estimates do not differ, so there is nothing to compare yet."
    what = f"{metric.name} conversions" if metric.kind == "conversion" else f"in total {metric.name}"
    fewer, more = ("fewer", "more") if metric.kind == "conversion" else ("less", "more")
    amount = f"{wording.number(regret.estimate)} {fewer if metric.better == 'higher' else more} {what}"
    saved = 1 - regret.estimate / regret.even_split
    compared = (
        f"{abs(saved):.0%} {'less' if saved > 0 else 'more'} than" if abs(saved) >= 0.01 else "the same as"
    )
    return (
        f"Learning has a cost: about {amount} than if every unit had got the leading arm. "
        f"That is {compared} an even split would have cost."
    )
