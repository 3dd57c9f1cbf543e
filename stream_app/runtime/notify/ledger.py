"""What has been announced of each experiment, and what is yet to be delivered."""

from collections.abc import Mapping
from typing import Protocol

import msgspec

from stream_app.errors import FormatError, NewerFormatError
from stream_app.model.notification import Notification, PreviousVerdict

ENTRY_VERSION = 1


class Ledger(Protocol):
    """Packed entries, by experiment."""

    async def load(self) -> Mapping[str, bytes]: ...

    async def save(self, entries: Mapping[str, bytes | None]) -> None:
        """Return once they are durable. None removes one."""


class Undelivered(msgspec.Struct):
    notification: Notification
    sinks: list[str]


class Breach(msgspec.Struct):
    """The last time that an arm went past a guardrail."""

    id: str
    cleared_ms: int | None = None


class Entry(msgspec.Struct):
    version: int = ENTRY_VERSION
    verdict: PreviousVerdict | None = None
    verdict_id: str = ""
    rested_ms: int = 0  # when it may again have a whole burst of changes
    breaches: dict[str, Breach] = {}  # by arm
    outbox: list[Undelivered] = []
    dissent: list[tuple[int, int]] = []  # all of this run: a segment's id, and the arm that it prefers
    dissent_rested_ms: int = 0


class _Versioned(msgspec.Struct):
    version: int


def pack_entry(entry: Entry) -> bytes:
    return msgspec.json.encode(entry)


def read_entry(name: str, data: bytes) -> Entry:
    what = f"the notifications' entry for {name!r}"
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) > ENTRY_VERSION:
            raise NewerFormatError.of(version, ENTRY_VERSION, what)
        return msgspec.json.decode(data, type=Entry)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise FormatError(f"{what} is damaged: {error}") from None
