"""A broker in memory, with the ways in which a real one repeats, delays and forgets."""

from dataclasses import dataclass, field

from stream_app.engine.log.records import InputTopic

START_MS = 1_767_225_600_000
# Every time is a multiple of this, so that events often fall exactly on a boundary.
GRAIN_MS = 50
RETRY_CHANCE = 0.05
STRAGGLER_CHANCE = 0.02


@dataclass(eq=False)
class Entry:
    value: bytes
    event: dict | None  # None if it is invalid
    stamp_ms: int
    appended_ms: int
    visible_ms: int = 0
    state: str = "committed"  # or "open" or "aborted"


@dataclass(eq=False)
class Topic:
    id: str
    kind: str
    stamped_by_broker: bool
    partitions: list[list[Entry]]
    deleted: bool = False

    def fetch(self, number, position, limit, now_ms):
        """Committed entries by offset, the next position and the high watermark."""
        entries = self.partitions[number]
        end = next((at for at, entry in enumerate(entries) if entry.visible_ms > now_ms), len(entries))
        fetched = {}
        for offset in range(position, min(end, position + limit)):
            if entries[offset].state == "open":
                break
            if entries[offset].state == "committed":
                fetched[offset] = entries[offset]
            position = offset + 1
        return fetched, position, end

    def declaration(self):
        return InputTopic(self.id, len(self.partitions), {})


@dataclass
class Request:
    """The exposures of one HTTP request that belong to one shard."""

    events: list[dict]
    sent_ms: int
    landed_ms: int | None = None


@dataclass
class Cluster:
    shard_logs: list[list[bytes]]
    snapshots: list[list[tuple[bytes, bytes | None]]]
    now_ms: int = START_MS
    inputs: dict[str, Topic] = field(default_factory=dict)  # the live topic of each kind
    topics: dict[str, Topic] = field(default_factory=dict)  # by id, deleted ones too
    tally_log: list[bytes] = field(default_factory=list)
    policies: list[tuple[str, bytes]] = field(default_factory=list)
    decisions: list[bytes] = field(default_factory=list)
    dead_letters: list[tuple[str, int, int, bytes]] = field(default_factory=list)
    requests: dict[bytes, Request] = field(default_factory=dict)
    committed: dict = field(default_factory=dict)  # positions, by source or by shard
    stragglers: list = field(default_factory=list)  # timed-out writes that may still land
    healthy: bool = False
    writes: int = 0

    def create_topic(self, kind, partitions, stamped_by_broker):
        if kind in self.inputs:
            self.inputs[kind].deleted = True
        topic = Topic(f"{kind}-{len(self.topics)}", kind, stamped_by_broker, [[] for _ in range(partitions)])
        self.inputs[kind] = self.topics[topic.id] = topic

    def write(self, rng, *queues):
        """Append to several logs, pausing before each write. Only the order within a log is kept."""
        waiting = [(log, list(records)) for log, records in queues if records]
        while waiting:
            yield
            log, records = rng.choice(waiting)
            count = rng.randint(1, len(records))
            batch, records[:] = records[:count], records[count:]
            log += batch
            self.writes += 1
            if not self.healthy and rng.random() < RETRY_CHANCE:
                log += batch
            if not self.healthy and rng.random() < STRAGGLER_CHANCE:
                self.stragglers.append((log, batch))
            waiting = [queue for queue in waiting if queue[1]]


def compacted(changelog):
    return {key: value for key, value in dict(changelog).items() if value is not None}
