"""Compares an experiment with what has been announced of it. It does no I/O and reads no clock."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress

import msgspec

from stream_app.engine.learn.results import sentences
from stream_app.engine.learn.results.checks import warnings_of
from stream_app.engine.learn.results.facts import facts_of
from stream_app.engine.learn.results.verdict import verdict_of
from stream_app.engine.learn.runs import number_of
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model import wording
from stream_app.model.notification import (
    CurrentVerdict,
    FiredGuardrail,
    Notification,
    NotificationType,
    PreviousVerdict,
)
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.segments import id_of
from stream_app.model.status import Dissent
from stream_app.runtime.notify.chat import inert
from stream_app.runtime.notify.ledger import Breach, Entry

# An experiment may announce so many verdicts at once, and then one in each interval. Dissent has its own.
BURST, INTERVAL_MS = 6, 30 * 60_000
# An external arm that is past a guardrail again sooner than this has not been mended in between.
CLEAR_FOR_MS = 3_600_000
ENDED_LATELY_MS = 24 * 3_600_000
MAX_TEXT_CHARS = 2_000
UNEVENTFUL = ("waiting", "racing")


@dataclass(frozen=True)
class Judgement:
    row: ExperimentRow
    verdict: CurrentVerdict
    guardrails: list[FiredGuardrail]
    dissent: list[Dissent] = field(default_factory=list)
    leader: int = 0  # the arm that it is from


@dataclass(frozen=True)
class News:
    notifications: list[Notification]
    held_until_ms: int | None  # of a change that came too soon after others


def judge(row: ExperimentRow) -> Judgement:
    """This is the costly part."""
    config, facts = row.config, facts_of(row)
    verdict = verdict_of(facts, warnings_of(facts))
    guardrails = [
        FiredGuardrail(config.arms[arm], True, disabled.why)
        for arm, disabled in sorted(row.disabled.items())
        if disabled.by_guardrail
    ]
    for arm, is_past in zip(config.arms, facts.past_guardrail.T, strict=True):
        if metrics := [metric.name for metric in compress(config.reported, is_past)]:
            reason = f"it is proven to harm {wording.names(metrics)} past its guardrail"
            guardrails.append(FiredGuardrail(arm, False, _shortened(reason)))
    texts = map(_shortened, (verdict.headline, verdict.text, verdict.next_step))
    current = CurrentVerdict(verdict.kind, verdict.arm, *texts)
    return Judgement(row, current, guardrails, verdict.dissent, facts.leader)


def is_followed(row: ExperimentRow, entry: Entry | None, now_ms: int) -> bool:
    """One that has ended is followed only for its last change, and only if it was while it ran."""
    return row.state not in FINAL_STATES or (entry is not None and now_ms - row.epoch_ms < ENDED_LATELY_MS)


def take_news(entry: Entry, judgement: Judgement, now_ms: int) -> News:
    """The entry then has it as announced."""
    row = judgement.row
    if entry.verdict and entry.verdict.run != number_of(row.config):
        entry.breaches, entry.rested_ms, entry.dissent, entry.dissent_rested_ms = {}, 0, [], 0
        if not row.earlier_runs:  # it was deleted, and this is another of the same name
            entry.verdict = None
    fired = list(_of_guardrails(entry, judgement, now_ms))
    parts = _of_the_verdict(entry, judgement, now_ms), _of_dissent(entry, judgement, now_ms)
    return News(
        [*fired, *(each for part in parts for each in part.notifications)],
        min((part.held_until_ms for part in parts if part.held_until_ms), default=None),
    )


def _of_the_verdict(entry: Entry, judgement: Judgement, now_ms: int) -> News:
    row, verdict, notifications = judgement.row, judgement.verdict, list[Notification]()
    previous, current = entry.verdict, PreviousVerdict(verdict.kind, verdict.arm, number_of(row.config))
    if current == previous:
        return News(notifications, None)
    # Each id comes from the last, so two workers that see one change agree, and a verdict's return is new.
    id_ = _id(row, "verdict", entry.verdict_id, verdict.kind, verdict.arm)
    is_silent = verdict.kind in UNEVENTFUL if previous is None else previous.kind == verdict.kind == "waiting"
    if not is_silent:
        if now_ms < (allowed_ms := _allowed_ms(entry.rested_ms)):
            return News(notifications, allowed_ms)
        entry.rested_ms = max(entry.rested_ms, now_ms) + INTERVAL_MS
        notifications.append(_notification(id_, judgement, now_ms, previous=previous))
    entry.verdict, entry.verdict_id = current, id_
    return News(notifications, None)


def _of_dissent(entry: Entry, judgement: Judgement, now_ms: int) -> News:
    """Each segment's arm is told of once a run, since dissent comes and goes while the overall lead does."""
    config, told = judgement.row.config, set(entry.dissent)
    new = {
        key: each
        for each in judgement.dissent
        if (key := (id_of(each.segment, config.segments), config.arms.index(each.arm))) not in told
    }
    if not new:
        return News([], None)
    if now_ms < (allowed_ms := _allowed_ms(entry.dissent_rested_ms)):
        return News([], allowed_ms)
    entry.dissent_rested_ms = max(entry.dissent_rested_ms, now_ms) + INTERVAL_MS
    entry.dissent = sorted(told | new.keys())
    id_ = _id(judgement.row, "dissent", entry.dissent)
    return News([_notification(id_, judgement, now_ms, dissent=list(new.values()))], None)


