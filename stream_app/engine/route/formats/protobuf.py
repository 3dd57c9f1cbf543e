"""Protobuf records, read with the descriptors of their writer's files."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.message import DecodeError

from stream_app.engine.route.formats import leaves
from stream_app.engine.route.formats.framing import UnreadableError
from stream_app.engine.route.formats.shapes import Array, Choice, Convert, Field, Leaf, Map, Record, Shape

MAX_NESTING = 32
MAX_INDEX_BYTES = 3
MAX_EXACT_INTEGER = 2**53

_TEXT = Leaf(lambda text: text if isinstance(text, str) else text.decode())  # proto2 does not check its text
_SCALARS = {
    FieldDescriptor.TYPE_DOUBLE: leaves.DOUBLE,
    FieldDescriptor.TYPE_FLOAT: leaves.SINGLE,
    FieldDescriptor.TYPE_BYTES: leaves.BINARY,
    FieldDescriptor.TYPE_STRING: _TEXT,
}


def _kind_of(value: Any) -> tuple[Shape, Any]:
    kind = value.WhichOneof("kind")
    return (_KINDS[kind], getattr(value, kind)) if kind in _KINDS else (leaves.PLAIN, None)


def _number(number: float) -> float | str:
    """A Value has only doubles, and an id of 42 must not become 42.0."""
    return int(number) if number.is_integer() and abs(number) <= MAX_EXACT_INTEGER else leaves.double(number)


def _inside(name: str, shape: Shape) -> Shape:
    return Choice(lambda message: (shape, getattr(message, name)))


_VALUE = Choice(_kind_of)
_STRUCT, _LIST = _inside("fields", Map(_VALUE)), _inside("values", Array(_VALUE))
_KINDS = {
    "number_value": Leaf(_number),
    "string_value": leaves.PLAIN,
    "bool_value": leaves.PLAIN,
    "struct_value": _STRUCT,
    "list_value": _LIST,
}
_WRAPPED = {"Double": leaves.DOUBLE, "Float": leaves.SINGLE, "Bytes": leaves.BINARY} | dict.fromkeys(
    ("Int64", "UInt64", "Int32", "UInt32", "Bool", "String"), leaves.PLAIN
)
_WELL_KNOWN: dict[str, Shape] = {
    **{f"google.protobuf.{name}Value": _inside("value", shape) for name, shape in _WRAPPED.items()},
    "google.protobuf.Value": _VALUE,
    "google.protobuf.Struct": _STRUCT,
    "google.protobuf.ListValue": _LIST,
    "google.protobuf.Timestamp": Leaf(lambda at: leaves.moment(at.seconds * 10**6 + at.nanos // 1000, "Z")),
    "google.protobuf.Duration": Leaf(lambda span: span.seconds + span.nanos / 10**9),
    "confluent.type.Decimal": Leaf(lambda number: leaves.decimal(number.value, number.scale)),
}


class ProtobufSchema:
    def __init__(self, files: Sequence[FileDescriptorProto]) -> None:
        """Each file comes after those that it imports, and the schema's own last. Raises ValueError."""
        self._pool, self._file = descriptor_pool.DescriptorPool(), files[-1]
        try:
            for file in files:
                self._pool.AddSerializedFile(file.SerializeToString())
        except TypeError as error:
            raise ValueError(str(error)) from None
        self._shapes = dict(_WELL_KNOWN)
        self._messages: dict[tuple[int, ...], tuple[Shape, Callable[[bytes], Any]]] = {}

    def read(self, data: bytes) -> tuple[Shape, Any]:
        indexes, start = ((0,), 1) if data[:1] == b"\0" else _message_indexes(data)
        if indexes not in self._messages:
            descriptor = self._pool.FindMessageTypeByName(self._name_at(indexes))
            message_class = message_factory.GetMessageClass(descriptor)
            self._messages[indexes] = self._message_shape(descriptor), message_class.FromString
        shape, parse = self._messages[indexes]
        try:
            return shape, parse(data[start:])
        except DecodeError:
            raise UnreadableError("the record ends too soon, or does not fit it") from None

    def _name_at(self, indexes: tuple[int, ...]) -> str:
        messages: Sequence[DescriptorProto] = self._file.message_type
        names = [self._file.package] if self._file.package else []
        for index in indexes:
            # No record is a map's entry, so a writer that points at one did not count them.
            if index < len(messages) and messages[index].options.map_entry:
                messages = [message for message in messages if not message.options.map_entry]
            if index >= len(messages):
                raise UnreadableError(f"it has no message at the indexes {list(indexes)}")
            names.append(messages[index].name)
            messages = messages[index].nested_type
        return ".".join(names)

    def _message_shape(self, message: Any) -> Shape:
        if message.full_name not in self._shapes:
            self._shapes[message.full_name] = Record(lambda: map(self._field, message.fields))
        return self._shapes[message.full_name]

    def _field(self, field: Any) -> Field:
        name, entry = field.name, field.message_type
        get: Convert = attrgetter(name)
        shape: Shape
        if entry and entry.GetOptions().map_entry:
            shape = Map(self._item_shape(entry.fields_by_name["value"]))
            if entry.fields_by_name["key"].type != FieldDescriptor.TYPE_STRING:
                get = _with_text_keys(name)
        elif field.is_repeated:
            shape = Array(self._item_shape(field))
        else:
            shape = self._item_shape(field)
            # Any other field is left out of the record just when it has its default, which is then its value.
            if field.has_presence and not field.has_default_value:
                get = _if_present(name)
        return Field(name, [field.json_name], get, shape)

    def _item_shape(self, field: Any) -> Shape:
        if field.message_type:
            return self._message_shape(field.message_type)
        if field.enum_type:
            names = {value.number: value.name for value in reversed(field.enum_type.values)}
            return Leaf(lambda number: names.get(number, number))
        return _SCALARS.get(field.type, leaves.PLAIN)


def _if_present(name: str) -> Convert:
    return lambda message: getattr(message, name) if message.HasField(name) else None


def _with_text_keys(name: str) -> Convert:
    return lambda message: {str(key).lower(): item for key, item in getattr(message, name).items()}


def _message_indexes(data: bytes) -> tuple[tuple[int, ...], int]:
    """Which of the file's messages it is, from the outermost in; and where the message starts."""
    count, at = _read_index(data, 0)
    if not 0 < count <= MAX_NESTING:
        raise UnreadableError("the record's message indexes are damaged")
    indexes = []
    for _ in range(count):
        index, at = _read_index(data, at)
        indexes.append(index)
    return tuple(indexes), at


def _read_index(data: bytes, at: int) -> tuple[int, int]:
    """A zigzag varint that is not negative, and where it ends."""
    zigzag = 0
    for size, byte in enumerate(data[at : at + MAX_INDEX_BYTES]):
        zigzag |= (byte & 0x7F) << (7 * size)
        if byte < 0x80:
            if zigzag & 1:
                break
            return zigzag >> 1, at + size + 1
    raise UnreadableError("the record's message indexes are damaged")
