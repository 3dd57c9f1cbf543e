"""The targets and promises of docs/results.md, with fewer runs."""

import numpy as np
import pytest

from stream_app.simulation.calendar import Calendar
from tools.studies import engine_scenarios, naming, promises
from tools.studies.baselines import scores_of, study
from tools.studies.scenarios import SCENARIOS, TWO, Scenario

RUNS = 30
# About two standard errors of a mean regret over so few runs.
REGRET_NOISE = 1.1


@pytest.mark.parametrize("name", SCENARIOS)
def test_defaults_meet_the_target(name):
    result = study(SCENARIOS[name].world(), RUNS)
    for figure, most in SCENARIOS[name].targets.items():
        assert getattr(result, figure) <= most * (REGRET_NOISE if figure == "regret" else 1)


@pytest.mark.parametrize("name", ["A/A, delays of 1 h and 72 h", "+20%, then equal from day 10"])
def test_promises_hold_while_open_windows_steer_and_after_a_restart(name):
    case = promises.CASES[name]
    result = study(case.world(epochs=round(2 * case.calendar.days)), 200)
    assert max(result.miscoverage, result.wrong_winner_rate, result.wrong_good_enough_rate) <= 0.05
    assert (result.withdrawn_rate > 0.5) == bool(case.calendar.changes)


def test_changing_effects_are_scored_against_a_truth_that_intervals_can_miss():
    world = Calendar(20_000, 14, changes={7: [0.05, 0.04]}).world(np.array(TWO), epochs=56)
    assert 0.05 < study(world, 200, confidence=0.5).miscoverage <= 0.5


def test_the_verdicts_lead_allows_for_the_luck_that_named_it():
    lead, estimate, _ = naming.at_naming(TWO, Calendar(20_000, 3, cycle="none"), 600)
    assert abs(lead.mean()) < 0.1 < 0.2 < estimate.mean()


def test_whole_engine_with_a_lagging_shard_agrees_with_the_simulator():
    scenario = Scenario([0.1, 0.2], Calendar(3000, 12, "1d", "2d", changes={5: [0.1, 0.02]}))
    live = engine_scenarios.run(scenario, seed=0, tick_ms=3 * 3_600_000)
    simulated = scores_of(scenario.world(), 100)
    assert (live.winners, live.warnings) == ([1, 0], set())
    # The lagging shard holds every verdict back by a quarter of a day.
    assert live.named_day == pytest.approx(np.median(simulated.named_day) + 0.25, abs=0.13)
    for figure in ("regret", "withdrawn_day"):
        runs = getattr(simulated, figure)
        assert getattr(live, figure) == pytest.approx(runs.mean(), abs=3 * runs.std())
