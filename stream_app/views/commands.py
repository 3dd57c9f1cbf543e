"""An experiment's history of commands, and what one did."""

from msgspec.structs import replace

from stream_app.engine.learn.figures import open_units
from stream_app.engine.log.rows import ExperimentRow
from stream_app.engine.policy_table import PolicyTable
from stream_app.model.published import Receipt


def history_of(table: PolicyTable, name: str) -> list[Receipt]:
    """Oldest first. Of a file that was applied, only this experiment's part."""
    return [_own_part(receipt, name) for receipt in table.receipts() if name in receipt.experiments]


def sender(receipt: Receipt) -> str:
    return f"{receipt.who}, through {receipt.by}" if receipt.who and receipt.by else receipt.who or receipt.by


def open_at_command(before: ExperimentRow, after: ExperimentRow) -> int:
    """The units that had an open window. By the later row, since on Kafka the earlier one may lag."""
    return open_units(replace(after, state=before.state))


def _own_part(receipt: Receipt, name: str) -> Receipt:
    return replace(
        receipt,
        command=f"apply {name}" if receipt.command.startswith("apply ") else receipt.command,
        experiments=[name],
        changes={name: receipt.changes[name]} if name in receipt.changes else {},
    )
