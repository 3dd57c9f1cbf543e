"""The fast path: events in the usual forms, with no key that is not known to be harmless."""

import re
from collections.abc import Collection
from functools import lru_cache
from operator import attrgetter
from typing import Any, Generic, Literal, TypeVar

import msgspec

from stream_app.engine.route.hints import field_meant_by, folded_key
from stream_app.engine.route.lines import Values, decode_all
from stream_app.model.events import (
    MAX_EVENT_BYTES,
    ArmName,
    Exposure,
    Moment,
    Name,
    Outcome,
    Propensity,
    Value,
)

MAX_OTHER_KEYS = 64

E = TypeVar("E", Exposure, Outcome)

_WHEN_GIVEN: dict[type, dict[str, Any]] = {
    Exposure: {"ts": Moment, "arm": ArmName, "propensity": Propensity},
    Outcome: {"ts": Moment, "value": Value, "experiment": Name},
}
_UNFIT_FOR_A_FIELD = re.compile(r'["\\\0-\x1f]')
_ABSENT = msgspec.Raw()


class StrictReader(Generic[E]):
    """Remembers which other keys senders add, since the parser tells of a key only by failing on it.

    What it remembers changes only which events it leaves to the lenient reader, and so never a result.
    """

    def __init__(self, kind: type[E]) -> None:
        self.kind: type[E] = kind
        self._other_keys: frozenset[str] = frozenset()

    def read(self, values: Values, drawn: tuple[str, ...] = ()) -> list[E] | None:
        """None unless all are usual. With `drawn`, an exposure must be of one of those, and bring no arm."""
        keys = self._other_keys
        if drawn and "arm" in map(field_meant_by, keys):
            return None
        events: list[Any] | None = decode_all(_decoder(self.kind, keys, drawn), values, MAX_EVENT_BYTES)
        if events and keys and self.kind is Outcome:
            # A key that is named after the metric may hold an amount.
            words = set(map(folded_key, keys))
            named = {metric for metric in {event.metric for event in events} if folded_key(metric) in words}
            if named and any(event.value == 1 and event.metric in named for event in events):
                return None
        return events

    def expect(self, keys: Collection[str]) -> None:
        fields = self.kind.__struct_fields__
        latest = {key for key in keys if key not in fields and not _UNFIT_FOR_A_FIELD.search(key)}
        # A key that stands for a field makes that field required, so it is kept only while it comes.
        earlier = {key for key in self._other_keys if field_meant_by(key) not in _WHEN_GIVEN[self.kind]}
        for other_keys in (latest | earlier, latest):
            if len(other_keys) <= MAX_OTHER_KEYS:
                self._other_keys = frozenset(other_keys)
                return


@lru_cache(maxsize=16)
def _decoder(
    kind: type[E], other_keys: frozenset[str], drawn: tuple[str, ...]
) -> "msgspec.json.Decoder[Any]":
    meant = set(map(field_meant_by, other_keys))
    fields: list[Any] = [(field, type_) for field, type_ in _WHEN_GIVEN[kind].items() if field in meant]
    if drawn:  # which also spares a string for each event's experiment
        fields += [("experiment", Literal[drawn]), ("arm", None, None)]
    names = {f"other_{number}": key for number, key in enumerate(sorted(other_keys))}
    fields += [(name, msgspec.Raw, _ABSENT) for name in names]
    own_fields = attrgetter(*kind.__struct_fields__)
    struct = msgspec.defstruct(
        kind.__name__,
        fields,
        bases=(kind,),
        namespace={
            "__eq__": lambda one, other: isinstance(other, kind) and own_fields(one) == own_fields(other)
        },
        rename=names,
        kw_only=True,
        forbid_unknown_fields=True,
    )
    return msgspec.json.Decoder(struct)
