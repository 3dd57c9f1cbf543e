"""Segments, personalised traffic, ratios and covariates: coverage, regret and the units that they save."""

from dataclasses import replace
from itertools import product

import numpy as np
from scipy.stats import binom, gamma, norm

from stream_app.stats.arrays import normalised
from tools.studies.page import table, units_text
from tools.studies.population import Population, Trial

RATES = np.array([0.030, 0.032, 0.034, 0.036, 0.042])
SHARES = np.array([0.35, 0.25, 0.15, 0.1, 0.06, 0.04, 0.03, 0.02])
LEVELS = np.array([1, 0.6, 1.5, 1, 2, 0.8, 1.2, 1])[:, None]
_shuffler = np.random.default_rng(5)
ROWS = {
    "One best arm everywhere": LEVELS * RATES,
    "35% of units prefer another arm": LEVELS * [RATES[::-1] if n in (1, 3) else RATES for n in range(8)],
    "Every segment differs": LEVELS * [_shuffler.permutation(RATES) for _ in range(8)],
}
UNITS, STEPS = 1_000_000, 100
PERSONAL = {"personalise": True}
WEEKS = {"cycle": "7d", "lag": 3}
BASES = np.array([[0.05], [0.1], [0.2], [0.3]])
GAINS = np.array([[0, 0.02, 0.01], [0, 0.02, 0], [0, -0.02, 0], [0, -0.02, 0.02]])


def shifting(at):
    return np.array([0.6, 0.3, 0.07, 0.03]) * (1 - at) + np.array([0.03, 0.07, 0.3, 0.6]) * at


def steady(_):
    return shifting(0.3)


def converting(gains, mix):
    return Population.converting(lambda at: BASES + gains + 0.02 * np.sin(25 * at), mix)


def shopping(drift):
    """Each arm has other numbers of orders, of 10 or 30 each. `drift` moves all arms' order values."""
    orders, dear = np.array([(n, k) for n in range(4) for k in range(n + 1)]).T

    def chances(at):
        ordering = BASES[..., None] * np.array([1, 1.5, 0.7])[:, None]
        of_dear = np.array([0.5, 0.4, 0.5])[:, None] + drift * np.sin(6 * at)
        return binom.pmf(orders, 3, ordering) * binom.pmf(dear, orders, of_dear)

    metrics = [
        {"name": "revenue", "kind": "sum", "range": [0, 90]},
        {"name": "orders", "kind": "sum", "range": [0, 3]},
        {"name": "order_value", "kind": "ratio", "of": "revenue", "per": "orders"},
    ]
    return Population(np.array([10.0 * orders + 20 * dear, orders]), chances, shifting, metrics=metrics)


def predicted(levels, shares, shift):
    """`shift` gives, by the share of the run that has passed, what each level adds to a unit's chance."""

    def chances(at):
        rates = (0.2 + BASES + GAINS)[..., None] + shift(at)
        return np.concatenate([shares * (1 - rates), shares * rates], axis=-1)

    return Population(np.repeat([[0.0, 1.0]], len(levels), axis=1), chances, steady, np.tile(levels, 2))


COVARIATE = {"covariates": {"first": "before"}}
USELESS = predicted(np.arange(5.0), np.full(5, 0.2), lambda at: np.zeros(5))
# It is often missing, has a long tail, and turns its meaning round just as its fit has settled.
HOSTILE = predicted(
    np.array([np.nan, 0, 1, 60]),
    np.array([0.4, 0.3, 0.29, 0.01]),
    lambda at: np.array([0.1, -0.2, 0.2, 0.2]) * np.sign(np.sin(20 * at)),
)
OPPOSITES = Population.converting([[0.999, 0.001], [0.001, 0.999]], [0.5, 0.5])
STRAINS = {
    "Segments differ": (converting(GAINS, steady), {}),
    "The same, personalised": (converting(GAINS, steady), PERSONAL),
    "No effect, and the mix shifts": (converting(0 * GAINS, shifting), PERSONAL),
    "Segments differ, and the mix shifts": (converting(GAINS, shifting), {}),
    "The same, personalised, in weekly cycles": (converting(GAINS, shifting), PERSONAL | WEEKS),
    "Two halves with opposite, near-certain outcomes": (OPPOSITES, {"policy": "uniform"}),
    "A ratio whose denominators differ by arm": (shopping(0), {}),
    "The same, personalised, as order values drift": (shopping(0.3), PERSONAL),
    "A useless covariate": (USELESS, COVARIATE),
    "A hostile covariate, personalised": (HOSTILE, COVARIATE | PERSONAL),
}


def true_effects(trial, scored, units):
    """[..., metric, i, j] of the last metric, over the closed units."""
    means = scored[..., 0, :] / np.maximum(
        scored[..., 1, :] if trial.config.ratios else units[..., None], 1e-9
    )
    return means[..., None] - means[..., None, :]


