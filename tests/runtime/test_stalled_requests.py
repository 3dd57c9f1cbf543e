"""Clients that begin a request and never finish it."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from stream_app.engine.policy_table import PolicyTable
from stream_app.service import bodies, server
from stream_app.service.health import Health
from tools.kafka.local import free_ports

LARGE = b'{"unit": 1, "metric": "m"}'.ljust(200_000)
SMALL = LARGE.rstrip()


@asynccontextmanager
async def clients():
    """Gives a function that sends bytes on a new connection, and returns its reader and writer."""

    async def send(data):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    (port,), writers = free_ports(1), []
    backend = SimpleNamespace(
        health=Health(),
        table=PolicyTable(),
        ready=True,
        learns=False,
        call_spacing_s=0,
        assign=None,
        record=lambda _: asyncio.sleep(0),
    )
    async with asyncio.timeout(30), server.serving(backend, server.HttpSettings(port=port)):
        yield send
        for writer in writers:
            writer.close()


def post(body):
    return b"POST /v1/outcomes HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n%s" % (
        len(body),
        body,
    )


async def status(reader, _writer):
    return int((await reader.readline()).split()[1])


def test_stalled_bodies_are_bounded_and_keep_no_small_request_out(monkeypatch):
    monkeypatch.setattr(bodies, "MAX_ARRIVING_BYTES", len(LARGE))

    async def run():
        async with clients() as send:
            reader, writer = await send(post(LARGE)[:-1])
            while bodies._arrivals._bytes < len(LARGE) - 1:
                await asyncio.sleep(0.01)
            meanwhile = [await status(*await send(post(body))) for body in (LARGE, SMALL)]
            writer.write(b" ")
            return [*meanwhile, await status(reader, writer), await status(*await send(post(LARGE)))]

    assert asyncio.run(run()) == [429, 202, 202, 202]


def test_a_connection_whose_headers_never_end_is_closed(monkeypatch):
    monkeypatch.setattr(server, "IDLE_TIMEOUT_S", 0.2)

    async def run():
        async with clients() as send:
            first, _ = await send(post(SMALL)[:30])
            later, writer = await send(post(SMALL))
            assert await status(later, writer) == 202
            writer.write(post(SMALL)[:30])
            return await first.read(), (await later.read()).endswith(b'{"accepted":1}')

    assert asyncio.run(run()) == (b"", True)
