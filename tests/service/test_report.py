"""The page in Chromium: served by a worker, and written by the command."""

import asyncio
import json
import re
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from aiohttp.test_utils import TestServer as LoopbackServer
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from stream_app.engine.learn.status import status_of
from stream_app.engine.log.records import Change, Restart, Switch
from stream_app.engine.policy_table import PolicyTable
from stream_app.service import routes
from stream_app.views.html.pages import EXPERIMENTS_A_PAGE, report_page
from tests.support.programs import require
from tests.support.statuses import Overruled, eventful, verdict
from tools.support.past import Past
from tools.support.segmented import played, row_of
from tools.support.workers import Worker, armstream, eventually

NAME = 'a&b=c #?+% <i>"é"'
MARKUP = [
    "<img src=x onerror=alert(1)>",
    "</title></svg><script>alert(1)</script>",
    "\"'{{ 7*7 }}&amp;" + "w" * 150,
]
TS = "2026-01-01T00:00:00Z"
METRICS = [{"name": "<b>buy</b>"}, {"name": "refund", "kind": "sum", "range": [0, 50], "better": "lower"}]
OVERFLOWING = "all => all.filter(each => each.scrollWidth > each.clientWidth + 1).map(each => each.innerText)"
SELECT_UNITS = """({firstChild: text}) => {
    const start = text.data.indexOf("units");
    getSelection().setBaseAndExtent(text, start, text, start + 5);
}"""


@pytest.fixture(scope="module")
def browser():
    program = require("chromium", "install Debian's chromium package")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test if a page has an error, such as a breach of its policy, or loads anything else."""
    page, faults = browser.new_page(), []
    page.clock.install()
    page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on(
        "request", lambda request: request.resource_type in ("document", "fetch") or faults.append(request)
    )
    yield page
    page.close()
    assert faults == []


def updates_until(page, words, selector="main"):
    """Hurries the page's clock, so that no test waits for its next update."""

    def is_shown():
        page.clock.fast_forward(2_500)
        return words in page.inner_text(selector)

    eventually(is_shown, 30, lambda: f"{words!r} in {page.inner_text('body')}")


@contextmanager
def serving(backend, overruled=()):
    async def start():
        backend.assign = backend.record = None  # no event is sent here
        api = routes.Api(backend)
        api.statuses = Overruled(dict(overruled))
        server = LoopbackServer(api.application())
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
    metrics = [{"name": "purchase"}, *({"name": f"watched_metric_{n}"} for n in range(4))]
    past.add("crowded", [f"headline-{n}" for n in range(12)], metrics)
    past.run("crowded", [np.linspace(0.3, 0.4, 12)] * 5, 90_000_000, rounds=4)
    past.add("one unit", "ab").run("one unit", [[0, 0]], 1, rounds=1)
    past.add("done", "ab").run("done", [[0.1, 0.3]], 5_000).change("done", "shipped", "b")
    layer = {"name": MARKUP[0], "range": [0, 0.5]}
    settings = {
        "description": " ".join(MARKUP),
        "payloads": {"green": {"html": MARKUP, "long": "x" * 7_000}},
        "traffic": 0.25,
        "layer": layer,
        "overrides": {"qa-17": "green"},
        "exclude": {"plan": ["staff", MARKUP[1]]},
        "ends": "2999-03-01T00:00:00Z",
    }
    past.add("operated", ["control", "green"], layer=layer).run("operated", [[0.1, 0.11]], 10_000)
    past.add("operated", ["control", "green", "blue"], [{"name": "purchase"}, METRICS[1]], **settings)
    past.run("operated", [[0.1, 0.11, 0.2], [0.5] * 3], 10_000)
    past.command(Switch, "operated", "control", True, by="HTTP", who=MARKUP[1])
    past.command(Change, "operated", "shipping", "blue", by="HTTP", who=MARKUP[2])
    past.add("again", "ab").run("again", [[0.1, 0.3]], 5_000).command(Restart, "again").add("again", "abc")
    return past


@pytest.fixture(scope="module")
def url(past):
    rows = past.table.experiments
    with serving(past.backend(), {name: eventful(rows[name]) for name in (NAME, "crowded")}) as url:
        yield url


def visit(page, url, name):
    page.goto(url)
    page.get_by_role("link", name=name, exact=True).click()
    page.wait_for_selector("#arms")


