"""What a newcomer sees at the command line."""

from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from stream_app import ArmstreamError, Experiment, Outcome
from stream_app.cli import app


def printed(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return " ".join(result.stdout.split())


def test_before_any_window_closes_it_says_how_long_to_wait(tmp_path):
    with Experiment("page", ["a", "b"], ["click"], "1h", data_dir=tmp_path) as experiment:
        experiment.assign("ann")
    text = printed("status", "--data-dir", tmp_path)
    assert "1 unit entered. Each counts 1h 1m after" in text
    assert "Learning has" not in text


def test_it_names_the_shipped_arm_a_harmed_metric_and_a_misspelt_one(tmp_path):
    metrics = ["click", {"name": "refund", "better": "lower"}, "[b]spend"]
    with Experiment("page", ["a", "b"], metrics, "1h", data_dir=tmp_path) as experiment:
        decisions = experiment.assign_many(range(2_000))
        chosen = [each.unit for each in decisions if each.arm == "b" or each.unit.endswith("0")]
        experiment.track_many(
            Outcome(unit, name) for unit in chosen for name in ("click", "refund", "[b]Spend")
        )
        experiment.skip()
        experiment.ship("b")
    text = printed("status", "--data-dir", tmp_path)
    assert "page shipped b," in text
    assert "but harms refund" in text
    assert "No outcome has counted for [b]spend." in text


def test_with_no_deployment_at_hand_it_names_both_ways_to_choose_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ArmstreamError, match="--data-dir, or --broker"):
        printed("status")


def test_apply_says_when_it_makes_a_deployment_that_nobody_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    design = '[experiments.page]\narms = ["a", "b"]\nmetrics = [{ name = "click" }]\nwindow = "1h"'
    (tmp_path / "page.toml").write_text(design)
    first, second = (CliRunner().invoke(app, ["experiment", "apply", "page.toml"]) for _ in range(2))
    assert "Creating a new deployment in armstream-data" in first.stderr
    assert (second.exit_code, second.stderr) == (0, "")


def test_the_version_is_the_installed_one():
    assert printed("--version") == f"armstream {version('armstream')}"
