"""The rows of the archive's tables, from what a shard does. Their columns and order are a stored format."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from stream_app.audit.blocks import strings
from stream_app.engine.assign import loops, tables
from stream_app.engine.assign.attribution import Attribution, rewards_of
from stream_app.engine.assign.decisions import Decisions
from stream_app.engine.assign.shard import Shard
from stream_app.engine.compiled import compiled, compiled_unchecked
from stream_app.engine.hashing import TICKETS
from stream_app.engine.log.records import NEVER_MS, Epochs, Exposures, Rows
from stream_app.engine.texts import Bytes, Integers, Texts, copy_bytes
from stream_app.model.reasons import FINAL_STATES, Reason

BATCH_ROWS = 32_768
# Names are carried as codes, so that no row has a copy of them. The files hold plain strings.
NAME = pa.dictionary(pa.int32(), pa.string())
_WHO = [("experiment", NAME), ("unit", pa.string()), ("arm", NAME)]
_DRAW = [("propensity", pa.float64()), ("epoch", pa.int64()), ("ts", pa.int64())]
CODED_SCHEMAS = {
    "decisions": pa.schema([("id", pa.string()), *_WHO, *_DRAW, ("reason", NAME)]),
    "units": pa.schema([*_WHO, *_DRAW, ("state", NAME)]),
    "rewards": pa.schema([*_WHO, ("metric", NAME), ("value", pa.float64()), ("capped", pa.bool_())]),
}
SCHEMAS = {
    table: pa.schema([field.with_type(pa.string()) if field.type == NAME else field for field in schema])
    for table, schema in CODED_SCHEMAS.items()
}
_REASONS = pa.array(get_args(Reason))
_ROW_DIGITS = 10
_ZERO = ord("0")
_HELD = np.dtype([("window", "<i8"), ("metric", "<i8"), ("value", "<f8"), ("fate", "<i8")])

# Takes a table's name and its next rows, in its coded schema.
Sink = Callable[[str, pa.RecordBatch], None]


class UnitTexts:
    """Each unit's id, at its index in the shard's table of units, which holds only hashes."""

    def __init__(self) -> None:
        self._text, self._bounds = tables.Table(np.dtype(np.uint8)), tables.Table(np.dtype(np.int64))
        self._bounds.append(np.zeros(1, np.int64))

    def extend(self, text: Bytes, bounds: Integers, indices: Integers) -> None:
        ends, chosen = _gather(text, bounds, indices)
        self._bounds.append(ends[1:] + self._text.size)
        self._text.append(chosen)

    def only(self, indices: Integers) -> "UnitTexts":
        kept = UnitTexts()
        kept.extend(self._text.rows, self._bounds.rows, indices)
        return kept

    def take(self, indices: Integers) -> pa.Array:
        return strings(*_gather(self._text.rows, self._bounds.rows, indices))


class _Names:
    """Lists of names, with one code for each distinct name."""

    def __init__(self, lists: Sequence[Sequence[str]]) -> None:
        coded = pa.array([name for names in lists for name in names]).dictionary_encode()
        self._names, self._codes = coded.dictionary, coded.indices.to_numpy()
        self._firsts = np.array([0, *accumulate(map(len, lists))])

    def column(self, lists: Rows, indices: Rows | int) -> pa.Array:
        return _coded(self._codes.take(self._firsts.take(lists) + indices), self._names)


class Results:
    """Rows wait until there are enough to be worth a call to Arrow."""

    def __init__(self, shard: Shard, sink: Sink) -> None:
        self._shard, self._sink = shard, sink
        shard.on_close = self._add_closed
        self._texts = UnitTexts()
        self._names: dict[str, _Names] = {}
        self._named = 0
        self._blocks: list[tuple[bytes, Rows, Decisions, bytes]] = []
        self._closed: list[tuple[bytes, bytes]] = []
        self._block_rows = self._closed_rows = 0

    def add_decisions(self, position: int, block: Exposures, decisions: Decisions) -> None:
        # Taken now, since the next epoch overwrites one that drew nobody.
        variants = self._shard.variants.store.take(decisions.variants).tobytes()
        prefix = f"{self._shard.header.shard}-{position}-".encode()
        self._blocks.append((prefix, block.rows["ts"].copy(), decisions, variants))
        self._block_rows += len(decisions.reasons) + 8  # a block's own overhead
        if self._block_rows >= BATCH_ROWS:
            self._flush_decisions()

    def before_epochs(self, record: Epochs) -> None:
        """A final epoch is about to drop its experiment's open windows and renumber the other units."""
        shard, final = self._shard, {e.experiment for e in record.epochs if e.state in FINAL_STATES}
        if not final:
            return
        self._flush_closed()
        header = shard.header
        places = zip(header.configs, header.epoch_positions, strict=True)
        ends = np.array([config.name in final and at < record.position for config, at in places], bool)
        ending = ends[shard.variants.rows["experiment"][shard.units.rows["variant"] & tables.VARIANT_BITS]]
        if ending.any():
            windows = self._open_windows()
            self._write_unclosed(windows[ending[windows["unit"]]], "dropped")
            self._texts = self._texts.only(np.flatnonzero(~ending))

    def finish(self) -> None:
        self._flush_closed()
        self._write_unclosed(self._open_windows(), "open")

    def _open_windows(self) -> Rows:
        windows = self._shard.windows.rows
        return windows.compress(windows["close_at"] != NEVER_MS)

    def _write_unclosed(self, windows: Rows, state: str) -> None:
        for start in range(0, len(windows), BATCH_ROWS):
            self._write_units(windows[start : start + BATCH_ROWS], state)

    def _add_closed(self, due: Rows, variants: Rows, attribution: Attribution) -> None:
        held = np.empty(len(attribution.unit), _HELD)
        held["window"], held["metric"] = attribution.unit + self._closed_rows, attribution.metric
        held["value"], held["fate"] = attribution.outcomes["value"], attribution.fate
        self._closed.append((due.tobytes(), held.tobytes()))
        self._closed_rows += len(due)
        if self._closed_rows >= BATCH_ROWS:
            self._flush_closed()

    def _flush_decisions(self) -> None:
        if not self._blocks:
            return
        prefixes, times, decisions, packed_variants = zip(*self._blocks, strict=True)
        self._blocks, self._block_rows = [], 0
        variants = _joined(packed_variants, tables.VARIANT)
        reasons = np.concatenate([each.reasons for each in decisions])
        sizes, openings = np.array([len(each.reasons) for each in decisions]), Texts.of(prefixes)
        ids = strings(*_write_ids(openings.array, openings.bounds(), sizes))
        text = np.concatenate([each.units for each in decisions])
        starts = accumulate((len(each.units) for each in decisions), initial=0)
        ends = [each.unit_ends + start for each, start in zip(decisions, starts, strict=False)]
        bounds = np.concatenate([np.zeros(1, np.int64), *ends])
        self._texts.extend(text, bounds, np.flatnonzero(reasons == loops.NEW))
        draw = _draw(variants, np.concatenate(times), undrawn=reasons > loops.STICKY)
        who = self._who(variants, strings(bounds, text))
        columns = [ids, *who, *draw, _coded(reasons.clip(0), _REASONS)]
        batch, made = pa.record_batch(columns, CODED_SCHEMAS["decisions"]), reasons != loops.REPEAT
        self._sink("decisions", batch if made.all() else batch.filter(made))

    def _flush_closed(self) -> None:
        self._flush_decisions()  # which names the units
        if not self._closed:
            return
        packed_windows, packed_outcomes = zip(*self._closed, strict=True)
        self._closed, self._closed_rows = [], 0
        held = _joined(packed_outcomes, _HELD)
        variants, who = self._write_units(_joined(packed_windows, tables.WINDOW), "closed")
        attribution = Attribution(held["window"], held["metric"], held, held["fate"])
        slots = variants["experiment"].astype(np.int64)
        rewards = rewards_of(attribution, self._shard.experiments.rows, slots)
        metrics = self._named_by("metrics", slots[rewards.unit], rewards.metric)
        columns = [*(column.take(rewards.unit) for column in who), metrics, rewards.values, rewards.capped]
        self._sink("rewards", pa.record_batch(columns, CODED_SCHEMAS["rewards"]))

    def _write_units(self, windows: Rows, state: str) -> tuple[Rows, list[pa.Array]]:
        """Returns the units' variants, and the columns that name them."""
        shard, indices = self._shard, windows["unit"].astype(np.int64)
        variants = shard.variants.rows.take(shard.units.rows["variant"][indices] & tables.VARIANT_BITS)
        who = self._who(variants, self._texts.take(indices))
        states = _coded(np.zeros(len(windows), np.int32), pa.array([state]))
        columns = [*who, *_draw(variants, windows["ts"]), states]
        self._sink("units", pa.record_batch(columns, CODED_SCHEMAS["units"]))
        return variants, who

    def _who(self, variants: Rows, units: pa.Array) -> list[pa.Array]:
        slots = variants["experiment"]
        arms = self._named_by("arms", slots, variants["arm"])
        return [self._named_by("experiment", slots, 0), units.cast(pa.string()), arms]

    def _named_by(self, kind: str, slots: Rows, indices: Rows | int) -> pa.Array:
        configs = self._shard.header.configs
        if self._named != len(configs):
            self._named = len(configs)
            self._names = {
                "experiment": _Names([[config.name] for config in configs]),
                "arms": _Names([config.arms for config in configs]),
                "metrics": _Names([[metric.name for metric in config.metrics] for config in configs]),
            }
        return self._names[kind].column(slots, indices)


