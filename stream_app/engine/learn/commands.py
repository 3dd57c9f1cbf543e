"""The one path of a command: checked, logged whatever the answer, judged by learn and given a receipt."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress

from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Apply, Change, Command, Forget, RemoveSource, Switch, Upgrade
from stream_app.engine.log.rows import ExperimentRow, SourcesRow
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.model import wording
from stream_app.model.config import MAX_EXPERIMENTS, ExperimentConfig, frozen_field_changed, suggestion
from stream_app.model.reasons import FINAL_STATES
from stream_app.model.sources import MAX_SOURCES

MAX_SUMMARY_CHARS = 1_000
MAX_WHY_CHARS = 700
# The senders of the commands that learn gives by itself.
GUARDRAIL, UPGRADE = "guardrail", "upgrade"
_VERB_OF_STATE = {"running": "resume", "paused": "pause", "stopped": "stop", "shipped": "ship"}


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
    experiments, row = table.experiments, table.sources
    return (
        isinstance(command, Apply)
        and all(c.name in experiments and experiments[c.name].config == c for c in command.experiments)
        and all(row.sources.get(source.name) == source for source in command.sources)
        and command.starts.keys() <= row.starts.keys()
    )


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
        case Upgrade():
            return f"move running experiments to rules {command.rules}"
        case Forget():
            return f"forget {wording.count(command.units or sum(map(len, command.keys.values())), 'unit')}"
        case _:
            assert isinstance(command, RemoveSource)
            return f"remove source {command.source}"


def config_refusal(row: ExperimentRow, config: ExperimentConfig) -> str | None:
    field = frozen_field_changed(row.config, config)
    return field and (
        f"experiment {config.name!r} exists, so its {field} cannot change; give the new design a new name"
    )


def change_refusal(row: ExperimentRow, change: Change) -> str | None:
    name, arms = row.config.name, row.config.arms
    if change.state == "shipped" and change.arm not in arms:
        return _no_such_arm(row, change.arm)
    if change.state == "shipped" and arms.index(change.arm) in row.disabled:
        return f"arm {change.arm!r} of experiment {name!r} is disabled; enable it first"
    shipped = arms[row.shipped_arm] if row.state == "shipped" else None
    if row.state in FINAL_STATES and (change.state, change.arm) != (row.state, shipped):
        return f"experiment {name!r} is {row.state}, which is final"
    return None


def switch_refusal(row: ExperimentRow, switch: Switch) -> str | None:
    name, arms = row.config.name, row.config.arms
    if switch.arm not in arms:
        return _no_such_arm(row, switch.arm)
    if row.state in FINAL_STATES:
        return f"experiment {name!r} is {row.state}, which is final"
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


def _no_such_arm(row: ExperimentRow, arm: str | None) -> str:
    arms = ", ".join(map(repr, row.config.arms))
    return f"experiment {row.config.name!r} has no arm {arm!r}; its arms are {arms}"


def _refusals(command: Command, table: PolicyTable) -> Iterator[str | None]:
    experiments, sources = table.experiments, table.sources.sources
    match command:
        case Apply():
            if len(experiments.keys() | {config.name for config in command.experiments}) > MAX_EXPERIMENTS:
                yield f"a deployment holds at most {MAX_EXPERIMENTS} experiments"
            yield from (
                config_refusal(experiments[c.name], c) for c in command.experiments if c.name in experiments
            )
            yield from _source_refusals(command, table.sources)
        case Change() | Switch():
            try:
                row = table.find(command.experiment)
                yield (
                    change_refusal(row, command)
                    if isinstance(command, Change)
                    else switch_refusal(row, command)
                )
            except ArmstreamError as error:
                yield str(error)
        case RemoveSource(source=name) if name not in sources:
            yield f"there is no source {name!r}{suggestion(name, sources)}"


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
