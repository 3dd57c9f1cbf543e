"""The one verdict that the status, the command line, the page and the alerts all give."""

import math
import shlex
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from stream_app.engine.learn.results import segments, sentences
from stream_app.engine.learn.results.facts import Facts
from stream_app.model import wording
from stream_app.model.config import WEIGHTED_POLICIES
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.segments import label_of
from stream_app.model.status import DataWarning, Dissent, Harm, Lead, Verdict, VerdictKind
from stream_app.stats.race import NOBODY
from stream_app.stats.summary import Interval


class _Finding(NamedTuple):
    kind: VerdictKind
    arm: int
    headline: str
    details: list[str]
    next_step: str
    lead: Lead | None = None
    harms: tuple[Harm, ...] = ()


def verdict_of(facts: Facts, warnings: list[DataWarning]) -> Verdict:
    row, arms = facts.row, facts.row.config.arms
    kind, arm, headline, details, next_step, lead, harms = _finding(facts, warnings)
    dissent = [] if kind in ("check_data", "waiting") else segments.dissent_from(facts.leader, facts.segments)
    if dissent:
        details += [each for each in _of_dissent(facts, dissent) if each not in details]
        headline, next_step = _with_dissent(facts, kind, headline, next_step, dissent)
    elif kind in ("ship", "good_enough", "ahead") and (
        harmed := harms_in(facts.segments, [arm] * len(facts.segments))
    ):
        details += sentences.harms_in_segments(harmed)
        where = _where({label for labels in harmed.values() for label in labels})
        headline += f", but harms {wording.names([metric for _, metric in harmed])} for {where}"
        next_step = f"Weigh that harm first. {next_step}"
    for number, disabled in sorted(row.disabled.items()):
        by, why = " by a guardrail" * disabled.by_guardrail, disabled.why and f": {disabled.why.rstrip('.')}"
        sentence = f"{arms[number]} was disabled{by} on {wording.date_and_time(disabled.at_ms)}{why}."
        details.insert(0 if kind in ("waiting", "racing") else len(details), sentence)
    if row.state in FINAL_STATES:
        details = [*_shipped_effect(facts, arm), f"The last verdict was: {headline}.", *details]
        ending = (
            f"{arms[row.shipped_arm]} was shipped" if row.state == "shipped" else "The experiment was stopped"
        )
        headline = f"{ending} on {wording.date_and_time(row.epoch_ms).split()[0]}"
        next_step = f"Every unit gets {arms[row.shipped_arm]}; remove the other arms from your code."
        if row.shipped_segments:
            headline = (
                f"An arm for each segment was shipped on {wording.date_and_time(row.epoch_ms).split()[0]}"
            )
            next_step = "Every unit gets its segment's arm, so keep sending the attributes."
        if row.config.is_external:
            next_step = "No more units are counted. The other system still chooses their arms."
    elif row.state == "shipping":
        shipped = "An arm for each segment" if row.shipped_segments else arms[row.shipped_arm]
        details.append(f"{shipped} is being shipped: only units whose windows are open keep their arms.")
        next_step = "Wait until they have closed and are counted. It is then shipped to them too."
    elif row.state == "paused":
        given = "" if row.config.is_external else f"get {arms[0]} and "
        details.append(f"The experiment is paused: new units {given}are not counted.")
        if kind in ("waiting", "racing", "ahead", "changed"):
            next_step = f"To learn more, resume it: {_command(facts, 'resume')}"
    text = " ".join([f"{headline}.", *details, next_step])
    return Verdict(
        kind,
        None if arm == NOBODY else arms[arm],
        text,
        headline,
        details,
        next_step,
        lead,
        [*harms],
        dissent,
    )


def segment_verdict_of(facts: Facts, warnings: list[DataWarning], whole: Verdict) -> Verdict:
    """What to do is decided for all segments at once, so the next step is that of the `whole`."""
    kind, arm, headline, details, _, lead, harms = _finding(facts, warnings)
    name = None if arm == NOBODY else facts.row.config.arms[arm]
    text = " ".join([f"{headline}.", *details, whole.next_step])
    return Verdict(kind, name, text, headline, details, whole.next_step, lead, [*harms])


