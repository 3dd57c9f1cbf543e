import numpy as np
import pytest

from stream_app.model.config import build_experiment
from stream_app.stats import segment_window
from stream_app.stats.covariates import Covariate
from stream_app.stats.evidence import Evidence, Scale
from stream_app.stats.segment_learner import learner_for
from tools.studies import segments as study
from tools.studies.population import Population, Trial


def played(*arguments, **settings):
    trial = Trial(*arguments, **settings)
    for _ in trial.play():
        pass
    return trial


@pytest.mark.parametrize("name", study.STRAINS)
def test_all_intervals_and_winners_hold_together(name):
    *_, either, wrong_winner = study.strain(*study.STRAINS[name], runs=100, steps=20)
    assert either <= 0.05
    assert wrong_winner <= 0.05


def test_the_luck_of_which_segments_come_names_no_overall_winner(monkeypatch):
    def named():
        return (played(study.OPPOSITES, 100, 20_000, 20, policy="uniform").learner.race.winner >= 0).mean()

    assert named() <= 0.05
    monkeypatch.setattr(segment_window, "_of_the_population", lambda errors, shares: errors.pair_sums(shares))
    assert named() > 0.3


def test_the_overall_effect_goes_by_shares_of_units_when_the_mix_shifts():
    population = Population.converting(
        [[0.1, 0.2], [0.3, 0.29]], lambda at: [0.95 - 0.9 * at, 0.05 + 0.9 * at]
    )
    learner = played(population, 50, 1_000_000, 10).learner
    estimate, lower, upper = (each[:, 0, 1, 0] for each in learner.effects())
    assert estimate.mean() == pytest.approx(0.045, abs=0.002)
    assert ((lower < 0.045) & (upper > 0.045)).all()
    assert learner.summary().lift[:, 0, 1, 0].mean() == pytest.approx(0.045 / 0.2, abs=0.02)
    weighted = learner.evidence.pair_total[:, 0] / learner.evidence.pair_weight
    assert (weighted[:, 1, 0] - weighted[:, 0, 1]).mean() > 0.055


def test_a_steady_mix_leaves_the_overall_interval_alone_and_segments_sharpen_it():
    population = Population.converting([[0.05, 0.06], [0.9, 0.91]], [0.5, 0.5])
    plain, segmented = (played(population, 20, 100_000, 20, declared=each).learner for each in (False, True))
    assert (segmented.windows[0].mix.tilts().any(axis=(1, 2, 3))).mean() <= 0.1
    widths = [np.median((x.upper - x.lower)[:, 0, 1, 0]) for x in (plain.effects(), segmented.effects())]
    assert widths[1] < 0.75 * widths[0]


def test_personal_traffic_costs_little_where_segments_agree_and_gains_where_they_do_not():
    agreeing, split, _ = study.ROWS.values()
    one, personal = (
        [study.regret(rates, study.SHARES, 12, **settings) for rates in (agreeing, split)]
        for settings in ({"declared": False}, study.PERSONAL)
    )
    assert personal[0] < 1.3 * one[0]
    assert personal[1] < 0.6 * one[1]


def test_a_segment_that_changes_late_gets_its_own_arm():
    def rates(at):
        return np.array([[0.05, 0.07]] * 3 + [[0.05, 0.07] if at < 0.5 else [0.07, 0.03]])

    learner = played(Population.converting(rates, [0.25] * 4), 10, 1_000_000, 40, personalise=True).learner
    assert (learner.allocate().by_segment.argmax(axis=-1) == [1, 1, 1, 0]).all()
    assert (learner.segment_race.winner[:, 3] != 1).all()


