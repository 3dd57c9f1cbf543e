"""The page in Chromium: served by a worker, and written by the command."""

import asyncio
import json
import re
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer
from playwright.sync_api import sync_playwright

from stream_app.engine.learn.status import status_of
from stream_app.service.report import report_routes
from stream_app.service.statuses import StatusCache
from stream_app.views.html.pages import EXPERIMENTS_A_PAGE
from tests.support.programs import require
from tools.support.past import Past
from tools.support.workers import Worker, armstream

NAME = 'a&b=c #?+% <i>"é"'
MARKUP = [
    "<img src=x onerror=alert(1)>",
    "</title></svg><script>alert(1)</script>",
    "\"'{{ 7*7 }}&amp;" + "w" * 150,
]
TS = "2026-01-01T00:00:00Z"
METRICS = [{"name": "<b>buy</b>"}, {"name": "refund", "kind": "sum", "range": [0, 50], "better": "lower"}]


@pytest.fixture(scope="module")
def browser():
    program = require("chromium", "install Debian's chromium package")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test if a page logs an error, such as a breach of its policy, or loads anything else."""
    page, faults = browser.new_page(), []
    page.on("console", lambda message: "404" in message.text or faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


@contextmanager
def serving(past):
    async def start():
        application = web.Application()
        application.add_routes(report_routes(past.backend(), StatusCache()))
        server = LoopbackServer(application)
        await server.start_server()
        return server

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield str(server.make_url("/"))
    finally:
        asyncio.run_coroutine_threadsafe(server.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture(scope="module")
def past():
    past = Past().add(NAME, MARKUP, METRICS, exploration_decay=0).add("new", "ab")
    past.run(NAME, [[0.1, 0.2, 0.1], [0.1, 0.3, 0.01]], 30_000)
    past.add("many", [f"arm {n}" for n in range(30)]).run("many", [np.linspace(0.02, 0.3, 30)], 50_000)
    past.add("one unit", "ab").run("one unit", [[0, 0]], 1, rounds=1)
    past.add("done", "ab").run("done", [[0.1, 0.3]], 5_000).change("done", "shipped", "b")
    return past


@pytest.fixture(scope="module")
def url(past):
    with serving(past) as url:
        yield url


def visit(page, url, name):
    page.goto(url)
    page.get_by_role("link", name=name, exact=True).click()
    page.wait_for_selector("#arms")


def test_markup_in_names_stays_text(page, url):
    visit(page, url, NAME)
    assert page.title() == f"{NAME} · armstream"
    assert page.inner_text("#verdict h2") == f"{MARKUP[1]} is the best arm for <b>buy</b>"
    assert page.locator("#arms bdi").all_inner_texts() == MARKUP
    assert page.locator("img, script, i:not(.swatch)").count() == 0


def test_the_forest_plot_draws_each_interval_to_the_scale_of_its_axis(page, url, past):
    visit(page, url, NAME)
    effects = status_of(past.table.experiments[NAME]).effects
    centre = "node => { const box = node.getBBox(); return box.x + box.width / 2 }"
    for forest, metric, factor in zip(page.locator(".forest").all(), METRICS, (100, 1), strict=True):
        ticks = forest.locator(".scale text").all()
        values = [float(tick.text_content().replace("\N{MINUS SIGN}", "-")) for tick in ticks]
        pixel_of = np.poly1d(np.polyfit(values, [tick.evaluate(centre) for tick in ticks], 1))
        drawn = [effect for effect in effects if effect.metric == metric["name"]]
        for row, effect in zip(forest.locator(".row").all(), drawn, strict=True):
            ends = row.locator(".interval").evaluate("line => [line.x1.baseVal.value, line.x2.baseVal.value]")
            expected = pixel_of(factor * np.array([effect.lower, effect.upper, effect.estimate]))
            assert [*ends, row.locator("circle").evaluate(centre)] == pytest.approx(expected, abs=1.5)
    readings = page.locator(".reading b").all_inner_texts()
    assert readings == ["better", "unclear", "worse", "worse", "better", "better"]


def test_the_charts_over_time_end_at_the_present(page, url, past):
    visit(page, url, "many")
    status = status_of(past.table.experiments["many"])

    def height_at_the_end(shape):
        points = np.array([point.split(",") for point in shape.get_attribute("points").split()], float)
        return np.ptp(points[points[:, 0] == 100, 1])

    names = page.locator(".legend li").all_inner_texts()
    shares = dict(zip(names, map(height_at_the_end, page.locator(".layer").all()), strict=True))
    assert sum(shares.values()) == pytest.approx(100, abs=0.1)
    assert names[-1] == "22 other arms"
    assert shares["arm 29"] == pytest.approx(100 * status.arms[29].propensity, abs=0.1)
    widths = {effect.arm: effect.upper - effect.lower for effect in status.effects[:29]}
    scales = [
        height_at_the_end(figure.locator(".band")) / widths[figure.locator("figcaption").inner_text()]
        for figure in page.locator("#intervals figure").all()
    ]
    assert scales == pytest.approx([scales[0]] * 6, rel=0.01)
    assert page.locator(".row").count() == 29


@pytest.mark.parametrize("name", [NAME, "new", "many", "one unit", "done"])
def test_a_page_fits_a_phone_and_shows_no_unknown_as_a_number(page, url, name):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(page, url, name)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert not re.search(r"\b(nan|inf|None)\b", page.inner_html("main"))
    assert page.locator("meta[http-equiv=refresh]").count() == (name != "done")


def test_the_list_links_to_every_experiment_a_page_at_a_time(page):
    past, names = Past(), [f"e{n:03}" for n in range(EXPERIMENTS_A_PAGE + 3)]
    with serving(past) as url:
        page.goto(url)
        assert "no experiments yet" in page.inner_text("main")
        for name in names:
            past.add(name, "ab")
        past.change("e000", "stopped")
        page.goto(url)
        first = page.locator(".entry a").all_inner_texts()
        page.get_by_role("link", name="2", exact=True).click()
        page.wait_for_url("**page=2")
        assert first + page.locator(".entry a").all_inner_texts() == [*names[1:], "e000"]


@pytest.mark.parametrize(
    ("query", "cause"),
    [("experiment=manny", "did you mean 'many'?"), ("experiment=<b>", "'<b>'"), ("page=x", "from 1 to 1")],
)
def test_a_wrong_address_names_the_cause(page, url, query, cause):
    assert page.goto(f"{url}?{query}").status == 404
    assert cause in page.inner_text("section")


def test_a_worker_serves_the_page_and_the_command_writes_it(page, tmp_path):
    config, out, data = tmp_path / "experiments.toml", tmp_path / "report.html", tmp_path / "data"
    config.write_text(
        f'[experiments.shop]\narms = {json.dumps(MARKUP[:2])}\nmetrics = [{{ name = "buy" }}]\n'
        'window = "1ms"\ngrace = "1s"\n'
    )
    with Worker("--data-dir", data, "--config", config) as worker:
        # Outcomes go first, so that none can be late and change the page after it was read.
        events = [{"experiment": "shop", "metric": "buy", "unit": n, "ts": TS} for n in range(1000)]
        assert worker.request("/v1/outcomes", events[::3])[0] == 202
        assert worker.request("/v1/assign", events)[0] == 200
        worker.wait_status("shop", closed=1000)
        policy = page.goto(worker.url).headers["content-security-policy"]
        live = page.locator("section").all_inner_texts()
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy

    written = armstream("report", "shop", "--data-dir", data, "--out", out, "--json")
    assert json.loads(written.stdout)["verdict"]["headline"] in live[0]
    page.context.set_offline(True)
    page.goto(out.as_uri())
    assert page.locator("section").all_inner_texts() == live
    assert len(live) == 6
    assert page.locator("a, meta[http-equiv=refresh]").count() == 0

    refused = armstream("report", "shop", "--data-dir", data, "--out", tmp_path / "absent/report.html")
    assert refused.returncode == 2
    assert "No such file or directory" in refused.stderr
