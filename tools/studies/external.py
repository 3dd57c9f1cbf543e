"""Coverage when another system draws the arms, and tells only the propensity of the one that it showed."""

from itertools import pairwise

import numpy as np

from stream_app.engine.assign.attribution import Rewards
from stream_app.engine.assign.inverse_sums import InverseSums
from stream_app.engine.hashing import TICKETS
from stream_app.stats.evidence import Evidence, Scale
from stream_app.stats.external import Floors, SplitCheck
from stream_app.stats.pairs import efficient_shares
from stream_app.stats.sample_ratio import MISMATCH_LEVEL
from stream_app.stats.summary import effects
from tools.studies.page import table

EFFECT = 0.02
UNITS, TALLIES = 40_000, 100


def with_last_at(share, arms):
    return np.stack([(1 - share) / (arms - 1)] * (arms - 1) + [share], axis=-1)


def over_time(shares):
    """The last arm's share in each equal part of the run."""

    def draw(arms, time, size, rng, evidence):
        share = shares[int(time * len(shares))] or 1 / arms
        return with_last_at(np.full(size, share), arms), np.full(size, 0.05 + 0.1 * time)

    return draw


def by_unit(share_of):
    """Keen units convert more, and are likelier to get the last arm."""

    def draw(arms, time, size, rng, evidence):
        keenness = rng.random(size)
        return with_last_at(share_of(keenness), arms), 0.02 + 0.16 * keenness

    return draw


def thompson(arms, time, size, rng, evidence):
    wins = evidence.sums[0]
    best = rng.beta(1 + wins, 1 + evidence.counts - wins, (1_000, arms)).argmax(axis=1)
    shares = (np.bincount(best, minlength=arms) + 1) / (1_000 + arms)
    return np.tile(shares, (size, 1)), np.full(size, 0.05 + 0.1 * time)


SYSTEMS = {
    "A steady 20%": over_time([0.2]),
    "A ramp: 1%, 10%, even": over_time([0.01, 0.1, None]),
    "Even, and then cut to 0.1%": over_time([None, 0.001]),
    "By unit, 10% to 90%": by_unit(lambda keenness: 0.1 + 0.8 * keenness),
    "By unit, 0.1% to 50%": by_unit(lambda keenness: 0.001 * 500**keenness),
    "Thompson sampling": thompson,
}


def run(system, arms, seed, units=UNITS):
    """Whether an interval ever missed, and an alarm fired; and the final errors and width."""
    rng, evidence = np.random.default_rng(seed), Evidence(arms, [Scale()])
    floors, check, gains = Floors(arms), SplitCheck(arms), EFFECT * (np.arange(arms) == arms - 1)
    truth, missed, alarmed = gains[:, None] - gains, False, False
    for start, stop in pairwise(np.linspace(0, 1, TALLIES + 1) ** 2):
        size = max(round((stop - start) * units), 1)
        chances, base = system(arms, start, size, rng, evidence)
        arm = (rng.random((size, 1)) > chances.cumsum(axis=1)[:, :-1]).sum(axis=1)
        won = np.flatnonzero(rng.random(size) < base + gains[arm])
        sums = InverseSums(arm, np.rint(chances[np.arange(size), arm] * TICKETS), arms, 1)
        sums.add(Rewards(won, won * 0, won * 0, np.ones(len(won)), won < 0))
        inverse = np.frombuffer(sums.packed(0, arms, [0])).reshape(-1, arms)
        counts, wins = (np.bincount(each, minlength=arms).astype(float) for each in (arm, arm[won]))
        errors = floors.errors_of(evidence, (counts, wins[None], wins[None]), inverse, None)
        evidence.add(errors, errors.pair_sums(efficient_shares(errors.propensities)))
        check.enter(counts, inverse, None)
        estimate, lower, upper = (x[0] for x in effects(evidence, 0.95))
        missed |= bool(((truth < lower) | (truth > upper)).any())
        alarmed |= bool(check.p_value() < MISMATCH_LEVEL)
    plain = evidence.means()[0, -1] - evidence.means()[0, 0]
    return missed, alarmed, estimate[-1, 0] - EFFECT, plain - EFFECT, upper[-1, 0] - lower[-1, 0]


def section(runs=1_000):
    rows = []
    for name, system in SYSTEMS.items():
        for arms in (2, 3):
            missed, alarmed, error, plain, width = np.array(
                [run(system, arms, seed) for seed in range(runs)]
            ).T
            points = [
                f"{100 * error.mean():+.2f}",
                f"{100 * plain.mean():+.2f}",
                f"{100 * np.median(width):.1f}",
            ]
            rows.append([name, arms, f"{missed.mean():.1%}", f"{alarmed.mean():.1%}", *points])
    headings = ["The last arm's share", "Arms", "Missed", "Alarm", "Error", "Of plain means", "Width"]
    return table(headings, rows)
