"""Another Faust app reads the policy table."""

import json
import os
import re
import subprocess
import sys

from tools.kafka.local import REPO
from tools.support.workers import Worker, eventually, new_prefix

CONFIG = '[experiments.shop]\narms = ["a", "b"]\nmetrics = [{ name = "buy" }]\nwindow = "2s"\ngrace = "2s"\n'


def test_the_example_app_follows_propensities_and_active_arms(kafka, tmp_path):
    prefix, config, printed = new_prefix(), tmp_path / "experiments.toml", tmp_path / "printed"
    config.write_text(CONFIG)
    env = {"ARMSTREAM_BROKER": kafka.address, "ARMSTREAM_TOPIC_PREFIX": prefix, "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, REPO / "examples/policy_reader.py", "worker", "--without-web"]

    def shows_the_status():
        arms, lines = (
            worker.status("shop")["arms"],
            re.findall(r'\{"experiment".*\]\}', printed.read_text()),
        )
        propensities = {arm["arm"]: arm["propensity"] for arm in arms}
        active = [arm["arm"] for arm in arms if arm["active"]]
        expected = {"experiment": "shop", "propensities": propensities, "active": active}
        return lines and json.loads(lines[-1]) == expected and expected

    with (
        Worker("--config", config, "--shards", 1, env=env) as worker,
        printed.open("w") as out,
        subprocess.Popen(command, env=os.environ | env, cwd=tmp_path, stdout=out, stderr=out) as reader,
    ):
        try:
            assert eventually(shows_the_status, what=printed.read_text)["propensities"] == {
                "a": 0.5,
                "b": 0.5,
            }
            _, decisions = worker.request(
                "/v1/assign", [{"experiment": "shop", "unit": n} for n in range(1_000)]
            )
            worker.request(
                "/v1/outcomes", [{"unit": d["unit"], "metric": "buy"} for d in decisions if d["arm"] == "b"]
            )
            worker.wait_status("shop", closed=1_000)
            policy = eventually(shows_the_status, what=printed.read_text)
        finally:
            reader.kill()
    assert (policy["active"], policy["propensities"]["b"] > 0.8) == (["b"], True)
