"""Recounts a deployment from its input topics, in plain Python that shares nothing with the engine."""

import asyncio
import json
from bisect import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from kafka import KafkaAdminClient

from tools.kafka.operated_books import OperatedBooks
from tools.kafka.operating import NAME

DEFAULT_SKEW_MS = 10_000
# A decision that takes a second stretches its window. Near that, the worker's clock may say otherwise.
SURE_DELAY_MS = 1_500
ROUNDING_MS = 1_000  # a delay is rounded up to whole seconds
# After this long, a crash no longer makes a decision pass for a delayed one.
SETTLING_MS = 3_000


def for_each_record(broker, topic, visit):
    """Call `visit` on every committed record that the topic holds now."""
    with KafkaAdminClient(bootstrap_servers=broker) as admin:
        count = len(admin.describe_topics([topic])[0]["partitions"])

    async def read():
        options = {"isolation_level": "read_committed", "auto_offset_reset": "earliest"}
        async with AIOKafkaConsumer(bootstrap_servers=broker, **options) as consumer:
            partitions = [TopicPartition(topic, number) for number in range(count)]
            consumer.assign(partitions)
            ends = await consumer.end_offsets(partitions)
            while [p for p in partitions if await consumer.position(p) < ends[p]]:
                for records in (await consumer.getmany(timeout_ms=100)).values():
                    for record in records:
                        visit(record)

    asyncio.run(read())


def read_all(broker, topic):
    records = []
    for_each_record(broker, topic, records.append)
    return records


class Rules(NamedTuple):
    """The experiments have a `purchase` conversion and a `revenue` sum from 0 to the cap."""

    experiments: list[str]
    window_ms: int
    grace_ms: int
    cap_cents: int


class Outcome(NamedTuple):
    arrival: int
    ts: int
    cents: int
    metric: str
    id: str | None


class Exposure(NamedTuple):
    arrival: int
    ts: int


