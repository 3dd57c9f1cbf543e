"""A broken arm, from its first outcome to its return, on real workers."""

import json

import pytest

from tools.support.workers import Worker, armstream, eventually, new_prefix

CONFIG = """
[experiments.shop]
arms = ["control", "green"]
metrics = [{ name = "purchase" }, { name = "error", better = "lower", window = "2s", guardrail = 0.25 }]
window = "7d"
grace = "1s"
"""


@pytest.mark.parametrize("runtime", ["embedded", "kafka"])
def test_a_guardrail_takes_an_arm_from_everyone_and_enable_gives_it_back(runtime, tmp_path, request):
    config = tmp_path / "experiments.toml"
    config.write_text(CONFIG)
    target = "--data-dir", tmp_path / "data"
    if runtime == "kafka":
        target = "--broker", request.getfixturevalue("kafka").address, "--topic-prefix", new_prefix()

    def told(unit):
        decision = worker.request("/v1/assign", {"experiment": "shop", "unit": unit})[1]
        return decision["arm"], decision["reason"]

    def green():
        return worker.status("shop")["arms"][1]

    with Worker(*target, "--config", config, "--shards", 2) as worker:
        decisions = worker.request("/v1/assign", [{"experiment": "shop", "unit": n} for n in range(600)])[1]
        units = [decision["unit"] for decision in decisions if decision["arm"] == "green"]
        outcomes = [{"unit": unit, "metric": "error"} for unit in units]
        worker.request("/v1/outcomes", [*outcomes, {"unit": units[0], "metric": "purchase"}])
        eventually(lambda: green()["disabled"])
        assert (green()["so_far"], green()["closed"]) == ({"purchase": 1, "error": len(units)}, 0)
        assert worker.status("shop")["verdict"]["kind"] == "trade_off"
        eventually(lambda: told(units[0]) == ("control", "disabled"))
        assert armstream("experiment", "enable", "shop", "green", *target).returncode == 0
        eventually(lambda: told(units[0]) == ("green", "sticky"))
    history = json.loads(armstream("experiment", "history", "--json", *target).stdout)
    assert [each["by"] for each in history[1:]] == ["guardrail", "command line"]
    assert "past its guardrail of 25%" in history[1]["command"]
    assert armstream("replay", *target).returncode == 0
