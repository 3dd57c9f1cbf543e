"""An experiment's public status, computed from its row."""

import math
from itertools import combinations
from typing import Any

import numpy as np

from stream_app.engine.learn.results.checks import warnings_of
from stream_app.engine.learn.results.facts import facts_of
from stream_app.engine.learn.results.verdict import verdict_of
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.status import ArmStatus, Effect, Recent, Regret, SampleRatio, Status
from stream_app.stats.learner import Interval, Summary


def status_of(row: ExperimentRow) -> Status:
    config, facts = row.config, facts_of(row)
    summary, warnings = facts.summary, warnings_of(facts)
    verdict = verdict_of(facts, warnings)
    has_winner = facts.race.winner >= 0 and verdict.kind != "check_data"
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
            so_far={name: _tidy(facts.so_far.sums[m, a], row.total(m, a)) for m, name in enumerate(names)},
            disabled=a in row.disabled,
            disabled_because=(row.disabled[a].why or None) if a in row.disabled else None,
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
        winner=config.arms[row.winner] if has_winner else None,
        winner_epoch=row.winner_epoch if has_winner else None,
        winner_beaten=row.winner_beaten,
        shipped=config.arms[row.shipped_arm] if row.state == "shipped" else None,
        arms=arms,
        effects=_effects(summary, facts.recent, names, config.arms),
        regret=Regret(*(_finite(float(number)) for number in (*summary.regret, summary.even_split_regret))),
        sample_ratio=SampleRatio(float(summary.sample_ratio_p), bool(summary.sample_ratio_mismatch)),
        late_outcomes=row.late,
        outcomes_outside_window=row.outside_window,
        capped_units=dict(zip(names, row.capped, strict=True)),
        first_results_ms=facts.first_results_ms,
        verdict=verdict,
        warnings=warnings,
    )


def _effects(summary: Summary, recent: Interval, metrics: list[str], arms: tuple[str, ...]) -> list[Effect]:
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
        latest = [array[m].tolist() for array in recent]
        for earlier, later in combinations(range(len(arms)), 2):
            figures: list[Any] = [_finite(column[later][earlier]) for column in columns]
            effect = Effect(metric, arms[later], arms[earlier], *figures)
            effect.recent = Recent(*[_finite(column[later][earlier]) for column in latest])
            effects.append(effect)
    return effects


def _tidy(so_far: float, closed: float) -> float:
    """Open sums are floats, whose last digits are noise."""
    return closed if so_far == closed else float(f"{so_far:.12g}")


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None
