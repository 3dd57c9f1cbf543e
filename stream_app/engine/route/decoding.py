"""The one decoder that Kafka, HTTP and Python input all pass through."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, tzinfo
from itertools import compress
from typing import Generic

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.log.records import PackedTexts
from stream_app.engine.route.admission import Experiments, Refusal, exposure_refusals, outcome_refusals
from stream_app.engine.route.forms import shown
from stream_app.engine.route.lenient import LenientReader
from stream_app.engine.route.lines import Lines, Values
from stream_app.engine.route.screening import placeholder_rows
from stream_app.engine.route.strict import E, StrictReader
from stream_app.engine.route.times import out_of_range
from stream_app.engine.texts import packed, packed_ids
from stream_app.model.events import MAX_TS_MS, MIN_TS_MS, UNIX_EPOCH, Exposure, Outcome, Problem

__all__ = ["Decoded", "Lines", "Values", "decode_exposures", "decode_outcomes"]

# An unusual event takes only this many of its neighbours to the slow path.
PIECE_RECORDS = 200
_NO_IDS, _ONE_A_RECORD = packed([]), np.zeros(0, np.intp)


@dataclass(slots=True)
class Decoded(Generic[E]):
    events: list[E]
    ts_ms: NDArray[np.float64]  # NaN where the event has none
    indices: NDArray[np.intp]  # the place of each event's record in the input
    problems: list[Problem]
    units: PackedTexts
    ids: PackedTexts  # of outcomes
    index_in_record: NDArray[np.intp]  # empty if each record gave one event
    experiments: Experiments = field(default_factory=dict)  # those that they were checked against

    def refuse(self, problems: dict[int, Refusal]) -> None:
        """Move events, given by their place in `events`, to `problems`."""
        if not problems:
            return
        keep = np.ones(len(self.events), bool)
        keep[list(problems)] = False
        self.problems += [Problem(int(self.indices[row]), *why) for row, why in problems.items()]
        self.problems.sort(key=lambda problem: problem.index)
        self.events = list(compress(self.events, keep.tolist()))
        self.ts_ms, self.indices = self.ts_ms[keep], self.indices[keep]
        self.units, self.ids = (packed(list(compress(each.split(), keep))) for each in (self.units, self.ids))


_EXPOSURES, _OUTCOMES = StrictReader(Exposure), StrictReader(Outcome)


def decode_outcomes(
    values: Values, experiments: Experiments | None, zone: tzinfo | None = None
) -> Decoded[Outcome]:
    """With `experiments` None, any name will do. `zone` is that of times that name none."""
    usual = _OUTCOMES.read(values)
    decoded = _decode(usual, _OUTCOMES, LenientReader(Outcome, experiments or {}, zone), values)
    events = decoded.events
    decoded.ids = packed_ids([event.id for event in events])
    # Such an id would make all of a unit's outcomes pass for repeats of its first.
    if rows := placeholder_rows(decoded.ids):
        for row in rows:
            events[row].id = None
        decoded.ids = packed_ids([event.id for event in events])
    return _admitted(decoded, experiments, outcome_refusals)


def decode_exposures(
    values: Values, experiments: Experiments | None, zone: tzinfo | None = None
) -> Decoded[Exposure]:
    """With `experiments` None, any name will do. `zone` is that of times that name none."""
    known = experiments or {}
    all_drawn = isinstance(values, Lines) and not any(row.config.is_external for row in known.values())
    drawn = tuple(known) if all_drawn else ()
    usual = _EXPOSURES.read(values, drawn)
    decoded = _decode(usual, _EXPOSURES, LenientReader(Exposure, known, zone), values, drawn)
    return _admitted(decoded, experiments, None if usual and drawn else exposure_refusals)


def _admitted(
    decoded: Decoded[E],
    experiments: Experiments | None,
    refusals: Callable[[list[E], Experiments], dict[int, Refusal]] | None,
) -> Decoded[E]:
    """`refusals` is None if the parser has checked as much."""
    if rows := placeholder_rows(decoded.units):
        cause = 'stands for a missing id, and would make many people one unit; send the id, such as "u42"'
        decoded.refuse(
            {row: ("invalid", "unit", f"{shown(decoded.events[row].unit)} {cause}") for row in rows}
        )
    if experiments is not None:
        decoded.experiments = experiments
        decoded.refuse(refusals(decoded.events, experiments) if refusals else {})
    return decoded


def _decode(
    events: list[E] | None,
    strict: StrictReader[E],
    lenient: LenientReader,
    values: Values,
    drawn: tuple[str, ...] = (),
) -> Decoded[E]:
    """`events` is what the strict reader made of all the values."""
    indices = np.arange(len(values))
    problems: list[Problem] = []
    if events is None:
        events, problems = _read_in_pieces(strict, lenient, values, drawn)
        indices = np.delete(indices, [problem.index for problem in problems])
    times, units = [event.ts for event in events], packed_ids([event.unit for event in events])
    rest = indices, problems, units, _NO_IDS, _ONE_A_RECORD
    try:
        return Decoded(events, np.fromiter(times, np.float64, len(times)), *rest)
    except TypeError:
        millisecond = timedelta(milliseconds=1)
        numbers = [(ts - UNIX_EPOCH) // millisecond if isinstance(ts, datetime) else ts for ts in times]
    decoded = Decoded(events, np.array(numbers, np.float64), *rest)
    unreal = np.flatnonzero((decoded.ts_ms < MIN_TS_MS) | (decoded.ts_ms >= MAX_TS_MS)).tolist()
    decoded.refuse({row: ("invalid", "ts", out_of_range(times[row])) for row in unreal})
    return decoded


def _read_in_pieces(
    strict: StrictReader[E], lenient: LenientReader, values: Values, drawn: tuple[str, ...]
) -> tuple[list[E], list[Problem]]:
    events: list[E] = []
    problems: list[Problem] = []
    for start in range(0, len(values), PIECE_RECORDS):
        some = values[start : start + PIECE_RECORDS]
        usual = strict.read(some, drawn) if len(some) < len(values) else None
        if usual is not None:
            events += usual
            continue
        piece = lenient.read(some)
        strict.expect(piece.keys)
        events += piece.events
        problems += [msgspec.structs.replace(each, index=start + each.index) for each in piece.problems]
    return events, sorted(problems, key=lambda problem: problem.index)
