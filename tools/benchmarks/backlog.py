"""Seeded traffic for benchmarks, packed ahead of time so that it loads into Kafka in seconds."""

import asyncio
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from aiokafka.client import AIOKafkaClient
from aiokafka.errors import for_code
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from kafka import KafkaAdminClient
from numpy.typing import NDArray

PARTITIONS = 8
WINDOW_MS = 4000
GRACE_MS = 2000
REVENUE_CAP = 500
METRICS = ("purchase", "revenue")

FIRST_TS = 1_767_225_600_000
UNITS_PER_MS = 8
RETURNING_SHARE = 0.1
OUTCOME_SHARE = 0.3
REPEATED_OUTCOME_SHARE = 0.02
EVENTS_A_UNIT = 1 + RETURNING_SHARE + OUTCOME_SHARE * (1 + REPEATED_OUTCOME_SHARE)
UNCOMPRESSED, LZ4 = 0, 3

# Producers send more than the engine reads; the context brings both events to about 150 bytes.
EXPOSURE = b'{"experiment":"%s","unit":"%s","ts":%d,"context":{"country":"%s","platform":"%s","build":%d}}'
OUTCOME = b'{"unit":"%s","metric":"%s","value":%.2f,"id":"order-%s","ts":%d,"currency":"EUR"}'
COUNTRIES = (b"US", b"DE", b"BR", b"IN", b"JP", b"GB", b"FR")
PLATFORMS = (b"android", b"ios", b"desktop-web")
ATTRIBUTED = b'{"experiment":"%s","unit":"%s","ts":%d,"attributes":%s}'
SENT_PLATFORMS = ("android", "ios", "desktop-web", "tv")

Integers = NDArray[np.int64]
Record = tuple[bytes, bytes]
Number = TypeVar("Number", int, Integers)


