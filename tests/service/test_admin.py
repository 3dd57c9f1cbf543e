"""The admin API, on real workers."""

import base64
import signal
import sqlite3
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest
from jsonschema import Draft202012Validator

from stream_app import Experiment, Outcome
from stream_app.errors import ArmstreamError
from stream_app.runtime.embedded.store import FILE_NAME
from stream_app.service import openapi
from stream_app.service.admin import MAX_USER_CHARS, VERBS
from stream_app.service.server import HttpSettings
from tests.service.conftest import ADMIN_TOKEN, TOKEN
from tools.support.workers import Worker, eventually, new_prefix

ADMIN = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
DESIGN = {"arms": ["control", "green"], "metrics": [{"name": "purchase"}], "window": "1h"}
DESCRIPTION = openapi.description()


def check(value, content):
    schema = content["application/json"]["schema"] | {"components": DESCRIPTION["components"]}
    Draft202012Validator(schema).validate(value)


class Operator:
    """Commands one new experiment, and checks each answer against the API's description."""

    def __init__(self, worker, **settings):
        self.worker, self.name = worker, uuid.uuid4().hex
        self.created = self.define(**settings)

    def call(self, method, tail="", body=None, query="", expected=200, headers=None):
        path = f"/v1/experiments/{self.name}{tail}{query}"
        code, answer = self.worker.request(path, body, ADMIN | (headers or {}), method)
        assert code == expected, answer
        operation = DESCRIPTION["paths"]["/v1/experiments/{name}" + tail][method.lower()]
        check(answer, operation["responses"][str(code)]["content"])
        if code == 200 and body:
            check(body, operation["requestBody"]["content"])
        return answer

    def define(self, query="", expected=200, **settings):
        return self.call("PUT", "", DESIGN | settings, query, expected)

    def command(self, verb, query="", expected=200, headers=None, **body):
        return self.call("POST", f"/{verb}", body or None, query, expected, headers)

    def history(self):
        return self.call("GET", "/history")

    def decisions(self, units, worker=None):
        exposures = [{"experiment": self.name, "unit": unit} for unit in units]
        code, decisions = (worker or self.worker).request("/v1/assign", exposures)
        assert code == 200, decisions
        return {(each["arm"], each["reason"]) for each in decisions}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("admin")
    with Worker("--data-dir", folder, env={"ARMSTREAM_ADMIN_TOKEN": ADMIN_TOKEN}) as worker:
        worker.folder = folder
        yield worker


@pytest.fixture(scope="module")
def two(kafka):
    arguments = "--broker", kafka.address, "--topic-prefix", new_prefix(), "--shards", 2
    workers = [Worker(*arguments, "--admin-token", ADMIN_TOKEN, "--session-timeout", 60) for _ in range(2)]
    try:
        eventually(
            lambda: all(w.is_ready() and w.request("/metrics")[1].count('.shards"}') == 1 for w in workers)
        )
        yield workers
    finally:
        for worker in workers:
            worker.stop()


