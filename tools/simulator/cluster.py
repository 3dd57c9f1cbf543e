"""A broker in memory, with the ways in which a real one repeats, delays and forgets."""

import json
from collections import Counter
from dataclasses import dataclass, field

from stream_app.engine.log.rows import SOURCES_KEY
from stream_app.engine.policy_table import PolicyTable

START_MS = 1_767_225_600_000
# Every time is a multiple of this, so that events often fall exactly on a boundary.
GRAIN_MS = 50
DAY_MS = 86_400_000
RETRY_CHANCE = 0.05
STRAGGLER_CHANCE = 0.02


@dataclass(eq=False)
class Entry:
    value: bytes
    events: dict[str, list[dict]] | None  # what it has to give, by kind; None if it is invalid
    stamp_ms: int
    appended_ms: int
    visible_ms: int = 0
    state: str = "committed"  # or "open" or "aborted"
    by_http: bool = False
    runs: dict[str, int] = field(default_factory=dict)  # of the experiments that it names, when it was sent


@dataclass(eq=False)
class Topic:
    id: str
    name: str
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


@dataclass
class Asked:
    """The exposures of one HTTP request that belong to one shard."""

    events: list[dict]
    sent_ms: int
    landed_ms: int | None = None


@dataclass
class Cluster:
    shard_logs: list[list[bytes]]
    snapshots: list[list[tuple[bytes, bytes | None]]]
    now_ms: int = START_MS
    inputs: dict[str, Topic] = field(default_factory=dict)  # the live topic of each name
    topics: dict[str, Topic] = field(default_factory=dict)  # by id, deleted ones too
    tally_log: list[bytes] = field(default_factory=list)
    policies: list[tuple[str, bytes]] = field(default_factory=list)
    decisions: list[bytes] = field(default_factory=list)
    dead_letters: list[tuple[str, int, int, bytes]] = field(default_factory=list)
    requests: dict[bytes, Asked] = field(default_factory=dict)
    refused_requests: list[dict] = field(default_factory=list)  # their exposures
    committed: dict = field(default_factory=dict)  # positions, by input partition or by shard
    stragglers: list = field(default_factory=list)  # timed-out writes that may still land
    healthy: bool = False
    writes: int = 0
    cases: Counter = field(default_factory=Counter)  # the faults that were injected, and the paths taken
    assign_stages: dict = field(default_factory=dict)  # by worker
    pacers: dict = field(default_factory=dict)  # by worker
    decided_ms: dict = field(default_factory=dict)  # by decision: when it was first published
    source_published_ms: int | None = None
    _uncompacted: PolicyTable = field(default_factory=PolicyTable)
    misled_letters: set = field(default_factory=set)  # written while a zombie's row passed for the newest

    def create_topic(self, name, partitions, stamped_by_broker):
        if name in self.inputs:
            self.inputs[name].deleted = True
        topic = Topic(f"{name}-{len(self.topics)}", name, stamped_by_broker, [[] for _ in range(partitions)])
        self.inputs[name] = self.topics[topic.id] = topic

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
            for line in batch if log is self.decisions else ():
                self.decided_ms.setdefault(json.loads(line)["id"], self.now_ms)
            if self.source_published_ms is None and log is self.policies and SOURCES_KEY in dict(batch):
                self.source_published_ms = self.now_ms
            if not self.healthy and rng.random() < RETRY_CHANCE:
                log += batch
            self._hand_over(rng, log, batch)
            if not self.healthy and rng.random() < STRAGGLER_CHANCE:
                self.stragglers.append((log, batch))
            waiting = [queue for queue in waiting if queue[1]]

    def follow(self, table):
        """A new table reads a changelog that was just compacted."""
        rows = enumerate(self.policies[table.next_offset :], table.next_offset)
        if not table.next_offset:
            rows = sorted({key: (offset, (key, data)) for offset, (key, data) in rows}.values())
        for offset, row in rows:
            table.follow(offset, *row)
        return table

    def zombies_rows(self, table):
        """Of experiments. A new table has them after compaction, until learn writes the newer ones again."""
        whole = self._uncompacted
        for offset, row in enumerate(self.policies[whole.next_offset :], whole.next_offset):
            whole.follow(offset, *row)
        return {
            name: row
            for name in whole.experiments
            if (row := table.rows[name]).position < whole.rows[name].position
        }

    def _hand_over(self, rng, log, batch):
        """The writer may be in the worker that owns the shard."""
        for shard in (n for n, each in enumerate(self.shard_logs) if each is log and rng.random() < 0.5):
            for stage in self.assign_stages.values():
                for position, data in enumerate(batch, len(log) - len(batch)):
                    self.cases["handed over"] += stage.offer(shard, position, data)


def compacted(changelog):
    return {key: value for key, value in dict(changelog).items() if value is not None}
