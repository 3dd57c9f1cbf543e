"""The policy table: the newest row of each key, whatever order the rows were written in."""

from collections.abc import Mapping, MutableMapping

from msgspec.structs import replace

from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.rows import (
    CHECKPOINT_KEY,
    RESTART_KEY,
    Checkpoint,
    ExperimentRow,
    Figures,
    FreshRow,
    RetentionRow,
    Row,
    SourcesRow,
    read_row,
)
from stream_app.engine.log.savepoints import Savepoint
from stream_app.errors import ArmstreamError
from stream_app.model.config import suggestion
from stream_app.model.published import POLICY_PREFIX, RECEIPT_PREFIX, LivePolicy, Receipt


class PolicyTable:
    def __init__(
        self, stored: Mapping[str, bytes] | None = None, rows: MutableMapping[str, Row] | None = None
    ) -> None:
        """`rows` is where it keeps them: in a Kafka worker, the store of the Faust table."""
        self.rows = {} if rows is None else rows
        # The same by what they are. An experiment's has any later epoch and figures laid over it.
        self.experiments: dict[str, ExperimentRow] = {}
        self.sources, self.retention, self.checkpoint = SourcesRow(), RetentionRow(), Checkpoint()
        self.savepoint: Savepoint | None = None
        # Each experiment's newest figures, and their position.
        self._figures: dict[str, tuple[int, Figures]] = {}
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
                row.put_away(data)
                self._lay_over(key)
            case LivePolicy():
                self._lay_over(row.experiment)
            case FreshRow():
                for name, figures in row.figures.items():
                    if name not in self._figures or self._figures[name][0] < row.position:
                        self._figures[name] = row.position, figures
                        self._lay_over(name)
            case SourcesRow():
                self.sources = row
            case RetentionRow():
                self.retention = row
            case Savepoint():
                self.savepoint = row
            case Checkpoint() if key == CHECKPOINT_KEY:
                self.checkpoint = row

    @property
    def restart_point(self) -> Checkpoint:
        """A checkpoint that was written after all the rows that it lists."""
        row = self.rows.get(RESTART_KEY) if self.checkpoint.is_ahead_of_rows else self.checkpoint
        return row if isinstance(row, Checkpoint) else Checkpoint()

    @property
    def complete_through(self) -> int:
        """The position of the tally log that every row has reached."""
        restart = self.restart_point
        stale = [self.position_of(key) for key, at in restart.rows.items() if self.position_of(key) < at]
        return min([self.checkpoint.position, restart.position, *stale])

    def stored_experiments(self) -> dict[str, ExperimentRow]:
        """With nothing laid over them, and deleted ones too."""
        return {name: row for name, row in self.rows.items() if isinstance(row, ExperimentRow)}

    def position_of(self, key: str) -> int:
        return self.rows[key].position if key in self.rows else -1

    def is_behind(self, savepoint: Savepoint) -> bool:
        """Then learn would need records that may have been cut, so `raise_to` it first."""
        return self.complete_through < savepoint.position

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

    def _lay_over(self, name: str) -> None:
        row, live = self.rows.get(name), self.rows.get(POLICY_PREFIX + name)
        if not isinstance(row, ExperimentRow):
            return
        if row.is_deleted:
            self.experiments.pop(name, None)
            return
        # Rows of one step are written one by one, so the others may be of a design that this has yet to get.
        arms, metrics = len(row.config.arms), len(row.config.metrics)
        if (
            isinstance(live, LivePolicy)
            and live.epoch > row.epoch
            and (live.state, len(live.propensities)) == (row.state, arms)
        ):
            tickets = [round(share * TICKETS) for share in live.propensities.values()]
            by_segment = [[round(share * TICKETS) for share in own] for own in live.segments or []]
            row = replace(
                row, epoch=live.epoch, tickets=tickets, segment_tickets=by_segment or row.segment_tickets
            )
        position, figures = self._figures.get(name, (-1, None))
        if (
            figures
            and position > row.position
            and (len(figures.units), len(figures.so_far)) == (arms, metrics)
        ):
            row = replace(row, fresh=figures, epoch_ms=figures.epoch_ms)
        self.experiments[name] = row
