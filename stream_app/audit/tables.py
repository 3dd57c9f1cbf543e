"""The archive's tables. Their columns, and the order of their rows, are a stored format."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from stream_app.audit.runs import CurrentRuns, name_in_tables, run_of
from stream_app.audit.selection import Selection
from stream_app.engine.log.records import Rows
from stream_app.model.config import MAX_COVARIATES, ExperimentConfig
from stream_app.model.segments import each_of, label_of

BATCH_ROWS = 32_768
# Names are carried as codes, so that no row has a copy of them. The files hold plain strings.
NAME = pa.dictionary(pa.int32(), pa.string())
_WHO = [("experiment", NAME), ("unit", pa.string()), ("arm", NAME)]
_DRAW = [("propensity", pa.float64()), ("epoch", pa.int64()), ("ts", pa.int64())]
_WHAT = [("metric", NAME), ("value", pa.float64())]
RUN = pa.field("run", pa.int64())
SEGMENT = pa.field("segment", NAME)
COVARIATES = pa.field("covariates", pa.map_(pa.string(), pa.float32()))  # by metric
NOT_IN_VERSION_1 = (RUN.name, SEGMENT.name, COVARIATES.name)
CODED_SCHEMAS = {
    "decisions": pa.schema([("id", pa.string()), *_WHO, *_DRAW, ("reason", NAME), RUN]),
    "units": pa.schema([*_WHO, *_DRAW, ("state", NAME), RUN, SEGMENT, COVARIATES]),
    "rewards": pa.schema([*_WHO, *_WHAT, ("capped", pa.bool_()), RUN, SEGMENT]),
    "outcomes": pa.schema(
        [*_WHO, *_WHAT, ("id", pa.string()), ("ts", pa.int64()), ("arrival", pa.int64()), ("fate", NAME), RUN]
    ),
}
SCHEMAS = {
    table: pa.schema([field.with_type(pa.string()) if field.type == NAME else field for field in schema])
    for table, schema in CODED_SCHEMAS.items()
}


class Tables:
    """Takes what a replay makes for an archive."""

    def __init__(
        self, names: Collection[str], sink: Callable[[str, pa.RecordBatch], None], selection: Selection | None
    ) -> None:
        """`sink` takes a table's name and its next rows, in its coded schema."""
        self.names, self._sink, self._selection = names, sink, selection
        self.experiments: dict[str, bytes] = {}  # their policy rows, as the logs leave them

    def put(self, table: str, columns: list[Any], dated_ms: Rows, wanted: Rows | None = None) -> None:
        """A selection's dates go by `dated_ms`."""
        batch = pa.record_batch(columns, CODED_SCHEMAS[table])
        if self._selection:
            selected = _selected(self._selection, batch["experiment"], dated_ms)
            wanted = selected if wanted is None else wanted & selected
        if wanted is not None and not wanted.all():
            batch = batch.filter(np.ascontiguousarray(wanted))
        if len(batch):
            self._sink(table, _with_used_names(batch) if self._selection else batch)


def _selected(selection: Selection, experiments: pa.Array, dated_ms: Rows) -> Rows:
    selected = np.ones(len(dated_ms), bool)
    if selection.experiments:
        by_code = pa.array(map(selection.has, experiments.dictionary.to_pylist()), pa.bool_())
        selected &= by_code.take(experiments.indices).fill_null(False).to_numpy(zero_copy_only=False)
    if selection.from_ms is not None:
        selected &= dated_ms >= selection.from_ms
    if selection.to_ms is not None:
        selected &= dated_ms < selection.to_ms
    return selected


def _with_used_names(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Parquet stores every name of a coded column, and so would name what was not selected."""
    columns = [
        each.dictionary_decode().dictionary_encode() if each.type == NAME else each for each in batch.columns
    ]
    return pa.record_batch(columns, batch.schema)


class Names:
    """Coded columns of the names in a shard's experiments, which may grow and become more."""

    def __init__(self, configs: Sequence[ExperimentConfig], current: CurrentRuns) -> None:
        self._configs, self._current = configs, current
        self._known: list[ExperimentConfig] | None = None
        self._lists: dict[str, _Lists] = {}

    def runs(self, slots: Rows, absent: Rows | None = None) -> pa.Array:
        self._catch_up()
        return pa.array(self._runs.take(slots), mask=absent if absent is not None and absent.any() else None)

    def segments(self, units: Rows) -> pa.Array:
        self._catch_up()
        slots = units["experiment"]
        return self.column("segment", slots, units["segment"], absent=~self._has_segments.take(slots))

    def covariates(self, units: Rows) -> pa.Array:
        """Null for a unit that has none."""
        counts = units["covariate_count"]
        if not counts.any():
            return pa.nulls(len(units), COVARIATES.type)
        used = np.arange(MAX_COVARIATES) < counts[:, None]
        metrics = self.column("metric", units["experiment"].repeat(counts), units["covariate_of"][used])
        bounds = np.append(0, counts.cumsum(dtype=np.int64)).astype(np.int32)
        values, absent = pa.array(units["covariates"][used]), pa.array(counts == 0)
        return pa.MapArray.from_arrays(bounds, metrics.dictionary_decode(), values, mask=absent)

    def column(self, kind: str, slots: Rows, indices: Rows | int = 0, absent: Rows | None = None) -> pa.Array:
        """`kind` is experiment, arm, metric or segment. Where `absent`, the slot and the index are 0."""
        self._catch_up()
        lists = self._lists[kind]
        return coded(lists.codes.take(lists.firsts.take(slots) + indices), lists.names, absent)

    def _catch_up(self) -> None:
        if self._known != (configs := list(self._configs)):
            self._known, self._runs = configs, np.array(list(map(run_of, configs)) or [0], np.int64)
            self._lists = {
                "experiment": _Lists([[name_in_tables(config, self._current)] for config in configs]),
                "arm": _Lists([config.arms for config in configs]),
                "metric": _Lists([[metric.name for metric in config.metrics] for config in configs]),
                "segment": _Lists([list(map(label_of, each_of(config.segments))) for config in configs]),
            }
            self._has_segments = np.array([bool(config.segments) for config in configs], bool)


class _Lists:
    """Lists of names, with one code for each distinct name."""

    def __init__(self, lists: Sequence[Sequence[str]]) -> None:
        column = pa.array([name for names in lists for name in names] or [""]).dictionary_encode()
        self.names, self.codes = column.dictionary, column.indices.to_numpy()
        self.firsts = np.array([0, *accumulate(map(len, lists))])


def coded(codes: Rows, names: pa.Array, absent: Rows | None = None) -> pa.Array:
    mask = absent if absent is not None and absent.any() else None
    return pa.DictionaryArray.from_arrays(codes.astype(np.int32, copy=False), names, mask, safe=False)


def ids(bounds: Rows, text: Rows | bytes) -> pa.Array:
    """Null where a text is empty: there was no id, or it is forgotten, or it went with the logs."""
    present = bounds[1:] != bounds[:-1]
    validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    column = pa.LargeStringArray.from_buffers(
        len(present), pa.py_buffer(bounds), pa.py_buffer(text), validity
    )
    return column.cast(pa.string())


def joined(pieces: Sequence[bytes], dtype: np.dtype[Any]) -> Rows:
    # Much quicker than concatenating arrays of records.
    return np.frombuffer(b"".join(pieces), dtype)
