"""Route and its look-ups together, while the registry fails in each way that it can."""

import asyncio
import json
import logging
import ssl

import numpy as np
import pytest
import trustme
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

from stream_app.engine.learn.learning import Learn
from stream_app.engine.log.records import Apply, TopicStart, Watermark, read_shard_record
from stream_app.engine.pacing import Pacer
from stream_app.engine.policy_table import PolicyTable
from stream_app.engine.route.formats.holds import MAX_IDS_A_HOLD
from stream_app.engine.route.reading import Chunk, Fetch, Read, Share, Survey, TopicFacts
from stream_app.engine.route.spans import Spans
from stream_app.engine.route.stage import RouteStage
from stream_app.errors import ArmstreamError
from stream_app.model.definitions import parse_definitions
from stream_app.runtime.kafka.registry import catalog, client, lookups
from stream_app.runtime.kafka.settings import RegistrySettings
from stream_app.service.health import Health
from tests.support.registry_proxy import NOT_FOUND, RegistryProxy
from tools.kafka.local import free_ports
from tools.kafka.serializers import avro_record, avro_writer
from tools.support.rig import T0, design
from tools.support.workers import new_prefix

SOURCE = """
[sources.web]
topic = "%s"
format = "%s"
lost_schemas = %s
outcomes = [{ where = { event = "paid" }, unit = "user", metric = "purchase" }]
"""
UNKNOWN_ID = 9_000_000
BAD_ENUM = {"type": "enum", "name": "E", "symbols": ["a", "a"]}


class Routing:
    """One worker's route on a topic of two partitions, which are lists."""

    def __init__(self, registry, proxy):
        self.topic, self.partitions, self.letters, self.marks_ms = new_prefix(), [[], []], [], {}
        self.registry, self.proxy, self.health, self.now_ms = registry, proxy, Health(), T0
        self._table, self._learn = PolicyTable(), Learn(PolicyTable())
        self._facts = {name: TopicFacts(name, count) for name, count in (("e", 1), ("o", 1), (self.topic, 2))}
        self.apply()
        self.start(RegistrySettings(proxy.url))

    def apply(self, format_="avro", lost=()):
        sources = parse_definitions(SOURCE % (self.topic, format_, list(lost))).sources
        command = Apply(T0, [design()], sources, {self.topic: TopicStart(self.topic, [0, 0])})
        for row in self._learn.apply(self._learn.position, command).rows.items():
            self._table.follow(self._table.next_offset, *row)

    def start(self, settings):
        self.lookups = lookups.Lookups(catalog.Catalog(settings), self.health)
        share, schemas = Share([], [0]), self.lookups.schemas
        self.stage = RouteStage(Pacer(1), ("e", "o"), self._table, share, lambda _: 0, schemas)
        self.stage.start(self._facts, dict.fromkeys(self.stage.owned(self._facts), range(0)), {})

    def paid(self, subject=None, **more_fields):
        """Under a schema that no other test has."""
        schema = avro_record(f"{self.topic}.Event", event="string", user="string", **more_fields)
        write = avro_writer(self.registry.url, subject or self.topic, schema)
        return write({"event": "paid", "user": "u"} | dict.fromkeys(more_fields))

    @property
    def positions(self):
        return [self.stage.positions()[self.topic, number] for number in (0, 1)]

    @property
    def counted(self):
        return self.stage.counts["events", "outcome"]

    def run_until(self, condition):
        async def run():
            async with asyncio.timeout(60):
                while not condition():
                    self._step()
                    self.lookups.attend(self.stage)
                    await asyncio.sleep(0.002)
            held = self.health.held
            self.lookups.stop()
            return held

        return asyncio.run(run())

    def run_until_held(self):
        """And for some more rounds. Returns the metric's series."""
        self.run_until(lambda: self.health.held)
        until_ms = self.now_ms + 50 * 60_000
        return self.run_until(lambda: self.now_ms > until_ms and self.health.held)

    def run_to_the_end(self):
        return self.run_until(lambda: self.positions == list(map(len, self.partitions)))

    def _step(self):
        self.now_ms += 60_000
        reads, chunks = [], []
        for (_, number), position in self.stage.to_fetch().items():
            values, end = self.partitions[number][position:], len(self.partitions[number])
            for start in range(0, len(values), 7):
                chunks.append(_chunk(values[start : start + 7], len(reads), position + start, self.now_ms))
            reads += [Read(number, end, end, self.now_ms, self.now_ms)] if values else []
        ends = {(self.topic, number): len(values) for number, values in enumerate(self.partitions)}
        survey = Survey(self.now_ms, self._facts, ends, self._table.next_offset)
        writes = self.stage.step([Fetch(self.topic, reads, lambda: chunks, [])], survey, self.now_ms)
        assert all(offset == self.stage.positions()[at] for at, (offset, _) in writes.input_commits.items())
        for each in writes.rounds:
            self.letters += [(letter.offset, letter.problem.describe()) for letter in each.dead_letters]
            for record in (read_shard_record(data, 0, 0) for data in each.shard_records.get(0, [])):
                if isinstance(record, Watermark):
                    self.marks_ms = next(t for t in record.topics if t.id == self.topic).all_marks_ms(
                        record.at_ms
                    )


