"""What the documents say the results must be, in plain Python, from the events that users sent.

It shares no logic with the engine. From the shard log it takes only what the documents leave to chance:
the order of records, and the arrival of a row that no broker stamped, which it holds within bounds.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from stream_app.engine.log.records import Epochs, Exposures, Watermark, read_shard_record


class Violation(AssertionError):
    pass


def demand(condition, what, *details):
    if not condition:
        raise Violation(f"{what}: {', '.join(map(repr, details))}")


def shard_of(unit, shards):
    return (xxh3_128_intdigest(unit.encode()) >> 64) % shards


def draw(experiment, unit, tickets):
    ticket = xxh3_64_intdigest(unit.encode(), seed=xxh3_64_intdigest(experiment.encode())) % 10**9
    return next(arm for arm, bound in enumerate(accumulate(tickets)) if ticket < bound)


@dataclass
class Enrolment:
    epoch: int
    arm: int
    propensity: float
    ts: int
    arrival: int
    grace: int


@dataclass
class Sent:
    """An outcome."""

    metric: str
    value: Fraction
    id: str | None
    ts: int
    arrival: int
    position: int
    matched: bool = False


@dataclass
class Expected:
    decisions: dict = field(default_factory=dict)  # by id
    epochs: dict = field(default_factory=dict)  # by experiment and number
    configs: dict = field(default_factory=dict)
    # By experiment, epoch and arm; the last three also by metric.
    entered: Counter = field(default_factory=Counter)
    closed: Counter = field(default_factory=Counter)
    sums: Counter = field(default_factory=Counter)
    squares: Counter = field(default_factory=Counter)
    capped: Counter = field(default_factory=Counter)
    late: Counter = field(default_factory=Counter)
    outside_window: Counter = field(default_factory=Counter)
    unmatched: int = 0
    rows: set = field(
        default_factory=set
    )  # the topic, partition, offset, kind and index of each event that was logged
    cases: Counter = field(default_factory=Counter)  # which rules the run exercised


def expect(cluster):
    expected = Expected()
    for shard, log in enumerate(cluster.shard_logs):
        reading = _ShardReading(cluster, expected, shard)
        for position, data in enumerate(log):
            reading.take(position, read_shard_record(data, shard, position))
        reading.close_windows()
    return expected


class _ShardReading:
    def __init__(self, cluster, expected, shard):
        self.cluster, self.expected, self.shard = cluster, expected, shard
        self.watermark, self.declared_at, self.declared, self.marks = 0, 0, {}, defaultdict(int)
        self.current, self.configs = {}, {}  # by experiment
        self.ended = {}  # the position and the watermark at which an experiment became final
        self.enrolled = {}  # by experiment and unit
        self.outcomes = defaultdict(list)  # by unit

    def take(self, position, record):
        if isinstance(record, Watermark):
            self._advance(record)
        elif isinstance(record, Epochs):
            for epoch in record.epochs:
                self._adopt(position, epoch)
        else:
            for index, event, stamp, arrival in self._first_copies(record):
                unit, ts = str(event["unit"]), event.get("ts", stamp)
                demand(shard_of(unit, len(self.cluster.shard_logs)) == self.shard, "wrong shard", unit)
                if isinstance(record, Exposures):
                    self._decide(f"{self.shard}-{position}-{index}", event["experiment"], unit, ts, arrival)
                else:
                    id_ = str(event["id"]) if "id" in event else None
                    value = Fraction(str(event.get("value", 1)))
                    self.outcomes[unit].append(Sent(event["metric"], value, id_, ts, arrival, position))

    def _advance(self, record):
        if record.at_ms >= self.declared_at:
            self.declared_at = record.at_ms
            self.declared = {topic.id: self.declared.get(topic.id, 0) for topic in record.topics}
        for topic in record.topics:
            if topic.id in self.declared:
                self.declared[topic.id] = max(self.declared[topic.id], topic.partitions)
            for number, mark in topic.marks_ms.items():
                self.marks[topic.id, number] = max(self.marks[topic.id, number], mark)
        least = min(self.marks[id_, n] for id_, count in self.declared.items() for n in range(count))
        self.watermark = max(self.watermark, least)

    def _adopt(self, position, epoch):
        name = epoch.experiment
        first = self.expected.epochs.setdefault((name, epoch.number), epoch)
        demand(first == epoch, "an epoch was repeated with other contents", first, epoch)
        demand(min(epoch.tickets) >= 1 and sum(epoch.tickets) == 10**9, "bad propensities", epoch)
        last = self.current[name].number if name in self.current else -1
        demand(epoch.number <= last + 1, "a shard missed an epoch", epoch)
        if epoch.number > last:
            demand(name not in self.ended, "a final state was left", epoch)
            self.current[name] = epoch
            self.expected.configs[name] = self.configs[name] = epoch.config or self.configs[name]
            if epoch.state in ("stopped", "shipped"):
                self.ended[name] = position, self.watermark

    def _first_copies(self, block):
        """Each new row's index, the event as it was sent, its stamp and its arrival."""
        kind = "exposures" if isinstance(block, Exposures) else "outcomes"
        for index, row in enumerate(block.rows):
            input_id, offset = tuple(block.inputs[row["input"]]), int(row["offset"])
            name = *input_id, offset, kind, int(row["index"])
            arrival = max(int(row["arrival"]), self.marks[input_id], self.watermark)
            if offset < 0:
                request = self.cluster.requests[block.reply_to]
                demand(request.sent_ms <= arrival <= request.landed_ms, "wrong arrival", arrival, request)
                self.expected.cases["HTTP exposure"] += 1
                yield index, request.events[index], request.sent_ms, arrival
            elif name in self.expected.rows:
                self.expected.cases["repeated row"] += 1
            else:
                self.expected.rows.add(name)
                topic = self.cluster.topics[input_id[0]]
                entry = topic.partitions[input_id[1]][offset]
                demand(entry.events and entry.state == "committed", "a bad event was logged", entry)
                # Only a deleted topic stops holding the watermark. Otherwise a stamp that is not from the
                # future is never moved back, nor on past the moment when the record really came.
                if not topic.deleted and entry.stamp_ms <= entry.appended_ms:
                    came_ms = entry.appended_ms if topic.stamped_by_broker else entry.visible_ms
                    if topic.name == "tracks":  # it holds the watermark from the moment that it is a source
                        came_ms = max(came_ms, self.cluster.source_published_ms)
                    demand(entry.stamp_ms <= arrival <= came_ms, "wrong arrival", arrival, entry)
                if entry.stamp_ms != entry.appended_ms:
                    self.expected.cases[
                        "future stamp" if entry.stamp_ms > entry.appended_ms else "past stamp"
                    ] += 1
                self.expected.cases["later event of a record"] += name[-1] > 0
                yield index, entry.events[kind][name[-1]], entry.stamp_ms, arrival

    def _decide(self, id_, name, unit, ts, arrival):
        demand(name in self.current, "an exposure came before its experiment's first epoch", name)
        epoch, config, known = self.current[name], self.configs[name], self.enrolled.get((name, unit))
        if name in self.ended or (epoch.state == "paused" and not known):
            reason, number, propensity = epoch.state, epoch.number, None
            arm = epoch.shipped_arm if epoch.state == "shipped" else 0
        else:
            reason = "sticky" if known else "new"
            if not known:
                arm = draw(name, unit, epoch.tickets)
                known = Enrolment(epoch.number, arm, epoch.tickets[arm] / 10**9, ts, arrival, config.grace_ms)
                self.enrolled[name, unit] = known
                self.expected.entered[name, epoch.number, arm] += 1
            arm, number, propensity = known.arm, known.epoch, known.propensity
        self.expected.cases[reason] += 1
        self.expected.decisions[id_] = {
            "id": id_,
            "experiment": name,
            "unit": unit,
            "arm": config.arms[arm],
            "propensity": propensity,
            "epoch": number,
            "reason": reason,
            "ts": ts,
        }

    def close_windows(self):
        expected, forever = self.expected, float("inf")
        for (name, unit), enrolment in self.enrolled.items():
            config, cell = self.configs[name], (name, enrolment.epoch, enrolment.arm)
            end_position, end_watermark = self.ended.get(name, (forever, forever))
            if enrolment.arrival + config.window_ms + enrolment.grace > end_watermark:
                expected.cases["window dropped"] += 1
                continue
            expected.closed[cell] += 1
            for metric in config.metrics:
                sent = [
                    o for o in self.outcomes[unit] if o.metric == metric.name and o.position < end_position
                ]
                values = list(self._counted(config, enrolment, sent))
                total = sum(values) if metric.kind == "sum" else int(any(value > 0 for value in values))
                reward = min(max(total, Fraction(metric.range[0])), Fraction(metric.range[1]))
                expected.sums[*cell, metric.name] += reward
                expected.squares[*cell, metric.name] += reward**2
                expected.capped[*cell, metric.name] += reward != total
                expected.cases["capped"] += reward != total
        expected.unmatched += sum(not sent.matched for each in self.outcomes.values() for sent in each)

    def _counted(self, config, enrolment, outcomes):
        ids = set()
        for sent in sorted(outcomes, key=lambda sent: (sent.arrival, sent.ts, sent.value)):
            if sent.arrival < enrolment.arrival - enrolment.grace:
                case = "waited too long"
            elif sent.arrival >= enrolment.arrival + config.window_ms + enrolment.grace:
                case = "late"
                self.expected.late[config.name] += 1
            elif sent.id is not None and sent.id in ids:
                case = "repeated id"
            else:
                ids.add(sent.id)
                case = "counted" if 0 <= sent.ts - enrolment.ts < config.window_ms else "outside the window"
                self.expected.outside_window[config.name] += case != "counted"
            sent.matched |= case != "waited too long"
            self.expected.cases[case] += 1
            if case == "counted":
                yield sent.value
