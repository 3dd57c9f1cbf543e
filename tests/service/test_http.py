import gzip
import http.client
import json
import signal
import socket
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from stream_app.service.bodies import MAX_BODY_BYTES, MAX_EVENTS_A_REQUEST, MAX_NESTING
from tools.support.workers import armstream

GZIP = {"Content-Encoding": "gzip"}
OUTCOME = {"unit": "nobody", "metric": "purchase"}


def exposures(units, experiment="checkout"):
    return [{"experiment": experiment, "unit": unit} for unit in units]


def test_an_array_is_answered_in_order_and_a_unit_keeps_its_arm(worker):
    code, first = worker.request("/v1/assign", exposures(range(100)))
    assert code == 200
    assert [(each["unit"], each["reason"]) for each in first] == [(str(unit), "new") for unit in range(100)]
    assert {each["arm"] for each in first} == {"control", "green"}
    _, again = worker.request("/v1/assign", {"experiment": "checkout", "unit": "0", "ts": 1767225600000})
    assert again == first[0] | {"id": again["id"], "reason": "sticky", "ts": 1767225600000}
    assert worker.request("/v1/assign", []) == (200, [])
    assert worker.request("/v1/outcomes", []) == (202, {"accepted": 0})


def test_concurrent_requests_each_get_their_own_decisions(worker):
    def units_answered(units):
        return [decision["unit"] for decision in worker.request("/v1/assign", exposures(units))[1]]

    asked = [[f"caller-{caller}-{n}" for n in range(caller % 5 + 1)] for caller in range(60)]
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(units_answered, asked)) == asked


def test_either_kafka_worker_answers_for_any_unit(pair):
    events = exposures(f"pair-{n}" for n in range(50))
    first, second = (worker.request("/v1/assign", events)[1] for worker in pair)
    for decisions, reason in ((first, "new"), (second, "sticky")):
        assert {decision["id"].split("-")[0] for decision in decisions} == {"0", "1"}
        assert {decision["reason"] for decision in decisions} == {reason}
    assert [each["arm"] for each in first] == [each["arm"] for each in second]


def test_a_retried_outcome_counts_once_and_a_refused_request_not_at_all(worker):
    assert worker.request("/v1/assign", exposures(["refused", None], "quick"))[0] == 400
    _, [decision] = worker.request("/v1/assign", exposures(["buyer"], "quick"))
    order = {"unit": "buyer", "metric": "revenue", "value": 7, "id": 1, "ts": decision["ts"]}
    assert worker.request("/v1/outcomes", [order, order | {"id": 2}]) == (202, {"accepted": 2})
    assert worker.request("/v1/outcomes", order) == (202, {"accepted": 1})
    assert worker.request("/v1/outcomes", [order | {"id": 3}, {}])[0] == 400
    status = worker.wait_status("quick", units=1, closed=1)
    assert sum(arm["totals"]["revenue"] for arm in status["arms"]) == 14


@pytest.mark.parametrize(
    ("path", "event", "code", "field", "cause"),
    [
        ("assign", {"experiment": "checkout"}, 400, "unit", "required"),
        ("assign", {"experiment": "checkout", "unit": 1.5}, 400, "unit", "is a float"),
        ("assign", {"experiment": "checkout", "unit": 1, "ts": 20260101}, 400, "ts", "seconds"),
        ("assign", {"experiment": "absent", "unit": 1}, 404, "experiment", "no experiment 'absent'"),
        ("assign", [], 400, None, "Expected `object`"),
        ("outcomes", OUTCOME | {"value": "3,5"}, 400, "value", "comma"),
        ("outcomes", OUTCOME | {"note": "x" * 300_000}, 413, None, "the limit is 262,144"),
    ],
)
def test_a_bad_event_is_named_by_index_field_and_cause(worker, path, event, code, field, cause):
    status, body = worker.request(f"/v1/{path}", [OUTCOME | {"experiment": "checkout"}, event])
    assert (status, body["index"], body["field"]) == (code, 1, field)
    assert cause in body["cause"]


def nested(depth):
    return b'{"unit":1,"metric":"m","x":%s}' % (b"[" * (depth - 1) + b"]" * (depth - 1))


def outcomes(count):
    return json.dumps([OUTCOME] * count).encode()