def harms_in(each: Sequence[Facts], arms: Sequence[int]) -> dict[tuple[str, str], list[str]]:
    """By arm and watched metric, the segments where harm is proven, if they were given these arms."""
    found: dict[tuple[str, str], list[str]] = {}
    for own, arm in zip(each, arms, strict=True):
        for harm in (harm for harm in _harms(own, arm) if harm.proven):
            found.setdefault((own.row.config.arms[arm], harm.metric), []).append(label_of(own.segment))
    return found


def _of_dissent(facts: Facts, dissent: list[Dissent]) -> list[str]:
    config, best = facts.row.config, segments.best_arms(facts)
    details = sentences.dissent(config, facts.leader, dissent)
    unbroken = [own.segment for own in facts.segments if facts.has_restarted and not own.has_restarted]
    if dated := {label_of(each.segment) for each in dissent if each.segment in unbroken}:
        details.append(
            f"For {_where(dated)}, that also goes by units from before the race started again, "
            "so it may be out of date."
        )
    if gain := segments.gain_of(facts, best):
        details.append(sentences.gain(config, gain))
    details += sentences.harms_in_segments(harms_in(facts.segments, best))
    return details + (_harmed(facts) if set(best) - {0, facts.favourite} else [])


def _where(labels: set[str]) -> str:
    return min(labels) if len(labels) == 1 else f"{len(labels)} segments"


def _with_dissent(
    facts: Facts, kind: VerdictKind, headline: str, next_step: str, dissent: list[Dissent]
) -> tuple[str, str]:
    config, where = facts.row.config, _where({label_of(each.segment) for each in dissent})
    if facts.favourite == NOBODY:
        headline = f"{headline}, and the segments differ" if kind == "racing" else headline
    elif kind != "changed":
        headline = f"{headline} overall, but not for {where}" if kind != "trade_off" else headline
    has_winner = any(own.race.winner not in (NOBODY, facts.leader) for own in facts.segments)
    if kind in ("ship", "good_enough") or (has_winner and kind in ("racing", "ahead")):
        ship = _command(facts, "ship", config.arms[facts.leader], options=["--by-segment"])
        step = f"Give each segment its best arm: {ship}"
        if config.is_external:
            step = "Give each segment its best arm, in the system that assigns them."
        next_step = step if kind in ("ship", "good_enough") else f"{next_step} Or {step[0].lower()}{step[1:]}"
    return headline, next_step


def _finding(facts: Facts, warnings: list[DataWarning]) -> _Finding:
    race = facts.race
    if holding := [warning.text for warning in warnings if warning.holds_back]:
        step = "Mend the cause. If it has spoilt the results so far, start again under a new name."
        return _Finding("check_data", NOBODY, "Check the data before trusting any result", holding, step)
    if facts.enabled.sum() == 1:
        return _control_alone(facts)
    if race.winner == NOBODY and race.good_enough == NOBODY and race.withdrawn != NOBODY:
        return _changed(facts)
    if not facts.closed.units[0].any():
        return _waiting(facts)
    return _racing(facts) if facts.favourite == NOBODY else _named(facts, facts.favourite, warnings)


def _waiting(facts: Facts) -> _Finding:
    if facts.first_results_ms is None or (facts.segment and not facts.so_far.units.any()):
        step = "Send exposures for this experiment."
        return _Finding(
            "waiting", NOBODY, "Waiting for the first unit", ["No exposure has been counted yet."], step
        )
    entered = (
        f"{sentences.entered(int(facts.so_far.units[0].sum()))} "
        f"Each counts {wording.duration(facts.wait_ms(0))} after its first exposure; "
        "until then its outcomes are shown, but are not yet evidence."
    )
    step = f"Come back for the first results at {wording.date_and_time(facts.first_results_ms)}."
    return _Finding(
        "waiting", NOBODY, "Waiting for the first windows to close", [entered, *_harmed(facts)], step
    )


