"""Vowpal Wabbit's contextual bandit on the traffic of the `personalise` table: `pip install vowpalwabbit`."""

from importlib.util import find_spec

import numpy as np

from tools.studies.page import table, units_text
from tools.studies.segments import PERSONAL, ROWS, SHARES, STEPS, UNITS, regret

# Each arm has a weight of its own and one with each segment, so it can borrow too.
_MODEL = "--cb_explore_adf -q SA --quiet"
SETTINGS = {
    "its defaults (5% at random)": "",
    "SquareCB, tuned": "--squarecb --gamma_scale 10 -l 0.005",
}


def play(settings, rates, seed, units=UNITS):
    """It learns from every unit, and its propensities change as often as armstream's do."""
    from vowpalwabbit import Workspace

    model, rng, lost = Workspace(f"{_MODEL} {settings}"), np.random.default_rng(seed), 0.0
    segments, arms = rates.shape

    def lines(segment, shown=None, label=""):
        return [f"shared |S s{segment}", *(f"{label * (arm == shown)} |A a{arm}" for arm in range(arms))]

    for _ in range(STEPS):
        chances = np.array([model.predict(lines(segment)) for segment in range(segments)], float)
        chances /= chances.sum(axis=1, keepdims=True)
        shares = SHARES[:, None, None] * chances[..., None] * np.stack([1 - rates, rates], axis=-1)
        kinds = rng.choice(shares.size, units // STEPS, p=shares.ravel())
        parsed = {}
        for kind in np.unique(kinds).tolist():
            segment, arm, reward = map(int, np.unravel_index(kind, shares.shape))
            parsed[kind] = model.parse(lines(segment, arm, f"0:{-reward}:{chances[segment, arm]:.9f}"))
        for kind in kinds.tolist():
            model.learn(parsed[kind])
        for examples in parsed.values():
            model.finish_example(examples)
        lost += (rates.max(axis=1, keepdims=True) - rates).ravel()[kinds // 2].sum()
    model.finish()
    return lost


def section(runs=8):
    if not find_spec("vowpalwabbit"):
        raise SystemExit(__doc__)
    rows = []
    for name, rates in ROWS.items():
        each = ([play(settings, rates, seed) for seed in range(runs)] for settings in SETTINGS.values())
        cells = (f"{np.mean(own):,.0f} ± {np.std(own, ddof=1) / runs**0.5:,.0f}" for own in each)
        rows.append([name, units_text(regret(rates, SHARES, 100, **PERSONAL)), *cells])
    return table(["Regret", "`personalise`", *(f"Vowpal Wabbit, {name}" for name in SETTINGS)], rows)