def test_markup_in_names_stays_text(page, url):
    visit(page, url, NAME)
    assert page.title() == f"{NAME} · armstream"
    page.locator("#as-of").evaluate("footer => footer.textContent = ''")
    updates_until(page, "as of")
    assert page.title() == f"{NAME} · armstream"
    assert page.locator("#traffic bdi").all_inner_texts() == MARKUP
    assert page.inner_text("#remarks .bad") == f"{MARKUP[2]} is disabled: it <b>broke</b>"
    assert page.locator("main :is(img, script, i)").count() == 0


def test_payloads_a_description_and_senders_stay_text(page, url, past):
    visit(page, url, "operated")
    assert page.inner_text("#description") == " ".join(MARKUP)
    assert page.inner_text("#payloads pre") == past.table.experiments["operated"].config.payloads["green"]
    senders = page.locator(".sender").all_inner_texts()
    assert senders[:2] == [f"{MARKUP[2]}, through HTTP", f"{MARKUP[1]}, through HTTP"]
    assert page.locator("main :is(img, script, i)").count() == 0
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.locator("pre, #description, .entry").evaluate_all(OVERFLOWING) == []
        assert page.locator("pre").bounding_box()["height"] <= 160


def test_it_shows_what_was_done_to_an_experiment(page, url):
    visit(page, url, "operated")
    for selector, words in [
        ("#audience", "traffic 25% · [0, 0.5] of layer"),
        ("#audience", "1 override · ends 2999-03-01"),
        ("#commands", "disable operated control refused"),
        ("#commands", "arms: control, green -> control, green, blue"),
        ("#regret", "not all arms were there from the start"),
        ("#traffic", "blue being shipped"),
        ("#arms .joined", "blue joined at"),
        ("#so-far .joined", "counts only the 10,000 units drawn since"),
    ]:
        assert words in page.inner_text(selector)
    assert "qa-17" not in page.inner_text("#design")
    starts = [
        min(float(x.split(",")[0]) for x in band.get_attribute("points").split())
        for band in page.locator(".band").all()
    ]
    assert starts[0] < 5 < 50 <= starts[1]
    page.goto(url)
    assert "operated" in page.locator("#under_way a").all_inner_texts()


def test_an_earlier_run_has_its_own_page_which_stays_on_that_run(page, url):
    visit(page, url, "again")
    assert page.inner_text("#facts") == "0 units, 0 closed, run 2"
    page.get_by_role("link", name="Run 1").click()
    page.wait_for_selector("#set-aside")
    page.locator("#as-of").evaluate("footer => footer.textContent = ''")
    updates_until(page, "as of")
    assert page.inner_text("#facts") == "5,000 units, 5,000 closed, run 1"
    assert page.locator("#traffic bdi").all_inner_texts() == ["a", "b"]
    assert "a restart set this run aside" in page.inner_text("#next")
    assert page.goto(f"{url}?experiment=again&run=7").status == 404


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
            ends = row.locator(".all-time .interval").evaluate(
                "line => [line.x1.baseVal.value, line.x2.baseVal.value]"
            )
            expected = pixel_of(factor * np.array([effect.lower, effect.upper, effect.estimate]))
            assert [*ends, row.locator(".all-time circle").evaluate(centre)] == pytest.approx(
                expected, abs=1.5
            )
    readings = page.locator(".reading b").all_inner_texts()
    assert readings == ["better", "not proven", "worse", "worse", "better", "better"]


def test_the_charts_over_time_end_at_the_present(page, url, past):
    visit(page, url, "many")
    status = status_of(past.table.experiments["many"])

    def height_at_the_end(shape):
        points = np.array([point.split(",") for point in shape.get_attribute("points").split()], float)
        return np.ptp(points[points[:, 0] == 100, 1])

    names = page.locator(".legend li").all_inner_texts()
    shares = dict(zip(names, map(height_at_the_end, page.locator(".layer").all()), strict=True))
    assert sum(shares.values()) == pytest.approx(100, abs=0.1)
    assert names[-1] == "18 other arms"
    assert shares["arm 29"] == pytest.approx(100 * status.arms[29].propensity, abs=0.1)
    widths = {effect.arm: effect.upper - effect.lower for effect in status.effects[:29]}
    scales = [
        height_at_the_end(figure.locator(".band")) / widths[figure.locator("figcaption").inner_text()]
        for figure in page.locator("#intervals figure").all()
    ]
    assert scales == pytest.approx([scales[0]] * 6, rel=0.01)
    assert page.locator(".row").count() == 29