BODIES = {
    "empty": (b"", {}, 400, "not valid JSON"),
    "cut array": (b"[{", {}, 400, "not valid JSON"),
    "NaN": (b'{"unit":1,"metric":"m","value":NaN}', {}, 400, "not valid JSON"),
    "not UTF-8": (b'[{"unit":"\xff","metric":"m"}]', {}, 400, "not valid JSON"),
    "framed": (b"\0\0\0\0\1" + nested(2), {}, 400, "not valid JSON"),
    "deepest": (nested(MAX_NESTING), {}, 202, "1"),
    "too deep": (nested(MAX_NESTING + 1), {}, 400, "nested more than 64"),
    "far too deep": (b"[" * 1_000_000, {}, 400, "nested more than 64"),
    "brackets in text": (
        json.dumps([OUTCOME | {"a": "\\", "b": '"' + "[," * 20_000}]).encode(),
        {},
        202,
        "1",
    ),
    "longest": (outcomes(MAX_EVENTS_A_REQUEST), {}, 202, "10000"),
    "too long": (outcomes(MAX_EVENTS_A_REQUEST + 1), {}, 413, "10,001 events; the limit is 10,000"),
    "largest": (outcomes(1).ljust(MAX_BODY_BYTES), {}, 202, "1"),
    "too large": (outcomes(1).ljust(MAX_BODY_BYTES + 1), {}, 413, "8,388,608 bytes"),
    "gzip": (gzip.compress(outcomes(3)), GZIP, 202, "3"),
    "deflate": (zlib.compress(outcomes(3)), {"Content-Encoding": "deflate"}, 202, "3"),
    "too large inflated": (gzip.compress(outcomes(1).ljust(MAX_BODY_BYTES + 1)), GZIP, 413, "8,388,608"),
    "not gzip": (outcomes(1), GZIP, 400, "not valid gzip"),
    "cut gzip": (gzip.compress(outcomes(1))[:-4], GZIP, 400, "one gzip stream"),
    "two gzips": (gzip.compress(outcomes(1)) * 2, GZIP, 400, "one gzip stream"),
    "brotli": (outcomes(1), {"Content-Encoding": "br"}, 415, "gzip or deflate"),
}


@pytest.mark.parametrize("case", BODIES)
def test_a_body_is_taken_up_to_each_limit_and_refused_past_it(worker, case):
    body, headers, code, words = BODIES[case]
    status, answer = worker.request("/v1/outcomes", body, headers)
    assert status == code
    assert answer == {"accepted": int(words)} if code == 202 else words in answer["error"]


def test_a_chunked_body_has_the_same_limit(embedded):
    response = urllib3.request(
        "POST", f"{embedded.url}/v1/outcomes", body=iter([b" " * 2**20] * 9), timeout=60
    )
    assert response.status == 413
    assert "8,388,608" in response.json()["error"]


def test_a_caller_that_hangs_up_leaves_no_traceback(embedded):
    with socket.create_connection(("127.0.0.1", embedded.port)) as connection:
        connection.sendall(b"POST /v1/outcomes HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert embedded.is_ready()
    assert embedded.is_ready()
    assert "Traceback" not in embedded.log()


def test_unknown_paths_methods_and_experiments_get_json(worker):
    assert worker.request("/v1/experiments/chekout") == (
        404,
        {"error": "there is no experiment 'chekout'; did you mean 'checkout'?"},
    )
    assert worker.request("/v2/assign") == (404, {"error": "there is no such path; /openapi.json lists them"})
    response = urllib3.request("GET", f"{worker.url}/v1/assign")
    assert (response.status, response.headers["Allow"]) == (405, "POST")
    assert worker.status("a b{ü}")["experiment"] == "a b{ü}"


def test_an_overloaded_worker_says_429_and_then_recovers(embedded):
    body = gzip.compress(outcomes(MAX_EVENTS_A_REQUEST))
    connections = [http.client.HTTPConnection("127.0.0.1", embedded.port, timeout=60) for _ in range(30)]
    for connection in connections:
        connection.request("GET", "/healthz")
        connection.getresponse().read()
    # While it is held, requests pile up, and it meets them all at once.
    embedded.process.send_signal(signal.SIGSTOP)
    try:
        for connection in connections:
            connection.request("POST", "/v1/outcomes", body, GZIP)
    finally:
        embedded.process.send_signal(signal.SIGCONT)
    responses = [connection.getresponse() for connection in connections]
    answers = Counter((response.status, response.headers["Retry-After"]) for response in responses)
    for connection in connections:
        connection.close()
    assert answers.keys() == {(202, None), (429, "1")}
    assert embedded.request("/v1/outcomes", body, GZIP)[0] == 202


def test_a_taken_port_is_named_without_a_traceback(embedded, tmp_path):
    result = armstream("worker", "--data-dir", tmp_path, "--port", embedded.port)
    assert result.returncode == 2
    assert result.stderr.startswith(f"armstream: cannot listen on 127.0.0.1:{embedded.port}")
    assert result.stderr.count("\n") == 1
