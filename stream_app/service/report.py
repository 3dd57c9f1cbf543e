"""Serves the report at `/`: one experiment's with ?experiment=NAME or if it is alone, and else a list."""

import asyncio
import re
import time
from http import HTTPStatus

from aiohttp import web

from stream_app.engine.learn.runs import earlier_status, is_earlier
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.service.backend import Backend
from stream_app.service.replies import RequestError
from stream_app.service.statuses import StatusCache
from stream_app.views.commands import history_of
from stream_app.views.html import pages
from stream_app.views.piles import with_piles

PATH = "/"
HEADERS = {
    "Content-Security-Policy": f"{pages.CONTENT_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
LOGIN_HELP = (
    "This worker has a token. Reload the page, and give the token as the password, with any user name."
)


def report_routes(backend: Backend, statuses: StatusCache) -> list[web.RouteDef]:
    async def report(request: web.Request) -> web.Response:
        name, page = request.query.get("experiment"), request.query.get("page")
        known = backend.table.experiments
        if not known or (name is not None and name not in known):
            if not backend.ready:  # it may not have read them yet, and an open page must not go blank
                raise UnavailableError("the worker is starting; this page will update when it is ready")
            await backend.refresh()
        run, known = run_in(request), backend.table.experiments
        statuses.keep_only(known)
        if name is None and page is None and len(known) == 1:
            (name,) = known
        try:
            html = await (
                _list(backend, statuses, page) if name is None else _report(backend, statuses, name, run)
            )
        except ArmstreamError as error:
            return error_page(RequestError(HTTPStatus.NOT_FOUND, str(error)))
        return web.Response(text=html, content_type="text/html", headers=HEADERS)

    return [web.get(PATH, report)]


def run_in(request: web.Request) -> int | None:
    given = request.query.get("run")
    if given is not None and not re.fullmatch("[0-9]{1,9}", given):
        raise RequestError(400, f"run is {given[:20]!r}; it must be a whole number, such as 1")
    return None if given is None else int(given)


def error_page(error: RequestError) -> web.Response:
    if error.status == HTTPStatus.UNAUTHORIZED:
        html = pages.problem_page("Not signed in", LOGIN_HELP)
    else:
        title, retries = HTTPStatus(error.status).phrase, error.status == HTTPStatus.SERVICE_UNAVAILABLE
        html = pages.problem_page(title.capitalize(), str(error), retries=retries)
    headers = {**HEADERS, **(error.headers or {})}
    return web.Response(text=html, status=error.status, content_type="text/html", headers=headers)


async def _report(backend: Backend, statuses: StatusCache, name: str, run: int | None) -> str:
    row, receipts = backend.table.find(name), history_of(backend.table, name)
    ready, piles = backend.ready, backend.health.piles

    def render() -> str:
        status = earlier_status(row, run) if is_earlier(row, run) else with_piles(statuses.brief(row), piles)
        return pages.report_page(row, status, int(time.time() * 1000), receipts, live=True, ready=ready)

    return await asyncio.to_thread(render)  # so that decisions do not wait for a large page


async def _list(backend: Backend, statuses: StatusCache, page: str | None) -> str:
    experiments, ready, piles = backend.table.experiments.copy(), backend.ready, backend.health.piles
    last = pages.page_count(len(experiments))
    if page is not None and page not in map(str, range(1, last + 1)):
        raise ArmstreamError(f"page is {page!r}; it must be from 1 to {last}")
    return await asyncio.to_thread(
        pages.list_page, experiments, statuses.overview, int(page or 1), ready=ready, piles=piles
    )
