"""Reads a request's JSON, refusing what is past a limit before any of it is decoded."""

import asyncio
import codecs
import zlib
from contextlib import nullcontext

import msgspec
import numpy as np
from aiohttp import web

from stream_app.engine.route.members import why_not_json
from stream_app.service.batcher import OverloadedError
from stream_app.service.replies import RequestError

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_EVENTS_A_REQUEST = 10_000
MAX_NESTING = 64
BODY_TIMEOUT_S = 30
MAX_ARRIVING_BYTES = 64 * 1024 * 1024
# A body this small is always read, so that stalled large ones cannot keep a decision out.
SMALL_BODY_BYTES = 64 * 1024
ZLIB_WINDOW_OF_ENCODING = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class _Arrivals:
    """Bounds the bytes of all the bodies that a process has begun to read."""

    def __init__(self) -> None:
        self._bytes = 0

    async def read(self, request: web.Request) -> bytes:
        body = bytearray()
        try:
            while piece := await request.content.readany():
                body += piece
                self._bytes += len(piece)
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large()
                if self._bytes > MAX_ARRIVING_BYTES and len(body) > SMALL_BODY_BYTES:
                    raise OverloadedError("too many large bodies are arriving; retry shortly")
            return bytes(body)
        finally:
            self._bytes -= len(body)
            body.clear()  # an error's traceback keeps this frame


_arrivals = _Arrivals()


async def events_of(request: web.Request) -> tuple[list[bytes], bool]:
    """The body's events, undecoded, and whether they came as an array."""
    body = await body_of(request)
    if not _is_array(body):
        return [body], False
    try:
        return list(map(bytes, _split_array(body))), True
    except msgspec.DecodeError as error:
        raise RequestError(400, f"the body is {why_not_json(body, error)}") from None


async def body_of(request: web.Request) -> bytes:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    try:
        # Most bodies come with their headers, and need no timer.
        async with nullcontext() if request.content.is_eof() else asyncio.timeout(BODY_TIMEOUT_S):
            body = await _arrivals.read(request)
    except TimeoutError:
        raise RequestError(408, f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
    except (web.RequestPayloadError, ConnectionError):
        raise RequestError(400, "the body was cut short") from None
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding != "identity":
        body = _decompress(body, encoding)
    body = body.removeprefix(codecs.BOM_UTF8)
    if body.startswith(b"\0"):  # the decoder would skip a schema registry's header, which only Kafka has
        raise RequestError(400, "the body is not valid JSON: it starts with a zero byte")
    _check_shape(body)
    return body


def _too_large() -> RequestError:
    return RequestError(413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")


def _decompress(body: bytes, encoding: str) -> bytes:
    if encoding not in ZLIB_WINDOW_OF_ENCODING:
        raise RequestError(415, f"Content-Encoding must be {' or '.join(ZLIB_WINDOW_OF_ENCODING)}, or absent")
    decompressor = zlib.decompressobj(ZLIB_WINDOW_OF_ENCODING[encoding])
    try:
        body = decompressor.decompress(body, MAX_BODY_BYTES + 1)
    except zlib.error as error:
        raise RequestError(400, f"the body is not valid {encoding}: {error}") from None
    if len(body) > MAX_BODY_BYTES:
        raise _too_large()
    if not decompressor.eof or decompressor.unused_data:
        raise RequestError(400, f"the body is not exactly one {encoding} stream")
    return body


def _is_array(body: bytes) -> bool:
    return body.lstrip().startswith(b"[")


def _check_shape(body: bytes) -> None:
    """Counts brackets and commas outside strings. Decoding would first build an object for each item."""
    if len(body) < MAX_EVENTS_A_REQUEST and body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]
    # One byte is enough: a depth moves by one, so it passes the limit before it could wrap.
    depths = _DEPTH_STEP[marks].cumsum(dtype=np.int8)
    if depths.max(initial=0) > MAX_NESTING:
        raise RequestError(400, f"the JSON is nested more than {MAX_NESTING} deep")
    events = np.count_nonzero((marks == ord(",")) & (depths == 1)) + 1
    if events > MAX_EVENTS_A_REQUEST and _is_array(body):
        raise RequestError(413, f"the array has {events:,} events; the limit is {MAX_EVENTS_A_REQUEST:,}")
