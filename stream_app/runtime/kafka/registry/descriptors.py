"""Descriptors of a Protobuf schema's files, whether a registry gives descriptors or their text."""

import binascii
import importlib
import re
import subprocess
import sys
import tempfile
from base64 import b64decode
from collections.abc import Iterable, Mapping
from pathlib import Path

from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import DecodeError

PROTOC_TIMEOUT_S = 20
# Serializers register no reference for Google's files or for Confluent's.
_GOOGLE_FILE = re.compile(r"google/(protobuf|type)/[a-z_]+\.proto")
_CONFLUENT_FILES = {
    "confluent/type/decimal.proto": """
        syntax = "proto3"; package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
    "confluent/types/decimal.proto": 'syntax = "proto3"; import public "confluent/type/decimal.proto";',
    "confluent/meta.proto": """
        syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
        message Rule { string name = 1; string doc = 2; string expr = 3; string sql = 4; }
        message Meta {
          string doc = 1; map<string, string> params = 2; repeated string tags = 3; repeated Rule rules = 4;
        }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }""",
}
_IMPORT = re.compile(r"""\bimport\s*(?:public|weak)?\s*["']([^"']+)["']""")
# Text that was made from a descriptor spells out its maps' entries, which protoc refuses. So an option that
# means nothing here marks them while it compiles.
_MAP_ENTRY, _MARK = re.compile(r"\boption\s+map_entry\b"), "no_standard_descriptor_accessor"


def files_of(schemas: Mapping[str, str]) -> list[FileDescriptorProto]:
    """`schemas` is by file name, and there and here a file comes after those that it imports.

    Raises ValueError.
    """
    files: dict[str, FileDescriptorProto] = {}
    for name, schema in schemas.items():
        _add(files, name, _descriptor(schema) or schema)
    return list(files.values())


def _add(files: dict[str, FileDescriptorProto], name: str, file: FileDescriptorProto | str) -> None:
    for imported in _IMPORT.findall(file) if isinstance(file, str) else file.dependency:
        if imported not in files and (built_in := _built_in(imported)):
            _add(files, imported, built_in)
    if name not in files:
        files[name] = _compile(file, files.values()) if isinstance(file, str) else file
        files[name].name = name


def _descriptor(schema: str) -> FileDescriptorProto | None:
    try:
        return FileDescriptorProto.FromString(b64decode(schema, validate=True))
    except (binascii.Error, ValueError, DecodeError):
        return None


def _built_in(name: str) -> FileDescriptorProto | str | None:
    if not _GOOGLE_FILE.fullmatch(name):
        return _CONFLUENT_FILES.get(name)
    try:
        module = importlib.import_module(name.removesuffix(".proto").replace("/", ".") + "_pb2")
    except ImportError:
        return None
    return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)


def _compile(text: str, imported: Iterable[FileDescriptorProto]) -> FileDescriptorProto:
    """In a process of its own, since protoc prints its complaints and may abort."""
    spelt_out = _MAP_ENTRY.search(text)
    with tempfile.TemporaryDirectory(prefix="armstream-protoc-") as folder:
        Path(folder, "registered-schema.proto").write_text(_MAP_ENTRY.sub(f"option {_MARK}", text), "utf-8")
        Path(folder, "in").write_bytes(FileDescriptorSet(file=imported).SerializeToString())
        arguments = ["-I.", "--descriptor_set_in=in", "--descriptor_set_out=out", "registered-schema.proto"]
        protoc = subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", *arguments],
            cwd=folder,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=PROTOC_TIMEOUT_S,
        )
        if protoc.returncode:
            raise ValueError(f"protoc says: {' '.join(protoc.stderr.split())[:300]}")
        (file,) = FileDescriptorSet.FromString(Path(folder, "out").read_bytes()).file
    if spelt_out:
        _restore_map_entries(file.message_type)
    return file


def _restore_map_entries(messages: Iterable[DescriptorProto]) -> None:
    for message in messages:
        message.options.map_entry |= getattr(message.options, _MARK)
        _restore_map_entries(message.nested_type)
