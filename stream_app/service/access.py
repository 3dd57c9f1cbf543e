"""Who may call the HTTP API: the holder of the token or, without one, programs on this machine.

Only the holder of the admin token may change an experiment.
"""

import base64
import hmac
import re

from aiohttp import web

from stream_app.service.replies import RequestError

PROBES = ("/healthz", "/readyz")
READING_METHODS = ("GET", "HEAD")
EXPERIMENTS_PREFIX = "/v1/experiments/"


def admit(request: web.Request, token: str | None, admin_token: str | None = None) -> None:
    reads = request.method in READING_METHODS
    if request.path in PROBES or (reads and _offers(request, admin_token)):
        return
    if not reads and request.path.startswith(EXPERIMENTS_PREFIX):
        _require_admin(request, token, admin_token)
    elif token is None:
        _refuse_other_sites(request)
    elif not _offers(request, token):
        challenge = 'Basic realm="armstream"' if reads else "Bearer"
        raise RequestError(
            401,
            "the token is missing or wrong; send the header 'Authorization: Bearer TOKEN'",
            {"WWW-Authenticate": challenge},
        )


def _require_admin(request: web.Request, token: str | None, admin_token: str | None) -> None:
    """No browser adds a bearer token by itself, so a request that has it needs no check of its origin."""
    if admin_token is None:
        raise RequestError(403, "this worker's admin API is off; start it with --admin-token")
    if _offers(request, token):
        raise RequestError(403, "the application's token cannot change an experiment; send the admin token")
    if not _offers(request, admin_token):
        raise RequestError(
            401,
            "the admin token is missing or wrong; send the header 'Authorization: Bearer TOKEN'",
            {"WWW-Authenticate": "Bearer"},
        )


def _offers(request: web.Request, token: str | None) -> bool:
    return token is not None and hmac.compare_digest(_offered_token(request), token.encode())


def _offered_token(request: web.Request) -> bytes:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    offered = credentials.strip().encode(errors="replace")
    if scheme.lower() == "bearer":
        return offered
    # A browser adds a remembered password to any page's requests, so a password can only read.
    if scheme.lower() == "basic" and request.method in READING_METHODS:
        try:
            return base64.b64decode(offered).partition(b":")[2]
        except ValueError:
            pass
    return b""


def _refuse_other_sites(request: web.Request) -> None:
    host = request.headers.get("Host", "localhost").lower()
    # A page that points its own name at this machine (DNS rebinding) still sends that name.
    if not re.fullmatch(r"(localhost|\d+(\.\d+){3}|\[[\da-f:.]+\])(:\d+)?", host):
        raise RequestError(
            403, "a worker with no token answers only as localhost or by its address; see --token"
        )
    # Browsers name the page's origin on every POST. Other programs send none.
    if request.headers.get("Origin", f"http://{host}").lower() != f"http://{host}":
        raise RequestError(403, "a page on another origin cannot call this worker")
