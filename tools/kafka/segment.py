"""A shop that only sends Segment's calls, 95% of which match no rule of examples/sources/segment.toml.

python -m tools.kafka.segment 1000000 [--embedded]
"""

import argparse
import json
import random
import tempfile
import time
import uuid
from collections import Counter
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer

from tools.kafka.local import REPO, LocalKafka
from tools.kafka.verifier import for_each_record, read_all
from tools.support.workers import Worker, armstream, eventually, new_prefix

RATES = {"control": 0.10, "green": 0.30, "blue": 0.15}
PRICES_CENTS = (499, 1999, 4550)
ROUND_RECORDS = 5_000
MATCHING_SHARE = 0.05
OTHER_CALLS = [("page", None), ("identify", None), ("track", "Product Viewed"), ("track", "Product Added")]
CONTEXT = {
    "library": {"name": "analytics.js", "version": "next-1.70.0"},
    "locale": "en-GB",
    "page": {
        "path": "/products/mug",
        "title": "Mugs",
        "url": "https://shop.example/products/mug?ref=mail" * 3,
    },
    "userAgent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/131.0 Safari/537.36",
    "campaign": {"name": "winter", "source": "newsletter", "medium": "email"},
    "traits": {"email": "shopper@example.com", "interests": ["kitchen", "garden", "books", "travel"]},
}


def call(rng, kind, event, visitor, properties, user=None, at_s=None):
    """About 1 KB, as JSON."""
    moment = (
        datetime.fromtimestamp(at_s or time.time(), UTC)
        .isoformat(timespec="milliseconds")
        .replace("+00:00", "Z")
    )
    record = {"anonymousId": visitor, "context": CONTEXT, "integrations": {}, "messageId": new_id(rng)}
    record |= {"properties": properties, "receivedAt": moment, "sentAt": moment, "timestamp": moment}
    return json.dumps(record | {"type": kind, "userId": user} | ({"event": event} if event else {})).encode()


def other_call(rng):
    # The fields that rules read are here too, with other meanings.
    return call(rng, *rng.choice(OTHER_CALLS), new_id(rng), {"total": "3 items", "name": "Order Completed"})


def new_id(rng):
    return str(uuid.UUID(int=rng.getrandbits(128)))


def config(topic, grace_s, format_="json"):
    text = (REPO / "examples/sources/segment.toml").read_text()
    text = text.replace("[sources.segment]", f'[sources.segment]\nformat = "{format_}"')
    return text.replace("analytics.track", topic).replace(
        'window = "1h"', f'window = "1s"\ngrace = "{grace_s}s"'
    )


class OnKafka:
    def __init__(self, cleanup, broker, config_file, grace_s):
        prefix, self.broker, self._seen = new_prefix(), broker, {}
        self.prefix, self.topic = prefix, f"segment-{prefix}"
        with KafkaAdminClient(bootstrap_servers=broker) as admin:
            admin.create_topics({self.topic: {"num_partitions": 6}}, wait_for_metadata=True)
        config_file.write_text(config(self.topic, grace_s))
        self.target = "--broker", broker, "--topic-prefix", prefix
        self.workers = [
            cleanup.enter_context(Worker(*self.target, "--config", config_file)) for _ in range(2)
        ]
        eventually(lambda: all(w.is_ready() and self.topic in w.request("/metrics")[1] for w in self.workers))
        options = {"linger_ms": 20, "batch_size": 200_000, "compression_type": "lz4"}
        self._producer = cleanup.enter_context(closing(KafkaProducer(bootstrap_servers=broker, **options)))
        consumer = KafkaConsumer(
            f"{prefix}.decisions", bootstrap_servers=broker, auto_offset_reset="earliest"
        )
        self._consumer = cleanup.enter_context(closing(consumer))

    def send(self, records):
        for record in records:
            self._producer.send(self.topic, record)
        self._producer.flush()

    def arms(self, visitors):
        while not self._seen.keys() >= set(visitors):
            polled = self._consumer.poll(60_000, max_records=10_000)
            assert polled, "a decision never came"
            for decision in (json.loads(record.value) for records in polled.values() for record in records):
                assert self._seen.setdefault(decision["unit"], decision["arm"]) == decision["arm"]
        return [self._seen[visitor] for visitor in visitors]

    def read_back(self, visit):
        for_each_record(self.broker, self.topic, lambda record: visit(record.value))
        assert not read_all(self.broker, f"{self.prefix}.dead-letters")


