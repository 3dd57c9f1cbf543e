"""Binds the HTTP API to its port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from stream_app.errors import ArmstreamError
from stream_app.service.backend import Backend
from stream_app.service.routes import Api

DRAIN_TIMEOUT_S = 5


@dataclass(frozen=True)
class HttpSettings:
    host: str = "127.0.0.1"
    port: int = 6066


@asynccontextmanager
async def serving(backend: Backend, settings: HttpSettings) -> AsyncIterator[None]:
    """Serve within the block. On leaving it, requests under way are answered first."""
    runner = web.AppRunner(Api(backend).application(), access_log=None, shutdown_timeout=DRAIN_TIMEOUT_S)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=1024).start()
        except OSError as error:
            raise ArmstreamError(
                f"cannot listen on {settings.host}:{settings.port}: {error.strerror}; see --host and --port"
            ) from None
        yield
    finally:
        await runner.cleanup()
