"""The notifications' ledger, in the data folder."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

from stream_app.runtime.embedded.store import Store
from stream_app.runtime.notify.courier import Sink
from stream_app.runtime.notify.ledger import Ledger


class FolderLedger:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def load(self) -> Mapping[str, bytes]:
        with self._store.transaction():
            return self._store.ledger_entries()

    async def save(self, entries: Mapping[str, bytes | None]) -> None:
        with self._store.transaction():
            for name, data in entries.items():
                self._store.put_ledger_entry(name, data)

    @asynccontextmanager
    async def opening(self) -> AsyncIterator[tuple[Ledger, list[Sink]]]:
        yield self, []
