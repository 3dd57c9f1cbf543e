"""Runs assign and learn over the logs again, and compares what they make with what was published."""

from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from itertools import islice

from stream_app.audit.blocks import checked_records, taking
from stream_app.audit.digest import Digest, Digester, log_name, savepoint_digest
from stream_app.audit.findings import Counts, Difference, Report, decoded, unbroken
from stream_app.audit.forgotten import Forgotten
from stream_app.audit.learning import LearningCheck
from stream_app.audit.logs import Entry, Logs, Meter, Progress, no_progress
from stream_app.audit.results import Results
from stream_app.audit.runs import CurrentRuns, current_runs
from stream_app.audit.shard_output import DecisionCheck, LoggedTallies, TallyCheck
from stream_app.audit.spool import Spool
from stream_app.audit.starting import first_rows, first_state
from stream_app.audit.tables import Tables
from stream_app.engine.assign.shard import Shard
from stream_app.engine.learn.status import status_of
from stream_app.engine.log.records import (
    NEVER_MS,
    Command,
    Epochs,
    Erasure,
    Exposures,
    Forget,
    Outcomes,
    Save,
    Tallies,
    read_tally_record,
)
from stream_app.engine.log.rows import ExperimentRow, pack_row, read_row


def replay(
    logs: Logs, expected: Digest | None = None, progress: Progress = no_progress, tables: Tables | None = None
) -> Report:
    """`tables` is given the rows of the archive's tables."""
    counts = Counts()
    try:
        with (
            closing(Spool(LoggedTallies)) as tallies,
            closing(LearningCheck(logs.extent, first_rows(logs), counts)) as learning,
        ):
            digester = Digester(logs.extent, expected)
            run = _Replay(logs, counts, digester, tallies, learning, progress, tables)
            run.run()
            rows = learning.finish().experiments
        if tables:
            tables.experiments = {name: run.as_published(name, rows[name]) for name in sorted(rows)}
        statuses = [status_of(rows[name]) for name in sorted(rows)]
        start = savepoint_digest(logs.extent)
        return Report(True, None, str(digester.finish()), counts, statuses, str(start) if start else None)
    except Difference as difference:
        return Report(False, str(difference))


class _Replay:
    """Takes one shard at a time, so it needs the memory of the largest and not of all."""

    def __init__(
        self,
        logs: Logs,
        counts: Counts,
        digester: Digester,
        tallies: Spool[LoggedTallies],
        learning: LearningCheck,
        progress: Progress,
        tables: Tables | None,
    ) -> None:
        self._logs, self._counts, self._digester = logs, counts, digester
        self._tallies, self._learning, self._tables = tallies, learning, tables
        self._meter = Meter(progress, logs.extent.records + len(logs.extent.tally_positions))
        self._forgotten = Forgotten(logs.extent.savepoint)
        self._last_published: dict[str, bytes] = {}
        self._runs: CurrentRuns = {}

    def as_published(self, name: str, recomputed: ExperimentRow) -> bytes:
        """Unless that row is behind. An older algorithm's statistics are only there."""
        data = self._last_published.get(name)
        return data if data and read_row(name, data).position >= recomputed.position else pack_row(recomputed)

    def run(self) -> None:
        logs, learning = self._logs, self._learning
        last_by_worker = self._sort_tallies()
        self._runs = current_runs(logs) if self._tables else {}
        failures = []
        for shard in range(logs.extent.shards):
            try:
                self._replay_shard(shard)
            except Difference as difference:
                failures.append((learning.newest_epochs[shard], shard, str(difference)))
                self._tables = None
        # One change spreads around the loop of shards, tallies and epochs. To name it and not an effect
        # of it, the epochs that a failed shard had already taken are checked first, and later ones never.
        end = min(failures)[0] + 1 if failures else logs.extent.tally_end
        entries = self._meter.counting(
            islice(logs.read("tally"), max(end - logs.extent.tally_positions.start, 0))
        )
        learning.run(entries, last_by_worker if logs.extent.atomic else -1)
        if failures:
            raise Difference(min(failures)[2])

    def _entries(self, index: int, entries: Iterable[Entry], positions: range) -> Iterator[Entry]:
        whole = unbroken(entries, positions, log_name(index))
        return self._meter.counting(self._digester.hashing(index, whole))

    def _sort_tallies(self) -> int:
        """Returns the position of the last record that is no command or `Save`, which others append."""
        extent, last_by_worker = self._logs.extent, -1
        furthest = [(-1, 0)] * extent.shards
        # Policy rows go first, before compaction can trade them for rows from beyond the extent.
        for entry in self._logs.read("policies"):
            self._learning.add_policy_row(entry)
            if self._tables:
                self._last_published[entry.label] = entry.data
        for entry in self._entries(0, self._logs.read("tally"), extent.tally_positions):
            record = decoded(entry.data, partial(read_tally_record, position=entry.position))
            if not isinstance(record, Command | Save):
                last_by_worker = entry.position
            if isinstance(record, Forget):
                self._forgotten.add(entry.position, record)
            if isinstance(record, Tallies):
                if not (0 <= record.shard < extent.shards and 0 <= record.position < NEVER_MS):
                    raise Difference(f"record {entry.position} of the tally log is from no shard's record")
                if record.position < extent.shard_positions(record.shard).start:
                    self._counts.tallies.unchecked += 1
                    continue
                place = record.position, record.part
                logged = LoggedTallies(entry.position, place <= furthest[record.shard], record)
                furthest[record.shard] = max(place, furthest[record.shard])
                self._tallies.add(record.position, logged, record.shard)
        return last_by_worker

    def _replay_shard(self, number: int) -> None:
        state = first_state(self._logs, number)
        self._learning.begin_shard(state[0])
        # With no tables to make, nothing needs a trace.
        with (
            closing(Results(state, self._tables, self._runs))
            if self._tables
            else nullcontext(Shard(*state)) as shard
        ):
            self._run_shard(number, shard)

    def _run_shard(self, number: int, shard: Results | Shard) -> None:
        logs, counts, extent = self._logs, self._counts, self._logs.extent
        decisions = DecisionCheck(logs, number, counts.decisions, self._forgotten)
        tallies = TallyCheck(self._tallies.read(number), extent.acknowledged[number], counts.tallies)
        end = max(extent.shard_ends[number], extent.acknowledged[number])
        entries = self._entries(
            number + 1, logs.read("shard", number), range(extent.shard_positions(number).start, end)
        )
        for position, record in checked_records(entries, number, extent.shards, self._forgotten):
            if isinstance(record, Epochs):
                self._learning.add_epochs(number, position, record)
            elif isinstance(record, Erasure):
                self._learning.add_erasure(number, position, record)
            if isinstance(shard, Results):
                output = shard.apply(position, record)
            else:
                with taking(position, number):
                    output = shard.apply(position, record)
            decisions.compare(position, output.decisions)
            tallies.compare(position, output.tallies)
            if isinstance(record, Outcomes):
                counts.outcomes += len(record.rows)
            elif isinstance(record, Exposures):
                counts.exposures += len(record.rows)
        decisions.finish()
        tallies.finish()
        if isinstance(shard, Results):
            shard.finish()
