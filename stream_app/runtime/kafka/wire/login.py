"""What aiokafka lacks of SASL: logging in again before a session ends, and noticing a refused token."""

import asyncio
import math
import time
from typing import Any

import aiokafka.conn
from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError, KafkaError, SaslAuthenticationFailed
from aiokafka.protocol.admin import SaslAuthenticateRequest, SaslHandShakeRequest

from stream_app.errors import UnavailableError
from stream_app.runtime.kafka.oauth import Tokens
from stream_app.runtime.kafka.settings import KafkaSettings

# The rest is for requests that wait behind a long poll.
USED_SHARE_OF_SESSION = 0.7


class NoTokenError(KafkaError):  # type: ignore[misc]
    """aiokafka's tasks die of any error but their own."""

    retriable = True


class AsyncTokens(AbstractTokenProvider):  # type: ignore[misc]
    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens

    async def token(self) -> str:
        try:
            return await asyncio.to_thread(self._tokens.token)
        except UnavailableError as error:
            raise NoTokenError(str(error)) from None

    def extensions(self) -> dict[str, str]:
        return self._tokens.extensions()


def client_options(settings: KafkaSettings) -> dict[str, Any]:
    """Without the brokers."""
    options = settings.connection()
    del options["bootstrap_servers"]
    if tokens := settings.security.tokens:
        options["sasl_oauth_token_provider"] = AsyncTokens(tokens)
    return options


class _RenewingConnection(aiokafka.conn.AIOKafkaConnection):  # type: ignore[misc]
    """A broker closes a connection at the first request after its session has ended (KIP-368)."""

    _lifetime_s = _renew_at_s = math.inf
    _renewal: asyncio.Task[None] | None = None

    def send(self, request: Any, expect_response: bool = True) -> Any:
        if isinstance(request, SaslAuthenticateRequest):
            return self._note_session(super().send(request))
        if time.monotonic() < self._renew_at_s or isinstance(request, SaslHandShakeRequest):
            return super().send(request, expect_response)
        return self._send_when_renewed(request, expect_response)

    async def _note_session(self, answer: Any) -> Any:
        response = await answer
        if self._sasl_mechanism == "OAUTHBEARER" and response.sasl_auth_bytes:  # they can only be a refusal
            raise SaslAuthenticationFailed
        self._lifetime_s = getattr(response, "session_lifetime_ms", 0) / 1000 or math.inf
        return response

    async def _do_sasl_handshake(self) -> None:
        await super()._do_sasl_handshake()
        self._renew_at_s = time.monotonic() + self._lifetime_s * USED_SHARE_OF_SESSION

    async def _send_when_renewed(self, request: Any, expect_response: bool) -> Any:
        if self._renewal is None or self._renewal.done():
            self._renewal = asyncio.create_task(self._renew())
        await asyncio.shield(self._renewal)
        if not self.connected():
            raise KafkaConnectionError(f"could not log in again at {self.host}:{self.port}")
        return await super().send(request, expect_response)

    async def _renew(self) -> None:
        try:
            await self._do_sasl_handshake()
        except (KafkaError, TimeoutError):
            self.close()


# There is no setting for the class, and Faust's connections need it too.
aiokafka.conn.AIOKafkaConnection = _RenewingConnection