def _chunk(values, read, offset, stamp_ms):
    zeros = np.zeros(len(values), np.int64)
    lines, offsets = Spans.of(values), np.arange(len(values)) + offset
    return Chunk(lines, zeros + read, offsets, zeros + stamp_ms, zeros + 1, zeros)


def with_id(id_, record=b"12345"):
    return b"\0" + id_.to_bytes(4) + record[5:]


@pytest.fixture
def routing(registry, monkeypatch):
    for name in ("RETRY_PAUSE_S", "REQUEST_PAUSE_S", "CONFIRM_S"):
        monkeypatch.setattr(lookups, name, getattr(lookups, name) / 100)
    with RegistryProxy(registry.url) as proxy:
        yield Routing(registry, proxy)


@pytest.mark.parametrize(
    ("fault", "cause", "said"),
    [
        ("hang up", "unavailable", "does not answer"),
        ("hang", "unavailable", "does not answer (ReadTimeoutError)"),
        ((503, b""), "unavailable", "answered 503"),
        ((429, b""), "unavailable", "answered 429"),
        ((302, b""), "unavailable", "answered 302"),
        ((403, b""), "denied", "answered 403"),
        ((200, b"<html>"), "unavailable", "not as a schema registry does"),
        ((404, b'{"error_code": 404}'), "unavailable", "not as a schema registry does"),
        (NOT_FOUND, "missing_schema", "may be the wrong one"),
        ((200, b'{"schema": "[7"}'), "bad_schema", "not an Avro schema"),
        ((200, json.dumps({"schema": json.dumps(BAD_ENUM)}).encode()), "bad_schema", "not an Avro schema"),
    ],
)
def test_a_failing_registry_holds_only_what_needs_it_and_loses_nothing(
    routing, caplog, monkeypatch, fault, cause, said
):
    old, new = routing.paid(), routing.paid(extra="null")
    routing.partitions[0] += [old]
    routing.run_to_the_end()
    routing.proxy.fault = lambda path: fault
    routing.partitions[0] += [old] * 9 + [new, old, b"junk"] + [old] * 10
    routing.partitions[1] += [old] * 3
    failed_at_ms = routing.now_ms
    with monkeypatch.context() as patch:
        patch.setattr(client, "TIMEOUT_S", 0.1)
        routing.lookups._catalog._client = client.RegistryClient(RegistrySettings(routing.proxy.url))
        assert routing.run_until_held() == {("web", cause): 1}
    assert (routing.positions, routing.counted, routing.letters) == ([10, 3], 13, [])
    assert routing.marks_ms.get(0, 0) <= failed_at_ms < routing.marks_ms[1]
    (message,) = [record.message for record in caplog.records if record.levelno == logging.ERROR]
    assert said in message

    routing.proxy.fault = lambda path: None
    assert routing.run_to_the_end() == {}
    assert (routing.counted, [offset for offset, _ in routing.letters]) == (25, [12])
    assert routing.stage.counts["source_records", "web", "skipped"] == 0


