"""The order of folding, and the bounds on memory."""

import numpy as np
import pytest

from stream_app.engine.log.rows import ExperimentRow, pack_arrays, pack_row, unpack_arrays
from stream_app.runtime.kafka.topics import MAX_RECORD_BYTES
from stream_app.stats.calendar_learner import CalendarLearner
from stream_app.stats.capacity import MAX_COHORTS
from tools.support.rig import T0, design
from tools.support.visitors import DAY, HOUR

EVEN, TEN = np.array([0.5, 0.5]), np.array([10.0, 10.0])


def learner_of(**settings):
    return CalendarLearner(design(**{"metrics": [{"name": "purchase"}]} | settings))


def reloaded(learner):
    copy = CalendarLearner(learner.config)
    copy.restore(unpack_arrays(pack_arrays(learner.state())))
    return copy


def close(learner, epoch, counts):
    learner.close(0, epoch, T0, EVEN, counts, counts[None] / 2, counts[None] / 2)
    learner.advance(T0)
    return learner.evidence.counts.sum()


def test_no_unit_is_folded_while_one_of_an_earlier_epoch_is_open():
    learner = learner_of()
    for epoch in range(3):
        learner.enter(epoch, EVEN, TEN, T0)
    assert [close(learner, 2, TEN), close(learner, 1, TEN), close(learner, 0, TEN - 1)] == [0, 0, 18]
    assert close(reloaded(learner), 0, np.ones(2)) == 60


def test_what_waits_for_a_shard_is_folded_when_the_experiment_ends():
    learner = learner_of()
    for epoch in range(2):
        learner.enter(epoch, EVEN, TEN, T0)
    assert close(learner, 1, TEN) == 0
    learner.advance(T0, has_ended=True)
    assert learner.evidence.counts.sum() == 20


def drive(learner, steps, step_ms, stalled_epoch=None, reload=False):
    """Propensities move whenever they may. Returns the learner and the most cohorts that it had."""
    rng, epoch, opened, most = np.random.default_rng(0), -1, [], 0
    for step in range(steps):
        now_ms = T0 + step * step_ms
        learner.advance(now_ms)
        if learner.needs_epoch or learner.pace.may_move(now_ms):
            epoch, propensities = epoch + 1, learner.allocate().propensities
            learner.start_epoch(epoch)
        counts = rng.multinomial(100 * len(propensities), propensities).astype(float)
        sums = rng.binomial(counts.astype(int), 0.1, (len(learner.config.metrics), len(counts))).astype(float)
        learner.enter(epoch, propensities, counts, now_ms)
        learner.sight(epoch, sums, sums)
        if epoch != stalled_epoch:
            for index, window in enumerate(learner.windows):
                tally = index, epoch, now_ms, propensities, counts, sums[window.metrics], sums[window.metrics]
                opened.append((now_ms + window.length_ms, tally))
        for _, tally in [each for each in opened if each[0] <= now_ms]:
            learner.close(*tally)
        opened = [each for each in opened if each[0] > now_ms]
        most = max(most, *(len(window.cohorts) for window in learner.windows))
        learner = reloaded(learner) if reload else learner
    return learner, most


@pytest.mark.parametrize(("window", "step_ms"), [("1h", 5_000), ("7d", HOUR // 4), ("366d", DAY // 2)])
def test_cohorts_are_as_few_whatever_the_window(window, step_ms):
    learner, most = drive(learner_of(window=window), 1_000, step_ms)
    assert learner.evidence.counts.sum() > 0
    assert 50 < most < 100


def test_a_stalled_shard_takes_bounded_memory():
    learner, most = drive(learner_of(window="1h"), 900, HOUR, stalled_epoch=1)
    learner.advance(learner.now_ms)
    weeks = 5  # each of which must begin with an epoch
    assert MAX_COHORTS <= most <= MAX_COHORTS + weeks
    assert len(learner.state()["window0.cohorts.waiting"]) <= MAX_COHORTS + weeks


def test_saving_after_every_step_changes_nothing():
    metrics = [{"name": "purchase"}, {"name": "error", "window": "1h", "better": "lower"}]
    kept, saved = (
        drive(learner_of(window="1d", cycle="1d", metrics=metrics), 40, 3 * HOUR, reload=reload)[0].state()
        for reload in (False, True)
    )
    np.testing.assert_equal(saved, kept)


def test_the_largest_design_fits_in_one_record_with_a_stalled_shard():
    metrics = [{"name": f"m{index}", "window": f"{1 + index % 5}h"} for index in range(20)]
    learner = learner_of(arms=[f"a{index}" for index in range(100)], metrics=metrics, cycle="7d")
    learner, _ = drive(learner, 45, HOUR, stalled_epoch=12)
    learner.advance(learner.now_ms)
    row = ExperimentRow(learner.config, 0, [], [], [], [], [], statistics=pack_arrays(learner.state()))
    assert len(pack_row(row)) < 0.9 * MAX_RECORD_BYTES
