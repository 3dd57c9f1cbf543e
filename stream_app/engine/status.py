"""An experiment's public status, computed from its standing."""

import math
from itertools import combinations

import msgspec
import numpy as np

from stream_app.engine.hashing import TICKETS
from stream_app.engine.records import FINAL_STATES, State
from stream_app.engine.standing import Standing
from stream_app.stats.learner import Summary


class ArmStatus(msgspec.Struct):
    arm: str
    units: int
    closed: int
    propensity: float
    active: bool
    # By metric, over closed units. Drift biases differences of plain means: compare arms by `effects`.
    totals: dict[str, float]
    means: dict[str, float | None]
    variances: dict[str, float | None]


class Effect(msgspec.Struct, omit_defaults=True):
    """`arm` minus `versus`. `lift` is that over the mean of `versus`. Null is not known, or unbounded."""

    metric: str
    arm: str
    versus: str
    estimate: float | None
    lower: float | None
    upper: float | None
    lift: float | None
    lift_lower: float | None
    lift_upper: float | None
    paper_estimate: float | None = None
    paper_bound: float | None = None


class Regret(msgspec.Struct):
    estimate: float | None
    lower: float | None
    upper: float | None
    even_split: float | None  # what an even split of the same units would have lost


class SampleRatio(msgspec.Struct):
    p_value: float
    mismatch: bool


class Status(msgspec.Struct):
    experiment: str
    state: State
    policy: str
    confidence: float
    epoch: int
    units: int
    closed: int
    winner: str | None
    winner_epoch: int | None
    winner_beaten: bool
    shipped: str | None
    arms: list[ArmStatus]
    effects: list[Effect]
    regret: Regret
    sample_ratio: SampleRatio
    late_outcomes: int
    outcomes_outside_window: int
    capped_units: dict[str, int]


def status_of(standing: Standing) -> Status:
    config, summary = standing.config, standing.learner().summary()
    names = [metric.name for metric in config.metrics]
    final = standing.state in FINAL_STATES
    arms = [
        ArmStatus(
            arm=arm,
            units=standing.units[a],
            closed=standing.closed[a],
            propensity=float(a == standing.shipped_arm) if final else standing.tickets[a] / TICKETS,
            active=standing.active[a],
            totals={name: standing.total(m, a) for m, name in enumerate(names)},
            means=dict(zip(names, map(_finite, summary.means[:, a]), strict=True)),
            variances=dict(zip(names, map(_finite, summary.variances[:, a]), strict=True)),
        )
        for a, arm in enumerate(config.arms)
    ]
    return Status(
        experiment=config.name,
        state=standing.state,
        policy=config.policy,
        confidence=config.confidence,
        epoch=standing.epoch,
        units=sum(standing.units),
        closed=sum(standing.closed),
        winner=config.arms[standing.winner] if standing.winner >= 0 else None,
        winner_epoch=standing.winner_epoch,
        winner_beaten=standing.winner_beaten,
        shipped=config.arms[standing.shipped_arm] if standing.state == "shipped" else None,
        arms=arms,
        effects=_effects(summary, names, config.arms),
        regret=Regret(*(_finite(float(number)) for number in (*summary.regret, summary.even_split_regret))),
        sample_ratio=SampleRatio(float(summary.sample_ratio_p), bool(summary.sample_ratio_mismatch)),
        late_outcomes=standing.late,
        outcomes_outside_window=standing.outside_window,
        capped_units=dict(zip(names, standing.capped, strict=True)),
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
