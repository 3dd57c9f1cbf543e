"""The policy table: the newest row of each key, whatever order the rows were written in."""

from collections.abc import Mapping, MutableMapping

from stream_app.engine.log.rows import Checkpoint, ExperimentRow, RetentionRow, Row, SourcesRow, read_row
from stream_app.engine.log.savepoints import Savepoint
from stream_app.errors import ArmstreamError
from stream_app.model.config import suggestion
from stream_app.model.published import RECEIPT_PREFIX, Receipt


class PolicyTable:
    def __init__(
        self, stored: Mapping[str, bytes] | None = None, rows: MutableMapping[str, Row] | None = None
    ) -> None:
        """`rows` is where it keeps them: in a Kafka worker, the store of the Faust table."""
        self.rows = {} if rows is None else rows
        # The same objects, by what they are.
        self.experiments: dict[str, ExperimentRow] = {}
        self.sources, self.retention, self.checkpoint = SourcesRow(), RetentionRow(), Checkpoint()
        self.savepoint: Savepoint | None = None
        self.next_offset = 0  # of its changelog
        # Keys whose last row in the changelog is a zombie's. Compaction would keep only that one.
        self.overwritten: set[str] = set()
        for key, data in (stored or {}).items():
            self.offer(key, data)

    def follow(self, offset: int, key: str, data: bytes) -> None:
        """Take the changelog's records in order. Those that it has seen are passed over."""
        if offset >= self.next_offset:
            self.offer(key, data)
            self.next_offset = offset + 1

    def offer(self, key: str, data: bytes) -> None:
        row, held = read_row(key, data), self.rows.get(key)
        if held is not None and row.position < held.position:
            self.overwritten.add(key)
            return
        self.overwritten.discard(key)
        self.rows[key] = row
        match row:
            case ExperimentRow():
                self.experiments[key] = row
            case SourcesRow():
                self.sources = row
            case RetentionRow():
                self.retention = row
            case Savepoint():
                self.savepoint = row
            case Checkpoint():
                self.checkpoint = row

    def raise_to(self, saved: Mapping[str, bytes]) -> None:
        """Take those of a savepoint's rows that are newer, and have them written again."""
        for key, data in saved.items():
            if key not in self.rows or self.rows[key].position < read_row(key, data).position:
                self.offer(key, data)
                self.overwritten.add(key)

    def find(self, name: str) -> ExperimentRow:
        if name not in self.experiments:
            raise ArmstreamError(f"there is no experiment {name!r}{suggestion(name, self.experiments)}")
        return self.experiments[name]

    def receipts(self) -> list[Receipt]:
        return sorted(
            (row for row in self.rows.values() if isinstance(row, Receipt)), key=lambda row: row.position
        )

    def receipt(self, position: int) -> Receipt | None:
        row = self.rows.get(f"{RECEIPT_PREFIX}{position}")
        return row if isinstance(row, Receipt) else None
