"""Every policy, live."""

import itertools
import random

import pytest

from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.stats.policies import POLICIES
from tools.support.rig import GRACE, WINDOW, Rig, design

RATES = {"control": 0.2, "green": 0.6}
# With their papers' constants these stay near an even split for billions of units.
EVEN = {"uniform", "exp3eg-paper", "exp3e-paper"}


def play(rig, rounds, units=200):
    decisions = []
    for number in rounds:
        rng, at = random.Random(number), number * (WINDOW + GRACE)
        fresh = rig.expose_all(range(number * units, (number + 1) * units), at)
        for decision in fresh:
            decision["reward"] = rng.random() < RATES[decision["arm"]]
        rig.record_all([{"unit": d["unit"], "metric": "purchase"} for d in fresh if d["reward"]], at)
        rig.advance(at + WINDOW + GRACE)
        decisions += fresh
    return decisions


@pytest.mark.parametrize(("better", "winner"), [("higher", "green"), ("lower", "control")])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_policy_finds_the_better_arm_and_its_effect(policy, better, winner):
    rig = Rig(design(policy=policy, metrics=[{"name": "purchase", "better": better}]))
    decisions, status = play(rig, range(15)), rig.status()
    [effect] = status.effects
    assert status.winner == winner
    assert 0 < effect.lower < 0.4 < effect.upper
    share = sum(decision["arm"] == winner for decision in decisions[-1_000:]) / 1_000
    assert abs(share - 0.5) < 0.1 if policy in EVEN else share > 0.75
    assert not status.sample_ratio.mismatch


def test_the_estimator_weighs_each_unit_by_the_propensity_that_it_was_told():
    rig = Rig(design(metrics=[{"name": "purchase"}]))
    decisions = play(rig, range(10))
    rig.apply(design(policy="exp3eg-paper", metrics=[{"name": "purchase"}]))
    weighted = [(d["arm"], d["reward"] / d["propensity"]) for d in decisions]
    estimate = sum(reward if arm == "green" else -reward for arm, reward in weighted) / len(decisions)
    assert len({decision["propensity"] for decision in decisions}) > 4
    [effect] = rig.status().effects
    assert effect.paper_estimate == pytest.approx(estimate, rel=1e-9)
    assert abs(estimate - 0.4) < effect.paper_bound


def test_restarts_change_nothing_while_the_policy_changes():
    steady, restarted = Rig(), Rig()
    for number, policy in enumerate(itertools.chain(POLICIES, reversed(POLICIES))):
        restarted.pipeline = Pipeline(restarted.store)
        for rig in (steady, restarted):
            rig.apply(design(policy=policy))
        restarted.pipeline = Pipeline(restarted.store)
        assert play(steady, [number], 50) == play(restarted, [number], 50)
    assert steady.status() == restarted.status()


def test_an_idle_experiment_cuts_no_epochs_and_no_tallies():
    rig = Rig()
    play(rig, range(3))
    before = rig.advance(100 * WINDOW), rig.store.end("tally")
    assert (rig.advance(200 * WINDOW), rig.store.end("tally")) == before
