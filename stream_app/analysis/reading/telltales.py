"""Columns that no option names, and that show that the analysis asked for would be wrong."""

import re
from contextlib import suppress

import numpy as np

from stream_app.analysis.reading.file_columns import FileColumns
from stream_app.analysis.reading.numbers import read_numbers
from stream_app.analysis.reading.units import is_nobody, read_units
from stream_app.errors import ArmstreamError
from stream_app.stats.arrays import Floats, Ints

# Names are matched in small letters, without spaces or signs.
_PERSON = "user|visitor|customer|member|subscriber|player|participant|patient|subject|person|shopper|buyer"
# Alone, these name a kind of thing, as when `device` is "phone".
_STAND_IN = "anon|anonymous|distinct|client|device|account|cookie|profile|contact|guest|install|session|cust"
_UNIT = re.compile(
    rf".*({_PERSON}|{_STAND_IN})(pseudo)?(u?u?id|guid|key|hash|number|no)(hash)?"
    rf"|({_PERSON})(name)?|(user|customer|hashed)?email(address|hash)?"
    r"|(randomi[sz]ation|experiment|analysis)?unit(id)?|u?u?id|guid"
)
_PROPENSITY = re.compile(
    r".*(propensit|pscore).*|ps?"
    r"|(.*(action|arm|variant|treatment|assign(ment)?|allocation|selection|sampling|logging|policy))?"
    r"prob(a|ability)?(log)?"
)
_ROUNDING = 1e-3


def names_units(name: str) -> bool:
    return bool(_UNIT.fullmatch(_squashed(name)))


def names_propensities(name: str) -> bool:
    return bool(_PROPENSITY.fullmatch(_squashed(name)))


def refuse_repeated_units(file: FileColumns, name: str) -> None:
    try:
        unit, ids = read_units(file, name)
    except ArmstreamError:  # it holds no ids
        return
    rows = np.bincount(unit)
    repeated = next((each for each in np.flatnonzero(rows > 1) if not is_nobody(ids[each].as_py())), None)
    if repeated is not None and len(ids) > 1:  # one id throughout is the owner of the log
        raise file.refusal(
            name,
            int(np.flatnonzero(unit == repeated)[1]),
            f"that id is on {rows[repeated]:,} rows, and counting each row as a unit would give false "
            f"certainty. Give --unit {name!r} to make a unit's rows one observation, or "
            "--independent-rows if an arm was drawn afresh for every row",
        )


def varies_within_an_arm(file: FileColumns, name: str, arm: Ints) -> bool:
    """If not, the split was fixed, and weights would change no arm's mean."""
    chance = _numbers(file, name)
    if chance is None or ((chance > 1).any() and "propensit" not in name.casefold()):
        return False
    least, most = np.full(arm.max() + 1, np.inf), np.zeros(arm.max() + 1)
    np.fmin.at(least, arm, chance)
    np.fmax.at(most, arm, chance)
    return bool((most > least * (1 + _ROUNDING)).any())


def _numbers(file: FileColumns, name: str) -> Floats | None:
    for mark in ("point", "comma"):
        with suppress(ArmstreamError):
            return read_numbers(file, name, mark)
    return None


def _squashed(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
