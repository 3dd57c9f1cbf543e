"""The three stages in one thread. Each call is one transaction: its input and all that follows from it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

from stream_app.engine.assign.shard import Shard
from stream_app.engine.assign.stage import AssignStage
from stream_app.engine.learn import commands
from stream_app.engine.learn.stage import LearnStage
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Command, Outage, StoredDecisions
from stream_app.engine.pacing import Pacer
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.columns import exposure_columns, outcome_columns
from stream_app.engine.route.decoding import decode_exposures, decode_outcomes
from stream_app.engine.route.direct import Request, clock_watermark
from stream_app.engine.route.origins import Origins
from stream_app.engine.route.sending import to_shards
from stream_app.engine.writes import Round, Writes
from stream_app.errors import FormatError
from stream_app.model.events import refuse_any
from stream_app.runtime.embedded.store import Store

log = logging.getLogger(__name__)


class Pipeline:
    def __init__(self, store: Store) -> None:
        store.lock()
        self.store = store
        self._sound = False
        with self._transaction():
            self._run_learn()

    @property
    def watermarks_ms(self) -> list[int]:
        return list(self._assign.watermarks_ms().values())

    def shard(self, number: int) -> Shard:
        if not self._sound:
            with self._transaction():  # which loads it as the store has it
                pass
        return self._assign.shard(number)

    def assign(
        self, exposures: Sequence[bytes], now_ms: int, stamp_ms: int | None = None, pacer: Pacer | None = None
    ) -> list[bytes]:
        """Each exposure's decision, as JSON. `stamp_ms`, or else `now_ms`, stands in for a missing `ts`."""
        decoded = decode_exposures(exposures, self.table.experiments)
        refuse_any(decoded.problems)
        origins = Origins.direct(len(exposures), now_ms, stamp_ms)
        request = Request(exposure_columns(decoded, origins, self.store.shards), pacer=pacer)
        with self._transaction():
            self._carry_out(request.writes, request)
        return cast(list[bytes], request.decisions)

    def record(
        self, outcomes: Sequence[bytes], now_ms: int, stamp_ms: int | None = None, pacer: Pacer | None = None
    ) -> None:
        decoded = decode_outcomes(outcomes, self.table.experiments)
        refuse_any(decoded.problems)
        origins = Origins.direct(len(outcomes), now_ms, stamp_ms)
        request = Request(outcome_columns(decoded, origins, self.store.shards), pacer=pacer)
        with self._transaction():
            self._carry_out(request.writes)

    def excuse(self, outage: Outage) -> None:
        with self._transaction():
            self._carry_out(Writes([to_shards(range(self.store.shards), outage)]))

    def advance(self, now_ms: int, only: Sequence[int] | None = None) -> None:
        """Close the windows that are due, in all shards or `only` in these, and learn from them."""
        with self._transaction():
            self._carry_out(clock_watermark(self.store.shards, now_ms, only))
            self._run_learn(now_ms)
            while snapshot := self._assign.snapshot():
                self._carry_out(snapshot)

    def execute(self, command: Command) -> None:
        self.catch_up()
        commands.has_taken_effect(commands.submit(command, self.table, self._append_command), self.table)

    def catch_up(self) -> None:
        """Take in commands that other processes logged."""
        with self.store.transaction(write=False):
            behind = self.store.end("tally") > self._learn.position
        if behind or not self._sound:
            with self._transaction():
                self._run_learn()

    def _append_command(self, record: bytes) -> int:
        with self._transaction():
            position = self.store.append_to_tally_log(record)
            self._run_learn()
        return position

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        # If the commit fails, memory is ahead of the store, and the next call starts from the store.
        was_sound, self._sound = self._sound, False
        self._learned_rows: list[tuple[str, bytes]] = []
        with self.store.transaction():
            if not was_sound:
                self._load()
            yield
        self._sound = True
        for key, data in self._learned_rows:
            self.table.offer(key, data)

    def _load(self) -> None:
        store = self.store
        self.table = PolicyTable(store.policy_rows())
        self._learn, self._assign = LearnStage(store.shards, self.table), AssignStage()
        ends = {number: store.end("shard", number) for number in range(store.shards)}
        for number in self._assign.resume(ends):
            for reason in self._assign.load(number, store.snapshot_parts(number)):
                log.warning("%s; replaying the log instead", reason)
            for position, data in store.read("shard", number, self._assign.positions[number]):
                if not self._assign.offer(number, position, data):
                    raise FormatError(f"{store.path} is damaged: records were removed from shard {number}")
                self._assign.step().on_acknowledged()
        self._check_ends(ends)

    def _check_ends(self, ends: dict[int, int]) -> None:
        """A log that is shorter than its readers remember would have its next records taken for repeats."""
        store, checkpoint = self.store, self.table.checkpoint
        if store.end("shard", store.shards) or (self.table.experiments and not all(ends.values())):
            raise FormatError(f"{store.path} is damaged: it does not hold the logs of {store.shards} shards")
        if (
            store.end("tally") <= checkpoint.position
            or any(ends[number] <= position for number, (position, _) in checkpoint.counted_through.items())
            or ends != self._assign.positions
        ):
            raise FormatError(f"{store.path} is damaged: records were removed from the end of a log")

    def _run_learn(self, tick_at_ms: int | None = None) -> None:
        learn, store = self._learn, self.store
        while True:
            self._carry_out(learn.step(store.read("tally", start=learn.position), tick_at_ms))
            if store.end("tally") <= learn.position:
                return

    def _carry_out(self, writes: Writes, request: Request | None = None) -> None:
        for round_ in writes.rounds:
            self._write(round_, request)
        writes.on_acknowledged()
        while self._assign.has_work:
            self._carry_out(self._assign.step(), request)

    def _write(self, round_: Round, request: Request | None) -> None:
        store = self.store
        for shard, records in round_.shard_records.items():
            for position, data in enumerate(records, self._assign.positions[shard]):
                store.put("shard", shard, position, data)
                self._assign.offer(shard, position, data)
        for shard, blocks in round_.decisions.items():
            for decisions in blocks:
                lines = decisions.lines.tobytes()
                store.put("decisions", shard, decisions.position, pack(StoredDecisions(lines)))
                if request:
                    request.answer(decisions.block.reply_to, lines)
        for data in round_.tally_records:
            store.append_to_tally_log(data)
        if round_.policy_rows:
            store.put_policy_rows(round_.policy_rows)
            self._learned_rows += round_.policy_rows
        for shard, parts in round_.snapshot_parts.items():
            for key, part in parts:
                store.put_snapshot_part(shard, key, part)
