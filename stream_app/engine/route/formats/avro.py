"""Avro records, read with their writer's schema.

fastavro gets a bare schema of the same encoding, so it converts no value that no rule reads, and a strange
one there refuses no record. The shapes convert the rest.
"""

from collections.abc import Sequence
from functools import partial
from io import BytesIO
from operator import itemgetter
from typing import Any, NamedTuple
from uuid import UUID

import fastavro
import msgspec
from fastavro.schema import SchemaParseException

from stream_app.engine.route.formats import leaves
from stream_app.engine.route.formats.framing import UnreadableError
from stream_app.engine.route.formats.shapes import Array, Choice, Field, Leaf, Map, Record, Shape

DAY_US = 86_400_000_000
UUID_BYTES = 16
_SCHEMA_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError, SchemaParseException)


class _Type(NamedTuple):
    bare: Any
    shape: Shape


def _timestamp(per_second: int, zone: str) -> Shape:
    return Leaf(lambda count: leaves.moment(count * 1_000_000 // per_second, zone))


_PRIMITIVES = {
    **{name: _Type(name, leaves.PLAIN) for name in ("null", "boolean", "int", "long")},
    "float": _Type("float", leaves.SINGLE),
    "double": _Type("double", leaves.DOUBLE),
    "bytes": _Type("bytes", leaves.BINARY),
    "string": _Type("bytes", Leaf(bytes.decode)),
}
# By the logical type and the type under it. On another type it means nothing, as the specification says.
_LOGICAL = {
    ("date", "int"): Leaf(lambda days: leaves.moment(days * DAY_US, "").removesuffix("T00:00:00")),
    **{
        (f"{kind}-{unit}", "long"): _timestamp(per_second, zone)
        for kind, zone in (("timestamp", "Z"), ("local-timestamp", ""))
        for unit, per_second in (("millis", 10**3), ("micros", 10**6), ("nanos", 10**9))
    },
}


class AvroSchema:
    def __init__(self, text: str, references: Sequence[str]) -> None:
        """Each reference comes after those that it uses. Raises ValueError."""
        try:
            types = _Types()
            for reference in references:
                types.of(msgspec.json.decode(reference), "")
            bare, self._shape = types.of(msgspec.json.decode(text), "")
            # Only for a record does fastavro keep what it parsed.
            self._bare = fastavro.parse_schema(_defined(_wrapper("value", bare, "Whole"), set()))
        except _SCHEMA_ERRORS as error:
            raise ValueError(f"it is not an Avro schema ({type(error).__name__}: {error})") from None

    def read(self, data: bytes) -> tuple[Shape, Any]:
        stream = BytesIO(data)
        try:
            record: Any = fastavro.schemaless_reader(stream, self._bare, handle_unicode_errors="replace")
        except EOFError:
            raise UnreadableError("the record ends too soon") from None
        except (ValueError, LookupError, OverflowError, RecursionError) as error:
            raise UnreadableError(f"the record does not fit it ({type(error).__name__})") from None
        if stream.tell() < len(data):
            raise UnreadableError("the record has bytes left over")
        return self._shape, record["value"]


class _Types:
    def __init__(self) -> None:
        self._named: dict[str, _Type] = {}
        self._names_given = 0

    def of(self, schema: Any, namespace: str) -> _Type:
        if isinstance(schema, list):
            return self._union([self.of(branch, namespace) for branch in schema])
        if isinstance(schema, str):
            known = _PRIMITIVES.get(schema) or self._named.get(f"{namespace}.{schema}")
            return known or self._named[schema]
        kind = schema["type"]
        if kind == "array":
            bare, shape = self.of(schema["items"], namespace)
            return _Type({"type": "array", "items": bare}, Array(shape))
        if kind == "map":
            bare, shape = self.of(schema["values"], namespace)
            return _Type({"type": "map", "values": bare}, Map(shape))
        if kind in ("record", "error", "enum", "fixed"):
            return self._define(schema, namespace)
        bare, shape = self.of(kind, namespace)
        return _Type(bare, _logical(schema) or shape)

    def _define(self, schema: dict[str, Any], namespace: str) -> _Type:
        name, namespace = schema["name"], schema.get("namespace", namespace)
        name = f"{namespace}.{name}" if namespace and "." not in name else name
        bare = {"type": schema["type"], "name": self._new_name()}
        if schema["type"] == "enum":
            self._named[name] = _Type(bare | {"symbols": schema["symbols"]}, leaves.PLAIN)
        elif schema["type"] == "fixed":
            self._named[name] = _Type(bare | {"size": int(schema["size"])}, _logical(schema) or leaves.BINARY)
        else:
            fields: list[Field] = []
            bare |= {"type": "record", "fields": []}
            self._named[name] = _Type(bare, Record(lambda: fields))
            for field in schema["fields"]:
                key, inner = field["name"], self.of(field["type"], name.rpartition(".")[0])
                bare["fields"].append({"name": key, "type": inner.bare})
                fields.append(Field(key, list(field.get("aliases") or ()), itemgetter(key), inner.shape))
        return self._named[name]

    def _union(self, branches: list[_Type]) -> _Type:
        others = [branch for branch in branches if branch.bare != "null"]
        if len(others) == 1:
            return _Type([branch.bare for branch in branches], others[0].shape)
        # A record of one field is encoded as that field is, and the field's name tells which branch was read.
        shapes = {f"branch{number}": branch.shape for number, branch in enumerate(branches)}
        bare = [
            _wrapper(key, each.bare, self._new_name()) for key, each in zip(shapes, branches, strict=True)
        ]

        def choose(wrapped: dict[str, Any]) -> tuple[Shape, Any]:
            ((key, value),) = wrapped.items()
            return shapes[key], value

        return _Type(bare, Choice(choose))

    def _new_name(self) -> str:
        self._names_given += 1
        return f"Type{self._names_given}"


def _logical(schema: dict[str, Any]) -> Shape | None:
    logical, kind = schema.get("logicalType"), schema["type"]
    if logical == "decimal" and kind in ("bytes", "fixed"):
        return Leaf(partial(leaves.decimal, scale=int(schema.get("scale", 0))))
    if logical == "uuid" and schema.get("size") == UUID_BYTES:
        return Leaf(lambda data: str(UUID(bytes=data)))
    return _LOGICAL.get((logical, kind)) if logical else None


def _wrapper(key: str, bare: Any, name: str) -> dict[str, Any]:
    return {"type": "record", "name": name, "fields": [{"name": key, "type": bare}]}


def _defined(bare: Any, seen: set[str]) -> Any:
    """With each named type written out where it is first used, and only named after that."""
    if isinstance(bare, list):
        return [_defined(branch, seen) for branch in bare]
    if isinstance(bare, str):
        return bare
    if "name" in bare:
        if bare["name"] in seen:
            return bare["name"]
        seen.add(bare["name"])
    inner = {key: _defined(bare[key], seen) for key in ("items", "values") if key in bare}
    if "fields" in bare:
        inner["fields"] = [field | {"type": _defined(field["type"], seen)} for field in bare["fields"]]
    return bare | inner
