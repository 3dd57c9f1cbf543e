"""The Kafka worker against a real broker, fed by kafka-python."""

import json
import os
import struct
import time
from collections import Counter
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from stream_app.cli.options import Target
from stream_app.errors import ArmstreamError
from stream_app.runtime.kafka.wire.batches import HEADER, batches_of, seal
from tools.benchmarks.backlog import Batch, load
from tools.kafka import end_to_end
from tools.kafka.local import REPO, free_ports
from tools.kafka.verifier import read_all
from tools.support.workers import Worker, armstream, eventually, new_prefix

CONFIG = """
[experiments.shop]
arms = ["a", "b"]
metrics = [{ name = "spend", kind = "sum", range = [0, 100] }]
window = "2s"
grace = "1s"
"""


class Cluster:
    def __init__(self, kafka, folder):
        self.broker, self.prefix, self.config = kafka.address, new_prefix(), folder / "experiments.toml"
        self.config.write_text(CONFIG)
        self.target = "--broker", self.broker, "--topic-prefix", self.prefix
        self.admin = KafkaAdminClient(bootstrap_servers=self.broker)

    def worker(self, *more):
        return Worker(*self.target, "--config", self.config, "--shards", 2, *more)

    def create(self, role, partitions, **configs):
        topic = {f"{self.prefix}.{role}": {"num_partitions": partitions, "configs": configs}}
        self.admin.create_topics(topic, wait_for_metadata=True)

    def send(self, role, events, **options):
        """An event is a dict, raw bytes, or either with the arguments of `send`."""
        producer = KafkaProducer(bootstrap_servers=self.broker, **options)
        sent = []
        for event in events:
            value, how = event if isinstance(event, tuple) else (event, {})
            value = json.dumps(value).encode() if isinstance(value, dict) else value
            sent.append(producer.send(f"{self.prefix}.{role}", value, **how))
        places = [each.get(60) for each in sent]
        producer.close()
        return places

    def read(self, role):
        return read_all(self.broker, f"{self.prefix}.{role}")

    def decisions(self):
        return [json.loads(record.value) for record in self.read("decisions")]


@pytest.fixture
def cluster(kafka, tmp_path):
    cluster = Cluster(kafka, tmp_path)
    yield cluster
    cluster.admin.close()


def exposure(unit, **more):
    return {"experiment": "shop", "unit": unit, **more}


def spend(status):
    return sum(arm["totals"]["spend"] for arm in status["arms"])


def test_two_workers_find_the_best_arm_and_match_the_shops_own_books(kafka, tmp_path):
    end_to_end.run(kafka.address, 20_000, tmp_path, grace_s=8)


def test_any_producer_is_understood_and_bad_events_are_dead_lettered_whole(cluster):
    cluster.create("exposures", 3)
    cluster.create("outcomes", 1)
    with cluster.worker() as worker:
        for codec in (None, "gzip", "snappy", "lz4", "zstd"):
            events = [
                (exposure(f"{codec}-{n}"), {"key": os.urandom(4) if n % 2 else None}) for n in range(50)
            ]
            cluster.send("exposures", events, compression_type=codec, linger_ms=50)
        cluster.send("exposures", [struct.pack(">bi", 0, 17) + json.dumps(exposure("framed")).encode()])

        producer = KafkaProducer(bootstrap_servers=cluster.broker, transactional_id=new_prefix())
        producer.init_transactions()
        for unit in ("aborted", "committed", "aborted-too"):
            producer.begin_transaction()
            producer.send(
                f"{cluster.prefix}.exposures", json.dumps(exposure(unit)).encode(), partition=0
            ).get(60)
            producer.commit_transaction() if unit == "committed" else producer.abort_transaction()
        producer.close()

        bad = [
            ("malformed", b"\xff\xfe"),
            ("malformed", None),
            ("malformed", b'{"experiment": "shop", "unit": NaN}'),
            ("invalid", b'{"experiment": "shop"}'),
            ("invalid", b'{"experiment": "shop", "unit": 1, "ts": "2026-01-01"}'),
            ("unknown_experiment", b'{"experiment": "shoop", "unit": 1}'),
            ("oversized", json.dumps(exposure(1, padding="x" * 20_000_000)).encode()),
        ]
        how = {"partition": 1, "key": b"key", "headers": [("trace", b"7")]}
        mixed = [
            each for n, (_, value) in enumerate(bad) for each in ((value, how), (exposure(f"near-{n}"), how))
        ]
        places = cluster.send("exposures", mixed, compression_type="zstd", max_request_size=30_000_000)[::2]

        worker.wait_status("shop", closed=250 + 2 + len(bad))
        metrics = worker.request("/metrics")[1]
    units = {decision["unit"] for decision in cluster.decisions()}
    assert {"framed", "committed", "zstd-49", "near-6"} <= units
    assert not {"aborted", "aborted-too"} & units
    for letter, (reason, value), place in zip(cluster.read("dead-letters"), bad, places, strict=True):
        headers = {name: text.decode() for name, text in letter.headers}
        assert (letter.key, letter.value, headers["trace"]) == (b"key", value, "7")
        assert (headers["armstream.reason"], headers["armstream.offset"]) == (reason, str(place.offset))
        assert (headers["armstream.topic"], headers["armstream.partition"]) == (place.topic, "1")
    for reason, count in Counter(reason for reason, _ in bad).items():
        assert f'armstream_dead_letters_total{{reason="{reason}"}} {count}.0' in metrics


