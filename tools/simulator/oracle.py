"""What the documents say the results must be, in plain Python, from the events that users sent.

It shares no logic with the engine. From the shard log it takes only what the documents leave to chance:
the order of records; the arrival of a row that no broker stamped, which it holds within bounds; and whether
route, whose table may lag, still copied a UUID's outcomes, refused a deleted experiment's exposure, or went
by an earlier definition's attributes.

Results are by *run*: an experiment's name and how often it has begun afresh.
"""

import json
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, groupby
from math import isnan

from xxhash import xxh3_128_intdigest

from stream_app.engine.log.records import (
    EXCLUDED,
    RESPELT,
    Delayed,
    Epochs,
    Exposures,
    Outage,
    Watermark,
    read_shard_record,
)
from tools.simulator.attributes import WILD, covariates_of, segment_of, segments_of
from tools.simulator.spellings import copies, folded
from tools.simulator.window import Window
from tools.support.points import left_out_by, ticket

FOREVER = float("inf")


class Violation(AssertionError):
    pass


def demand(condition, what, *details):
    if not condition:
        raise Violation(f"{what}: {', '.join(map(repr, details))}")


def shard_of(unit, shards):
    return (xxh3_128_intdigest(unit.encode()) >> 64) % shards


def draw(experiment, unit, tickets, run=0):
    own = ticket(experiment, unit, run)
    return next(arm for arm, bound in enumerate(accumulate(tickets)) if own < bound)


def tickets_of(epoch, segment):
    return epoch.segment_tickets[segment] if epoch.segment_tickets else epoch.tickets


def run_of(config):
    return config.name, config.run


def has_excluded_attribute(exposure, config):
    return any(
        str(item).lower() in config.exclude.get(name, ())
        for name, value in exposure.get("attributes", {}).items()
        for item in (value if isinstance(value, list) else [value])
    )


@dataclass
class Declared:
    """What an experiment takes from an exposure's attributes."""

    is_excluded: bool
    segment: int
    covariates: dict  # by metric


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
    declared: Declared
    changes: list = field(default_factory=list)  # to its windows: each one's position, kind and times
    is_in_two_arms: bool = False
    gained: list = field(default_factory=list)  # the lengths of each window in which nothing will count

    def windows(self):
        own = [Window(self, metric) for metric in self.config.metrics]
        return own + [Window(self, None, lengths=lengths) for lengths in self.gained]

    def gain(self, position, config, watermark):
        """An appended metric's length of window is one more for each unit that is still open."""
        windows = self.windows()
        longest = max(windows, key=lambda window: window.length)
        for length in config.windows().keys() - {window.length for window in windows}:
            if longest.closes > watermark:
                self.gained.append(longest.lengths | {position: length})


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
class Counts:
    """By run, epoch and arm; all but the first two also by metric."""

    entered: Counter = field(default_factory=Counter)
    unreported: Counter = field(default_factory=Counter)  # of those, since a shard's last report of a run
    closed: Counter = field(default_factory=Counter)
    sums: Counter = field(default_factory=Counter)
    squares: Counter = field(default_factory=Counter)
    capped: Counter = field(default_factory=Counter)
    sighted_sums: Counter = field(default_factory=Counter)
    sighted_squares: Counter = field(default_factory=Counter)
    # Of external units: each one's propensity and reward. With no metric, of all that entered.
    weighed: dict = field(default_factory=lambda: defaultdict(list))


