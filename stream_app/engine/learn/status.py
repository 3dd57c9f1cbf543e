"""An experiment's public status, computed from its row."""

import math
from itertools import combinations
from typing import Any

import numpy as np
from msgspec.structs import replace

from stream_app.engine.learn.figures import figures_of
from stream_app.engine.learn.results import sentences
from stream_app.engine.learn.results.checks import warnings_of
from stream_app.engine.learn.results.facts import facts_of
from stream_app.engine.learn.results.verdict import verdict_of
from stream_app.engine.learn.runs import earlier_runs_of, number_of
from stream_app.engine.log.rows import ExperimentRow
from stream_app.model.status import AppendedMetric, ArmStatus, Effect, Recent, Regret, SampleRatio, Status
from stream_app.stats.learner import Interval, Summary


def status_of(row: ExperimentRow, *, all_pairs: bool = True) -> Status:
    """Without `all_pairs`, its effects are those against the control."""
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
            so_far={},
            disabled=a in row.disabled,
            disabled_because=(row.disabled[a].why or None) if a in row.disabled else None,
            joined_ms=row.arms_joined_ms.get(a),
        )
        for a, arm in enumerate(config.arms)
    ]
    status = Status(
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
        effects=_effects(summary, facts.recent, names, config.arms, all_pairs),
        regret=Regret(*(_finite(float(number)) for number in (*summary.regret, summary.even_split_regret))),
        sample_ratio=SampleRatio(float(summary.sample_ratio_p), bool(summary.sample_ratio_mismatch)),
        late_outcomes=row.late,
        outcomes_outside_window=row.outside_window,
        capped_units=dict(zip(names, row.capped, strict=True)),
        units_in_two_arms=row.crossed,
        first_results_ms=facts.first_results_ms,
        verdict=verdict,
        warnings=warnings,
        description=config.description,
        traffic=config.traffic,
        shipping=config.arms[row.shipped_arm] if row.state == "shipping" else None,
        run=number_of(config),
        started_ms=row.created_ms,
        earlier_runs=earlier_runs_of(row),
    )
    return with_latest_figures(status, row)


def with_latest_figures(status: Status, row: ExperimentRow) -> Status:
    """Units, outcomes so far and the epoch, which may be later than what the status has judged."""
    figures = figures_of(row)
    arms = [
        replace(
            arm,
            units=units,
            propensity=propensity,
            so_far={
                name: _tidy(each, closed)
                for (name, closed), each in zip(arm.totals.items(), so_far, strict=True)
            },
        )
        for arm, units, propensity, *so_far in zip(
            status.arms, figures.units, row.propensities(), *figures.so_far, strict=True
        )
    ]
    verdict = status.verdict
    if verdict.kind == "waiting":
        counts = sentences.entered(status.units), sentences.entered(sum(figures.units))
        details = [each.replace(*counts) for each in verdict.details]
        verdict = replace(verdict, text=verdict.text.replace(*counts), details=details)
    appended = [
        AppendedMetric(
            row.config.metrics[metric].name,
            joined_ms,
            {arm.arm: arm.units - before for arm, before in zip(arms, row.units_before[metric], strict=True)},
        )
        for metric, joined_ms in sorted(row.metrics_joined_ms.items())
    ]
    return replace(
        status,
        epoch=row.epoch,
        units=sum(figures.units),
        arms=arms,
        verdict=verdict,
        appended_metrics=appended,
    )


def _effects(
    summary: Summary, recent: Interval, metrics: list[str], arms: tuple[str, ...], all_pairs: bool
) -> list[Effect]:
    arrays = (
        summary.estimate,
        summary.lower,
        summary.upper,
        summary.lift,
        summary.lift_lower,
        summary.lift_upper,
    )
    pairs = [pair for pair in combinations(range(len(arms)), 2) if all_pairs or pair[0] == 0]
    earlier, later = np.array(pairs).T
    effects = []
    for m, metric in enumerate(metrics):
        columns = [array[m] for array in (*recent, *arrays)]
        if m == 0 and summary.paper_estimate is not None and summary.paper_bound is not None:
            bounds = np.full_like(summary.paper_estimate, summary.paper_bound)  # one for all pairs
            columns += [summary.paper_estimate, bounds]
        by_pair = np.array([column[later, earlier] for column in columns]).T
        known: list[list[Any]] = np.where(
            np.isfinite(by_pair), by_pair.astype(object), np.array(None)
        ).tolist()
        for (versus, arm), figures in zip(pairs, known, strict=True):
            effect = Effect(metric, arms[arm], arms[versus], *figures[len(recent) :])
            effect.recent = Recent(*figures[: len(recent)])
            effects.append(effect)
    return effects


def _tidy(so_far: float, closed: float) -> float:
    """Open sums are floats, whose last digits are noise."""
    if math.isclose(so_far, closed, rel_tol=1e-15):
        return closed
    return float(so_far if isinstance(so_far, int) else f"{so_far:.12g}")


def _finite(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None
