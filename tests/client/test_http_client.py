import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import UUID

import numpy as np
import pytest

from stream_app.client import ArmstreamError, Client, Decision, Outcome, RefusedError, UnavailableError
from stream_app.model import events
from tools.kafka.local import free_ports
from tools.support.workers import Worker, eventually

TOKEN = "the-clients-token"
CONFIG = "".join(
    f'[experiments."{name}"]\narms = ["a", "b"]\nwindow = "2s"\ngrace = "2s"\n'
    'metrics = [{ name = "revenue", kind = "sum", range = [0, 100] }]\n'
    for name in ("sale? 5%", "retried")
)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    (folder / "experiments.toml").write_text(CONFIG)
    arguments = "--data-dir", folder / "data", "--config", folder / "experiments.toml"
    with Worker(*arguments, env={"ARMSTREAM_TOKEN": TOKEN}) as worker:
        yield worker


@pytest.fixture
def client(worker):
    with Client(worker.url, token=TOKEN, timeout=60) as client:
        yield client


@contextmanager
def lossy_proxy(worker, failures):
    """Passes every request on, but spoils the first replies: None hangs up, and a number is that status."""

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status, answer = worker.request(self.path, body, {"Authorization": self.headers["Authorization"]})
            if failures:
                status, answer = failures.pop(0), "<html>"
            if status:
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Client(f"http://127.0.0.1:{server.server_port}/", token=TOKEN, timeout=60)
        finally:
            server.shutdown()


def test_importing_it_loads_nothing_heavy():
    code = "import sys, stream_app.client; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"numpy", "scipy", "numba", "kafka", "aiohttp", "typer"}


def test_its_events_have_the_engines_fields():
    assert set(Decision.__struct_fields__) == set(events.Decision.__struct_fields__)
    assert Outcome.__struct_fields__ == events.Outcome.__struct_fields__


def test_units_and_times_may_be_the_usual_python_types(client):
    units = [np.str_("0"), 0, np.int64(0), UUID(int=1)]
    decisions = client.assign_many("sale? 5%", units, ts=datetime(2026, 1, 1, tzinfo=UTC))
    assert [each.reason for each in decisions] == ["new", "sticky", "sticky", "new"]
    assert (decisions[3].unit, decisions[3].ts) == (str(UUID(int=1)), 1767225600000)
    assert client.status("sale? 5%")["experiment"] == "sale? 5%"


def test_retries_after_lost_replies_count_once(worker, client):
    ts = 1767225600000
    with lossy_proxy(worker, [None, 429, 200]) as lossy:
        assert lossy.assign("retried", "lossy", ts=ts).reason == "sticky"
    with lossy_proxy(worker, [None, 503]) as lossy:
        lossy.track("lossy", "revenue", Decimal("1.25"), ts=ts)
    batch = [
        Outcome("lossy", "revenue", np.float32(2), ts=ts),
        Outcome("lossy", "revenue", True, id="", ts=ts),
    ]
    client.track_many(batch)
    client.track_many(batch)
    status = eventually(lambda: (status := client.status("retried"))["closed"] and status)
    assert (status["units"], sum(arm["totals"]["revenue"] for arm in status["arms"])) == (1, 4.25)


def test_a_worker_that_is_down_or_silent_gives_the_fallback(caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in (silent.getsockname()[1], *free_ports(1)):
            client = Client(f"http://127.0.0.1:{port}", token=TOKEN, timeout=0.1)
            for _ in range(2):
                assert client.assign("e", 7, fallback="a") == Decision("e", "7", "a", reason="fallback")
            with pytest.raises(UnavailableError, match=r"no answer from .* within 0\.1 s"):
                client.assign("e", 7)
            with pytest.raises(UnavailableError):
                client.track(7, "revenue")
    assert caplog.text.count("using the fallback arm") == 2
    assert TOKEN not in caplog.text


def test_a_refusal_names_its_cause_and_is_not_retried(worker, client):
    with pytest.raises(RefusedError, match="no experiment 'absent'"):
        client.assign("absent", 1)
    with pytest.raises(RefusedError, match="value"):
        client.track(1, "revenue", float("nan"))
    with pytest.raises(RefusedError) as refused:
        Client(worker.url, timeout=60).track(1, "revenue")
    assert refused.value.status == 401
    with lossy_proxy(worker, [403]) as lossy, pytest.raises(RefusedError, match="HTTP 403"):
        lossy.track(1, "revenue")
    assert client.assign("absent", 1, fallback="a").reason == "fallback"


@pytest.mark.parametrize(
    "arguments",
    [
        {"url": "localhost:6066"},
        {"url": "http://me:secret@localhost"},
        {"token": "a\nsecret"},
        {"timeout": 0},
    ],
)
def test_a_bad_setting_is_refused_without_quoting_secrets(arguments):
    with pytest.raises(ArmstreamError) as refused:
        Client(**arguments)
    assert "secret" not in str(refused.value)


def test_a_unit_that_json_cannot_hold_is_named(client):
    with pytest.raises(ArmstreamError, match="not a complex"):
        client.assign("retried", 1j)


def test_a_string_is_not_taken_for_a_list_of_units(client):
    with pytest.raises(ArmstreamError, match="give a list"):
        client.assign_many("retried", "u42")
