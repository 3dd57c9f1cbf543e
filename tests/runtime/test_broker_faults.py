"""A connection against scripted brokers, for faults that one real broker cannot have."""

import asyncio
import struct
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from unittest.mock import Mock

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.protocol.admin import ApiVersionResponse_v0
from aiokafka.protocol.fetch import FetchResponse_v5
from aiokafka.protocol.metadata import MetadataResponse_v1
from aiokafka.protocol.offset import OffsetResponse_v2
from aiokafka.protocol.produce import ProduceResponse_v3

from stream_app.errors import UnavailableError
from stream_app.runtime.kafka import loop
from stream_app.runtime.kafka.admin import Admin
from stream_app.runtime.kafka.settings import KafkaSettings
from stream_app.runtime.kafka.wire import connection as wire
from stream_app.runtime.kafka.wire import probe
from stream_app.runtime.kafka.wire.batches import batches_of_values

PRODUCE, FETCH, OFFSETS, METADATA, VERSIONS = 0, 1, 2, 3, 18
OUT_OF_RANGE, NOT_LEADER, UNSUPPORTED_VERSION = 1, 6, 35
PARTITION = "log", 0


class Broker:
    """It holds one partition, and believes what it is told of its cluster."""

    def __init__(self, number):
        self.number, self.end, self.codes, self.throttle_ms = number, 10, [], 0
        self.members, self.leader, self.is_silent = [], None, False

    async def serve(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                request = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
                if self.is_silent:
                    await asyncio.Future()
                key, version, correlation, name_size = struct.unpack_from(">hhih", request)
                answer = self.answer(key, version, request[10 + name_size :])
                body = answer.encode()
                writer.write(struct.pack(">ii", len(body) + 4, correlation) + body)
        writer.close()

    def answer(self, key, version, body):
        if key == VERSIONS:
            spoken = [(PRODUCE, 3, 3), (FETCH, 5, 5), (OFFSETS, 2, 2), (METADATA, 1, 1), (VERSIONS, 0, 0)]
            return ApiVersionResponse_v0(UNSUPPORTED_VERSION if version else 0, spoken)
        if key == METADATA:
            brokers = [(each.number, "127.0.0.1", each.port, None) for each in self.members]
            return MetadataResponse_v1(brokers, 1, [(0, "log", False, [(0, 0, self.leader.number, [], [])])])
        code = self.codes.pop() if self.codes else 0 if self.leader is self else NOT_LEADER
        if key == OFFSETS:
            is_debugging = struct.unpack_from(">i", body)[0] == wire.ANY_REPLICA
            return OffsetResponse_v2(0, [("log", [(0, 0 if is_debugging else code, -1, self.end)])])
        if key == PRODUCE:
            return ProduceResponse_v3([("log", [(0, code, self.end, -1)])], self.throttle_ms)
        if int.from_bytes(body[-20:-12]) > self.end:
            code = OUT_OF_RANGE
        return FetchResponse_v5(0, [("log", [(0, code, self.end, self.end, 0, [], b"")])])


@asynccontextmanager
async def cluster():
    """The first broker leads, and is the one that clients are given."""
    brokers = [Broker(number) for number in (1, 2, 3)]
    async with AsyncExitStack() as running:
        for broker in brokers:
            server = await asyncio.start_server(broker.serve, "127.0.0.1", 0)
            running.callback(server.close)
            broker.port, broker.members, broker.leader = (
                server.sockets[0].getsockname()[1],
                brokers,
                brokers[0],
            )
        async with asyncio.timeout(30):
            yield brokers, KafkaSettings((f"127.0.0.1:{brokers[0].port}",))


def cut_off_the_first(brokers):
    for broker in brokers[1:]:
        broker.members, broker.leader, broker.end = brokers[1:], brokers[1], 20


async def fetch_from(connection, offset):
    while not (fetched := await connection.fetch({PARTITION: offset}, 10, 1_000, 1_000)):
        pass
    return fetched[0]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(wire, "RETRY_PAUSE_S", 0)
    monkeypatch.setattr(wire, "METADATA_PAUSE_S", 0)


@pytest.fixture
def endless_patience(monkeypatch):
    """So that a wait for a silent broker fails the test, and not just slows it."""
    monkeypatch.setattr(wire, "REQUEST_TIMEOUT_MS", 3_600_000)
    monkeypatch.setattr(wire, "METADATA_AGE_MS", 50)


def test_a_new_connection_never_believes_a_broker_that_is_cut_off():
    async def ends():
        async with cluster() as (brokers, settings):
            cut_off_the_first(brokers)
            async with wire.connect(settings, ["log"]) as connection:
                return await connection.ends([PARTITION])

    assert [asyncio.run(ends()) for _ in range(20)] == [{PARTITION: 20}] * 20


def test_an_open_connection_never_believes_the_ends_of_a_broker_that_is_cut_off():
    async def ends():
        async with cluster() as (brokers, settings), wire.connect(settings, ["log"]) as connection:
            cut_off_the_first(brokers)
            while not (found := await connection.ends([PARTITION])):
                pass
            return found

    assert [asyncio.run(ends()) for _ in range(20)] == [{PARTITION: 20}] * 20


def test_a_leader_gives_no_ends_while_no_other_broker_vouches_for_it(monkeypatch):
    monkeypatch.setattr(probe, "WITNESS_TIMEOUT_S", 0.05)

    async def run():
        async with cluster() as (brokers, settings), wire.connect(settings, ["log"]) as connection:
            brokers[1].is_silent = brokers[2].is_silent = True
            return await connection.ends([PARTITION])

    assert asyncio.run(run()) == {}


def test_a_silent_follower_holds_nothing_up(endless_patience):
    async def run():
        async with cluster() as (brokers, settings):
            brokers[2].is_silent = True
            async with wire.connect(settings, ["log"]) as connection:
                return [await connection.ends([PARTITION]) for _ in range(20)]

    assert asyncio.run(run()) == [{PARTITION: 10}] * 20


@pytest.mark.parametrize("was_connected", [True, False])
def test_requests_leave_a_silent_leader_once_it_is_replaced(endless_patience, was_connected):
    async def run():
        async with cluster() as (brokers, settings), wire.connect(settings, ["log"]) as connection:

            def write_and_fetch():
                batches = {PARTITION: batches_of_values([b"x"])}
                return asyncio.gather(connection.write(batches), fetch_from(connection, 0))

            if was_connected:
                await write_and_fetch()
            brokers[0].is_silent = True
            waiting = write_and_fetch()
            cut_off_the_first(brokers)
            written, fetched = await waiting
            return written[PARTITION][0].offset, fetched.end_offset

    assert asyncio.run(run()) == (20, 20)


def test_a_consumer_such_as_fausts_leaves_a_silent_broker_too():
    async def run():
        async with cluster() as (brokers, settings):
            consumer = AIOKafkaConsumer(
                bootstrap_servers=list(settings.brokers), request_timeout_ms=3_600_000, metadata_max_age_ms=50
            )
            async with consumer:
                brokers[0].is_silent = True
                cut_off_the_first(brokers)
                return await consumer._client.ready(brokers[0].number)

    assert asyncio.run(run()) is False


def test_a_connection_closes_though_a_silent_broker_left_a_write_unread(monkeypatch):
    monkeypatch.setattr(wire, "REQUEST_TIMEOUT_MS", 1_000)
    more_than_sockets_hold = bytes(64 << 20)

    async def run():
        async with cluster() as (brokers, settings), wire.connect(settings, ["log"]) as connection:
            await connection.ends([PARTITION])
            brokers[0].is_silent = True
            await connection.write({PARTITION: [more_than_sockets_hold]}, retry=False)

    with pytest.raises(UnavailableError, match="RequestTimedOut"):
        asyncio.run(run())


def test_a_loop_stops_though_it_swallows_a_cancellation(monkeypatch):
    monkeypatch.setattr(loop, "RESTART_PAUSE_S", 0.01)

    class Stubborn(loop.Loop):
        cancellations = 0

        async def run(self):
            for _ in range(2):
                with suppress(asyncio.CancelledError):
                    await asyncio.Future()
                self.cancellations += 1
            raise asyncio.CancelledError

    async def run():
        stubborn = Stubborn(Mock())
        stubborn.start()
        await asyncio.sleep(0)
        await asyncio.wait_for(stubborn.stop(), 30)
        return stubborn.cancellations

    assert asyncio.run(run()) == 2


def test_the_admin_reaches_a_leader_that_was_away_when_it_connected():
    async def run():
        async with cluster() as (brokers, settings):
            for broker in brokers:
                broker.members = brokers[:2]
            with closing(await asyncio.to_thread(Admin, settings)) as admin:
                for broker in brokers:
                    broker.members, broker.leader = brokers, brokers[2]
                brokers[2].end = 20
                return await asyncio.to_thread(admin.offset_ranges, [PARTITION])

    assert asyncio.run(run())[PARTITION].stop == 20


def test_an_offset_is_missing_only_if_a_broker_of_the_cluster_says_so():
    async def run():
        async with cluster() as (brokers, settings), wire.connect(settings, ["log"]) as connection:
            cut_off_the_first(brokers)
            assert (await fetch_from(connection, 15)).end_offset == 20
            with pytest.raises(wire.MissingOffsetError, match="offset 21"):
                await fetch_from(connection, 21)

    asyncio.run(run())


def test_a_followers_end_is_not_taken_for_the_leaders():
    async def run():
        async with cluster() as (brokers, settings), wire.connect(settings, ["log"]) as connection:
            for broker in brokers:
                broker.leader = brokers[1]
            brokers[1].end = 20
            while not (ends := await connection.ends([PARTITION])):
                pass
            return ends

    assert asyncio.run(run()) == {PARTITION: 20}


@pytest.mark.parametrize("code", [9, 74, 75, 78])
def test_the_errors_of_a_change_of_leader_are_retried(code):
    async def run():
        async with cluster() as (brokers, settings), wire.connect(settings, ["log"]) as connection:
            brokers[0].codes = [0, code] * 2
            written = await connection.write({PARTITION: batches_of_values([b"x"])})
            return (
                written[PARTITION][0].offset,
                (await fetch_from(connection, 0)).end_offset,
                connection.failures,
            )

    assert asyncio.run(run()) == (10, 10, 2)


def test_a_quota_is_named_and_nothing_is_sent_while_it_holds(caplog):
    async def run():
        async with cluster() as (brokers, settings), wire.connect(settings, ["log"]) as connection:
            brokers[0].throttle_ms, batches = 60_000, {PARTITION: batches_of_values([b"x"])}
            await connection.write(batches)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(connection.write(batches), 0.1)

    asyncio.run(run())
    assert "broker 1 holds this worker back for 60000 ms, since it is over a quota" in caplog.messages
