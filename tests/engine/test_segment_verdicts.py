"""What is said of segments once effects change, arms are mended or appended, or tracking breaks."""

from itertools import count

import numpy as np
import pytest

from stream_app.engine.log.records import Change
from stream_app.model.events import Outcome
from stream_app.notebook import Experiment
from stream_app.views.shipping import objections
from tools.support.rig import T0

REFUND = {"name": "refund", "better": "lower"}


@pytest.fixture(autouse=True)
def still_clock(monkeypatch):
    monkeypatch.setattr("stream_app.notebook.wall_ms", lambda: T0)


class Shop:
    """Rates are by platform, and then by arm."""

    def __init__(self, metrics=("buy",), **settings):
        settings |= {"segments": {"platform": ["ios", "android"]}, "cycle": "none"}
        self.experiment = Experiment("shop", ["control", "green"], metrics, "1h", **settings)
        self._rng, self._ids = np.random.default_rng(1), count()

    def play(self, steps, units, ios_share=0.5, late=None, **rates):
        """`late` is the share of each platform and arm's outcomes that come after the window."""
        experiment, rng, statuses = self.experiment, self._rng, []
        for _ in range(steps):
            platforms = np.where(rng.random(units) < ios_share, "ios", "android").tolist()
            ids = [f"u{next(self._ids)}" for _ in platforms]
            decisions = experiment.assign_many(ids, attributes=[{"platform": each} for each in platforms])
            on_time, delayed = [], []
            for decision, platform in zip(decisions, platforms, strict=True):
                arm = experiment.config.arms.index(decision.arm)
                for metric in (name for name, own in rates.items() if rng.random() < own[platform][arm]):
                    is_late = late and rng.random() < late[platform][arm]
                    (delayed if is_late else on_time).append(Outcome(decision.unit, metric))
            experiment.track_many(on_time)
            experiment.skip()
            experiment.track_many(delayed)
            statuses.append(experiment.status())
        return statuses


def everywhere(*rates):
    return {"ios": rates, "android": rates}


def best_arms(status):
    return [each.best_arm for each in status.segments[:2]]


OPPOSED = {"ios": [0.1, 0.3], "android": [0.3, 0.15]}


@pytest.mark.parametrize(("better", "broken", "mended"), [("higher", 0.02, 0.3), ("lower", 0.5, 0.1)])
def test_no_segment_holds_its_broken_time_against_a_mended_arm(better, broken, mended):
    shop = Shop([{"name": "buy", "better": better}], policy="uniform")
    shop.play(3, 4_000, buy=everywhere(0.2, broken))
    shop.experiment.disable("green")
    shop.experiment.enable("green")
    statuses = shop.play(6, 500, ios_share=0.9, buy=everywhere(0.2, mended))
    assert not any(status.verdict.dissent for status in statuses)
    assert (statuses[-1].winner, best_arms(statuses[-1])) == ("green", ["green", "green"])


def test_a_segments_withdrawn_winner_is_neither_its_best_arm_nor_dissent():
    shop = Shop(policy="uniform")
    assert best_arms(shop.play(5, 4_000, ios_share=0.7, buy=OPPOSED)[-1]) == ["green", "control"]
    statuses = shop.play(10, 500, ios_share=0.7, buy=OPPOSED | {"android": [0.15, 0.22]})
    status = next(each for each in statuses if each.segments[1].verdict.kind == "changed")
    assert (best_arms(status), status.verdict.dissent) == (["green", "green"], [])


@pytest.mark.parametrize(("better", "sign"), [("higher", 1), ("lower", -1)])
def test_after_a_change_the_gain_is_that_of_the_new_effects(better, sign):
    shop = Shop([{"name": "buy", "better": better}], policy="uniform")
    shop.play(5, 4_000, buy=everywhere(0.1, 0.3))
    gain = shop.play(8, 1_000, buy={"ios": [0.4, 0.1], "android": [0.1, 0.3]})[-1].segment_gain
    assert gain.lower < sign * 0.1 < gain.upper
    assert gain.estimate == pytest.approx(sign * 0.1, abs=0.015)


