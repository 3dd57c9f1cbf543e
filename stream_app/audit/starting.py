"""The state that the logs start from: none, or their savepoint's."""

from stream_app.audit.logs import Logs, parts_of_entries
from stream_app.engine.assign.snapshots import Stored, state_of
from stream_app.engine.log.savepoints import rows_of_parts
from stream_app.engine.log.snapshots import ShardHeader
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import FormatError


def first_state(logs: Logs, shard: int) -> Stored:
    if not logs.extent.savepoint:
        return ShardHeader(shard), {}
    header, tables = state_of(shard, _parts(logs, shard))
    if (header.shard, header.position) != (shard, logs.extent.shard_positions(shard).start):
        raise FormatError(f"the savepoint has another state than that of shard {shard} where its log starts")
    return header, tables


def first_rows(logs: Logs) -> dict[str, bytes]:
    """The policy rows that learn goes on from."""
    if not (savepoint := logs.extent.savepoint):
        return {}
    rows = rows_of_parts(_parts(logs, 0))
    table = PolicyTable(rows)
    if table.checkpoint.position != savepoint.position or not table.checkpoint.rows.keys() <= rows.keys():
        raise FormatError("some policy rows of the savepoint are missing")
    return rows


def _parts(logs: Logs, shard: int) -> dict[bytes, bytes]:
    return parts_of_entries(logs.read("savepoint", shard))
