"""What a replay finds."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import msgspec

from stream_app.audit.logs import Entry
from stream_app.errors import ArmstreamError, FormatError, NewerFormatError
from stream_app.model.status import Status

MAX_QUOTED_CHARS = 1_000
# What the stages raise on a record that no worker would write.
UNUSABLE = (ArmstreamError, LookupError, ValueError, ArithmeticError)

T = TypeVar("T")


class Difference(ArmstreamError):
    """The logs, or what was published, are not what the production code makes."""


class Compared(msgspec.Struct):
    """One kind of output."""

    matched: int = 0
    repeats: int = 0
    unpublished: int = 0  # follows from the end of the log, and no worker has written it yet
    first_unpublished: str | None = None
    # Decisions that have expired from their topic; tallies of records before the savepoint;
    # epochs and policy rows of an older algorithm.
    unchecked: int = 0

    def await_publication(self, what: str, count: int = 1) -> None:
        self.unpublished += count
        self.first_unpublished = self.first_unpublished or what


class Counts(msgspec.Struct):
    exposures: int = 0
    outcomes: int = 0
    decisions: Compared = msgspec.field(default_factory=Compared)
    tallies: Compared = msgspec.field(default_factory=Compared)
    epochs: Compared = msgspec.field(default_factory=Compared)
    policy_rows: Compared = msgspec.field(default_factory=Compared)

    def outputs(self) -> dict[str, Compared]:
        return {
            "decisions": self.decisions,
            "tallies": self.tallies,
            "epochs": self.epochs,
            "policy rows": self.policy_rows,
        }


class Report(msgspec.Struct):
    """With a difference, the replay stopped early and the rest is null."""

    ok: bool
    difference: str | None = None
    digest: str | None = None
    counts: Counts | None = None
    experiments: list[Status] | None = None
    savepoint: str | None = None  # the digest that the logs had there, if they start from one
    rewritten: int = 0  # an archive's records of format 1 that had forgotten ids, which the digest covered


def quoted(value: object) -> str:
    """Stored data, short and safe to print."""
    text = repr(value.decode(errors="replace") if isinstance(value, bytes) else value)
    return text if len(text) <= MAX_QUOTED_CHARS else text[:MAX_QUOTED_CHARS] + "..."


def unbroken(entries: Iterable[Entry], positions: range, log: str) -> Iterator[Entry]:
    """Passes on a log that has each of these positions, once and in order."""
    expected, end = positions.start, positions.stop
    for entry in entries:
        if entry.position > expected:
            break
        if entry.position < expected or expected == end:
            raise Difference(f"record {entry.position} of {log} was added")
        yield entry
        expected += 1
    else:
        if expected == end:
            return
    raise Difference(f"record {expected} of {log} is missing")


def decoded(data: bytes, read: Callable[[bytes], T]) -> T:
    """A record that cannot be read is a difference, unless a newer release wrote it."""
    try:
        return read(data)
    except NewerFormatError:
        raise
    except FormatError as error:
        raise Difference(str(error)) from None