@pytest.mark.parametrize("is_external", [False, True])
def test_a_covariates_sums_give_the_errors_of_a_prediction_for_each_unit_within_the_range(is_external):
    rng, evidence, covariate = (
        np.random.default_rng(1),
        Evidence(2, [Scale(0, 10)]),
        Covariate(0, 10, (), segmented=False),
    )
    floors = np.array([0.4, 0.4])

    def sharpened(arm, given, y, inverse, covariate=covariate):
        known, x = np.isfinite(given) * 1.0, np.nan_to_num(given)
        columns = [1 + 0 * x, known, x, x * x, y, known * y, x * y]
        powers = range(3 if is_external else 1)
        moments = np.array([[np.bincount(arm, each * inverse**p, 2) for each in columns] for p in powers])
        tally = evidence.errors_of(floors, moments[0, 0], moments[:1, 4], np.bincount(arm, y * y, 2)[None])
        weight, plain = floors[arm] * inverse if is_external else 1, y / 10 - tally.predicted[0, arm]
        tally.errors[0], tally.squared_errors[0] = (
            np.bincount(arm, (weight * plain) ** p, 2) for p in (1, 2)
        )
        return covariate.sharpen(tally, moments, np.array([[0.0, 0.0], [30, 30]])), weight

    def units(count):
        x = rng.uniform(0, 30, count)
        y, inverse = np.clip(x - 5 + rng.normal(size=count), 0, 10), rng.uniform(1.5, 2.5, count)
        return rng.integers(2, size=count), np.where(rng.random(count) < 0.2, np.nan, x), y, inverse

    first, _ = sharpened(*units(2_000))
    evidence.add(first, first.pair_sums(np.full((2, 2), 0.5)))
    arm, given, y, inverse = units(200)
    fit, each = covariate.save(""), []
    for n in range(len(arm)):
        each.append(sharpened(arm[[n]], given[[n]], y[[n]], inverse[[n]])[0].predicted[0, arm[n]])
        covariate.load("", fit)
    tally, weight = sharpened(arm, given, y, inverse)
    assert 0 <= min(each) < max(each) - 0.3 < max(each) <= 1
    assert (each >= (tally.predicted - tally.below)[0, arm] - 1e-12).all()
    assert (each <= (tally.predicted + tally.above)[0, arm] + 1e-12).all()
    errors = weight * (y / 10 - each)
    np.testing.assert_allclose(tally.errors[0], np.bincount(arm, errors))
    np.testing.assert_allclose(tally.squared_errors[0], np.bincount(arm, errors**2))


def test_half_the_variance_explained_saves_two_fifths_of_the_units():
    population = study.retention()
    plain, sharp = (study.units_to_a_winner(population, 100, **more) for more in ({}, study.COVARIATE))
    assert sharp <= 0.6 * plain


def test_a_ratios_interval_is_within_a_few_times_the_delta_methods():
    population, units = study.shopping(0), 2_000_000
    trial = played(population, 20, units, 10, policy="uniform")
    chances = np.einsum("s,sak->ak", population.mix(0.5), population.chances(0))
    of, per = population.values
    ratios = chances @ of / (chances @ per)
    variances = (chances * (of - ratios[:, None] * per) ** 2).sum(axis=1) / (chances @ per) ** 2 / (units / 3)
    estimate, lower, upper = (each[:, -1, 1, 0] for each in trial.learner.effects())
    error = np.sqrt(variances[:2].sum())
    assert estimate.mean() == pytest.approx(ratios[1] - ratios[0], abs=error)
    assert 3 * error < (upper - lower).mean() / 2 < 6 * error


def test_the_largest_designs_fit_a_record():
    for arms, metrics, segments in ((5, 9, 256), (2, 20, 256), (34, 1, 17), (60, 18, 2), (12, 20, 37)):
        table = {"arms": list(map(str, range(arms))), "metrics": [{"name": f"m{n}"} for n in range(metrics)]}
        table |= {"window": "7d", "segments": {"s": list(range(segments - 1))}, "personalise": True}
        learner, rng = learner_for(build_experiment("e", table)), np.random.default_rng(0)
        for epoch in range(60):
            counts = rng.integers(50, 90, (segments, arms)).astype(float)
            even, sums = np.full_like(counts, 1 / arms), np.repeat(counts[:, None] // 9, metrics, axis=1)
            if epoch < 20 or learner.pace.may_move(epoch * 10**9):
                learner.enter(epoch, even, counts, epoch)
            if epoch < 20:
                learner.close(0, epoch, epoch, even, counts, sums, sums, was_sighted=False)
                learner.advance(epoch)
        assert sum(each.nbytes for each in learner.state().values()) < 7_500_000
