"""Kafka's Fetch and Produce requests and their answers, as aiokafka's connection takes them.

Its own schemas make several calls for each field and several copies of each batch, which was most of the cost
of a small fetch. These are the same bytes, for Fetch's versions 4 to 11 and Produce's 3 to 7.
"""

from collections.abc import Iterable, Mapping
from io import BytesIO
from itertools import groupby
from struct import Struct
from typing import ClassVar, NamedTuple, Self

from aiokafka.errors import IncompatibleBrokerVersion

from stream_app.engine.writes import Partition

NONE = -1
READ_COMMITTED = 1
ALL_REPLICAS = -1

_INT16, _INT32 = Struct(">h"), Struct(">i")
_HEADER = Struct(">hhih")
_FETCH, _NO_SESSION = Struct(">iiiib"), Struct(">ii").pack(0, NONE)
_PRODUCE, _BATCH = Struct(">hhi"), Struct(">ii")
_ABORTED = Struct(">qq")
# By the first version that has it. Fields that are of no use here are skipped, or are written as "none".
_ASKED = {4: Struct(">iqi"), 5: Struct(">iqqi"), 9: Struct(">iiqqi")}
_FETCHED = {4: Struct(">ihq8xi"), 5: Struct(">ihq16xi")}
_PRODUCED = {3: Struct(">ihqq"), 5: Struct(">ihqq8x")}


class FetchAnswer(NamedTuple):
    throttle_time_ms: int
    # A partition, its error code, its high watermark, its aborted transactions and its batches.
    parts: list[tuple[Partition, int, int, list[tuple[int, int]], memoryview]]


class ProduceAnswer(NamedTuple):
    throttle_time_ms: int
    parts: list[
        tuple[Partition, int, int, int]
    ]  # with an error code, the first offset and the broker's stamp


class _Request:
    """It is its own header, and its own type of response."""

    KEY: ClassVar[int]
    VERSIONS: ClassVar[range]
    version: int
    correlation_id: int

    def prepare(self, versions: Mapping[int, tuple[int, int]]) -> Self:
        oldest, newest = versions.get(self.KEY, (0, 0))
        self.version = min(newest, self.VERSIONS[-1])
        if self.version < max(oldest, self.VERSIONS[0]):
            raise IncompatibleBrokerVersion(f"it has versions {oldest} to {newest} of {type(self).__name__}")
        return self

    def build_request_header(self, correlation_id: int, client_id: str) -> "_Header":
        name = client_id.encode()
        return _Header(_HEADER.pack(self.KEY, self.version, correlation_id, len(name)) + name)

    def parse_response_header(self, response: BytesIO) -> Self:
        self.correlation_id = int.from_bytes(response.read(4), signed=True)
        return self

    @property
    def RESPONSE_TYPE(self) -> Self:
        return self


class _Header(bytes):
    def encode(self) -> bytes:
        return self


class Fetch(_Request):
    KEY, VERSIONS = 1, range(4, 12)

    def __init__(
        self, positions: Mapping[Partition, int], wait_ms: int, max_bytes: int, partition_bytes: int
    ) -> None:
        self._positions, self._partition_bytes = positions, partition_bytes
        self._start = _FETCH.pack(NONE, wait_ms, 1, max_bytes, READ_COMMITTED)

    def encode(self) -> bytes:
        version, most, positions = self.version, self._partition_bytes, self._positions.items()
        if version >= 9:
            asked = [_ASKED[9].pack(number, NONE, at, NONE, most) for (_, number), at in positions]
        elif version >= 5:
            asked = [_ASKED[5].pack(number, at, NONE, most) for (_, number), at in positions]
        else:
            asked = [_ASKED[4].pack(number, at, most) for (_, number), at in positions]
        # From 7 on there are a session and its forgotten topics, and from 11 on a rack.
        session, end = (_NO_SESSION, bytes(6 if version >= 11 else 4)) if version >= 7 else (b"", b"")
        return b"".join([self._start, session, *_by_topic(self._positions, asked, 1), end])

    def decode(self, response: BytesIO) -> FetchAnswer:
        data, version, parts = response.getvalue(), self.version, []
        view, fields, replica_bytes = memoryview(data), _FETCHED[min(version, 5)], 4 * (version >= 11)
        at = 18 if version >= 7 else 12
        for _ in range(_INT32.unpack_from(data, at - 4)[0]):
            topic, count, at = _topic(data, at)
            for _ in range(count):
                number, code, end_offset, aborted_count = fields.unpack_from(data, at)
                at, aborted = at + fields.size, []
                if aborted_count > 0:
                    aborted = list(_ABORTED.iter_unpack(view[at : at + aborted_count * _ABORTED.size]))
                    at += aborted_count * _ABORTED.size
                start = at + replica_bytes + 4
                at = start + max(_INT32.unpack_from(data, start - 4)[0], 0)
                parts.append(((topic, number), code, end_offset, aborted, view[start:at]))
        return FetchAnswer(_INT32.unpack_from(data, 4)[0], parts)


class Produce(_Request):
    KEY, VERSIONS = 0, range(3, 8)

    def __init__(self, batches: Mapping[Partition, bytes], timeout_ms: int) -> None:
        self._batches, self._timeout_ms = batches, timeout_ms

    def encode(self) -> bytes:
        partitions, pieces = sorted(self._batches), list[bytes]()
        for partition in partitions:
            batch = self._batches[partition]
            pieces += _BATCH.pack(partition[1], len(batch)), batch
        start = _PRODUCE.pack(NONE, ALL_REPLICAS, self._timeout_ms)  # with no transaction
        return b"".join([start, *_by_topic(partitions, pieces, 2)])

    def decode(self, response: BytesIO) -> ProduceAnswer:
        data, fields, parts, at = response.getvalue(), _PRODUCED[5 if self.version >= 5 else 3], [], 8
        for _ in range(_INT32.unpack_from(data, 4)[0]):
            topic, count, start = _topic(data, at)
            at = start + count * fields.size
            answers = fields.iter_unpack(data[start:at])
            parts += [((topic, number), code, offset, stamp_ms) for number, code, offset, stamp_ms in answers]
        return ProduceAnswer(_INT32.unpack_from(data, at)[0], parts)


def _by_topic(partitions: Iterable[Partition], pieces: list[bytes], pieces_each: int) -> list[bytes]:
    """A request's list of topics. A topic may come twice, which keeps the order of its partitions."""
    listed, topics, start = [b""], 0, 0
    for topic, run in groupby([topic for topic, _ in partitions]):
        count = len(list(run))
        listed.append(_INT16.pack(len(topic)) + topic.encode() + _INT32.pack(count))
        listed += pieces[start : (start := start + count * pieces_each)]
        topics += 1
    listed[0] = _INT32.pack(topics)
    return listed


def _topic(data: bytes, at: int) -> tuple[str, int, int]:
    """Its name, how many partitions follow, and where."""
    stop = at + 2 + _INT16.unpack_from(data, at)[0]
    return data[at + 2 : stop].decode(), _INT32.unpack_from(data, stop)[0], stop + 4