def _allowed_ms(rested_ms: int) -> int:
    return rested_ms - (BURST - 1) * INTERVAL_MS


def _of_guardrails(entry: Entry, judgement: Judgement, now_ms: int) -> Iterator[Notification]:
    row, fired = judgement.row, {each.arm: each for each in judgement.guardrails}
    for arm, breach in entry.breaches.items():
        if arm not in fired and breach.cleared_ms is None:
            breach.cleared_ms = now_ms
    for arm, guardrail in fired.items():
        last = entry.breaches.get(arm)
        if guardrail.disabled:
            id_ = _id(row, "disabled", arm, row.disabled[row.config.arms.index(arm)].at_ms)
        elif last and (last.cleared_ms is None or now_ms - last.cleared_ms < CLEAR_FOR_MS):
            id_ = last.id
        else:
            id_ = _id(row, "past_guardrail", arm, last and last.id)
        entry.breaches[arm] = Breach(id_)
        if last is None or last.id != id_:
            yield _notification(id_, judgement, now_ms, guardrail=guardrail)


def _notification(
    id_: str,
    judgement: Judgement,
    now_ms: int,
    *,
    previous: PreviousVerdict | None = None,
    guardrail: FiredGuardrail | None = None,
    dissent: Sequence[Dissent] = (),
) -> Notification:
    row, verdict = judgement.row, judgement.verdict
    type_: NotificationType = "guardrail_fired" if guardrail else "verdict_changed"
    if dissent:
        proven = sentences.dissent(row.config, judgement.leader, list(dissent))
        type_, text = "segment_disagrees", _shortened(" ".join([*proven, verdict.next_step]))
    elif guardrail is None:
        text = verdict.text
    elif guardrail.disabled:
        text = f"A guardrail has disabled {guardrail.arm}: {guardrail.reason}."
    else:
        text = f"Take {guardrail.arm} out in the system that assigns it: {guardrail.reason}."
    return Notification(
        version=1,
        id=id_,
        type=type_,
        ts=now_ms,
        experiment=row.config.name,
        run=number_of(row.config),
        state=row.state,
        verdict=verdict,
        previous=previous,
        guardrail=guardrail,
        text=inert(f"{row.config.name}: {text}"),
        dissent=list(dissent),
    )


def _id(row: ExperimentRow, *parts: object) -> str:
    """The time of creation tells apart the experiments of deployments that share a receiver."""
    named = msgspec.json.encode([row.config.name, row.created_ms, row.config.run, *parts])
    return hashlib.sha256(named).hexdigest()[:32]


def _shortened(text: str) -> str:
    return text if len(text) <= MAX_TEXT_CHARS else f"{text[: MAX_TEXT_CHARS - 1]}…"
