"""The audit on a real broker, beside a real worker."""

import json
import threading
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, TopicPartition

from stream_app.audit.archive_replay import replay_archive
from stream_app.audit.digest import Digest
from stream_app.audit.export import export
from stream_app.audit.opening import logs_of
from stream_app.audit.replay import replay
from stream_app.cli.options import Target
from stream_app.engine.log.codec import pack
from stream_app.engine.log.records import Change, Epoch, Epochs
from tools.kafka.loading import append, load_logs
from tools.support.shop import START_MS
from tools.support.workers import Worker, eventually, new_prefix

CONFIG = """
[experiments.checkout]
arms = ["control", "green"]
metrics = [{ name = "purchase" }]
window = "200ms"
grace = "100ms"
"""


class Topics:
    def __init__(self, kafka):
        self.prefix = new_prefix()
        self.options = "--broker", kafka.address, "--topic-prefix", self.prefix
        self.deployment = Target(kafka.address, topic_prefix=self.prefix).open(create=True, shards=2)
        self.admin = KafkaAdminClient(bootstrap_servers=kafka.address)

    def close(self):
        for client in (self.admin, self.deployment):
            client.close()

    def send(self, role, values, partition=0):
        append(self.deployment, role, values, partition)

    def expire(self, topic, partition, before):
        self.admin.delete_records({TopicPartition(f"{self.prefix}.{topic}", partition): before})

    def replay(self, expected=None):
        with logs_of(self.deployment) as logs:
            return replay(logs, expected and Digest.parse(expected))


@pytest.fixture
def topics(kafka):
    with closing(Topics(kafka)) as made:
        yield made


def decisions_of(logs, shard):
    return [line for entry in logs.read("decisions", shard) for line in entry.data.splitlines()]


def test_a_live_deployment_raises_no_alarm_and_keeps_each_digest(topics, run, tmp_path):
    (tmp_path / "experiments.toml").write_text(CONFIG)
    stopping, units = threading.Event(), []

    def shop():
        while not stopping.wait(0.02):
            fresh = [f"u{len(units) + number}" for number in range(20)]
            units.extend(fresh)
            topics.send("exposures", [b'{"experiment":"checkout","unit":"%s"}' % u.encode() for u in fresh])
            topics.send(
                "outcomes", [b'{"metric":"purchase","unit":"%s"}' % u.encode() for u in fresh[::3]], 1
            )

    with Worker(*topics.options, "--config", tmp_path / "experiments.toml") as worker:
        traffic, digests = threading.Thread(target=shop), [None]
        traffic.start()
        try:
            eventually(lambda: worker.status("checkout")["closed"])
            for _ in range(3):
                report = topics.replay(digests[-1])
                assert report.difference is None
                digests.append(report.digest)
            live = run("export", *topics.options, "--out", tmp_path / "live", "--json")
        finally:
            stopping.set()
            traffic.join()
        status = worker.wait_status("checkout", closed=len(units))
    assert len(set(digests)) == 4
    assert (live.code, live.out) == (0, run("replay", tmp_path / "live", "--json").out)

    settled = json.loads(
        run("replay", *topics.options, "--expect", json.loads(live.out)["digest"], "--json").out
    )
    assert settled["experiments"] == [status]
    assert settled["counts"]["decisions"]["matched"] == len(units)
    assert "closed to outcomes" in run("explain", "checkout", "u0", *topics.options).out

    # The worker has committed its positions, so even the loss of the whole tail is no mere delay.
    decisions = f"{topics.prefix}.decisions"
    topics.admin.delete_topics([decisions])
    eventually(lambda: decisions not in topics.admin.list_topics())
    topics.admin.create_topics(
        {decisions: {"num_partitions": 1, "replication_factor": 1}}, wait_for_metadata=True
    )
    emptied = run("replay", *topics.options)
    assert emptied.code == 1
    assert "is missing" in emptied.out


def test_decisions_may_be_repeated_mixed_moved_and_expired(topics, logs, shop, tmp_path):
    first, second = decisions_of(logs, 0), decisions_of(logs, 1)
    load_logs(topics.deployment, logs)
    mixed = [line for pair in zip(first[:200], second[:200], strict=True) for line in pair]
    topics.send("decisions", [*mixed, *first[150:], *first[5:9]])
    topics.send("decisions", second[200:], partition=1)
    report = topics.replay()
    assert (report.digest, report.counts.decisions.repeats) == (shop.report.digest, 54)

    topics.expire("decisions", 0, before=51)
    with logs_of(topics.deployment) as stored:
        counts = export(stored, tmp_path / "archive").counts.decisions
    assert (counts.unchecked, counts.matched) == (51 - 4, len(first + second) - 51 + 4)
    assert replay_archive(tmp_path / "archive").counts.decisions == counts

    topics.send("decisions", [first[0].replace(b'"epoch":0', b'"epoch":1')], partition=1)
    offset = len(second) - 200
    assert f"partition 1 of {topics.prefix}.decisions, from offset {offset})" in topics.replay().difference


def test_expiry_excuses_neither_a_later_gap_nor_a_stray_record_nor_a_lost_log(topics, logs):
    first = decisions_of(logs, 0)
    load_logs(topics.deployment, logs)
    topics.send("decisions", [*first[:99], *first[100:]])
    topics.expire("decisions", 0, before=10)
    assert f"decision {json.loads(first[99])['id']} is missing" in topics.replay().difference
    topics.send("decisions", [first[99] + b"\n" + first[98]])
    assert "a published decision" in topics.replay().difference
    topics.send("decisions", [b"hello"])
    assert "is 'hello', and no exposure" in topics.replay().difference
    topics.expire("tallies", 0, before=3)
    assert topics.replay().difference == "record 0 of the tally log is missing"


def test_an_epoch_that_lands_while_the_ends_are_read_is_left_out(topics, logs, shop, monkeypatch):
    load_logs(topics.deployment, logs)
    admin, tallies = topics.deployment.admin, (f"{topics.prefix}.tallies", 0)
    offset_ranges = admin.offset_ranges

    def racing(partitions):
        offsets = offset_ranges(partitions)
        if tallies in offsets:
            topics.send("tallies", [pack(Change(START_MS, "checkout", "paused"))])
            epoch = Epoch("checkout", 99, "paused", [10**9 - 2, 1, 1], 0, None)
            topics.send("shards", [pack(Epochs(offsets[tallies].stop, 1, [epoch]))])
        return offsets

    monkeypatch.setattr(admin, "offset_ranges", racing)
    assert topics.replay().digest == shop.report.digest
