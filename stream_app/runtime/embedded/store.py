"""A data folder: the logs, the policy table and the snapshots in one SQLite file."""

import fcntl
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, Literal

from stream_app.errors import ArmstreamError, FormatError, NewerFormatError, UnavailableError

STORE_VERSION = 2  # the tables of version 1, and perhaps the ledger; the records may be newer
APPLICATION_ID = int.from_bytes(b"ARMS")
FILE_NAME = "armstream.sqlite"
UNFINISHED_NAME = "restoring.sqlite"
BUSY_TIMEOUT_S = 30
JOURNAL_WAIT_MS = 100  # writers wait meanwhile
REMOVED_BYTES_AT_ONCE = 1024 * 1024

# A value that was edited by hand may have become text. As bytes it fails its checksum, by name.
DATA = "CAST(data AS BLOB)"

StoredLog = Literal["shard", "tally", "decisions"]
SCHEMA = [
    "CREATE TABLE deployment (shards INTEGER NOT NULL)",
    "CREATE TABLE logs (log TEXT, part INTEGER, position INTEGER, data BLOB NOT NULL,"
    " PRIMARY KEY (log, part, position))",
    "CREATE TABLE policies (key TEXT PRIMARY KEY, data BLOB NOT NULL)",
    "CREATE TABLE snapshots (shard INTEGER, key BLOB, data BLOB NOT NULL, PRIMARY KEY (shard, key))",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {STORE_VERSION}",
]
# Made by the first worker that has a webhook.
LEDGER = "CREATE TABLE IF NOT EXISTS notified (experiment TEXT PRIMARY KEY, data BLOB NOT NULL)"


class FolderInUseError(ArmstreamError):
    pass


def lock_folder(folder: Path, holder: str) -> IO[bytes]:
    """It holds until the file is closed. `holder` is who the error names."""
    lock = (folder / "lock").open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise FolderInUseError(f"the data folder {folder} is in use by {holder}") from None
    return lock