@dataclass(frozen=True)
class Shape:
    """What a backlog is made of, apart from its size."""

    experiments: int = 1
    arms: int = 3
    batch_records: int = 1000
    # If any, attributes take the place of the context: a country and a platform that make so many segments,
    # and a covariate. The last country and the last platform are not declared.
    segments: int = 0
    declares: bool = True
    personalise: bool = False
    window_ms: int = WINDOW_MS
    grace_ms: int = GRACE_MS

    @property
    def has_segments(self) -> bool:
        return bool(self.segments) and self.declares

    @property
    def inputs(self) -> list[str]:
        return ["exposures", "outcomes"]

    def sources_toml(self, prefix: str) -> str:
        return ""

    @property
    def settings(self) -> dict[str, Any]:
        """What its experiments declare."""
        if not self.has_segments:
            return {}
        countries = [f"C{number}" for number in range(self.segments // len(SENT_PLATFORMS) - 1)]
        segments = {"country": countries, "platform": SENT_PLATFORMS[:-1]}
        return {"segments": segments, "personalise": self.personalise, "covariates": {"revenue": "spend"}}

    def segment_of(self, unit: Number) -> Number:
        return (unit * 2_654_435_761 >> 16) % self.segments

    def attributes(self, unit: int) -> dict[str, Any] | None:
        if not self.segments:
            return None
        country, platform = divmod(self.segment_of(unit), len(SENT_PLATFORMS))
        return {"country": f"C{country}", "platform": SENT_PLATFORMS[platform], "spend": unit % 9_973 / 100}

    def exposure(self, experiment: bytes, key: bytes, ts: int, unit: int) -> bytes:
        if self.segments:
            return ATTRIBUTED % (experiment, key, ts, msgspec.json.encode(self.attributes(unit)))
        context = COUNTRIES[unit % len(COUNTRIES)], PLATFORMS[unit % len(PLATFORMS)], unit % 97
        return EXPOSURE % (experiment, key, ts, *context)

    @property
    def experiment_names(self) -> list[str]:
        return [f"checkout-{index}" for index in range(self.experiments)]

    @property
    def arm_names(self) -> list[str]:
        return ["control", *(f"variant-{index}" for index in range(1, self.arms))]


ATTRIBUTE_SHAPES = {
    "plain": Shape(),
    "undeclared": Shape(segments=32, declares=False),
    "segmented": Shape(segments=32),
    "personalised": Shape(segments=32, personalise=True),
}


class Batch(NamedTuple):
    """A Kafka record batch for a stream, such as `exposures`."""

    stream: str
    partition: int
    records: bytes


class Exposures(NamedTuple):
    unit: Integers
    ts: Integers


class Outcomes(NamedTuple):
    unit: Integers
    ts: Integers
    metric: Integers
    value: NDArray[np.float64]


class Traffic:
    """Units, and their events as columns for a recount. Each is in one experiment from `first_ts` on."""

    exposures: Exposures
    outcomes: Outcomes

    def __init__(self, rng: np.random.Generator, shape: Shape, first_ts: Integers) -> None:
        self.shape = shape
        self.units = uuids(rng, len(first_ts))
        self.experiment = rng.integers(shape.experiments, size=len(first_ts))
        self.first_ts = first_ts
        self._partition = partitions_of(self.units)
        self._names = [name.encode() for name in shape.experiment_names]

    def _exposure_records(self, units: Integers, times: Integers) -> Iterator[Record]:
        for unit, experiment, ts in zip(
            units.tolist(), self.experiment[units].tolist(), times.tolist(), strict=True
        ):
            key = self.units[unit]
            yield key, self.shape.exposure(self._names[experiment], key, ts, unit)

    def _cut(self, units: Integers) -> Iterator[tuple[int, Integers]]:
        return cut(self._partition[units], self.shape.batch_records)


class Backlog(Traffic):
    """About `events` events, also as batches for Kafka.

    Some units return later. Some have one outcome, which may miss the window or be sent twice. Both streams
    are keyed by unit.

    `ticks` hold one harmless event for each partition: a returning unit or an outcome that matches nobody.
    Sent once the last window is over, they let a program that takes its time from the records close it.
    """

    def __init__(self, events: int, shape: Shape, seed: int) -> None:
        rng = np.random.default_rng(seed)
        count = round(events / EVENTS_A_UNIT)
        super().__init__(rng, shape, self._first_times(count))
        self.outcomes = self._draw_outcomes(rng, events=round(count * OUTCOME_SHARE))
        exposures = self._draw_exposures(rng, returning=events - count - len(self.outcomes.unit))
        self.batches = self._pack(exposures)

        tick_units = np.unique(self._partition, return_index=True)[1]
        ticks = Exposures(tick_units, np.full(PARTITIONS, self.first_ts[-1] + 2 * WINDOW_MS))
        self.ticks = self._pack_ticks(rng, ticks)
        self.exposures = Exposures(*map(np.concatenate, zip(exposures, ticks, strict=True)))
        self.events = events + len(self.ticks)

    def _first_times(self, count: int) -> Integers:
        return FIRST_TS + np.arange(count) // UNITS_PER_MS

    def _return_times(self, rng: np.random.Generator, first_ts: Integers) -> Integers:
        return rng.integers(first_ts, self.first_ts[-1] + 1) + 1

    def _draw_exposures(self, rng: np.random.Generator, returning: int) -> Exposures:
        again = rng.integers(len(self.units), size=returning)
        unit = np.concatenate([np.arange(len(self.units)), again])
        ts = np.concatenate([self.first_ts, self._return_times(rng, self.first_ts[again])])
        order = np.argsort(ts, kind="stable")
        return Exposures(unit[order], ts[order])

    def _draw_outcomes(self, rng: np.random.Generator, events: int) -> Outcomes:
        unit = rng.choice(len(self.units), size=events, replace=False)
        ts = self.first_ts[unit] + rng.integers(round(1.1 * WINDOW_MS), size=events)
        metric = rng.integers(len(METRICS), size=events)
        value = np.where(metric == 0, 1.0, np.round(1 + rng.lognormal(3.5, 1.2, size=events), 2))
        rows = np.concatenate([np.arange(events), np.arange(round(events * REPEATED_OUTCOME_SHARE))])
        rows = rows[np.argsort(ts[rows], kind="stable")]
        return Outcomes(unit[rows], ts[rows], metric[rows], value[rows])

    def _pack(self, exposures: Exposures) -> list[Batch]:
        # An exposure batch goes out at its first event's time and an outcome batch at its last one's,
        # so no outcome arrives before its exposure.
        timed = []
        for partition, rows in self._cut(exposures.unit):
            events = self._exposure_records(exposures.unit[rows], exposures.ts[rows])
            timed.append((exposures.ts[rows[0]], pack_batch("exposures", partition, events)))
        for partition, rows in self._cut(self.outcomes.unit):
            events = self._outcome_records(rows)
            timed.append((self.outcomes.ts[rows[-1]], pack_batch("outcomes", partition, events)))
        return [batch for _, batch in sorted(timed, key=lambda pair: pair[0])]

    def _pack_ticks(self, rng: np.random.Generator, ticks: Exposures) -> list[Batch]:
        unexplained = uuids(rng, 100 * PARTITIONS)
        by_partition = dict(zip(partitions_of(unexplained).tolist(), unexplained, strict=True))
        batches = []
        for partition, exposure in enumerate(self._exposure_records(*ticks)):
            unit = by_partition[partition]
            outcome = unit, OUTCOME % (unit, b"purchase", 1, b"0", ticks.ts[partition])
            batches += [
                pack_batch("exposures", partition, [exposure]),
                pack_batch("outcomes", partition, [outcome]),
            ]
        return batches

    def _outcome_records(self, rows: Integers) -> Iterator[Record]:
        for unit, ts, metric, value in zip(*(column[rows].tolist() for column in self.outcomes), strict=True):
            key = self.units[unit]
            order = b"%016x" % (unit * 0x9E3779B97F4A7C15 % 2**64)
            yield key, OUTCOME % (key, METRICS[metric].encode(), value, order, ts)


def uuids(rng: np.random.Generator, count: int) -> list[bytes]:
    template = np.frombuffer(str(uuid.UUID(int=0)).encode(), np.uint8)
    digits = np.frombuffer(b"0123456789abcdef", np.uint8)
    text = digits[rng.integers(len(digits), size=(count, len(template)), dtype=np.uint8)]
    text[:, template == ord("-")] = ord("-")
    return list(text.view(f"S{len(template)}").ravel().tolist())


def partitions_of(keys: list[bytes]) -> Integers:
    # Any function of the key keeps the two topics co-partitioned; the last digit is random and cheap.
    return np.array([int(key[-1:], 16) % PARTITIONS for key in keys])


def cut(partitions: Integers, batch_records: int) -> Iterator[tuple[int, Integers]]:
    """The partition and the rows of each full batch."""
    for partition in range(PARTITIONS):
        rows = np.flatnonzero(partitions == partition)
        for start in range(0, len(rows), batch_records):
            yield partition, rows[start : start + batch_records]


def pack_batch(stream: str, partition: int, records: Iterable[Record], codec: int = LZ4) -> Batch:
    builder = DefaultRecordBatchBuilder(
        2, codec, is_transactional=0, producer_id=-1, producer_epoch=-1, base_sequence=-1, batch_size=2**30
    )
    for offset, (key, value) in enumerate(records):
        builder.append(offset, FIRST_TS, key, value, [])
    return Batch(stream, partition, bytes(builder.build()))


def create_topics(broker: str, prefix: str, streams: Iterable[str]) -> None:
    """Create the topic `prefix.stream` for each stream, with records stamped on arrival."""
    settings = {"num_partitions": PARTITIONS, "configs": {"message.timestamp.type": "LogAppendTime"}}
    with KafkaAdminClient(bootstrap_servers=broker) as admin:
        admin.create_topics({f"{prefix}.{stream}": settings for stream in streams}, wait_for_metadata=True)


def load(broker: str, prefix: str, batches: list[Batch]) -> None:
    """Append the batches, in order, to the topics `prefix.stream` of a single-node broker."""
    asyncio.run(_load(broker, prefix, batches))


async def _load(broker: str, prefix: str, batches: list[Batch]) -> None:
    client = AIOKafkaClient(bootstrap_servers=broker)
    try:
        await client.bootstrap()
        (node,) = client.cluster.brokers()
        for stream, partition, records in batches:
            request = ProduceRequest(None, 1, 30_000, [(f"{prefix}.{stream}", [(partition, records)])])
            response = await client.send(node.nodeId, request)
            ((_, ((_, error_code, *_),)),) = response.topics
            if error_code:
                raise for_code(error_code)(f"{prefix}.{stream} partition {partition}")
    finally:
        await client.close()
