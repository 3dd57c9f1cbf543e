"""Avro and Protobuf sources on a real broker, with a real registry behind a proxy that can fail."""

import json
import time
from contextlib import closing

import pytest
from confluent_kafka.schema_registry import header_schema_id_serializer
from kafka import KafkaAdminClient, KafkaProducer
from msgspec.structs import replace

from stream_app.model.definitions import parse_definitions
from stream_app.runtime.kafka.registry.catalog import cautions
from stream_app.runtime.kafka.settings import RegistrySettings
from tests.support.registry_proxy import RegistryProxy
from tools.kafka.serializers import avro_record, avro_writer, message_classes, protobuf_writer
from tools.kafka.verifier import read_all
from tools.support.workers import Worker, armstream, eventually, new_prefix

FILE = """
[experiments.shop]
arms = ["a", "b"]
metrics = [{ name = "spend", kind = "sum", range = [0, 100] }]
window = "%s"
grace = "1s"

[sources.web]
topic = "%s"
format = "%s"
exposures = [{ where = { event = "seen" }, unit = "userId", experiment_name = "shop" }]
outcomes = [{ where = { event = "paid" }, unit = "userId", metric = "spend", value = "total" }]
"""
FIRST = avro_record("Event", coupon=["null", "string"], event="string", userId="string", total="long")
SECOND = avro_record(
    "Event",
    user={"type": "string", "aliases": ["userId"]},
    event="string",
    total=["null", "double"],
    nulls={"type": "array", "items": "null"},
)
PROTO = """
syntax = "proto3";
message Seen { enum Kind { seen = 0; } Kind event = 1; string user_id = 2; }
message Paid { string event = 1; string user_id = 2; double total = 3; }
"""
IN_HEADER = {"schema.id.serializer": header_schema_id_serializer}


class Team:
    def __init__(self, kafka, folder, producer):
        self.broker, self.prefix, self.topic = kafka.address, new_prefix(), new_prefix()
        self.target = "--broker", self.broker, "--topic-prefix", self.prefix
        self._folder, self._producer = folder, producer
        with KafkaAdminClient(bootstrap_servers=self.broker) as admin:
            admin.create_topics({self.topic: {"num_partitions": 2}}, wait_for_metadata=True)

    def file(self, format_, window="2s"):
        (self._folder / "experiments.toml").write_text(FILE % (window, self.topic, format_))
        return self._folder / "experiments.toml"

    def send(self, write, records, partition=0):
        for record in records:
            headers = []
            self._producer.send(self.topic, write(record, headers), headers=headers, partition=partition)
        self._producer.flush()

    def letters(self, *flags):
        listed = armstream("dead-letters", *self.target, *flags)
        assert listed.returncode == 0, listed.stderr
        return [json.loads(line) for line in listed.stdout.splitlines()]


@pytest.fixture
def team(kafka, tmp_path):
    with closing(KafkaProducer(bootstrap_servers=kafka.address)) as producer:
        yield Team(kafka, tmp_path, producer)


def spend(status):
    return sum(arm["totals"]["spend"] for arm in status["arms"])


def test_an_outage_across_a_restart_holds_windows_open_and_loses_nothing(team, registry):
    first, second = (avro_writer(registry.url, team.topic, schema) for schema in (FIRST, SECOND))
    with RegistryProxy(registry.url, "key:s3cret") as proxy:
        url = proxy.url.replace("//", "//key:s3cret@")
        arguments = *team.target, "--shards", 2, "--config", team.file("avro"), "--schema-registry", url
        with Worker(*arguments, "--log-level", "debug") as worker:
            team.send(first, [{"event": "seen", "userId": "early", "total": 0}])
            worker.wait_status("shop", closed=1)
            proxy.fault, proxy.paths = lambda path: (503, b""), []
            began_s = time.monotonic()
            team.send(
                second, [{"event": "paid", "user": f"u{n}", "total": 2.5, "nulls": []} for n in range(20)]
            )
            team.send(first, [{"event": "seen", "userId": f"u{n}", "total": 0} for n in range(20)], 1)
            worker.wait_status("shop", units=21)
            proxy.fault = lambda path: "hang" if len(proxy.paths) > 2 else (503, b"")
            time.sleep(5)  # longer than a window and its grace
            assert worker.request("/v1/assign", {"experiment": "shop", "unit": "by-http"})[0] == 200
            metrics = worker.request("/metrics")[1]
            assert 'armstream_source_held_partitions{cause="unavailable",source="web"} 1.0' in metrics
            assert f'armstream_lag_records{{partition="0",topic="{team.topic}"}} 20.0' in metrics
            assert (worker.status("shop")["closed"], worker.is_ready()) == (1, True)
            assert len(proxy.paths) <= 1 + (time.monotonic() - began_s) / 2
            proxy.fault = lambda path: (503, b"")
        assert (
            "source 'web' is held back, and no window closes: the schema registry answered 503"
            in worker.log()
        )
        with Worker(*arguments) as again:
            eventually(lambda: "is held back" in again.log())
            proxy.fault = lambda path: None
            assert spend(again.wait_status("shop", closed=22)) == 50
            assert "armstream_source_held_partitions{" not in again.request("/metrics")[1]
    assert "s3cret" not in worker.log() + again.log()
    assert team.letters() == []
    for role in ("shards", "tallies", "policies"):
        assert not any(b"s3cret" in each.value for each in read_all(team.broker, f"{team.prefix}.{role}"))
    assert armstream("replay", *team.target).returncode == 0


