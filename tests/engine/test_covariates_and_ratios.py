import json

import numpy as np
import pytest

from stream_app.errors import ArmstreamError
from tools.support.rig import GRACE, T0, WINDOW, Rig, design

STEP = WINDOW + GRACE + 1
SPEND = {"name": "spend", "kind": "sum", "range": [0, 100]}
ORDERS = {"name": "orders", "kind": "sum", "range": [0, 3]}
ORDER_VALUE = {"name": "order_value", "kind": "ratio", "of": "spend", "per": "orders"}


def play(rig, world, steps=4, units=3_000, first=0):
    """`world` gives units' attributes, and a function from whether they got green to their metrics."""
    rng, is_external = np.random.default_rng(first), rig.status().policy == "external"
    for step in range(first, first + steps):
        (attributes, outcomes_of), ids = world(rng, units), [f"u{step}-{n}" for n in range(units)]
        events = [
            {"experiment": rig.name, "unit": u, "attributes": a} for u, a in zip(ids, attributes, strict=True)
        ]
        for event in events if is_external else ():
            chance = rng.choice([0.3, 0.6])
            event |= {"arm": "green", "propensity": chance}
            event |= {} if rng.random() < chance else {"arm": "control", "propensity": 1 - chance}
        decisions = rig.pipeline.assign([json.dumps(event).encode() for event in events], T0 + step * STEP)
        for metric, values in outcomes_of(np.array([b'"green"' in each for each in decisions])).items():
            own = [
                {"unit": ids[n], "metric": metric, "value": float(values[n])} for n in np.flatnonzero(values)
            ]
            rig.record_all(own, step * STEP + 1)
        rig.pipeline.advance(T0 + (step + 1) * STEP)
    return rig.status()


def spenders(spoil=lambda before, rng: before.tolist()):
    """What a unit spent before explains four fifths of the variance. Green adds 2."""

    def world(rng, units):
        before, noise, tiers = (
            rng.uniform(10, 70, units),
            rng.uniform(0, 30, units) - 2,
            rng.integers(3, size=units),
        )
        attributes = [{"before": x, "tier": int(n)} for x, n in zip(spoil(before, rng), tiers, strict=True)]
        return attributes, lambda green: {"spend": before + noise + 2 * green}

    return world


def width(effect, truth):
    assert effect.lower < truth < effect.upper
    return effect.upper - effect.lower


def with_some(value, share):
    return lambda before, rng: [value if rng.random() < share else x for x in before.tolist()]


@pytest.mark.parametrize(
    "settings",
    [{"policy": "uniform"}, {"policy": "uniform", "segments": {"tier": [0, 1]}}, {"policy": "external"}],
)
def test_a_covariate_narrows_the_interval(settings):
    plain, sharp = (
        play(Rig(design(metrics=[SPEND], **settings, **more)), spenders())
        for more in ({}, {"covariates": {"spend": "before"}})
    )
    assert width(sharp.effects[0], 2) < 0.6 * width(plain.effects[0], 2)
    assert sharp.arms == plain.arms
    for one, other in zip(sharp.segments, plain.segments, strict=True):
        assert width(one.effects[0], 2) < 0.75 * width(other.effects[0], 2)


@pytest.mark.parametrize(
    ("spoil", "most"),
    [
        (lambda before, rng: [f" {x * 1e6}" for x in before], 0.6),
        (with_some(None, 0.2), 0.75),
        (with_some(-1e30, 0.02), 0.65),
        (with_some(10**400, 0.02), 0.65),
        (with_some({"a": ["nan"]}, 0.02), 0.65),
        (lambda before, rng: rng.standard_cauchy(len(before)).tolist(), 1.05),
        (lambda before, rng: [7] * len(before), 1.05),
        (with_some(None, 1), 1.05),
    ],
)
def test_a_missing_or_wild_covariate_costs_only_precision(spoil, most):
    plain, sharp = (
        play(Rig(design(metrics=[SPEND], policy="uniform", **more)), spenders(spoil), steps=2)
        for more in ({}, {"covariates": {"spend": "before"}})
    )
    assert width(sharp.effects[0], 2) < most * width(plain.effects[0], 2)


