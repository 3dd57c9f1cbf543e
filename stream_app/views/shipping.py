"""Which arm a `ship` gives each segment, and what the verdicts have against that."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stream_app.engine.learn.results import sentences
from stream_app.engine.learn.results.facts import facts_of
from stream_app.engine.learn.results.segments import dissent_from
from stream_app.engine.learn.results.verdict import harms_in
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.records import Change
from stream_app.engine.log.rows import ExperimentRow
from stream_app.errors import ArmstreamError
from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, naming
from stream_app.model.segments import arms_by_segment, each_of, label_of
from stream_app.model.status import Verdict
from stream_app.views.segments import units_of

_SAY_TO_SHIP = ("ship", "good_enough")


class Objections(NamedTuple):
    of_segments: list[str]  # what is proven against the arms that they would get
    verdict: str | None  # its text, unless it backs the command


def read_choices(config: ExperimentConfig, given: Iterable[str]) -> dict[str, str]:
    """Arms by label, from words such as "platform=ios:green"."""
    choices: dict[str, str] = {}
    for label, arm in (_split(config, each) for each in given):
        if choices.setdefault(label, arm) != arm:
            raise ArmstreamError(f"{label!r} is given both {choices[label]!r} and {arm!r}")
    return choices


def with_best_arms(row: ExperimentRow, arm: str, choices: Mapping[str, str]) -> dict[str, str]:
    """Each segment that `choices` leaves out gets its best arm, or `arm` if none of its units has closed."""
    with naming(f"experiment {row.config.name!r}"):
        if not row.config.segments:
            raise ArmstreamError("it has no segments")
        chosen = arms_by_segment(row.config.segments, "", choices)
    best = {
        label_of(each.segment): each.best_arm
        for each, own in zip(status_of(row, all_pairs=False).segments, chosen, strict=True)
        if not own and each.best_arm != arm and any(one.closed for one in each.arms)
    }
    return {**choices, **best}


def objections(row: ExperimentRow, change: Change) -> Objections:
    """To a ship that is not refused."""
    config, status = row.config, status_of(row, all_pairs=False)
    if not config.segments:
        return Objections([], None if _names(status.verdict, change.arm) else status.verdict.text)
    arms, facts, found = _arms_of(config, change), facts_of(row).segments, []
    for arm in dict.fromkeys(arms):
        own, number = [id_ for id_, each in enumerate(arms) if each == arm], config.arms.index(arm)
        found += sentences.dissent(config, number, dissent_from(number, [facts[id_] for id_ in own]))
    found += sentences.harms_in_segments(harms_in(facts, list(map(config.arms.index, arms))))
    backed = [
        _names(each.verdict, arm)
        or (status.verdict.kind in _SAY_TO_SHIP and arm in (status.verdict.arm, each.best_arm))
        for each, arm in zip(status.segments, arms, strict=True)
        if units_of(each)
    ]
    if status.verdict.kind == "check_data":  # then nothing is proven
        found = []
    return Objections(found, None if backed and all(backed) else status.verdict.text)


def who_gets_what(config: ExperimentConfig, change: Change) -> list[str]:
    labels: dict[str, list[str]] = {}
    for segment, arm in zip(each_of(config.segments), _arms_of(config, change), strict=True):
        labels.setdefault(arm, []).append(label_of(segment))
    return [f"{arm} goes to {wording.names(own)}." for arm, own in labels.items()]


def is_label(config: ExperimentConfig, label: str) -> bool:
    try:
        arms_by_segment(config.segments, "", {label: ""})
    except ArmstreamError:
        return False
    return True


def _split(config: ExperimentConfig, text: str) -> tuple[str, str]:
    """Values and arms may hold colons, so the design says which one divides them."""
    splits = [(text[:at].strip(), text[at + 1 :].strip()) for at, char in enumerate(text) if char == ":"]
    if not splits:
        raise ArmstreamError(f"--segment is {text!r}; write LABEL:ARM, such as platform=ios:green")
    fits = {(label, arm): (arm in config.arms) + is_label(config, label) for label, arm in splits}
    if len(readings := [split for split, fit in fits.items() if fit == 2]) > 1:
        meanings = " or ".join(f"{arm!r} for {label!r}" for label, arm in readings)
        raise ArmstreamError(f"--segment {text!r} may mean {meanings}; put a space before the dividing colon")
    return max(fits, key=fits.__getitem__)  # the refusal of the nearest names the part that is wrong


def _arms_of(config: ExperimentConfig, change: Change) -> list[str]:
    return arms_by_segment(config.segments, change.arm or "", change.segments)


def _names(verdict: Verdict, arm: str | None) -> bool:
    return verdict.kind in _SAY_TO_SHIP and verdict.arm == arm
