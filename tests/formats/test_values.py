"""What rules read in records that Confluent's serializers wrote, with schemas from a real registry."""

import json
import math
import random
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import msgspec
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient

from stream_app.engine.route.formats.framing import UnreadableError, unframe
from stream_app.engine.route.formats.shapes import wanted_of
from stream_app.engine.route.formats.transcoding import PICKING_ERRORS, json_form
from stream_app.engine.route.mapping import Mapper
from stream_app.engine.route.members import MemberFinder
from stream_app.engine.route.paths import PathReader
from stream_app.engine.route.spans import Spans
from stream_app.model.definitions import parse_definitions
from stream_app.runtime.kafka.registry.catalog import Catalog
from stream_app.runtime.kafka.settings import RegistrySettings
from tools.kafka import segment
from tools.kafka.serializers import avro_record, avro_writer, message_classes, protobuf_writer, segment_writer
from tools.support.workers import new_prefix

MOMENT = datetime(2027, 1, 2, 10, 0, 1, 234000, UTC)
GUID = UUID("0b0e6e3c-6f0f-4c58-9d0b-6f2f6d1a7e11")


@pytest.fixture(scope="module")
def read(registry):
    catalog = Catalog(RegistrySettings(registry.url))

    def read(format_, record):
        id_, data = unframe(record, None)
        return catalog.load(format_, id_).read(data)

    return read


def check(opened, expected):
    """In what is picked for the rules, and in the whole record as a dead letter shows it."""
    shape, value = opened
    for made in (shape.picker(wanted_of(expected))(value), json_form(None, shape, value)):
        reader = PathReader(expected)
        members = MemberFinder(reader.first_keys).find(Spans.encoding([made]))
        assert not members.broken
        columns = reader.values(members)
        assert {path: repr(found) for path, (found,) in columns.items()} == {
            path: repr(wanted) for path, wanted in expected.items()
        }


def logical(name, kind="long", /, **more):
    return {"type": kind, "logicalType": name, **more}


CARD, CASH = (
    avro_record("Card", last="string", at=logical("timestamp-millis")),
    avro_record("Cash", at="long"),
)
AVRO_CASES = {  # the type, what is written, and what paths below the field give
    "long": ("long", 2**63 - 1, {"": 2**63 - 1}),
    "boolean": ("boolean", False, {"": False}),
    "float": ("float", 19.99, {"": 19.99}),
    "nan": ("double", math.nan, {"": "NaN"}),
    "infinity": ("float", -math.inf, {"": "-Infinity"}),
    "text": ("string", 'é\n"', {"": 'é\n"', ".x": None}),
    "null": (["null", "string"], None, {"": None, ".x": None}),
    "optional": (["long", "null"], 0, {"": 0}),
    "union": (["null", "long", "string", "double"], "7", {"": "7"}),
    "null_in_union": (["null", "long", "string"], None, {"": None}),
    "logical_in_union": (
        ["string", logical("timestamp-micros")],
        MOMENT,
        {"": "2027-01-02T10:00:01.234000Z"},
    ),
    "records_in_union": ([CARD, CASH], ("Cash", {"at": 5}), {".at": 5, ".last": None}),
    "enum": ({"type": "enum", "name": "Arm", "symbols": ["off", "on"]}, "on", {"": "on"}),
    "map": (
        {"type": "map", "values": ["null", "long"]},
        {"a.b": 1, "0": 2},
        {r".a\.b": 1, ".0": 2, ".z": None},
    ),
    "array": (
        {"type": "array", "items": avro_record("Item", price="double")},
        [{"price": 1.5}, {"price": 2.5}],
        {".1.price": 2.5, ".2.price": None, ".price": None},
    ),
    "millis": (logical("timestamp-millis"), MOMENT, {"": "2027-01-02T10:00:01.234000Z"}),
    "nanos": (logical("timestamp-nanos"), 1798884001_234567_891, {"": "2027-01-02T10:00:01.234567Z"}),
    "local": (
        logical("local-timestamp-micros"),
        MOMENT.replace(tzinfo=None),
        {"": "2027-01-02T10:00:01.234000"},
    ),
    "no_time": (logical("timestamp-millis"), 2**62, {"": "a time outside the years 1 to 9999"}),
    "date": (logical("date", "int"), date(2027, 1, 2), {"": "2027-01-02"}),
    "decimal": (logical("decimal", "bytes", precision=9, scale=2), Decimal("-19.99"), {"": -19.99}),
    "whole_decimal": (
        logical("decimal", "fixed", name="D", size=9, precision=20),
        Decimal(2**60 + 1),
        {"": 2**60 + 1},
    ),
    "long_decimal": (
        logical("decimal", "bytes", precision=9),
        b"\1" * 100_000,
        {"": "a decimal that is too long"},
    ),
    "uuid": (logical("uuid", "string"), GUID, {"": str(GUID)}),
    "fixed_uuid": (logical("uuid", "fixed", name="U", size=16), GUID.bytes, {"": str(GUID)}),
    "unknown_logical": (logical("weeks", "int"), 3, {"": 3}),
    "bytes_of_text": ("bytes", b"u-1", {"": "u-1"}),
    "bytes": ({"type": "fixed", "name": "F", "size": 2}, b"\xff\0", {"": "/wA="}),
    "recursive": (
        avro_record("a.Node", n="int", next=["null", "Node"]),
        {"n": 1, "next": {"n": 2, "next": None}},
        {".next.n": 2, ".next.next.n": None},
    ),
}


