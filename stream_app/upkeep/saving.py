"""Makes a savepoint, by running the stages from the last one to a later `Save`."""

from collections.abc import Callable, Mapping

from stream_app.audit.digest import LogHash
from stream_app.audit.findings import unbroken
from stream_app.audit.logs import Logs
from stream_app.audit.starting import first_rows, first_state
from stream_app.engine.assign.shard import Shard
from stream_app.engine.assign.snapshots import parts_of
from stream_app.engine.learn.learning import Learn
from stream_app.engine.log.records import Barrier, Epochs, Save, read_shard_record, read_tally_record
from stream_app.engine.log.rows import CHECKPOINT_KEY
from stream_app.engine.log.savepoints import Savepoint, parts_of_rows
from stream_app.engine.policy_table import PolicyTable
from stream_app.errors import FormatError, UnavailableError
from stream_app.stats.learner import ALGORITHM_VERSION

# Takes a shard's number and some of its parts.
Keep = Callable[[int, Mapping[bytes, bytes]], None]


def make_savepoint(logs: Logs, position: int, keep: Keep) -> Savepoint:
    """It holds one shard's state at a time."""
    savepoint, last = _save_rows(logs, position, keep), logs.extent.savepoint
    inherited = set(last.inherited if last else ())
    for number in range(logs.extent.shards):
        inherited |= _save_shard(logs, number, savepoint, keep)
    savepoint.inherited = sorted(inherited)
    return savepoint


def _save_rows(logs: Logs, position: int, keep: Keep) -> Savepoint:
    extent, rows = logs.extent, first_rows(logs)
    learn, running = Learn(PolicyTable(rows)), LogHash(extent, 0)
    for entry in unbroken(logs.read("tally"), extent.tally_positions, "the tally log"):
        record = read_tally_record(entry.data, entry.position)
        running.add(entry.data)
        rows |= learn.apply(entry.position, record).rows
        if entry.position == position and isinstance(record, Save):
            listed = [*PolicyTable({CHECKPOINT_KEY: rows[CHECKPOINT_KEY]}).checkpoint.rows, CHECKPOINT_KEY]
            keep(0, parts_of_rows({key: rows[key] for key in listed}))
            return Savepoint(position, record.at_ms, [], [running.digest()], ends=record.ends)
    raise FormatError(f"record {position} of the tally log is no place to cut at")


def _save_shard(logs: Logs, number: int, savepoint: Savepoint, keep: Keep) -> set[str]:
    """Adds it to the savepoint. Returns the experiments that have epochs of an older algorithm."""
    extent, inherited = logs.extent, set[str]()
    shard, running = Shard(*first_state(logs, number)), LogHash(extent, number + 1)
    for entry in unbroken(logs.read("shard", number), extent.shard_positions(number), f"shard {number}"):
        if entry.position >= extent.acknowledged[number]:  # its output would never be published
            break
        record = read_shard_record(entry.data, number, entry.position)
        running.add(entry.data)
        shard.apply(entry.position, record, silent=True)
        if isinstance(record, Epochs) and record.algorithm < ALGORITHM_VERSION:
            inherited.update(epoch.experiment for epoch in record.epochs)
        if isinstance(record, Barrier) and record.position == savepoint.position:
            keep(number, parts_of(shard))
            savepoint.barriers.append(entry.position)
            savepoint.hashes.append(running.digest())
            savepoint.id_offset = shard.header.id_offset
            return inherited
    raise UnavailableError(f"shard {number} has not come that far in its log")
