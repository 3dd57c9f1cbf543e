import numpy as np
import pytest
from scipy.integrate import quad

from stream_app.stats.boundary import boundary, log_evidence, tabulated_boundary
from tools.studies.page import ROOT
from tools.studies.tuning import tuned_rho

CONFSEQ = ROOT.parent / "shared" / "data" / "confseq" / "ate_data.csv"
LEVELS = [0.25, 0.025, 1e-4, 1e-12]


def integrated_evidence(excess, variance, rho, slack=0.0):
    """The mixture from its definition, by numerical integration over the bet."""

    def psi(bet):
        return -np.log1p(-bet) - bet

    def prior(bet):
        return np.exp(-rho * psi(bet)) / (1 - bet)

    def wealth(bet):
        return np.exp(bet * excess - (variance - slack) * psi(bet) - slack * bet**2 / 2)

    def integral(function):
        return quad(function, 0, 1, points=[0.001, 0.01, 0.1, 0.5], limit=200)[0]

    return integral(lambda bet: prior(bet) * wealth(bet)) / integral(prior)


def test_boundary_matches_confseq_check_value():
    assert boundary(100, 0.05, tuned_rho(100, 0.05), scale=2) == pytest.approx(33.02017, abs=1e-5)


@pytest.mark.skipif(not CONFSEQ.exists(), reason="confseq's reference sequence is not beside the repository")
def test_boundary_reproduces_confseq_treatment_effect_sequence():
    t, y, treated, estimate, upper, lower = np.loadtxt(
        CONFSEQ, delimiter=",", skiprows=1, usecols=range(1, 7)
    ).T

    def running_mean(mask):
        before = np.cumsum(mask) - mask
        return np.where(t > 1, (np.cumsum(y * mask) - y * mask) / np.maximum(before, 1), 0.5)

    treatment, control = running_mean(treated), running_mean(1 - treated)
    errors = np.where(treated, 2 * (y - treatment), -2 * (y - control))
    centre = np.cumsum(errors + treatment - control) / t
    radius = boundary(np.cumsum(errors**2), 0.025, tuned_rho(32, 0.025), scale=4) / t
    np.testing.assert_allclose(centre, estimate, atol=1e-9)
    np.testing.assert_allclose(np.minimum(centre + radius, 1), upper, atol=1e-6)
    np.testing.assert_allclose(np.maximum(centre - radius, -1), lower, atol=1e-6)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("variance", [0, 0.3, 40, 9000, 2e5])
def test_evidence_at_the_boundary_is_one_over_the_level(variance, level):
    bound = boundary(variance, level)
    assert integrated_evidence(bound, variance, 10) * level == pytest.approx(1, rel=1e-5)
    assert log_evidence(bound, variance) == pytest.approx(-np.log(level))


def test_boundary_tends_to_the_normal_mixture_for_huge_variance():
    variance = 1e15
    normal = np.sqrt(variance * (np.log(variance / 10) + 2 * np.log(1 / (2 * 0.01))))
    assert boundary(variance, 0.01) == pytest.approx(normal, rel=0.005)


@pytest.mark.parametrize("level", LEVELS)
def test_table_is_never_below_the_boundary_and_barely_above(level):
    variances = np.r_[0, np.geomspace(1e-6, 1e16, 20_000)]
    ratio = tabulated_boundary(variances, level) / boundary(variances, level)
    assert 1 <= ratio.min() <= ratio.max() <= 1.00021
    assert tabulated_boundary(1e18, level) == np.inf


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("share", [0.3, 1.0])
def test_rebate_lowers_the_boundary_but_never_past_what_the_mixture_allows(level, share):
    for variance in np.geomspace(0.1, 1e5, 25):
        bound = tabulated_boundary(variance, level, slack=np.array(share * variance))
        assert bound < tabulated_boundary(variance, level)
        assert integrated_evidence(bound, variance, 10, share * variance) * level >= 1
