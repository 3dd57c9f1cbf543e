"""The client's cache, against a server that says what it is told to."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stream_app.client import ArmstreamError, Client, Decision, RefusedError, UnavailableError, http
from stream_app.client.cache import AnswerCache
from stream_app.model.encoding import encode_exposures


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        exposures = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests += 1
        answer = self.server.answer
        self.send_response(answer if isinstance(answer, int) else 200)
        self.end_headers()
        if isinstance(answer, dict):
            decisions = [each | {"unit": str(each["unit"])} | answer for each in exposures]
            self.wfile.write(json.dumps(decisions).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(server, monkeypatch):
    """It gives up after one attempt, however slow the machine is."""
    monkeypatch.setattr(http, "FIRST_PAUSE_S", 1_000)
    monkeypatch.setattr(http, "RESPITE_S", 0)
    client = Client(server.url, timeout=60)
    server.answer = {"arm": "b", "reason": "new", "payload": {"x": 1}}
    client.assign("e", 1).payload["x"] = "changed by the caller"
    server.answer = 503
    return client


def test_the_last_answer_comes_before_the_fallback(client, caplog):
    cached = Decision("e", "1", "b", {"x": 1}, reason="cached")
    assert client.assign("e", "1") == cached
    assert "using the cached arm of 'e'" in caplog.text
    assert client.assign_many("e", [1, 2], fallback="a", fallback_payload={"x": 0}) == [
        cached,
        Decision("e", "2", "a", {"x": 0}, reason="fallback"),
    ]
    with pytest.raises(UnavailableError):
        client.assign_many("e", [1, 2])
    with pytest.raises(UnavailableError):
        client.assign("e", 1, arm="b")


def test_a_refusal_is_never_hidden_and_a_deleted_experiment_is_forgotten(client, server):
    server.answer = 401
    with pytest.raises(RefusedError):
        client.assign("e", 1)
    for status, reason in [(503, "cached"), (404, "fallback"), (503, "fallback")]:
        server.answer = status
        assert client.assign("e", 1, fallback="a").reason == reason


def test_after_a_failure_cached_units_do_not_wait_until_a_call_succeeds(client, server, monkeypatch):
    monkeypatch.setattr(http, "RESPITE_S", 1_000)
    before = server.requests
    assert [client.assign("e", 1).reason for _ in range(3)] == ["cached"] * 3
    assert server.requests == before + 1
    server.answer = {"arm": "b", "reason": "sticky"}
    assert [client.assign("e", unit).reason for unit in (1, 2, 1)] == ["cached", "sticky", "sticky"]


def test_a_bad_limit_is_named():
    with pytest.raises(ArmstreamError, match="cache_bytes is -1"):
        Client(cache_bytes=-1)


def tell(cache, unit, arm, reason="new", epoch=1, payload=None, experiment="e"):
    cache.keep(experiment, [unit], [Decision(experiment, unit, arm, payload, reason=reason, epoch=epoch)])


def arms(cache, units, experiment="e"):
    return "".join(each.arm if each else "-" for each in cache.recall(experiment, units))


@pytest.fixture
def cache():
    cache = AnswerCache(100, 10**6, 1_000)
    for unit, arm in zip("123", "abb", strict=True):
        tell(cache, unit, arm)
    tell(cache, "1", "b", experiment="other")
    return cache


def test_an_end_serves_everyone_until_a_rollback_or_a_restart(cache):
    tell(cache, "9", "c", "shipped", 2)
    assert arms(cache, "1234") == "cccc"
    tell(cache, "9", "a", "stopped", 3)
    assert arms(cache, "1234") == "aaaa"
    tell(cache, "2", "c", "sticky", 4)
    assert (arms(cache, "1234"), arms(cache, "12", "other")) == ("-c--", "b-")


def test_an_open_unit_keeps_its_arm_until_shipping_is_over(cache):
    tell(cache, "9", "c", "shipped", 2)
    tell(cache, "2", "b", "sticky", 1)
    tell(cache, "8", "c", "shipped", 2)
    assert arms(cache, "12") == "cb"
    tell(cache, "8", "c", "shipped", 3)
    assert arms(cache, "12") == "cc"


def tell_segment(cache, platform, arm, epoch=2):
    exposures = encode_exposures("e", ["9"], attributes={"platform": platform, "email": "a"})
    cache.keep("e", ["9"], [Decision("e", "9", arm, reason="shipped", epoch=epoch)], exposures, ("platform",))


def segment_arms(cache, *platforms):
    units = ["1"] * len(platforms)
    exposures = encode_exposures("e", units, attributes=[each and {"platform": each} for each in platforms])
    return "".join(each.arm if each else "-" for each in cache.recall("e", units, exposures))


def test_a_segments_arm_serves_that_segment_alone_until_another_command(cache):
    tell_segment(cache, "ios", "c")
    tell_segment(cache, None, "b")
    assert segment_arms(cache, " iOS", "android", None) == "c-b"
    tell_segment(cache, "android", "a", epoch=3)
    assert segment_arms(cache, "ios", "android", None) == "-a-"
    tell(cache, "9", "a", "stopped", 4)
    assert segment_arms(cache, "ios", "android", None) == "aaa"


def test_endless_values_of_an_attribute_push_out_no_other_experiment(cache):
    tell(cache, "1", "a", "shipped", experiment="ended")
    for value in range(500):
        tell_segment(cache, f"p{value}", "c")
    assert (arms(cache, "7", "ended"), arms(cache, "1", "other")) == ("a", "b")
    assert segment_arms(cache, "p0", "p499") == "-c"


def test_an_arm_that_is_seen_to_be_disabled_is_given_to_nobody(cache):
    tell(cache, "2", "a", "disabled", 2)
    assert (arms(cache, "123"), arms(cache, "1", "other")) == ("aa-", "b")


@pytest.mark.parametrize(
    ("limits", "kept", "end"),
    [
        ((3, 10**6, 1_000), "--bb", "a"),
        ((100, 9_000, 1_000), "---b", "a"),
        ((100, 10**6, 0), "----", "a"),
        ((0, 10**6, 1_000), "----", "-"),
    ],
)
def test_each_limit_drops_the_oldest_units_before_an_end(limits, kept, end):
    cache = AnswerCache(*limits)
    tell(cache, "1", "a", "stopped", experiment="other")
    for unit in "1234":
        tell(cache, unit, "b", payload="x" * 5_000)
    assert (arms(cache, "1234"), arms(cache, "7", "other")) == (kept, end)


def test_threads_keep_it_within_its_bound():
    cache, units = AnswerCache(50, 10**6, 1_000), list(map(str, range(200)))

    def use(thread):
        for unit in units * 10:
            tell(cache, unit, "b")
            tell(cache, unit, "a", "stopped", int(unit) + thread, experiment="other")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    assert arms(cache, units).count("b") == 49
