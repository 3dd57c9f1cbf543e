import numpy as np
import pytest

from stream_app.simulation import Bernoulli, Gaussian, Revenue


@pytest.mark.parametrize(("rewards", "mean"), [(Bernoulli(), 0.3), (Gaussian(2.0), -1.5), (Revenue(), 12.0)])
def test_a_drawn_tally_is_distributed_like_the_sum_of_single_units(rewards, mean):
    rng, runs = np.random.default_rng(0), 100_000
    singles, single_squares = rewards.draw(rng, np.ones((runs, 5), dtype=int), np.array(mean))
    sums, squares = rewards.draw(rng, np.full(runs, 5), np.array(mean))
    scale = rewards.scale(mean, mean)
    assert scale.low <= singles.min() < singles.max() <= scale.high
    np.testing.assert_allclose(single_squares, singles**2)
    assert sums.mean() / 5 == pytest.approx(mean, rel=0.015)
    assert sums.std() == pytest.approx(singles.sum(-1).std(), rel=0.03)
    assert squares.mean() == pytest.approx(single_squares.sum(-1).mean(), rel=0.05)
    assert squares.std() == pytest.approx(single_squares.sum(-1).std(), rel=0.08)
    np.testing.assert_array_equal(rewards.draw(rng, np.zeros(3, dtype=int), np.array(mean)), 0)