def strain(population, settings, runs, units=200_000, steps=40):
    """The shares of runs in which, at any look, an interval missed or a winner was wrong."""
    trial, missed = Trial(population, runs, units, steps, **settings), np.zeros((3, runs), bool)
    learner = trial.learner
    for _ in trial.play():
        summary, overall = learner.segment_summary(), learner.effects()
        own = true_effects(trial, trial.scored, trial.closed)
        whole = true_effects(trial, trial.scored.sum(axis=1), trial.closed.sum(axis=1))
        for row, (found, truth) in enumerate([(summary, own), (overall, whole)]):
            lower, upper = found.lower[..., -1, :, :], found.upper[..., -1, :, :]
            missed[row] |= ((truth < lower - 1e-9) | (truth > upper + 1e-9)).reshape(runs, -1).any(axis=1)
        means, winner = trial.scored[:, :, 0], learner.segment_race.winner
        ahead = np.take_along_axis(means, winner[..., None], -1) - np.sort(means, axis=-1)[..., -2:-1]
        missed[2] |= ((winner >= 0) & (ahead[..., 0] < 1e-6)).any(axis=1)
    return [*missed[:2].mean(axis=1), missed[:2].any(axis=0).mean(), missed[2].mean()]


def coverage_section(runs=1_000):
    rows = [[name, *(f"{x:.1%}" for x in strain(*design, runs))] for name, design in STRAINS.items()]
    return table(
        ["Traffic", "Some segment missed", "Overall missed", "Either", "A segment's winner wrong"], rows
    )


def regret(rates, shares, runs, units=UNITS, **settings):
    trial = Trial(Population.converting(rates, shares), runs, units, STEPS, **settings)
    for _ in trial.play():
        pass
    return trial.regret.mean()


def regret_section(runs=1_000):
    rows = []
    for name, rates in ROWS.items():
        one, personal = regret(rates, SHARES, runs, declared=False), regret(rates, SHARES, runs, **PERSONAL)
        each = sum(
            regret(rates[[n]], [1.0], runs, round(UNITS * SHARES[n]), seed=n) for n in range(len(SHARES))
        )
        rows.append([name, *map(units_text, (one, each, personal)), f"{personal / one:.2f}"])
    return table(["Regret", "One policy", "An experiment each", "`personalise`", "Over one policy"], rows)


def one_segment(values, covariate, chances, metric):
    return Population(values[None], lambda _: chances[None], lambda _: [1.0], covariate, [metric])


def retention():
    flag, stays = np.array(list(product([0.0, 1.0], repeat=2))).T
    rates = np.where(flag, 0.795, 0.088) + np.array([[0], [0.01]])
    return one_segment(
        stays, flag, np.where(flag, 0.3, 0.7) * np.where(stays, rates, 1 - rates), {"name": "first"}
    )


def minutes(gain):
    """Two equal bell curves add up, and the first is known."""
    steps = np.linspace(-3, 3, 13)
    before, noise = np.array(list(product(steps, repeat=2))).T
    chances = normalised(norm.pdf(before) * norm.pdf(noise - np.array([[0], [gain]])))
    metric = {"name": "first", "kind": "sum", "range": [0, 120]}
    return one_segment(60 + 10 * (before + noise), before, chances, metric)


def spend():
    """Four fifths of the units spent nothing before, and the rest have a long tail."""
    amounts = np.append(0, gamma.ppf((np.arange(12) + 0.5) / 12, 2, scale=30))
    shares = np.append(0.8, np.full(12, 0.2 / 12))
    before, new = np.array(list(product(range(13), repeat=2))).T
    chances = normalised(shares[before] * shares[new] * np.where(new, [[1], [1.07]], 1))
    metric = {"name": "first", "kind": "sum", "range": [0, 400]}
    return one_segment(amounts[before] + amounts[new], amounts[before], chances, metric)


def units_to_a_winner(population, runs, most=600_000, **settings):
    trial, named = Trial(population, runs, most, 600, tolerance=0, **settings), np.full(runs, np.inf)
    for units in trial.play():
        named = np.where(trial.learner.race.winner >= 0, np.minimum(named, units), named)
        if np.isfinite(named).mean() > 0.5:
            break
    return np.quantile(named, 0.5, method="lower")


def r_squared(population):
    weights = population.chances(0)[0, 0]
    (of_x, both), (_, of_y) = np.cov(population.covariate, population.values[0], aweights=weights)
    return both**2 / of_x / of_y


def covariates_section(runs=1_000):
    rows = []
    cases = {
        "Retention, by a flag": retention(),
        "Minutes, a bell curve": minutes(0.02),
        "The same, with a gain that shows early": minutes(0.05),
        "Spend, mostly 0": spend(),
    }
    useless = replace(minutes(0.02), covariate=np.arange(169.0) % 2)
    for name, population in (cases | {"Minutes, by a useless number": useless}).items():
        plain, sharp = (units_to_a_winner(population, runs, **more) for more in ({}, COVARIATE))
        rows.append(
            [name, f"{r_squared(population):.2f}", *map(units_text, (plain, sharp)), f"{sharp / plain:.0%}"]
        )
    return table(["Metric", "R squared", "Units without", "With the covariate", "Share"], rows)
