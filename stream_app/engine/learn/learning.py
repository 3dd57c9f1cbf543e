"""Tallies and commands in, epochs and policy rows out. A pure function of the tally log.

Each row keeps its own place in the log, so learn can start from any mix of old and new rows.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from stream_app.engine.learn import commands
from stream_app.engine.learn.experiment import RunningExperiment
from stream_app.engine.learn.slices import Sliced, at_once
from stream_app.engine.log.codec import encode
from stream_app.engine.log.records import (
    NEVER_MS,
    Apply,
    Barrier,
    Change,
    Command,
    Delete,
    Epoch,
    Epochs,
    Erasure,
    Forget,
    RemoveSource,
    Restart,
    Save,
    Sightings,
    Switch,
    Tallies,
    Tally,
    TallyRecord,
    Upgrade,
)
from stream_app.engine.log.rows import (
    CHECKPOINT_KEY,
    RETENTION_KEY,
    SOURCES_KEY,
    Checkpoint,
    ExperimentRow,
    pack_row,
)
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import FormatError
from stream_app.model.config import RULES, ExperimentConfig, with_current_rules
from stream_app.model.published import POLICY_PREFIX, RECEIPT_PREFIX
from stream_app.model.reasons import FINAL_STATES
from stream_app.stats.learner import ALGORITHM_VERSION

MAX_EPOCHS_A_RECORD = 50
# An epoch may carry a large definition, or tickets for each segment.
MAX_EPOCH_BYTES_A_RECORD = 4_000_000
REMEMBERED_SAVES = 32


@dataclass(slots=True)
class Learned:
    epochs: list[Epochs] = field(default_factory=list)
    rows: dict[str, bytes] = field(default_factory=dict)
    # What follows the epochs: into every shard, and by shard.
    barrier: Barrier | None = None
    erasures: dict[int, Erasure] = field(default_factory=dict)


class Learn:
    def __init__(self, table: PolicyTable, saved_through: int = -1) -> None:
        """No row of the table is older than it was at `saved_through` of the tally log."""
        # Others read the table while this runs ahead of what is published, so it changes only copies.
        self._state = state = PolicyTable(
            {
                key: pack_row(table.rows[key])
                for key in (CHECKPOINT_KEY, SOURCES_KEY, RETENTION_KEY)
                if key in table.rows
            }
        )
        self._rows = table.stored_experiments()
        state.rows.update(self._rows)
        state.experiments = {name: row for name, row in self._rows.items() if not row.is_deleted}
        state.rows.update({key: row for key, row in table.rows.items() if key.startswith(RECEIPT_PREFIX)})
        self._checkpoint = state.checkpoint
        self._checkpoint.is_ahead_of_rows = False
        self._checkpoint.rows = {
            key: table.position_of(key)
            for key in (*self._rows, SOURCES_KEY, RETENTION_KEY)
            if key in table.rows
        }
        self._running: dict[str, RunningExperiment] = {}  # those that a record has concerned
        self._touched: dict[str, RunningExperiment] = {}
        self.position = max(table.complete_through, saved_through) + 1  # of the next record
        self.needs_tick = False
        # Experiments that call for a command, and the commands that are already on their way into the log.
        self._calling = {name for name, row in state.experiments.items() if _calls_for_a_command(row)}
        self._wake_ms = {
            name: row.wake_ms for name, row in state.experiments.items() if row.wake_ms < NEVER_MS
        }
        self._asked: set[tuple[str, str] | None] = set()

    def own_commands(self, at_ms: int) -> list[Command]:
        """Those that learn gives by itself. They take effect as any other does, once they are in the log."""
        found: dict[tuple[str, str] | None, Command] = {}
        for name in sorted(self._calling):
            experiment = self._experiment(name)
            if experiment.row.config.rules < RULES:
                found[None] = Upgrade(at_ms, RULES, by=commands.UPGRADE)
            for arm in experiment.row.tripped:
                found[name, experiment.row.config.arms[arm]] = experiment.guardrail_command(arm, at_ms)
            if experiment.row.due:
                found[name, ""] = experiment.due_command(at_ms)
        asked, self._asked = self._asked, set(found)
        return [command for key, command in found.items() if key not in asked]

    @property
    def wake_ms(self) -> int:
        """From when a tick has work even with no tally."""
        return min(self._wake_ms.values(), default=NEVER_MS)

    @property
    def has_own_commands(self) -> bool:
        return bool(self._calling)

    def apply(self, position: int, record: TallyRecord) -> Learned:
        return at_once(self.applying(position, record))

    def applying(self, position: int, record: TallyRecord) -> Sliced[Learned]:
        """A tick yields between experiments. A command does not, since someone waits for it."""
        if position != self.position:
            raise FormatError(
                f"the tally log has record {position} where record {self.position} should be; "
                "records were removed"
            )
        self.position += 1
        self.needs_tick = isinstance(record, Tallies)
        learned = Learned()
        if isinstance(record, Tallies):
            self._count(position, record)
            return learned
        if isinstance(record, Switch | Upgrade):
            self._asked.discard((record.experiment, record.arm) if isinstance(record, Switch) else None)
        elif isinstance(record, Change):
            self._asked.discard((record.experiment, ""))
        if isinstance(record, Command) and self._judge(position, record, learned):
            self._obey(position, record, learned)
        if isinstance(record, Save):
            self._save(position, record, learned)
        for _ in self._settle(position, record.at_ms, learned):
            if not isinstance(record, Command):
                yield
        return learned

    def _experiment(self, name: str) -> RunningExperiment:
        if name not in self._running:
            self._adopt(RunningExperiment(self._rows[name]))
        return self._running[name]

    def _adopt(self, experiment: RunningExperiment) -> RunningExperiment:
        name = experiment.row.config.name
        self._running[name] = experiment
        self._rows[name] = self._state.rows[name] = self._state.experiments[name] = experiment.row
        if experiment.row.is_deleted:
            del self._state.experiments[name]
        return experiment

    def _save(self, position: int, save: Save, learned: Learned) -> None:
        row, learned.barrier = self._state.retention, Barrier(position)
        if position > row.position:
            row.position, row.retention_ms = position, save.retention_ms
            row.saves = [*row.saves, (position, save.at_ms)][-REMEMBERED_SAVES:]
            learned.rows[RETENTION_KEY], self._checkpoint.rows[RETENTION_KEY] = pack_row(row), position

    def _count(self, position: int, record: Tallies) -> None:
        tallies, sightings = defaultdict[str, list[Tally]](list), defaultdict[str, list[Sightings]](list)
        for tally in record.tallies:
            tallies[tally.experiment].append(tally)
        for each in record.sightings:
            sightings[each.experiment].append(each)
        counters = record.late | record.outside_window | record.crossed | record.overdue
        for name in counters | tallies | sightings:
            if name not in self._rows:
                raise FormatError(
                    f"record {position} of the tally log counts for unknown experiment {name!r}"
                )
            experiment = self._experiment(name)
            if record.runs.get(name, 0) == experiment.row.config.run and _is_news(experiment.row, record):
                self._touched[name] = experiment
                experiment.row.late += record.late.get(name, 0)
                experiment.row.outside_window += record.outside_window.get(name, 0)
                experiment.row.crossed += record.crossed.get(name, 0)
                experiment.row.overdue += record.overdue.get(name, 0)
                experiment.count(tallies[name], sightings[name])
        if _is_news(self._checkpoint, record):
            self._checkpoint.unmatched += record.unmatched
            self._checkpoint.next_close_ms[record.shard] = record.next_close_ms

    def _judge(self, position: int, command: Command, learned: Learned) -> bool:
        if not command.has_receipt:
            return True
        # A stored receipt stands, since the rows that it was judged by may have moved on.
        receipt = self._state.receipt(position) or commands.receipt_for(position, command, self._state)
        learned.rows[f"{RECEIPT_PREFIX}{position}"] = pack_row(receipt)
        return receipt.accepted

    def _obey(self, position: int, command: Command, learned: Learned) -> None:
        row = self._state.sources
        sources, starts = dict(row.sources), row.starts
        match command:
            case Apply():
                command = commands.without_superseded(command, self._state)
                for config in command.experiments:
                    self._configure(position, config, command.at_ms)
                sources |= {source.name: source for source in command.sources}
                starts = command.starts | starts  # a topic that is being read goes on from where it is
            case Change() | Switch() if command.experiment in self._state.experiments:
                experiment = self._experiment(command.experiment)
                if position > experiment.row.position and (
                    experiment.change(command) if isinstance(command, Change) else experiment.switch(command)
                ):
                    self._touched[command.experiment] = experiment
            case Restart() | Delete() if position > self._rows[command.experiment].position:
                old, at_ms = self._experiment(command.experiment), command.at_ms
                new = (
                    old.next_run(old.row.config, at_ms)
                    if isinstance(command, Restart)
                    else old.deleted(at_ms)
                )
                self._touched[command.experiment] = self._adopt(new)
            case Upgrade():
                for _, held in sorted(self._state.experiments.items()):
                    self._configure(position, with_current_rules(held.config).as_written(), command.at_ms)
            case RemoveSource():
                sources.pop(command.source, None)
            case Forget():
                learned.erasures = {
                    shard: Erasure(position, command.at_ms, keys) for shard, keys in command.keys.items()
                }
        if position > row.position and sources != row.sources:
            for replaced in (old for name, old in row.sources.items() if sources.get(name) != old):
                row.superseded = commands.superseding(row.superseded, replaced)
            row.position, row.sources = position, sources
            row.starts = {
                source.topic: starts[source.topic] for source in sources.values() if source.topic in starts
            }
            late = (row.starts[topic] for topic, source in row.by_topic().items() if source.start == "latest")
            row.begun_late = sorted(
                {*row.begun_late, *(start.topic_id for start in late if any(start.offsets))}
            )
            learned.rows[SOURCES_KEY], self._checkpoint.rows[SOURCES_KEY] = pack_row(row), position

    def _configure(self, position: int, config: ExperimentConfig, at_ms: int) -> None:
        row = self._rows.get(config.name)
        if row is None:
            self._touched[config.name] = self._adopt(RunningExperiment.create(config, at_ms))
        elif position > row.position and row.is_deleted:
            self._touched[config.name] = self._adopt(self._experiment(config.name).next_run(config, at_ms))
        elif position > row.position and commands.as_it_would_be(row, config) != row.config.as_written():
            experiment = self._experiment(config.name)
            if experiment.reconfigure(config, at_ms):
                self._touched[config.name] = experiment

    def _settle(self, position: int, at_ms: int, learned: Learned) -> Sliced[None]:
        epochs = []
        for name in sorted(name for name, wake_ms in self._wake_ms.items() if wake_ms <= at_ms):
            if position > self._rows[name].position:
                self._touched[name] = self._experiment(name)
        for number, (name, experiment) in enumerate(self._touched.items()):
            if number:
                yield
            if epoch := experiment.settle(position, at_ms):
                epochs.append(epoch)
                learned.rows[POLICY_PREFIX + name] = pack_row(experiment.row.live_policy())
            learned.rows[name], self._checkpoint.rows[name] = experiment.put_away(), position
            self._wake_ms[name] = experiment.row.wake_ms
            if experiment.row.wake_ms == NEVER_MS:
                del self._wake_ms[name]
            (self._calling.add if _calls_for_a_command(experiment.row) else self._calling.discard)(name)
        self._touched = {}
        learned.epochs = [Epochs(position, ALGORITHM_VERSION, some) for some in _in_records(epochs)]
        if position > self._checkpoint.position:
            self._checkpoint.position, self._checkpoint.rows = (
                position,
                dict(sorted(self._checkpoint.rows.items())),
            )
            learned.rows[CHECKPOINT_KEY] = pack_row(self._checkpoint)


def _in_records(epochs: list[Epoch]) -> list[list[Epoch]]:
    largest = max(map(len, map(encode, epochs)), default=1)
    step = min(MAX_EPOCHS_A_RECORD, MAX_EPOCH_BYTES_A_RECORD // largest)
    return [epochs[start : start + step] for start in range(0, len(epochs), step)]


def _calls_for_a_command(row: ExperimentRow) -> bool:
    return row.state not in FINAL_STATES and (row.config.rules < RULES or bool(row.tripped or row.due))


def _is_news(row: ExperimentRow | Checkpoint, record: Tallies) -> bool:
    place = record.position, record.part
    if place <= row.counted_through.get(record.shard, (-1, 0)):
        return False
    row.counted_through[record.shard] = place
    return True
