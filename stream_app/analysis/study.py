"""`analyze`: checks the settings, reads the log, fits it and reports."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np

from stream_app.analysis.effects import arm_results, pair_effects
from stream_app.analysis.reading.file_columns import tidy
from stream_app.analysis.reading.numbers import DecimalMark
from stream_app.analysis.reading.observations import (
    LEAST_PROPENSITY,
    Observations,
    Reading,
    read_observations,
)
from stream_app.analysis.result import Analysis, Weighting
from stream_app.errors import ArmstreamError
from stream_app.model.config import MAX_VALUE, check_range
from stream_app.stats.arrays import Floats, normalised
from stream_app.stats.evidence import Scale
from stream_app.stats.offline.designs import fit_propensities, fit_split
from stream_app.stats.offline.ladders import covering_range
from stream_app.stats.offline.sums import Rows

Split = Mapping[str, float] | Literal["even"]


def analyze(
    path: str | os.PathLike[str],
    *,
    arm: str,
    reward: str,
    propensity: str | None = None,
    unit: str | None = None,
    independent_rows: bool = False,
    control: str | None = None,
    split: Split | None = None,
    reward_range: tuple[float, float] | None = None,
    confidence: float = 0.95,
    count: str | None = None,
    totals: bool = False,
    order: str | None = None,
    min_propensity: float | None = None,
    missing_reward: float | None = None,
    decimal: DecimalMark | None = None,
    encoding: str = "utf-8",
) -> Analysis:
    """Every pair's effect in a CSV, JSON Lines or Parquet log. All intervals hold together at `confidence`.

    `arm`, `reward`, `propensity`, `unit`, `count` and `order` name columns. The parameters are the options
    of `armstream analyze`, which docs/analyze.md describes. Bad input raises `ArmstreamError`.
    """
    shares = _shares(split)
    reading = Reading(
        arm=arm,
        reward=reward,
        propensity=propensity,
        count=count,
        order=order,
        unit=unit,
        independent_rows=independent_rows,
        totals=totals,
        has_split=split is not None,
        declared_arms=list(shares),
        control=control,
        reward_range=reward_range,
        min_propensity=min_propensity,
        missing_reward=missing_reward,
        decimal=decimal,
        encoding=encoding,
    )
    _check_settings(reading, split, confidence)
    observed = read_observations(Path(path), reading)
    notes = list(observed.notes)
    scale, share = _scale(observed, reward_range, notes)
    held = np.clip(observed.reward, scale.low, scale.high)
    capped = int(observed.count[held != observed.reward].sum())
    if capped:
        notes.append(f"Units whose reward was capped to the range: {capped:,}.")
    rows = Rows(len(observed.arms), observed.arm, (held - scale.low) / scale.span, observed.count)
    budget = (1 - confidence) * share
    if observed.propensity is None:
        known = None if split is None else normalised(np.array([shares.get(a, 1.0) for a in observed.arms]))
        fit = fit_split(rows, known, observed.order, budget, zero=min(max(-scale.low / scale.span, 0), 1))
    elif min_propensity is not None and min_propensity * rows.arms > 1 + 1e-9:
        raise ArmstreamError(f"--min-propensity is {min_propensity}; {rows.arms} arms cannot all have that")
    else:
        fit = fit_propensities(rows, observed.propensity, min_propensity, budget)
    return Analysis(
        design=fit.design,
        confidence=confidence,
        units=int(observed.count.sum()),
        reward_range=(scale.low, scale.high),
        capped_units=capped,
        arms=arm_results(observed.arms, rows.by_arm(observed.count), fit, scale),
        effects=pair_effects(reward, observed.arms, rows.by_arm(observed.count * held), fit, scale),
        sample_ratio=fit.check,
        weighting=None if observed.propensity is None else _weighting(observed, observed.propensity, held),
        notes=[fit.note, *([] if unit else ["Assumes that no unit is counted twice."]), *notes],
    )


def _shares(split: Split | None) -> dict[str, float]:
    if split is None or split == "even":
        return {}
    if isinstance(split, str) or len(shares := {tidy(a): s for a, s in split.items()}) < max(len(split), 2):
        raise ArmstreamError(f"--split is {split!r}; it must be 'even' or name two or more arms, once each")
    for arm, share in shares.items():
        check_range(f"--split's share for {arm!r}", share, 1e-12, 1e12)
    return shares


def _check_settings(reading: Reading, split: Split | None, confidence: float) -> None:
    check_range("--confidence", confidence, 0.5, 0.999999)
    if reading.reward_range is not None:
        low, high = reading.reward_range
        check_range("--range's low end", low, -MAX_VALUE, MAX_VALUE)
        check_range("--range's high end", high, math.nextafter(low, math.inf), MAX_VALUE)
    if reading.min_propensity is not None:
        check_range("--min-propensity", reading.min_propensity, LEAST_PROPENSITY, 0.5)
    if reading.missing_reward is not None:
        check_range("--missing-reward", reading.missing_reward, -MAX_VALUE, MAX_VALUE)
    if reading.decimal not in (None, "point", "comma"):
        raise ArmstreamError(f"--decimal is {reading.decimal!r}; it must be point or comma")
    if reading.propensity is not None and split is not None:
        raise ArmstreamError("give --split or --propensity, not both: each says how arms were assigned")
    if reading.min_propensity is not None and reading.propensity is None:
        raise ArmstreamError("--min-propensity needs --propensity")
    if reading.order is not None and split is None and reading.unit is None:
        raise ArmstreamError("--order needs --split or --unit; otherwise the rows' order makes no difference")
    if reading.unit is not None and (reading.count is not None or reading.independent_rows):
        raise ArmstreamError("--unit cannot go with --count or --independent-rows: each says what a row is")
    if reading.totals and (reading.count is None or reading.reward_range is None):
        raise ArmstreamError("--totals needs --count, and one unit's --range: for clicks, --range 0,1")


def _scale(
    observed: Observations, given: tuple[float, float] | None, notes: list[str]
) -> tuple[Scale, float]:
    """The rewards' range, and the part of the error budget that is left after choosing it."""
    if given is not None:
        return Scale(float(given[0]), float(given[1])), 1.0
    (low, high), share = covering_range(float(observed.reward.min()), float(observed.reward.max()))
    notes.append(
        f"Effects are on the reward capped to [{low:g}, {high:g}], which holds every row. "
        "If you know the range, --range gives narrower intervals or allows for larger rewards."
    )
    return Scale(low, high), share


def _weighting(observed: Observations, propensity: Floats, reward: Floats) -> Weighting:
    weights = observed.count / propensity
    return Weighting(
        effective_sample_size=float(weights.sum() ** 2 / (weights / propensity).sum()),
        least_propensity=float(propensity.min()),
        uniform_policy_value=float((weights * reward).sum() / (len(observed.arms) * observed.count.sum())),
    )