class Embedded:
    def __init__(self, cleanup, config_file, grace_s):
        config_file.write_text(config("unused", grace_s))
        self.target = "--data-dir", config_file.parent / "data"
        self.workers = [cleanup.enter_context(Worker(*self.target, "--config", config_file))]
        self._sent = cleanup.enter_context(config_file.with_name("sent").open("w+b"))

    def send(self, records):
        code, answer = self.workers[0].request("/v1/sources/segment", b"[%s]" % b",".join(records))
        assert (code, answer.get("accepted")) == (202, len(records)), answer
        self._sent.writelines(record + b"\n" for record in records)

    def arms(self, visitors):
        _, decisions = self.workers[0].request(
            "/v1/assign", [{"experiment": "checkout", "unit": v} for v in visitors]
        )
        assert {decision["reason"] for decision in decisions} == {"sticky"}, "the source has enrolled them"
        return [decision["arm"] for decision in decisions]

    def read_back(self, visit):
        self._sent.seek(0)
        for line in self._sent:
            visit(line)


def shop(deployment, records):
    """Returns each visitor's arm, in the order that they came."""
    rng, arms, sent, matching = random.Random(7), {}, 0, 0
    while sent < records:
        at_s, wanted = time.time(), round((sent + ROUND_RECORDS) * MATCHING_SHARE) - matching
        visitors = [new_id(rng) for _ in range(wanted * 3 // 4)]
        batch = [call(rng, "track", "Checkout Started", visitor, {}, at_s=at_s) for visitor in visitors]
        batch += [other_call(rng) for _ in range(round(ROUND_RECORDS * (1 - MATCHING_SHARE)))]
        rng.shuffle(batch)
        deployment.send(batch)
        orders = []
        for visitor, arm in zip(visitors, deployment.arms(visitors), strict=True):
            arms[visitor], luck = arm, random.Random(visitor)
            if luck.random() < RATES[arm]:
                total, user = luck.choice(PRICES_CENTS) / 100, luck.choice([None, new_id(luck)])
                # Segment delivers some calls twice.
                order = call(luck, "track", "Order Completed", visitor, {"total": total}, user, at_s + 0.5)
                orders += [order] * luck.choice([1, 1, 1, 2])
        deployment.send(orders)
        before, sent, matching = sent, sent + len(batch) + len(orders), matching + len(visitors) + len(orders)
        if (
            before < records / 2 <= sent
        ):  # however fast this machine is, the later half comes after some results
            deployment.workers[0].wait_status("checkout", closed=len(arms))
    return arms


def recount(deployment, arms):
    """From the records alone, in plain Python."""
    counts, started, orders = Counter(), set(), {}

    def visit(value):
        record = json.loads(value)
        event = record.get("event")
        counts["records"] += 1
        counts["matching"] += event in ("Checkout Started", "Order Completed")
        if event == "Checkout Started":
            started.add(record["anonymousId"])
        elif event == "Order Completed":
            orders[record["messageId"]] = record["anonymousId"], round(record["properties"]["total"] * 100)

    deployment.read_back(visit)
    counts.update((arms[visitor], "units") for visitor in started)
    for visitor, cents in orders.values():
        counts.update({(arms[visitor], "purchase"): 1, (arms[visitor], "cents"): cents})
    return counts


def run(broker, records, folder, grace_s):
    with ExitStack() as cleanup:
        config_file = Path(folder, "experiments.toml")
        deployment = (
            OnKafka(cleanup, broker, config_file, grace_s)
            if broker
            else Embedded(cleanup, config_file, grace_s)
        )
        arms = shop(deployment, records)
        status = deployment.workers[-1].wait_status("checkout", closed=len(arms))
        counts = recount(deployment, arms)
        scrapes = [worker.request("/metrics")[1].splitlines() for worker in deployment.workers]
    for arm in status["arms"]:
        units, purchases, cents = (counts[arm["arm"], what] for what in ("units", "purchase", "cents"))
        assert (arm["units"], arm["totals"]) == (units, {"purchase": purchases, "revenue": cents / 100})
    skipped = [
        next(float(line.split()[1]) for line in lines if 'fate="skipped"' in line) for lines in scrapes
    ]
    assert sum(skipped) == counts["records"] - counts["matching"]
    assert min(skipped) > counts["records"] / 10, "every worker reads the topic"
    last_tenth = list(arms.values())[-len(arms) // 10 :]
    green_share = last_tenth.count("green") / len(last_tenth)
    assert (status["winner"], green_share > 0.7) == ("green", True), (status, green_share)
    replay = armstream("replay", *deployment.target)
    assert replay.returncode == 0, replay.stdout + replay.stderr
    return {
        "records": counts["records"],
        "matching": counts["matching"],
        "units": len(arms),
        "skipped_by_worker": skipped,
        "best_arms_share_of_the_last_tenth": round(green_share, 3),
        "replay": replay.stdout.splitlines()[0],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", type=int)
    parser.add_argument("--embedded", action="store_true")
    options = parser.parse_args()
    with ExitStack() as stack:
        address = None if options.embedded else stack.enter_context(LocalKafka()).address
        print(
            json.dumps(
                run(address, options.records, stack.enter_context(tempfile.TemporaryDirectory()), 5), indent=1
            )
        )
