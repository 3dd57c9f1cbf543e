"""Simchi-Levi and Wang's claims: the rates of regret and error, their product, and unbiasedness."""

from collections import deque

import numpy as np
from matplotlib.figure import Figure

from stream_app.simulation import plots
from stream_app.simulation.loop import play
from stream_app.simulation.world import World
from stream_app.stats.learner import Learner
from tools.studies.baselines import driver_of, study, without_a_cycle
from tools.studies.page import IMAGES, table

RUNS = 1000
DECAYS = (0, 0.25, 0.5, 0.75)
DESIGNS = {"exp3e-paper": [0.2, 0.8], "exp3eg-paper": [0.2, 0.5, 0.8], "exp3eg": [0.2, 0.5, 0.8]}


class Growing(World):
    """Epochs that grow geometrically, so that one run spans many orders of magnitude."""

    def units_by(self, step):
        return np.asarray(round(self.units ** ((step + 1) / self.epochs)) + step)


class WithPaperEstimate(Learner):
    """Reports the estimate of the policy's own paper."""

    def effects(self):
        effects, paper = super().effects(), self.policy.paper_result(self.evidence)
        return effects._replace(estimate=paper[0][:, None]) if paper else effects


def rates(policy, decay, runs=RUNS, units=10**15, epochs=600):
    """The curves, and the slopes of regret, error and error x sqrt(regret) over the last two decades."""
    world = Growing(np.array(DESIGNS[policy]), units, epochs)
    kind = None if policy == "exp3eg" else WithPaperEstimate
    curves = study(world, runs, kind=kind, policy=policy, exploration_decay=decay).curves
    lines = [curves.regret, curves.max_pair_error, curves.max_pair_error * np.sqrt(curves.regret)]
    late = curves.units >= units / 100
    return curves.units, lines, [np.polyfit(np.log(curves.units[late]), np.log(y[late]), 1)[0] for y in lines]


def rates_section():
    figure = Figure(figsize=(12, 8), layout="constrained")
    rows = []
    for policy, column in zip(DESIGNS, figure.subplots(3, 3, sharex=True, sharey="row").T, strict=True):
        for decay in DECAYS:
            units, lines, slopes = rates(policy, decay)
            claims = (1 - decay, (decay - 1) / 2, 0)
            cells = [f"{round(s, 2) + 0:.2f} ({claim:g})" for s, claim in zip(slopes, claims, strict=True)]
            rows.append([f"`{policy}`", decay, *cells])
            for axes, line in zip(column, lines, strict=True):
                axes.loglog(units[units > 100], line[units > 100], label=f"alpha = {decay}")
        column[0].set_title(policy)
        column[-1].set_xlabel("units")
    for axes, label in zip(figure.axes[::3], ("regret", "error", "error x sqrt(regret)"), strict=True):
        axes.set_ylabel(label)
    figure.axes[0].legend(frameon=False)
    plots.save(figure, IMAGES / "rates.png")
    return table(["Policy", "alpha", "Slope of regret", "Slope of error", "Slope of the product"], rows)


def finished(world, runs, policy="exp3eg", **settings):
    driver = driver_of(world, runs, **without_a_cycle(policy), **settings)
    deque(play(world, driver, np.random.default_rng(0)), maxlen=0)
    return driver.learner


def bias_section():
    cases = [
        # So low a confidence makes the printed rule eliminate an arm half-way.
        ("`exp3e-paper`, .2 .8, 8,000 units", [0.2, 0.8], 8000, {"policy": "exp3e-paper", "confidence": 0.3}),
        ("default, .05 .06, 50,000 units", [0.05, 0.06], 50_000, {}),
        ("default, .05 .06, 1M units", [0.05, 0.06], 10**6, {}),
        ("`thompson`, .05 .06, 50,000 units", [0.05, 0.06], 50_000, {"policy": "thompson"}),
    ]
    rows, runs = [], 20_000
    for name, means, units, settings in cases:
        learner = finished(World(np.array(means), units, epochs=100), runs, **settings)
        evidence = learner.evidence
        estimates = [
            np.diff(evidence.inverse_weighted / evidence.units),
            learner.effects().estimate[:, 0, 1, 0],
            np.diff(evidence.means()[:, 0]),
        ]
        errors = [100 * (estimate / (means[1] - means[0]) - 1) for estimate in estimates]
        rows.append([name, *(f"{e.mean():+.2f} ± {e.std() / runs**0.5:.2f} ({e.std():.0f})" for e in errors)])
    return table(["Experiment", "The printed estimate", "armstream's estimate", "Sample means"], rows)