class Recount:
    """Takes the records of the inputs, decisions and dead letters. All but the last have the broker's stamp.

    A unit's exposures must differ in `ts`, and values be whole cents.
    """

    def __init__(self, rules, on_first_decision):
        self.rules, self.figures, self._on_first_decision = rules, Counter(), on_first_decision
        self.units = {experiment: set() for experiment in rules.experiments}
        self._arrivals, self._outcomes, self._invalid, self._dead_letters = {}, defaultdict(list), {}, {}
        self._exposed, self._answered, self._lines = Counter(), Counter(), {}
        self.operated = OperatedBooks()
        self._draws, self._first, self._last_published_ms = {}, {}, {}

    def take(self, record):
        match record.topic.rpartition(".")[2]:
            case "decisions":
                self._decision(record)
            case "dead-letters" if NAME.encode() in record.value:  # it was deleted at the time
                self.operated.refuse(json.loads(record.value))
            case "dead-letters":
                headers = {name: value.decode() for name, value in record.headers}
                topic, number, offset = (headers[f"armstream.{k}"] for k in ("topic", "partition", "offset"))
                self._dead_letters[topic, int(number), int(offset)] = record.value
            case role:
                self.figures["events"] += 1
                keep = {"exposures": self._exposure, "outcomes": self._outcome, "tracks": self._track}[role]
                try:
                    keep(json.loads(record.value), record.timestamp)
                except ValueError:
                    self._invalid[record.topic, record.partition, record.offset] = record.value

    def _exposure(self, event, arrival):
        if event["experiment"] == NAME:
            self.operated.expose(event, arrival)
            return
        key = event["experiment"], event["unit"], event.get("ts", arrival)
        self.units[event["experiment"]].add(event["unit"])
        self._exposed[key] += 1
        self._arrivals[key] = arrival

    def _outcome(self, event, arrival):
        if event["metric"] not in ("purchase", "revenue"):
            self.operated.record(event, arrival)
            return
        ts, cents = event.get("ts", arrival), round(event["value"] * 100)
        self._outcomes[event["unit"]].append(Outcome(arrival, ts, cents, event["metric"], event.get("id")))

    def _track(self, record, arrival):
        event = record["properties"]
        if record["type"] == "exposures":
            self._exposure(event, arrival)
        for metric in ("purchase", "revenue") if record["type"] == "order" else ():
            self._outcome(event | {"metric": metric, "id": None}, arrival)

    def _decision(self, record):
        decision = json.loads(record.value)
        unit = decision["experiment"], decision["unit"]
        if decision["experiment"] == NAME:
            self.operated.decide(decision)
        if decision["experiment"] not in self.units:
            return
        if decision["reason"] == "new":
            self._last_published_ms[unit] = record.timestamp
        if decision["id"] in self._lines:
            assert self._lines[decision["id"]] == hash(record.value), f"a repeat differs: {decision}"
            self.figures["repeated_decisions"] += 1
            return
        self._lines[decision["id"]] = hash(record.value)
        self._answered[*unit, decision["ts"]] += 1
        drawn = decision["arm"], decision["propensity"], decision["epoch"]
        assert self._draws.setdefault(unit, drawn) == drawn, f"a unit has two draws: {decision}"
        if decision["reason"] == "new":
            assert unit not in self._first, f"a unit was drawn twice: {decision}"
            self._first[unit] = decision["ts"], record.timestamp
            self._on_first_decision(decision, record.timestamp)

    def check(self, statuses, calm_moments_ms):
        """The moments are times, in order, at which every worker had caught up. Returns figures."""
        assert self._answered == self._exposed, "each exposure must have exactly one decision"
        assert self._first.keys() == self._draws.keys(), "each unit must have a first decision"
        assert self._dead_letters == self._invalid, "the dead letters must be the invalid events"
        books = defaultdict(Counter)
        for unit in self._first:
            books[unit[0], self._draws[unit][0]].update(self._score(unit, calm_moments_ms))
        for status in statuses:
            for arm in status["arms"]:
                self._check_arm(arm, books[status["experiment"], arm["arm"]])
        total = sum(books.values(), Counter())
        return {
            **{name: self.figures[name] for name in ("events", "repeated_decisions")},
            "decisions": len(self._lines),
            "dead_letters": len(self._dead_letters),
            **{name: total[name] for name in ("units", "saved_by_a_second_window", "late", "in_doubt")},
        }

    def _check_arm(self, arm, book):
        """Exact, unless a stalled machine had an outcome arrive when it could rightly go either way."""
        purchases, cents = arm["totals"]["purchase"], round(arm["totals"]["revenue"] * 100)
        complaint = f"{arm} should have {dict(book)}"
        assert arm["units"] == arm["closed"] == book["units"], complaint
        assert 0 <= purchases - book["bought"] <= book["in_doubt"], complaint
        assert 0 <= cents - book["cents"] <= book["in_doubt"] * self.rules.cap_cents, complaint
        assert arm["so_far"] == arm["totals"], "with no window open, nothing more has been seen"

    def _score(self, unit, calm_moments_ms):
        """With the least and the greatest delay that the worker can have given the unit."""
        ts, published_ms = self._first[unit]
        exposure = Exposure(self._arrivals[*unit, ts], ts)
        outcomes = sorted(self._outcomes.get(unit[1], ()), key=lambda outcome: outcome[:3])
        if not outcomes:
            return {"units": 1}
        seen_ms = published_ms - exposure.arrival
        least = self._counted(exposure, outcomes, seen_ms * (seen_ms >= SURE_DELAY_MS), published_ms)
        calm = bisect(calm_moments_ms, self._last_published_ms[unit] + SETTLING_MS)
        longest_ms = calm_moments_ms[min(calm, len(calm_moments_ms) - 1)] + ROUNDING_MS - exposure.arrival
        if least != self._counted(exposure, outcomes, longest_ms, exposure.arrival):
            print(f"in doubt: {unit}, {exposure}, decided at {published_ms}, {outcomes}")
            return {"units": 1, "in_doubt": 1}
        cents = sum(each.cents for each in least if each.metric == "revenue")
        closed_ms = exposure.arrival + longest_ms + self.rules.window_ms + self.rules.grace_ms
        return {
            "units": 1,
            "bought": any(each.metric == "purchase" and each.cents > 0 for each in least),
            "cents": min(max(cents, 0), self.rules.cap_cents),
            "saved_by_a_second_window": least != self._counted(exposure, outcomes, 0, published_ms),
            "late": outcomes[-1].arrival >= closed_ms,
        }

    def _counted(self, exposure, outcomes, delay_ms, decided_ms):
        ids, counted = set(), []
        for outcome in outcomes:
            window_ms = self.rules.window_ms + delay_ms * (outcome.arrival >= decided_ms)
            after_ms, grace_ms = outcome.arrival - exposure.arrival, self.rules.grace_ms
            if not -grace_ms <= after_ms < window_ms + grace_ms or (outcome.metric, outcome.id) in ids:
                continue
            if outcome.id is not None:
                ids.add((outcome.metric, outcome.id))
            is_skewed = exposure.ts - DEFAULT_SKEW_MS < outcome.ts and after_ms >= 0
            if (exposure.ts <= outcome.ts or is_skewed) and outcome.ts < exposure.ts + window_ms:
                counted.append(outcome)
        return counted
