import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext
from openfeature.exception import ErrorCode
from openfeature.flag_evaluation import Reason

from tools.support.workers import armstream, eventually

FLAGS = "/ofrep/v1/evaluate/flags"


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield
    api.clear_providers()


def evaluate(worker, flag, unit, **options):
    api.set_provider_and_wait(OFREPProvider(worker.url, timeout=60, **options))
    return api.get_client().get_string_details(flag, "default", EvaluationContext(unit, {"plan": {"a": 1}}))


@pytest.mark.parametrize("flag", ["checkout", "a b{ü}"])
def test_a_flag_is_the_arm_that_assign_then_repeats(worker, flag):
    details = evaluate(worker, flag, "flagged")
    _, decision = worker.request("/v1/assign", {"experiment": flag, "unit": "flagged"})
    assert (details.value, details.variant, details.reason) == (
        decision["arm"],
        decision["arm"],
        Reason.SPLIT,
    )
    assert (details.flag_metadata["reason"], decision["reason"]) == ("new", "sticky")
    assert details.flag_metadata["propensity"] == decision["propensity"]


def test_a_unit_of_a_disabled_arm_gets_the_control_as_a_value_and_not_the_default(embedded):
    _, decisions = embedded.request("/v1/assign", [{"experiment": "switch", "unit": n} for n in range(60)])
    unit = next(decision["unit"] for decision in decisions if decision["arm"] == "green")
    assert armstream("experiment", "disable", "switch", "green", *embedded.target).returncode == 0
    eventually(lambda: embedded.status("switch")["arms"][1]["disabled"])
    details = evaluate(embedded, "switch", unit)
    assert (details.value, details.reason) == ("control", Reason.STATIC)
    assert details.flag_metadata["reason"] == "disabled"
    assert "propensity" not in details.flag_metadata


@pytest.mark.parametrize(
    ("flag", "unit", "code", "words"),
    [
        ("absent", "u", ErrorCode.FLAG_NOT_FOUND, "no experiment 'absent'"),
        ("checkout", None, ErrorCode.TARGETING_KEY_MISSING, "targetingKey"),
        ("checkout", "u" * 513, ErrorCode.INVALID_CONTEXT, "512"),
        ("checkout", 1.5, ErrorCode.INVALID_CONTEXT, "targetingKey"),
    ],
)
def test_a_failure_gives_the_default_and_its_standard_code(embedded, flag, unit, code, words):
    details = evaluate(embedded, flag, unit)
    assert (details.value, details.error_code) == ("default", code)
    assert words in details.error_message


@pytest.mark.parametrize("path", [FLAGS, f"{FLAGS}/checkout"])
def test_broken_json_is_a_parse_error(embedded, path):
    code, body = embedded.request(path, b"{")
    assert (code, body["errorCode"]) == (400, "PARSE_ERROR")


def test_the_provider_can_send_the_token(guarded):
    assert evaluate(guarded, "checkout", "u").error_message == "unauthorized"
    headers = {"Authorization": f"Bearer {guarded.token}"}
    assert evaluate(guarded, "checkout", "u", headers_factory=lambda: headers).reason == Reason.SPLIT


def test_a_prefetch_enrols_nobody_and_gives_only_arms_that_are_final(worker):
    for command in (["ship", "shipped", "green"], ["stop", "stopped"], ["pause", "paused"]):
        assert armstream("experiment", *command, *worker.target).returncode == 0
    worker.wait_status("paused", state="paused")
    code, body = worker.request(FLAGS, {"context": {"targetingKey": "early"}})
    assert code == 200
    flags = {flag["key"]: flag for flag in body["flags"]}
    values = {name: flag["value"] for name, flag in flags.items() if "value" in flag}
    assert values == {"shipped": "green", "stopped": "control"}
    assert flags["prefetch"]["errorCode"] == flags["paused"]["errorCode"] == "GENERAL"
    assert evaluate(worker, "prefetch", "early").flag_metadata["reason"] == "new"
    for name, arm in (values | {"paused": "control"}).items():
        details = evaluate(worker, name, "early")
        assert (details.value, details.reason, details.flag_metadata["reason"]) == (arm, Reason.STATIC, name)