def test_a_worker_without_a_registry_or_a_library_holds_the_source(routing, monkeypatch):
    routing.partitions[0] += [routing.paid()]
    routing.start(RegistrySettings(f"http://127.0.0.1:{free_ports(1)[0]}"))
    assert routing.run_until_held() == {("web", "unavailable"): 1}
    routing.start(None)
    assert routing.run_until_held() == {("web", "no_registry"): 1}
    monkeypatch.setitem(catalog.LIBRARIES, "avro", ["not_installed.avro"])
    assert routing.run_until_held() == {("web", "no_library"): 1}
    routing.apply("json")
    routing.run_to_the_end()
    assert "not valid JSON" in routing.letters[0][1], "a changed source waits no longer"


def test_records_that_are_at_fault_are_dead_letters_with_their_causes(routing, registry):
    good, text = routing.paid(), 'syntax = "proto3"; message M {}'
    proto = SchemaRegistryClient({"url": registry.url}).register_schema(
        new_prefix(), Schema(text, "PROTOBUF")
    )
    lacking = avro_writer(registry.url, new_prefix(), avro_record("E", event="string"))
    routing.partitions[0] += [with_id(UNKNOWN_ID), b'{"event": "paid"}', with_id(proto), good[:-1], b""]
    routing.partitions[0] += [
        good[:-1] + b"\xff",
        lacking({"event": "seen"}),
        lacking({"event": "paid"}),
        good,
    ]
    routing.run_to_the_end()
    assert routing.letters == [
        (0, f"schema {UNKNOWN_ID}: the registry does not have it"),
        (1, "the record does not start with a zero byte and a schema's id"),
        (2, f"schema {proto}: it is a schema of protobuf, and the source's format is avro"),
        (3, f"schema {int.from_bytes(good[1:5])}: the record ends too soon"),
        (5, "a string is not UTF-8"),
        (7, "user: this field is missing (outcomes rule 1 of source 'web')"),
    ]
    fates = [
        routing.stage.counts["source_records", "web", fate] for fate in ("matched", "skipped", "refused")
    ]
    assert fates == [1, 2, 6]


def test_an_id_that_was_missing_is_read_once_it_is_registered(routing):
    old, new = routing.paid(), routing.paid(extra="null")
    routing.proxy.fault = lambda path: path.endswith(f"/{int.from_bytes(new[1:5])}") and NOT_FOUND
    routing.partitions[0] += [old, new]
    routing.run_to_the_end()
    routing.proxy.fault = lambda path: None
    routing.partitions[0] += [new]
    routing.run_to_the_end()
    assert (routing.counted, len(routing.letters)) == (2, 1)


def test_a_registry_that_is_slow_to_have_a_new_schema_makes_no_dead_letter(routing):
    routing.partitions[0] += [routing.paid()]
    answers = iter([NOT_FOUND])
    routing.proxy.fault = lambda path: next(answers, None)
    routing.run_to_the_end()
    assert (routing.counted, routing.letters) == (1, [])


def test_a_schema_that_the_registry_lost_holds_the_source_until_it_is_given_up(routing):
    good = routing.paid()
    routing.partitions[0] += [good] + [with_id(UNKNOWN_ID, good)] * (lookups.MAX_LETTERS_AN_ID + 1) + [good]
    assert routing.run_until_held() == {("web", "missing_schema"): 1}
    assert routing.letters == []
    routing.apply(lost=[UNKNOWN_ID])
    routing.run_to_the_end()
    assert (routing.counted, len(routing.letters)) == (2, lookups.MAX_LETTERS_AN_ID + 1)


def test_under_other_subjects_a_later_record_shows_that_it_is_the_right_registry(routing):
    routing.partitions[0] += [with_id(UNKNOWN_ID)]
    assert routing.run_until_held() == {("web", "missing_schema"): 1}
    routing.partitions[0] += [routing.paid(subject=new_prefix())]
    routing.run_to_the_end()
    assert (routing.counted, len(routing.letters)) == (1, 1)


