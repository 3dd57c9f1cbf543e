"""A data folder that is being restored. Its file has another name until it is whole."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from stream_app.engine.log.records import TopicStart
from stream_app.errors import ArmstreamError, UnavailableError
from stream_app.runtime.destination import Destination, Origin
from stream_app.runtime.embedded.store import FILE_NAME, UNFINISHED_NAME, Store, lock_folder
from stream_app.runtime.files import give_name


class FolderDestination(Destination):
    _store: Store

    def __init__(self, folder: Path) -> None:
        self._folder, self._held = folder, ExitStack()

    def begin(self, origin: Origin) -> dict[str, TopicStart]:
        folder = self._folder
        try:
            self._refuse_if_occupied()
            folder.mkdir(parents=True, exist_ok=True)
            self._held.enter_context(lock_folder(folder, "another process"))
            # Emptied and not removed, so that it never stops keeping workers out.
            (folder / UNFINISHED_NAME).write_bytes(b"")
            self._refuse_if_occupied()
            # SQLite would take the journal of a deleted database for that of the new one.
            for name in (UNFINISHED_NAME, FILE_NAME):
                for journal in ("wal", "shm", "journal"):
                    (folder / f"{name}-{journal}").unlink(missing_ok=True)
        except OSError as error:
            raise self._unusable(error) from None
        store = Store(folder, create=True, shards=origin.shards, file_name=UNFINISHED_NAME)
        self._store = self._held.enter_context(closing(store))
        return {}

    def put_shard(self, number: int, first_record: bytes, parts: Mapping[bytes, bytes]) -> None:
        with self._store.transaction():
            self._store.put("shard", number, 0, first_record)
            for key, data in parts.items():
                self._store.put_snapshot_part(number, key, data)

    def finish(self, tally_records: Sequence[bytes], policy_rows: Mapping[str, bytes]) -> None:
        store = self._store
        with store.transaction():
            for record in tally_records:
                store.append_to_tally_log(record)
            store.put_policy_rows(policy_rows.items())
        store.empty_journal()  # which, unlike closing, says if the disk is full
        store.close()
        try:
            give_name(store.path, self._folder / FILE_NAME)
        except OSError as error:
            self._refuse_if_occupied()
            raise self._unusable(error) from None

    def close(self) -> None:
        self._held.close()

    def _refuse_if_occupied(self) -> None:
        if (self._folder / FILE_NAME).exists():
            raise ArmstreamError(f"{self._folder} holds a deployment; restore into a new --data-dir")

    def _unusable(self, error: OSError) -> UnavailableError:
        return UnavailableError(f"cannot use {self._folder}: {error.strerror or error}")