def test_records_that_cannot_be_copied_as_they_are_do_not_stop_the_topic(cluster):
    odd = b"x" * 40
    batch = batches_of(
        [(None, b"broken", [(odd.decode(), b"1")]), (None, json.dumps(exposure(1)).encode(), [])]
    )[0]
    unreadable = seal(batch.replace(odd, b"\xff" * 40)[HEADER.size :], 2)
    with cluster.worker() as worker:
        load(cluster.broker, cluster.prefix, [Batch("exposures", 0, unreadable)])
        huge = [(os.urandom(50_000) * 200, {"partition": 0}), (exposure(2), {"partition": 0})]
        cluster.send("exposures", huge, compression_type="zstd", max_request_size=30_000_000)
        worker.wait_status("shop", closed=2)
    first, second = cluster.read("dead-letters")
    assert (first.value, first.headers[0]) == (b"broken", ("\\xff" * 40, b"1"))
    assert second.value == huge[0][0][: 256 * 1024]
    assert dict(second.headers)["armstream.offset"] == b"2"
    assert int(dict(second.headers)["armstream.truncated"]) > 10_000_000


@pytest.mark.parametrize(
    ("role", "configs", "message"),
    [
        ("decisions", {}, "has been written to before"),
        ("dead-letters", {"cleanup.policy": "compact"}, "is compacted"),
        ("dead-letters", {"max.message.bytes": "10000"}, "must have at least 1000000"),
    ],
)
def test_an_output_topic_that_would_lose_records_is_refused(cluster, role, configs, message):
    cluster.create(role, 1, **configs)
    cluster.send(role, [(b"old", {"key": b"k"})])
    refused = armstream("experiment", "apply", cluster.config, *cluster.target, "--shards", 1)
    assert (refused.returncode, message in refused.stderr) == (2, True), refused.stderr


def test_a_waiting_backlog_with_one_future_stamp_loses_no_outcome(cluster):
    cluster.create("exposures", 1)
    cluster.create("outcomes", 1)
    hour_ago, next_year = int(time.time() * 1000) - 3_600_000, int(time.time() * 1000) + 3 * 10**10
    stamps = [{"timestamp_ms": hour_ago + 5_000 * unit} for unit in range(100)]
    stray = {"timestamp_ms": int(time.time() * 1000) + 3_000_000}
    cluster.send(
        "exposures",
        [(exposure("stray", ts=next_year), stray), *zip(map(exposure, range(100)), stamps, strict=True)],
    )
    outcomes = [{"unit": unit, "metric": "spend", "value": 0.1} for unit in range(100)]
    cluster.send(
        "outcomes", [({"unit": "nobody", "metric": "spend"}, stray), *zip(outcomes, stamps, strict=True)]
    )
    with cluster.worker() as worker:
        status = worker.wait_status("shop", closed=101)
    assert (spend(status), status["late_outcomes"]) == (pytest.approx(10), 0)


