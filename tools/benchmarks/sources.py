"""Segment's calls of 1 KB through a source: a backlog on Kafka in each format, HTTP and `sources try`."""

import random
import subprocess
import tempfile
import time
from pathlib import Path

from tools.benchmarks.backlog import PARTITIONS, create_topics, load, pack_batch
from tools.benchmarks.figures import run_chosen
from tools.benchmarks.meter import Meter
from tools.kafka import segment
from tools.kafka.local import LocalKafka
from tools.kafka.registry import LocalRegistry
from tools.kafka.serializers import segment_writer
from tools.support.workers import ARMSTREAM, Worker, eventually

BATCH_RECORDS = 500
FORMAT_RECORDS = 300_000
SHAPES = [
    (100_000, 0.05),
    (1_000_000, 0.05),
    (100_000, 1),
    (1_000_000, 1),
]  # records, and the share that match


def batches(records, matching):
    """A fifth of the calls that match are orders, which give two outcomes each."""
    rng, visitor = random.Random(records), "first"
    for _ in range(records // BATCH_RECORDS):
        batch = []
        for _ in range(BATCH_RECORDS):
            if rng.random() >= matching:
                batch.append(segment.other_call(rng))
            elif rng.random() < 0.2:
                batch.append(segment.call(rng, "track", "Order Completed", visitor, {"total": 19.99}))
            else:
                visitor = segment.new_id(rng)
                batch.append(segment.call(rng, "track", "Checkout Started", visitor, {}))
        yield batch


def _rates(records, meter, work):
    cpu_s, started_s = meter.cpu_seconds(), time.monotonic()
    work()
    return {
        "records_per_cpu_second": round(records / (meter.cpu_seconds() - cpu_s)),
        "records_per_second": round(records / (time.monotonic() - started_s)),
    }


def _config(folder, format_="json"):
    Path(folder, "experiments.toml").write_text(segment.config("bench.track", 1, format_))
    return Path(folder, "experiments.toml")


def _drain(records, matching, format_="json", registry_url=""):
    """Until every record is mapped and every unit's decision is tallied."""
    packed, units, write = [], 0, segment_writer(format_, registry_url, "bench.track")
    for number, batch in enumerate(batches(records, matching)):
        packed.append(pack_batch("track", number % PARTITIONS, [(None, write(record)) for record in batch]))
        units += sum(b"Checkout Started" in record for record in batch)

    def is_drained():
        time.sleep(0.05)
        lines = worker.request("/metrics")[1].splitlines()
        read = sum(
            float(line.split()[1]) for line in lines if line.startswith("armstream_source_records_total")
        )
        return read == records and worker.status("checkout")["units"] == units

    with LocalKafka() as kafka:
        create_topics(kafka.address, "bench", ["track"])
        flags = "--config", _config(kafka.directory, format_), "--schema-registry", registry_url
        with Worker("--broker", kafka.address, *flags, "--session-timeout", 120) as worker:
            meter = Meter(worker.process.pid)
            with meter.frozen():
                load(kafka.address, "bench", packed)
            return _rates(records, meter, lambda: eventually(is_drained, timed=True))


def _post(records, matching):
    bodies = [b"[%s]" % b",".join(batch) for batch in batches(records, matching)]

    def send():
        assert {worker.request("/v1/sources/segment", body)[0] for body in bodies} == {202}

    with (
        tempfile.TemporaryDirectory() as folder,
        Worker("--data-dir", folder, "--config", _config(folder)) as worker,
    ):
        return _rates(records, Meter(worker.process.pid), send)


def kafka_backlog():
    return {f"{records}, {matching:.0%} matching": _drain(records, matching) for records, matching in SHAPES}


def kafka_formats():
    """The same calls in each format. The time includes fetching the schema and importing its library."""
    with LocalRegistry() as registry:
        return {
            f"{format_}, {matching:.0%} matching": _drain(FORMAT_RECORDS, matching, format_, registry.url)
            for format_ in ("json", "avro", "protobuf")
            for matching in (0.05, 1)
        }


def embedded_http():
    return {f"{records}, {matching:.0%} matching": _post(records, matching) for records, matching in SHAPES}


def sources_try():
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for records in (500, 50_000):
            sample = b"\n".join(record for batch in batches(records, 0.05) for record in batch)
            started_s = time.monotonic()
            subprocess.run(
                [*ARMSTREAM, "sources", "try", _config(folder), "-"],
                input=sample,
                check=True,
                capture_output=True,
            )
            seconds[records] = round(time.monotonic() - started_s, 2)
    return seconds


if __name__ == "__main__":
    run_chosen("sources.json", kafka_backlog, kafka_formats, embedded_http, sources_try)
