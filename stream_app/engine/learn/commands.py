"""The one path of a command: checked, logged whatever the answer, judged by learn and given a receipt."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise

from msgspec.structs import replace

from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import (
    Apply,
    Change,
    Command,
    Delete,
    Forget,
    RemoveSource,
    Restart,
    Switch,
    Upgrade,
)
from stream_app.engine.log.rows import ExperimentRow, SourcesRow
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.model import wording
from stream_app.model.config import (
    MAX_EXPERIMENTS,
    MAX_RUNS,
    RULES,
    ExperimentConfig,
    frozen_field_changed,
    suggestion,
)
from stream_app.model.differences import differences, fingerprint, source_differences
from stream_app.model.published import Receipt
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.sources import MAX_SOURCES, Source

MAX_SUMMARY_CHARS = 1_000
MAX_WHY_CHARS = 700
MAX_SUPERSEDED = 64
MAX_CHANGES = 40  # that a receipt lists
# The senders of the commands that learn gives by itself.
GUARDRAIL, UPGRADE, SCHEDULE = "guardrail", "upgrade", "schedule"
# That of a worker's file, which may be older than the last change.
AT_START = "--config"
_VERB_OF_STATE = {
    "running": "resume",
    "paused": "pause",
    "stopped": "stop",
    "shipped": "ship",
    "shipping": "ship --after-windows",
}


def submit(command: Command, table: PolicyTable, append: Callable[[bytes], int]) -> int:
    """Returns its position in the tally log. Its sender refuses what it can, as no worker may be running."""
    command.refusal = refusal(command, table)
    if not command.refusal:
        return append(pack(command))
    with suppress(UnicodeEncodeError):  # a name from a shell may be no text at all
        append(pack(command))
    raise ArmstreamError(command.refusal)


def has_taken_effect(position: int, table: PolicyTable) -> bool:
    """Raises if learn refused it, as it does when another command came in between."""
    if (receipt := table.receipt(position)) and receipt.refusal:
        raise ArmstreamError(receipt.refusal)
    return table.checkpoint.position >= position


def is_idle(command: Command, table: PolicyTable) -> bool:
    """Whether it only applies what is there already, as `--config` does at most starts."""
    if not isinstance(command, Apply):
        return False
    command, row = without_superseded(command, table), table.sources
    return (
        not any(changes_of(command, table).values())
        and all(row.sources.get(source.name) == source for source in command.sources)
        and command.starts.keys() <= row.starts.keys()
    )


def without_superseded(command: Apply, table: PolicyTable) -> Apply:
    """A worker's file brings back no definition that has been replaced or deleted."""
    if command.by != AT_START:
        return command
    rows, sources = table.stored_experiments(), table.sources
    kept = [
        s
        for s in command.sources
        if sources.sources.get(s.name) == s or fingerprint(s) not in sources.superseded
    ]
    return replace(
        command,
        experiments=[
            c
            for c in command.experiments
            if c.name not in rows or fingerprint(c) not in rows[c.name].superseded
        ],
        sources=kept,
        starts={s.topic: command.starts[s.topic] for s in kept if s.topic in command.starts},
    )


