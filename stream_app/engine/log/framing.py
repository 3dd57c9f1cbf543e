"""The envelope of everything stored: a mark, a format version, a compression flag, a checksum and a body."""

import struct
from typing import TypeVar

import cramjam
import msgspec
from xxhash import xxh3_64_intdigest

from stream_app.errors import FormatError

FORMAT_VERSION = 1
MARK = b"AS"
HEADER = struct.Struct(">2sBBQ")

T = TypeVar("T")
_encode = msgspec.msgpack.Encoder().encode


def pack(record: msgspec.Struct) -> bytes:
    body, compressed = _encode(record), getattr(record, "compressed", True)
    if compressed:
        body = bytes(cramjam.snappy.compress_raw(body))
    return HEADER.pack(MARK, FORMAT_VERSION, compressed, xxh3_64_intdigest(body, compressed)) + body


def unpack(data: bytes, decoder: "msgspec.msgpack.Decoder[T]", what: str) -> T:
    """`what` names the record in errors."""
    if len(data) < HEADER.size or not data.startswith(MARK):
        raise FormatError(f"{what} is damaged, or armstream did not write it")
    _, version, compressed, checksum = HEADER.unpack_from(data)
    if version != FORMAT_VERSION:
        raise FormatError(
            f"{what} has format version {version}, and this release reads version {FORMAT_VERSION}; "
            "upgrade armstream"
        )
    body = memoryview(data)[HEADER.size :]
    if xxh3_64_intdigest(body, compressed) != checksum:
        raise FormatError(f"{what} is damaged: its checksum does not match")
    try:
        return decoder.decode(memoryview(cramjam.snappy.decompress_raw(body)) if compressed else body)
    except (msgspec.DecodeError, cramjam.DecompressionError, UnicodeDecodeError) as error:
        raise FormatError(f"{what} is damaged: {error}") from None
