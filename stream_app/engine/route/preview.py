"""What a source would make of a sample, with no deployment."""

import re
import unicodedata
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.route.mapping import Mapper
from stream_app.errors import ArmstreamError
from stream_app.model.config import ExperimentConfig
from stream_app.model.definitions import Definitions
from stream_app.model.sources import Scalar, Source


class PreviewedRecord(msgspec.Struct):
    line: int
    fate: Literal["matched", "skipped", "refused"] = "skipped"
    exposures: list[dict[str, Any]] = []
    outcomes: list[dict[str, Any]] = []
    error: str | None = None


class Preview(msgspec.Struct):
    source: str
    records: list[PreviewedRecord]
    warnings: list[str]


def preview(source: Source, experiments: list[ExperimentConfig], sample: bytes) -> Preview:
    """Events are checked against the experiments, if any are given."""
    found, mapper = list(_records(sample)), Mapper(source)
    texts = [record for _, record in found]
    mapped = mapper.map(texts, {config.name: ExperimentRow.new(config, 0) for config in experiments} or None)
    records = [PreviewedRecord(line) for line, _ in found]
    for place, event in mapped.events_as_read():
        record = records[place]
        record.fate = "matched"
        (record.outcomes if "metric" in event else record.exposures).append(event)
    for problem in mapped.problems:
        records[problem.index].fate, records[problem.index].error = "refused", problem.describe()
    silent = sorted(set(range(len(source.rules))) - {draft.rule for draft in mapped.drafts})
    warnings = [f"{mapper.rule_name(rule)} gave no event from this sample" for rule in silent]
    warnings += [*_near_misses(mapper, texts), *Definitions(experiments, [source]).cautions()]
    return Preview(source.name, records, warnings)


def _records(sample: bytes) -> Iterator[tuple[int, bytes]]:
    """Each with the line that it starts on."""
    if b"\0" in sample[:4]:
        raise ArmstreamError("the sample is not UTF-8 text; save it as UTF-8")
    try:
        values = msgspec.json.Decoder(msgspec.Raw).decode_lines(sample)  # which may each span lines
        if len(values) == 1 and sample.lstrip().startswith(b"["):
            values = msgspec.json.decode(sample, type=list[msgspec.Raw])
        records = list(map(bytes, values))
    except (msgspec.DecodeError, RecursionError):
        records = [line for line in sample.splitlines() if line.strip()]
    start, end, line = 0, 0, 1
    for record in records:
        found = sample.index(record, end)
        start, end, line = found, found + len(record), line + sample.count(b"\n", start, found)
        yield line, record


def _near_misses(mapper: Mapper, records: list[bytes]) -> Iterator[str]:
    """Values that differ from one in `where` only in letter case, spaces or punctuation."""
    asked = [
        (path, value)
        for rule in mapper.source.rules
        for path, values in rule.where.items()
        for value in values
    ]
    wanted = {(path, _folded(value)): value for path, value in asked}
    for path, column in mapper.values_asked_for(records).items():
        for found in dict.fromkeys(value for value in column if isinstance(value, Scalar)):
            if (path, found) not in asked and (path, _folded(found)) in wanted:
                near = wanted[path, _folded(found)]
                yield f"{path} is {found!r} in the sample, which does not match {near!r}"


def _folded(value: Scalar) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", str(value)).casefold())
