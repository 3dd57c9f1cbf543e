"""What the documents say the results must be, in plain Python, from the events that users sent.

It shares no logic with the engine. From the shard log it takes only what the documents leave to chance:
the order of records, and the arrival of a row that no broker stamped, which it holds within bounds.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from stream_app.engine.log.records import Delayed, Epochs, Exposures, Outage, Watermark, read_shard_record
from tools.simulator.window import Window

FOREVER = float("inf")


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
    position: int
    config: object  # as it was then
    decision: str
    hindrances: list = field(default_factory=list)  # each one's position, kind, start and end


@dataclass
class Sent:
    """An outcome."""

    metric: str
    value: Fraction
    id: str | None
    ts: int
    arrival: int
    position: int
    exact: bool  # a broker stamped it
    dated: bool
    timed_by_worker: bool
    matched: bool = False


@dataclass
class Expected:
    decisions: dict = field(default_factory=dict)  # by id
    epochs: dict = field(default_factory=dict)  # by experiment and number
    configs: dict = field(default_factory=dict)
    first_rules: dict = field(default_factory=dict)  # by experiment and epoch: whether it was under them
    # By experiment, epoch and arm; all but the first also by metric.
    entered: Counter = field(default_factory=Counter)
    closed: Counter = field(default_factory=Counter)
    sums: Counter = field(default_factory=Counter)
    squares: Counter = field(default_factory=Counter)
    capped: Counter = field(default_factory=Counter)
    sighted_sums: Counter = field(default_factory=Counter)
    sighted_squares: Counter = field(default_factory=Counter)
    counters: Counter = field(default_factory=Counter)  # by experiment, arm, metric and the counter's name
    arrivals: dict = field(default_factory=lambda: defaultdict(list))  # by shard, experiment and epoch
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
        self.exposed = 0  # the least mark of the inputs that have exposures
        self.current, self.configs = {}, {}  # by experiment
        self.ended = {}  # the position and the watermark at which an experiment became final
        self.upgraded = {}  # the position at which an experiment left the first rules
        self.reports = []  # at each report: its position, the configs and the time
        self.enrolled = {}  # by experiment and unit
        self.outcomes = defaultdict(list)  # by unit
        self.unconfirmed = []  # enrolments
        self.heard, self.excused_until = 0, 0

    def take(self, position, record):
        if isinstance(record, Watermark):
            self._advance(record)
            self.reports.append((position, dict(self.configs), self.watermark))
        elif isinstance(record, Epochs):
            for epoch in record.epochs:
                self._adopt(position, epoch)
        elif isinstance(record, Delayed):
            for each in (each for each in self.unconfirmed if record.first <= each.position < record.stop):
                self.expected.cases["delayed again"] += any(
                    kind == "delay" for _, kind, *_ in each.hindrances
                )
                each.hindrances.append((position, "delay", record.since_ms, record.until_ms))
        elif isinstance(record, Outage):
            since = max(record.since_ms or self.heard, self.declared_at, self.excused_until)
            self.excused_until = max(self.excused_until, record.until_ms)
            for each in self.enrolled.values():
                each.hindrances.append((position, "outage", since, record.until_ms))
        else:
            if record.reports:
                self.reports.append((position, dict(self.configs), self.watermark))
                self.expected.cases["a block reported"] += 1
            for index, event, entry, arrival in self._first_copies(record):
                self.heard = max(self.heard, arrival * record.reports)
                exact = entry is None or self.cluster.topics[record.inputs[0][0]].stamped_by_broker
                unit = str(event["unit"])
                ts = event.get("ts", int(record.rows["arrival"][index]) if exact else arrival)
                demand(shard_of(unit, len(self.cluster.shard_logs)) == self.shard, "wrong shard", unit)
                if isinstance(record, Exposures):
                    self._decide(position, index, event["experiment"], unit, ts, arrival)
                else:
                    id_ = str(event["id"]) if "id" in event else None
                    value = Fraction(str(event.get("value", 1)))
                    timed = entry.by_http or record.rows["arrival"][index] < entry.stamp_ms
                    self.outcomes[unit].append(
                        Sent(event["metric"], value, id_, ts, arrival, position, exact, "ts" in event, timed)
                    )

    def _advance(self, record):
        if record.at_ms >= self.declared_at:
            self.declared_at = record.at_ms
            self.declared = {topic.id: self.declared.get(topic.id, 0) for topic in record.topics}
        for topic in record.topics:
            if topic.id in self.declared:
                self.declared[topic.id] = max(self.declared[topic.id], topic.partitions)
            bits = [byte >> bit & 1 for byte in topic.up_to_date for bit in range(8)]
            current = [(number, record.at_ms) for number, bit in enumerate(bits) if bit]
            for number, mark in (*topic.marks_ms.items(), *current):
                self.marks[topic.id, number] = max(self.marks[topic.id, number], mark)
        least = min(self.marks[id_, n] for id_, count in self.declared.items() for n in range(count))
        self.unconfirmed = [each for each in self.unconfirmed if each.position >= record.published]
        held = min((each.arrival for each in self.unconfirmed), default=FOREVER)
        self.expected.cases["an unconfirmed block held the watermark"] += held < least
        self.watermark = max(self.watermark, min(least, held))
        others = (id_ for id_ in self.declared if self.cluster.topics[id_].name != "outcomes")
        self.exposed = max(
            self.exposed, min(self.marks[i, n] for i in others for n in range(self.declared[i]))
        )

    def _adopt(self, position, epoch):
        name = epoch.experiment
        first = self.expected.epochs.setdefault((name, epoch.number), epoch)
        demand(first == epoch, "an epoch was repeated with other contents", first, epoch)
        tickets = epoch.tickets
        demand(tickets[0] > 0 and min(tickets) >= 0 and sum(tickets) == 10**9, "bad propensities", epoch)
        last = self.current[name].number if name in self.current else -1
        demand(epoch.number <= last + 1, "a shard missed an epoch", epoch)
        if epoch.number > last:
            demand(name not in self.ended, "a final state was left", epoch)
            self.current[name] = epoch
            self.expected.configs[name] = self.configs[name] = epoch.config or self.configs[name]
            self.expected.first_rules[name, epoch.number] = self.configs[name].rules == 1
            if self.configs[name].rules > 1:
                self.upgraded.setdefault(name, position)
            if epoch.state in ("stopped", "shipped"):
                self.ended[name] = position, self.watermark

    def _first_copies(self, block):
        """Each new row's index, the event as it was sent, its input record and its arrival."""
        kind = "exposures" if isinstance(block, Exposures) else "outcomes"
        for index, row in enumerate(block.rows):
            input_id, offset = tuple(block.inputs[row["input"]]), int(row["offset"])
            name = *input_id, offset, kind, int(row["index"])
            arrival = max(int(row["arrival"]), self.marks[input_id], self.watermark)
            arrival = max(arrival, self.exposed) if kind == "exposures" else arrival
            if offset < 0:
                request = self.cluster.requests[block.reply_to]
                demand(request.sent_ms <= arrival <= request.landed_ms, "wrong arrival", arrival, request)
                demand(row["arrival"] == request.sent_ms, "wrong stamp", row, request)
                self.expected.cases["HTTP exposure"] += 1
                yield index, request.events[index], None, arrival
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
                demand(
                    not topic.stamped_by_broker or row["arrival"] == entry.stamp_ms, "wrong stamp", row, entry
                )
                if entry.stamp_ms != entry.appended_ms:
                    self.expected.cases[
                        "future stamp" if entry.stamp_ms > entry.appended_ms else "past stamp"
                    ] += 1
                self.expected.cases["later event of a record"] += name[-1] > 0
                yield index, entry.events[kind][name[-1]], entry, arrival

    def _decide(self, position, index, name, unit, ts, arrival):
        id_ = f"{self.shard}-{position}-{index}"
        demand(name in self.current, "an exposure came before its experiment's first epoch", name)
        epoch, config, known = self.current[name], self.configs[name], self.enrolled.get((name, unit))
        if name in self.ended or (epoch.state == "paused" and not known):
            reason, number, propensity = epoch.state, epoch.number, None
            arm = epoch.shipped_arm if epoch.state == "shipped" else 0
        elif known and not epoch.tickets[known.arm]:
            reason, number, propensity, arm = "disabled", epoch.number, None, 0
        else:
            reason = "sticky" if known else "new"
            if not known:
                arm = draw(name, unit, epoch.tickets)
                known = Enrolment(
                    epoch.number, arm, epoch.tickets[arm] / 10**9, ts, arrival, position, config, id_
                )
                self.enrolled[name, unit] = known
                self.unconfirmed.append(known)
                self.expected.entered[name, epoch.number, arm] += 1
                self.expected.arrivals[self.shard, name, epoch.number].append(arrival)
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
        for (name, unit), enrolment in self.enrolled.items():
            end_position, end_watermark = self.ended.get(name, (FOREVER, FOREVER))
            for metric in enrolment.config.metrics:
                window = Window(enrolment, metric)
                cell = name, enrolment.epoch, enrolment.arm, metric.name
                sent = [
                    o for o in self.outcomes[unit] if o.metric == metric.name and o.position < end_position
                ]
                self._check_delay(window)
                self._sight(cell, window, sent, end_position)
                if window.closes > end_watermark:
                    self.expected.cases["window dropped"] += 1
                else:
                    self._close(cell, window, sent)
        self.expected.unmatched += sum(not sent.matched for each in self.outcomes.values() for sent in each)

    def _check_delay(self, window):
        """Against the time at which the decision really came out, which the engine never sees."""
        enrolment = window.enrolment
        out_ms = self.cluster.decided_ms.get(enrolment.decision, 0)
        unexcused_ms = out_ms - enrolment.arrival - window.delay
        demand(unexcused_ms < 2_000, "a late decision cost a unit some of its window", enrolment, out_ms)

    def _close(self, cell, window, outcomes):
        expected, name = self.expected, cell[0]
        for sent, fate in zip(outcomes, window.fates(outcomes), strict=True):
            sent.matched |= fate != "waited too long"
            expected.late[name] += fate == "late"
            expected.outside_window[name] += fate in ("early", "after the window")
            expected.cases[fate] += 1
            expected.cases.update(filter(None, [window.excuse(sent, fate)]))
            expected.cases["skew allowed"] += fate == "counted" and sent.ts < window.enrolment.ts
        reward, capped = window.reward(outcomes)
        expected.closed[cell] += 1
        expected.sums[cell] += reward
        expected.squares[cell] += reward**2
        expected.capped[cell] += capped
        expected.cases["capped"] += capped
        expected.cases["a metric's own window"] += window.metric.window_ms is not None

    def _sight(self, cell, window, outcomes, end_position):
        """An outcome is seen at the first report after it, its exposure and the upgrade, and is judged by the
        window as it stands then."""
        expected, (name, _, arm, metric), enrolment = self.expected, cell, window.enrolment
        since, seen, total = max(enrolment.position, self.upgraded.get(name, FOREVER)), [], 0
        if self.upgraded.get(name, 0) > enrolment.position and window.closes <= self.watermark_at(since):
            return
        for sent in outcomes:
            report = bisect_left(self.reports, max(since, sent.position), key=lambda report: report[0])
            if report == len(self.reports) or self.reports[report][0] > end_position:
                break
            position, configs, _ = self.reports[report]
            then = Window(enrolment, window.metric, position)
            rivals = [
                (other, fate)
                for other, fate in zip(seen, then.fates(seen), strict=True)
                if sent.id is not None
                and other.id == sent.id
                and fate not in ("repeated id", "waited too long")
            ]
            seen.append(sent)
            fate = then.fates(seen)[-1]
            counter = then.counter(sent, fate, configs[name])
            total += then.worth(sent) * (fate == "counted")
            # A copy that takes another's place is counted only if its fate is another.
            for rival, its_fate in rivals if fate in ("counted", "early", "after the window") else ():
                total -= then.worth(rival) * (its_fate == "counted")
                counter = None if its_fate == fate else counter
            if counter:
                expected.counters[name, arm, metric, counter] += 1
                expected.cases[f"sighted as {counter}"] += 1
        reward = window.capped(total)
        expected.sighted_sums[cell] += reward
        expected.sighted_squares[cell] += reward**2
        expected.cases["sighted after an upgrade"] += bool(reward) and since > enrolment.position

    def watermark_at(self, position):
        return max((watermark for at, _, watermark in self.reports if at < position), default=0)
