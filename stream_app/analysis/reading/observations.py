"""A log's rows, checked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_app.analysis.reading import telltales
from stream_app.analysis.reading.arms import read_arms
from stream_app.analysis.reading.file_columns import FileColumns, tidy
from stream_app.analysis.reading.formats import read_columns
from stream_app.analysis.reading.numbers import DecimalMark, read_numbers, read_order
from stream_app.analysis.reading.units import is_nobody, read_units
from stream_app.errors import ArmstreamError
from stream_app.model.config import MAX_VALUE
from stream_app.stats.arrays import Bools, Floats, Ints

LEAST_PROPENSITY = 1e-100  # so that sums of squared weights stay finite
MAX_COUNT = 1e12


@dataclass(frozen=True)
class Reading:
    """How to read a file. The fields are `analyze`'s parameters."""

    arm: str
    reward: str
    propensity: str | None
    count: str | None
    order: str | None
    unit: str | None
    independent_rows: bool
    totals: bool
    has_split: bool
    declared_arms: Sequence[str]
    control: str | None
    reward_range: tuple[float, float] | None
    min_propensity: float | None
    missing_reward: float | None
    decimal: DecimalMark | None
    encoding: str

    def suspects(self, name: str) -> bool:
        """Whether a column that no option names has to be looked at."""
        if telltales.names_units(name):
            return self.unit is None and not self.independent_rows
        return self.propensity is None and telltales.names_propensities(name)


@dataclass(frozen=True)
class Observations:
    arms: list[str]
    arm: Ints
    reward: Floats  # the mean over the row's units
    count: Floats
    propensity: Floats | None
    order: Floats | None
    notes: list[str]

    def only(self, rows: Bools | Ints) -> "Observations":
        propensity, order = (None if each is None else each[rows] for each in (self.propensity, self.order))
        return Observations(
            self.arms, self.arm[rows], self.reward[rows], self.count[rows], propensity, order, self.notes
        )


def read_observations(path: Path, reading: Reading) -> Observations:
    named = (reading.arm, reading.reward, reading.propensity, reading.count, reading.order, reading.unit)
    names = [name for name in named if name is not None]
    if len(set(map(tidy, names))) < len(names):
        raise ArmstreamError(f"each option needs a column of its own, but they name {names}")
    notes: list[str] = []
    file = _without_blank_rows(read_columns(path, names, reading.encoding, reading.suspects), names, notes)
    arms, arm = read_arms(file, reading.arm, reading.declared_arms, reading.control)
    for name in list(file.columns)[len(names) :]:
        _check_unused(file, name, arm, reading, notes)
    count = np.ones(len(arm))
    if reading.count is not None:
        count = read_numbers(file, reading.count, reading.decimal)
        whole = (count >= 0) & (count <= MAX_COUNT) & (count == np.floor(count))
        _require(file, reading.count, whole, f"a count is a whole number from 0 to {MAX_COUNT:g}")
        if not count.any():
            raise ArmstreamError(f"column {reading.count!r} counts no units")
    reward = _rewards(file, reading, count, notes)
    propensity = order = None
    if reading.propensity is not None:
        propensity = read_numbers(file, reading.propensity, reading.decimal)
        least = reading.min_propensity or LEAST_PROPENSITY
        _require(
            file,
            reading.propensity,
            (propensity >= least * (1 - 1e-6)) & (propensity <= 1),  # allowing for 32-bit floats
            f"give the chance that the shown arm had, from {least:g} to 1, or remove rows with no draw",
        )
    if reading.order is not None:
        order = read_order(file, reading.order, reading.decimal)
        _require(file, reading.order, np.isfinite(order), "give every row its time or number")
    observed = Observations(arms, arm, reward, count, propensity, order, notes)
    if reading.unit is not None:
        return _by_unit(file, reading.unit, observed, reading.reward_range)
    return observed if count.all() else observed.only(count > 0)


def _check_unused(file: FileColumns, name: str, arm: Ints, reading: Reading, notes: list[str]) -> None:
    if telltales.names_units(name):
        telltales.refuse_repeated_units(file, name)
    elif telltales.varies_within_an_arm(file, name, arm):
        doubt = f"{name!r} looks like propensities that changed, and plain means would then be biased"
        if not reading.has_split:
            raise ArmstreamError(
                f"column {doubt}; give --propensity {name!r} or, if it holds something else, "
                "the fixed split, as in --split even"
            )
        notes.append(f"Column {doubt}. Unless it holds something else, give --propensity, not --split.")


