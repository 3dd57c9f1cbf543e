"""Carries an experiment's row over to its next design, which may have more arms and metrics."""

from stream_app.engine.learn.arrivals import Arrivals
from stream_app.engine.learn.counting import CurrentRules
from stream_app.engine.learn.history import widen_history
from stream_app.engine.log.rows import ExperimentRow, pack_arrays
from stream_app.model.config import ExperimentConfig
from stream_app.stats.segment_learner import learner_for


def widen(row: ExperimentRow, old: ExperimentConfig, had: CurrentRules, at_ms: int) -> None:
    """The row has its new configuration, and `had` is what counted under the old one."""
    arms, metrics = len(row.config.arms), len(row.config.metrics)
    more_arms, more_metrics = arms - len(old.arms), metrics - len(old.metrics)
    learner, arrivals = learner_for(row.config), Arrivals(arms, metrics)
    learner.grow_from(old, had.learner.state())
    arrivals.grow_from(had.arrivals)
    row.statistics, row.arrivals = pack_arrays(learner.state()), pack_arrays(arrivals.save(""))
    row.arms_joined_ms |= dict.fromkeys(range(len(old.arms), arms), at_ms)
    row.metrics_joined_ms |= dict.fromkeys(range(len(old.metrics), metrics), at_ms)
    row.units_before |= dict.fromkeys(range(len(old.metrics), metrics), row.units)
    row.units_before = {metric: units + [0] * more_arms for metric, units in row.units_before.items()}
    row.units, row.closed, row.tickets = (
        each + [0] * more_arms for each in (row.units, row.closed, row.tickets)
    )
    row.segment_tickets = [own + [0] * more_arms for own in row.segment_tickets]
    row.active, row.capped = row.active + [True] * more_arms, row.capped + [0] * more_metrics
    row.sums, row.remainders = (
        [own + [0] * more_arms for own in each] + [[0] * arms for _ in range(more_metrics)]
        for each in (row.sums, row.remainders)
    )
    widen_history(row)
