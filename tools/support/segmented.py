"""Experiments with segments, played through the whole engine."""

import json
from types import SimpleNamespace

import numpy as np

from stream_app.service.health import Health
from tools.support.rig import GRACE, T0, WINDOW, Rig, design

STEP = WINDOW + GRACE + 1
METRICS = [
    {"name": "purchase"},
    {"name": "revenue", "kind": "sum", "range": [0, 50]},
    {"name": "order_value", "kind": "ratio", "of": "revenue", "per": "purchase"},
]


def played(rates, units, steps=2, shares=None, name="shop", **settings):
    """`rates` has each platform's chance of a purchase, by arm. An order is worth 20, but 10 under green."""
    declared = {"platform": [each for each in rates if each != "other"]}
    keys = {"metrics": METRICS, "segments": declared, "cycle": "none"} | settings
    rig = Rig(design(name, **keys), shards=1)
    for step in range(steps):
        play(rig, rates, units // steps, step, shares)
    return rig


def play(rig, rates, units, step, shares=None):
    rng, arms = np.random.default_rng(step), row_of(rig).config.arms
    platforms = rng.choice(list(rates), units, p=shares).tolist()
    exposures = [
        json.dumps({"experiment": rig.name, "unit": f"{step}-{n}", "attributes": {"platform": each}}).encode()
        for n, each in enumerate(platforms)
    ]
    decisions = map(json.loads, rig.pipeline.assign(exposures, T0 + step * STEP))
    outcomes = [
        {"unit": decision["unit"], "metric": metric, "value": 10 if decision["arm"] == "green" else 20}
        for decision, platform, luck in zip(decisions, platforms, rng.random(units), strict=True)
        if luck < rates[platform][arms.index(decision["arm"])]
        for metric in ("purchase", "revenue")
    ]
    rig.record_all(outcomes, step * STEP + 1)
    rig.pipeline.advance(T0 + (step + 1) * STEP)


def opposed(**settings):
    """Green is the best overall and for ios, and the control for android. No unit is of another platform."""
    rates = {"ios": [0.1, 0.6], "android": [0.6, 0.2]}
    return played(rates, 6_000, shares=[0.7, 0.3], **{"policy": "uniform"} | settings)


def row_of(rig):
    return rig.pipeline.table.experiments[rig.name]


def backend_of(*rigs):
    """As much of a worker as the metrics read."""
    experiments = {rig.name: row_of(rig) for rig in rigs}
    table = SimpleNamespace(experiments=experiments, checkpoint=rigs[0].pipeline.table.checkpoint)
    return SimpleNamespace(table=table, learns=True, ready=True, health=Health(), call_spacing_s=0)