@pytest.mark.parametrize("runtime", ["embedded", "kafka"])
def test_every_command_has_taken_effect_on_every_worker_when_it_is_answered(runtime, request):
    one, other = (
        request.getfixturevalue("two") if runtime == "kafka" else [request.getfixturevalue("alone")] * 2
    )
    operator, units = Operator(one), range(60)
    assert (operator.created["state"], operator.created["changes"]) == ("running", ["created"])
    assert operator.decisions(units, other) == {("control", "new"), ("green", "new")}
    operator.command("disable", arm="green", why="it breaks", headers={"X-Armstream-User": "ann"})
    assert operator.decisions(units, other) == {("control", "sticky"), ("control", "disabled")}
    assert "enable it first" in operator.command("ship", expected=409, arm="green")["error"]
    operator.worker = other
    operator.command("enable", arm="green")
    assert operator.command("pause")["state"] == "paused"
    assert operator.decisions(["new"], one) == {("control", "paused")}
    operator.command("resume")
    other.wait_status(operator.name, units=60)
    assert operator.command("ship", "?dry_run=true", arm="green")["dropped_windows"] == 60
    shipping = operator.command("ship", arm="green", after_windows=True)
    assert (shipping["state"], shipping["dropped_windows"]) == ("shipping", 0)
    assert operator.command("ship", arm="green")["dropped_windows"] == 60
    assert operator.decisions(units, one) == {("green", "shipped")}
    assert operator.command("stop")["dropped_windows"] == 0
    operator.command("restart")
    assert operator.decisions(units[:40], one) == {("control", "new"), ("green", "new")}

    present, earlier = operator.call("GET"), operator.call("GET", query="?run=1")
    assert (present["run"], [each["run"] for each in present["earlier_runs"]]) == (2, [1])
    assert (earlier["run"], earlier["units"], earlier["set_aside_ms"]) == (1, 60, present["started_ms"])
    assert "it has runs 1 to 2" in operator.call("GET", query="?run=3", expected=404)["error"]
    operator.command("stop")
    assert operator.call("DELETE")["state"] is None
    operator.call("GET", expected=404)

    history = operator.history()
    verbs = "apply disable ship enable pause resume ship ship stop restart stop delete"
    assert " ".join(each["command"].split()[0] for each in history) == verbs
    assert [bool(each["refusal"]) for each in history] == [n == 2 for n in range(12)]
    assert [(each["by"], each["who"]) for each in history[:2]] == [("HTTP", "127.0.0.1"), ("HTTP", "ann")]


@pytest.mark.parametrize("runtime", ["embedded", "kafka"])
def test_an_experiment_is_ramped_extended_and_pauses_itself(runtime, request):
    worker = request.getfixturevalue("two")[0] if runtime == "kafka" else request.getfixturevalue("alone")
    brief, lasting = {"name": "purchase", "window": "1s"}, {"name": "refund"}
    keys = {"metrics": [brief], "grace": "1s", "overrides": {"qa": "green"}}
    operator = Operator(worker, traffic=0, **keys)
    assert operator.decisions(["qa", "u"]) == {("green", "override"), ("control", "excluded")}
    keys |= {"arms": ["control", "green", "blue"], "metrics": [brief, lasting]}
    operator.define(**keys)
    assert operator.decisions(range(90)) == {(arm, "new") for arm in keys["arms"]}
    operator.define(ends=(datetime.now(UTC) + timedelta(seconds=2)).isoformat(), **keys)
    worker.wait_status(operator.name, state="paused", closed=90)
    assert operator.decisions(["late"]) == {("control", "paused")}
    assert operator.history()[-1]["by"] == "schedule"
    assert operator.command("stop")["dropped_windows"] == 90, "those of the second metric are still open"


@pytest.mark.parametrize("runtime", ["embedded", "kafka"])
def test_each_segment_is_shipped_its_own_arm(runtime, request):
    worker = request.getfixturevalue("two")[0] if runtime == "kafka" else request.getfixturevalue("alone")
    operator, own = Operator(worker, segments={"app": ["a:b=c"]}), {"app=a:b=c": "green"}
    for body, cause in [
        ({"segments": {"app=x": "green"}}, "'app=x' is none of its segments"),
        ({"segments": {"app=other": "gren"}, "by_segment": True}, "has no arm 'gren'"),
        ({"segments": ["app=other:green"]}, "`segments`"),
    ]:
        assert cause in operator.command("ship", expected=400, arm="control", **body)["error"]
    assert "no segments" in Operator(worker).command("ship", "", 400, arm="green", by_segment=True)["error"]
    assert operator.command("ship", arm="control", segments=own, by_segment=True)["segments"] == own
    exposures = [{"experiment": operator.name, "unit": 1, "attributes": {"app": x}} for x in ("a:b=c", "d")]
    assert [each["arm"] for each in worker.request("/v1/assign", exposures)[1]] == ["green", "control"]