def _racing(facts: Facts) -> _Finding:
    config, contest = facts.row.config, facts.contest
    leader, name = int(contest.deficit.argmin()), config.metrics[0].name
    details = [f"No arm has beaten every other on {name}."]
    if facts.has_restarted:
        details = [f"The race on {name} has started again, and no arm has beaten every other since."]
    if beaten := [config.arms[arm] for arm in np.flatnonzero(facts.enabled & ~contest.active)]:
        steers = config.policy not in WEIGHTED_POLICIES and bool(facts.segment) == config.personalise
        starved = ", and given little traffic" * steers
        details.append(f"Beaten so far{starved}: {wording.names(beaten)}.")
    if facts.enabled.sum() == 2 and not facts.has_restarted:
        details.append(sentences.effect(facts, 0, int(np.flatnonzero(facts.enabled)[1]), 0))
    elif contest.deficit[facts.enabled].any():
        details.append(f"The best estimate belongs to {config.arms[leader]}.")
    return _Finding("racing", NOBODY, "No winner yet", details + _harmed(facts), _keep_running(facts))


def _named(facts: Facts, arm: int, warnings: list[DataWarning]) -> _Finding:
    config, race = facts.row.config, facts.race
    name, metric, lead, harms = (
        config.arms[arm],
        config.metrics[0].name,
        _lead(facts, arm),
        _harms(facts, arm),
    )
    # What is lost from a metric may be the harm.
    doubted = {warning.metric for warning in warnings if warning.code not in ("wide_range", "past_guardrail")}
    doubted |= {metric.name for metric in compress(config.metrics, facts.stopped.alone[:, arm])}
    doubted |= {
        each.name
        for each in config.ratios
        if {config.metrics[each.of].name, config.metrics[each.per].name} & doubted
    }
    harms = tuple(replace(harm, at_most=None) if harm.metric in doubted else harm for harm in harms)
    details = [sentences.lead(config, name, lead), *(sentences.harm(facts, name, harm) for harm in harms)]
    if facts.has_restarted:
        details.append(
            "This is by the units since the race started again. The all-time effects include earlier ones."
        )
    ship = _command(facts, "ship", name) if arm else _command(facts, "stop")
    it = "it in the system that assigns it, and then here" if config.is_external else "it"
    kind: VerdictKind
    if race.winner == arm:
        kind, headline = "ship", f"{name} is the best arm for {metric}"
        step = f"Ship {it}: {ship}" if arm else f"Keep {it}: {ship}"
    elif race.good_enough == arm:
        kind, headline = (
            "good_enough",
            f"{name} is within {wording.setting_percent(config.tolerance)} of the best on {metric}",
        )
        details.insert(
            0, "No arm can be better by enough to matter, so there is no need to wait for a winner."
        )
        step = f"{'Ship' if arm else 'Keep'} {it}: {ship}"
    else:
        kind, headline, step = "ahead", f"{name} is ahead on {metric} so far", _keep_running(facts)
        details.append("A winner is named only at the end of a whole cycle, since its days may differ.")
    if harmed := [harm.metric for harm in harms if harm.proven]:
        kind, headline = "trade_off", f"{headline}, but harms {wording.names(harmed)}"
        step = "Weigh the gain against the harm."
        if not config.is_external:
            step += f" To take {name} out: {_command(facts, 'disable', name)}"
    return _Finding(kind, arm, headline, details, step, lead, harms)


def _changed(facts: Facts) -> _Finding:
    arms, arm, rival = facts.row.config.arms, int(facts.race.withdrawn), int(facts.race.rival)
    details = [
        f"Its lead over {arms[rival]} has gone, so the race has started again.",
        *sentences.recent_effect(facts, arm, rival),
        "The all-time effects mix the time before the change with the time after it.",
    ]
    step = f"Do not ship {arms[arm]}; find out what changed. {_keep_running(facts)}"
    return _Finding("changed", arm, f"{arms[arm]} is no longer the winner", details, step)