@pytest.mark.parametrize("case", AVRO_CASES)
def test_an_avro_value(registry, read, case):
    kind, written, expected = AVRO_CASES[case]
    write = avro_writer(registry.url, new_prefix(), avro_record("Event", field=kind, after="string"))
    opened = read("avro", write({"field": written, "after": "end"}))
    check(opened, {f"field{path}": value for path, value in expected.items()} | {"after": "end"})


def test_avro_references_and_a_union_of_records_at_the_top(registry, read):
    client, topic = SchemaRegistryClient({"url": registry.url}), new_prefix()
    money, order = avro_record("shop.Money", cents="long"), avro_record("shop.Order", total="Money")
    to_money = SchemaReference("shop.Money", f"{topic}/money", 1)
    client.register_schema(to_money.subject, Schema(json.dumps(money), "AVRO"))
    client.register_schema(f"{topic}-order", Schema(json.dumps(order), "AVRO", [to_money]))
    references = [SchemaReference("shop.Order", f"{topic}-order", 1), to_money]
    write = avro_writer(registry.url, topic, ["shop.Money", "shop.Order"], references)
    check(read("avro", write(("shop.Order", {"total": {"cents": 5}}))), {"total.cents": 5, "cents": None})


COMMON = 'syntax = "proto3"; package common; message Item { double price = 1; }'
EVENTS = """
syntax = "proto3";
package shop;
import "common.proto";
import "confluent/meta.proto";
import "confluent/type/decimal.proto";
import "google/protobuf/duration.proto";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
import "google/type/money.proto";
message Other { string user_id = 1; }
message Event {
  message Inner { message Deepest { int32 depth = 1; } }
  enum Arm { CONTROL = 0; GREEN = 1; }
  string user_id = 1 [(confluent.field_meta) = { doc: "who", params: [{ key: "a", value: "b" }] }];
  int64 big = 2;
  bool flag = 3;
  Arm arm = 4;
  optional int32 maybe = 5;
  float price = 6;
  bytes raw = 7;
  oneof payment { string card = 8; int32 coins = 9; }
  repeated common.Item items = 10;
  map<string, common.Item> by_name = 11;
  map<int32, string> by_number = 12;
  google.protobuf.Timestamp at = 13;
  google.protobuf.Duration took = 14;
  google.protobuf.Int64Value wrapped = 15;
  google.protobuf.Struct properties = 16;
  confluent.type.Decimal total = 17;
  google.type.Money money = 18;
  Event parent = 19;
}
"""
ABSENT = [
    "maybe",
    "card",
    "coins",
    "items.0.price",
    "by_name.a.price",
    "at",
    "wrapped",
    "properties.a",
    "parent.big",
]
PROTOBUF_CASES = {
    "defaults": ({}, {"user_id": "", "big": 0, "flag": False, "arm": "CONTROL"} | dict.fromkeys(ABSENT)),
    "set_to_defaults": (
        {"maybe": 0, "coins": 0, "wrapped": "0", "parent": {}},
        {"maybe": 0, "coins": 0, "card": None, "wrapped": 0, "parent.big": 0},
    ),
    "scalars": (
        {
            "big": str(2**63 - 1),
            "arm": "GREEN",
            "price": 19.99,
            "raw": "/wA=",
            "parent": {"arm": 7, "price": "NaN"},
        },
        {
            "big": 2**63 - 1,
            "arm": "GREEN",
            "price": 19.99,
            "raw": "/wA=",
            "parent.arm": 7,
            "parent.price": "NaN",
        },
    ),
    "containers": (
        {"items": [{}, {"price": 2.5}], "by_name": {"a": {"price": 1.5}}, "by_number": {"7": "x"}},
        {
            "items.0.price": 0.0,
            "items.1.price": 2.5,
            "by_name.a.price": 1.5,
            "by_name.b": None,
            "by_number.7": "x",
        },
    ),
    "well_known": (
        {
            "at": "2027-01-02T10:00:01.234Z",
            "took": "1.5s",
            "total": {"value": "B88=", "scale": 2},
            "money": {"units": 3},
        },
        {"at": "2027-01-02T10:00:01.234000Z", "took": 1.5, "total": 19.99, "money.units": 3},
    ),
    "struct": (
        {"properties": {"id": 42, "x": 0.5, "no": None, "in": {"list": [False, "a"]}}},
        {"properties.id": 42, "properties.x": 0.5, "properties.no": None, "properties.in.list.0": False},
    ),
}


