"""Serves the report at `/`: one experiment's with ?experiment=NAME or if it is alone, and else a list."""

import asyncio
import time

from aiohttp import web

from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import ArmstreamError
from stream_app.service.backend import Backend
from stream_app.service.statuses import StatusCache
from stream_app.views.html import pages

HEADERS = {
    "Content-Security-Policy": f"{pages.CONTENT_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def report_routes(backend: Backend, statuses: StatusCache) -> list[web.RouteDef]:
    async def report(request: web.Request) -> web.Response:
        name, page = request.query.get("experiment"), request.query.get("page")
        if name is not None and name not in backend.table.experiments:
            await backend.refresh()
        try:
            # In a thread, so that decisions do not wait for a large page.
            html = await asyncio.to_thread(_page, backend.table, statuses, name, page)
            code = 200
        except ArmstreamError as error:
            code, html = 404, pages.missing_page(str(error))
        return web.Response(text=html, status=code, content_type="text/html", headers=HEADERS)

    return [web.get("/", report)]


def _page(table: PolicyTable, statuses: StatusCache, name: str | None, page: str | None) -> str:
    experiments = table.experiments.copy()
    if name is None and page is None and len(experiments) == 1:
        (name,) = experiments
    if name is not None:
        row = table.find(name)
        return pages.report_page(row, statuses.of(row), int(time.time() * 1000), live=True)
    last = pages.page_count(len(experiments))
    if page is not None and page not in map(str, range(1, last + 1)):
        raise ArmstreamError(f"page is {page!r}; it must be from 1 to {last}")
    return pages.list_page(experiments, statuses.of, int(page or 1))