def _control_alone(facts: Facts) -> _Finding:
    arms = facts.row.config.arms
    arm, disabled = max(facts.row.disabled.items(), key=lambda item: (item[1].by_guardrail, item[1].at_ms))
    step = f"Stop the experiment, or mend {arms[arm]} and enable it: {_command(facts, 'enable', arms[arm])}"
    if not disabled.by_guardrail:
        return _Finding("waiting", NOBODY, f"Only {arms[0]} is enabled", [], step)
    harms = _harms(facts, arm)
    details = [sentences.effect(facts, 0, arm, 0)] if facts.closed.units[0].any() else []
    details += [sentences.harm(facts, arms[arm], harm) for harm in harms if harm.proven]
    headline = f"{arms[arm]} went past a guardrail, and only {arms[0]} is left"
    return _Finding("trade_off", arm, headline, details, step, None, harms)


def _lead(facts: Facts, arm: int) -> Lead:
    """Over the control or, if the arm is the control, over its closest rival."""
    config = facts.row.config
    metric = config.metrics[0]
    estimate, least, mean = facts.race.lead_of(np.array(arm))
    versus = 0 if arm else 1 + int(np.where(facts.enabled, least, np.inf)[1:].argmin())
    unit = (metric.range[1] - metric.range[0]) * (1 if metric.better == "higher" else -1)
    effect, baseline = float(estimate[versus] * unit), abs(float(mean[versus] * unit))
    lift = effect / baseline if baseline and facts.closed.squares[0, versus] else None
    return Lead(config.arms[versus], effect, lift, float(least[versus] * unit))


def _harms(facts: Facts, arm: int) -> tuple[Harm, ...]:
    return tuple(_harm(facts, index, arm) for index in range(1, len(facts.row.config.reported)) if arm)


def _harm(facts: Facts, index: int, arm: int) -> Harm:
    metric, summary, cell = facts.row.config.reported[index], facts.summary, (index, arm, 0)
    since, lately = (Interval(*(x[index, arm - 1] for x in harm)) for harm in facts.harms)
    lifts = summary.lift[cell], summary.lift_lower[cell], summary.lift_upper[cell]
    all_time = lifts if metric.better == "lower" else (-lifts[0], -lifts[2], -lifts[1])
    whole = since if facts.is_fresh[index, arm] else all_time
    is_recent = bool(lately.lower > 0 and not whole[1] > 0)
    estimate, least, most = lately if is_recent else whole
    size, at_most = (float(x) if math.isfinite(x) else None for x in (estimate, most))
    return Harm(metric.name, bool(least > 0), size, at_most, is_recent)


def _harmed(facts: Facts) -> list[str]:
    config, found = facts.row.config, []
    for index, metric in enumerate(config.reported[1:], start=1):
        enabled = np.flatnonzero(facts.enabled)[1:].tolist()
        if worse := [config.arms[arm] for arm in enabled if _harm(facts, index, arm).proven]:
            found.append(f"Proven worse than {config.arms[0]} on {metric.name}: {wording.names(worse)}.")
    return found


def _shipped_effect(facts: Facts, named: int) -> list[str]:
    arm = facts.row.shipped_arm
    is_untold = arm not in (0, named) and facts.closed.units[0, arm] and facts.enabled.sum() > 2
    return [sentences.effect(facts, 0, arm, 0)] if is_untold else []


def _keep_running(facts: Facts) -> str:
    if facts.next_look_ms is None:
        return "Keep it running."
    if facts.next_look_ms <= facts.now_ms:
        return "Keep it running: a winner can be named once more units have closed."
    return f"Keep it running: a winner can next be named at {wording.date_and_time(facts.next_look_ms)}."


def _command(facts: Facts, verb: str, *arguments: str, options: Sequence[str] = ()) -> str:
    words = [facts.row.config.name, *arguments]
    words = [*options, "--", *words] if any(word.startswith("-") for word in words) else [*words, *options]
    return shlex.join(["armstream", "experiment", verb, *words])
