"""The HTTP API, the same on both runtimes."""

import asyncio
import json
import time

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from stream_app.engine.learn.runs import earlier_status, is_earlier
from stream_app.errors import ArmstreamError
from stream_app.model.segments import SEGMENTS_HEADER
from stream_app.service import ofrep, openapi, report
from stream_app.service.access import READING_METHODS, admit
from stream_app.service.admin import Admin
from stream_app.service.backend import Backend
from stream_app.service.bodies import events_of
from stream_app.service.intake import Intake
from stream_app.service.metrics import ExperimentCollector
from stream_app.service.replies import (
    EXPECTED_ERRORS,
    Accepted,
    Listed,
    RequestError,
    SourceAnswer,
    as_request_error,
    json_response,
)
from stream_app.service.statuses import StatusCache
from stream_app.views.commands import history_of
from stream_app.views.piles import with_piles


class Api:
    def __init__(self, backend: Backend, token: str | None = None, admin_token: str | None = None) -> None:
        self.backend, self._token, self._admin_token = backend, token, admin_token
        self.intake = Intake(backend)
        self.statuses = StatusCache()
        backend.health.registry.register(ExperimentCollector(backend, self.statuses))

    def application(self) -> web.Application:
        flags = ofrep.Ofrep(self.backend, self.intake)
        application = web.Application(middlewares=[self._answer])
        application.add_routes(
            [
                web.post("/v1/assign", self.assign),
                web.post("/v1/outcomes", self.outcomes),
                web.post("/v1/sources/{name:[^/]+}", self.source),
                web.get("/v1/experiments", self.experiments),
                web.get("/v1/experiments/{name:[^/]+}", self.status),
                web.get("/v1/experiments/{name:[^/]+}/history", self.history),
                *Admin(self.backend).routes(),
                web.post(ofrep.PATH, flags.evaluate_all),
                web.post(ofrep.PATH + "/{key:[^/]+}", flags.evaluate),
                web.get("/metrics", self.metrics),
                web.get("/openapi.json", self.description),
                web.get("/healthz", self.healthy),
                web.get("/readyz", self.ready),
            ]
        )
        application.add_routes(report.report_routes(self.backend, self.statuses))
        return application

    async def assign(self, request: web.Request) -> web.Response:
        events, is_array = await events_of(request)
        decisions = await self.intake.assign(events)
        joined = b",".join(decisions)
        response = web.Response(
            body=b"[%s]" % joined if is_array else joined, content_type="application/json"
        )
        if b'"reason":"shipped"' in joined:
            # By the design and not by the command, which this worker may learn of after a shard has.
            row = self.backend.table.experiments.get(json.loads(decisions[0])["experiment"])
            if row and row.config.segments:
                response.headers[SEGMENTS_HEADER] = json.dumps(list(row.config.segments))
        return response

    async def outcomes(self, request: web.Request) -> web.Response:
        events, _ = await events_of(request)
        await self.intake.record(events)
        return json_response(Accepted(len(events)), 202)

    async def source(self, request: web.Request) -> web.Response:
        records, _ = await events_of(request)
        mapped = await self.intake.map(request.match_info["name"], records)
        events = len(mapped.exposures), len(mapped.outcomes)
        return json_response(SourceAnswer(len(records), mapped.skipped, *events), 202)

    async def experiments(self, _: web.Request) -> web.Response:
        await self.backend.refresh()
        rows = self.backend.table.experiments
        return json_response([Listed(name, row.state) for name, row in rows.items()])

    async def status(self, request: web.Request) -> web.Response:
        name, run = request.match_info["name"], report.run_in(request)
        if run is not None or name not in self.backend.table.experiments:
            self.intake.require_ready()  # a worker that is starting may be about to create it
            await self.backend.refresh()
        try:
            row = self.backend.table.find(name)
            if is_earlier(row, run):
                return json_response(earlier_status(row, run))
        except ArmstreamError as error:
            raise RequestError(404, str(error)) from None
        status = await asyncio.to_thread(self.statuses.of, row)
        return json_response(with_piles(status, self.backend.health.piles))

    async def history(self, request: web.Request) -> web.Response:
        """That of a deleted experiment stays."""
        await self.backend.refresh()
        name, table = request.match_info["name"], self.backend.table
        if not (receipts := history_of(table, name)):
            try:
                table.find(name)
            except ArmstreamError as error:
                raise RequestError(404, str(error)) from None
        return json_response(receipts)

    async def metrics(self, _: web.Request) -> web.Response:
        self.statuses.keep_only(self.backend.table.experiments)
        # In a thread, so that a large scrape does not hold up decisions for all of its length.
        body = await asyncio.to_thread(generate_latest, self.backend.health.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def description(self, _: web.Request) -> web.Response:
        return json_response(openapi.description())

    async def healthy(self, _: web.Request) -> web.Response:
        return json_response({"healthy": True})

    async def ready(self, request: web.Request) -> web.Response:
        passes = self.intake.is_ready(partly="partly" in request.query)
        return json_response({"ready": self.backend.ready}, 200 if passes else 503)

    @web.middleware
    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Checks access, turns errors into answers, and times every request."""
        started = time.perf_counter()
        try:
            admit(request, self._token, self._admin_token)
            response = await handler(request)
        except EXPECTED_ERRORS as expected:
            response = _refusal(request, as_request_error(expected))
        response.headers["X-Content-Type-Options"] = "nosniff"
        resource = request.match_info.route.resource
        latency = self.backend.health.request_latency
        latency.labels(resource.canonical if resource else "other", response.status).observe(
            time.perf_counter() - started
        )
        return response


def _refusal(request: web.Request, error: RequestError) -> web.Response:
    """In the form that the caller reads: a page, OFREP's failure, or the API's own."""
    if request.path == report.PATH and request.method in READING_METHODS:
        return report.error_page(error)
    body = ofrep.failure(request, error) if request.path.startswith(ofrep.PATH) else error.refusal()
    return json_response(body, error.status, error.headers)
