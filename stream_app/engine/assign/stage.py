"""The assign stage: all of a worker's shards, in one step."""

from collections import deque
from collections.abc import Mapping

from stream_app.engine.assign.snapshots import DurableShard
from stream_app.engine.log.codec import pack
from stream_app.engine.writes import Round, Writes

# Past this, records are left in their log, to be read when there is room.
MAX_WAITING_BYTES = 16 * 1024 * 1024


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
        return all(durable.position >= self._published[n] for n, durable in self._shards.items())

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    @property
    def has_room(self) -> bool:
        return self._waiting_bytes < MAX_WAITING_BYTES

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

    def step(self) -> Writes:
        """Records whose output is already published are replayed in silence."""
        output, commits = Round(), {}
        self._ahead_of_output, self._waiting_bytes = True, 0
        while self._waiting:
            durable, data = self._waiting.popleft()
            silent = durable.position < self._published[durable.number]
            made = durable.apply(data, silent=silent)
            if not silent:
                commits[durable.number] = durable.position
                output.tally_records += map(pack, made.tallies)
                if made.decisions:
                    output.decisions.setdefault(durable.number, []).append(made.decisions)
        return Writes([output], shard_commits=commits, on_acknowledged=self._acknowledged)

    def snapshot(self) -> Writes | None:
        """One that is due, unless it would cover output that is not acknowledged. Ask for one at a time."""
        due = (durable for durable in self._shards.values() if durable.snapshot_is_due())
        return None if self._ahead_of_output else next((durable.snapshot() for durable in due), None)

    def _acknowledged(self) -> None:
        self._ahead_of_output = False
