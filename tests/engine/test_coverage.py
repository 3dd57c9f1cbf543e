"""A short run of coverage.py. It catches a gross fault; the long run measures the rate."""

import numpy as np
import pytest

from tools.studies.engine_coverage import CASES, run

RUNS = 15


@pytest.mark.parametrize("name", CASES)
def test_intervals_cover_at_every_epoch_where_naive_ones_do_not(name):
    case = CASES[name]
    results = [run(case, seed) for seed in range(RUNS)]
    assert sum(result.missed for result in results) <= 2 < sum(result.naive_missed for result in results)
    # Covering is easy for an interval that says nothing.
    assert np.median([result.widths for result in results]) < 2 * case.true_means().max()
