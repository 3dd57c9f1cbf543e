"""How Confluent's serializers say which schema a record was written with."""

from collections.abc import Mapping
from typing import Any, Protocol
from uuid import UUID

from stream_app.engine.route.formats.shapes import Shape

SCHEMA_HEADER = "__value_schema_id"
# By the first byte: where the id or the GUID ends.
_ID, _ID_END = 0, 5
_GUID, _GUID_END = 1, 17

SchemaId = int | UUID


class UnreadableError(Exception):
    """The fault is the record's, so it is a dead letter."""


class Schema(Protocol):
    def read(self, data: bytes) -> tuple[Shape, Any]:
        """`data` is what follows the id. Raises UnreadableError."""


Schemas = Mapping[tuple[str, SchemaId], Schema]  # by a source's format too


def unframe(value: bytes, header: bytes | None) -> tuple[SchemaId, bytes]:
    """A header holds what would otherwise start the value, with Protobuf's message indexes."""
    if header is None:
        if len(value) < _ID_END or value[0] != _ID:
            raise UnreadableError("the record does not start with a zero byte and a schema's id")
        return int.from_bytes(value[1:_ID_END]), value[_ID_END:]
    if len(header) >= _GUID_END and header[0] == _GUID:
        return UUID(bytes=header[1:_GUID_END]), header[_GUID_END:] + value
    if len(header) >= _ID_END and header[0] == _ID:
        return int.from_bytes(header[1:_ID_END]), header[_ID_END:] + value
    raise UnreadableError(f"the header {SCHEMA_HEADER} holds no schema's id")
