"""The logs of a data folder, whether or not a worker is using it."""

from collections.abc import Iterator

from stream_app.audit.logs import Entry, Extent, LogName, Logs, entries_of_parts, pages
from stream_app.engine.log.codec import unpack
from stream_app.engine.log.records import StoredDecisions
from stream_app.engine.log.rows import SAVEPOINT_KEY
from stream_app.engine.log.savepoints import Savepoint, prefix_of
from stream_app.errors import FormatError
from stream_app.runtime.embedded import store as stored


class FolderLogs(Logs):
    def __init__(self, store: stored.Store) -> None:
        self._store = store
        with store.transaction(write=False):
            shards = range(store.shards)
            ends: dict[stored.StoredLog, list[int]] = {
                "tally": [store.end("tally")],
                "shard": [store.end("shard", shard) for shard in shards],
                "decisions": [store.end("decisions", shard) for shard in shards],
            }
            self._policy_rows = store.policy_rows()
        self._ends, saved = ends, self._policy_rows.get(SAVEPOINT_KEY)
        savepoint = unpack(saved, (Savepoint,), "the savepoint") if saved else None
        self.extent = Extent(ends["tally"][0], ends["shard"], ends["shard"], atomic=True, savepoint=savepoint)

    def read(self, log: LogName, shard: int = 0) -> Iterator[Entry]:
        if log == "policies":
            return (Entry(number, data, key) for number, (key, data) in enumerate(self._policy_rows.items()))
        if log == "savepoint":
            prefix = prefix_of(self.extent.tally_positions.start - 1)
            return entries_of_parts(self._store.snapshot_parts(shard, prefix))
        entries = self.read_from(log, shard, 0)
        return map(_opened, entries) if log == "decisions" else entries

    def read_from(self, log: stored.StoredLog, shard: int, start: int) -> Iterator[Entry]:
        # A query that stayed open would keep a live worker from emptying its write-ahead log.
        start = max(start, self.extent.positions[0 if log == "tally" else shard + 1].start)
        end = self._ends[log][shard]
        while start < end:
            page = next(pages(Entry(*row) for row in self._store.read(log, shard, start)), [])
            yield from (entry for entry in page if entry.position < end)
            start = page[-1].position + 1 if page else end


def _opened(entry: Entry) -> Entry:
    what = f"record {entry.position} of the stored decisions"
    try:
        return Entry(entry.position, unpack(entry.data, (StoredDecisions,), what).lines, what)
    except FormatError as error:
        # Passed on as it is, so that an export keeps the evidence and a replay reports it in its turn.
        return Entry(entry.position, entry.data, str(error))