def test_a_ship_by_segment_follows_the_results_and_one_against_them_is_cautioned(tmp_path):
    rates = {"ios": {"control": 1, "green": 7}, "android": {"control": 7, "green": 2}}
    keys = {"segments": {"platform": list(rates)}, "cycle": "none", "data_dir": tmp_path}
    with Experiment("shop", DESIGN["arms"], ["purchase"], "1s", grace="0s", **keys) as shop:
        platforms = ["ios", "ios", "android"] * 700
        decisions = shop.assign_many(range(2_100), attributes=[{"platform": each} for each in platforms])
        bought = [n for n, each in enumerate(decisions) if n % 10 < rates[platforms[n]][each.arm]]
        shop.track_many(Outcome(unit, "purchase") for unit in bought)
        shop.skip()
    with Worker("--data-dir", tmp_path, "--admin-token", ADMIN_TOKEN) as worker:
        operator = Operator(worker)
        operator.name = "shop"
        assert operator.command("ship", "?dry_run=true", arm="green")["cautions"] == [
            "For platform=android, control is proven to be better than green."
        ]
        shipped = operator.command("ship", arm="green", by_segment=True)
        assert (shipped["cautions"], shipped["segments"]) == ([], {"platform=android": "control"})


def test_a_dry_run_gives_the_difference_or_the_refusal_and_logs_nothing(alone):
    operator = Operator(alone, traffic=0.1)
    metrics = [{"name": "purchase", "guardrail": 25}]
    tried = operator.define("?dry_run=true", traffic=0.5, metrics=metrics)
    assert "traffic: 0.1 -> 0.5" in tried["changes"]
    assert "write 0.25" in tried["cautions"][0]
    assert "window cannot change" in operator.define("?dry_run=true", 409, window="2h")["error"]
    for misspelt in ("?dry-run=true", "?dry_run", "?dry_run=yes", "?dry_run=true&dry_run=false"):
        operator.define(misspelt, 400, traffic=0.5)
    assert (len(operator.history()), operator.call("GET")["traffic"]) == (1, 0.1)
    assert operator.define(traffic=0.5, metrics=metrics) == tried | {"dry_run": False}
    assert operator.history()[-1]["changes"] == {operator.name: tried["changes"]}


def test_a_refusal_names_its_cause_changes_nothing_and_is_logged_if_it_was_a_command(alone):
    operator = Operator(alone)
    before = operator.call("GET")
    for method, tail, body, code, cause, is_logged in [
        ("PUT", "", b"arms = []", 400, "not a JSON object", False),
        ("PUT", "", b'{"\xff": 1}', 400, "not a JSON object", False),
        ("PUT", "", [DESIGN], 400, "not a JSON object", False),
        ("PUT", "", DESIGN | {"trafic": 1}, 400, "did you mean 'traffic'", False),
        ("PUT", "", DESIGN | {"payloads": {"green": "x" * 9_000}}, 400, "the limit is 8,192", False),
        ("PUT", "", DESIGN | {"arms": ["green", "control"]}, 409, "arms cannot change", True),
        ("POST", "/ship", None, 400, "missing required field `arm`", False),
        ("POST", "/ship", {"arm": "green", "after_window": True}, 400, "'after_windows'", False),
        ("POST", "/ship", {"arm": "gren"}, 400, "has no arm 'gren'", True),
        ("POST", "/pause", {"arm": "green"}, 400, "unknown key 'arm'", False),
        ("POST", "/disable", {"arm": "green", "why": "x" * 701}, 400, "<= 700", False),
        ("POST", "/disable", {"arm": "control"}, 409, "is the control", True),
        ("POST", "/delete", None, 409, "first stop it", True),
        ("DELETE", "", None, 409, "first stop it", True),
    ]:
        logged = operator.history()
        error = operator.call(method, tail, body, expected=code)["error"]
        assert cause in error
        assert [each["refusal"] for each in operator.history()[len(logged) :]] == [error] * is_logged
    assert operator.call("GET") == before
    operator.call("GET", query="?run=last", expected=400)
    operator.name = operator.name[:-1]
    operator.call("GET", "/history", expected=404)
    assert "did you mean" in operator.command("pause", expected=404)["error"]
    operator.name = "x" * 201
    operator.command("pause", expected=400)


