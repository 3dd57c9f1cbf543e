"""Do the intervals hold, looked at after every epoch, under every policy?"""

import numpy as np

from stream_app.simulation import Gaussian, Revenue
from stream_app.simulation.world import World
from stream_app.stats.policies import POLICIES
from tools.studies.baselines import Naive, study, without_a_cycle
from tools.studies.page import table

RUNS = 1000


def _world(means, units, **more):
    return World(np.array(means, dtype=float), units, **more)


WORLDS = {
    "A/A, 2 arms at 0.5%": _world([0.005] * 2, 2_000_000),
    "A/A, 2 arms at 60%, drift 0.5": _world([0.6] * 2, 200_000, drift=0.5),
    "A/A, 5 arms at 5%, delay 10": _world([0.05] * 5, 1_000_000, delay=10),
    "A/A, 20 arms at 10%": _world([0.1] * 20, 1_000_000, epochs=50),
    "5% and 6%, drift 0.5, delay 5": _world([0.05, 0.06], 1_000_000, drift=0.5, delay=5),
    "5 arms, 3% to 4.2%, drift 0.5": _world([0.03, 0.032, 0.034, 0.036, 0.042], 1_000_000, drift=0.5),
    "20 arms, 0.5% to 60%": _world(np.geomspace(0.005, 0.6, 20), 200_000, epochs=50),
    "30% and 60%, an epoch a unit": _world([0.3, 0.6], 1000, epochs=1000),
    "Revenue, 3 arms, drift 0.5, delay 10": _world(
        [1.5, 1.6, 1.8], 2_000_000, drift=0.5, delay=10, rewards=Revenue()
    ),
    "Gaussian, 3 arms, drift 1": _world([1, 1.02, 1.05], 500_000, drift=1, rewards=Gaussian()),
}


def applies(policy, world):
    return policy != "exp3e-paper" or len(world.means) == 2


def section():
    rows, wrong = [], []
    for seed, (name, world) in enumerate(WORLDS.items()):
        studies = {p: study(world, RUNS, seed, **without_a_cycle(p)) for p in POLICIES if applies(p, world)}
        wrong += [each.wrong_winner_rate for each in studies.values()]
        cells = [f"{studies[p].miscoverage:.1%}" if p in studies else "" for p in POLICIES]
        rows.append([name, *cells, f"{study(world, RUNS, seed, Naive).miscoverage:.1%}"])
    headings = ["Arms", *(f"`{policy}`" for policy in POLICIES), "Naive"]
    return f"{table(headings, rows)}\n\nThe highest rate of wrong winners in any cell is {max(wrong):.1%}."
