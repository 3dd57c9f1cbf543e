"""Payloads and attributes, through OpenFeature's stock providers for Python and Node."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from openfeature import api
from openfeature.contrib.provider.ofrep import OFREPProvider
from openfeature.evaluation_context import EvaluationContext

from tests.support.programs import give_up, require
from tools.kafka.local import BUILD
from tools.support.workers import Worker, armstream, eventually

# By flag: its payloads, its type in Python and in Node, the caller's default, and the values of a and b.
FLAGS = {
    "object": (
        "{ a = {}, b = { sizes = [1, 2.5] } }",
        "object",
        "Object",
        {"own": 1},
        {},
        {"sizes": [1, 2.5]},
    ),
    "boolean": ("{ a = false, b = true }", "boolean", "Boolean", True, False, True),
    "integer": ("{ a = 0, b = 20 }", "integer", "Number", -1, 0, 20),
    "float": ("{ a = 1, b = 1.5 }", "float", "Number", -1.0, 1.0, 1.5),
    "string": ('{ a = "", b = "Kaufen ü" }', "string", "String", "own", "", "Kaufen ü"),
    "plain": ("{}", "string", "String", "own", "a", "b"),
}
DESIGN = """
[experiments.%s]
arms = ["a", "b"]
metrics = [{ name = "m" }]
window = "1h"
overrides = { qa-a = "a", qa-b = "b" }
exclude = { plan = ["staff"] }
payloads = %s
"""
CONFIG = "".join(DESIGN % (name, flag[0]) for name, flag in FLAGS.items())
CONFIG += DESIGN % ("partial", "{ b = { x = 1 } }") + DESIGN % ("ended", "{ b = 7 }")


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flags")
    (folder / "experiments.toml").write_text(CONFIG, "utf-8")
    target = "--data-dir", folder / "data"
    with Worker(*target, "--config", folder / "experiments.toml") as worker:
        worker.target = target
        yield worker


@pytest.fixture
def python(worker, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    api.set_provider_and_wait(OFREPProvider(worker.url, timeout=60))
    yield api.get_client()
    api.clear_providers()


@pytest.fixture(scope="module")
def node(worker):
    program, npm = (require(each, "install Node.js and npm") for each in ("node", "npm"))
    folder = shutil.copytree(Path(__file__).with_name("node"), BUILD / "openfeature-node", dirs_exist_ok=True)
    options = "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"
    installed = subprocess.run([npm, "install", *options], cwd=folder, capture_output=True, text=True)
    if installed.returncode:
        give_up(f"npm could not install the provider: {installed.stderr}")

    def evaluate(calls):
        command = program, "evaluate.js", worker.url, json.dumps(calls)
        return json.loads(subprocess.check_output(command, cwd=folder, timeout=120))

    return evaluate


@pytest.mark.parametrize("flag", FLAGS)
def test_pythons_provider_gets_each_arms_payload(python, flag):
    _, kind, _, default, *values = FLAGS[flag]
    for arm, value in zip("ab", values, strict=True):
        details = getattr(python, f"get_{kind}_details")(flag, default, EvaluationContext(f"qa-{arm}"))
        assert (details.value, details.variant, details.reason) == (value, arm, "TARGETING_MATCH")


def test_nodes_provider_gets_each_arms_payload(node):
    calls = [
        (kind, flag, default, {"targetingKey": f"qa-{arm}"})
        for flag, (_, _, kind, default, *_) in FLAGS.items()
        for arm in "ab"
    ]
    expected = [pair for flag in FLAGS.values() for pair in zip("ab", flag[-2:], strict=True)]
    assert [(each.get("variant"), each["value"]) for each in node(calls)] == expected


def test_an_arm_that_lacks_a_payload_leaves_pythons_default_with_no_error(python):
    details = python.get_object_details("partial", {"own": 1}, EvaluationContext("qa-a"))
    assert (details.value, details.variant, details.error_code) == ({"own": 1}, "a", None)


def test_node_gets_its_default_for_such_an_arm_and_sends_attributes(node):
    lacking, staff, drawn = node(
        [
            ("Object", "partial", {"own": 1}, {"targetingKey": "qa-a"}),
            ("Number", "integer", -1, {"targetingKey": "n1", "plan": "staff"}),
            ("Number", "integer", -1, {"targetingKey": "n1", "plan": "pro"}),
        ]
    )
    assert lacking["value"] == {"own": 1}
    assert (staff["value"], staff["flagMetadata"]["reason"]) == (0, "excluded")
    assert (drawn["value"], drawn["reason"]) == ({"a": 0, "b": 20}[drawn["variant"]], "SPLIT")


def test_the_context_is_the_exposures_attributes(python):
    def evaluate(plan):
        details = python.get_string_details("plain", "own", EvaluationContext("p1", {"plan": plan, "o": {}}))
        return details.reason, details.flag_metadata["reason"]

    assert evaluate(["pro", "staff"]) == ("TARGETING_MATCH", "excluded")
    assert evaluate("pro") == ("SPLIT", "new")


def test_a_prefetch_has_the_payload_and_follows_a_rollback(worker):
    def prefetched():
        flags = worker.request("/ofrep/v1/evaluate/flags", {})[1]["flags"]
        [flag] = (each for each in flags if each["key"] == "ended")
        return flag.get("variant"), flag.get("value"), flag.get("errorCode")

    assert prefetched() == (None, None, "GENERAL")
    assert armstream("experiment", "ship", "ended", "b", *worker.target).returncode == 0
    eventually(lambda: prefetched() == ("b", 7, None))
    assert armstream("experiment", "stop", "ended", *worker.target).returncode == 0
    eventually(lambda: prefetched() == ("a", None, None))
