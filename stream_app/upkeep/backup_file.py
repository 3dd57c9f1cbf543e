"""The file that a backup is. docs/formats.md has its bytes."""

import hashlib
import os
import struct
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, TypeVar

import cramjam
import msgspec

from stream_app.engine.log.codec import encode
from stream_app.errors import ArmstreamError, FormatError, NewerFormatError
from stream_app.runtime.deployment import InputOffsets
from stream_app.runtime.files import give_name

MAGIC = b"armstream backup"
BACKUP_VERSION = 1
ZSTD_LEVEL = 1
_HEAD = struct.Struct(f">{len(MAGIC)}sH")
_NUMBER = struct.Struct(">Q")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 1024 * 1024

T = TypeVar("T")


class Contents(msgspec.Struct):
    """All but the shards' states. Positions are those of the deployment that was backed up."""

    taken_ms: int
    policy_rows: dict[str, bytes]  # as of the last tick
    tallies: list[bytes]  # those that the rows have not counted, in order
    input_offsets: InputOffsets
    read_until_ms: int  # it has all that the inputs had before this time
    next_id: int  # above the position in any decision's id
    units: int
    unconfirmed_decisions: int  # at most so many were drawn and not yet published


class _Index(msgspec.Struct):
    contents: Contents
    shards: Annotated[list[list[int]], msgspec.Meta(min_length=1)]  # where each one's parts are in the file


class BackupWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._hash, self._shards = file, hashlib.sha256(), dict[int, list[int]]()
        self._write(_HEAD.pack(MAGIC, BACKUP_VERSION))

    def add_shard(self, number: int, parts: Mapping[bytes, bytes]) -> None:
        self._shards[number] = list(map(self._add, parts.items()))

    def finish(self, contents: Contents) -> None:
        shards = [self._shards[number] for number in range(len(self._shards))]
        self._write(_NUMBER.pack(self._add(_Index(contents, shards))))
        self._file.write(self._hash.digest())

    def _add(self, value: object) -> int:
        at, frame = self._file.tell(), bytes(cramjam.zstd.compress(encode(value), ZSTD_LEVEL))
        self._write(_NUMBER.pack(len(frame)) + frame)
        return at

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self._file.write(data)


class BackupReader:
    """It is made only of a file whose every byte is as it was written."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self.path = file, path
        head = file.read(_HEAD.size)
        if len(head) < _HEAD.size or not head.startswith(MAGIC):
            raise FormatError(f"{path} is not a file that `armstream backup` wrote")
        if (version := _HEAD.unpack(head)[1]) > BACKUP_VERSION:
            raise NewerFormatError.of(version, BACKUP_VERSION, str(path))
        self._checked_bytes = checked_bytes = file.seek(0, os.SEEK_END) - _CHECKSUM_BYTES
        self.checksum = self._checksum_of(checked_bytes)
        if file.read() != self.checksum:
            raise FormatError(f"{path} is damaged or cut short: its checksum does not match")
        index = self._frame(self._number(checked_bytes - _NUMBER.size), _Index)
        self.contents, self._shards, self.shards = index.contents, index.shards, len(index.shards)

    def parts(self, shard: int) -> dict[bytes, bytes]:
        return dict(self._frame(at, tuple[bytes, bytes]) for at in self._shards[shard])

    def _checksum_of(self, size: int) -> bytes:
        running = hashlib.sha256()
        self._file.seek(0)
        for start in range(0, size, _BLOCK_BYTES):
            running.update(self._file.read(min(_BLOCK_BYTES, size - start)))
        return running.digest()

    def _bytes(self, at: int, size: int) -> bytes:
        if not _HEAD.size <= at <= self._checked_bytes - size:
            raise FormatError(f"{self.path} is damaged: a frame lies outside it")
        self._file.seek(at)
        return self._file.read(size)

    def _number(self, at: int) -> int:
        return int.from_bytes(self._bytes(at, _NUMBER.size))

    def _frame(self, at: int, type_: type[T]) -> T:
        frame = self._bytes(at + _NUMBER.size, self._number(at))
        try:
            return msgspec.msgpack.decode(memoryview(cramjam.zstd.decompress(frame)), type=type_)
        except (msgspec.DecodeError, cramjam.DecompressionError) as error:
            raise FormatError(f"{self.path} is damaged: {error}") from None


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise ArmstreamError(f"{path} exists; a backup never overwrites a file")


@contextmanager
def writing(path: Path) -> Iterator[BackupWriter]:
    """The file gets its name when the block has ended well. Only its owner can read it."""
    refuse_existing(path)
    try:
        descriptor, partial = tempfile.mkstemp(".partial", ".armstream-", path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield BackupWriter(file)
            give_name(Path(partial), path)
        finally:
            Path(partial).unlink(missing_ok=True)
    except OSError as error:
        refuse_existing(path)
        raise ArmstreamError(f"cannot write {path}: {error.strerror or error}") from None


@contextmanager
def reading(path: Path) -> Iterator[BackupReader]:
    try:
        with path.open("rb") as file:
            yield BackupReader(file, path)
    except OSError as error:
        raise ArmstreamError(f"cannot read {path}: {error.strerror or error}") from None
