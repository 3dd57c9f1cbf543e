"""How far a fresh winner's lead is overstated, in the verdict and in the table of effects."""

import numpy as np

from stream_app.simulation.calendar import Calendar
from stream_app.simulation.driver import LiveDriver
from stream_app.simulation.loop import play
from tools.studies.page import table
from tools.studies.scenarios import FIVE, TWO

RUNS = 2000

# At thin traffic a winner takes several cycles, so that being named says more about luck.
CASES = [
    (".05 .06", TWO, Calendar(20_000, 14)),
    (".05 .06", TWO, Calendar(2_000, 56)),
    (".05 .06", TWO, Calendar(20_000, 7, cycle="none")),
    ("Five arms", FIVE, Calendar(50_000, 14)),
    ("Five arms", FIVE, Calendar(5_000, 56)),
    ("Five arms", FIVE, Calendar(50_000, 7, cycle="none")),
    (".05 .055", [0.05, 0.055], Calendar(20_000, 5, cycle="none")),
    (".05 .0525", [0.05, 0.0525], Calendar(20_000, 5, cycle="none")),
]


def at_naming(means, calendar, runs):
    """The last arm's lead over the control at the look that named it, in the runs that did.

    Returns the excess over the truth, as a share of it, of the verdict's lead and of the effect's estimate,
    and whether its interval against the runner-up held zero.
    """
    world, best = calendar.world(np.array(means)), len(means) - 1
    driver, found = LiveDriver(world, runs), np.full((3, runs), np.nan)
    learner = driver.learner
    for step in play(world, driver, np.random.default_rng(0)):
        fresh = np.isnan(found[0]) & (step.standing.winner == best)
        if fresh.any():
            lead, effects = learner.race.lead_of(step.standing.winner)[0], learner.effects()
            now = np.array([lead[:, 0], effects.estimate[:, 0, best, 0], effects.lower[:, 0, best, -2]])
            found[:, fresh] = now[:, fresh]
        if not np.isnan(found).any():
            break
    lead, estimate, lower = found[:, ~np.isnan(found[0])]
    truth = means[-1] - means[0]
    return lead / truth - 1, estimate / truth - 1, lower <= 0


def section():
    rows = []
    for name, means, calendar in CASES:
        *excesses, holds_zero = at_naming(means, calendar, RUNS)
        size = f"{calendar.units_per_day / 1000:g}k; {calendar.days:g}"
        biases = [f"{x.mean():+.0%} ± {100 * x.std() / len(x) ** 0.5:.1f}" for x in excesses]
        named = f"{len(holds_zero) / RUNS:.0%}"
        rows.append([f"{name} ({size})", calendar.cycle or "7d", named, *biases, f"{holds_zero.mean():.0%}"])
    headings = ["Means (units a day; days)", "Cycle", "Named", "The verdict's lead", "The effect's estimate"]
    return table([*headings, "Interval holds zero"], rows, labels=2)
