"""Cells as arms, in an order that does not depend on the rows' order."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from stream_app.analysis.reading.file_columns import FileColumns, listed, tidy
from stream_app.analysis.reading.numbers import as_text
from stream_app.errors import ArmstreamError
from stream_app.model.config import MAX_NAME_CHARS, suggestion
from stream_app.stats.arrays import Ints

MAX_ARMS = 500
_SPELLINGS_PER_ARM = 4
_CONTROL_NAMES = ("control", "ctrl", "baseline", "holdout", "original")
_TOTAL_NAMES = ("total", "totals", "grand total", "sum")
_MISSING_NAMES = ("", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "\\N", "(null)", "[NULL]", "<NA>")


def read_arms(
    file: FileColumns, name: str, declared: Sequence[str], control: str | None
) -> tuple[list[str], Ints]:
    """The arms, control first, and each row's place among them. `declared`, if not empty, lists them all."""
    text = as_text(file, name).fill_null("")
    distinct = pc.unique(text)
    _check_number(name, len(distinct), MAX_ARMS * _SPELLINGS_PER_ARM)
    codes = pc.index_in(text, distinct).to_numpy()
    spellings = [tidy(each) for each in distinct.to_pylist()]
    alike: dict[str, str] = {}
    for code, arm in enumerate(spellings):
        problem = _problem(arm, alike.setdefault(_likeness(arm), arm), declared)
        if not declared and arm.casefold().rstrip(":") in _TOTAL_NAMES:
            problem = "remove rows of totals or, if this is an arm, name it in --split"
        if problem:
            raise file.refusal(name, int((codes == code).argmax()), problem)
    arms = list(declared) or sorted(set(spellings), key=_natural_order)
    _check_number(name, len(arms), MAX_ARMS)
    if len(arms) < 2:
        raise ArmstreamError(f"column {name!r} has only the arm {arms[0]!r}; a comparison needs two")
    if control is not None:
        control = tidy(control)
        if control not in arms:
            raise ArmstreamError(f"--control is {control!r}; the arms are {listed(arms)}")
        arms.sort(key=lambda arm: arm != control)
    places = {arm: place for place, arm in enumerate(arms)}
    return arms, np.array([places[arm] for arm in spellings])[codes]


def _problem(arm: str, first_alike: str, declared: Sequence[str]) -> str | None:
    if len(arm) > MAX_NAME_CHARS or re.search("[\0-\x1f\x7f-\x9f]", arm):
        return f"an arm's name has at most {MAX_NAME_CHARS} characters, and no control character"
    if arm in declared:
        return None
    if arm in _MISSING_NAMES:
        return "give the row its arm, or remove it if it is a total or was not in the experiment"
    if declared:
        return f"add it to --split, which has {listed(declared)}{suggestion(arm, declared)}"
    if arm != first_alike:
        return (
            f"an earlier row has {first_alike!r}: spell them alike or, if they differ, name both in --split"
        )
    return None


def _check_number(name: str, number: int, limit: int) -> None:
    if number > limit:
        raise ArmstreamError(f"column {name!r} has {number:,} different values; the limit is {MAX_ARMS} arms")


def _likeness(arm: str) -> str:
    words = unicodedata.normalize("NFKC", arm).casefold().rstrip(".").split()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(words))


def _natural_order(arm: str) -> tuple[bool, list[str], str]:
    folded = arm.casefold()
    parts = [part.zfill(MAX_NAME_CHARS) if part.isdigit() else part for part in re.split(r"(\d+)", folded)]
    return folded not in _CONTROL_NAMES, parts, arm
