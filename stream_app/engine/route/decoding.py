"""The one decoder that Kafka, HTTP and Python input all pass through."""

from collections.abc import Callable, Iterable
from datetime import tzinfo
from functools import cache, partial
from typing import TypeVar

import numpy as np

from stream_app.engine.route import forms
from stream_app.engine.route.admission import (
    Experiments,
    Refusal,
    exposure_refusals,
    is_summed,
    outcome_refusals,
)
from stream_app.engine.route.decoded import DecodedExposures, DecodedOutcomes
from stream_app.engine.route.fields import Fields
from stream_app.engine.route.hints import refuse_misnamed
from stream_app.engine.route.json_values import are_null, first_bytes, values_of
from stream_app.engine.route.members import MemberFinder
from stream_app.engine.route.screening import placeholder_rows
from stream_app.engine.route.spans import Records, Spans
from stream_app.engine.texts import packed
from stream_app.model.config import MAX_VALUE
from stream_app.model.events import MAX_EVENT_BYTES, MIN_PROPENSITY, Exposure, Outcome, Problem

D = TypeVar("D", DecodedExposures, DecodedOutcomes)

_EXPOSURES, _OUTCOMES = (
    MemberFinder(kind.__struct_fields__, MAX_EVENT_BYTES, lists_others=True) for kind in (Exposure, Outcome)
)
_MAY_BE_ATTRIBUTES = np.array([byte in b"\0n{" for byte in range(256)])
_PLACEHOLDER = 'stands for a missing id, and would make many people one unit; send the id, such as "u42"'


def decode_exposures(
    records: Records, experiments: Experiments | None, zone: tzinfo | None = None
) -> DecodedExposures:
    """With `experiments` None, any name will do. `zone` is that of times that name none."""
    fields, problems = _open(_EXPOSURES, records)
    sent = fields.sent.columns
    decoded = DecodedExposures(
        indices=np.arange(fields.sent.count),
        problems=problems,
        experiment=fields.names("experiment", forms.read_name),
        units=fields.ids("unit", required=True),
        ts_ms=fields.times(zone),
        arms=fields.names("arm", forms.read_arm),
        propensities=fields.numbers("propensity", forms.read_propensity, MIN_PROPENSITY, 1 - MIN_PROPENSITY)
        if "propensity" in sent
        else None,
        attributes=sent.get("attributes"),
    )
    if decoded.attributes is not None:
        odd = (~_MAY_BE_ATTRIBUTES.take(first_bytes(decoded.attributes))).nonzero()[0].tolist()
        if odd:
            fields.each("attributes", forms.read_attributes, odd, values_of(decoded.attributes.take(odd)))
    refuse_misnamed(fields, Exposure, {"propensity": lambda row: decoded.arms[row] is not None})
    columns = decoded.experiment, decoded.arms, decoded.propensities
    return _admitted(decoded, fields, experiments, partial(exposure_refusals, *columns))


def decode_outcomes(
    records: Records, experiments: Experiments | None, zone: tzinfo | None = None
) -> DecodedOutcomes:
    """With `experiments` None, any name will do. `zone` is that of times that name none."""
    fields, problems = _open(_OUTCOMES, records)
    decoded = DecodedOutcomes(
        indices=np.arange(fields.sent.count),
        problems=problems,
        units=fields.ids("unit", required=True),
        metrics=fields.names("metric", forms.read_name),
        values=fields.numbers("value", forms.read_value, -MAX_VALUE, MAX_VALUE),
        ids=fields.ids("id", required=False),
        ts_ms=fields.times(zone),
        experiment=fields.names("experiment", forms.read_optional_name),
    )
    is_missing = np.isnan(decoded.values)
    if fields.sent.others or ("value" in fields.sent.columns and is_missing.any()):
        _refuse_lost_amounts(decoded, fields, experiments or {})
    decoded.values[is_missing] = 1.0
    # Such an id would make all of a unit's outcomes pass for repeats of its first.
    if placeholders := set(placeholder_rows(decoded.ids)):
        decoded.ids = packed(
            [b"" if row in placeholders else id_ for row, id_ in enumerate(decoded.ids.split())]
        )
    return _admitted(decoded, fields, experiments, partial(outcome_refusals, decoded.experiment))


def _open(finder: MemberFinder, records: Records) -> tuple[Fields, list[Problem]]:
    spans = Spans.of(records)
    members = finder.find(spans)
    return Fields(members), finder.problems(spans, members) if members.broken else []


def _refuse_lost_amounts(decoded: DecodedOutcomes, fields: Fields, experiments: Experiments) -> None:
    """No value counts one. But a null is an amount that its sender did not have."""
    summed = cache(partial(is_summed, experiments))

    def is_of_a_sum(row: int) -> bool:
        return summed(decoded.metrics[row], decoded.experiment[row])

    refuse_misnamed(fields, Outcome, {"value": is_of_a_sum}, decoded.metrics)
    for row in filter(is_of_a_sum, are_null(fields.sent["value"]).nonzero()[0].tolist()):
        cause = f"it is null, and {decoded.metrics[row]!r} is a sum; send the amount, such as 19.99"
        fields.refused.setdefault(row, ("invalid", "value", cause))


def _admitted(
    decoded: D,
    fields: Fields,
    experiments: Experiments | None,
    refusals: Callable[[Experiments], Iterable[tuple[int, Refusal]]],
) -> D:
    """Without the events that are refused."""
    refused = fields.refused
    if rows := placeholder_rows(decoded.units):
        units = decoded.units.split()
        for row in rows:
            refused.setdefault(row, ("invalid", "unit", f"{forms.shown(units[row].decode())} {_PLACEHOLDER}"))
    if experiments is not None:
        decoded.experiments = experiments
        for row, why in refusals(experiments):
            refused.setdefault(row, why)
    if not refused:  # a record that is no object lacks its unit too
        return decoded
    problems = {row: Problem(row, *why) for row, why in refused.items()}
    problems |= {problem.index: problem for problem in decoded.problems}
    decoded.problems = [problems[row] for row in sorted(problems)]
    return decoded.take(np.delete(decoded.indices, list(problems)))
