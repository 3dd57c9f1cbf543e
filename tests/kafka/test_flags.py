"""Payloads, attributes and outages, with two workers and a broker of their own."""

import json
import signal
from types import SimpleNamespace

import pytest
from kafka import KafkaAdminClient

from stream_app.client import Client
from stream_app.client.kafka import DecisionReader, EventProducer
from tools.kafka.local import LocalKafka
from tools.support.workers import Worker, armstream, eventually

LARGE = {"a": "a" * 8_190, "b": "b" * 8_190}
DESIGN = '[experiments.%s]\narms = ["a", "b"]\nmetrics = [{ name = "m" }]\nwindow = "1h"\n%s\n'
CONFIG = "".join(
    DESIGN % each
    for each in {
        "large": f"payloads = {{ a = '{LARGE['a']}', b = '{LARGE['b']}' }}",
        "small": "payloads = { a = 1, b = 2 }\nexclude = { bot = [true] }",
        "shipped": "payloads = { b = { x = 1 } }",
        "stopped": "",
    }.items()
)
CONFIG += """
[sources.web]
topic = "tracks"
start = "earliest"

[[sources.web.exposures]]
where = { event = "seen" }
unit = "user"
experiment_name = "small"
attributes = { bot = "ua.bot" }
"""


@pytest.fixture(scope="module")
def site(kafka, tmp_path_factory):
    """`kafka` is asked for only to skip where there can be none."""
    config = tmp_path_factory.mktemp("flags") / "experiments.toml"
    config.write_text(CONFIG)
    with LocalKafka() as broker:
        with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
            admin.create_topics({"tracks": {"num_partitions": 1}}, wait_for_metadata=True)
        target = "--broker", broker.address
        workers = [Worker(*target, "--shards", 2, "--config", config) for _ in range(2)]

        def has_one_shard(worker):
            return worker.is_ready() and worker.request("/metrics")[1].count('.shards"}') == 1

        try:
            eventually(lambda: all(map(has_one_shard, workers)), what=lambda: [w.log() for w in workers])
            yield SimpleNamespace(broker=broker, target=target, workers=workers)
        finally:
            for worker in workers:
                worker.kill()


def test_attributes_reach_exclude_by_every_way_in_and_readers_get_payloads(site):
    worker, address = site.workers[0], site.broker.address
    ways = ("expose", "topic", "hook", "assign", "many")
    with (
        DecisionReader(address) as reader,
        EventProducer(address) as events,
        Client(worker.url, timeout=60) as client,
    ):
        for bot in (True, False):
            events.expose("small", f"expose-{bot}", attributes={"bot": bot})
            seen = {"event": "seen", "ua": {"bot": bot}}
            events.send("tracks", json.dumps(seen | {"user": f"topic-{bot}"}).encode())
            assert worker.request("/v1/sources/web", seen | {"user": f"hook-{bot}"})[0] == 202
            client.assign("small", f"assign-{bot}", attributes={"bot": bot})
        client.assign_many("small", ["many-True", "many-False"], attributes=[{"bot": True}, None])
        read = {}
        eventually(
            lambda: (
                read.update({e.unit: e for e in reader.poll(0.1) if e.experiment == "small"})
                or len(read) == 10
            )
        )
    assert {unit: each.reason for unit, each in read.items()} == {
        f"{way}-{bot}": "excluded" if bot else "new" for way in ways for bot in (True, False)
    }
    assert all(each.payload == {"a": 1, "b": 2}[each.arm] for each in read.values())


def test_the_largest_request_gets_the_largest_payloads(site):
    with Client(site.workers[0].url, timeout=120) as client:
        decisions = client.assign_many("large", range(10_000))
    assert [each.unit for each in decisions] == list(map(str, range(10_000)))
    assert all(each.payload == LARGE[each.arm] for each in decisions)


def test_ended_experiments_are_answered_while_kafka_is_frozen_or_gone(site):
    exposures = [{"experiment": name, "unit": 7, "ts": 1_800_000_000_000} for name in ("shipped", "stopped")]

    def logged(worker):
        code, decisions = worker.request("/v1/assign", exposures)
        return code == 200 and not decisions[0]["id"].startswith("unlogged-") and decisions

    def assert_answers(worker):
        code, decisions = worker.request("/v1/assign", exposures)
        assert code == 200
        assert all(each["id"].startswith("unlogged-") for each in decisions)
        assert [each | {"id": ""} for each in decisions] == [each | {"id": ""} for each in usual]
        flag = worker.request("/ofrep/v1/evaluate/flags/shipped", {"context": {"targetingKey": "u"}})[1]
        assert (flag["value"], flag["reason"]) == ({"x": 1}, "STATIC")
        assert worker.request("/readyz?partly")[0] == 200

    for command in (["ship", "shipped", "b"], ["stop", "stopped"]):
        assert armstream("experiment", *command, *site.target).returncode == 0
    for worker in site.workers:
        worker.wait_status("stopped", state="stopped")
    usual = eventually(lambda: logged(site.workers[0]))
    site.broker.send_signal(signal.SIGSTOP)
    try:
        for worker in site.workers:
            assert_answers(worker)
    finally:
        site.broker.send_signal(signal.SIGCONT)
    eventually(lambda: all(map(logged, site.workers)))
    site.broker.kill()
    for worker in site.workers:
        assert_answers(worker)
    assert site.workers[0].request("/v1/assign", [*exposures, {"experiment": "small", "unit": 7}])[0] == 503
