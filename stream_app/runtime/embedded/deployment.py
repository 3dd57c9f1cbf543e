"""A data folder, seen from another process than its worker."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from stream_app.engine.log.savepoints import PART_PREFIX, Savepoint
from stream_app.engine.policy_table import PolicyTable
from stream_app.runtime.deployment import Deployment
from stream_app.runtime.embedded.store import STORE_VERSION, FolderInUseError, Store, StoredLog


class EmbeddedDeployment(Deployment):
    def __init__(self, store: Store) -> None:
        self.store, self.is_upgraded = store, store.version == STORE_VERSION

    @property
    def shards(self) -> int:
        return self.store.shards

    def table(self) -> PolicyTable:
        return PolicyTable(self.store.policy_rows())

    def append(self, record: bytes) -> int:
        if not self.is_upgraded:
            self.store.lock()  # which fails while an older worker runs, since that could not read the record
        with self.store.transaction():
            return self.store.append_to_tally_log(record)

    def put_policy_row(self, key: str, data: bytes) -> None:
        with self._brief_transaction():
            self.store.put_policy_rows([(key, data)])

    def snapshot_keys(self, shard: int) -> list[bytes]:
        return self.store.snapshot_keys(shard)

    def live_snapshot(self, shard: int) -> dict[bytes, bytes]:
        return self.store.snapshot_parts_without(shard, PART_PREFIX)

    def put_snapshot_parts(self, shard: int, parts: Mapping[bytes, bytes | None]) -> None:
        for key, data in parts.items():
            with self._brief_transaction():
                self.store.put_snapshot_part(shard, key, data)

    def remove_before(self, savepoint: Savepoint) -> None:
        cuts: list[tuple[StoredLog, int, int]] = [("tally", 0, savepoint.position)]
        for shard, barrier in enumerate(savepoint.barriers):
            cuts += ("shard", shard, barrier), ("decisions", shard, barrier)
        for each in cuts:
            removed = True
            while removed:
                with self._brief_transaction():
                    removed = self.store.remove_some_before(*each)
        self.store.empty_journal()

    @contextmanager
    def _brief_transaction(self) -> Iterator[None]:
        """SQLite keeps no queue of writers, so the worker is left as long a gap in which to get its turn."""
        with self.store.transaction():
            started_s = time.monotonic()
            yield
        time.sleep(time.monotonic() - started_s)

    def close(self) -> None:
        self.store.close()

    def _tables_while_waiting(self) -> Iterator[PolicyTable]:
        for table in super()._tables_while_waiting():
            # Tried each time: the folder's holder may be another command, or a worker that is stopping.
            try:
                self.store.lock()
            except FolderInUseError:
                yield table
            else:
                # No worker runs, so this process takes the command through the stages itself.
                from stream_app.runtime.embedded.pipeline import Pipeline

                yield Pipeline(self.store).table
