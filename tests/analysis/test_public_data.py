"""Known values from the Open Bandit Dataset, the Upworthy Research Archive and confseq."""

import csv
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

from stream_app.analysis import analyze
from stream_app.stats.boundary import boundary
from stream_app.stats.offline.ordered import predict
from stream_app.stats.offline.ratio_checks import check_split
from stream_app.stats.offline.sums import Rows
from tools.studies.tuning import tuned_rho

DATA = Path(__file__).parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not in ../shared/data")


def open_bandit(name):
    result = analyze(DATA / "obd" / name, arm="item_id", reward="click", propensity="propensity_score")
    assert (result.units, len(result.arms), len(result.effects)) == (10_000, 34, 561)
    assert not result.sample_ratio.mismatch
    return result


def upworthy(name):
    with (DATA / "upworthy" / name).open() as file:
        return {row[0]: np.array(row[1:], dtype=float) for row in list(csv.reader(file))[1:]}


def in_faulty_period(test_id):
    created = datetime.fromtimestamp(int(test_id[:8], 16), UTC).date().isoformat()
    return "2013-06-25" <= created <= "2014-01-10"


def test_open_bandit_thompson_log():
    weighting = open_bandit("bts_men.csv").weighting
    assert weighting.least_propensity == pytest.approx(0.000165)
    assert round(weighting.uniform_policy_value, 5) == 0.00301
    assert round(weighting.effective_sample_size) == 656
    plain = analyze(DATA / "obd" / "bts_men.csv", arm="item_id", reward="click", split="even")
    assert sum(arm.units * arm.mean for arm in plain.arms) == pytest.approx(69)
    assert plain.sample_ratio.mismatch


def test_open_bandit_uniform_log_is_read_as_a_known_split():
    result = open_bandit("random_men.csv")
    assert result.design == "known-split"
    assert result.weighting.uniform_policy_value * result.units == pytest.approx(46)


def test_upworthy_faulty_period_fails_the_ratio_check():
    flags = {True: [], False: []}
    for test_id, padded in upworthy("n_matrix.csv").items():
        counts = padded[padded > 0]
        flags[in_faulty_period(test_id)].append(
            check_split(counts, np.full(len(counts), 1 / len(counts))).mismatch
        )
    assert [(sum(flags[inside]), len(flags[inside])) for inside in (True, False)] == [(734, 1049), (19, 3824)]


def test_upworthy_click_rate_from_totals(study):
    units, clicks = (np.array(list(upworthy(name).values())) for name in ("n_matrix.csv", "y_matrix.csv"))
    columns = {"arm": np.indices(units.shape)[1].ravel(), "reward": clicks.ravel(), "count": units.ravel()}
    result = study(columns, totals=True, reward_range=(0, 1))
    assert round(sum(arm.units * arm.mean for arm in result.arms) / result.units, 4) == 0.0152


def test_confseq_estimate_with_an_interval_inside_its_own():
    path, columns = DATA / "confseq" / "ate_data.csv", {"arm": "treatment", "reward": "y"}
    (ordered,) = analyze(path, **columns, split="even", order="t").effects
    (default,) = analyze(path, **columns).effects
    assert round(ordered.estimate, 6) == 0.174591
    for effect in (ordered, default):
        assert 0.055794 < effect.lower < 0.174591 < effect.upper < 0.293388


def test_confseq_interval_follows_from_the_same_sums_at_its_settings():
    order, reward, arm = np.loadtxt(
        DATA / "confseq" / "ate_data.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3), unpack=True
    )
    rows = Rows(2, arm.astype(int), reward, np.ones(1000))
    ((units, means, errors),) = predict(rows, order, np.full(2, 0.5), 0, [0.5])
    radius = boundary(errors.sum() / 0.5**2, 0.025, tuned_rho(32, 0.025), scale=4) / units
    assert means[1] - means[0] + np.array([-radius, radius]) == pytest.approx([0.055794, 0.293388], abs=1e-6)