class Store:
    """With no folder it lives in memory. `shards` matters only when the store is created."""

    def __init__(
        self,
        folder: Path | None,
        *,
        create: bool = False,
        shards: int | None = None,
        file_name: str = FILE_NAME,
    ) -> None:
        self.folder = folder
        self.path = folder / file_name if folder else Path(":memory:")
        self._lock: IO[bytes] | None = None
        if folder and (folder / UNFINISHED_NAME).exists() and not self.path.exists():
            raise ArmstreamError(f"a restore into {folder} has not finished; wait for it, or run it again")
        if folder and not create and not self.path.is_file():
            raise ArmstreamError(f"{folder} is not an armstream data folder: it has no {FILE_NAME}")
        with self._translating():
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                self.path, BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
            )
            self._db.execute("PRAGMA synchronous = FULL")
            self._db.execute("PRAGMA secure_delete = ON")  # what is cut has units' ids
            if create and not self._value("SELECT count(*) FROM sqlite_schema"):
                self._create(shards or 1)
            self.version = self._value("PRAGMA user_version")
            self._check_version()
            self.shards = self._value("SELECT coalesce(max(shards), 0) FROM deployment")
        if self.shards < 1:
            raise FormatError(f"{self.path} is damaged: its number of shards is missing")
        if shards not in (None, self.shards):
            raise ArmstreamError(
                f"{folder} was created with {self.shards} shards, and cannot change to {shards}"
            )

    def close(self) -> None:
        self._db.close()
        if self._lock:
            self._lock.close()

    def lock(self) -> None:
        """Become the one process that runs the stages on this folder."""
        if self.folder is None or self._lock:
            return
        holder = "another process" if self.version == STORE_VERSION else "an older release; stop it first"
        with self._translating():
            self._lock = lock_folder(self.folder, holder)
        if self.version < STORE_VERSION:  # so that an older release refuses the folder from now on
            with self.transaction():
                self._db.execute(f"PRAGMA user_version = {STORE_VERSION}")
            self.version = STORE_VERSION

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """All of the block's writes are durable when it ends, or none is. Its reads see one moment."""
        if self._db.in_transaction and not write:
            yield
            return
        with self._translating():
            self._db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with self._db:
                yield

    def end(self, log: StoredLog, part: int = 0) -> int:
        """The position after the last record."""
        query = "SELECT coalesce(max(position), -1) + 1 FROM logs WHERE log = ? AND part = ?"
        return self._value(query, log, part)

    def put(self, log: StoredLog, part: int, position: int, data: bytes) -> None:
        self._db.execute("INSERT INTO logs VALUES (?, ?, ?, ?)", (log, part, position, data))

    def append_to_tally_log(self, data: bytes) -> int:
        position = self.end("tally")
        self.put("tally", 0, position, data)
        return position

    def read(self, log: StoredLog, part: int = 0, start: int = 0) -> Iterator[tuple[int, bytes]]:
        query = (
            f"SELECT position, {DATA} FROM logs"
            " WHERE log = ? AND part = ? AND position >= ? ORDER BY position"
        )
        with self._translating():
            yield from self._db.execute(query, (log, part, start))

    def remove_some_before(self, log: StoredLog, part: int, stop: int) -> bool:
        """Whether there were any."""
        where, size, last = "FROM logs WHERE log = ? AND part = ? AND position", 0, None
        query = f"SELECT position, length(data) {where} < ? ORDER BY position"
        with closing(self._db.execute(query, (log, part, stop))) as oldest:
            for last, length in oldest:  # noqa: B007 - it is used below
                if (size := size + length) > REMOVED_BYTES_AT_ONCE:
                    break
        return bool(self._db.execute(f"DELETE {where} <= ?", (log, part, last)).rowcount)

    def empty_journal(self) -> None:
        """The write-ahead log has old copies of pages. It stays while a reader needs it."""
        with self._translating():
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            self._db.execute(f"PRAGMA busy_timeout = {JOURNAL_WAIT_MS}")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._db.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_S * 1_000}")

    def has_policy_row(self, key: str) -> bool:
        with self._translating():
            return bool(self._value("SELECT count(*) FROM policies WHERE key = ?", key))

    def policy_rows(self) -> dict[str, bytes]:
        with self._translating():
            return dict(self._db.execute(f"SELECT key, {DATA} FROM policies ORDER BY rowid"))

    def put_policy_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        query = "INSERT INTO policies VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET data = excluded.data"
        self._db.executemany(query, rows)

    def snapshot_keys(self, shard: int) -> list[bytes]:
        with self._translating():
            return [key for (key,) in self._db.execute("SELECT key FROM snapshots WHERE shard = ?", (shard,))]

    def snapshot_parts(self, shard: int, prefix: bytes = b"") -> dict[bytes, bytes]:
        """Those whose keys have this prefix, without it."""
        query = f"SELECT key, {DATA} FROM snapshots WHERE shard = ? AND substr(key, 1, ?) = ?"
        with self._translating():
            found = self._db.execute(query, (shard, len(prefix), prefix))
            return {key.removeprefix(prefix): data for key, data in found}

    def snapshot_parts_without(self, shard: int, prefix: bytes) -> dict[bytes, bytes]:
        query = f"SELECT key, {DATA} FROM snapshots WHERE shard = ? AND substr(key, 1, ?) != ?"
        with self._translating():
            return dict(self._db.execute(query, (shard, len(prefix), prefix)))

    def put_snapshot_part(self, shard: int, key: bytes, data: bytes | None) -> None:
        if data is None:
            self._db.execute("DELETE FROM snapshots WHERE shard = ? AND key = ?", (shard, key))
        else:
            self._db.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?, ?)", (shard, key, data))

    def ledger_entries(self) -> dict[str, bytes]:
        self._db.execute(LEDGER)
        return dict(self._db.execute(f"SELECT experiment, {DATA} FROM notified"))

    def put_ledger_entry(self, experiment: str, data: bytes | None) -> None:
        if data is None:
            self._db.execute("DELETE FROM notified WHERE experiment = ?", (experiment,))
        else:
            self._db.execute("INSERT OR REPLACE INTO notified VALUES (?, ?)", (experiment, data))

    def _create(self, shards: int) -> None:
        self._db.execute("PRAGMA journal_mode = WAL")
        with self.transaction():
            if not self._value("SELECT count(*) FROM sqlite_schema"):
                for statement in SCHEMA:
                    self._db.execute(statement)
                self._db.execute("INSERT INTO deployment VALUES (?)", (shards,))

    def _check_version(self) -> None:
        if self._value("PRAGMA application_id") != APPLICATION_ID:
            raise FormatError(f"{self.path} is not an armstream database")
        if self.version > STORE_VERSION:
            raise NewerFormatError.of(self.version, STORE_VERSION, str(self.path))

    def _value(self, query: str, *parameters: object) -> int:
        return int(self._db.execute(query, parameters).fetchone()[0])

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise UnavailableError(f"cannot use {self.path}: {error}") from None
        except sqlite3.DatabaseError as error:
            raise FormatError(f"{self.path} is damaged: {error}") from None