def superseding(fingerprints: list[int], replaced: ExperimentConfig | Source) -> list[int]:
    """The first ones are kept for good, since a worker's file is likeliest to have those."""
    every = list(dict.fromkeys([*fingerprints, fingerprint(replaced)]))
    return (
        every
        if len(every) <= MAX_SUPERSEDED
        else every[: MAX_SUPERSEDED // 2] + every[-MAX_SUPERSEDED // 2 :]
    )


def as_it_would_be(row: ExperimentRow, written: ExperimentConfig) -> ExperimentConfig:
    """An experiment that has ended keeps the settings of its results. What it serves can still change."""
    if row.state not in FINAL_STATES:
        return written
    held = row.config.as_written()
    if held.rules < RULES:
        return held
    payloads = {arm: text for arm, text in written.payloads.items() if arm in held.arms}
    return replace(held, payloads=payloads, description=written.description)


def changes_of(command: Apply, table: PolicyTable) -> dict[str, list[str]]:
    """By experiment, what applying it would change."""
    rows = table.experiments
    return {
        c.name: differences(rows[c.name].config, as_it_would_be(rows[c.name], c))
        if c.name in rows
        else ["created"]
        for c in command.experiments
    }


def source_changes_of(command: Apply, table: PolicyTable) -> dict[str, list[str]]:
    held = table.sources.sources
    return {
        s.name: source_differences(held[s.name], s) if s.name in held else ["created"]
        for s in command.sources
    }


def receipt_for(position: int, command: Command, table: PolicyTable) -> Receipt:
    receipt = Receipt(
        position, command.at_ms, command.by, summary(command), refusal(command, table), command.who
    )
    if isinstance(command, Change | Switch | Restart | Delete):
        receipt.experiments = [command.experiment]
    elif isinstance(command, Apply):
        changes = changes_of(without_superseded(command, table), table)
        receipt.experiments = [name for name, lines in changes.items() if lines]
        each = MAX_CHANGES // max(len(receipt.experiments), 1)
        receipt.changes = {name: changes[name][:each] for name in receipt.experiments if each}
    return receipt


def refusal(command: Command, table: PolicyTable) -> str | None:
    """Why the whole of it is refused."""
    return command.refusal or "\n".join(filter(None, _refusals(command, table))) or None


def summary(command: Command) -> str:
    match command:
        case Apply():
            names = [config.name for config in command.experiments] + [
                f"source {s.name}" for s in command.sources
            ]
            return f"apply {', '.join(names)}"[:MAX_SUMMARY_CHARS]
        case Change():
            return f"{_VERB_OF_STATE[command.state]} {command.experiment} {command.arm or ''}".rstrip()
        case Switch():
            why = command.why and f": {command.why}"
            verb = "disable" if command.disabled else "enable"
            return f"{verb} {command.experiment} {command.arm}{why}"[:MAX_SUMMARY_CHARS]
        case Restart() | Delete():
            return f"{'restart' if isinstance(command, Restart) else 'delete'} {command.experiment}"
        case Upgrade():
            return f"move running experiments to rules {command.rules}"
        case Forget():
            return f"forget {wording.count(command.units or sum(map(len, command.keys.values())), 'unit')}"
        case _:
            assert isinstance(command, RemoveSource)
            return f"remove source {command.source}"


def config_refusal(row: ExperimentRow, config: ExperimentConfig) -> str | None:
    field = frozen_field_changed(row.config, config)
    allowed = {
        "arms": "more may be appended",
        "metrics": "more may be appended",
        "layer": "its range may be widened",
    }
    though = f", though {allowed[field]}" if field in allowed else ""
    return field and (
        f"experiment {config.name!r} exists, so its {field} cannot change{though}; "
        "give the new design a new name"
    )


def change_refusal(row: ExperimentRow, change: Change) -> str | None:
    name, arms = row.config.name, row.config.arms
    ships = change.state in ("shipped", "shipping")
    # Another command may have come first, or it may be a zombie's repeat.
    if change.by == SCHEDULE and (
        change.state not in (row.due, row.state) or change.arm not in (None, arms[row.shipped_arm])
    ):
        return f"experiment {name!r} is no longer due to be {change.state}"
    if ships and change.arm not in arms:
        return _no_such_arm(row, change.arm)
    if ships and arms.index(change.arm) in row.disabled:
        return f"arm {change.arm!r} of experiment {name!r} is disabled; enable it first"
    shipped = arms[row.shipped_arm] if row.state == "shipped" else None
    # Without a receipt it is an older release's, for which an end was final.
    may_follow = change.state in FINAL_STATES and change.has_receipt
    if row.state in FINAL_STATES and (change.state, change.arm) != (row.state, shipped) and not may_follow:
        return _has_ended(row)
    if row.state == "shipping" and change.state in ("running", "paused"):
        return _has_ended(row)
    if change.state == "running" and 0 < row.config.ends_ms <= change.at_ms:
        return _is_over(row)
    return None


def switch_refusal(row: ExperimentRow, switch: Switch) -> str | None:
    name, arms = row.config.name, row.config.arms
    if switch.arm not in arms:
        return _no_such_arm(row, switch.arm)
    if row.state in FINAL_STATES:
        return _has_ended(row)
    if switch.disabled and row.state == "shipping" and switch.arm == arms[row.shipped_arm]:
        return f"{switch.arm!r} is being shipped; to take it back, stop {name!r} or ship another arm"
    if row.config.is_external:
        return f"another system chooses the arms of {name!r}, so switch {switch.arm!r} there"
    if switch.disabled and switch.arm == arms[0]:
        return f"{arms[0]!r} is the control, which a disabled arm's units get; pause or stop {name!r} instead"
    if len(switch.why) > MAX_WHY_CHARS:
        return f"the reason has {len(switch.why):,} characters; it must have at most {MAX_WHY_CHARS}"
    # A zombie's or a restarted worker's repeat must not undo an `enable`.
    if switch.by == GUARDRAIL and arms.index(switch.arm) not in row.tripped.keys() | row.disabled.keys():
        return f"arm {switch.arm!r} of experiment {name!r} is no longer past a guardrail"
    return None


def _has_ended(row: ExperimentRow) -> str:
    return f"experiment {row.config.name!r} is {row.state}; it can be stopped, shipped or restarted"


def _is_over(row: ExperimentRow) -> str:
    ends = wording.date_and_time(row.config.ends_ms)
    return (
        f"experiment {row.config.name!r} ends at {ends}, which has passed; apply a later end, or none, first"
    )


def _crowding(starting: list[ExperimentConfig], new_runs: int, table: PolicyTable) -> Iterator[str]:
    """`starting` are about to run, or to go on running, as they are here."""
    live = {name: row.config for name, row in table.experiments.items() if row.state not in FINAL_STATES}
    live |= {config.name: config for config in starting}
    if len(live) > MAX_EXPERIMENTS:
        yield f"a deployment holds at most {MAX_EXPERIMENTS} experiments that have not ended; stop some"
    if (
        new_runs
        and new_runs + sum(row.config.run + 1 for row in table.stored_experiments().values()) > MAX_RUNS
    ):
        yield f"a deployment can create, restart and delete experiments {MAX_RUNS:,} times in all"
    layered = sorted(
        ((c.layer, name) for name, c in live.items() if c.layer), key=lambda x: (x[0].name, x[0].range)
    )
    for (one, first), (other, second) in pairwise(layered):
        if one.overlaps(other):
            yield f"experiment {second!r} would have {other}, and {first!r} has {one}; they overlap"


def _no_such_arm(row: ExperimentRow, arm: str | None) -> str:
    arms = ", ".join(map(repr, row.config.arms))
    return f"experiment {row.config.name!r} has no arm {arm!r}; its arms are {arms}"


def _refusals(command: Command, table: PolicyTable) -> Iterator[str | None]:
    experiments, sources = table.experiments, table.sources.sources
    match command:
        case Apply():
            command = without_superseded(command, table)
            held = [(experiments.get(config.name), config) for config in command.experiments]
            starting = [config for row, config in held if not (row and row.state in FINAL_STATES)]
            yield from _crowding(starting, sum(row is None for row, _ in held), table)
            yield from (config_refusal(row, config) for row, config in held if row)
            yield from _source_refusals(command, table.sources)
        case Change() | Switch() | Restart() | Delete():
            try:
                row = table.find(command.experiment)
            except ArmstreamError as error:
                yield str(error)
                return
            yield from _refusals_for(row, command, table)
        case RemoveSource(source=name) if name not in sources:
            yield f"there is no source {name!r}{suggestion(name, sources)}"


def _refusals_for(row: ExperimentRow, command: Command, table: PolicyTable) -> Iterator[str | None]:
    match command:
        case Change():
            yield change_refusal(row, command)
        case Switch():
            yield switch_refusal(row, command)
        case Restart():
            yield _is_over(row) if 0 < row.config.ends_ms <= command.at_ms else None
            yield from _crowding([row.config], 1, table)
        case Delete() if row.state not in FINAL_STATES:
            yield f"experiment {row.config.name!r} is {row.state}; first stop it and take it out of your code"


def _source_refusals(command: Apply, row: SourcesRow) -> Iterator[str]:
    after = row.sources | {source.name: source for source in command.sources}
    if len(after) > MAX_SOURCES:
        yield f"a deployment holds at most {MAX_SOURCES} sources"
    for topic, count in Counter(source.topic for source in after.values() if source.topic).items():
        if count > 1:
            yield f"topic {topic} would have {count} sources; put all of its rules in one"
    for source in command.sources:
        start = command.starts.get(source.topic)
        if start and source.start == "earliest" and start.topic_id in row.begun_late:
            yield (
                f"source {source.name!r}: this deployment has read {source.topic} from a later record, "
                "and cannot go back to the earliest"
            )