def _by_unit(
    file: FileColumns, name: str, rows: Observations, reward_range: tuple[float, float] | None
) -> Observations:
    """As in the engine, a unit has the draw of its first row and the rewards of all."""
    unit, ids = read_units(file, name)
    fix = "that is a placeholder or a rounded number, which many units may share: give the row its unit's id"
    _require(file, name, ~np.array(list(map(is_nobody, ids.to_pylist())))[unit], f"{fix}, or remove it")
    units, is_first = len(ids), np.ones(len(unit), bool)
    if rows.order is not None:
        earliest = np.full(units, np.inf)
        np.minimum.at(earliest, unit, rows.order)
        is_first = rows.order == earliest[unit]
    first = np.full(units, len(unit))
    np.minimum.at(first, unit[is_first], np.flatnonzero(is_first))
    for what, drawn in (("arm", rows.arm), ("propensity", rows.propensity)):
        if drawn is not None and (differs := drawn != drawn[first][unit]).any():
            fix = "give --order, by which its first row counts" if rows.order is None else "break the tie"
            problem = f"the unit has another {what} on an earlier line, and neither is known to be first"
            _require(file, name, ~(differs & is_first), f"{problem}; {fix}")
            rows.notes.append(
                f"Units with more than one {what}, which count with their first: "
                f"{len(np.unique(unit[differs])):,}. Effects are those of the first draw."
            )
    reward = np.asarray(np.bincount(unit, rows.reward), np.float64)
    converts = tuple(reward_range or (0, 1)) == (0, 1) and bool(np.isin(rows.reward, (0, 1)).all())
    rule = "1 if any of its rows has 1" if converts else "the sum of its rows"
    rows.notes.append(f"{len(unit):,} rows are {units:,} units. A unit's reward is {rule}.")
    return replace(rows.only(first), reward=np.minimum(reward, 1) if converts else reward)


def _rewards(file: FileColumns, reading: Reading, count: Floats, notes: list[str]) -> Floats:
    name = reading.reward
    reward = read_numbers(file, name, reading.decimal)
    if reading.totals:
        _require(file, name, (count > 0) | ~(np.abs(reward) > 0), "a row of no units has a total of 0")
        reward = reward / np.maximum(count, 1)
    missing = np.isnan(reward) & (count > 0)
    if reading.missing_reward is None:
        fix = "fill it in, or say what a missing reward is worth, as in --missing-reward 0"
        _require(file, name, ~missing, fix)
    elif missing.any():
        reward = np.where(missing, reading.missing_reward, reward)
        notes.append(f"Rows whose missing reward counts as {reading.missing_reward:g}: {missing.sum():,}.")
    _require(file, name, ~(np.abs(reward) > MAX_VALUE), f"a reward is within {MAX_VALUE:g} of 0")
    if reading.count is None:
        return reward
    # A mean over several units neither shows their range nor can be capped as they would have been.
    hint = "" if reading.totals else ", and add --totals if the column sums the row's units"
    if reading.reward_range is None:
        fix = f"with --count, give the range of one unit's reward, as in --range 0,1{hint}"
        _require(file, name, (count <= 1) | (reward == 0) | (reward == 1), fix)
    else:
        low, high = reading.reward_range
        fix = f"the mean of the row's units must be from {low:g} to {high:g}: widen --range{hint}"
        _require(file, name, (count <= 1) | ((reward >= low) & (reward <= high)), fix)
    return reward


def _require(file: FileColumns, name: str, good: Bools, problem: str) -> None:
    if not good.all():
        raise file.refusal(name, int(good.argmin()), problem)


def _without_blank_rows(file: FileColumns, names: Sequence[str], notes: list[str]) -> FileColumns:
    blank = np.ones(len(next(iter(file.columns.values()))), dtype=bool)
    for column in (file.columns[name] for name in names):
        empty = (
            pc.equal(pc.utf8_trim_whitespace(column), "") if column.type == pa.string() else column.is_null()
        )
        blank &= empty.fill_null(True).to_numpy()
        if not blank.any():
            break
    if blank.all():
        raise ArmstreamError("the file has no rows")
    if not blank.any():
        return file
    notes.append(f"Rows skipped because every column in use is empty: {blank.sum():,}.")
    kept = np.flatnonzero(~blank)
    columns = {name: column.filter(~blank) for name, column in file.columns.items()}
    return replace(file, columns=columns, place=lambda row: file.place(int(kept[row])))
