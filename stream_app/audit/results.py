"""The rows of the archive's tables, from what a shard does. Their columns and order are a stored format."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_app.audit.blocks import strings
from stream_app.engine import loops, tables
from stream_app.engine.assign import Shard
from stream_app.engine.attribution import Attribution, rewards_of
from stream_app.engine.decisions import Decisions
from stream_app.engine.events import Reason
from stream_app.engine.hashing import TICKETS
from stream_app.engine.records import EXPOSURE_ROW, FINAL_STATES, NEVER_MS, Epochs, Exposures, Rows

BATCH_ROWS = 32_768
_WHO = [("experiment", pa.string()), ("unit", pa.string()), ("arm", pa.string())]
_DRAW = [("propensity", pa.float64()), ("epoch", pa.int64()), ("ts", pa.int64())]
SCHEMAS = {
    "decisions": pa.schema([("id", pa.string()), *_WHO, *_DRAW, ("reason", pa.string())]),
    "units": pa.schema([*_WHO, *_DRAW, ("state", pa.string())]),
    "rewards": pa.schema([*_WHO, ("metric", pa.string()), ("value", pa.float64()), ("capped", pa.bool_())]),
}
_REASONS = pa.array(get_args(Reason))
_REWARD = np.dtype([("window", "<i8"), ("metric", "<i8"), ("value", "<f8"), ("capped", "?")])

# Takes a table's name and its next rows.
Sink = Callable[[str, pa.RecordBatch], None]


class UnitTexts:
    """Each unit's id, at its index in the shard's table of units, which holds only hashes."""

    def __init__(self) -> None:
        self._text, self._offsets = tables.Table(np.dtype(np.uint8)), tables.Table(np.dtype(np.int64))
        self._offsets.append(np.zeros(1, np.int64))

    def extend(self, units: pa.Array) -> None:
        if len(units):
            _, offsets, text = units.cast(pa.large_string()).buffers()
            ends = np.frombuffer(offsets, np.int64)[1 : len(units) + 1]
            self._offsets.append(ends + self._text.size)
            self._text.append(np.frombuffer(text, np.uint8)[: ends[-1]])

    def take(self, indices: Rows) -> pa.Array:
        return strings(self._offsets.rows, self._text.rows).take(indices)


class Results:
    """Rows wait until there are enough to be worth a call to Arrow."""

    def __init__(self, shard: Shard, sink: Sink) -> None:
        self._shard, self._sink = shard, sink
        shard.on_close = self._add_closed
        self._texts = UnitTexts()
        self._names: dict[str, tuple[pa.Array, Rows]] = {}
        self._named = 0
        self._blocks: list[tuple[str, bytes, Decisions, bytes]] = []
        self._closed: list[tuple[bytes, bytes]] = []
        self._block_rows = self._closed_rows = 0

    def add_decisions(self, position: int, block: Exposures, decisions: Decisions) -> None:
        # Taken now, since the next epoch overwrites one that drew nobody.
        variants = self._shard.variants.store.take(decisions.variants).tobytes()
        prefix = f"{self._shard.header.shard}-{position}-"
        self._blocks.append((prefix, block.packed_rows, decisions, variants))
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
            kept, self._texts = self._texts.take(np.flatnonzero(~ending)), UnitTexts()
            self._texts.extend(kept)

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
        experiments = self._shard.experiments.rows
        slots = self._shard.variants.rows["experiment"][variants].astype(np.int64)
        earned = rewards_of(attribution, experiments, slots)
        rewards = np.empty(len(earned.unit), _REWARD)
        rewards["window"], rewards["metric"] = earned.unit + self._closed_rows, earned.metric
        rewards["value"] = earned.values
        rewards["capped"] = earned.capped
        self._closed.append((due.tobytes(), rewards.tobytes()))
        self._closed_rows += len(due)
        if self._closed_rows >= BATCH_ROWS:
            self._flush_closed()

    def _flush_decisions(self) -> None:
        if not self._blocks:
            return
        prefixes, packed_rows, decisions, packed_variants = zip(*self._blocks, strict=True)
        self._blocks, self._block_rows = [], 0
        variants, sizes = _joined(packed_variants, tables.VARIANT), [len(each.reasons) for each in decisions]
        reasons = np.concatenate([each.reasons for each in decisions])
        block = np.repeat(np.arange(len(sizes)), sizes)
        row = np.arange(len(block)) - np.cumsum([0, *sizes])[block]
        numerals = pa.array(np.arange(max(sizes))).cast(pa.string())
        ids = pc.binary_join_element_wise(pa.array(prefixes).take(block), numerals.take(row), "")
        text_starts = np.cumsum([0, *(len(each.units) for each in decisions)])
        ends = np.concatenate([each.unit_ends for each in decisions]) + text_starts[block]
        units = strings(np.append(0, ends), np.concatenate([each.units for each in decisions]))
        self._texts.extend(units.filter(reasons == loops.NEW))
        draw = _draw(variants, _joined(packed_rows, EXPOSURE_ROW)["ts"], undrawn=reasons > loops.STICKY)
        columns = [ids, *self._who(variants, units), *draw, _REASONS.take(reasons.clip(0))]
        batch, made = pa.record_batch(columns, SCHEMAS["decisions"]), reasons != loops.REPEAT
        self._sink("decisions", batch if made.all() else batch.filter(made))

    def _flush_closed(self) -> None:
        self._flush_decisions()  # which names the units
        if not self._closed:
            return
        packed_windows, packed_rewards = zip(*self._closed, strict=True)
        self._closed, self._closed_rows = [], 0
        rewards = _joined(packed_rewards, _REWARD)
        variants, who = self._write_units(_joined(packed_windows, tables.WINDOW), "closed")
        window = np.ascontiguousarray(rewards["window"])
        metrics = self._named_by("metrics", variants["experiment"][window], rewards["metric"])
        columns = [*(column.take(window) for column in who), metrics, rewards["value"], rewards["capped"]]
        self._sink("rewards", pa.record_batch(columns, SCHEMAS["rewards"]))

    def _write_units(self, windows: Rows, state: str) -> tuple[Rows, list[pa.Array]]:
        """Returns the units' variants, and the columns that name them."""
        shard, indices = self._shard, windows["unit"].astype(np.int64)
        variants = shard.variants.rows.take(shard.units.rows["variant"][indices] & tables.VARIANT_BITS)
        who = self._who(variants, self._texts.take(indices))
        columns = [*who, *_draw(variants, windows["ts"]), pa.repeat(state, len(windows))]
        self._sink("units", pa.record_batch(columns, SCHEMAS["units"]))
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
                "experiment": _flattened([[config.name] for config in configs]),
                "arms": _flattened([config.arms for config in configs]),
                "metrics": _flattened([[metric.name for metric in config.metrics] for config in configs]),
            }
        names, firsts = self._names[kind]
        return names.take(firsts[slots] + indices)


def _draw(variants: Rows, ts: Rows, undrawn: Rows | None = None) -> list[Any]:
    return [pa.array(variants["tickets"] / TICKETS, mask=undrawn), variants["epoch"].astype(np.int64), ts]


def _flattened(lists: Sequence[Sequence[str]]) -> tuple[pa.Array, Rows]:
    """All the names, and where each list starts."""
    firsts = np.array([0, *accumulate(map(len, lists))])
    return pa.array([name for names in lists for name in names]), firsts


def _joined(pieces: Sequence[bytes], dtype: np.dtype[Any]) -> Rows:
    # Much quicker than concatenating arrays of records.
    return np.frombuffer(b"".join(pieces), dtype)
