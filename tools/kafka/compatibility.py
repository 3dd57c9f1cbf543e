"""Runs a worker and every command that uses Kafka against other releases of it.

python -m tools.kafka.compatibility [RELEASE ...]

The broker has Kafka's own defaults, so it makes a topic for whoever asks about one.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from kafka.admin import OffsetSpec

from tools.kafka import end_to_end
from tools.kafka.local import LocalKafka, ZooKeeperKafka, classpath_of
from tools.support.workers import Worker, armstream, eventually, new_prefix

RELEASES = ("2.8.2", "3.6.2", "4.1.2")
UNITS = 4_000
GRACE_S = 5
RETENTION = "8s"
# Longer than any client of a worker goes without asking about its topics.
METADATA_ROUND_S = 8
SOURCE = """
[sources.orders]
topic = "%s"

[[sources.orders.outcomes]]
unit = "user"
metric = "purchase"
"""


def succeed(*arguments):
    result = armstream(*arguments)
    assert result.returncode == 0, f"{arguments}: {result.stdout}{result.stderr}"
    return result.stdout


def check_results(broker, prefix, worker):
    books = end_to_end.shop(broker, prefix, UNITS)
    for arm in worker.wait_status("checkout", closed=UNITS)["arms"]:
        name = arm["arm"]
        assert arm["closed"] == books[name, "units"]
        assert arm["totals"] == {"purchase": books[name, "purchase"], "revenue": books[name, "cents"] / 100}


def check_commands(broker, prefix, target, folder):
    producer = KafkaProducer(bootstrap_servers=broker)
    producer.send(f"{prefix}.exposures", b"not JSON").get(60)
    producer.close()
    eventually(lambda: "malformed" in succeed("dead-letters", *target))
    assert json.loads(succeed("status", "checkout", "--json", *target))["closed"] == UNITS
    soon_ms = int(time.time() * 1000) + 3_600_000  # an exposure whose window is over would not be sent
    event = {"experiment": "checkout", "unit": "u1", "ts": soon_ms}
    letter = json.loads(succeed("dead-letters", *target)) | {"event": event}
    (folder / "corrected.jsonl").write_text(json.dumps(letter))
    for command in (
        ["experiment", "apply", folder / "experiments.toml"],
        ["experiment", "disable", "checkout", "blue"],
        ["experiment", "enable", "checkout", "blue"],
        ["experiment", "pause", "checkout"],
        ["experiment", "resume", "checkout"],
        ["experiment", "list"],
        ["experiment", "history"],
        ["sources", "list"],
        ["sources", "remove", "orders"],
        ["dead-letters", "--resend", folder / "corrected.jsonl"],
        ["report", "checkout", "--out", folder / "report.html"],
        ["explain", "checkout", "u1"],
        ["export", "--out", folder / "archive"],
        ["replay"],
    ):
        succeed(*command, *target)


def check_retention(admin, prefix, target):
    partitions = [TopicPartition(f"{prefix}.{role}", 0) for role in ("shards", "tallies", "decisions")]

    def is_cut():
        starts = admin.list_partition_offsets(dict.fromkeys(partitions, OffsetSpec.EARLIEST))
        return all(start.offset for start in starts.values())

    eventually(is_cut, what="retention to cut the logs")
    assert json.loads(succeed("replay", "--json", *target))["savepoint"]


def check_deleted_input(admin, topic, worker):
    admin.delete_topics([topic])
    time.sleep(METADATA_ROUND_S)
    assert topic not in admin.list_topics(), "the worker had the broker make the topic again"
    assert f"topic {topic} does not exist" in worker.log()


def check(broker, folder):
    prefix, config = new_prefix(), folder / "experiments.toml"
    target = "--broker", broker, "--topic-prefix", prefix
    config.write_text(end_to_end.CONFIG % GRACE_S + SOURCE % f"{prefix}-orders")
    with KafkaAdminClient(bootstrap_servers=broker) as admin:
        layout = {"num_partitions": 1, "replication_factor": 1}
        admin.create_topics({f"{prefix}-orders": layout}, wait_for_metadata=True)
        with Worker(*target, "--config", config, "--shards", 2) as worker:
            check_results(broker, prefix, worker)
            first = worker.request("/v1/assign", {"experiment": "checkout", "unit": "u1"})[1]
            check_commands(broker, prefix, target, folder)
            assert worker.stop() == 0
        with Worker(*target, "--retention", RETENTION) as worker:
            check_retention(admin, prefix, target)
            again = worker.request("/v1/assign", {"experiment": "checkout", "unit": "u1"})[1]
            assert (again["reason"], again["arm"]) == ("sticky", first["arm"])
            succeed("experiment", "ship", "checkout", "green", *target)
            check_deleted_input(admin, f"{prefix}.outcomes", worker)
    succeed("demo", "--broker", broker, "--seconds", 3)


def broker_of(release):
    node = ZooKeeperKafka if release.startswith("2.") else LocalKafka
    return node(java_path=classpath_of(release), tuned=False)


def main(releases):
    for release in releases:
        with broker_of(release) as kafka, tempfile.TemporaryDirectory() as scratch:
            check(kafka.address, Path(scratch))
        print(f"Kafka {release}: passed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or RELEASES)
