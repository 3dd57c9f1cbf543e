"""Dead letters that are piling up, as a warning. It is of the deployment, so every status has it."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stream_app.model import wording
from stream_app.model.status import DataWarning, Status

LATELY_MINUTES = 30


class Pile(NamedTuple):
    """One topic's recent dead letters. No text here is from a record, which may hold personal data."""

    topic: str
    source: str | None
    letters: int
    is_estimate: bool
    latest_ms: int
    cause: str  # the commonest
    needs_source: bool  # whether they may be another system's records, and not faulty events

    def warning(self) -> DataWarning:
        origin = f"topic {self.topic}" + (f" (source {self.source})" if self.source else "")
        text = (
            f"Dead letters are piling up: {'about ' * self.is_estimate}{self.letters:,} records of {origin} "
            f"were refused in the last {LATELY_MINUTES} minutes, the latest at "
            f"{wording.date_and_time(self.latest_ms)}. The commonest cause: {self.cause}. "
            "List them with `armstream dead-letters`."
        )
        if self.needs_source:
            text += (
                " If the records have another shape altogether, such as Segment's, read their topic "
                "with a source instead; `armstream sources try` shows what it would make of them."
            )
        return DataWarning("dead_letters", text, None, holds_back=False)


def with_piles(status: Status, piles: Sequence[Pile]) -> Status:
    return replace(status, warnings=[*status.warnings, *map(Pile.warning, piles)])
