"""An experiment's public status, computed from its row."""

import math
from itertools import combinations

import numpy as np

from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.status import ArmStatus, Effect, Regret, SampleRatio, Status, Verdict
from stream_app.stats.learner import Summary


def status_of(row: ExperimentRow) -> Status:
    config, summary = row.config, row.learner().summary()
    names = [metric.name for metric in config.metrics]
    propensities = row.propensities()
    arms = [
        ArmStatus(
            arm=arm,
            units=row.units[a],
            closed=row.closed[a],
            propensity=propensities[a],
            active=row.active[a],
            totals={name: row.total(m, a) for m, name in enumerate(names)},
            means=dict(zip(names, map(_finite, summary.means[:, a]), strict=True)),
            variances=dict(zip(names, map(_finite, summary.variances[:, a]), strict=True)),
            so_far={name: row.total(m, a) for m, name in enumerate(names)},
            disabled=False,
            disabled_because=None,
        )
        for a, arm in enumerate(config.arms)
    ]
    return Status(
        experiment=config.name,
        state=row.state,
        policy=config.policy,
        confidence=config.confidence,
        epoch=row.epoch,
        units=sum(row.units),
        closed=sum(row.closed),
        winner=config.arms[row.winner] if row.winner >= 0 else None,
        winner_epoch=row.winner_epoch,
        winner_beaten=row.winner_beaten,
        shipped=config.arms[row.shipped_arm] if row.state == "shipped" else None,
        arms=arms,
        effects=_effects(summary, names, config.arms),
        regret=Regret(*(_finite(float(number)) for number in (*summary.regret, summary.even_split_regret))),
        sample_ratio=SampleRatio(float(summary.sample_ratio_p), bool(summary.sample_ratio_mismatch)),
        late_outcomes=row.late,
        outcomes_outside_window=row.outside_window,
        capped_units=dict(zip(names, row.capped, strict=True)),
        first_results_ms=None,
        verdict=Verdict("racing", None, "No winner yet.", "No winner yet", [], "Keep it running."),
        warnings=[],
    )


def _effects(summary: Summary, metrics: list[str], arms: tuple[str, ...]) -> list[Effect]:
    arrays = (
        summary.estimate,
        summary.lower,
        summary.upper,
        summary.lift,
        summary.lift_lower,
        summary.lift_upper,
    )
    effects = []
    for m, metric in enumerate(metrics):
        columns = [array[m].tolist() for array in arrays]
        if m == 0 and summary.paper_estimate is not None and summary.paper_bound is not None:
            bounds = np.full_like(summary.paper_estimate, summary.paper_bound)  # one for all pairs
            columns += [summary.paper_estimate.tolist(), bounds.tolist()]
        effects += [
            Effect(
                metric, arms[later], arms[earlier], *[_finite(column[later][earlier]) for column in columns]
            )
            for earlier, later in combinations(range(len(arms)), 2)
        ]
    return effects


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None
