"""Runs learn over the tally log again, and compares its epochs and policy rows with the published ones."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from stream_app.audit.findings import UNUSABLE, Counts, Difference, decoded, quoted
from stream_app.audit.logs import Entry, Extent
from stream_app.audit.spool import Queue, Spool
from stream_app.audit.tolerance import first_mismatch
from stream_app.engine.learn.figures import figures_of
from stream_app.engine.learn.learning import Learn, Learned
from stream_app.engine.log.records import Epoch, Epochs, Erasure, read_tally_record
from stream_app.engine.log.rows import (
    CHECKPOINT_KEY,
    FRESH_PREFIX,
    RESTART_KEY,
    SAVEPOINT_KEY,
    Checkpoint,
    ExperimentRow,
    Figures,
    FreshRow,
    Row,
    read_row,
)
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import FormatError
from stream_app.model.published import POLICY_PREFIX, LivePolicy, Receipt
from stream_app.stats.learner import ALGORITHM_VERSION

# What follows from commands and tallies alone, under any algorithm.
COMMANDED_FIELDS = ("state", "shipped_arm", "segment_arms", "config")
COUNTED_FIELDS = (
    *COMMANDED_FIELDS,
    "created_ms",
    "is_deleted",
    "units_before",
    "units",
    "closed",
    "sums",
    "segment_cells",
    "shipped_segments",
    "capped",
    "late",
    "crossed",
    "overdue",
    "counted_through",
)
# The words of a refusal may change between releases.
RECEIPT_FIELDS = ("at_ms", "by", "who", "accepted")


class LoggedEpoch(msgspec.Struct, array_like=True):
    shard: int
    at: int  # in the shard's log
    algorithm: int
    epoch: Epoch

    def __str__(self) -> str:
        return f"{_name(self.epoch)} in record {self.at} of shard {self.shard}"


class LearningCheck:
    """Give it every policy row and epoch first, then `run` it."""

    def __init__(self, extent: Extent, first_rows: dict[str, bytes], counts: Counts) -> None:
        self._extent, self._counts, self._start = extent, counts, extent.tally_positions.start
        self._erasures: dict[int, list[tuple[int, int, Erasure]]] = defaultdict(list)
        self._epochs, self._rows = Spool(LoggedEpoch), Spool(Entry)
        self.newest_epochs = [-1] * extent.shards  # by shard, as positions of the tally log
        self._saved_at = {key: _row_of(key, data).position for key, data in first_rows.items()}
        self._newest_rows = dict(self._saved_at)
        self._saved_epochs: dict[int, dict[str, int]] = {}  # by shard and experiment: the last one's position
        self._saved_erasures: dict[int, int] = {}  # likewise by shard
        self._last_at = [-1] * extent.shards
        # Experiments that an older algorithm has run. Their epochs are facts that this one cannot remake.
        self._inherited = set(extent.savepoint.inherited if extent.savepoint else ())
        self._recomputed = dict(first_rows)
        self._recomputed_at: dict[str, int] = {}

    def close(self) -> None:
        self._epochs.close()
        self._rows.close()

    def add_policy_row(self, entry: Entry) -> None:
        row = _row_of(entry.label, entry.data)
        # Of the rows from before the savepoint, only those that it has can be checked.
        is_saved = row.position == self._saved_at.get(entry.label)
        if entry.label == SAVEPOINT_KEY or (self._start and row.position < self._start and not is_saved):
            return
        self._check_position(row.position, f"policy row {quoted(entry.label)}")
        if isinstance(row, ExperimentRow):
            _refuse_newer(row.algorithm, f"policy row {quoted(entry.label)}")
        self._newest_rows[entry.label] = max(row.position, self._newest_rows.get(entry.label, -1))
        self._rows.add(row.position, entry)

    def begin_shard(self, header: ShardHeader) -> None:
        names, self._saved_erasures[header.shard] = (
            (config.name for config in header.configs),
            header.erased_through,
        )
        self._saved_epochs[header.shard] = dict(zip(names, header.epoch_positions, strict=True))

    def add_epochs(self, shard: int, at: int, record: Epochs) -> None:
        what = f"record {at} of shard {shard}"
        if 0 <= record.position < self._start:
            # Only as a repeat, which the shard passes over.
            for epoch in record.epochs:
                if record.position > self._saved_epochs[shard].get(epoch.experiment, -1):
                    raise Difference(f"{what} has {_name(epoch)}, which the savepoint does not know")
            return
        self._check_position(record.position, what)
        _refuse_newer(record.algorithm, what)
        if record.algorithm < 1 or not record.epochs:
            raise Difference(f"{what} names no algorithm or holds no epoch")
        for epoch in record.epochs:
            self._epochs.add(record.position, LoggedEpoch(shard, at, record.algorithm, epoch))
        self.newest_epochs[shard] = max(self.newest_epochs[shard], record.position)

    def add_erasure(self, shard: int, at: int, record: Erasure) -> None:
        self._check_position(record.position, f"record {at} of shard {shard}")
        if self._saved_erasures[shard] < record.position < self._start:
            raise Difference(f"record {at} of shard {shard} has an erasure that the savepoint does not know")
        self._erasures[record.position].append((shard, at, record))

    def run(self, entries: Iterable[Entry], learned_through: int) -> None:
        """All output of the tally log's records up to `learned_through` must have been published."""
        # Rows are written only after their epochs are in every shard.
        epochs_through = max([learned_through, *self._newest_rows.values()])
        learn = Learn(PolicyTable(self._recomputed))
        epochs, rows = Queue(self._epochs.read()), Queue(self._rows.read())
        self._compare_rows(
            self._start - 1, rows.take_through(self._start - 1), Learned(rows=self._recomputed)
        )
        for entry in entries:
            position = entry.position
            try:
                learned = learn.apply(position, read_tally_record(entry.data, position))
            except UNUSABLE as error:
                raise Difference(f"learn cannot take record {position} of the tally log: {error}") from None
            # A live policy only restates its experiment's row, and older releases wrote none.
            learned.rows = {
                key: row for key, row in learned.rows.items() if not key.startswith(POLICY_PREFIX)
            }
            self._recomputed |= learned.rows
            for shard, at, erasure in self._erasures.pop(position, ()):
                if erasure != learned.erasures.get(shard):
                    raise Difference(f"record {at} of shard {shard} erases what no command asked for")
            self._compare_epochs(position, epochs.take_through(position), learned, epochs_through)
            self._compare_rows(position, rows.take_through(position), learned)
            for key in learned.rows:
                self._recomputed_at[key] = position
                self._require_row(key, position, learned_through)

    def finish(self) -> PolicyTable:
        """The recomputed policy table."""
        for key, position in self._recomputed_at.items():
            if self._newest_rows.get(key, -1) < position:
                self._counts.policy_rows.await_publication(_row_name(key, position))
        return PolicyTable(self._recomputed)

    def _check_position(self, position: int, what: str) -> None:
        if not 0 <= position < self._extent.tally_end:
            raise Difference(f"{what} was made from record {position} of the tally log, which is missing")

    def _compare_epochs(
        self, position: int, logged: list[LoggedEpoch], learned: Learned, through: int
    ) -> None:
        counts = self._counts.epochs
        made = {epoch.experiment: epoch for record in learned.epochs for epoch in record.epochs}
        copies: dict[str, list[LoggedEpoch]] = defaultdict(list)
        for each in logged:
            copies[each.epoch.experiment].append(each)
            if each.algorithm < ALGORITHM_VERSION:
                self._inherited.add(each.epoch.experiment)
        for name in [*made, *(name for name in copies if name not in made)]:
            if name in self._inherited:
                self._take_as_fact(copies[name], made.get(name))
                continue
            if name not in made:
                raise Difference(f"{copies[name][0]} does not follow from record {position} of the tally log")
            first_at = self._compare_copies(copies[name], made[name])
            counts.matched += bool(first_at)
            counts.repeats += len(copies[name]) - len(first_at)
            absent = [shard for shard in range(self._extent.shards) if shard not in first_at]
            for shard in absent:
                if position <= through or position < self.newest_epochs[shard]:
                    raise Difference(f"{_name(made[name])} is missing from shard {shard}")
            if absent:
                counts.await_publication(f"{_name(made[name])} in shard {absent[0]}")
        self._check_order(logged)

    def _compare_copies(self, copies: list[LoggedEpoch], made: Epoch) -> set[int]:
        """Returns the shards that have the epoch."""
        for copy in copies:
            if mismatch := first_mismatch(copy.epoch, made, Epoch.__struct_fields__):
                raise Difference(f"{copy} {mismatch}")
            if copy.epoch != copies[0].epoch:
                field = "tickets" if copy.epoch.tickets != copies[0].epoch.tickets else "segment_tickets"
                found = quoted(getattr(copy.epoch, field))
                raise Difference(f"{copy} has {field} {found}, unlike {copies[0]}")
        return {copy.shard for copy in copies}

    def _check_order(self, logged: list[LoggedEpoch]) -> None:
        """A shard takes an overtaken epoch for a repeat, and never draws by it."""
        firsts: dict[int, LoggedEpoch] = {}
        for each in logged:
            if each.epoch.experiment not in self._inherited:
                firsts.setdefault(each.shard, each)
        for shard, first in firsts.items():
            if first.at < self._last_at[shard]:
                raise Difference(f"{first} is out of order")
            self._last_at[shard] = first.at

    def _take_as_fact(self, copies: list[LoggedEpoch], made: Epoch | None) -> None:
        for copy in copies:
            name = copy.epoch.experiment
            if name not in self._recomputed:
                raise Difference(f"{copy} belongs to no experiment that the tally log creates")
            if made is None:
                row = PolicyTable({name: self._recomputed[name]}).stored_experiments()[name]
                made = row.current_epoch(None)
            if mismatch := first_mismatch(copy.epoch, made, COMMANDED_FIELDS):
                raise Difference(f"{copy} {mismatch}")
        self._counts.epochs.unchecked += bool(copies)

    def _compare_rows(self, position: int, published: list[Entry], learned: Learned) -> None:
        for entry in published:
            is_of_a_checkpoint = entry.label == RESTART_KEY or entry.label.startswith(FRESH_PREFIX)
            key = CHECKPOINT_KEY if is_of_a_checkpoint else entry.label.removeprefix(POLICY_PREFIX)
            if key not in learned.rows:
                raise Difference(f"{_row_name(entry.label, position)} does not follow from the log")
            if entry.data != learned.rows[key] and (
                mismatch := self._row_mismatch(
                    key, _row_of(entry.label, entry.data), _row_of(key, learned.rows[key])
                )
            ):
                raise Difference(f"{_row_name(entry.label, position)} {mismatch}")
        counted = [entry.label for entry in published if not entry.label.startswith(POLICY_PREFIX)]
        counts, keys = self._counts.policy_rows, set(counted)
        counts.matched += len(keys - self._inherited)
        counts.unchecked += len(keys & self._inherited)
        counts.repeats += len(counted) - len(keys)

    def _row_mismatch(self, key: str, found: Row, made: Row) -> str | None:
        if isinstance(found, Receipt):
            return first_mismatch(found, made, RECEIPT_FIELDS)
        if isinstance(found, LivePolicy) and isinstance(made, ExperimentRow):
            fields = ["state"] if key in self._inherited else found.__struct_fields__
            return first_mismatch(found, made.live_policy(), fields)
        if isinstance(found, FreshRow):
            return next(
                filter(None, map(self._figures_mismatch, found.figures, found.figures.values())), None
            )
        if isinstance(found, Checkpoint) and isinstance(made, Checkpoint):
            if found.is_ahead_of_rows and not self._extent.atomic:
                made = made.ahead_of_rows()
            # After a crash between rows and their checkpoint, learn starts with rows from further on.
            made.rows |= {
                name: at for name, at in found.rows.items() if made.position < at < self._extent.tally_end
            }
        if type(found) is not type(made):
            return "is of the wrong kind"
        return first_mismatch(
            found, made, COUNTED_FIELDS if key in self._inherited else made.__struct_fields__
        )

    def _figures_mismatch(self, name: str, found: Figures) -> str | None:
        row = _row_of(name, self._recomputed[name]) if name in self._recomputed else None
        if not isinstance(row, ExperimentRow):
            return f"has figures of {quoted(name)}, which is no experiment"
        fields = ["units"] if name in self._inherited else found.__struct_fields__
        mismatch = first_mismatch(found, figures_of(row), fields)
        return mismatch and f"{mismatch} for {quoted(name)}"

    def _require_row(self, key: str, position: int, learned_through: int) -> None:
        # On Kafka a zombie's older row may be all that compaction has left, but the key never goes.
        vouched_for = key not in self._newest_rows and position <= self._newest_rows.get(CHECKPOINT_KEY, -1)
        if self._extent.atomic:
            vouched_for = position <= max(learned_through, self._newest_rows.get(CHECKPOINT_KEY, -1))
        if vouched_for and self._newest_rows.get(key, -1) < position:
            raise Difference(f"{_row_name(key, position)} is missing, and there is no later one")


def _row_of(key: str, data: bytes) -> Row:
    return decoded(data, lambda row: read_row(key, row))


def _refuse_newer(algorithm: int, what: str) -> None:
    if algorithm > ALGORITHM_VERSION:
        raise FormatError(
            f"{what} was made by algorithm version {algorithm}, and this release has version "
            f"{ALGORITHM_VERSION}; upgrade armstream"
        )


def _name(epoch: Epoch) -> str:
    return f"epoch {epoch.number} of {quoted(epoch.experiment)}"


def _row_name(key: str, position: int) -> str:
    return f"policy row {quoted(key)} as of record {position} of the tally log"
