"""Records to bytes and back. Whatever version was stored, a reader gets today's type."""

from functools import cache
from typing import Any, ClassVar, TypeVar

import cramjam
import msgspec
import numpy as np

from stream_app.engine.log import framing
from stream_app.engine.log.upgraders import from_1, upgraded
from stream_app.errors import FormatError, NewerFormatError

# What reading a record raises if it has a good checksum, and yet no worker would write it.
_MISSHAPEN = (msgspec.DecodeError, cramjam.DecompressionError, ValueError, LookupError, TypeError)

# No record's MessagePack begins so, since that would be a bare number.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_LEVEL = 3
# Twice the largest row. A few forged bytes could otherwise inflate to gigabytes.
MAX_DENSE_BYTES = 16 * 1024 * 1024

encode = msgspec.msgpack.Encoder().encode


class Record(msgspec.Struct, array_like=True, gc=False):
    """After a release, any change to a type's fields or their meaning needs a new version and an upgrader."""

    kind: ClassVar[framing.Kind]
    version: ClassVar[int] = 2
    compressed: ClassVar[bool] = True
    dense: ClassVar[bool] = False  # its body is a Zstandard frame, which is slower and smaller than Snappy

    def body_and_tail(self) -> tuple[bytes, bytes]:
        return encode(self), b""

    def attach_tail(self, tail: memoryview | bytes) -> None:
        if tail:
            raise ValueError("bytes follow its end")


R = TypeVar("R", bound=Record)


def pack(record: Record) -> bytes:
    body, tail = record.body_and_tail()
    if record.dense:
        body = bytes(cramjam.zstd.compress(body, _ZSTD_LEVEL))
    return framing.seal(record.kind, record.version, body, record.compressed and not record.dense, tail)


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
        if kind not in list(framing.Kind):
            raise NewerFormatError("is of a kind that this release does not know; upgrade armstream")
        raise FormatError("is damaged: it is of a kind that does not belong there")
    except FormatError as error:
        raise type(error)(f"{what} {error}") from None
    except _MISSHAPEN as error:
        raise FormatError(f"{what} is damaged: {error}") from None


def decode(type_: type[R], version: int, body: memoryview | bytes) -> R:
    if type_.dense and body[: len(_ZSTD_MAGIC)] == _ZSTD_MAGIC:
        room = np.empty(MAX_DENSE_BYTES, np.uint8).data  # only what is written of it takes memory
        body = room[: cramjam.zstd.decompress_into(body, room)]
    if version == type_.version:
        return _decoder(type_).decode(body)  # type: ignore[no-any-return]
    if version > type_.version:
        raise NewerFormatError.of(version, type_.version)
    plain = upgraded(type_.kind, range(version, type_.version), msgspec.msgpack.decode(body))
    return msgspec.convert(plain, type_)


@cache
def _decoder(type_: Any) -> Any:
    return msgspec.msgpack.Decoder(type_)
