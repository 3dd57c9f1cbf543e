"""The one decoder that Kafka, HTTP and Python input all pass through."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import compress
from typing import Any, Generic, Literal, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.route.admission import Experiments, Refusal, exposure_refusals, outcome_refusals
from stream_app.model.events import (
    MAX_EVENT_BYTES,
    MAX_TS_MS,
    MIN_TS_MS,
    UNIX_EPOCH,
    Exposure,
    Outcome,
    Problem,
)

REGISTRY_HEADER_BYTES = 5
_encode_lines = msgspec.json.Encoder().encode_lines


@dataclass(slots=True)
class Lines:
    """Events in one buffer. Each is followed by a newline, at its place in `ends`."""

    text: NDArray[np.uint8]
    ends: NDArray[np.int64]

    @classmethod
    def of(cls, events: list[Any]) -> "Lines":
        text = np.frombuffer(_encode_lines(events), np.uint8)
        return cls(text, np.flatnonzero(text == ord("\n")))

    def __len__(self) -> int:
        return len(self.ends)

    def sizes(self) -> NDArray[np.int64]:
        return np.diff(self.ends, prepend=-1) - 1

    def take(self, places: list[int] | slice) -> list[bytes]:
        text, ends = self.text.data, self.ends[places]
        bounds = zip((ends - self.sizes()[places]).tolist(), ends.tolist(), strict=True)
        return [bytes(text[start:stop]) for start, stop in bounds]

    def are_braced(self, max_bytes: int | None) -> bool:
        """If so, no JSON value can run from one event into the next: "}", a newline and "{" is valid
        neither inside a string nor inside an array or object."""
        sizes = self.sizes()
        return bool(
            (max_bytes is None or sizes.max(initial=0) <= max_bytes)
            and (self.text[self.ends - sizes] == ord("{")).all()
            and (self.text[self.ends - 1] == ord("}")).all()
        )


Values = Sequence[bytes] | Lines
E = TypeVar("E", Exposure, Outcome)
T = TypeVar("T")


@dataclass(slots=True)
class Decoded(Generic[E]):
    events: list[E]
    ts_ms: NDArray[np.float64]  # NaN where the event has none
    indices: NDArray[np.intp]  # the place of each event's record in the input
    problems: list[Problem]
    index_in_record: NDArray[np.intp] | int = 0
    experiments: Experiments = field(default_factory=dict)  # those that they were checked against

    def refuse(self, problems: dict[int, Refusal]) -> None:
        """Move events, given by their place in `events`, to `problems`."""
        keep = np.ones(len(self.events), bool)
        keep[list(problems)] = False
        self.problems += [Problem(int(self.indices[row]), *why) for row, why in problems.items()]
        self.problems.sort(key=lambda problem: problem.index)
        self.events = list(compress(self.events, keep))
        self.ts_ms, self.indices = self.ts_ms[keep], self.indices[keep]


_EXPOSURES = msgspec.json.Decoder(Exposure)
_OUTCOMES = msgspec.json.Decoder(Outcome)
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode_outcomes(values: Values, experiments: Experiments | None) -> Decoded[Outcome]:
    """With `experiments` None, any name will do."""
    return _admitted(_decode(_OUTCOMES, _OUTCOMES, values), experiments, outcome_refusals)


def decode_exposures(values: Values, experiments: Experiments | None) -> Decoded[Exposure]:
    """With `experiments` None, any name will do."""
    bulk = _exposures_of(tuple(experiments)) if isinstance(values, Lines) and experiments else _EXPOSURES
    return _admitted(_decode(_EXPOSURES, bulk, values), experiments, exposure_refusals)


def _admitted(
    decoded: Decoded[E],
    experiments: Experiments | None,
    refusals: Callable[[list[E], Experiments], dict[int, Refusal]],
) -> Decoded[E]:
    if experiments is not None:
        decoded.experiments = experiments
        if refused := refusals(decoded.events, experiments):
            decoded.refuse(refused)
    return decoded


@lru_cache(maxsize=1)
def _exposures_of(experiments: tuple[str, ...]) -> "msgspec.json.Decoder[Exposure]":
    """Takes only these experiments, and so need not build a string for each event's."""
    fields = [("experiment", Literal[experiments])]
    return msgspec.json.Decoder(msgspec.defstruct("KnownExposure", fields, bases=(Exposure,), gc=False))


def _decode(
    decoder: "msgspec.json.Decoder[E]", bulk: "msgspec.json.Decoder[E]", values: Values
) -> Decoded[E]:
    events, problems = decode_each(decoder, bulk, values, MAX_EVENT_BYTES)
    indices = np.arange(len(values))
    if problems:
        indices = np.delete(indices, [problem.index for problem in problems])
    times = [event.ts for event in events]
    try:
        return Decoded(events, np.array(times, np.float64), indices, problems)
    except TypeError:
        millisecond = timedelta(milliseconds=1)
        numbers = [(ts - UNIX_EPOCH) // millisecond if isinstance(ts, datetime) else ts for ts in times]
    decoded = Decoded(events, np.array(numbers, np.float64), indices, problems)
    unreal = np.flatnonzero((decoded.ts_ms < MIN_TS_MS) | (decoded.ts_ms >= MAX_TS_MS)).tolist()
    if unreal:
        decoded.refuse({row: ("invalid", "ts", f"{times[row]} is not from 1973 to 5138") for row in unreal})
    return decoded


def decode_each(
    decoder: "msgspec.json.Decoder[T]", bulk: "msgspec.json.Decoder[T]", values: Values, max_bytes: int | None
) -> tuple[list[T], list[Problem]]:
    if isinstance(values, Lines):
        with suppress(*_DECODE_ERRORS):
            if values.are_braced(max_bytes) and len(events := bulk.decode_lines(values.text.data)) == len(
                values
            ):
                return events, []
        values = values.take(slice(None))
    decode = decoder.decode
    events, problems = [], []
    for index, value in enumerate(values):
        if max_bytes and len(value) > max_bytes:
            cause = f"the event has {len(value):,} bytes; the limit is {max_bytes:,}"
            problems.append(Problem(index, "oversized", None, cause))
            continue
        try:
            # No JSON starts with a zero byte, so one marks Confluent's schema registry framing.
            events.append(decode(value[REGISTRY_HEADER_BYTES:] if value[:1] == b"\0" else value))
        except msgspec.ValidationError as error:
            problems.append(_explain(index, str(error)))
        except _DECODE_ERRORS as error:
            problems.append(Problem(index, "malformed", None, f"not valid JSON: {error}"))
    return events, problems


def _explain(index: int, message: str) -> Problem:
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", message):
        return Problem(index, "invalid", missing[1], "this field is required")
    cause, _, path = message.partition(" - at `$.")
    field = path.removesuffix("`") or None
    if field == "ts" and " >= " in cause:
        cause = "the number is too small for epoch milliseconds; if it is seconds, multiply it by 1000"
    elif field == "ts" and " < " in cause:
        cause = "the number is too large for epoch milliseconds; if it is microseconds, divide it by 1000"
    return Problem(index, "invalid", field, cause)
