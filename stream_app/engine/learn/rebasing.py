"""Moves what learn knows to the start of a new tally log, whose first record is a `Save`."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from stream_app.engine.log.codec import unpack
from stream_app.engine.log.records import Tallies, TopicStart
from stream_app.engine.log.rows import CHECKPOINT_KEY, SOURCES_KEY, Checkpoint, ExperimentRow, Row, pack_row
from stream_app.engine.policy_table import PolicyTable
from stream_app.model.published import Receipt


def rebased_rows(table: PolicyTable, starts: dict[str, TopicStart]) -> dict[str, Row]:
    """Those that learn goes on from, with the checkpoint last."""
    rows: dict[str, Row] = {
        name: replace(_unpacked(name, row), position=0, counted_through={})
        for name, row in sorted(table.rows.items())
        if isinstance(row, ExperimentRow)
    }
    if table.sources.position >= 0:
        rows[SOURCES_KEY] = replace(table.sources, position=0, starts=starts)
    old = table.checkpoint
    checkpoint = Checkpoint(0, dict.fromkeys(rows, 0), {}, old.unmatched, old.next_close_ms)
    return rows | {CHECKPOINT_KEY: checkpoint}


def _unpacked(name: str, row: ExperimentRow) -> ExperimentRow:
    """As it is stored, and not as a table keeps it in memory."""
    return unpack(pack_row(row), (ExperimentRow,), f"the row of {name!r}")


def rebased_receipts(table: PolicyTable) -> list[Receipt]:
    """They keep their order, under negative positions."""
    end = table.checkpoint.position + 1
    return [replace(receipt, position=receipt.position - end) for receipt in table.receipts()]


def rebased_tallies(uncounted: Iterable[Tallies]) -> list[Tallies]:
    """As parts of what each shard's barrier gave."""
    parts, records = Counter[int](), []
    for record in uncounted:
        records.append(replace(record, position=0, part=parts[record.shard]))
        parts[record.shard] += 1
    return records
