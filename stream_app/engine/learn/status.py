"""An experiment's public status, computed from its row."""

import math
from itertools import combinations
from typing import Any

import numpy as np
from msgspec.structs import replace

from stream_app.engine.learn.figures import figures_of
from stream_app.engine.learn.results import segments, sentences
from stream_app.engine.learn.results.checks import warnings_of
from stream_app.engine.learn.results.facts import Facts, facts_of
from stream_app.engine.learn.results.verdict import segment_verdict_of, verdict_of
from stream_app.engine.learn.runs import earlier_runs_of, number_of
from stream_app.engine.log import cells
from stream_app.engine.log.rows import ExperimentRow, total_of
from stream_app.model.config import ExperimentConfig
from stream_app.model.status import (
    AppendedMetric,
    ArmStatus,
    DataWarning,
    Effect,
    Recent,
    Regret,
    SampleRatio,
    SegmentStatus,
    Status,
    Verdict,
)
from stream_app.stats.capacity import MAX_ARMS_FOR_ALL_PAIRS

MOST_SEGMENT_PAIRS = 2_000


def status_of(row: ExperimentRow, *, all_pairs: bool = True) -> Status:
    """Without `all_pairs`, its effects are those against the control."""
    config, facts = row.config, facts_of(row)
    summary, warnings = facts.summary, warnings_of(facts)
    verdict = verdict_of(facts, warnings)
    has_winner = facts.race.winner >= 0 and verdict.kind != "check_data"
    totals = [[row.total(m, a) for a in range(len(config.arms))] for m in range(len(config.metrics))]
    arms = _arms(facts, row.units, row.closed, row.propensities(), row.active, totals)
    best = segments.best_arms(facts) if facts.segments else []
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
        effects=_effects(facts, all_pairs),
        regret=Regret(*(_finite(float(number)) for number in (*summary.regret, summary.even_split_regret))),
        sample_ratio=SampleRatio(float(summary.sample_ratio_p), bool(summary.sample_ratio_mismatch)),
        late_outcomes=row.late,
        outcomes_outside_window=row.outside_window,
        capped_units=dict(zip((metric.name for metric in config.metrics), row.capped, strict=True)),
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
        segments=_segments(facts, warnings, verdict, best, all_pairs) if best else [],
        segment_gain=segments.gain_of(facts, best) if best and verdict.kind != "check_data" else None,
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


def has_few_pairs(config: ExperimentConfig) -> bool:
    """Whether a status with the effects of all of them stays small."""
    return len(config.arms) ** 2 * config.segment_count <= max(
        MAX_ARMS_FOR_ALL_PAIRS**2, MOST_SEGMENT_PAIRS * bool(config.segments)
    )


def _arms(
    facts: Facts,
    units: list[int],
    closed: list[int],
    propensities: list[float],
    active: list[bool],
    totals: list[list[float]],
) -> list[ArmStatus]:
    row, summary, names = facts.row, facts.summary, [metric.name for metric in facts.row.config.reported]
    plain = names[: len(totals)]
    return [
        ArmStatus(
            arm=arm,
            units=units[a],
            closed=closed[a],
            propensity=propensities[a],
            active=active[a],
            totals={name: totals[m][a] for m, name in enumerate(plain)},
            means=dict(zip(names, map(_finite, summary.means[:, a]), strict=True)),
            variances=dict(zip(plain, map(_finite, summary.variances[:, a]), strict=False)),
            so_far={
                name: _tidy(float(facts.so_far.sums[m, a]), totals[m][a]) for m, name in enumerate(plain)
            },
            disabled=a in row.disabled,
            disabled_because=(row.disabled[a].why or None) if a in row.disabled else None,
            joined_ms=row.arms_joined_ms.get(a),
        )
        for a, arm in enumerate(row.config.arms)
    ]


def _segments(
    facts: Facts, warnings: list[DataWarning], whole: Verdict, best: list[int], all_pairs: bool
) -> list[SegmentStatus]:
    row, config, found = facts.row, facts.row.config, []
    by_segment = row.segment_propensities() or [row.propensities()] * config.segment_count
    for id_, (own, numbers) in enumerate(zip(facts.segments, row.by_segment(), strict=True)):
        units, closed = numbers[:, cells.ENTERED].tolist(), numbers[:, cells.CLOSED].tolist()
        sums = zip(
            config.metrics,
            numbers[:, cells.SUMS].T.tolist(),
            numbers[:, cells.REMAINDERS].T.tolist(),
            strict=True,
        )
        totals = [[total_of(metric, *each) for each in zip(*by_arm, strict=True)] for metric, *by_arm in sums]
        propensities = by_segment[id_]
        if config.is_external and not config.weights and any(units):
            propensities = [each / sum(units) for each in units]
        shipped = config.arms[row.shipped_arm_for(own.segment)] if row.state == "shipped" else None
        found.append(
            SegmentStatus(
                own.segment,
                _arms(own, units, closed, propensities, own.contest.active.tolist(), totals),
                _effects(own, all_pairs),
                segment_verdict_of(own, warnings, whole),
                config.arms[best[id_]],
                shipped,
            )
        )
    return found


def _effects(facts: Facts, all_pairs: bool) -> list[Effect]:
    summary, recent, arms = facts.summary, facts.recent, facts.row.config.arms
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
    for m, metric in enumerate(facts.row.config.reported):
        columns = [array[m] for array in (*recent, *arrays)]
        if m == 0 and summary.paper_estimate is not None and summary.paper_bound is not None:
            bounds = np.full_like(summary.paper_estimate, summary.paper_bound)  # one for all pairs
            columns += [summary.paper_estimate, bounds]
        by_pair = np.array([column[later, earlier] for column in columns]).T
        known: list[list[Any]] = np.where(
            np.isfinite(by_pair), by_pair.astype(object), np.array(None)
        ).tolist()
        for (versus, arm), figures in zip(pairs, known, strict=True):
            effect = Effect(metric.name, arms[arm], arms[versus], *figures[len(recent) :])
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