@pytest.fixture(scope="module")
def messages():
    return message_classes({"common.proto": COMMON, "events.proto": EVENTS})


@pytest.fixture(scope="module", params=["descriptor", "text"])
def protobuf(request, registry, messages):
    """This registry gives a schema back as it got it: a descriptor from Python, and text from Java."""
    client, topic = SchemaRegistryClient({"url": registry.url}), new_prefix()
    client.register_schema(f"{topic}-common", Schema(COMMON, "PROTOBUF"))
    text = Schema(EVENTS, "PROTOBUF", [SchemaReference("common.proto", f"{topic}-common", 1)])
    id_of_text = client.register_schema(f"{topic}-text", text).to_bytes(4)

    def write(name, record):
        written = protobuf_writer(registry.url, topic, messages(name))(record)
        return written if request.param == "descriptor" else b"\0" + id_of_text + written[5:]

    return write


@pytest.mark.parametrize("case", PROTOBUF_CASES)
def test_protobuf_values(read, protobuf, case):
    written, expected = PROTOBUF_CASES[case]
    check(read("protobuf", protobuf("shop.Event", written)), expected)


def test_message_indexes_choose_among_a_files_messages(read, protobuf):
    check(read("protobuf", protobuf("shop.Other", {"user_id": "u"})), {"user_id": "u", "big": None})
    check(read("protobuf", protobuf("shop.Event.Inner.Deepest", {"depth": 3})), {"depth": 3})
    framing = protobuf("shop.Other", {})[:5]
    for indexes in (b"", b"\2\x7e", b"\2\1", b"\xfe\xff\xff\xff\x0f", b"\x7e" * 100):
        with pytest.raises(UnreadableError, match="indexes"):
            read("protobuf", framing + indexes)


def framed(registry, text):
    client = SchemaRegistryClient({"url": registry.url})
    return b"\0" + client.register_schema(new_prefix(), Schema(text, "PROTOBUF")).to_bytes(4)


