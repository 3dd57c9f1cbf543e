import numpy as np
import pytest

from stream_app.errors import ArmstreamError
from stream_app.simulation import Bernoulli, Gaussian, Revenue, simulate
from stream_app.simulation.covariate import Flag

# The second arm is 0.1 ahead for 70% of units and 0.15 behind for the rest, so 0.025 ahead in all.
OPPOSED = {"means": [0.2, 0.3], "segments": [(0.3, [0.35, 0.2])], "runs": 40, "epochs": 20}


def test_an_even_split_loses_half_of_each_segments_gap_and_names_each_ones_winner():
    study = simulate(units=40_000, policy="uniform", **OPPOSED)
    assert study.means == pytest.approx((0.245, 0.27))
    assert [(own.share, own.means) for own in study.segments] == [(0.3, (0.35, 0.2)), (0.7, (0.2, 0.3))]
    assert [own.regret for own in study.segments] == pytest.approx([900, 1400], rel=0.01)
    assert (study.regret, study.even_split_regret) == pytest.approx((2300, 2300), rel=0.01)
    for own in study.segments:
        assert (own.winner_rate, own.wrong_winner_rate) == (1, 0)
        assert own.units_to_winner < study.units_to_winner
    assert study.half_width < study.segments[1].half_width < study.segments[0].half_width
    assert max(study.miscoverage, study.segment_miscoverage, study.wrong_winner_rate) <= 0.1


@pytest.mark.parametrize("time", [{}, {"days": 10, "window": "1d", "cycle": "1d", "watched": [0.1, 0.1]}])
def test_personalising_loses_less_than_any_single_arm_where_segments_disagree(time):
    study = simulate(units=40_000, personalise=True, covariate=0.3, drift=0.1, **OPPOSED | time)
    assert study.regret < 0.3 * 0.15 * 40_000
    assert study.regret == pytest.approx(sum(own.regret for own in study.segments))
    assert max(study.miscoverage, study.segment_miscoverage) <= 0.1
    assert all((own.days_to_winner is not None) == bool(time) for own in study.segments)
    np.testing.assert_allclose(study.curves.propensities.sum(axis=-1), 1)


def test_a_low_confidence_shows_as_misses_and_wrong_winners_by_segment():
    study = simulate([0.5, 0.5], 20_000, segments=[(0.5, [0.3, 0.3])], confidence=0.5, runs=200, epochs=20)
    assert 0 < study.segment_miscoverage < 0.5
    assert all(0 < own.wrong_winner_rate == own.winner_rate for own in study.segments)


@pytest.mark.parametrize(
    ("rewards", "means"), [(Bernoulli(), [0.05, 0.07]), (Gaussian(3), [-1, 2]), (Revenue(), [1.5, 1.8])]
)
def test_a_flag_has_its_r_squared_in_each_arm_and_leaves_the_rewards_as_they_were(rewards, means):
    rng, means, ones = np.random.default_rng(0), np.array(means), np.ones((400_000, 2), int)
    values, _, flags, _ = Flag.fitted(rewards, 0.3, means[None]).draw(rng, ones, means)
    assert [np.corrcoef(*pair)[0, 1] ** 2 for pair in zip(values.T, flags.T, strict=True)] == pytest.approx(
        [0.3, 0.3], abs=0.02
    )
    assert values.mean(axis=0) == pytest.approx(means, rel=0.04)
    assert values.std(axis=0) == pytest.approx(rewards.draw(rng, ones, means)[0].std(axis=0), rel=0.05)
    assert flags[:, 0].mean() == pytest.approx(flags[:, 1].mean(), abs=0.004)


def test_a_covariate_narrows_intervals_by_the_variance_that_it_explains():
    plain, sharp = (
        simulate([0.3, 0.32], 200_000, policy="uniform", covariate=each, runs=20, epochs=40)
        for each in (0, 0.5)
    )
    assert (sharp.half_width / plain.half_width) ** 2 == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"personalise": True}, "personalise needs segments"),
        ({"segments": [(0.5, [0.1])]}, "a segment has 1 values"),
        ({"segments": [(0.5, [0.1, 1.2])]}, "means run from 0.1 to 1.2"),
        ({"segments": [(0, [0.1, 0.2])]}, "share is 0"),
        ({"segments": [(0.3, [0.1, 0.2]), (0.7, [0.1, 0.2])]}, "shares add up to 1"),
        ({"segments": [(0.001, [0.1, 0.2])] * 256}, "is 257"),
        ({"segments": [(0.001, [0.1] * 20)] * 99, "means": [0.1] * 20}, "the limit is 46"),
        ({"segments": [(0.5, [0.1, 0.2])], "personalise": True, "policy": "ucb"}, "the default policy"),
        ({"segments": [(0.5, [0.1, 0.2])], "days": 9, "weekend": [0.1, 0.1]}, "cannot go with"),
        ({"covariate": -0.1}, "covariate, an R squared, is -0.1"),
        ({"covariate": 0.7}, "below 0.667"),
        ({"covariate": 0.1, "means": [0, 0.1]}, "below 0$"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ArmstreamError, match=message):
        simulate(**{"means": [0.1, 0.2], "units": 1000, "runs": 2} | settings)
