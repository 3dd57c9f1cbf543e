"""Another system's 80/20 experiment, analysed from its topic by the guide's commands and the example file."""

import json
import random
import re
import shlex
import time
from collections import Counter
from contextlib import closing
from datetime import datetime, timedelta
from statistics import mean

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from tools.kafka import segment
from tools.kafka.local import REPO
from tools.kafka.serializers import segment_writer
from tools.kafka.verifier import read_all
from tools.support.workers import Worker, armstream, new_prefix

EXAMPLE = "examples/sources/shadow.toml"
VISITORS, HISTORY_S = 12_000, 2 * 86_400
RATES, TOTALS = {"control": 0.10, "one-click": 0.20}, (19.99, 45.5, 80)
TRUTH = {"purchase": 0.10, "revenue": 0.10 * mean(TOTALS)}


@pytest.fixture(scope="module")
def calls():
    """Each with its time, in that order. They end some hours ago, so every window is over."""
    rng, start_s, made = random.Random(12), time.time() - HISTORY_S - 6 * 3_600, []

    def add(after_s, event, properties, copies=1):
        made.extend(
            [(at_s + after_s, segment.call(rng, "track", event, visitor, properties, at_s=at_s + after_s))]
            * copies
        )

    for number in range(VISITORS):
        visitor, at_s = segment.new_id(rng), start_s + number * HISTORY_S / VISITORS
        arm = "one-click" if rng.random() < 0.2 else "control"
        viewed = {"experiment_name": "One-click checkout", "variation_name": arm}
        add(0, "Experiment Viewed", viewed)
        if rng.random() < 0.1:
            add(600, "Experiment Viewed", viewed)
            add(5, "Experiment Viewed", {"experiment_name": "Banner", "variation_name": "off"})
        if rng.random() < RATES[arm]:
            add(
                rng.uniform(1, 3_500), "Order Completed", {"total": rng.choice(TOTALS)}, rng.choice([1, 1, 2])
            )
        if rng.random() < 0.03:
            add(rng.choice([-900, 4_000]), "Order Completed", {"total": 99})
    return sorted(made)


def recount(calls):
    """By arm: units, buyers and cents."""
    first_views, orders, counts = {}, {}, Counter()
    for call in (json.loads(text) for _, text in calls):
        at, properties = datetime.fromisoformat(call["timestamp"]), call["properties"]
        if properties.get("experiment_name") == "One-click checkout":
            first_views.setdefault(call["anonymousId"], (at, properties["variation_name"]))
        elif call["event"] == "Order Completed":
            orders[call["messageId"]] = call["anonymousId"], at, round(properties["total"] * 100)
    counts.update((arm, "units") for _, arm in first_views.values())
    for visitor, at, cents in orders.values():
        viewed_at, arm = first_views[visitor]
        if viewed_at <= at < viewed_at + timedelta(hours=1):
            counts.update({(arm, "buyers"): 1, (arm, "cents"): cents})
    return counts


def guide(file):
    """The variables that the guide sets, and the words of its commands."""
    blocks = re.findall(r"```sh\n(.*?)```", (REPO / "docs/sources.md").read_text("utf-8"), re.S)
    (block,) = [each for each in blocks if EXAMPLE in each]
    lines = [shlex.split(line.replace(EXAMPLE, str(file)), comments=True) for line in block.splitlines()]
    variables = [words[1].partition("=")[0] for words in lines if words[0] == "export"]
    return variables, [words[1:] for words in lines if words[0] == "armstream"]


@pytest.mark.parametrize("format_", ["json", "avro", "protobuf"])
def test_the_true_effect_is_inside_its_interval(kafka, registry, calls, format_, tmp_path, monkeypatch):
    topic, prefix, file = new_prefix(), new_prefix(), tmp_path / "shadow.toml"
    with KafkaAdminClient(bootstrap_servers=kafka.address) as admin:
        admin.create_topics({topic: {"num_partitions": 6}}, wait_for_metadata=True)
    write = segment_writer(format_, registry.url, topic)
    with closing(
        KafkaProducer(bootstrap_servers=kafka.address, linger_ms=50, batch_size=200_000)
    ) as producer:
        for at_s, call in calls:
            producer.send(topic, write(call), timestamp_ms=int(at_s * 1000))
        producer.flush()
    text = (REPO / EXAMPLE).read_text().replace("analytics.track", topic)
    file.write_text(text.replace('format = "json"', f'format = "{format_}"'))
    variables, (trying, working, asking) = guide(file)
    for name, value in zip(variables, [kafka.address, registry.url], strict=True):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("ARMSTREAM_TOPIC_PREFIX", prefix)  # the broker is shared

    assert armstream(*trying, cwd=REPO).returncode == 0
    assert working[0] == "worker"
    with Worker(*working[1:]) as worker:
        worker.wait_status("checkout", closed=VISITORS)
        printed = armstream(*asking, "--json")
    status, counts = json.loads(printed.stdout), recount(calls)

    for arm in status["arms"]:
        units, buyers, cents = (counts[arm["arm"], what] for what in ("units", "buyers", "cents"))
        assert (arm["units"], arm["totals"]) == (units, {"purchase": buyers, "revenue": cents / 100})
    effects = {each["metric"]: each for each in status["effects"] if each["versus"] == "control"}
    for metric, truth in TRUTH.items():
        print(format_, metric, truth, *(effects[metric][key] for key in ("estimate", "lower", "upper")))
        assert 0 < effects[metric]["lower"] < truth < effects[metric]["upper"]
    assert (status["sample_ratio"]["mismatch"], status["warnings"]) == (False, [])
    assert read_all(kafka.address, f"{prefix}.dead-letters") == []
