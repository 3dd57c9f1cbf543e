"""The default against Thompson sampling, an even split and GrowthBook's bandit, on four instances."""

from dataclasses import replace

import numpy as np

from stream_app.simulation import plots, simulate
from stream_app.simulation.world import World
from tools.studies.baselines import DESIGNS, study
from tools.studies.held_out import PLAIN, AlteredLearner
from tools.studies.page import IMAGES, table, units_text

# The worst of many pairs' errors is itself noisy and biased upwards: at 1,000 runs the price moves by 5%.
RUNS = 2000
DRIFTING_RUNS = 500
PICTURE_RUNS = 400

# Each with the drift that it is also run under.
INSTANCES = {
    ".05 .06; 1M": (World(np.array([0.05, 0.06]), 10**6), 0.5),
    ".030 .032 .034 .036 .042; 1M": (World(np.array([0.03, 0.032, 0.034, 0.036, 0.042]), 10**6), 0.5),
    ".10 .11 … .19; 200k": (World(np.arange(10, 20) / 100, 200_000), 0.5),
    ".2 .5 .8; 20k": (World(np.array([0.2, 0.5, 0.8]), 20_000), 0.3),
}


def least_price(means):
    """The infimum of regret x error^2 over fixed allocations of Bernoulli arms.

    The best arm is free to sample. With v = variance / units for each other arm, regret is the sum of
    cost / v, and the worst pair's squared error is 2 / pi times the two largest v.
    """
    *others, dearest = np.sort((means.max() - means) * means * (1 - means))
    rest = sum(others)
    return 2 / np.pi * ((dearest**0.5 + rest**0.5) ** 2 if dearest > rest else 2 * (dearest + rest))


def price(result):
    return result.regret * result.max_pair_error**2 / least_price(np.array(result.means))


def section():
    rows = []
    for name, (world, drift) in INSTANCES.items():
        for design, settings in (DESIGNS | {"plain rule": {"kind": AlteredLearner, **PLAIN}}).items():
            steady = study(world, RUNS, **settings)
            drifting = study(replace(world, drift=drift), DRIFTING_RUNS, **settings)
            rows.append(
                [
                    name if design == "default" else "",
                    design,
                    f"{steady.regret:,.0f}",
                    f"{steady.max_pair_error:.5f}",
                    f"{price(steady):.2f}",
                    f"{steady.miscoverage:.1%} ({drifting.miscoverage:.1%})",
                    units_text(steady.units_to_winner),
                    f"{steady.wrong_winner_rate:.1%}",
                ]
            )
    _draw()
    headings = ["Means; units", "Design", "Regret", "Error", "Price", "Missed (drifting)"]
    return table([*headings, "Units to a winner", "Wrong winner"], rows, labels=2)


def _draw():
    means = [0.03, 0.032, 0.034, 0.036, 0.042]
    policies = [
        simulate(means, 10**6, policy=name, runs=PICTURE_RUNS)
        for name in ("exp3eg", "thompson", "uniform", "ucb")
    ]
    frontier = [
        simulate(means, 10**6, exploration_decay=decay, runs=PICTURE_RUNS)
        for decay in (0, 0.1, 0.2, 0.3, 0.4, 0.6, 1)
    ]
    plots.save(plots.draw(policies, frontier), IMAGES / "simulate.png")