def test_garbage_ids_cost_a_bounded_number_of_requests_and_memory(routing, monkeypatch):
    monkeypatch.setattr(lookups, "MAX_MISSING_IDS", MAX_IDS_A_HOLD)
    garbage = [with_id(UNKNOWN_ID + number) for number in range(2 * MAX_IDS_A_HOLD + 5)]
    routing.partitions[0] += [routing.paid(), *garbage * 2]
    routing.run_to_the_end()
    assert [offset for offset, _ in routing.letters] == list(range(1, 2 * len(garbage) + 1))
    assert len(routing.proxy.paths) < 3 * len(routing.letters)
    assert len(routing.lookups._missing) == MAX_IDS_A_HOLD


def test_a_field_is_found_by_its_alias_after_a_rename(routing, registry):
    renamed = avro_record("Paid", user_id={"type": "long", "aliases": ["user"]}, event="string")
    routing.partitions[0] += [routing.paid()]
    routing.partitions[0] += [
        avro_writer(registry.url, routing.topic, renamed)({"user_id": 7, "event": "paid"})
    ]
    routing.run_to_the_end()
    assert (routing.counted, routing.letters) == (2, [])


def test_text_is_asked_for_where_descriptors_fail(routing, registry):
    schema = Schema('syntax = "proto3"; message M { string event = 1; string user = 2; }', "PROTOBUF")
    id_ = SchemaRegistryClient({"url": registry.url}).register_schema(routing.topic, schema)
    routing.proxy.fault = lambda path: "format=serialized" in path and (500, b"")
    routing.apply("protobuf")
    routing.partitions[0] += [with_id(id_) + b"\0\x0a\4paid\x12\1u"]
    routing.run_to_the_end()
    assert routing.counted == 1


@pytest.mark.parametrize(
    ("text", "said"),
    [("message M { Gone a = 1; }", '"Gone" is not defined'), ('import "gone.proto";', "gone.proto")],
)
def test_text_that_does_not_compile_holds_the_source_with_protocs_words(routing, caplog, text, said):
    answer = json.dumps({"schemaType": "PROTOBUF", "schema": f'syntax = "proto3"; {text}'})
    routing.proxy.fault = lambda path: (200, answer.encode())
    routing.apply("protobuf")
    routing.partitions[0] += [with_id(1) + b"\0"]
    assert routing.run_until(lambda: routing.health.held) == {("web", "bad_schema"): 1}
    assert said in caplog.text


def test_a_login_and_an_authority_of_its_own(registry, tmp_path):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file := tmp_path / "ca.pem")
    id_ = SchemaRegistryClient({"url": registry.url}).register_schema(new_prefix(), Schema('"long"', "AVRO"))
    with RegistryProxy(registry.url, "key:s3cret/@é", tls) as proxy:
        in_url = proxy.url.replace("//", "//key:s3cret%2F%40%C3%A9@") + "/"
        for right in (
            RegistrySettings(in_url, None, ca_file),
            RegistrySettings(proxy.url, "key:s3cret/@é\n", ca_file),
        ):
            assert json.loads(client.RegistryClient(right).by_id(id_, "avro").schema) == "long"
            assert "s3cret" not in repr(right)
        for wrong, said in [
            (RegistrySettings(in_url), "not trusted"),
            (RegistrySettings(proxy.url, "key:s3cret", ca_file), "answered 401"),
        ]:
            with pytest.raises(client.RegistryError, match=said) as raised:
                client.RegistryClient(wrong).by_id(id_, "avro")
            assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "given",
    [
        ["registry:8081"],
        ["http://key:s3cret/x@registry"],
        ["http://key:s3cret#@registry"],
        ["http://a:8081,http://b:8081"],
        ["http://key:s3cret@registry", "key:s3cret"],
        ["http://registry", "s3cret"],
        ["http://registry", None, "ca.pem"],
    ],
)
def test_settings_that_cannot_work_are_refused_without_their_secret(given):
    with pytest.raises(ArmstreamError, match="--schema-registry") as raised:
        RegistrySettings(*given)
    assert "s3cret" not in str(raised.value)
