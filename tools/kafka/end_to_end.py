"""A user's program, on kafka-python alone, against two workers.

python -m tools.kafka.end_to_end 1000000
"""

import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

from kafka import KafkaConsumer, KafkaProducer
from prometheus_client.parser import text_string_to_metric_families

from tools.kafka.local import LocalKafka
from tools.support.workers import Worker, eventually, new_prefix

RATES = {"control": 0.10, "green": 0.16, "blue": 0.12}
PRICES_CENTS = (499, 1999, 4550)
ROUND_UNITS = 2_000
CONFIG = """
[experiments.checkout]
arms = ["control", "green", "blue"]
metrics = [{ name = "purchase" }, { name = "revenue", kind = "sum", range = [0, 50] }]
window = "100ms"
grace = "%ds"
"""


def shop(broker, prefix, units):
    """Expose units, and let each buy by the arm that it was told. Returns the shop's own books."""
    rng = random.Random(7)
    producer = KafkaProducer(
        bootstrap_servers=broker, value_serializer=lambda v: json.dumps(v).encode(), linger_ms=5
    )
    consumer = KafkaConsumer(f"{prefix}.decisions", bootstrap_servers=broker, auto_offset_reset="earliest")
    seen, arms, books = set(), {}, Counter()
    sent = 0
    for first in range(0, units, ROUND_UNITS):
        fresh = range(first, min(first + ROUND_UNITS, units))
        for unit in [*fresh, *rng.sample(range(fresh.stop), len(fresh) // 20)]:
            producer.send(f"{prefix}.exposures", {"experiment": "checkout", "unit": f"u{unit}"})
            sent += 1
        while len(seen) < sent:
            polled = consumer.poll(60_000, max_records=10_000)
            assert polled, f"{sent - len(seen)} decisions never came"
            for decision in (json.loads(record.value) for records in polled.values() for record in records):
                if decision["id"] in seen:
                    continue
                seen.add(decision["id"])
                unit, arm = decision["unit"], decision["arm"]
                assert arms.setdefault(unit, arm) == arm
                if decision["reason"] == "new":
                    books[arm, "units"] += 1
                    # Seeded by unit, so that the order of decisions does not matter.
                    luck = random.Random(unit)
                    if luck.random() < RATES[arm]:
                        cents = luck.choice(PRICES_CENTS)
                        books[arm, "purchase"] += 1
                        books[arm, "cents"] += cents
                        for metric in ("purchase", "revenue", "revenue"):
                            outcome = {
                                "unit": unit,
                                "metric": metric,
                                "value": cents / 100,
                                "id": f"order-{unit}",
                            }
                            producer.send(f"{prefix}.outcomes", outcome | {"ts": decision["ts"] + 1})
        producer.flush()
    producer.close()
    consumer.close()
    return books


def run(broker, units, folder, grace_s):
    prefix, config = new_prefix(), Path(folder, "experiments.toml")
    config.write_text(CONFIG % grace_s)
    arguments = "--broker", broker, "--topic-prefix", prefix, "--config", config
    with Worker(*arguments) as first, Worker(*arguments) as second:
        eventually(lambda: first.is_ready() and second.is_ready())
        books = shop(broker, prefix, units)
        status = first.wait_status("checkout", closed=units)
        assert second.wait_status("checkout", closed=units) == status
        scrapes = [worker.request("/metrics")[1] for worker in (first, second)]
        assert (first.stop(), second.stop()) == (0, 0)
    check(status, scrapes, books)
    return status


def check(status, scrapes, books):
    for arm in status["arms"]:
        name = arm["arm"]
        assert arm["units"] == arm["closed"] == books[name, "units"]
        assert arm["totals"] == {"purchase": books[name, "purchase"], "revenue": books[name, "cents"] / 100}
    assert status["winner"] == "green"
    assert status["arms"][1]["propensity"] > 0.7

    samples = [
        [s for family in text_string_to_metric_families(text) for s in family.samples] for text in scrapes
    ]
    for own in samples:
        assert sum(s.value for s in own if s.name == "armstream_events_total") > status["units"] / 4
    limits = [
        s for own in samples for s in own if s.name in ("armstream_effect_lower", "armstream_effect_upper")
    ]
    assert len(limits) == 2 * 2 * 3, "each limit of each metric and pair, from one worker only"
    for limit in limits:
        scale = 1 if limit.labels["metric"] == "purchase" else sum(PRICES_CENTS) / len(PRICES_CENTS) / 100
        truth = (RATES[limit.labels["arm"]] - RATES[limit.labels["versus"]]) * scale
        assert limit.value < truth if limit.name.endswith("lower") else limit.value > truth


if __name__ == "__main__":
    with LocalKafka() as kafka, tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(run(kafka.address, int(sys.argv[1]), scratch, grace_s=5), indent=1))
