"""A source's preview in words."""

from collections import Counter
from collections.abc import Iterator

from stream_app.engine.route.preview import Preview


def preview_lines(preview: Preview) -> Iterator[str]:
    for record in preview.records:
        for kind, events in (("exposure", record.exposures), ("outcome", record.outcomes)):
            for event in events:
                fields = " ".join(f"{name}={value!r}" for name, value in event.items())
                yield f"{record.line}: {kind} {fields}"
        if record.fate != "matched":
            yield f"{record.line}: {record.fate}, {record.error or 'since it matches no rule'}"
    fates = Counter(record.fate for record in preview.records)
    counts = ", ".join(f"{fates[fate]:,} {fate}" for fate in ("matched", "skipped", "refused"))
    yield f"\nSource {preview.source!r}: {counts}."
    yield from (f"Warning: {warning}" for warning in preview.warnings)
