"""What the documents say the results must be, in plain Python, from the events that users sent.

It shares no logic with the engine. From the shard log it takes only what the documents leave to chance:
the order of records; the arrival of a row that no broker stamped, which it holds within bounds; and whether
route, whose table may lag, still copied a UUID's outcomes.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, groupby

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from stream_app.engine.log.records import (
    RESPELT,
    Delayed,
    Epochs,
    Exposures,
    Outage,
    Watermark,
    read_shard_record,
)
from tools.simulator.spellings import copies, folded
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
    changes: list = field(default_factory=list)  # to its windows: each one's position, kind and times
    is_in_two_arms: bool = False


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
    experiment: str | None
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
    in_two_arms: Counter = field(default_factory=Counter)
    # Of external units, by experiment, epoch, arm and metric: each one's propensity and reward.
    # With no metric, of all that entered.
    weighed: dict = field(default_factory=lambda: defaultdict(list))
    unmatched: int = 0
    rows: set = field(default_factory=set)  # each logged event's topic, partition, offset, kind and index
    copies: set = field(default_factory=set)  # the same, and a unit that got it
    # The experiments that began under the first rules, and whether each was there before route started.
    unfolded: dict = field(default_factory=dict)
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
        self.records = set()  # of the inputs, with the kind of event that was taken from each
        self.last_offsets = {}  # of outcomes, by input
        self.outages = []  # the start and end of each, but for the time before the very first start
        self.adopted = []  # each config, after its position

    def take(self, position, record):
        if isinstance(record, Watermark):
            self._advance(record)
            self.reports.append((position, dict(self.configs), self.watermark))
        elif isinstance(record, Epochs):
            for epoch in record.epochs:
                self._adopt(position, epoch, is_first_command=record.position == 0)
        elif isinstance(record, Delayed):
            for each in (each for each in self.unconfirmed if record.first <= each.position < record.stop):
                self.expected.cases["delayed again"] += any(kind == "delay" for _, kind, *_ in each.changes)
                each.changes.append((position, "delay", record.since_ms, record.until_ms))
        elif isinstance(record, Outage):
            since = max(record.since_ms or self.heard, self.declared_at, self.excused_until)
            self.excused_until = max(self.excused_until, record.until_ms)
            self.outages += [(since, record.until_ms)] if since else []
            for each in self.enrolled.values():
                each.changes.append((position, "outage", since, record.until_ms))
        else:
            if record.reports:
                self.reports.append((position, dict(self.configs), self.watermark))
                self.expected.cases["a block reported"] += 1
            for index, (event, unit, is_copy), entry, arrival in self._first_copies(record):
                self.heard = max(self.heard, arrival * record.reports)
                exact = entry is None or self.cluster.topics[record.inputs[0][0]].stamped_by_broker
                row = record.rows[index]
                own_mark = 0 if exact else self.marks[tuple(record.inputs[row["input"]])]
                ts = event.get("ts", max(int(row["arrival"]), own_mark))
                demand(shard_of(unit, len(self.cluster.shard_logs)) == self.shard, "wrong shard", unit)
                if isinstance(record, Exposures):
                    self._decide(position, index, event, unit, ts, arrival)
                else:
                    id_ = str(event["id"]) if "id" in event else None
                    value = Fraction(str(event.get("value", 1)))
                    timed = entry.by_http or record.rows["arrival"][index] < entry.stamp_ms
                    times = ts, arrival, position, exact, "ts" in event, timed
                    # A copy is not expected to find a unit.
                    sent = Sent(event["metric"], value, id_, *times, event.get("experiment"), matched=is_copy)
                    self.outcomes[unit].append(sent)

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

    def _adopt(self, position, epoch, is_first_command):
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
            self.adopted.append((position, self.configs[name]))
            if epoch.number == 0 and self.configs[name].rules == 1:
                self.expected.unfolded[name] = is_first_command
            self._check_weights(epoch, self.configs[name])
            self.expected.first_rules[name, epoch.number] = self.configs[name].rules == 1
            if self.configs[name].rules > 1:
                self.upgraded.setdefault(name, position)
            if epoch.state in ("stopped", "shipped"):
                self.ended[name] = position, self.watermark

    def _check_weights(self, epoch, config):
        if config.weights and epoch.state in ("running", "paused"):
            enabled = [weight * bool(n) for weight, n in zip(config.weights, epoch.tickets, strict=True)]
            for weight, tickets in zip(enabled, epoch.tickets, strict=True):
                demand(abs(weight / sum(enabled) - tickets / 10**9) < 1e-8, "not the weights", epoch, config)
            self.expected.cases[f"{config.policy} weights"] += 1

    def _unit_of(self, exposure):
        unit = str(exposure["unit"])
        is_unfolded = exposure["experiment"] in self.expected.unfolded
        self.expected.cases["UUID drawn as spelt" if is_unfolded else "UUID folded"] += folded(unit) != unit
        return unit if is_unfolded else folded(unit)

    def _events_of(self, block, indices, place, entry):
        """For these rows of one input record: the event, the unit that gets it, and whether it is a copy."""
        events, shards = entry.events[place[-1]], len(self.cluster.shard_logs)
        spelt = [(number, str(event["unit"])) for number, event in enumerate(events)]
        if isinstance(block, Exposures):
            ways = [[(number, self._unit_of(event), False) for number, event in enumerate(events)]]
        else:
            ways = [[(number, folded(unit), False) for number, unit in spelt]]
            if self.expected.unfolded:
                ways.append([(number, each, each != unit) for number, unit in spelt for each in copies(unit)])
        ways = [[each for each in way if shard_of(each[1], shards) == self.shard] for way in ways]
        units, flags = block.units, block.packed_flags or bytes(len(block.rows))
        logged = [(units[index].decode(), bool(flags[index] & RESPELT)) for index in indices]
        way = next((way for way in ways if [each[1:] for each in way] == logged), None)
        demand(way, "a record gave other rows", place, logged, ways)
        for number, unit, is_copy in way:
            self.expected.copies.add((*place, number, unit))
            if isinstance(block, Exposures) or unit == folded(unit):
                self.expected.rows.add((*place, number))
            self.expected.cases["later event of a record"] += number > 0
            self.expected.cases["outcome copied"] += is_copy
        return [(events[number], unit, is_copy) for number, unit, is_copy in way]

    def _are_spare(self, units):
        """Copies that no experiment needs. A zombie may send them at any time, if its table is another."""
        is_needed = any(
            is_first and name not in self.ended for name, is_first in self.expected.unfolded.items()
        )
        return not is_needed and all(unit != folded(unit) for unit in units)

    def _first_copies(self, block):
        """Each new row's index, its event as `_events_of` gives it, its input record and its arrival."""
        kind = "exposures" if isinstance(block, Exposures) else "outcomes"
        places = [(*block.inputs[row["input"]], int(row["offset"]), kind) for row in block.rows]
        for place, group in groupby(range(len(places)), places.__getitem__):
            indices, input_id, offset = list(group), place[:2], place[2]
            row = block.rows[indices[0]]
            arrival = max(int(row["arrival"]), self.marks[input_id], self.watermark)
            arrival = max(arrival, self.exposed) if kind == "exposures" else arrival
            if offset < 0:
                request = self.cluster.requests[block.reply_to]
                demand(request.sent_ms <= arrival <= request.landed_ms, "wrong arrival", arrival, request)
                demand(row["arrival"] == request.sent_ms, "wrong stamp", row, request)
                self.expected.cases["HTTP exposure"] += len(indices)
                for index, event in enumerate(request.events):
                    yield index, (event, self._unit_of(event), False), None, arrival
            elif place in self.records:
                self.expected.cases["repeated row"] += 1
            else:
                self.records.add(place)
                topic = self.cluster.topics[input_id[0]]
                entry = topic.partitions[input_id[1]][offset]
                demand(entry.events and entry.state == "committed", "a bad event was logged", entry)
                events = self._events_of(block, indices, place, entry)
                is_spare = kind == "outcomes" and self._are_spare([unit for _, unit, _ in events])
                if is_spare and offset < self.last_offsets.get(input_id, 0):
                    continue
                if kind == "outcomes":
                    self.last_offsets[input_id] = offset
                # Only a deleted topic stops holding the watermark. Otherwise a stamp that is not from the
                # future is never moved back, nor on past the moment when the record really came.
                if not (topic.deleted or is_spare) and entry.stamp_ms <= entry.appended_ms:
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
                for index, event in zip(indices, events, strict=True):
                    yield index, event, entry, arrival

    def _decide(self, position, index, event, unit, ts, arrival):
        id_, name = f"{self.shard}-{position}-{index}", event["experiment"]
        demand(name in self.current, "an exposure came before its experiment's first epoch", name)
        epoch, config, known = self.current[name], self.configs[name], self.enrolled.get((name, unit))
        shown = config.arms.index(event["arm"]) if config.is_external else None
        if name in self.ended or (epoch.state == "paused" and not known):
            reason, number, propensity = epoch.state, epoch.number, None
            arm = shown if config.is_external else epoch.shipped_arm if epoch.state == "shipped" else 0
            self.expected.cases["external and not counted"] += config.is_external
        elif known and not epoch.tickets[known.arm]:
            reason, number, propensity, arm = "disabled", epoch.number, None, 0
        else:
            reason = "sticky" if known else "new"
            if not known:
                arm = shown if config.is_external else draw(name, unit, epoch.tickets)
                propensity = event.get("propensity", epoch.tickets[arm] / 10**9)
                known = Enrolment(epoch.number, arm, propensity, ts, arrival, position, config, id_)
                self.enrolled[name, unit] = known
                if config.is_external:  # nobody waits for its decision
                    self._recall_outages(position, known)
                    self.expected.weighed[name, epoch.number, arm, None].append((propensity, 0))
                else:
                    self.unconfirmed.append(known)
                self.expected.entered[name, epoch.number, arm] += 1
                self.expected.arrivals[self.shard, name, epoch.number].append(arrival)
            elif config.is_external:
                self._return(position, known, shown, ts, arrival)
            arm, number, propensity = known.arm, known.epoch, known.propensity
        self.expected.cases[reason] += 1
        self.expected.decisions[id_] = {
            "id": id_,
            "experiment": name,
            "unit": str(event["unit"]),
            "arm": config.arms[arm],
            "propensity": propensity,
            "epoch": number,
            "reason": reason,
            "ts": ts,
        }

    def _recall_outages(self, position, enrolment):
        """They count for an external unit whether they were logged before its exposure or after."""
        enrolment.changes.append((position, "outages", *self.outages))
        window = Window(enrolment, enrolment.config.metrics[0])
        self.expected.cases["an outage was logged before its exposure"] += window.retried > 0

    def _return(self, position, enrolment, shown, ts, arrival):
        """Another system has shown a unit an arm once more."""
        expected, name = self.expected, enrolment.config.name
        if shown != enrolment.arm and not enrolment.is_in_two_arms:
            enrolment.is_in_two_arms = True
            expected.in_two_arms[name] += 1
            expected.cases["in two arms"] += 1
        windows = [Window(enrolment, metric) for metric in enrolment.config.metrics]
        earlier = {"ts": ts < windows[0].ts, "arrival": arrival < windows[0].arrival}
        if any(earlier.values()) and arrival < min(window.closes for window in windows):
            enrolment.changes.append((position, "exposure", ts, arrival))
            if earlier["arrival"]:
                self._recall_outages(position, enrolment)
            expected.arrivals[self.shard, name, enrolment.epoch].append(arrival)
            expected.cases.update(f"moved to an earlier {what}" for what, is_so in earlier.items() if is_so)
            expected.cases["several windows moved"] += len({window.length for window in windows}) > 1
        elif any(earlier.values()):
            expected.cases["too late to move a window"] += 1

    def close_windows(self):
        for (name, unit), enrolment in self.enrolled.items():
            end_position, end_watermark = self.ended.get(name, (FOREVER, FOREVER))
            for metric in enrolment.config.metrics:
                window = Window(enrolment, metric)
                cell = name, enrolment.epoch, enrolment.arm, metric.name
                sent = [
                    o for o in self.outcomes[unit] if o.metric == metric.name and o.position < end_position
                ]
                self.expected.cases["for another experiment"] += any(
                    o.experiment not in (None, name) for o in sent
                )
                sent = [o for o in sent if o.experiment in (None, name)]
                if not enrolment.config.is_external:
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
            expected.cases["skew allowed"] += fate == "counted" and sent.ts < window.ts
            expected.cases["counted for the experiment that it named"] += fate == "counted" and bool(
                sent.experiment
            )
        reward, capped = window.reward(outcomes)
        expected.closed[cell] += 1
        expected.sums[cell] += reward
        expected.squares[cell] += reward**2
        expected.capped[cell] += capped
        if window.enrolment.config.is_external:
            expected.weighed[cell].append((window.enrolment.propensity, reward))
        expected.cases["capped"] += capped
        expected.cases["a metric's own window"] += window.metric.window_ms is not None

    def _sight(self, cell, window, outcomes, end_position):
        """An outcome is seen at the first report after it, its exposure and the upgrade, and is judged by the
        window as it stands then, or after the last exposure that moved it."""
        expected, (name, _, arm, metric), enrolment = self.expected, cell, window.enrolment
        since, seen, total = max(enrolment.position, self.upgraded.get(name, FOREVER)), [], 0
        if self.upgraded.get(name, 0) > enrolment.position and window.closes <= self.watermark_at(since):
            return
        moved = max((at for at, kind, *_ in enrolment.changes if kind == "exposure"), default=0)
        for sent in outcomes:
            report = bisect_left(self.reports, max(since, sent.position), key=lambda report: report[0])
            if report == len(self.reports) or self.reports[report][0] > end_position:
                break
            position, configs, _ = self.reports[report]
            if position < moved:
                position, configs = moved, {each.name: each for at, each in self.adopted if at < moved}
                expected.cases["sighted again"] += 1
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
