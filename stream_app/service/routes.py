"""The HTTP API, the same on both runtimes."""

import asyncio
import time
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from stream_app.engine.commands import find
from stream_app.engine.events import BadEventError
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.service.backend import Backend
from stream_app.service.batcher import OverloadedError
from stream_app.service.intake import Intake
from stream_app.service.metrics import ExperimentCollector
from stream_app.service.statuses import StatusCache

MAX_BODY_BYTES = 8 * 1024 * 1024
MAX_EVENTS_A_REQUEST = 10_000
STATUS_OF_FAULT = {"malformed": 400, "invalid": 400, "oversized": 413, "unknown_experiment": 404}

_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


class RequestError(ArmstreamError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")


class Api:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.intake = Intake(backend)
        self.statuses = StatusCache()
        backend.health.registry.register(ExperimentCollector(backend, self.statuses))

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[self._answer])
        application.add_routes(
            [
                web.post("/v1/assign", self.assign),
                web.post("/v1/outcomes", self.outcomes),
                web.get("/v1/experiments", self.experiments),
                web.get("/v1/experiments/{name:[^/]+}", self.status),
                web.get("/metrics", self.metrics),
                web.get("/healthz", self.healthy),
                web.get("/readyz", self.ready),
            ]
        )
        return application

    async def assign(self, request: web.Request) -> web.Response:
        events, is_array = await _events_of(request)
        decisions = b",".join(await self.intake.assign(events))
        return web.Response(
            body=b"[%s]" % decisions if is_array else decisions, content_type="application/json"
        )

    async def outcomes(self, request: web.Request) -> web.Response:
        events, _ = await _events_of(request)
        await self.intake.record(events)
        return json_response({"accepted": len(events)}, 202)

    async def experiments(self, _: web.Request) -> web.Response:
        standings = self.backend.table.standings
        return json_response([{"experiment": name, "state": row.state} for name, row in standings.items()])

    async def status(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        if name not in self.backend.table.standings:
            await self.backend.refresh()
        try:
            standing = find(self.backend.table.standings, name)
        except ArmstreamError as error:
            raise RequestError(404, str(error)) from None
        return json_response(self.statuses.of(standing))

    async def metrics(self, _: web.Request) -> web.Response:
        # In a thread, so that a large scrape does not hold up decisions for all of its length.
        body = await asyncio.to_thread(generate_latest, self.backend.health.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def healthy(self, _: web.Request) -> web.Response:
        return json_response({"healthy": True})

    async def ready(self, _: web.Request) -> web.Response:
        return json_response({"ready": self.backend.ready}, 200 if self.backend.ready else 503)

    @web.middleware
    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Turns errors into JSON, and times every request."""
        started = time.perf_counter()
        try:
            response = await handler(request)
        except BadEventError as error:
            body = {"error": str(error), **msgspec.structs.asdict(error.problem)}
            response = json_response(body, STATUS_OF_FAULT[error.problem.reason])
        except RequestError as error:
            response = json_response({"error": str(error)}, error.status)
        except UnavailableError as error:
            response = json_response(
                {"error": str(error)}, 429 if isinstance(error, OverloadedError) else 503
            )
            response.headers["Retry-After"] = "1"
        except web.HTTPClientError as error:
            response = json_response({"error": error.text}, error.status)
        resource = request.match_info.route.resource
        latency = self.backend.health.request_latency
        latency.labels(resource.canonical if resource else "other", response.status).observe(
            time.perf_counter() - started
        )
        return response


async def _events_of(request: web.Request) -> tuple[list[bytes], bool]:
    """The body's events, undecoded, and whether they came as an array."""
    body = await request.read()
    if not body.lstrip().startswith(b"["):
        return [body], False
    try:
        events = _split_array(body)
    except (msgspec.DecodeError, RecursionError) as error:
        raise RequestError(400, f"the body is not valid JSON: {error}") from None
    if len(events) > MAX_EVENTS_A_REQUEST:
        raise RequestError(
            413, f"the array has {len(events):,} events; the limit is {MAX_EVENTS_A_REQUEST:,}"
        )
    return list(map(bytes, events)), True