@dataclass
class Expected(Counts):
    decisions: dict = field(default_factory=dict)  # by id
    enrolments: dict = field(default_factory=dict)  # by their decisions' ids
    epochs: dict = field(default_factory=dict)  # by experiment and number
    designs: dict = field(default_factory=dict)  # the same: the config that held in each
    configs: dict = field(default_factory=dict)  # by run: the last one
    by_segment: dict = field(default_factory=lambda: defaultdict(Counts))  # of the runs that have any
    # By run, epoch, arm, segment and the name of some sums for a covariate or a ratio: each unit's terms.
    terms: dict = field(default_factory=lambda: defaultdict(list))
    with_wild_values: set = field(default_factory=set)  # of those keys
    counters: Counter = field(default_factory=Counter)  # by run, arm, metric and the counter's name
    arrivals: dict = field(default_factory=lambda: defaultdict(list))  # by shard, run and epoch
    late: Counter = field(default_factory=Counter)
    outside_window: Counter = field(default_factory=Counter)
    in_two_arms: Counter = field(default_factory=Counter)
    unmatched: int = 0
    rows: set = field(default_factory=set)  # each logged event's topic, partition, offset, kind and index
    copies: set = field(default_factory=set)  # the same, and a unit that got it
    # The experiments that began under the first rules, and whether each was there before route started.
    unfolded: dict = field(default_factory=dict)
    cases: Counter = field(default_factory=Counter)  # which rules the run exercised

    def counting(self, enrolment):
        own = [self.by_segment[enrolment.declared.segment]] if enrolment.config.segments else []
        return [self, *own]


