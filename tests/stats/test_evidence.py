import numpy as np
import pytest

from stream_app.errors import ArmstreamError
from stream_app.stats.evidence import Evidence, Scale
from tests.stats.tallies import tally


def test_tallies_give_the_sums_that_the_formulas_give_unit_by_unit():
    rng, evidence = np.random.default_rng(0), Evidence(3, [Scale(-2, 8)])
    seen, (weight, total, variance) = [[], [], []], np.zeros((3, 3, 3))
    for size in (1, 7, 1, 60, 25):
        pi = rng.dirichlet(np.ones(3))
        arms, rewards = rng.choice(3, size, p=pi), rng.uniform(-2, 8, size)
        evidence.fold(*tally(pi, arms, rewards))
        pooled = sum(map(sum, seen)) / (sum(map(len, seen)) + 1)
        m = [(sum(own) + 10 * pooled) / (len(own) + 10) for own in seen]
        for arm, reward in zip(arms, rewards / 10, strict=True):
            seen[arm].append(reward)
            for i, j in np.ndindex(3, 3):
                w = pi[i] * pi[j] / (pi[i] + pi[j])
                z = w * ((arm == i) * (reward - m[i]) / pi[i] - (arm == j) * (reward - m[j]) / pi[j])
                weight[i, j] += w
                total[i, j] += z + w * (m[i] - m[j])
                variance[i, j] += z * z
    pairs = ~np.eye(3, dtype=bool)
    np.testing.assert_allclose(evidence.pair_weight, weight)
    np.testing.assert_allclose((evidence.pair_total - evidence.pair_total.mT)[0], total, atol=1e-12)
    np.testing.assert_allclose(
        (evidence.pair_variance + evidence.pair_variance.mT)[0][pairs], variance[pairs]
    )
    np.testing.assert_allclose(evidence.means()[0], [np.mean(own) for own in seen])
    np.testing.assert_allclose(evidence.variances()[0], [np.var(own, ddof=1) for own in seen])


def test_no_bet_on_one_unit_gains_on_average_whatever_the_history_propensities_and_rewards():
    """The step on which every interval rests, with the expectation taken exactly."""
    rng, cases, arms, low = np.random.default_rng(1), 4000, 3, -0.25
    pi = rng.dirichlet(np.full(arms, 0.5), cases) + 1e-9
    pi /= pi.sum(-1, keepdims=True)
    values = low + np.stack([np.zeros(cases), rng.random(cases), np.ones(cases)], axis=-1)
    chances = rng.dirichlet(np.full(3, 0.3), (cases, arms))
    means = (chances * values[:, None]).sum(-1)
    history = 1000 * np.where(rng.random((cases, 1)) < 0.5, means, low + rng.beta(0.3, 0.3, (cases, arms)))
    bet = rng.uniform(0, 0.999, (cases, 1, 1))
    psi = -np.log1p(-bet) - bet
    effect_wealth = baseline_wealth = 0
    for arm, value in np.ndindex(arms, 3):
        evidence = Evidence(arms, [Scale(low, low + 1)], (cases,))
        evidence.counts += 1000
        evidence.sums += history[:, None]
        counts = np.eye(arms)[np.full(cases, arm)]
        sums = (counts * values[:, value, None])[:, None]
        evidence.fold(pi, counts, sums, sums**2)
        total, variance = evidence.pair_total[:, 0], evidence.pair_variance[:, 0]
        slack, excess = evidence.pair_slack[:, 0], total - evidence.pair_weight * means[..., None]
        chance = (pi[:, arm] * chances[:, arm, value])[:, None, None]
        penalty = (variance + variance.mT - slack) * psi + slack * bet**2 / 2
        effect_wealth += chance * np.exp(bet * (excess - excess.mT) - penalty)
        baseline_wealth += chance * np.exp(bet * np.array([excess, -excess]) - variance * psi)
    pairs = ~np.eye(arms, dtype=bool)
    assert 0.9999 < effect_wealth[:, pairs].max() <= 1 + 1e-12
    assert 0.9999 < baseline_wealth[..., pairs].max() <= 1 + 1e-12


@pytest.mark.parametrize(("low", "high"), [(1, 1), (2, 1), (0, np.inf), (np.nan, 1)])
def test_a_range_that_is_empty_or_unbounded_is_refused(low, high):
    with pytest.raises(ArmstreamError, match="range is"):
        Scale(low, high)
