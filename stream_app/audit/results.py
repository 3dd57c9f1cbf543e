"""The rows of the archive's tables, from what a shard does."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from stream_app.audit import tables
from stream_app.audit.blocks import strings, taking
from stream_app.audit.outcome_rows import OutcomeRows
from stream_app.audit.runs import CurrentRuns
from stream_app.audit.tables import coded, joined
from stream_app.engine.assign.decisions import NEW, REPEAT, STICKY, Decisions
from stream_app.engine.assign.inspection import InspectedShard
from stream_app.engine.assign.shard import Output
from stream_app.engine.assign.snapshots import Stored
from stream_app.engine.assign.trace import DRAW, REWARD, UNIT, Closed, Trace
from stream_app.engine.compiled import compiled_unchecked
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import Rows, ShardRecord
from stream_app.engine.texts import Bytes, Integers, Texts, copy_bytes, gather
from stream_app.model.config import ExperimentConfig
from stream_app.model.reasons import Reason

_REASONS = pa.array(get_args(Reason))
_ROW_DIGITS = 10
_ZERO = ord("0")


class _UnitIds:
    """By serial, since a shard holds only their hashes."""

    def __init__(self, unnamed: int) -> None:
        """The first units may be a savepoint's, whose ids went with the logs."""
        self._text, self._bounds = bytearray(), bytearray(8 * (unnamed + 1))

    def extend(self, text: Bytes, bounds: Integers, indices: Integers) -> None:
        ends, chosen = gather(text, bounds, indices)
        self._bounds += (ends[1:] + len(self._text)).data
        self._text += chosen.data

    def take(self, serials: Integers) -> pa.Array:
        return tables.ids(
            *gather(np.frombuffer(self._text, np.uint8), np.frombuffer(self._bounds, np.int64), serials)
        )


class Results:
    """Rows wait until there are enough to be worth a call to Arrow."""

    def __init__(self, state: Stored, out: tables.Tables, current: CurrentRuns) -> None:
        self._shard, self._out = InspectedShard(*state), out
        self._ids, self._names = _UnitIds(self._shard.saved_units), tables.Names(self._shard.configs, current)
        self._outcomes = OutcomeRows(self._shard, self._names, out) if "outcomes" in out.names else None
        self._blocks: list[tuple[bytes, Rows, Decisions, bytes]] = []
        self._closed: list[tuple[bytes, bytes]] = []
        self._block_rows = self._closed_rows = 0

    def close(self) -> None:
        if self._outcomes:
            self._outcomes.close()

    def apply(self, position: int, record: ShardRecord) -> Output:
        with taking(position, self._shard.number):
            output, trace = self._shard.trace(position, record)
        self._add(output.decisions, trace)
        if self._outcomes:
            self._outcomes.add(position, record, trace)
        return output

    def _add(self, decisions: Decisions | None, trace: Trace) -> None:
        if decisions:
            times = decisions.block.rows["ts"].copy()
            self._blocks.append((decisions.id_start, times, decisions, trace.draws.tobytes()))
            self._block_rows += len(decisions.reasons) + 8  # a block's own overhead
            if self._block_rows >= tables.BATCH_ROWS:
                self._flush_decisions()
        for closed in trace.closed:
            rewards = _with_zeros(closed, self._shard.configs)
            rewards["unit"] += self._closed_rows
            self._closed.append((closed.units.tobytes(), rewards.tobytes()))
            self._closed_rows += len(closed.units)
            if self._closed_rows >= tables.BATCH_ROWS:
                self._flush_closed()
        if trace.dropped:
            # Several experiments may end in one record.
            self._write_unclosed(np.sort(np.concatenate(trace.dropped), order="serial"), "dropped")

    def finish(self) -> None:
        self._write_unclosed(self._shard.open_units(), "open")
        if self._outcomes:
            self._outcomes.finish()

    def _write_unclosed(self, units: Rows, state: str) -> None:
        self._flush_closed()
        units = units.compress(units["leads"])
        for start in range(0, len(units), tables.BATCH_ROWS):
            self._write_units(units[start : start + tables.BATCH_ROWS], state)

    def _flush_decisions(self) -> None:
        if not self._blocks:
            return
        prefixes, times, decisions, packed_draws = zip(*self._blocks, strict=True)
        self._blocks, self._block_rows = [], 0
        draws = joined(packed_draws, DRAW)
        reasons = np.concatenate([each.reasons for each in decisions])
        sizes, openings = np.array([len(each.reasons) for each in decisions]), Texts.of(prefixes)
        ids = strings(*_write_ids(openings.array, openings.bounds(), sizes))
        hashed, spelt = (
            Texts.concatenate([each.block.raw_ids[column] for each in decisions]) for column in (0, -1)
        )
        self._ids.extend(hashed.array, hashed.bounds(), np.flatnonzero(reasons == NEW))
        ts = np.concatenate(times)
        who, draw = (
            self._who(draws, tables.ids(spelt.bounds(), spelt.array)),
            _draw(draws, ts, undrawn=reasons > STICKY),
        )
        columns = [ids, *who, *draw, coded(reasons.clip(0), _REASONS), self._names.runs(draws["experiment"])]
        self._out.put("decisions", columns, ts, reasons != REPEAT)

    def _flush_closed(self) -> None:
        self._flush_decisions()  # which names the units
        if not self._closed:
            return
        packed_units, packed_rewards = zip(*self._closed, strict=True)
        self._closed, self._closed_rows = [], 0
        units, rewards = joined(packed_units, UNIT), joined(packed_rewards, REWARD)
        who, owner = self._write_units(units, "closed"), rewards["unit"].copy()
        metrics = self._names.column("metric", units["experiment"][owner], rewards["metric"])
        columns = [
            *(column.take(owner) for column in who),
            metrics,
            rewards["value"].copy(),
            rewards["capped"].copy(),
            self._names.runs(units["experiment"][owner]),
            self._names.segments(units).take(owner),
        ]
        self._out.put("rewards", columns, units["ts"][owner])

    def _write_units(self, units: Rows, state: str) -> list[pa.Array]:
        """A unit's row is that of its first metric's window. Returns the columns that name all windows."""
        who = self._who(units, self._ids.take(units["serial"].copy()))
        states = coded(np.zeros(len(units), np.int32), pa.array([state]))
        columns = [*who, *_draw(units, units["ts"]), states, self._names.runs(units["experiment"])]
        columns += self._names.segments(units), self._names.covariates(units)
        self._out.put("units", columns, units["ts"], units["leads"])
        return who

    def _who(self, draws: Rows, units: pa.Array) -> list[pa.Array]:
        slots = draws["experiment"]
        return [
            self._names.column("experiment", slots),
            units,
            self._names.column("arm", slots, draws["arm"]),
        ]


