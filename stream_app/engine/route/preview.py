"""What a source would make of a sample, with no deployment."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from stream_app.engine.route.mapping import Mapper
from stream_app.errors import ArmstreamError
from stream_app.model.config import ExperimentConfig, suggestion
from stream_app.model.sources import Source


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
    mapped = mapper.map([record for _, record in found], [config.name for config in experiments] or None)
    records = [PreviewedRecord(line) for line, _ in found]
    for draft in mapped.drafts:
        record = records[draft.record]
        record.fate = "matched"
        (record.outcomes if "metric" in draft.event else record.exposures).append(draft.event)
    for problem in mapped.problems:
        records[problem.index].fate, records[problem.index].error = "refused", problem.describe()
    return Preview(
        source.name, records, list(_warnings(mapper, experiments, Counter(d.rule for d in mapped.drafts)))
    )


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


def _warnings(mapper: Mapper, experiments: list[ExperimentConfig], events: Counter[int]) -> Iterator[str]:
    for number in range(len(mapper.source.rules)):
        if not events[number]:
            yield f"{mapper.rule_name(number)} gave no event from this sample"
    known = {metric.name for config in experiments for metric in config.metrics}
    for metric in dict.fromkeys(rule.metric for rule in mapper.source.outcomes):
        if known and metric not in known:
            yield f"no experiment of this file has the metric {metric!r}{suggestion(metric, known)}"
    yield from mapper.source.cautions()
