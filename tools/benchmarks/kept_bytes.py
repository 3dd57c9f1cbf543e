"""The bytes that live traffic makes a deployment write to each topic, as they are stored on the broker.

Events come one at a time, at random moments. Units are UUIDs, and a fifth of the events are outcomes with
ids. Each combination of the options' values is measured, after a warm-up.

A window that outlasts the warm-up never closes, so the tally log's figure lacks its closed tallies.
Snapshots are too rare for a short run. Keep a run under ten minutes, after which compaction begins.
"""

import argparse
import itertools
import json
import random
import time
import uuid
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import NamedTuple

from kafka import KafkaProducer

from stream_app.engine.log.framing import Kind, kind_of
from stream_app.runtime.kafka.wire.batches import open_batches
from tools.kafka.local import LocalKafka
from tools.support.workers import Worker, new_prefix

OUTCOME_SHARE = 0.2
RECENT_UNITS = 20
LOGS = ("shards", "tallies")  # these are also given by kind of record
DAY_S = 86_400
EXPERIMENT = """
[experiments.checkout-{number}]
arms = ["control", "green", "blue"]
metrics = [{{ name = "purchase" }}]
window = "{window}"
grace = "2s"
"""


class Shape(NamedTuple):
    rate: float
    shards: int
    workers: int
    experiments: int
    window: str


def send_events(producer: KafkaProducer, prefix: str, shape: Shape, seconds: float) -> int:
    rng, recent, sent = random.Random(), deque(maxlen=RECENT_UNITS), 0
    due_s = time.monotonic()
    end_s = due_s + seconds
    while (due_s := due_s + rng.expovariate(shape.rate)) < end_s:
        time.sleep(max(0, due_s - time.monotonic()))
        if recent and rng.random() < OUTCOME_SHARE:
            topic, event = (
                "outcomes",
                {"unit": rng.choice(recent), "metric": "purchase", "id": str(uuid.uuid4())},
            )
        else:
            recent.append(str(uuid.uuid4()))
            name = f"checkout-{rng.randrange(shape.experiments)}"
            topic, event = "exposures", {"experiment": name, "unit": recent[-1]}
        producer.send(f"{prefix}.{topic}", json.dumps(event).encode())
        sent += 1
    producer.flush()
    return sent


def stored_bytes(kafka: LocalKafka, prefix: str) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for segment in (kafka.directory / "data").glob(f"{prefix}.*/*.log"):
        topic = segment.parent.name.removeprefix(f"{prefix}.").rpartition("-")[0]
        sizes[topic] += segment.stat().st_size
        for batch in open_batches(segment.read_bytes(), 0, []).batches if topic in LOGS else ():
            values = [record.value for record in batch.records()]
            framing = (len(batch.data) - sum(map(len, values))) / len(values)
            for value in values:
                sizes[f"{topic}: {Kind(kind_of(value)).name.lower()}"] += round(len(value) + framing)
    return sizes


def measure(kafka: LocalKafka, shape: Shape, warm_up_s: float, seconds: float) -> str:
    prefix = new_prefix()
    config = kafka.directory / f"{prefix}.toml"
    config.write_text(
        "".join(EXPERIMENT.format(number=n, window=shape.window) for n in range(shape.experiments))
    )
    options = (
        "--broker",
        kafka.address,
        "--topic-prefix",
        prefix,
        "--config",
        config,
        "--shards",
        shape.shards,
    )
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(*options)) for _ in range(shape.workers)]
        workers[0].wait_ready()
        producer = stack.enter_context(closing(KafkaProducer(bootstrap_servers=kafka.address)))
        send_events(producer, prefix, shape, warm_up_s)
        before = stored_bytes(kafka, prefix)
        events = send_events(producer, prefix, shape, seconds)
        after = stored_bytes(kafka, prefix)
    lines = [f"{shape}, {events:,} events", f"  {'topic':20}{'bytes an event':>16}{'GB a day':>10}"]
    for topic in sorted(name for name in after if ":" not in name or after[name] > before[name]):
        each = (after[topic] - before[topic]) / events
        lines.append(f"  {topic:20}{each:16,.0f}{each * shape.rate * DAY_S / 1e9:10.3f}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rate", type=float, nargs="+", default=[10], help="events a second")
    parser.add_argument("--shards", type=int, nargs="+", default=[8])
    parser.add_argument("--workers", type=int, nargs="+", default=[1])
    parser.add_argument("--experiments", type=int, nargs="+", default=[1])
    parser.add_argument("--window", nargs="+", default=["1h"])
    parser.add_argument("--warm-up", type=float, default=20, help="in seconds")
    parser.add_argument(
        "--seconds", type=float, default=90, help="best a multiple of the idle watermarks' 30"
    )
    parser.add_argument("--at-once", type=int, default=1, help="deployments that run side by side")
    options = parser.parse_args()
    shapes = itertools.starmap(Shape, itertools.product(*(getattr(options, name) for name in Shape._fields)))
    with LocalKafka() as kafka, ThreadPoolExecutor(options.at_once) as pool:
        for table in pool.map(lambda shape: measure(kafka, shape, options.warm_up, options.seconds), shapes):
            print(table, flush=True)


if __name__ == "__main__":
    main()
