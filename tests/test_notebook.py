import json
import re
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

from stream_app import ArmstreamError, Experiment, Outcome
from tools.support.workers import armstream


def test_the_manuals_examples_run_and_find_the_better_arm():
    page, names = (Path(__file__).parents[1] / "docs/planning.md").read_text("utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)
    assert (names["status"].winner, names["status"].closed) == ("green", 20_000)
    assert 0 < names["effect"].lower < 0.06 < names["effect"].upper


def test_an_experiment_in_memory_learns_the_better_arm():
    rng, rates = np.random.default_rng(1), {"old": 0.1, "new": 0.2}
    with Experiment("page", list(rates), ["click"], "1h", cycle="none") as experiment:
        for units in np.arange(10_000).reshape(10, -1):
            decisions = experiment.assign_many(units)
            experiment.track_many(Outcome(d.unit, "click") for d in decisions if rng.random() < rates[d.arm])
            experiment.skip()
        status = experiment.status()
    assert (status.winner, status.closed) == ("new", 10_000)
    assert status.effects[0].lower < 0.1 < status.effects[0].upper
    assert status.arms[1].units > 2 * status.arms[0].units


def test_a_data_folder_keeps_arms_and_skipped_time_and_the_command_line_reads_it(tmp_path):
    design = "page", ["a", "b"], [{"name": "spend", "kind": "sum", "range": [0, 50]}], "1d"
    with Experiment(*design, data_dir=tmp_path) as experiment:
        experiment.skip("30d")
        first = experiment.assign("ann")
    with Experiment(*design, data_dir=tmp_path) as experiment:
        assert (experiment.assign("ann").arm, experiment.assign("ann").reason) == (first.arm, "sticky")
        experiment.track("ann", "spend", np.float64(12.5))
        experiment.skip(timedelta(days=2))
    status = json.loads(armstream("status", "page", "--data-dir", tmp_path, "--json").stdout)
    assert sum(arm["totals"]["spend"] for arm in status["arms"]) == 12.5


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda e: e.track("ann", "click", float("nan")), "value"),
        (lambda e: e.assign(None), "unit"),
        (lambda e: e.assign_many("ann"), "give a list"),
        (lambda e: e.ship("c"), "has no arm 'c'"),
        (lambda e: e.skip("soon"), "duration"),
        (lambda _: Experiment("x", ["a", "b"], ["m"], "1h", polcy="ucb"), "did you mean 'policy'"),
    ],
)
def test_a_mistake_names_its_cause_and_enrols_nobody(mistake, message):
    with Experiment("page", ["a", "b"], ["click"], "1h") as experiment:
        with pytest.raises(ArmstreamError, match=message):
            mistake(experiment)
        assert experiment.status().units == 0