def may_be_refused(entry, deleted):
    """Whether its experiment was deleted when it was sent, or has been since."""
    return any(deleted.get(name, -1) >= run for name, run in entry.runs.items())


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
        self.ended = {}  # the position and the watermark at which a run ended or was set aside
        self.deleted = {}  # by experiment: the run that its last deletion took
        self.upgraded = {}  # the position at which a run left the first rules
        self.reports = []  # at each report: its position, the configs and the time
        self.enrolled = {}  # by run and unit
        self.outcomes = defaultdict(list)  # by unit
        self.unconfirmed = []  # enrolments
        self.heard, self.excused_until = 0, 0
        self.records = set()  # of the inputs, with the kind of event that was taken from each
        self.last_offsets = {}  # by input and kind of event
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
                    self._decide(
                        position, index, event, unit, (ts, arrival), self._declared(event, record, index)
                    )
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
        for tickets in (epoch.tickets, *epoch.segment_tickets):
            demand(tickets[0] > 0 and min(tickets) >= 0 and sum(tickets) == 10**9, "bad propensities", epoch)
            demand([*map(bool, tickets)] == [*map(bool, epoch.tickets)], "a segment has other arms", epoch)
        last = self.current[name].number if name in self.current else -1
        demand(epoch.number <= last + 1, "a shard missed an epoch", epoch)
        if epoch.number <= last:
            return
        old, config = self.configs.get(name), epoch.config or self.configs[name]
        run, personal = run_of(config), len(segments_of(config)) * config.personalise
        demand(len(epoch.segment_tickets) == personal, "segments' tickets are misplaced", epoch)
        if old and old.run != config.run:
            self._set_aside(position, old)
            if epoch.state == "stopped":
                self.deleted[name] = config.run
        elif old and old.windows().keys() != config.windows().keys():
            for enrolment in self._enrolments_of(run):
                enrolment.gain(position, config, self.watermark)
        is_final = epoch.state in ("stopped", "shipped")
        demand(is_final or run not in self.ended, "a final state was left", epoch)
        self.current[name] = epoch
        self.expected.designs[name, epoch.number] = self.configs[name] = config
        self.expected.configs[run] = config
        self.adopted.append((position, config))
        if epoch.number == 0 and config.rules == 1:
            self.expected.unfolded[name] = is_first_command
        self._check_weights(epoch, config)
        if config.rules > 1:
            self.upgraded.setdefault(run, position)
        if is_final:
            self.ended.setdefault(run, (position, self.watermark))

    def _enrolments_of(self, run):
        return [enrolment for (own, _), enrolment in self.enrolled.items() if own == run]

    def _set_aside(self, position, config):
        run, reported = run_of(config), self.reports[-1][0] if self.reports else -1
        for each in self._enrolments_of(run) if run not in self.ended else ():
            for counts in self.expected.counting(each):
                counts.unreported[run, each.epoch, each.arm] += each.position > reported
        self.ended.setdefault(run, (position, self.watermark))

    def _declared(self, exposure, block, index):
        """A row must hold what one definition reads, the latest that route knew, and nothing else."""
        name = exposure["experiment"]
        demand(name in self.current, "an exposure came before its experiment's first epoch", name)
        is_excluded = bool(block.packed_flags and block.flags[index] & EXCLUDED)
        from_last = block.packed_segments[index] if block.packed_segments else 0
        numbers = block.covariates[index].tolist() if block.packed_covariates else []
        logged = {column: number for column, number in enumerate(numbers) if not isnan(number)}
        readings = [
            (
                has_excluded_attribute(exposure, config),
                len(segments_of(config)) - 1 - segment_of(exposure, config),
                {n: each for n, each in enumerate(covariates_of(exposure, config)) if each is not None},
            )
            for _, config in self.adopted
            if config.name == name
        ]
        found = is_excluded, from_last, logged
        demand(found in readings, "attributes were read by no definition", exposure, found)
        config = self.configs[name]
        metrics = (metric.name for metric in config.metrics if metric.name in config.covariates)
        covariates = {metric: logged[column] for column, metric in enumerate(metrics) if column in logged}
        return Declared(is_excluded, max(len(segments_of(config)) - 1 - from_last, 0), covariates)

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
            is_first and (name, 0) not in self.ended for name, is_first in self.expected.unfolded.items()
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
                # Another route may have passed over the record, and gone on.
                is_optional = is_spare or may_be_refused(entry, self.deleted)
                if is_optional and offset < self.last_offsets.get((input_id, kind), 0):
                    continue
                self.last_offsets[input_id, kind] = offset
                # Only a deleted topic stops holding the watermark. Otherwise a stamp that is not from the
                # future is never moved back, nor on past the moment when the record really came.
                if not (topic.deleted or is_optional) and entry.stamp_ms <= entry.appended_ms:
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

    def _decide(self, position, index, event, unit, times, declared):
        id_, name = f"{self.shard}-{position}-{index}", event["experiment"]
        epoch, config = self.current[name], self.configs[name]
        known, number, propensity = self.enrolled.get((run_of(config), unit)), epoch.number, None
        reason, arm = self._answer(event, unit, known, declared)
        if reason == "new":
            propensity = event.get("propensity", tickets_of(epoch, declared.segment)[arm] / 10**9)
            known = Enrolment(number, arm, propensity, *times, position, config, id_, declared)
            self._enrol(unit, known)
        elif reason == "sticky":
            if config.is_external:
                self._return(position, known, config.arms.index(event["arm"]), *times)
            number, propensity = known.epoch, known.propensity
            self.expected.cases["came back in another segment"] += declared.segment != known.declared.segment
        self.expected.cases[reason] += 1
        self.expected.cases["external and not counted"] += config.is_external and propensity is None
        self.expected.decisions[id_] = {
            "id": id_,
            "experiment": name,
            "unit": str(event["unit"]),
            "arm": config.arms[arm],
            "propensity": propensity,
            "epoch": number,
            "reason": reason,
            "ts": times[0],
        }
        if config.arms[arm] in config.payloads:
            self.expected.decisions[id_]["payload"] = json.loads(config.payloads[config.arms[arm]])
            self.expected.cases["payload"] += 1

    def _answer(self, event, unit, known, declared):
        """Its reason and its arm."""
        name, cases = event["experiment"], self.expected.cases
        epoch, config = self.current[name], self.configs[name]
        if event.get("arm") not in (config.arms if config.is_external else [None]):
            demand(name in self.deleted, "an exposure does not fit its experiment", event)
            cases["routed for a deleted experiment"] += 1
            return "stopped", 0
        shown = config.arms.index(event["arm"]) if config.is_external else None
        shipped = epoch.segment_arms[declared.segment] if epoch.segment_arms else epoch.shipped_arm
        uncounted = shipped if shown is None else shown
        cases["shipped its segment's arm"] += not known and uncounted == shipped != epoch.shipped_arm
        if epoch.state in ("stopped", "shipped"):
            return epoch.state, uncounted
        if epoch.state == "shipping":
            is_open = bool(known) and any(window.closes > self.watermark for window in known.windows())
            cases["kept its arm while shipping" if is_open else "shipped once it had closed"] += bool(known)
            if not is_open:
                return "shipped", uncounted
        else:
            for arm in (config.arms.index(a) for own, a in config.overrides.items() if unit in copies(own)):
                cases["override of a disabled arm"] += not epoch.tickets[arm]
                return ("override", arm) if epoch.tickets[arm] else ("disabled", 0)
        if known:
            return ("sticky", known.arm) if epoch.tickets[known.arm] else ("disabled", 0)
        if epoch.state == "paused":
            return "paused", uncounted
        layer = (config.layer.name, config.layer.range) if config.layer else ()
        if (
            setting := "attribute"
            if declared.is_excluded
            else left_out_by(name, unit, config.traffic, *layer)
        ):
            cases[f"excluded by {setting}"] += 1
            return "excluded", uncounted
        if shown is not None:
            return "new", shown
        arm = draw(name, unit, tickets_of(epoch, declared.segment), config.run)
        cases["its segment's tickets decided"] += arm != draw(name, unit, epoch.tickets, config.run)
        return "new", arm

    def _enrol(self, unit, enrolment):
        expected, config = self.expected, enrolment.config
        run, cell = run_of(config), (run_of(config), enrolment.epoch, enrolment.arm)
        self.enrolled[run, unit] = expected.enrolments[enrolment.decision] = enrolment
        if config.is_external:  # nobody waits for its decision
            self._recall_outages(enrolment.position, enrolment)
        else:
            self.unconfirmed.append(enrolment)
        for counts in expected.counting(enrolment):
            counts.entered[cell] += 1
            if config.is_external:
                counts.weighed[*cell, None].append((enrolment.propensity, 0))
        expected.arrivals[self.shard, run, enrolment.epoch].append(enrolment.arrival)
        expected.cases["drawn in a later run"] += config.run > 0
        expected.cases["drawn into an appended arm"] += 0 < config.first_arms <= enrolment.arm
        expected.cases["personalised among appended arms"] += config.personalise and config.first_arms > 0
        expected.cases["segmented with an appended metric"] += bool(config.segments and config.first_epochs)
        expected.cases["external in a segment"] += bool(config.segments) and config.is_external

    def _recall_outages(self, position, enrolment):
        """They count for an external unit whether they were logged before its exposure or after."""
        enrolment.changes.append((position, "outages", *self.outages))
        window = Window(enrolment, enrolment.config.metrics[0])
        self.expected.cases["an outage was logged before its exposure"] += window.retried > 0

    def _return(self, position, enrolment, shown, ts, arrival):
        """Another system has shown a unit an arm once more."""
        expected, run = self.expected, run_of(enrolment.config)
        if shown != enrolment.arm and not enrolment.is_in_two_arms:
            enrolment.is_in_two_arms = True
            expected.in_two_arms[run] += 1
            expected.cases["in two arms"] += 1
        windows = enrolment.windows()
        earlier = {"ts": ts < windows[0].ts, "arrival": arrival < windows[0].arrival}
        if any(earlier.values()) and arrival < min(window.closes for window in windows):
            enrolment.changes.append((position, "exposure", ts, arrival))
            if earlier["arrival"]:
                self._recall_outages(position, enrolment)
            expected.arrivals[self.shard, run, enrolment.epoch].append(arrival)
            expected.cases.update(f"moved to an earlier {what}" for what, is_so in earlier.items() if is_so)
            expected.cases["several windows moved"] += len({window.length for window in windows}) > 1
        elif any(earlier.values()):
            expected.cases["too late to move a window"] += 1

    def close_windows(self):
        for (run, unit), enrolment in self.enrolled.items():
            name, (end_position, end_watermark) = run[0], self.ended.get(run, (FOREVER, FOREVER))
            self.expected.cases["open when a length of window was appended"] += bool(enrolment.gained)
            closed = {}  # by metric id: its window and reward
            for id_, metric in enumerate(enrolment.config.metrics):
                window = Window(enrolment, metric)
                cell = run, enrolment.epoch, enrolment.arm, metric.name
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
                    closed[id_] = window, self._close(cell, window, sent)
            self._add_terms(run, enrolment, closed)
        self.expected.unmatched += sum(not sent.matched for each in self.outcomes.values() for sent in each)

    def _add_terms(self, run, enrolment, closed):
        """For the covariates and ratios that the shard knew when each window closed."""
        expected, declared = self.expected, enrolment.declared
        for id_, (window, y) in closed.items():
            at_close = (then for _, then, watermark in self.reports if watermark >= window.closes)
            config = next(at_close, self.configs)[run[0]]  # a log may end before the window does
            terms, x = {}, declared.covariates.get(window.metric.name)
            cell = run, enrolment.epoch, enrolment.arm, declared.segment
            if window.metric.name in config.covariates:
                known, x = int(x is not None), x or 0
                terms[f"covariate{id_}"] = 1, known, x, x * x, y, known * y, x * y
                expected.with_wild_values |= {(*cell, f"covariate{id_}")} if x == WILD else set()
                expected.cases["closed with a covariate" if known else "closed without its covariate"] += 1
            for index, ratio in enumerate(config.ratios):
                if ratio.of == id_ and ratio.per in closed:
                    _, per = closed[ratio.per]
                    terms[f"ratio{index}"] = y, per, y * y, y * per, per * per
                    expected.cases["closed with a ratio"] += bool(y and per)
            for name, own in terms.items():
                powers = range(3 if config.is_external else 1)
                weighed = [term / enrolment.propensity**power for power in powers for term in own]
                expected.terms[*cell, name].append(weighed)

    def _check_delay(self, window):
        """Against the time at which the decision really came out, which the engine never sees."""
        enrolment = window.enrolment
        out_ms = self.cluster.decided_ms.get(enrolment.decision, 0)
        unexcused_ms = out_ms - enrolment.arrival - window.delay
        demand(unexcused_ms < 2_000, "a late decision cost a unit some of its window", enrolment, out_ms)

    def _close(self, cell, window, outcomes):
        expected, run = self.expected, cell[0]
        for sent, fate in zip(outcomes, window.fates(outcomes), strict=True):
            sent.matched |= fate != "waited too long"
            expected.late[run] += fate == "late"
            expected.outside_window[run] += fate in ("early", "after the window")
            expected.cases[fate] += 1
            expected.cases.update(filter(None, [window.excuse(sent, fate)]))
            expected.cases["skew allowed"] += fate == "counted" and sent.ts < window.ts
            expected.cases["counted for the experiment that it named"] += fate == "counted" and bool(
                sent.experiment
            )
        reward, capped = window.reward(outcomes)
        for counts in expected.counting(window.enrolment):
            counts.closed[cell] += 1
            counts.sums[cell] += reward
            counts.squares[cell] += reward**2
            counts.capped[cell] += capped
            if window.enrolment.config.is_external:
                counts.weighed[cell].append((window.enrolment.propensity, reward))
        expected.cases["capped"] += capped
        expected.cases["a metric's own window"] += window.metric.window_ms is not None
        return reward

    def _sight(self, cell, window, outcomes, end_position):
        """An outcome is seen at the first report after it, its exposure and the upgrade, and is judged by the
        window as it stands then, or after the last exposure that moved it."""
        expected, (run, _, arm, metric), enrolment = self.expected, cell, window.enrolment
        since, seen, total = max(enrolment.position, self.upgraded.get(run, FOREVER)), [], 0
        if self.upgraded.get(run, 0) > enrolment.position and window.closes <= self.watermark_at(since):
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
            counter = then.counter(sent, fate, configs[run[0]])
            total += then.worth(sent) * (fate == "counted")
            # A copy that takes another's place is counted only if its fate is another.
            for rival, its_fate in rivals if fate in ("counted", "early", "after the window") else ():
                total -= then.worth(rival) * (its_fate == "counted")
                counter = None if its_fate == fate else counter
            if counter:
                expected.counters[run, arm, metric, counter] += 1
                expected.cases[f"sighted as {counter}"] += 1
        reward = window.capped(total)
        for counts in expected.counting(enrolment):
            counts.sighted_sums[cell] += reward
            counts.sighted_squares[cell] += reward**2
        expected.cases["sighted after an upgrade"] += bool(reward) and since > enrolment.position

    def watermark_at(self, position):
        return max((watermark for at, _, watermark in self.reports if at < position), default=0)
