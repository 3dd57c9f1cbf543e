"""The members of many JSON objects, as a column for each key; and what is wrong with the other records."""

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from stream_app.engine.route import scanning
from stream_app.engine.route.coded import Coded
from stream_app.engine.route.json_values import DECODE_ERRORS, value_of
from stream_app.engine.route.spans import Spans
from stream_app.engine.texts import Integers, packed_ids
from stream_app.model.events import Problem

NO_LIMIT = scanning.BROKEN

_NOT_JSON = re.compile(rb'"\s*:\s*(NaN|-?Infinity|undefined|None|True|False)\b')
_check_object = msgspec.json.Decoder(msgspec.defstruct("Record", [])).decode


class Others(NamedTuple):
    """Members that were not asked for."""

    rows: Integers
    keys: Coded[object]  # text, unless it is unreadable
    values: Spans


@dataclass(slots=True)
class Members:
    count: int
    columns: dict[str, Spans]  # a key that no record has may be left out
    broken: list[int]  # the rows that are no valid object, and so have no members
    others: Others | None = None

    def __getitem__(self, key: str) -> Spans:
        return self.columns[key] if key in self.columns else Spans.absent(self.count)

    def take(self, rows: list[int]) -> "Members":
        """Of valid objects, and without the others."""
        places = np.array(rows)
        return Members(len(rows), {key: column.take(places) for key, column in self.columns.items()}, [])


class MemberFinder:
    def __init__(self, keys: Iterable[str], max_bytes: int = NO_LIMIT, *, lists_others: bool = False) -> None:
        self._keys, self._max_bytes, self._lists_others = list(dict.fromkeys(keys)), max_bytes, lists_others
        self._bits = [1 << min(number, scanning.LAST_BIT) for number in range(len(self._keys))]
        packed = packed_ids(self._keys)
        self._asked = max_bytes, packed.joined, packed.packed_lengths

    def find(self, objects: Spans) -> Members:
        text, count = objects.text, len(objects)
        found, broken = np.zeros((len(self._keys), count, 2), np.int64), np.empty(count, bool)
        listed, others, brackets = 2 * count, None, np.empty(scanning.MAX_DEPTH, np.uint8)
        while others is None or listed > others.shape[1]:
            others = np.empty((3, listed, 2), np.int64)
            present, listed, any_is_broken = scanning.find_members(
                text, objects.bounds, *self._asked, found, others, self._lists_others, broken, brackets
            )
        members = Members(count, {}, broken.nonzero()[0].tolist() if any_is_broken else [])
        if listed:
            keys = Coded.of(Spans(text, others[0, :listed])).map(value_of)
            members.others = Others(others[2, :listed, 0], keys, Spans(text, others[1, :listed]))
            present |= self._take_escaped(members.others, found)
        for number, bit in enumerate(self._bits):
            if present & bit:
                members.columns[self._keys[number]] = Spans(text, found[number])
        return members

    def problems(self, records: Spans, members: Members) -> list[Problem]:
        return [self._problem(row, records[row]) for row in members.broken]

    def _take_escaped(self, others: Others, found: Integers) -> int:
        """Moves to `found` the wanted members whose keys were spelt with escapes, and returns those keys."""
        present = 0
        for code, key in enumerate(others.keys.values):
            if key in self._keys:
                number, own = self._keys.index(key), others.keys.codes == code
                # Of two members with one key, the later counts.
                np.maximum.at(found[number], others.rows[own], others.values.bounds[own])
                present |= self._bits[number]
        return present

    def _problem(self, row: int, record: bytes) -> Problem:
        if len(record) > self._max_bytes:
            cause = f"the event has {len(record):,} bytes; the limit is {self._max_bytes:,}"
            return Problem(row, "oversized", None, cause)
        try:
            _check_object(unframed(record))
        except msgspec.ValidationError as error:
            return Problem(row, "invalid", None, str(error))
        except DECODE_ERRORS as error:
            return Problem(row, "malformed", None, why_not_json(record, error))
        return Problem(row, "malformed", None, f"it is nested over {scanning.MAX_DEPTH} levels deep")


def unframed(record: bytes) -> bytes:
    return record[scanning.after_framing(record, 0, len(record)) :]


def why_not_json(text: bytes, error: Exception) -> str:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "not valid JSON: it is in UTF-16; send UTF-8"
    word = _NOT_JSON.search(text)
    return f"not valid JSON: {error}" + (f"; JSON has no {word[1].decode()}" if word else "")