def test_proto2_has_only_the_defaults_that_it_declares(registry, read):
    text = 'syntax = "proto2"; message M { optional int32 a = 1 [default = 5]; optional int32 b = 2; }'
    check(read("protobuf", framed(registry, text) + b"\0"), {"a": 5, "b": None})


def test_text_that_spells_out_a_maps_entry(registry, read):
    entry = "message TagsEntry { option map_entry = true; string key = 1; int32 value = 2; }"
    text = f'syntax = "proto3"; message M {{ repeated TagsEntry tags = 1; {entry} }}'
    check(read("protobuf", framed(registry, text) + b"\0\x0a\5\x0a\1k\x10\7"), {"tags.k": 7})


def test_a_writer_that_does_not_count_a_maps_entry_among_the_messages(registry, read):
    text = 'syntax = "proto3"; message M { map<string, int32> tags = 1; message In { int32 n = 1; } }'
    check(read("protobuf", framed(registry, text) + b"\4\0\0\x08\7"), {"n": 7})


@pytest.mark.parametrize("format_", ["avro", "protobuf"])
def test_damaged_records_are_read_or_refused_and_nothing_else(registry, read, format_):
    rng = random.Random(1)
    whole = segment_writer(format_, registry.url, new_prefix())(segment.other_call(rng))
    refused = 0
    for _ in range(5_000):
        at, damage = (
            rng.randrange(5, len(whole)),
            rng.choice([rng.randbytes(2), b"\xfe" + b"\xff" * 8 + b"\1"]),
        )
        try:
            shape, value = read(format_, whole[:at] + damage + whole[at + rng.randrange(3) :])
            msgspec.json.encode(json_form(None, shape, value))
        except (UnreadableError, *PICKING_ERRORS):
            refused += 1
    assert refused > 2_500


def test_every_truncation_of_an_avro_record_is_refused(registry, read):
    whole = segment_writer("avro", registry.url, new_prefix())(segment.other_call(random.Random(1)))
    for size in range(len(whole)):
        with pytest.raises(UnreadableError):
            read("avro", whole[:size])
    with pytest.raises(UnreadableError, match="left over"):
        read("avro", whole + b"\0")


@pytest.mark.parametrize(
    ("kind", "valid", "hostile"),
    [
        ("string", "", b"\xfe" + b"\xff" * 7 + b"\x7f"),
        ({"type": "array", "items": "long"}, [], b"\xfe" + b"\xff" * 7 + b"\x7f\0"),
        ({"type": "array", "items": "null"}, [], b"\xfe" + b"\xff" * 7 + b"\x7f\0"),
        ({"type": "map", "values": "null"}, {}, b"\xfe" + b"\xff" * 7 + b"\x7f\0"),
        (["null", "Event"], None, b"\2" * 900_000 + b"\0"),
    ],
    ids=["string", "array", "array of nulls", "map", "depth"],
)
def test_a_hostile_length_is_refused(registry, read, kind, valid, hostile):
    framing = avro_writer(registry.url, new_prefix(), avro_record("Event", field=kind))({"field": valid})[:5]
    with pytest.raises(UnreadableError):
        read("avro", framing + hostile)


def test_a_local_timestamp_is_in_the_zone_of_its_source(registry, read):
    rules = '[sources.web]\nts = "at"\nzone = "Asia/Kolkata"\noutcomes = [{ unit = "user", metric = "buy" }]'
    schema = avro_record("Both", user="string", at=[logical("local-timestamp-micros"), "null"])
    record = avro_writer(registry.url, new_prefix(), schema)(
        {"user": "u1", "at": datetime(2027, 1, 2, 15, 30, 1, 234000)}
    )
    mapper = Mapper(parse_definitions(rules).sources[0])
    mapped = mapper.map([msgspec.json.encode(json_form(None, *read("avro", record)))], None)
    assert mapped.outcomes.ts_ms.tolist() == [round(MOMENT.timestamp() * 1000)]
