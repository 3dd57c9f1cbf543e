"""Binds the HTTP API to its port."""

import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError

from stream_app.errors import ArmstreamError
from stream_app.service.backend import Backend
from stream_app.service.loopback import is_loopback
from stream_app.service.routes import Api

DRAIN_TIMEOUT_S = 5
# For a request's headers to be complete. Longer than the 60 s for which most load balancers keep an idle one.
IDLE_TIMEOUT_S = 75
MAX_TOKEN_CHARS = 4_096


def _is_not_about_bad_http(record: logging.LogRecord) -> bool:
    """aiohttp's parser quotes the line that it refuses, and that line may hold a token."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


# A child of aiohttp's logger, so that --log-level debug does not open its messages.
log = logging.getLogger("aiohttp.server.armstream")
log.addFilter(_is_not_about_bad_http)


@dataclass(frozen=True)
class HttpSettings:
    host: str = "127.0.0.1"
    port: int = 6066
    token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.token is None and not is_loopback(self.host):
            raise ArmstreamError(
                f"--host {self.host!r} is not loopback, so the API needs a token; "
                "set ARMSTREAM_TOKEN or give --token-file"
            )
        for what, token in (("a token", self.token), ("an admin token", self.admin_token)):
            if token is not None and not re.fullmatch(f"[!-~]{{1,{MAX_TOKEN_CHARS}}}", token):
                raise ArmstreamError(f"{what} has 1 to {MAX_TOKEN_CHARS:,} ASCII characters, and no space")
        if self.admin_token is not None and self.admin_token == self.token:
            raise ArmstreamError(
                "the admin token is the same as the application's, which must not change experiments; "
                "make another with `openssl rand -hex 32`"
            )


@asynccontextmanager
async def serving(backend: Backend, settings: HttpSettings) -> AsyncIterator[None]:
    """Serve within the block. On leaving it, requests under way are answered first."""
    runner = web.AppRunner(
        Api(backend, settings.token, settings.admin_token).application(),
        access_log=None,
        logger=log,
        shutdown_timeout=DRAIN_TIMEOUT_S,
        keepalive_timeout=IDLE_TIMEOUT_S,
        auto_decompress=False,  # aiohttp would also inflate the bodies of requests that are refused
    )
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