@pytest.mark.parametrize("name", [NAME, "new", "many", "crowded", "one unit", "done", "operated"])
def test_a_page_clips_nothing_and_shows_no_unknown_as_a_number(page, url, name):
    visit(page, url, name)
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    for width in (1280, 390, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("section, th, td").evaluate_all(OVERFLOWING) == []
    assert not re.search(r"\b(nan|inf|None)\b", page.inner_html("main"))
    assert not re.search(r"epoch|propensit|unclear|eliminated|about 0 fewer", page.inner_text("main"), re.I)


@pytest.mark.parametrize("count", [3, 256])
def test_segments_are_compact_stay_text_and_show_those_that_disagree_first(page, tmp_path, count):
    rates = {MARKUP[0]: [0.1, 0.6], MARKUP[1]: [0.7, 0.1], "other": [0.2, 0.2]}
    rates |= {str(n or MARKUP[2]): [0.2, 0.2] for n in range(count - 3)}
    rig = played(rates, 20_000, shares=[0.5, 0.2, *[0.3 / (count - 2)] * (count - 2)], policy="uniform")
    status, out = rig.status(), tmp_path / "report.html"
    out.write_text(report_page(row_of(rig), status, 0), "utf-8")
    page.goto(out.as_uri())
    assert page.locator("#segments").bounding_box()["height"] < (450 if count == 3 else 1_900)
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    rows = page.locator(".compared .row")
    assert rows.count() == sum(any(arm.units for arm in each.arms) for each in status.segments)
    first, second = (" ".join(rows.nth(n).inner_text().split()) for n in range(2))
    assert re.fullmatch(rf"platform={re.escape(MARKUP[1])} [\d,]+ units disagrees .* control winner.*", first)
    assert second.startswith(f"platform={MARKUP[0]}")
    assert f" {100 * status.segments[0].effects[0].estimate:+.2f} " in second
    assert "green has harmed order_value" in second
    assert "Against green for everyone, each segment's best arm" in page.inner_text("#segments")
    assert "order_value watched · revenue per purchase" in page.inner_text("#design")
    assert "20.0" in page.inner_text("#means")
    assert page.locator("main :is(img, script, i)").count() == 0
    assert not re.search(r"\b(nan|inf|None)\b", page.inner_html("main"))
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.locator("section, th, td").evaluate_all(OVERFLOWING) == []


def test_twelve_arms_and_five_metrics_are_compact_and_still_name_what_is_proven(page, url):
    visit(page, url, "crowded")
    for width, most_px in ((1280, 3_000), (390, 4_200)):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollHeight") < most_px
    assert "Better than headline-0: headline-1, " in page.inner_text("#metric-5")


def test_the_list_has_those_that_need_a_decision_first_and_then_all_others(page):
    past, names = Past(), [f"e{n:03}" for n in range(EXPERIMENTS_A_PAGE + 5)]
    with serving(past.backend()) as url:
        page.goto(url)
        assert "no experiments yet" in page.inner_text("main")
    for name in names:
        past.add(name, "ab")
    past.change("e000", "stopped")
    kinds = {"e000": "ship", "e052": "ahead", "e053": "ship", "e054": "check_data"}
    rows = past.table.experiments
    judged = {name: replace(status_of(rows[name]), verdict=verdict(kind)) for name, kind in kinds.items()}
    with serving(past.backend(), judged) as url:
        page.goto(url)
        first = page.locator(".entry a").all_inner_texts()
        assert page.locator("#need_a_decision a").all_inner_texts() == ["e054", "e053"]
        assert "Act on ship." in page.inner_text("#need_a_decision")
        page.get_by_role("link", name="2", exact=True).click()
        page.wait_for_url("**page=2")
        assert first[2:] + page.locator(".entry a").all_inner_texts() == [*names[1:53], "e000"]


def test_an_update_keeps_the_readers_place_and_each_arms_colour(page):
    past = (
        Past()
        .add("e", [f"arm {n}" for n in range(14)])
        .run("e", [np.linspace(0.3, 0.1, 14)], 2_000, rounds=2)
    )
    page.set_viewport_size({"width": 390, "height": 700})

    def place():
        return {
            "colours": page.locator("#traffic rect").evaluate_all("all => all.map(each => each.outerHTML)"),
            "open": page.locator("details").evaluate_all("all => all.map(each => each.open)"),
            "focus": page.evaluate("document.activeElement.textContent"),
            "selection": page.evaluate("getSelection().toString()"),
            "on screen at": pytest.approx(page.locator("#glossary").bounding_box()["y"], abs=1),
        }

    with serving(past.backend()) as url:
        page.goto(url)
        page.click("#metric-1 summary")
        page.click("#glossary summary")
        page.locator("#glossary").evaluate("section => section.scrollIntoView()")
        page.locator("#facts").evaluate(SELECT_UNITS)
        before = place()
        # With a second experiment the address now means the list, but this page stays a report.
        past.add("other", "ab").run("e", [np.linspace(0.1, 0.9, 14)], 6_000, rounds=4)
        updates_until(page, "8,000 units")
        assert place() == before
        assert (before["focus"], before["selection"]) == ("What the words mean", "units")


def test_a_worker_that_is_not_ready_says_so_and_its_page_follows_when_it_is(page):
    past = Past().add("e", "ab")
    backend = past.backend()
    backend.ready, backend.table = False, PolicyTable()
    with serving(backend) as url:
        assert page.goto(f"{url}?experiment=e").status == 503
        updates_until(page, "the worker is not ready", "#stale")
        backend.table = past.table
        updates_until(page, "its figures may be behind")
        assert (page.title(), page.inner_text("#stale")) == ("e · armstream", "")


def test_outcomes_of_open_windows_appear_in_an_open_page(page, worker):
    page.goto(f"{worker.url}/?experiment=page")
    units = [f"reader {n}" for n in range(40)]
    code, decisions = worker.request("/v1/assign", [{"experiment": "page", "unit": unit} for unit in units])
    assert code == 200
    assert worker.request("/v1/outcomes", [{"unit": unit, "metric": "purchase"} for unit in units])[0] == 202
    greens = sum(decision["arm"] == "green" for decision in decisions)
    for width, arm, total in ((1280, "control", 40 - greens), (390, "green", greens)):
        page.set_viewport_size({"width": width, "height": 700})
        updates_until(page, f"{arm}\t{total} (100%)", "#so-far")
        assert page.evaluate("document.documentElement.scrollWidth") == width
    assert "not yet evidence" in page.inner_text("#so-far")
    assert ", in 1h" in page.inner_text("#first-results")


def test_a_failed_login_gets_a_page_and_a_good_one_gets_updates(browser, guarded):
    with browser.new_page(http_credentials={"username": "ann", "password": "wrong"}) as page:
        assert page.goto(guarded.url).status == 401
        assert page.inner_text("h1") == "Not signed in"
        assert "give the token as the password" in page.inner_text("section")
    with browser.new_page() as page:
        page.clock.install()
        page.goto(guarded.url.replace("//", f"//ann:{guarded.token}@"))
        page.locator("h1").evaluate("heading => heading.textContent = ''")
        updates_until(page, "Experiments", "h1")


@pytest.mark.parametrize(
    ("query", "cause"),
    [("experiment=manny", "did you mean 'many'?"), ("experiment=<b>", "'<b>'"), ("page=x", "from 1 to 1")],
)
def test_a_wrong_address_names_the_cause(page, url, query, cause):
    assert page.goto(f"{url}?{query}").status == 404
    assert cause in page.inner_text("section")


def test_a_page_outlives_its_worker_and_the_command_writes_the_same_one(page, tmp_path):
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
    updates_until(page, "the worker does not answer", "#stale")
    assert page.locator("section").all_inner_texts() == live
    with Worker("--data-dir", data, port=worker.port):
        page.locator("#as-of").evaluate("footer => footer.textContent = ''")
        updates_until(page, "as of")
        assert page.inner_text("#stale") == ""

    written = armstream("report", "shop", "--data-dir", data, "--out", out, "--json")
    assert json.loads(written.stdout)["verdict"]["headline"] in live[0]
    page.context.set_offline(True)
    page.goto(out.as_uri())
    assert page.locator("section").all_inner_texts() == live
    assert len(live) == 10
    assert page.locator("a, script").count() == 0

    refused = armstream("report", "shop", "--data-dir", data, "--out", tmp_path / "absent/report.html")
    assert refused.returncode == 2
    assert "No such file or directory" in refused.stderr