def test_dead_letters_are_listed_as_json_and_can_be_corrected(team, registry, tmp_path):
    with RegistryProxy(registry.url) as proxy:
        flags = "--schema-registry", proxy.url
        # Its value starts with a zero byte, as if the id were there.
        by_header = avro_writer(proxy.url, team.topic, FIRST, **IN_HEADER)
        second = avro_writer(proxy.url, team.topic, SECOND)
        paid = {"event": "paid", "user": "u", "total": None, "nulls": []}
        with Worker(*team.target, "--shards", 1, "--config", team.file("avro", "1h"), *flags) as worker:
            team.send(by_header, [{"event": "seen", "userId": "u", "total": 0}])
            team.send(second, [paid, paid | {"total": 1.0, "nulls": [None] * 2_000}])
            eventually(lambda: len(read_all(team.broker, f"{team.prefix}.dead-letters")) == 2)
            lacking, hostile = team.letters(*flags)
            assert lacking["event"] == paid | {"userId": "u"}
            assert lacking["error"].startswith("total: this field is missing")
            assert "bytes that cannot be shown: the record does not fit" in hostile["event"]
            assert "needs --schema-registry" in team.letters()[0]["event"]

            lacking["event"]["total"] = 7
            (tmp_path / "corrected").write_text(json.dumps(lacking))
            assert armstream("dead-letters", *team.target, "--resend", tmp_path / "corrected").returncode == 0
            assert worker.request("/v1/sources/web", {"event": "paid", "userId": "u", "total": 2})[0] == 202
            eventually(lambda: sum(arm["so_far"]["spend"] for arm in worker.status("shop")["arms"]) == 9)


def test_protobuf_messages_of_two_types_with_ids_in_values_and_in_headers(team, registry):
    messages = message_classes({"events.proto": PROTO})
    with RegistryProxy(registry.url) as proxy:
        seen = protobuf_writer(proxy.url, team.topic, messages("Seen"))
        paid = protobuf_writer(proxy.url, team.topic, messages("Paid"), **IN_HEADER)
        environment = {"ARMSTREAM_SCHEMA_REGISTRY": proxy.url}
        with Worker(*team.target, "--config", team.file("protobuf"), env=environment) as worker:
            for user in range(10):
                team.send(seen, [{"user_id": f"u{user}"}])
                team.send(paid, [{"event": "paid", "user_id": f"u{user}", "total": user}])
            assert spend(worker.wait_status("shop", closed=10)) == 45
    assert read_all(team.broker, f"{team.prefix}.dead-letters") == []


def test_a_source_that_cannot_be_read_is_refused_early(team, registry):
    avro_writer(registry.url, team.topic, FIRST)({"event": "seen", "userId": "u", "total": 0})
    apply, right = ("experiment", "apply"), ("--schema-registry", registry.url)
    for words, format_, flags, said in [
        (("worker", "--config"), "avro", (), "format avro needs --schema-registry URL"),
        (apply, "protobuf", right, "the registry has a schema of 'avro'"),
        (apply, "avro", ("--schema-registry", f"{registry.url}/typo"), "not as a schema registry does"),
    ]:
        done = armstream(*words, team.file(format_), *team.target, *flags)
        assert (done.returncode, said in done.stderr) == (2, True), done.stderr
    (source,) = parse_definitions(team.file("avro").read_text()).sources
    assert cautions([source], RegistrySettings(registry.url)) == []
    assert "not checked without --schema-registry" in cautions([source], None)[0]
    assert "has no subject" in cautions([replace(source, topic="other")], RegistrySettings(registry.url))[0]
