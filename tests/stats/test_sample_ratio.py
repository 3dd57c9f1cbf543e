import numpy as np
import pytest

from stream_app.stats.learner import Learner, Scale
from stream_app.stats.sample_ratio import sample_ratio_p


@pytest.mark.parametrize("units", [1, 1000])
def test_p_value_watched_throughout_rarely_falls_below_its_level(units):
    rng, sums, least = np.random.default_rng(0), np.zeros((3, 1000, 3)), np.ones(1000)
    for _ in range(200):
        pi = rng.dirichlet([0.3, 1, 5], 1000)
        sums += rng.multinomial(units, pi), units * pi, units * pi * (1 - pi)
        least = np.minimum(least, sample_ratio_p(*sums))
    assert (least < 0.05).mean() <= 0.05
    assert 0 < (least < 0.5).mean() <= 0.5


@pytest.mark.parametrize(
    ("counts", "mismatch"),
    [([49_600, 49_350, 1050], False), ([48_300, 50_700, 1000], True), ([50_000, 50_000, 0], True)],
)
def test_lost_units_are_flagged_even_when_an_arm_has_none(counts, mismatch):
    learner = Learner(3, [Scale()])
    learner.fold(np.array([0.495, 0.495, 0.01]), np.array(counts, float), np.zeros((1, 3)), np.zeros((1, 3)))
    assert learner.summary().sample_ratio_mismatch == mismatch
