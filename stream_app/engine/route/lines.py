"""Many JSON records, and how they are parsed: in one call where that is safe, and else one by one."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled
from stream_app.model.events import Problem

REGISTRY_HEADER_BYTES = 5
DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)

T = TypeVar("T")

_OPENING, _CLOSING = b"{}"
_encode_lines = msgspec.json.Encoder().encode_lines
_NOT_JSON = re.compile(rb'"\s*:\s*(NaN|-?Infinity|undefined|None|True|False)\b')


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

    def __getitem__(self, places: slice) -> "Lines":
        """Some events in a row, at least one, in the same buffer."""
        start, ends = self.ends[places.start - 1] + 1 if places.start else 0, self.ends[places]
        return Lines(self.text[start : ends[-1] + 1], ends - start)

    def sizes(self) -> NDArray[np.int64]:
        sizes = self.ends.copy()
        sizes[1:] -= self.ends[:-1] + 1
        return sizes

    def take(self, places: list[int] | slice) -> list[bytes]:
        text, ends = self.text.data, self.ends[places]
        bounds = zip((ends - self.sizes()[places]).tolist(), ends.tolist(), strict=True)
        return [bytes(text[start:stop]) for start, stop in bounds]

    def are_braced(self, max_bytes: int | None) -> bool:
        """If so, no JSON value can run from one event into the next: "}", a newline and "{" is valid
        neither inside a string nor inside an array or object."""
        return _are_braced(self.text, self.ends, len(self.text) if max_bytes is None else max_bytes)


@compiled
def _are_braced(text: NDArray[np.uint8], ends: NDArray[np.int64], max_bytes: int) -> bool:
    start = 0
    for end in ends:
        if not (0 < end - start <= max_bytes and text[start] == _OPENING and text[end - 1] == _CLOSING):
            return False
        start = end + 1
    return True


Values = Sequence[bytes] | Lines


def unframed(value: bytes) -> bytes:
    # No JSON starts with a zero byte, so one marks Confluent's schema registry framing.
    return (value[REGISTRY_HEADER_BYTES:] if value[:1] == b"\0" else value).removeprefix(codecs.BOM_UTF8)


def decode_all(decoder: "msgspec.json.Decoder[T]", values: Values, max_bytes: int | None) -> list[T] | None:
    """None if any of them fails."""
    try:
        if isinstance(values, Lines):
            if values.are_braced(max_bytes):
                records = decoder.decode_lines(values.text.data)
                return records if len(records) == len(values) else None
            values = values.take(slice(None))
        if max_bytes is None or max(map(len, values), default=0) <= max_bytes:
            return list(map(decoder.decode, map(unframed, values)))
    except DECODE_ERRORS:
        pass
    return None


def decode_each(
    decoder: "msgspec.json.Decoder[T]", values: Values, max_bytes: int | None
) -> tuple[list[T], list[Problem]]:
    if (records := decode_all(decoder, values, max_bytes)) is not None:
        return records, []
    records, problems = [], []
    for index, value in enumerate(values.take(slice(None)) if isinstance(values, Lines) else values):
        if max_bytes and len(value) > max_bytes:
            cause = f"the event has {len(value):,} bytes; the limit is {max_bytes:,}"
            problems.append(Problem(index, "oversized", None, cause))
            continue
        try:
            records.append(decoder.decode(unframed(value)))
        except msgspec.ValidationError as error:
            cause, _, path = str(error).partition(" - at `$.")
            problems.append(Problem(index, "invalid", path.removesuffix("`") or None, cause))
        except DECODE_ERRORS as error:
            problems.append(Problem(index, "malformed", None, why_not_json(value, error)))
    return records, problems


def why_not_json(text: bytes, error: Exception) -> str:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "not valid JSON: it is in UTF-16; send UTF-8"
    word = _NOT_JSON.search(text)
    return f"not valid JSON: {error}" + (f"; JSON has no {word[1].decode()}" if word else "")
