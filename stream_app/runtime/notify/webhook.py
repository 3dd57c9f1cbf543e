"""Posts notifications, signed by the Standard Webhooks specification.

The URL is often a secret too, and aiohttp's errors quote it. So none of them gets out of here.
"""

import base64
import hmac
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import urlsplit

import aiohttp
import msgspec

from stream_app.errors import ArmstreamError
from stream_app.model.notification import Notification
from stream_app.runtime.notify.courier import DeliveryError, Sink

SECRET_PREFIX = "whsec_"
MIN_KEY_BYTES = 24
PASSING_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)
_HOW_TO = 'make one with: echo "whsec_$(openssl rand -base64 32)"'


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    key: bytes = field(repr=False)

    @classmethod
    def parse(cls, url: str | None, secret: str | None) -> "Webhook | None":
        if url is None:
            if secret is not None:
                raise ArmstreamError("a webhook's secret needs --webhook URL")
            return None
        if not _is_url(url := url.strip()):
            raise ArmstreamError("--webhook is one URL, written http[s]://HOST[:PORT][/PATH]")
        if not secret:
            raise ArmstreamError(
                f"--webhook needs a secret in ARMSTREAM_WEBHOOK_SECRET or --webhook-secret-file; {_HOW_TO}"
            )
        with suppress(ValueError):
            key = base64.b64decode("".join(secret.split()).removeprefix(SECRET_PREFIX), validate=True)
            if len(key) >= MIN_KEY_BYTES:
                return cls(url, key)
        raise ArmstreamError(f"a webhook's secret is {MIN_KEY_BYTES} bytes or more in base64; {_HOW_TO}")

    def headers(self, id_: str, body: bytes, now_s: int) -> dict[str, str]:
        signature = hmac.digest(self.key, f"{id_}.{now_s}.".encode() + body, "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": id_,
            "webhook-timestamp": str(now_s),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }


@asynccontextmanager
async def posting_to(webhook: Webhook) -> AsyncIterator[Sink]:
    async with aiohttp.ClientSession(
        # Notifications are rare, and a connection that was kept would mostly have gone stale.
        connector=aiohttp.TCPConnector(force_close=True),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        headers={"user-agent": "armstream"},
    ) as session:
        yield _WebhookSink(webhook, session)


class _WebhookSink:
    name = "webhook"

    def __init__(self, webhook: Webhook, session: aiohttp.ClientSession) -> None:
        self._webhook, self._session = webhook, session

    async def send(self, notification: Notification) -> None:
        body = msgspec.json.encode(notification)
        headers = self._webhook.headers(notification.id, body, int(time.time()))
        try:
            # The answer's body is never read.
            async with self._session.post(
                self._webhook.url, data=body, headers=headers, allow_redirects=False
            ) as answer:
                status, retry_after = answer.status, answer.headers.get("retry-after", "")
        except Exception as error:
            raise DeliveryError(_cause(error)) from None
        if not HTTPStatus.OK <= status < HTTPStatus.MULTIPLE_CHOICES:
            is_redirect = status < HTTPStatus.BAD_REQUEST
            raise DeliveryError(
                f"it answered {status}{', and redirects are not followed' * is_redirect}",
                is_refusal=status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in PASSING_STATUSES,
                retry_after_s=int(retry_after) if re.fullmatch("[0-9]{1,9}", retry_after) else 0,
            )


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_address and url.isprintable() and " " not in url


def _cause(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "its certificate is not trusted, or is for another name"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientConnectorDNSError():
            return "its host's name cannot be resolved"
        case aiohttp.ServerDisconnectedError():
            return "it closed the connection without an answer"
        case aiohttp.ClientResponseError():
            return "its answer is not HTTP"
        case OSError(errno=int(number)):
            return os.strerror(number)
        case _:
            return type(error).__name__
