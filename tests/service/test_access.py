import base64
import socket
import subprocess

import pytest
import urllib3

from stream_app.errors import ArmstreamError
from stream_app.service.server import HttpSettings
from tests.support.programs import require
from tools.support.workers import armstream

EXPOSURE = {"experiment": "checkout", "unit": "access"}
READS = ["/", "/metrics", "/openapi.json", "/v1/experiments", "/v1/experiments/checkout", "/nothing"]
WRITES = ["/v1/assign", "/v1/outcomes", "/ofrep/v1/evaluate/flags", "/ofrep/v1/evaluate/flags/checkout"]


def password(token):
    return {"Authorization": "Basic " + base64.b64encode(f"anyone:{token}".encode()).decode()}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example", "127.0.0.1.example"])
def test_an_address_off_loopback_needs_a_token(host):
    with pytest.raises(ArmstreamError, match="needs a token"):
        HttpSettings(host)
    assert "abc" not in repr(HttpSettings(host, token="abc"))


@pytest.mark.parametrize("token", ["", "two words", "line\nbreak", "naïve", "x" * 4097])
def test_a_token_that_no_header_could_carry_is_refused(token):
    with pytest.raises(ArmstreamError, match="a token has 1 to 4,096 ASCII"):
        HttpSettings(token=token)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--host", "0.0.0.0"], "ARMSTREAM_TOKEN"),
        (["--token-file", "absent"], "--token-file absent: No such file"),
        (["--token-file", "absent", "--token", "abc"], "not both"),
    ],
)
def test_a_refused_start_leaves_nothing_behind(tmp_path, arguments, cause):
    result = armstream("worker", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_without_the_token_only_the_probes_answer(guarded):
    token = guarded.token
    wrong = [token, "Bearer", f"Bearer {token}x", f"Bearer {token[:-1]}", "Bearer é", "Basic é", "Basic a"]
    for headers in [{}, password(""), password("wrong"), *({"Authorization": each} for each in wrong)]:
        assert {guarded.request(path, None, headers)[0] for path in READS} == {401}
        assert {guarded.request(path, EXPOSURE, headers)[0] for path in WRITES} == {401}
    assert guarded.request("/healthz")[0] == guarded.request("/readyz")[0] == 200
    code, decision = guarded.request("/v1/assign", EXPOSURE, {"Authorization": f"bearer {token}"})
    assert (code, decision["reason"]) == (200, "new")


def test_a_browser_is_asked_for_a_password_that_reads_but_cannot_post(guarded):
    assert urllib3.request("GET", guarded.url).headers["WWW-Authenticate"].startswith("Basic ")
    assert guarded.request("/v1/experiments/checkout", None, password(guarded.token))[0] == 200
    assert {guarded.request(path, EXPOSURE, password(guarded.token))[0] for path in WRITES} == {401}


def test_with_a_token_a_proxy_may_use_any_name(guarded):
    headers = {"Authorization": f"Bearer {guarded.token}", "Host": "armstream.internal"}
    assert guarded.request("/v1/experiments", None, headers)[0] == 200


def test_the_demos_traffic_takes_the_token_and_stays_out_of_a_real_experiment(guarded):
    assert "see --token" in armstream("demo", "--url", guarded.url).stderr
    result = armstream("demo", "--url", guarded.url, "--token", guarded.token)
    assert (result.returncode, "has other arms or metrics" in result.stderr) == (2, True)


def test_no_token_reaches_the_log_even_from_broken_requests(guarded):
    header = f"Authorization: Bearer {guarded.token}"
    for head in (
        f"GET /metrics HTTP/1.1\r\n{header}\0",
        f"GET /metrics HTTP/1.1\r\n{header}{'x' * 9000}",
        f"GET /metrics HTTP/1.1\r\n{header.replace(':', '')}",
        f"GET /metrics?token={guarded.token} HTTP/1.1\r\nHost: localhost",
        f"GET /?token={guarded.token} with spaces HTTP/1.1",
    ):
        with socket.create_connection(("127.0.0.1", guarded.port), 30) as connection:
            connection.sendall(head.encode() + b"\r\n\r\n")
            assert connection.recv(12)[-3:] in (b"400", b"401")
    assert "listening" in guarded.log()
    assert guarded.token not in guarded.log()


@pytest.mark.parametrize(
    "origin", ["https://other.example", "null", "http://127.0.0.1:1", "http://localhost"]
)
def test_a_page_on_another_origin_cannot_post(embedded, origin):
    exposure = {"experiment": "checkout", "unit": f"from {origin}"}
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    assert {embedded.request(path, exposure, headers)[0] for path in WRITES} == {403}
    assert embedded.request("/v1/assign", exposure, {"Origin": embedded.url})[1]["reason"] == "new"


@pytest.mark.parametrize("name", ["other.example", "127.0.0.1.other.example", "localhost.other.example"])
def test_a_name_that_was_pointed_at_loopback_reads_nothing(embedded, name):
    headers = {"Host": f"{name}:{embedded.port}", "Origin": f"http://{name}:{embedded.port}"}
    assert {embedded.request(path, None, headers)[0] for path in READS} == {403}
    assert {embedded.request(path, EXPOSURE, headers)[0] for path in WRITES} == {403}


@pytest.mark.parametrize("host", ["localhost", "LocalHost:8080", "127.0.0.1:9", "[::1]:6066"])
def test_a_tunnel_to_loopback_works_on_any_port(embedded, host):
    assert embedded.request("/v1/experiments", None, {"Host": host})[0] == 200


def test_curl_needs_no_content_type(embedded):
    curl = [require("curl", "apt install curl"), "-sf", "--noproxy", "*", f"{embedded.url}/v1/assign"]
    output = subprocess.check_output([*curl, "-d", '{"experiment": "checkout", "unit": "a+b&c=%20"}'])
    assert b'"unit":"a+b&c=%20"' in output
