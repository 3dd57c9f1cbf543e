"""Records as other teams write them: by confluent-kafka's own serializers, which register their schemas."""

import json
import subprocess
import sys
import tempfile
from datetime import datetime
from functools import cache
from pathlib import Path

import confluent_kafka.schema_registry.protobuf  # noqa: F401, for Confluent's own .proto files
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, topic_subject_name_strategy
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

# The default first asks for a part of the API that only Confluent's registry has.
BY_TOPIC = {"subject.name.strategy": topic_subject_name_strategy}
BUILT_IN = [
    *(
        f"google/protobuf/{name}.proto"
        for name in ("descriptor", "duration", "struct", "timestamp", "wrappers")
    ),
    "google/type/money.proto",
    "confluent/meta.proto",
    "confluent/type/decimal.proto",
]


def avro_writer(url, topic, schema, references=(), **settings):
    """It takes a record, and the list of its headers if the id is to go there."""
    serialize = AvroSerializer(
        SchemaRegistryClient({"url": url}),
        Schema(json.dumps(schema), "AVRO", list(references)),
        conf=BY_TOPIC | settings,
    )
    return lambda record, headers=None: serialize(
        record, SerializationContext(topic, MessageField.VALUE, headers)
    )


def protobuf_writer(url, topic, message_class, **settings):
    """It takes a record in Protobuf's JSON form."""
    serialize = ProtobufSerializer(message_class, SchemaRegistryClient({"url": url}), BY_TOPIC | settings)
    return lambda record, headers=None: serialize(
        json_format.ParseDict(record, message_class()),
        SerializationContext(topic, MessageField.VALUE, headers),
    )


def message_classes(files):
    """A function from a message's full name to its class. `files` are texts by name."""
    built_in = [
        FileDescriptorProto.FromString(descriptor_pool.Default().FindFileByName(name).serialized_pb)
        for name in BUILT_IN
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "in").write_bytes(FileDescriptorSet(file=built_in).SerializeToString())
        for name, text in files.items():
            Path(folder, name).write_text(text)
        options = "-I.", "--descriptor_set_in=in", "--include_imports", "--descriptor_set_out=out"
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *files], cwd=folder, check=True)
        compiled = FileDescriptorSet.FromString(Path(folder, "out").read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for file in compiled.file:
        pool.AddSerializedFile(file.SerializeToString())
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def avro_record(name, /, **fields):
    """A field is its type, or a table with its type and more."""
    described = [
        each if isinstance(each, dict) and "aliases" in each else {"type": each} for each in fields.values()
    ]
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": key} | each for key, each in zip(fields, described, strict=True)],
    }


_MILLIS = {"type": "long", "logicalType": "timestamp-millis"}
SEGMENT_AVRO = avro_record(
    "Call",
    anonymousId="string",
    context=avro_record(
        "Context",
        library=avro_record("Library", name="string", version="string"),
        locale="string",
        page=avro_record("Page", path="string", title="string", url="string"),
        userAgent="string",
        campaign=avro_record("Campaign", name="string", source="string", medium="string"),
        traits=avro_record("Traits", email="string", interests={"type": "array", "items": "string"}),
    ),
    event=["null", "string"],
    integrations={"type": "map", "values": "boolean"},
    messageId="string",
    properties={"type": "map", "values": ["null", "boolean", "long", "double", "string"]},
    receivedAt=_MILLIS,
    sentAt=_MILLIS,
    timestamp=_MILLIS,
    type={"type": "enum", "name": "Type", "symbols": ["track", "page", "identify"]},
    userId=["null", "string"],
)
SEGMENT_PROTO = """
syntax = "proto3";
import "google/protobuf/struct.proto";
import "google/protobuf/timestamp.proto";
message Call {
  enum Type { track = 0; page = 1; identify = 2; }
  string anonymous_id = 1;
  Context context = 2;
  string event = 3;
  map<string, bool> integrations = 4;
  string message_id = 5;
  google.protobuf.Struct properties = 6;
  google.protobuf.Timestamp received_at = 7;
  google.protobuf.Timestamp sent_at = 8;
  google.protobuf.Timestamp timestamp = 9;
  Type type = 10;
  string user_id = 11;
}
message Context {
  message Library { string name = 1; string version = 2; }
  message Page { string path = 1; string title = 2; string url = 3; }
  message Campaign { string name = 1; string source = 2; string medium = 3; }
  message Traits { string email = 1; repeated string interests = 2; }
  Library library = 1;
  string locale = 2;
  Page page = 3;
  string user_agent = 4;
  Campaign campaign = 5;
  Traits traits = 6;
}
"""


@cache
def _segment_message():
    return message_classes({"segment.proto": SEGMENT_PROTO})("Call")


def segment_writer(format_, url, topic):
    """It takes one of Segment's calls as JSON, and gives the same in this format."""
    if format_ == "json":
        return lambda call: call
    if format_ == "protobuf":
        write_message = protobuf_writer(url, topic, _segment_message())
        return lambda call: write_message(json.loads(call))
    write = avro_writer(url, topic, SEGMENT_AVRO)

    def as_avro(call):
        record = {"event": None} | json.loads(call)
        times = {key: datetime.fromisoformat(record[key]) for key in ("receivedAt", "sentAt", "timestamp")}
        return write(record | times)

    return as_avro
