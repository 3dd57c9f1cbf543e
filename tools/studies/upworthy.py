"""The same designs on the Upworthy Research Archive's headline tests, with observed rates as the truth."""

import csv
import os
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from stream_app.simulation.verdicts import time_by
from stream_app.simulation.world import World
from tools.studies.baselines import DESIGNS, scores_of
from tools.studies.page import ROOT, table, units_text

FOLDER = Path(os.environ.get("UPWORTHY_DIR", ROOT.parent / "shared" / "data" / "upworthy"))
# The archive's authors report faulty randomisation from 25 June 2013 to 10 January 2014.
FAULTY = (datetime(2013, 6, 25, tzinfo=UTC).timestamp(), datetime(2014, 1, 11, tzinfo=UTC).timestamp())
EPOCHS = 50
REPEATS = 3


def _matrix(name):
    with (FOLDER / name).open(newline="") as file:
        return {test: np.array(cells, dtype=float) for test, *cells in list(csv.reader(file))[1:]}


def sound_tests():
    """Click rates and total impressions of each test outside the faulty period. Ids start with a time."""
    impressions, clicks = _matrix("n_matrix.csv"), _matrix("y_matrix.csv")
    return [
        (clicks[test][shown > 0] / shown[shown > 0], int(shown.sum()))
        for test, shown in impressions.items()
        if not FAULTY[0] <= int(test[:8], 16) < FAULTY[1] and (shown > 0).sum() >= 2
    ]


def _worlds(tests, scale):
    """One world for each number of arms, with a run for each test."""
    rng = np.random.default_rng(0)
    for arms in sorted({len(rates) for rates, _ in tests}):
        rates, sizes = zip(*(test for test in tests * REPEATS if len(test[0]) == arms), strict=True)
        # The archive's arms are sorted by clicks.
        yield World(rng.permuted(np.array(rates), axis=1), np.array(sizes) * scale, EPOCHS)


def section():
    tests, rows = sound_tests(), []
    even = REPEATS * sum(size * (rates.max() - rates.mean()) for rates, size in tests)
    for scale, label in ((1, "Real size"), (20, "20 times the size")):
        for design, settings in DESIGNS.items():
            parts = [scores_of(world, len(world.means), **settings) for world in _worlds(tests, scale)]
            regret, error, missed, named_at, wrong = (
                np.concatenate([getattr(part, name) for part in parts])
                for name in ("regret", "worst_error", "missed", "named_at", "wrong_winner")
            )
            rows.append(
                [
                    label if design == "default" else "",
                    design,
                    f"{regret.mean():,.1f}",
                    f"{round(100 - 100 * regret.sum() / (even * scale))}%",
                    f"{error.mean():.4f}",
                    f"{missed.mean():.1%}",
                    f"{np.isfinite(named_at).mean():.0%}",
                    units_text(time_by(named_at)),
                    f"{wrong.mean():.1%}",
                ]
            )
    headings = ["Size", "Design", "Regret", "Saved", "Error", "Missed", "Named a winner", "Units to a winner"]
    sizes = (
        f"{len(tests):,} tests, with a median of {np.median([size for _, size in tests]):,.0f} impressions."
    )
    return f"{sizes}\n\n{table([*headings, 'Wrong winner'], rows, labels=2)}"
