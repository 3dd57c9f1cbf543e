"""The commands that change a running experiment, on a data folder."""

import getpass
import io
import json
import subprocess
import sys

import pytest

from stream_app.notebook import Experiment

FILE = """
[experiments.shop]
arms = ["control", "green"]
metrics = [{ name = "purchase" }]
window = "1h"
cycle = "none"
"""
SOURCE = '[sources.web]\noutcomes = [{ unit = "user", metric = "purchase" }]\n'


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def experiment(run, tmp_path):
    """Green has won by 2,000 closed units, and 300 more are open."""
    with Experiment(
        "shop", ["control", "green"], ["purchase"], "1h", cycle="none", data_dir=tmp_path / "data"
    ) as shop:
        for decision in shop.assign_many(range(2_000)):
            if (decision.arm == "green" and int(decision.unit) % 2) or int(decision.unit) % 10 == 0:
                shop.track(decision.unit, "purchase")
        shop.skip()
        shop.assign_many(range(2_000, 2_300))
    return lambda *words: run("experiment", *words, "--data-dir", tmp_path / "data")


def state(experiment):
    return [(each["state"], each["units"]) for each in json.loads(experiment("list", "--json").out)]


def test_a_dry_run_shows_the_difference_and_logs_nothing(experiment, tmp_path):
    file = tmp_path / "experiments.toml"
    file.write_text(FILE.replace('"green"', '"green", "blue"') + "traffic = 0.5\n" + SOURCE)
    assert experiment("apply", "--dry-run", file).out.splitlines() == [
        "experiments.shop",
        "  arms: control, green -> control, green, blue",
        "  traffic: 1.0 -> 0.5",
        "sources.web",
        "  created",
    ]
    assert len(json.loads(experiment("history", "--json").out)) == 1
    experiment("apply", file)
    last = json.loads(experiment("history", "shop", "--json").out)[-1]
    assert (last["who"], last["changes"].splitlines()[-1]) == (getpass.getuser(), "traffic: 1.0 -> 0.5")
    file.write_text(file.read_text().replace('"user"', '"id"'))
    assert json.loads(experiment("apply", "--dry-run", "--json", file).out) == {
        "experiments": {"shop": []},
        "sources": {"web": ['outcomes rule 1, unit: ["user"] -> ["id"]']},
    }
    file.write_text(FILE)
    refused = experiment("apply", "--dry-run", file)
    assert (refused.code, "its arms cannot change" in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "told", "then"),
    [
        ([], "Dropped the open windows of 300 of 2,300 units", "shipped"),
        (["--after-windows"], "300 of 2,300 units keep", "shipping"),
    ],
)
def test_ship_says_what_becomes_of_open_windows(experiment, flags, told, then):
    assert told in experiment("ship", "shop", "green", *flags).err
    assert state(experiment) == [(then, 2_300)]


@pytest.mark.parametrize(
    ("words", "typed", "then"),
    [
        (["control"], "n", "running"),
        (["control"], "y", "shipped"),
        (["green"], "n", "shipped"),
        (["control", "--yes"], "n", "shipped"),
    ],
)
def test_a_terminal_is_asked_before_going_against_the_verdict(experiment, monkeypatch, words, typed, then):
    monkeypatch.setattr(sys, "stdin", Terminal(f"{typed}\n"))
    answer = experiment("ship", "shop", *words)
    assert ("green is the best arm" in answer.err) == (words == ["control"])
    assert state(experiment) == [(then, 2_300)]


def test_a_command_does_not_wait_for_the_imports_of_a_worker():
    modules = "stream_app.cli, stream_app.runtime.kafka.deployment, stream_app.runtime.embedded.deployment"
    imported = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"])
    assert not {b"numba", b"aiohttp", b"faust"} & set(imported.split())


def test_restart_and_delete(experiment):
    assert experiment("restart", "shop").code == 0
    assert state(experiment) == [("running", 0)]
    assert experiment("delete", "shop").code == 2
    experiment("stop", "shop")
    assert experiment("delete", "shop").out == "Deleted shop.\n"
    assert state(experiment) == []


def test_a_notebooks_attributes_reach_exclude():
    with Experiment("shop", ["control", "green"], ["purchase"], "1h", exclude={"bot": [True]}) as shop:
        assert shop.assign("u", attributes={"bot": True}).reason == "excluded"
        both = shop.assign_many(["u", "v"], attributes=[None, {"bot": True}])
        assert [each.reason for each in both] == ["new", "excluded"]


def test_a_notebook_ramps_appends_and_restarts():
    with Experiment("shop", ["control", "green"], ["purchase"], "1h", traffic=0) as shop:
        assert shop.assign("u").reason == "excluded"
        shop.apply(traffic=1, arms=["control", "green", "blue"], payloads={"blue": {"size": 2}})
        assert {(each.arm, str(each.payload)) for each in shop.assign_many(range(99))} == {
            ("control", "None"),
            ("green", "None"),
            ("blue", "{'size': 2}"),
        }
        shop.restart()
        assert (shop.status().units, [each.units for each in shop.earlier_runs()]) == (0, [99])