def test_a_recreated_topic_is_a_new_source_and_a_restart_repeats_nothing(cluster):
    cluster.create("exposures", 3)  # it comes back with fewer
    with cluster.worker() as worker:
        cluster.send("exposures", map(exposure, range(20)))
        worker.wait_status("shop", units=20)
        cluster.admin.delete_topics([f"{cluster.prefix}.exposures"])
        eventually(lambda: f"{cluster.prefix}.exposures" not in cluster.admin.list_topics())
        cluster.create("exposures", 1)
        cluster.send("exposures", map(exposure, range(10, 50)))
        worker.wait_status("shop", closed=50)
        assert worker.stop() == 0
    with cluster.worker() as worker:
        cluster.send("exposures", [exposure(50), exposure(0)])
        worker.wait_status("shop", closed=51)
    assert Counter(decision["reason"] for decision in cluster.decisions()) == {"new": 51, "sticky": 11}


def test_input_that_expired_with_the_groups_offsets_is_counted(cluster):
    def expire(before):
        cluster.admin.delete_records({TopicPartition(f"{cluster.prefix}.exposures", 0): before})

    cluster.create("exposures", 1)
    cluster.send("exposures", map(exposure, range(10)))
    expire(4)
    with cluster.worker() as worker:
        worker.wait_status("shop", units=6)
    assert "unread" not in worker.log(), "what expired before the first start was never ours"
    cluster.send("exposures", map(exposure, range(10, 20)))
    expire(17)
    cluster.admin.delete_groups([cluster.prefix])
    assert cluster.admin.list_group_offsets({cluster.prefix: None}) == {cluster.prefix: {}}
    with cluster.worker() as worker:
        worker.wait_status("shop", units=9)
        eventually(lambda: "armstream_expired_records_total 7.0" in worker.request("/metrics")[1], 20)
    assert "exposures[0] lost offsets 10 to 16 unread" in worker.log()


def test_a_deployment_keeps_its_topics_until_it_is_stopped_and_moved(cluster, monkeypatch):
    orders = f"{cluster.prefix}.orders"
    usual = Target(cluster.broker, topic_prefix=cluster.prefix)
    renamed = Target(cluster.broker, topic_prefix=cluster.prefix, outcomes_topic=orders)
    with cluster.worker("--outcomes-topic", orders) as worker:
        renamed.open().close()
        assert armstream("status", *cluster.target).returncode == 0
        with pytest.raises(
            ArmstreamError, match=f"has --outcomes-topic {orders}, not {cluster.prefix}.outcomes"
        ):
            usual.open(create=True)
        assert f"{cluster.prefix}.outcomes" not in cluster.admin.list_topics()
        with pytest.raises(ArmstreamError, match="needs every other worker stopped"):
            usual.open(create=True, change_topics=True)

        # As if another worker had started at the same moment, and had been first.
        monkeypatch.setattr("stream_app.runtime.kafka.admin.Admin.members", lambda _: [])

        def has_given_way():
            usual.open(create=True, change_topics=True).close()
            return worker.process.poll() is not None

        eventually(has_given_way, 30)
    assert worker.process.returncode == 2
    assert f"has --outcomes-topic {cluster.prefix}.outcomes, not {orders}" in worker.log()
    with usual.open(change_topics=True), usual.open() as moved:
        assert list(moved.table().experiments) == ["shop"]
    with pytest.raises(ArmstreamError, match=f"not {orders}"):
        renamed.open()


def test_a_worker_names_a_stranger_in_its_group_and_exits(cluster):
    def has_members():
        return cluster.admin.describe_groups([cluster.prefix])[cluster.prefix]["members"]

    cluster.create("decisions", 1)
    stranger = KafkaConsumer(
        f"{cluster.prefix}.decisions", bootstrap_servers=cluster.broker, group_id=cluster.prefix
    )
    with closing(stranger):
        eventually(lambda: stranger.poll(500) or has_members())
        failed = armstream("worker", *cluster.target, "--shards", 1, "--port", *free_ports(1), timeout=40)
    assert (failed.returncode, "Traceback" in failed.stderr) == (2, False), failed.stderr
    assert "a consumer that is not an armstream worker is in it" in failed.stderr


