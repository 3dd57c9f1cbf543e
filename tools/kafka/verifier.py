"""Recounts a deployment from its input topics, in plain Python that shares nothing with the engine."""

import asyncio
import json
from collections import Counter, defaultdict

from aiokafka import AIOKafkaConsumer, TopicPartition
from kafka import KafkaAdminClient

DEFAULT_SKEW_MS = 10_000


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


class Recount:
    """Events must have a `ts` that is unique among their unit's exposures, and values in whole cents."""

    def __init__(self, broker, prefix, with_source=False):
        self.exposures, self.outcomes, self.invalid = Counter(), defaultdict(list), {}
        self.arrivals, self.first, self.lines, self.answered = {}, {}, {}, Counter()
        self.repeats = self.events = 0
        self._arms = {}
        for_each_record(broker, f"{prefix}.exposures", lambda record: self._take(record, self._exposure))
        for_each_record(broker, f"{prefix}.outcomes", lambda record: self._take(record, self._outcome))
        if with_source:
            for_each_record(broker, f"{prefix}.tracks", lambda record: self._take(record, self._track))
        for_each_record(broker, f"{prefix}.decisions", self._decision)
        self.dead_letters = {}
        for record in read_all(broker, f"{prefix}.dead-letters"):
            headers = {name: value.decode() for name, value in record.headers}
            place = (
                headers["armstream.topic"],
                int(headers["armstream.partition"]),
                int(headers["armstream.offset"]),
            )
            self.dead_letters[place] = record.value

    def _take(self, record, keep):
        self.events += 1
        try:
            keep(json.loads(record.value), record.timestamp)
        except (ValueError, KeyError):
            self.invalid[record.topic, record.partition, record.offset] = record.value

    def _exposure(self, event, arrival):
        key = event["experiment"], event["unit"], event["ts"]
        self.exposures[key] += 1
        self.arrivals[key] = arrival

    def _outcome(self, event, arrival):
        entry = arrival, event["ts"], round(event["value"] * 100), event["metric"], event.get("id")
        self.outcomes[event["unit"]].append(entry)

    def _track(self, record, arrival):
        event = record["properties"]
        if record["type"] == "exposures":
            self._exposure(event, arrival)
        for metric in ("purchase", "revenue") if record["type"] == "order" else ():
            self._outcome(event | {"metric": metric, "id": None}, arrival)

    def _decision(self, record):
        decision = json.loads(record.value)
        if decision["id"] in self.lines:
            assert self.lines[decision["id"]] == hash(record.value), f"a repeat differs: {decision}"
            self.repeats += 1
            return
        self.lines[decision["id"]] = hash(record.value)
        unit = decision["experiment"], decision["unit"]
        self.answered[*unit, decision["ts"]] += 1
        drawn = decision["arm"], decision["propensity"], decision["epoch"]
        assert self._arms.setdefault(unit, drawn) == drawn, f"a unit has two draws: {decision}"
        if decision["reason"] == "new":
            assert unit not in self.first, f"a unit was drawn twice: {decision}"
            self.first[unit] = decision["ts"]

    def check(self, statuses, window_ms, grace_ms, cap_cents):
        """The experiments have a `purchase` conversion and a `revenue` sum from 0 to the cap."""
        assert self.answered == self.exposures, "each exposure must have exactly one decision"
        assert self.first.keys() == self._arms.keys(), "each unit must have a first decision"
        assert self.dead_letters == self.invalid, "the dead letters must be the invalid events"
        books = Counter()
        for (experiment, unit), exposed_ts in self.first.items():
            exposed_at = self.arrivals[experiment, unit, exposed_ts]
            ids, bought, cents = set(), False, 0
            for arrival, ts, value, metric, id_ in sorted(self.outcomes.get(unit, ()), key=lambda o: o[:3]):
                if (
                    not exposed_at - grace_ms <= arrival < exposed_at + window_ms + grace_ms
                    or (metric, id_) in ids
                ):
                    continue
                if id_ is not None:
                    ids.add((metric, id_))
                is_skewed = exposed_ts - DEFAULT_SKEW_MS < ts and arrival >= exposed_at
                if (exposed_ts <= ts or is_skewed) and ts < exposed_ts + window_ms:
                    bought |= metric == "purchase" and value > 0
                    cents += value if metric == "revenue" else 0
            arm = experiment, self._arms[experiment, unit][0]
            books.update(
                {(*arm, "units"): 1, (*arm, "bought"): bought, (*arm, "cents"): min(max(cents, 0), cap_cents)}
            )
        for status in statuses:
            for arm in status["arms"]:
                units, bought, cents = (
                    books[status["experiment"], arm["arm"], k] for k in ("units", "bought", "cents")
                )
                expected = units, units, {"purchase": bought, "revenue": cents / 100}
                assert (arm["units"], arm["closed"], arm["totals"]) == expected, (
                    f"{arm} should have {expected}"
                )
                assert arm["so_far"] == arm["totals"], "with no window open, nothing more has been seen"
