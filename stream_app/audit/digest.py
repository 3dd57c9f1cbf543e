"""A digest names the lengths of the logs and hashes that much of them, so it outlasts their growth."""

import hashlib
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stream_app.audit.background import Behind
from stream_app.audit.findings import Difference, quoted
from stream_app.audit.logs import PAGE_BYTES, Entry, Extent
from stream_app.engine.log.framing import Kind, kind_of, without_tail
from stream_app.errors import ArmstreamError

_LENGTH = struct.Struct(">Q")
_MARKS = (Kind.SAVE, Kind.BARRIER)


@dataclass(frozen=True)
class Digest:
    lengths: tuple[int, ...]  # of the tally log, then of each shard's
    sha256: str

    def __str__(self) -> str:
        return f"v1-{'.'.join(map(str, self.lengths))}-{self.sha256}"

    @classmethod
    def parse(cls, text: str) -> "Digest":
        match = re.fullmatch(r"v1-([0-9]{1,18}(?:\.[0-9]{1,18})+)-([0-9a-f]{64})", text.strip().lower())
        if not match:
            raise ArmstreamError(
                f"{quoted(text)} is not a digest; one looks like v1-12.345- and 64 hexadecimal digits"
            )
        return cls(tuple(map(int, match[1].split("."))), match[2])


def log_name(index: int) -> str:
    return f"shard {index - 1}" if index else "the tally log"


class LogHash:
    """It begins again after each mark where the log may be cut, so a savepoint can hold where it stood."""

    def __init__(self, extent: Extent, index: int) -> None:
        """Logs are numbered as in `Digest.lengths`."""
        self._marked = extent.savepoint.hashes[index] if extent.savepoint else None
        self._running = hashlib.sha256(self._marked or b"")
        self._updating = Behind[bytes](lambda page: self._running.update(page))
        self._pieces: list[bytes] = []
        self._size = 0

    def add(self, data: bytes) -> None:
        covered, self._marked = without_tail(data), None
        self._pieces += _LENGTH.pack(len(covered)), covered
        self._size += _LENGTH.size + len(covered)
        if kind_of(data) in _MARKS:
            self._marked = self.digest()
            self._running = hashlib.sha256(self._marked)
        elif self._size >= PAGE_BYTES:
            self._hand_on()

    def digest(self) -> bytes:
        self._hand_on()
        self._updating.finish()
        return self._marked or self._running.digest()

    def _hand_on(self) -> None:
        self._updating.put(b"".join(self._pieces))
        self._pieces, self._size = [], 0


def savepoint_digest(extent: Extent) -> Digest | None:
    starts = tuple(positions.start for positions in extent.positions)
    return _combined(starts, extent.savepoint.hashes) if extent.savepoint else None


class Digester:
    def __init__(self, extent: Extent, expected: Digest | None) -> None:
        self._lengths = extent.tally_end, *extent.shard_ends
        self._expected = expected
        self._earlier_lengths = expected.lengths if expected else self._lengths
        if len(self._earlier_lengths) != len(self._lengths):
            raise Difference(
                f"the expected digest is of {len(self._earlier_lengths) - 1} shards, "
                f"and this log has {extent.shards}"
            )
        for index, (kept, length) in enumerate(zip(extent.positions, self._earlier_lengths, strict=True)):
            if expected and length < kept.start:
                raise Difference(
                    f"the expected digest ends at record {length:,} of {log_name(index)}, which now starts "
                    f"at {kept.start:,}; only an archive of the records in between can join the two"
                )
        self._hashes = [LogHash(extent, index) for index in range(len(self._lengths))]
        self._earlier = [each.digest() for each in self._hashes]

    def hashing(self, index: int, entries: Iterable[Entry]) -> Iterator[Entry]:
        running, last_expected = self._hashes[index], self._earlier_lengths[index] - 1
        for entry in entries:
            running.add(entry.data)
            if entry.position == last_expected:
                self._earlier[index] = running.digest()
            yield entry

    def finish(self) -> Digest:
        """Raises if the logs do not start with what the expected digest was taken of."""
        for index, (length, earlier) in enumerate(zip(self._lengths, self._earlier_lengths, strict=True)):
            if length < earlier:
                raise Difference(
                    f"{log_name(index)} has {length:,} records, and had {earlier:,} at the expected digest"
                )
        if self._expected and (found := _combined(self._earlier_lengths, self._earlier)) != self._expected:
            raise Difference(f"the logs no longer start with what had the expected digest: it is now {found}")
        return _combined(self._lengths, [each.digest() for each in self._hashes])


def _combined(lengths: tuple[int, ...], hashes: list[bytes]) -> Digest:
    return Digest(lengths, hashlib.sha256(b"".join(hashes)).hexdigest())