def _draw(variants: Rows, ts: Rows, undrawn: Rows | None = None) -> list[Any]:
    mask = undrawn if undrawn is not None and undrawn.any() else None
    propensities = pa.array(variants["tickets"] / TICKETS, mask=mask)
    return [propensities, variants["epoch"].astype(np.int64), np.ascontiguousarray(ts)]


def _coded(codes: Rows, names: pa.Array) -> pa.Array:
    return pa.DictionaryArray.from_arrays(codes.astype(np.int32, copy=False), names, safe=False)


@compiled
def _gather(text: Bytes, bounds: Integers, indices: Integers) -> tuple[Integers, Bytes]:
    """The bounds and the bytes of the chosen texts."""
    ends = np.zeros(len(indices) + 1, np.int64)
    for row, index in enumerate(indices):
        ends[row + 1] = ends[row] + bounds[index + 1] - bounds[index]
    out = np.empty(ends[-1], np.uint8)
    for row, index in enumerate(indices):
        copy_bytes(out, ends[row], text, bounds[index], bounds[index + 1])
    return ends, out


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


def _joined(pieces: Sequence[bytes], dtype: np.dtype[Any]) -> Rows:
    # Much quicker than concatenating arrays of records.
    return np.frombuffer(b"".join(pieces), dtype)
