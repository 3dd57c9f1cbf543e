"""One worker's own metrics. The experiments' series are in metrics.py."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from stream_app.model.reasons import Fault
from stream_app.views.piles import Pile

LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
COUNTERS = {
    "events": ("Valid events that this worker routed.", ["kind"]),
    "dead_letters": ("Events sent to the dead-letter topic.", ["reason"]),
    "expired_records": ("Input records that Kafka's retention removed before they were read.", []),
    "unlogged_decisions": ("Decisions of ended experiments that were answered from memory.", []),
    "source_records": (
        "Records of a source, by whether they matched, were skipped or were refused.",
        ["source", "fate"],
    ),
    "notifications": ("Notifications delivered or given up, and attempts that failed.", ["sink", "fate"]),
}


class Health(Collector):
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._counters = {
            name: Counter(f"armstream_{name}", text, labels, registry=registry)
            for name, (text, labels) in COUNTERS.items()
        }
        # Plain mappings, since they change with every fetch and are read only by a scrape.
        self.lag: dict[tuple[str, int], int] = {}
        self.watermarks_ms: dict[int, int] = {}
        self.held: dict[tuple[str, str], int] = {}  # partitions, by source and cause
        self.cut_deadline_ms: int | None = None
        self.piles: list[Pile] = []  # of the whole deployment's dead letters
        registry.register(self)
        self.decision_latency = Histogram(
            "armstream_decision_latency_seconds",
            "From the arrival of a block's oldest exposure to its decisions being durable.",
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.request_latency = Histogram(
            "armstream_http_request_duration_seconds",
            "Time to answer an HTTP request.",
            ["route", "status"],
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
        self.count({("events", kind): 0 for kind in ("exposure", "outcome")})
        self.count({("dead_letters", reason): 0 for reason in get_args(Fault)})
        for sink in ("topic", "webhook"):
            self.count({("notifications", sink, fate): 0 for fate in ("delivered", "failed", "given_up")})

    def count(self, counts: Mapping[tuple[str, ...], int]) -> None:
        """By a counter's name and its labels."""
        for (name, *labels), count in counts.items():
            (self._counters[name].labels(*labels) if labels else self._counters[name]).inc(count)

    def forget_partitions(self) -> None:
        self.lag, self.watermarks_ms = {}, {}

    def collect(self) -> Iterator[Metric]:
        lag = GaugeMetricFamily(
            "armstream_lag_records",
            "Unread records of each partition that this worker owns.",
            labels=["topic", "partition"],
        )
        for (topic, partition), records in self.lag.copy().items():
            lag.add_metric([topic, str(partition)], records)
        watermark = GaugeMetricFamily(
            "armstream_watermark_timestamp_seconds",
            "The arrival time up to which each shard of this worker has read all of its sources.",
            labels=["shard"],
        )
        for shard, watermark_ms in self.watermarks_ms.copy().items():
            watermark.add_metric([str(shard)], watermark_ms / 1000)
        held = GaugeMetricFamily(
            "armstream_source_held_partitions",
            "Partitions of a source that wait for a schema which cannot be had. No window closes meanwhile.",
            labels=["source", "cause"],
        )
        for labels, partitions in self.held.copy().items():
            held.add_metric(labels, partitions)
        yield from (lag, watermark, held)
        if (cut_deadline_ms := self.cut_deadline_ms) is not None:
            text = "When the logs must next be cut, or they will hold events older than the retention."
            yield GaugeMetricFamily("armstream_cut_deadline_timestamp_seconds", text, cut_deadline_ms / 1000)