@pytest.mark.parametrize(
    ("sent", "kept"),
    [
        ("Zoë".encode(), "Zoë"),
        ("Zoë".encode("latin-1"), "Zoë"),
        ("a\tb", "a b"),
        ("x" * 999, "x" * MAX_USER_CHARS),
    ],
    ids=["utf-8", "latin-1", "tab", "long"],
)
def test_who_gave_a_command_is_bounded_text(alone, sent, kept):
    operator = Operator(alone)
    operator.command("pause", headers={"X-Armstream-User": sent})
    assert operator.history()[-1]["who"] == kept


def test_only_the_admin_token_changes_an_experiment(alone, guarded, embedded):
    def basic(password):
        return {"Authorization": "Basic " + base64.b64encode(f"ann:{password}".encode()).decode()}

    application, name = {"Authorization": f"Bearer {TOKEN}"}, Operator(alone).name
    calls = [("PUT", ""), ("DELETE", ""), *(("POST", f"/{verb}") for verb in VERBS)]
    for worker, experiment, headers, code in [
        (alone, name, {}, 401),
        (alone, name, {"Origin": alone.url}, 401),
        (alone, name, basic(ADMIN_TOKEN), 401),
        (guarded, "checkout", {}, 401),
        (guarded, "checkout", application, 403),
        (guarded, "checkout", basic(TOKEN), 401),
        (guarded, "checkout", basic(ADMIN_TOKEN), 401),
        (embedded, "checkout", {}, 403),
        (embedded, "checkout", ADMIN, 403),
    ]:
        path = f"/v1/experiments/{experiment}"
        before = worker.request(f"{path}/history", None, ADMIN)
        for prefix in (path, path.replace("experiments", "%65xperiments")):
            assert {worker.request(prefix + tail, {}, headers, method)[0] for method, tail in calls} == {code}
        assert worker.request(f"{path}/history", None, ADMIN) == (200, before[1])
    assert guarded.request("/v1/experiments/checkout/resume?dry_run=true", {}, ADMIN)[0] == 200
    assert guarded.request("/v1/experiments/checkout/history", None, application)[0] == 200
    assert guarded.request("/v1/assign", {"experiment": "checkout", "unit": 1}, ADMIN)[0] == 401
    assert ADMIN_TOKEN not in guarded.log() + alone.log()


@pytest.mark.parametrize(
    ("admin_token", "cause"), [(TOKEN, "the same as"), ("", "1 to"), ("a b", "no space")]
)
def test_a_worker_does_not_start_with_an_unfit_admin_token(admin_token, cause):
    with pytest.raises(ArmstreamError, match=cause) as raised:
        HttpSettings(token=TOKEN, admin_token=admin_token)
    assert TOKEN not in str(raised.value)


def test_a_folder_that_cannot_be_written_gives_503(alone):
    operator = Operator(alone)
    with closing(sqlite3.connect(alone.folder / FILE_NAME, isolation_level=None)) as database:
        database.execute("CREATE TRIGGER broken BEFORE INSERT ON logs BEGIN SELECT absent(); END")
        assert operator.command("pause", expected=503)["may_apply"]
        assert not operator.command("pause", expected=503)["may_apply"]
        database.execute("DROP TRIGGER broken")
    alone.wait_ready()
    assert operator.call("GET")["state"] == "running"


def test_a_command_that_learn_cannot_take_up_says_so_and_applies_later(two):
    learner, other = sorted(two, key=lambda each: "armstream_learner 0" in each.request("/metrics")[1])
    operator = Operator(other)
    learner.process.send_signal(signal.SIGSTOP)
    try:
        refusal = operator.command("pause", expected=503)
    finally:
        learner.process.send_signal(signal.SIGCONT)
    assert (refusal["may_apply"], "it is logged" in refusal["error"]) == (True, True)
    other.wait_status(operator.name, state="paused")