STALLING_LEARN = """
import asyncio, os
from stream_app.runtime.kafka import learn_loop, worker

learn_loop.IDLE_WAIT_MS, learn_loop.STALL_S, worker.UNREADY_WARNING_S = 100, 1, 0
step = learn_loop.LearnLoop._step

async def step_unless_stalled(*arguments):
    await (asyncio.sleep(0.05) if os.path.exists(os.environ["STALL"]) else step(*arguments))

learn_loop.LearnLoop._step = step_unless_stalled
"""


def test_a_worker_is_not_ready_while_its_learn_is_stalled(cluster, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(STALLING_LEARN)
    stall = tmp_path / "stall"
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPO)]), "STALL": str(stall)}
    with Worker(*cluster.target, "--shards", 1, env=env) as worker:
        stall.touch()
        eventually(lambda: not worker.is_ready() and "not ready: learn has stalled" in worker.log(), 20)
        stall.unlink()
        assert eventually(worker.is_ready)


def test_commands_reach_the_shards_and_frozen_fields_are_refused(cluster):
    def answer(unit):
        decision = worker.request("/v1/assign", exposure(unit))[1]
        return decision["reason"], decision["arm"]

    with cluster.worker() as worker:
        _, arm = answer("old")
        assert armstream("experiment", "pause", "shop", *cluster.target).returncode == 0
        assert [answer("old"), answer("fresh")] == [("sticky", arm), ("paused", "a")]
        assert armstream("experiment", "ship", "shop", "b", *cluster.target).returncode == 0
        assert [answer("old"), answer("fresh")] == [("shipped", "b")] * 2
    status = json.loads(armstream("status", "shop", "--json", *cluster.target).stdout)
    assert (status["state"], status["shipped"], status["units"]) == ("shipped", "b", 1)
    assert "is shipped; it can be" in armstream("experiment", "resume", "shop", *cluster.target).stderr

    cluster.config.write_text(CONFIG.replace("2s", "3s"))
    refused = armstream("worker", *cluster.target, "--config", cluster.config, "--port", *free_ports(1))
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert "its window cannot change" in refused.stderr


def test_a_log_that_lost_records_stops_the_worker_instead_of_being_skipped(cluster):
    with cluster.worker() as worker:
        worker.request("/v1/assign", exposure(1))
    cluster.admin.delete_records({TopicPartition(f"{cluster.prefix}.shards", 1): 1})
    failed = armstream("worker", *cluster.target, "--port", *free_ports(1))
    assert (failed.returncode, "Traceback" in failed.stderr) == (2, False)
    assert f"offset 0 is not in partition 1 of topic {cluster.prefix}.shards" in failed.stderr

    cluster.admin.create_partitions({f"{cluster.prefix}.shards": 3})
    failed = armstream("worker", *cluster.target, "--port", *free_ports(1))
    assert "partitions of armstream's own topics cannot change" in failed.stderr


@pytest.mark.parametrize(
    "without",
    ["policies.CHECK_INTERVAL_S = 1e6", "policies.Policies.take = lambda *_: None"],
    ids=["checks", "Faust"],
)
def test_faust_keeps_the_table_current_and_so_does_the_worker_when_faust_brings_nothing(
    cluster, tmp_path, without
):
    (tmp_path / "sitecustomize.py").write_text(f"from stream_app.runtime.kafka import policies\n{without}\n")
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPO)])}
    with Worker(*cluster.target, "--config", cluster.config, "--shards", 1, env=env) as worker:
        for command, state in (("pause", "paused"), ("resume", "running")):
            assert armstream("experiment", command, "shop", *cluster.target).returncode == 0
            worker.wait_status(
                "shop", timeout_s=15, state=state
            )  # sooner than an idle worker's next watermark
