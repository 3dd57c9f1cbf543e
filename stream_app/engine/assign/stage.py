"""The assign stage: all of a worker's shards, in one step."""

from collections import deque
from collections.abc import Mapping

from stream_app.engine.assign.lengthening import earliest_unconfirmed_ms
from stream_app.engine.assign.shard import Shard
from stream_app.engine.assign.snapshots import DurableShard
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import MIN_DELAY_MS, Delayed
from stream_app.engine.writes import Round, Writes

# Past this, records are left in their log, to be read when there is room.
MAX_WAITING_BYTES = 16 * 1024 * 1024
# With payloads, decisions are far larger than their exposures. Past this, the rest waits for the next step.
MAX_DECISION_BYTES = 64 * 1024 * 1024


class AssignStage:
    def __init__(self) -> None:
        self.positions: dict[int, int] = {}  # by shard: of the next record that `offer` takes
        self._shards: dict[int, DurableShard] = {}
        self._published: dict[int, int] = {}
        self._waiting: deque[tuple[DurableShard, bytes]] = deque()
        self._waiting_bytes = 0
        self._ahead_of_output = False

    def resume(self, published: Mapping[int, int]) -> list[int]:
        """Own these shards, whose output is acknowledged before these positions. Returns those to `load`."""
        kept = {} if self._ahead_of_output else self._shards
        self._shards = {number: durable for number, durable in kept.items() if number in published}
        self.positions = {number: durable.position for number, durable in self._shards.items()}
        self._published, self._ahead_of_output = dict(published), False
        self._waiting, self._waiting_bytes = deque(), 0
        return [number for number in published if number not in self._shards]

    def load(self, number: int, snapshot_parts: Mapping[bytes, bytes]) -> list[str]:
        """Returns why snapshots were passed over."""
        durable = self._shards[number] = DurableShard(number, snapshot_parts)
        self.positions[number] = durable.position
        return durable.skipped

    @property
    def has_recovered(self) -> bool:
        return all(self.published(number) is not None for number in self._shards)

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    @property
    def has_room(self) -> bool:
        return self._waiting_bytes < MAX_WAITING_BYTES

    def shard(self, number: int) -> Shard:
        return self._shards[number].shard

    def published(self, number: int) -> int | None:
        """The position before which a shard's decisions are out. None until the shard has recovered."""
        durable = self._shards.get(number)
        return self._published[number] if durable and durable.position >= self._published[number] else None

    def ask_the_time(self) -> Writes:
        """A record that changes nothing, for a runtime whose clock is set by acknowledgements."""
        return Writes([Round(shard_records={n: [pack(Delayed(0, 0, 0, 0))] for n in list(self._shards)[:1]})])

    def watermarks_ms(self) -> dict[int, int]:
        return {number: durable.shard.header.watermark_ms for number, durable in self._shards.items()}

    def offer(self, number: int, position: int, data: bytes) -> bool:
        """Take a record that is in a shard's log, if it is the next one.

        It may have been read from there, or have just been acknowledged at this position.
        """
        if self.positions.get(number) != position:
            return False
        self.positions[number] += 1
        self._waiting.append((self._shards[number], data))
        self._waiting_bytes += len(data)
        return True

    def step(self, now_ms: int = 0) -> Writes:
        """Records whose output is already published are replayed in silence.

        Late decisions are announced before they are out, so that the outcomes which follow find their windows
        lengthened, and again if publishing them was slow. The time matters only for blocks that `may_lag`.
        """
        output, commits = Round(), {}
        self._ahead_of_output, decision_bytes = True, 0
        while self._waiting and decision_bytes < MAX_DECISION_BYTES:
            durable, data = self._waiting.popleft()
            self._waiting_bytes -= len(data)
            silent = durable.position < self._published[durable.number]
            made = durable.apply(data, silent=silent)
            if not silent:
                commits[durable.number] = durable.position
                output.tally_records += map(pack, made.tallies)
                if made.decisions:
                    output.decisions.setdefault(durable.number, []).append(made.decisions)
                    decision_bytes += len(made.decisions.lines)
        spans = {n: (blocks[0].position, commits[n]) for n, blocks in output.decisions.items()}
        # By shard: the time up to which its log accounts for the wait of every unit that is drawn here.
        accounted_ms = {n: earliest_unconfirmed_ms(self._shards[n].shard, spans[n][0]) for n in spans}

        def delays(until_ms: int) -> Round:
            late = [n for n, at_ms in accounted_ms.items() if until_ms - at_ms >= MIN_DELAY_MS]
            accounted_ms.update(dict.fromkeys(late, until_ms))
            return Round(shard_records={n: [pack(Delayed(*spans[n], now_ms, until_ms))] for n in late})

        def acknowledged() -> None:
            self._ahead_of_output = False
            self._published |= commits

        return Writes([delays(now_ms), output], {}, commits, acknowledged, last_round=delays)

    def snapshot(self) -> Writes | None:
        """One that is due, unless it would cover output that is not acknowledged. Ask for one at a time."""
        due = (durable for durable in self._shards.values() if durable.snapshot_is_due())
        return None if self._ahead_of_output else next((durable.snapshot() for durable in due), None)
