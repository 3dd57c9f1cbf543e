"""A steady, seeded load with every awkward kind of event, sent to any partition."""

import asyncio
import json
import random
import threading
import time
from collections import Counter, defaultdict

from aiokafka import AIOKafkaProducer

WINDOW_MS, GRACE_MS, CAP_CENTS = 2_000, 1_000, 10_000
EXPERIMENTS = {"steady": "exp3eg", "restless": "thompson"}  # Thompson's propensities never settle
CONFIG = "".join(
    f"""
[experiments.{name}]
arms = ["a", "b", "c"]
metrics = [{{ name = "purchase" }}, {{ name = "revenue", kind = "sum", range = [0, {CAP_CENTS // 100}] }}]
window = "{WINDOW_MS}ms"
grace = "{GRACE_MS}ms"
policy = "{policy}"
"""
    for name, policy in EXPERIMENTS.items()
)
SOURCE = """
[sources.web]
topic = "%s.tracks"
ts = "timestamp"
exposures = [{ where = { type = "exposures" }, unit = "user.id", experiment = "properties.experiment" }]
outcomes = [
  { where = { type = "order" }, unit = "user.id", metric = "purchase", value = "properties.value" },
  { where = { type = "order" }, unit = "user.id", metric = "revenue", value = "properties.value" },
]
"""
STEP_S = 0.1


class Traffic(threading.Thread):
    def __init__(self, broker, prefix, events_per_s, seed, with_source=False):
        super().__init__(daemon=True)
        self.topics = ("exposures", "outcomes", "tracks")[: 2 + with_source]
        self.events, self.units = 0, Counter()
        self.error = None
        self._broker, self._prefix, self._step_events = broker, prefix, events_per_s * STEP_S
        self._rng, self._finishing = random.Random(seed), threading.Event()
        self._planned = defaultdict(list)  # by step

    def finish(self):
        self._finishing.set()
        self.join()
        if self.error:
            raise self.error

    def run(self):
        try:
            asyncio.run(self._send())
        except Exception as error:
            self.error = error

    async def _send(self):
        options = {"enable_idempotence": True, "compression_type": "snappy", "max_batch_size": 900_000}
        timing = {"metadata_max_age_ms": 1_000, "request_timeout_ms": 120_000}
        async with AIOKafkaProducer(bootstrap_servers=self._broker, **options, **timing) as producer:
            step = 0
            while not self._finishing.is_set() or self._planned:
                started = time.monotonic()
                if not self._finishing.is_set():
                    self._plan(step)
                batches = defaultdict(producer.create_batch)
                events = self._planned.pop(step, [])
                counts = {t: len(await producer.partitions_for(f"{self._prefix}.{t}")) for t in self.topics}
                for topic, value in events:
                    batch = batches[f"{self._prefix}.{topic}", self._rng.randrange(counts[topic])]
                    assert batch.append(key=None, value=value, timestamp=None)
                sent = [
                    await producer.send_batch(batch, topic, partition=p)
                    for (topic, p), batch in batches.items()
                ]
                await asyncio.gather(*sent)
                self.events, step = self.events + len(events), step + 1
                await asyncio.sleep(started + STEP_S - time.monotonic())

    def _plan(self, step):
        rng, ts = self._rng, int(time.time() * 1000)

        def later(steps, topic, **event):
            if "tracks" in self.topics and rng.random() < 0.2:
                kind = topic if topic == "exposures" else rng.choice(("order", "order", "page"))
                event = {
                    "type": kind,
                    "user": {"id": event["unit"]},
                    "timestamp": event["ts"],
                    "properties": event,
                }
                topic = "tracks"
            self._planned[step + steps].append((topic, json.dumps(event).encode()))

        for number in range(int(self._step_events / 2)):
            unit = f"{step}-{number}"
            delay = rng.choice((0, 0, 0, 0, 5, 20))  # so that some outcomes come first, a few by too much
            for experiment in rng.sample(list(EXPERIMENTS), 1 + (rng.random() < 0.2)):
                self.units[experiment] += 1
                later(delay, "exposures", experiment=experiment, unit=unit, ts=ts)
                if rng.random() < 0.15:
                    later(
                        delay + rng.choice((0, 3, 40)),
                        "exposures",
                        experiment=experiment,
                        unit=unit,
                        ts=ts + 1,
                    )
            while rng.random() < 0.35:
                outcome = {
                    "unit": unit,
                    "metric": rng.choice(("purchase", "revenue")),
                    "value": rng.randrange(-2_000, 9_000) / 100,
                    "ts": ts + rng.randrange(-100, WINDOW_MS + 200),
                    "id": rng.choice((None, "x", "y")),
                }
                later(rng.randrange(35), "outcomes", **outcome)
        self._planned[step].append((rng.choice(self.topics), b'{"broken": %d' % step))