def test_a_covariate_can_be_added_later_and_is_kept_only_while_its_window_is_open():
    rig = Rig(design(metrics=[SPEND], policy="uniform"))
    before = width(play(rig, spenders(), steps=1).effects[0], 2)
    rig.apply(design(metrics=[SPEND], policy="uniform", covariates={"spend": "before"}))
    assert width(play(rig, spenders(), steps=3, first=1).effects[0], 2) < 0.42 * before
    rig.expose("open", 4 * STEP, attributes={"before": 5})
    assert sum(each.shard.covariates.size for each in rig.pipeline._assign._shards.values()) == 1


def shoppers(green_value):
    """Green doubles the orders, which are worth 20 each in the control."""

    def world(rng, units):
        def outcomes_of(green):
            orders = rng.binomial(3, np.where(green, 0.4, 0.2))
            return {
                "orders": orders,
                "spend": orders * (np.where(green, green_value, 20) + rng.uniform(-8, 8, units)),
            }

        return [{"tier": int(n)} for n in rng.integers(2, size=units)], outcomes_of

    return world


@pytest.mark.parametrize(
    "settings",
    [{"policy": "uniform"}, {"segments": {"tier": [0]}, "personalise": True}, {"policy": "external"}],
)
def test_a_ratio_is_a_quotient_of_totals_whose_denominators_may_differ(settings):
    status = play(Rig(design(metrics=[ORDERS, ORDER_VALUE, SPEND], **settings)), shoppers(16), steps=8)
    for own in (status, *status.segments):
        effect = next(each for each in own.effects if each.metric == "order_value")
        assert width(effect, -4) < 9
        assert effect.lift_lower < -0.2 < effect.lift_upper < 0
        for arm in own.arms:
            assert arm.means["order_value"] == pytest.approx(arm.totals["spend"] / arm.totals["orders"])
    assert status.verdict.kind == "trade_off"
    assert status.verdict.headline.endswith("but harms order_value")


def test_an_appended_ratio_with_a_guardrail_disables_an_arm_and_lets_it_start_afresh():
    rig = Rig(design(metrics=[ORDERS, SPEND], policy="uniform"))
    play(rig, shoppers(20), steps=1)
    rig.apply(design(metrics=[ORDERS, SPEND, ORDER_VALUE | {"guardrail": 0.1}], policy="uniform"))
    green = play(rig, shoppers(10), steps=3, first=1).arms[1]
    assert green.disabled_because.startswith("order_value is about 49% lower")
    rig.switch("green", disabled=False)
    assert not play(rig, shoppers(20), steps=2, first=4).arms[1].disabled


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"metrics": [ORDER_VALUE, SPEND, ORDERS]},
            "the first metric steers traffic, so it cannot be a ratio",
        ),
        ({"metrics": [SPEND, ORDERS, ORDER_VALUE | {"per": "order"}]}, "did you mean 'orders'"),
        ({"metrics": [SPEND, ORDERS | {"window": "1h"}, ORDER_VALUE]}, "must have the same window"),
        ({"metrics": [SPEND, ORDERS | {"range": [-1, 3]}, ORDER_VALUE]}, "must then start at 0"),
        ({"metrics": [SPEND, ORDERS, ORDER_VALUE | {"range": [0, 9]}]}, "no range of its own"),
        ({"metrics": [SPEND, {"name": "r", "kind": "ratio", "of": "spend"}]}, "go together"),
        ({"metrics": [SPEND], "covariates": {"spent": "before"}}, "did you mean 'spend'"),
        ({"metrics": [SPEND, ORDERS, ORDER_VALUE], "covariates": {"order_value": "x"}}, "is a ratio"),
    ],
)
def test_a_design_that_cannot_work_is_refused(settings, cause):
    with pytest.raises(ArmstreamError, match=cause):
        design(**settings)
