"""Serves the report at `/`: one experiment's with ?experiment=NAME or if it is alone, and else a list."""

import asyncio
import time

from aiohttp import web

from stream_app.engine.commands import find
from stream_app.engine.standing import Standing
from stream_app.errors import ArmstreamError
from stream_app.service.backend import Backend
from stream_app.service.report import pages
from stream_app.service.statuses import StatusCache

HEADERS = {
    "Content-Security-Policy": f"{pages.CONTENT_POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def report_routes(backend: Backend, statuses: StatusCache) -> list[web.RouteDef]:
    async def report(request: web.Request) -> web.Response:
        name, page = request.query.get("experiment"), request.query.get("page")
        if name is not None and name not in backend.table.standings:
            await backend.refresh()
        try:
            # In a thread, so that decisions do not wait for a large page.
            code, html = (
                200,
                await asyncio.to_thread(_page, backend.table.standings.copy(), statuses, name, page),
            )
        except ArmstreamError as error:
            code, html = 404, pages.missing_page(str(error))
        return web.Response(text=html, status=code, content_type="text/html", headers=HEADERS)

    return [web.get("/", report)]


def _page(standings: dict[str, Standing], statuses: StatusCache, name: str | None, page: str | None) -> str:
    if name is None and page is None and len(standings) == 1:
        (name,) = standings
    if name is not None:
        standing = find(standings, name)
        return pages.report_page(standing, statuses.of(standing), int(time.time() * 1000), live=True)
    last = pages.page_count(len(standings))
    if page is not None and page not in map(str, range(1, last + 1)):
        raise ArmstreamError(f"page is {page!r}; it must be from 1 to {last}")
    return pages.list_page(standings, statuses, int(page or 1))