def _with_zeros(closed: Closed, configs: Sequence[ExperimentConfig]) -> Rows:
    """No unit's row tells that another window has closed, or that an appended metric counts the unit.
    So those metrics get a reward even if it is 0."""
    units, earned = closed.units, closed.rewards
    grown = [slot for slot in np.unique(units["experiment"]).tolist() if configs[slot].first_epochs]
    others = np.flatnonzero(~units["leads"] | np.isin(units["experiment"], grown))
    if not len(others):
        return earned
    slots, lengths_ms, parts = units["experiment"][others], units["window_ms"][others], [earned]
    for slot, window_ms in set(zip(slots.tolist(), lengths_ms.tolist(), strict=True)):
        alike = others[(slots == slot) & (lengths_ms == window_ms)]
        for metric in configs[slot].windows()[window_ms]:
            first_epoch = configs[slot].first_epoch_of(metric)
            counted = (
                alike[units["epoch"][alike] >= first_epoch] if first_epoch else alike[~units["leads"][alike]]
            )
            silent = np.setdiff1d(counted, earned["unit"][earned["metric"] == metric], assume_unique=True)
            parts.append(np.zeros(len(silent), REWARD))
            parts[-1]["unit"], parts[-1]["metric"] = silent, metric
    rewards = np.concatenate(parts)
    return rewards.take(np.lexsort((rewards["metric"], rewards["unit"])))


def _draw(draws: Rows, ts: Rows, undrawn: Rows | None = None) -> list[Any]:
    mask = undrawn if undrawn is not None and undrawn.any() else None
    propensities = pa.array(draws["tickets"] / TICKETS, mask=mask)
    return [propensities, draws["epoch"].astype(np.int64), np.ascontiguousarray(ts)]


@compiled_unchecked
def _write_ids(prefixes: Bytes, bounds: Integers, sizes: Integers) -> tuple[Integers, Bytes]:
    """The bounds and the bytes of each block's prefix, followed by the number of each of its rows."""
    rows = room = 0
    for block, size in enumerate(sizes):
        rows, room = rows + size, room + size * (bounds[block + 1] - bounds[block] + _ROW_DIGITS)
    ends, out = np.zeros(rows + 1, np.int64), np.empty(room, np.uint8)
    at = done = 0
    for block, size in enumerate(sizes):
        digits, limit = 1, 10
        for row in range(size):
            if row == limit:
                digits, limit = digits + 1, limit * 10
            at, rest = copy_bytes(out, at, prefixes, bounds[block], bounds[block + 1]) + digits, row
            for step in range(digits):
                out[at - 1 - step], rest = _ZERO + rest % 10, rest // 10
            done += 1
            ends[done] = at
    return ends, out[:at]
