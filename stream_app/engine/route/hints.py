"""Keys that were plainly meant as one of an event's fields. To ignore one would change a result."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from stream_app.engine.route import forms
from stream_app.engine.route.coded import Coded
from stream_app.engine.route.fields import Fields
from stream_app.engine.route.json_values import are_null, first_bytes
from stream_app.engine.route.members import Others
from stream_app.engine.route.spans import Spans
from stream_app.model.events import Exposure, Outcome

# A smaller number under a key such as "time" is a duration.
MIN_HINTED_TIME = 10**8

# By field: what its other names look like, in small letters and with no punctuation.
_OTHER_NAMES = {
    "unit": r"(unit|user|anonymous|distinct|visitor|customer|device|account|subject)(id|key)?|uid",
    "metric": r"(metric|event|goal)(name|key|type|id)?|name|action",
    "experiment": r"(experiment|exp|abtest)(id|name|key|slug)?",
    "arm": r"(assigned|experiment)?(arm|variant|variation|treatment)(id|name|key)?",
    "propensity": r"propensity(score)?|(assignment)?probability",
    "value": r"(order|purchase|event|metric|total|sub|gross|net)?(value|revenue|amount|total|price)"
    r"(paid|(in)?cents|micros|usd|eur|gbp)?",
    "ts": r"(event|original|client|unix|epoch|derived|collector)?(ts|time|timestamp|tstamp|datetime|date)"
    r"(ms|millis|micros|utc)?|(occurr?ed|created|happened|sent|recorded)(at|on|time)",
}


def refuse_misnamed(
    fields: Fields,
    kind: type[Exposure] | type[Outcome],
    matters: Mapping[str, Callable[[int], bool]],
    metrics: Coded[str] | None = None,
) -> None:
    """Each event that lacks a field and has such a key. `matters` judges rows, for some fields."""
    others = fields.sent.others
    if others is None:
        return
    words = {folded_key(metric) for metric in metrics.values if metric} if metrics else set()
    keys = [(key, code) for code, key in enumerate(others.keys.values) if isinstance(key, str)]
    for key, code in sorted(each for each in keys if each[0] not in kind.__struct_fields__):
        if metrics and folded_key(key) in words:  # a key that is named after the metric may hold an amount
            for row, _ in _in_place_of(fields.sent["value"], others, code):
                if folded_key(metrics[row] or "") == folded_key(key) and matters["value"](row):
                    _refuse(fields, row, "value", key)
        if (name := field_meant_by(key)) and name in kind.__struct_fields__:
            for row, given in _in_place_of(fields.sent[name], others, code):
                if _is_a_time(given) if name == "ts" else name not in matters or matters[name](row):
                    _refuse(fields, row, name, key)


def _in_place_of(column: Spans, others: Others, code: int) -> Iterator[tuple[int, bytes]]:
    """The rows that have nothing in `column` and something under the key with this code, and what."""
    is_lacking = (first_bytes(column) == 0) | are_null(column)
    [places] = ((others.keys.codes == code) & is_lacking[others.rows]).nonzero()
    given = zip(others.rows[places].tolist(), others.values.take(places).split(), strict=True)
    return ((row, text) for row, text in given if text not in (b"null", b'""'))


def _is_a_time(given: bytes) -> bool:
    return float(given) >= MIN_HINTED_TIME if given[:1].isdigit() else given[:1] in b'"{['


def _refuse(fields: Fields, row: int, name: str, key: str) -> None:
    if row not in fields.refused or fields.refused[row] == ("invalid", name, forms.REQUIRED):
        lack = forms.REQUIRED if row in fields.refused else "this field is missing"
        fields.refused[row] = "invalid", name, f'{lack}, and {forms.shown(key)} is not read; name it "{name}"'


@lru_cache(maxsize=4096)
def folded_key(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


@lru_cache(maxsize=4096)
def field_meant_by(key: str) -> str | None:
    return next(
        (field for field, names in _OTHER_NAMES.items() if re.fullmatch(names, folded_key(key))), None
    )
