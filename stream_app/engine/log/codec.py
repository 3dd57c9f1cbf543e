"""Records to bytes and back. Whatever version was stored, a reader gets today's type."""

from functools import cache
from typing import Any, ClassVar, TypeVar

import cramjam
import msgspec

from stream_app.engine.log import framing
from stream_app.engine.log.upgraders import from_1, upgraded
from stream_app.errors import FormatError, NewerFormatError

# What reading a record raises if it has a good checksum, and yet no worker would write it.
_MISSHAPEN = (msgspec.DecodeError, cramjam.DecompressionError, ValueError, LookupError, TypeError)

encode = msgspec.msgpack.Encoder().encode


class Record(msgspec.Struct, array_like=True, gc=False):
    """After a release, any change to a type's fields or their meaning needs a new version and an upgrader."""

    kind: ClassVar[framing.Kind]
    version: ClassVar[int] = 2
    compressed: ClassVar[bool] = True

    def body_and_tail(self) -> tuple[bytes, bytes]:
        return encode(self), b""

    def attach_tail(self, tail: memoryview | bytes) -> None:
        if tail:
            raise ValueError("bytes follow its end")


R = TypeVar("R", bound=Record)


def pack(record: Record) -> bytes:
    body, tail = record.body_and_tail()
    return framing.seal(record.kind, record.version, body, record.compressed, tail)


def unpack(data: bytes, types: tuple[type[R], ...], what: str) -> R:
    """`what` names the record in errors."""
    try:
        is_first_format = framing.envelope_version(data) == 1
        kind, version, body, tail = (
            from_1.unseal(data, types[0].kind) if is_first_format else framing.unseal(data)
        )
        for type_ in types:
            if type_.kind == kind:
                record = decode(type_, version, body)
                record.attach_tail(tail)
                return record
        if kind > max(framing.Kind):
            raise NewerFormatError("is of a kind that this release does not know; upgrade armstream")
        raise FormatError("is damaged: it is of a kind that does not belong there")
    except FormatError as error:
        raise type(error)(f"{what} {error}") from None
    except _MISSHAPEN as error:
        raise FormatError(f"{what} is damaged: {error}") from None


def decode(type_: type[R], version: int, body: memoryview | bytes) -> R:
    if version == type_.version:
        return _decoder(type_).decode(body)  # type: ignore[no-any-return]
    if version > type_.version:
        raise NewerFormatError.of(version, type_.version)
    plain = upgraded(type_.kind, range(version, type_.version), msgspec.msgpack.decode(body))
    return msgspec.convert(plain, type_)


@cache
def _decoder(type_: Any) -> Any:
    return msgspec.msgpack.Decoder(type_)
