"""Tokens for OAUTHBEARER, by OAuth 2's client credentials grant (RFC 6749, section 4.4)."""

import logging
import math
import re
import ssl
import threading
import time
from collections.abc import Mapping
from urllib.parse import quote_plus, urlencode

import msgspec
import urllib3
from kafka.net.sasl.oauth import AbstractTokenProvider

from stream_app.errors import UnavailableError

log = logging.getLogger(__name__)

TIMEOUT_S = 4.0
RETRY_PAUSE_S = 2.0
ASSUMED_LIFETIME_S = 60.0
MAX_ANSWER_BYTES = 1024 * 1024
# Only these are quoted from a refusal, since a server's own words may repeat the secret.
ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
)


class _Grant(msgspec.Struct):
    access_token: str
    expires_in: float = ASSUMED_LIFETIME_S


class Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """One for all of a process's connections. Every call may block."""

    def __init__(
        self,
        url: str,
        client: tuple[str, str],
        scope: str | None,
        extensions: Mapping[str, str],
        tls: ssl.SSLContext,
    ) -> None:
        """`client` is its id and its secret."""
        self._url, self._extensions = url, dict(extensions)
        self._headers = urllib3.make_headers(basic_auth=":".join(map(quote_plus, client))) | {
            "Content-Type": "application/x-www-form-urlencoded",
            "Connection": "close",  # an idle one would not last until the next
        }
        self._form = urlencode({"grant_type": "client_credentials", **({"scope": scope} if scope else {})})
        self._http = urllib3.PoolManager(ssl_context=tls, timeout=urllib3.Timeout(TIMEOUT_S), retries=False)
        self._lock = threading.Lock()
        self._token = self._failure = ""
        self._renew_at_s = self._expires_at_s = -math.inf

    def extensions(self) -> dict[str, str]:
        return self._extensions

    def token(self) -> str:
        with self._lock:
            if time.monotonic() >= self._renew_at_s:
                self._renew()
            if self._failure and time.monotonic() >= self._expires_at_s:
                raise UnavailableError(self._failure)
            return self._token

    def _renew(self) -> None:
        asked_at_s = time.monotonic()
        try:
            grant = self._ask()
        except UnavailableError as error:
            failure = f"the token server {error}"
            if self._token and failure != self._failure:
                log.warning("cannot renew the OAuth token: %s", failure)
            self._failure, self._renew_at_s = failure, time.monotonic() + RETRY_PAUSE_S
        else:
            self._token, self._failure = grant.access_token, ""
            self._renew_at_s = asked_at_s + grant.expires_in / 2
            self._expires_at_s = asked_at_s + grant.expires_in

    def _ask(self) -> _Grant:
        try:
            with self._http.urlopen(
                "POST",
                self._url,
                body=self._form,
                headers=self._headers,
                redirect=False,
                preload_content=False,
            ) as response:
                body = response.read(MAX_ANSWER_BYTES)
        except urllib3.exceptions.SSLError:
            raise UnavailableError("is not trusted, or does not speak TLS; see --tls-ca-file") from None
        except urllib3.exceptions.HTTPError as error:
            raise UnavailableError(
                f"does not answer ({type(error).__name__}); see --oauth-token-url"
            ) from None
        if response.status != 200:
            codes = "".join(f" {code}" for code in ERROR_CODES if f'"{code}"'.encode() in body)
            raise UnavailableError(f"answered {response.status}{codes}")
        try:
            grant = msgspec.json.decode(body, type=_Grant, strict=False)  # some send the number as text
        except (msgspec.DecodeError, UnicodeDecodeError):
            grant = _Grant("")
        if not re.fullmatch("[!-~]+", grant.access_token):
            raise UnavailableError("gave no access token; see --oauth-token-url")
        return grant
