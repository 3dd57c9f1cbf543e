"""Maps a source's Avro or Protobuf records, by way of JSON that holds only what its rules read."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stream_app.engine.route.admission import Experiments
from stream_app.engine.route.formats.framing import SchemaId, Schemas, UnreadableError, unframe
from stream_app.engine.route.formats.holds import Hold, Missing
from stream_app.engine.route.formats.shapes import Convert, Shape, wanted_of
from stream_app.engine.route.mapping import Mapped, Mapper
from stream_app.engine.route.reading import Chunk
from stream_app.engine.route.spans import Spans
from stream_app.model.events import Problem
from stream_app.model.sources import Source

# Of picking from a record that could be decoded.
_PICKING_FAULTS: dict[type[Exception], str] = {
    UnicodeDecodeError: "a string is not UTF-8",
    RecursionError: "the record is nested too deeply",
    AttributeError: "its schema gives a well-known type other fields",
}
PICKING_ERRORS = tuple(_PICKING_FAULTS)


class _Opened(NamedTuple):
    place: int
    shape: Shape
    value: Any


def where_paths(source: Source) -> list[str]:
    return [path for rule in source.rules for path in rule.where]


class Transcoder:
    def __init__(self, mapper: Mapper, schemas: Schemas) -> None:
        self.mapper, self._source, self._schemas = mapper, mapper.source, schemas
        self._where = _pickers(where_paths(mapper.source))
        self._all = _pickers([*where_paths(mapper.source), *mapper.source.value_paths()])

    def map(
        self, chunk: Chunk, experiments: Experiments, missing: Sequence[Missing], holds: dict[int, Hold]
    ) -> Mapped:
        """Up to each partition's first record of an unknown schema, which adds to `holds`.

        `missing` and `holds` go by the chunk's `read`.
        """
        problems: list[Problem] = []
        opened, taken = self._open(chunk, missing, holds, problems)
        opened, lines = _picked(opened, self._where, problems)
        opened, lines = _picked([opened[row] for row in self.mapper.matching(lines)], self._all, problems)
        mapped = self.mapper.map(lines, experiments)
        places = np.array([each.place for each in opened], np.intp)
        for events in filter(len, (mapped.exposures, mapped.outcomes)):
            events.indices = places[events.indices]
        for draft in mapped.drafts:
            draft.record = opened[draft.record].place
        problems += [
            msgspec.structs.replace(each, index=opened[each.index].place) for each in mapped.problems
        ]
        mapped.problems = sorted(problems, key=lambda problem: problem.index)
        mapped.skipped = taken - mapped.matched - len(problems)
        return mapped

    def _open(
        self, chunk: Chunk, missing: Sequence[Missing], holds: dict[int, Hold], problems: list[Problem]
    ) -> tuple[list[_Opened], int]:
        """And how many records are not held."""
        source, headers, opened, taken = self._source, chunk.schema_headers(), [], 0
        format_, lost = source.format, {str(id_) for id_ in source.lost_schemas}
        records = zip(chunk.values.split(), chunk.read.tolist(), chunk.offset.tolist(), strict=True)
        for place, (value, read, offset) in enumerate(records):
            id_: SchemaId | None = None
            try:
                # A record without a value only marks a deletion in a compacted topic.
                if value or place in headers:
                    id_, data = unframe(value, headers.get(place))
                    if schema := self._schemas.get((format_, id_)):
                        if read not in holds:
                            opened.append(_Opened(place, *schema.read(data)))
                    elif str(id_) in lost:
                        raise UnreadableError("the source lists it in lost_schemas")
                    elif missing[read].covers(id_, offset):
                        raise UnreadableError("the registry does not have it")
                    else:
                        holds.setdefault(read, Hold(source, offset)).note(id_, offset)
            except UnreadableError as error:
                if read not in holds:
                    cause = str(error) if id_ is None else f"schema {id_}: {error}"
                    problems.append(Problem(place, "malformed", None, cause))
            taken += read not in holds
        return opened, taken


def _pickers(paths: list[str]) -> Callable[[Shape], Convert]:
    wanted = wanted_of(paths)
    return cache(lambda shape: shape.picker(wanted))


def _picked(
    opened: list[_Opened], picker_of: Callable[[Shape], Convert], problems: list[Problem]
) -> tuple[list[_Opened], Spans]:
    kept, records = [], []
    for each in opened:
        try:
            records.append({} if each.value is None else picker_of(each.shape)(each.value) or {})
            kept.append(each)
        except PICKING_ERRORS as error:
            problems.append(Problem(each.place, "malformed", None, picking_fault(error)))
    return kept, Spans.encoding(records)


def picking_fault(error: Exception) -> str:
    return _PICKING_FAULTS[type(error)]


def json_form(source: Source | None, shape: Shape, value: Any) -> Any:
    """The whole record. A field that the source's rules know by another name is there under both."""
    whole = shape.whole_or_none(value)
    if source and value is not None:
        _add(whole, shape.picker(wanted_of([*where_paths(source), *source.value_paths()]))(value))
    return whole


def _add(whole: Any, picked: Any) -> None:
    for key, below in picked.items() if isinstance(picked, dict) else ():
        if isinstance(whole, list):
            _add(whole[int(key)], below)
        elif key in whole:
            _add(whole[key], below)
        else:
            whole[key] = below