def test_a_small_segment_that_has_not_noticed_a_change_is_said_to_be_in_doubt():
    shop = Shop(policy="uniform")
    shop.play(10, 2_000, ios_share=0.93, buy=everywhere(0.1, 0.3))
    verdict = shop.play(2, 2_000, ios_share=0.93, buy=everywhere(0.3, 0.15))[-1].verdict
    assert "For platform=android, that also goes by units from before the race started again" in verdict.text


def test_the_gain_is_not_over_an_arm_that_has_had_no_unit():
    shop = Shop(policy="uniform")
    shop.play(5, 4_000, ios_share=0.7, buy=OPPOSED)
    shop.experiment.apply(arms=["control", "green", "blue"])
    gain = shop.experiment.status().segment_gain
    assert (gain.versus, gain.estimate) == ("green", pytest.approx(0.3 * 0.15, abs=0.01))
    assert gain.lower < 0  # since blue may be better than all


def test_harm_in_a_segment_is_told_though_the_whole_has_none():
    shop, refunds = Shop(["buy", REFUND], policy="uniform"), {"ios": [0.2, 0.1], "android": [0.05, 0.3]}
    verdict = shop.play(3, 4_000, ios_share=0.8, buy=everywhere(0.1, 0.3), refund=refunds)[-1].verdict
    assert verdict.headline == "green is the best arm for buy, but harms refund for platform=android"
    assert "For platform=android, green is proven to harm refund." in verdict.details


def test_harm_is_told_of_an_arm_that_only_a_segment_would_get():
    shop = Shop(["buy", REFUND], policy="uniform")
    verdict = shop.play(3, 4_000, ios_share=0.2, buy=OPPOSED, refund=everywhere(0.05, 0.2))[-1].verdict
    assert (verdict.arm, verdict.dissent[0].arm) == ("control", "green")
    assert "For platform=ios, green is proven to harm refund." in verdict.details
    row = shop.experiment._pipeline.table.experiments["shop"]
    found = objections(row, Change(T0, "shop", "shipped", "green")).of_segments
    assert found[-1] == "For platform=ios and platform=android, green is proven to harm refund."


def test_an_arm_that_is_silent_in_one_segment_is_warned_of():
    [warning] = Shop(policy="uniform").play(2, 2_000, buy=OPPOSED | {"android": [0.2, 0]})[-1].warnings
    assert (warning.code, warning.holds_back) == ("no_outcomes", False)
    assert warning.text.startswith("For platform=android, no outcome of buy has counted for green")


def test_an_arm_that_is_left_with_units_who_never_buy_is_not_taken_for_broken():
    shop, nobody = Shop(personalise=True), {"android": [0, 0]}
    shop.play(15, 1_000, buy={"ios": [0.3, 0.15]} | nobody)
    statuses = shop.play(50, 500, buy={"ios": [0.05, 0.3]} | nobody)
    assert not any(status.warnings for status in statuses)
    [warning] = shop.play(2, 1_000, buy={"ios": [0.3, 0]} | nobody)[-1].warnings
    assert warning.text.startswith("Outcomes of buy have stopped for green")


def test_a_segment_whose_outcomes_come_late_is_not_blamed_on_its_arm():
    late = {"ios": [0, 0], "android": [0.12, 0.12]}
    status = Shop(personalise=True).play(10, 2_000, late=late, buy=OPPOSED)[-1]
    assert (status.warnings, best_arms(status)) == ([], ["green", "control"])
    status = Shop(personalise=True).play(10, 2_000, late=everywhere(0.3, 0), buy=OPPOSED)[-1]
    assert [warning.code for warning in status.warnings] == ["uncounted_outcomes"]


def test_a_segment_is_not_said_to_have_units_or_traffic_of_its_own():
    shop = Shop()
    shop.play(5, 4_000, ios_share=0.7, buy=OPPOSED)
    shop.experiment.apply(arms=["control", "green", "blue"])
    _, android, other = shop.experiment.status().segments
    assert android.arms[1].propensity > 0.3
    assert "Beaten so far: green." in android.verdict.details
    assert other.verdict.headline == "Waiting for the first unit"
