"""A data folder, seen from another process than its worker."""

from collections.abc import Iterator

from stream_app.engine.policy_table import PolicyTable
from stream_app.runtime.deployment import Deployment
from stream_app.runtime.embedded.store import STORE_VERSION, FolderInUseError, Store


class EmbeddedDeployment(Deployment):
    def __init__(self, store: Store) -> None:
        self.store, self.is_upgraded = store, store.version == STORE_VERSION

    def table(self) -> PolicyTable:
        return PolicyTable(self.store.policy_rows())

    def append(self, record: bytes) -> int:
        if not self.is_upgraded:
            self.store.lock()  # which fails while an older worker runs, since that could not read the record
        with self.store.transaction():
            return self.store.append_to_tally_log(record)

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
