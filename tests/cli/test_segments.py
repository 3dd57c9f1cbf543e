"""Shipping and reading by segment, on a data folder and in a notebook."""

import json
import sys

import pytest

from stream_app import ArmstreamError, Experiment, Outcome
from tests.cli.test_operating import Terminal

ARMS = ["control", "v=2:green", "green"]
CONTROL, GREEN = ARMS[:2]
# In tenths, by platform and arm.
RATES = {"ios:17": [1, 7, 1], "android": [7, 2, 1]}
DISSENT = f"For platform=android, control is proven to be better than {GREEN}."


def shop(**settings):
    keys = {"segments": {"platform": [*RATES, "ios:17:v=2"]}, "cycle": "none"} | settings
    experiment, platforms = Experiment("shop", ARMS, ["purchase"], "1h", **keys), [*RATES, "ios:17"] * 1_000
    decisions = experiment.assign_many(range(3_000), attributes=[{"platform": each} for each in platforms])
    bought = [n for n, each in enumerate(decisions) if n % 10 < RATES[platforms[n]][ARMS.index(each.arm)]]
    experiment.track_many(Outcome(unit, "purchase") for unit in bought)
    experiment.skip()
    return experiment


@pytest.fixture
def command(run, tmp_path):
    shop(data_dir=tmp_path).close()
    return lambda *words: run(*words, "--data-dir", tmp_path)


def given(command):
    """The arm that each segment's units get, or None while it runs."""
    status = json.loads(command("status", "shop", "--json").out)
    certain = [[arm["arm"] for arm in each["arms"] if arm["propensity"] == 1] for each in status["segments"]]
    return None if status["state"] == "running" else [arm for (arm,) in certain]


@pytest.mark.parametrize(
    ("words", "warning", "arms"),
    [
        ([GREEN, "--by-segment"], None, [GREEN, CONTROL, GREEN, GREEN]),
        ([CONTROL, "--by-segment", "--after-windows"], None, [GREEN, CONTROL, CONTROL, CONTROL]),
        ([CONTROL, "--segment", f"platform=IOS:17 :{GREEN}"], None, [GREEN, CONTROL, CONTROL, CONTROL]),
        (
            [GREEN, "--by-segment", "--segment", "platform=other:green"],
            None,
            [GREEN, CONTROL, GREEN, "green"],
        ),
        ([GREEN, "--yes"], DISSENT, [GREEN] * 4),
        ([GREEN], DISSENT, None),
        ([GREEN, "--by-segment", "--segment", f"platform=android:{GREEN}"], DISSENT, None),
    ],
)
def test_a_terminal_is_asked_only_if_a_segment_would_go_against_its_verdict(
    command, monkeypatch, words, warning, arms
):
    monkeypatch.setattr(sys, "stdin", Terminal("n\n"))
    told = command("experiment", "ship", "shop", *words).err
    assert [x for x in told.splitlines() if "Warning" in x] == ([f"Warning: {warning}"] if warning else [])
    assert given(command) == arms
    if arms and not warning:
        assert "control goes to platform=android" in told
        assert " by segment, 3,000 units" in command("status", "shop").out


def test_a_segment_that_is_not_clear_is_refused_with_the_cause(command):
    for words, cause in [
        (["platform=android"], "write LABEL:ARM"),
        (["platform=ios:17:gren"], "has no arm 'gren'"),
        ([f"platform=web:{GREEN}"], "is none of its segments"),
        ([f"platform=ios:17:{GREEN}"], "put a space before the dividing colon"),
        (["platform=android:green", "--segment", "platform=android:control"], "is given both"),
    ]:
        refused = command("experiment", "ship", "shop", CONTROL, "--segment", *words)
        assert (refused.code, cause in refused.err) == (2, True), refused.err
    assert given(command) is None


def test_status_shows_one_segment_in_full(command):
    shown = command("status", "shop", "--segment", "platform=Android").out
    assert "shop, platform=android  1,000 units, 1,000 closed" in shown
    assert "control is the best arm for purchase." in shown
    (own,) = json.loads(command("status", "shop", "--segment", "platform=android", "--json").out)
    assert own["best_arm"] == CONTROL
    assert "such as 'platform=ios:17'" in command("status", "shop", "--segment", "android").err


def test_a_notebook_ships_by_segment():
    def arms():
        attributes = [{"platform": each} for each in (*RATES, "web")]
        return [each.arm for each in experiment.assign_many(["a", "b", "c"], attributes=attributes)]

    with shop() as experiment:
        experiment.ship("green", by_segment=True)
        assert arms() == [GREEN, CONTROL, "green"]
        experiment.ship(CONTROL, segments={"platform=other": GREEN})
        assert arms() == [CONTROL, CONTROL, GREEN]
        with pytest.raises(ArmstreamError, match="give arms by label"):
            experiment.ship(CONTROL, segments={("platform", "ios"): GREEN})
