"""An outcome's rows: one for each experiment that drew its unit and has its metric, or else just one.

A fate may be settled at any later record, so outcomes and fates wait on disk, in pages, for the log's end.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import get_args

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_app.audit import tables
from stream_app.audit.drawn_units import DrawnUnits
from stream_app.audit.spool import Queue, Spool
from stream_app.audit.story import OutcomeFate
from stream_app.engine.assign.erasing import stand_ins_of, with_stand_ins
from stream_app.engine.assign.inspection import KEPT_OUTCOME, InspectedShard
from stream_app.engine.assign.trace import FATES, OUTCOME, Closed, Trace
from stream_app.engine.hashing import metric_keys
from stream_app.engine.log.records import (
    NEVER_MS,
    ONLY_FOR,
    RESPELT,
    Erasure,
    Outcomes,
    PackedTexts,
    Rows,
    ShardRecord,
)
from stream_app.engine.texts import Texts

_CODES = {fate: code for code, fate in enumerate(get_args(OutcomeFate))}
_CODES_OF_CLOSES = np.array([_CODES[FATES[fate]] for fate in range(len(FATES))])
_FATE_NAMES = pa.array(list(_CODES))
_SETTLED = np.dtype([("place", "<i8"), ("serial", "<i8"), ("fate", "u1")])
_ROW_BITS, _SERIAL_BITS = 16, 40


class _Page(msgspec.Struct, array_like=True):
    packed_rows: bytes
    packed_held: bytes  # by row: whether it was no repeat of an input record
    texts: list[PackedTexts]  # units, ids and metrics


class OutcomeRows:
    def __init__(self, shard: InspectedShard, names: tables.Names, out: tables.Tables) -> None:
        self._shard, self._names, self._out = shard, names, out
        self._units, self._erased_through = DrawnUnits(shard), shard.erased_through
        self._pages, self._settled_by_page = Spool(_Page), Spool(bytes)
        self._blocks: list[tuple[int, Outcomes, bytes, bytes]] = []
        self._settled: list[bytes] = []
        self._block_rows = self._settled_rows = 0
        self._first_places: list[int] = []  # by page
        self._add_saved(shard.kept_outcomes())
        self._saved_pages = len(self._first_places)

    def close(self) -> None:
        self._pages.close()
        self._settled_by_page.close()

    def add(self, position: int, record: ShardRecord, trace: Trace) -> None:
        self._units.add(trace)
        if isinstance(record, Outcomes):
            if not self._blocks:
                self._first_places.append(position << _ROW_BITS)
            times = self._shard.times_of_held(len(trace.held))
            block = with_stand_ins(self._shard.header, record)
            self._blocks.append((position, block, trace.held.tobytes(), times.tobytes()))
            self._block_rows += len(record.rows) + 8  # a block's own overhead
            if self._block_rows >= tables.BATCH_ROWS:
                self._flush_blocks()
        elif isinstance(record, Erasure) and self._shard.erased_through > self._erased_through:
            self._erased_through = self._shard.erased_through
            self._units.erase(position, stand_ins_of(record, self._shard.header))
        for closed in trace.closed:
            self._settle(closed)

    def finish(self) -> None:
        """It uses the shard up."""
        metrics = _Metrics(self._shard)
        for closed in self._shard.close_everything():
            self._units.note_ends(closed.units)
            self._settle(closed)
        self._flush_blocks()
        self._flush_settled()
        self._units.finish()
        settled = Queue(self._settled_by_page.read())
        for number, page in self._pages.read():
            own = tables.joined(settled.take_through(number), _SETTLED)
            self._write(page, own, metrics, is_saved=number < self._saved_pages)

    def _add_saved(self, kept: Rows) -> None:
        """A savepoint's outcomes have lost their texts."""
        names = {key: name.encode() for key, (name, _) in self._shard.metric_names().items()}
        for start in range(0, len(kept), tables.BATCH_ROWS):
            rows = kept[start : start + tables.BATCH_ROWS]
            metrics = Texts.of([names.get(key, b"") for key in rows["metric"].tolist()])
            blank = PackedTexts(b"", bytes(2 * len(rows)))
            texts = [blank, blank, PackedTexts(metrics.joined, metrics.lengths.tobytes())]
            self._pages.add(len(self._first_places), _Page(rows.tobytes(), b"\1" * len(rows), texts))
            self._first_places.append(int(_places(rows)[0]))

    def _flush_blocks(self) -> None:
        if not self._blocks:
            return
        positions, blocks, packed_held, packed_times = zip(*self._blocks, strict=True)
        self._blocks, self._block_rows = [], 0
        logged = tables.joined([block.packed_rows for block in blocks], Outcomes.row_dtype)
        sizes = np.array([len(block.packed_rows) for block in blocks]) // logged.itemsize
        rows = np.empty(len(logged), KEPT_OUTCOME)
        rows["position"], rows["row"] = np.repeat(positions, sizes), _counting_within(sizes)
        rows["exact_arrival"] = np.repeat([block.exact_arrivals for block in blocks], sizes)
        flags = b"".join(
            [block.packed_flags or bytes(size) for block, size in zip(blocks, sizes, strict=True)]
        )
        rows["respelt"] = np.frombuffer(flags, np.uint8) & RESPELT
        for name in ("arrival", "ts", "key", "metric", "value"):
            rows[name] = logged[name]
        held, is_held = tables.joined(packed_held, OUTCOME), np.zeros(len(rows), bool)
        at = _places(rows).searchsorted(_places(held))
        rows["arrival"][at], is_held[at] = held["arrival"], True
        rows["ts"][at] = tables.joined(packed_times, np.dtype("<i8"))
        texts = [
            PackedTexts(b"".join([t.joined for t in parts]), b"".join([t.packed_lengths for t in parts]))
            for parts in zip(*(block.texts for block in blocks), strict=True)
        ]
        self._pages.add(len(self._first_places) - 1, _Page(rows.tobytes(), is_held.tobytes(), texts))

    def _settle(self, closed: Closed) -> None:
        if not len(outcomes := closed.outcomes):
            return
        settled = np.empty(len(outcomes), _SETTLED)
        settled["place"], settled["serial"] = _places(outcomes), closed.units["serial"][outcomes["unit"]]
        settled["fate"] = _CODES_OF_CLOSES[outcomes["fate"]]
        self._settled.append(settled.tobytes())
        self._settled_rows += len(settled)
        if self._settled_rows >= tables.BATCH_ROWS:
            self._flush_settled()

    def _flush_settled(self) -> None:
        settled = tables.joined(self._settled, _SETTLED)
        self._settled, self._settled_rows = [], 0
        settled = settled.take(settled["place"].argsort())
        bounds = [*settled["place"].searchsorted(self._first_places).tolist(), len(settled)]
        for page, (start, stop) in enumerate(pairwise(bounds)):
            if start < stop:
                self._settled_by_page.add(page, settled[start:stop].tobytes())

    def _write(self, page: _Page, settled: Rows, metrics: "_Metrics", is_saved: bool) -> None:
        """Of a savepoint's outcomes, only those that a later close met."""
        rows, is_held = np.frombuffer(page.packed_rows, KEPT_OUTCOME), np.frombuffer(page.packed_held, bool)
        units, ids, names = (tables.ids(Texts(t.joined, t.lengths).bounds(), t.joined) for t in page.texts)
        names, metric = _without_experiments(names.dictionary_encode()), metrics.indices(rows["metric"])
        settled_pairs = _places(rows).searchsorted(settled["place"]) << _SERIAL_BITS | settled["serial"] + 1
        for pairs in self._pairs(rows, metric, metrics):
            outcome, serial = pairs >> _SERIAL_BITS, (pairs & (1 << _SERIAL_BITS) - 1) - 1
            own, alone = rows.take(outcome), serial < 0
            drawn = np.zeros(len(pairs), self._units.rows.dtype)
            drawn[~alone] = self._units.rows.take(serial[~alone])
            fates = self._unsettled_fates(own, drawn, serial, metric[outcome], metrics)
            here = (pairs[0] <= settled_pairs) & (settled_pairs <= pairs[-1])
            met, was_met = pairs.searchsorted(settled_pairs[here]), np.zeros(len(pairs), bool)
            fates[met], was_met[met] = settled["fate"][here], True
            fates[~is_held[outcome]] = _CODES["redelivered"]
            columns = [
                self._names.column("experiment", drawn["experiment"], absent=alone),
                units.take(outcome),
                self._names.column("arm", drawn["experiment"], drawn["arm"], absent=alone),
                names.take(outcome),
                own["value"].copy(),
                ids.take(outcome),
                own["ts"].copy(),
                own["arrival"].copy(),
                tables.coded(fates, _FATE_NAMES),
                self._names.runs(drawn["experiment"], absent=alone),
            ]
            wanted = was_met if is_saved else ~(alone & own["respelt"])
            self._out.put("outcomes", columns, np.where(alone, own["ts"], drawn["ts"]), wanted)

    def _pairs(self, rows: Rows, metric: Rows, metrics: "_Metrics") -> Iterator[Rows]:
        """In order and in batches: each outcome's index, above its unit's serial plus one, or above 0."""
        firsts, counts = self._units.find(rows["key"], rows["position"])
        batch = (counts.cumsum() - counts) // (2 * tables.BATCH_ROWS)
        for some in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(batch)) + 1) if len(rows) else ():
            outcome = some.repeat(counts[some])
            serial = self._units.by_key[firsts[outcome] + _counting_within(counts[some])]
            has_metric = metrics.window_ms(self._units.rows["experiment"][serial], metric[outcome]) > 0
            outcome, serial = outcome[has_metric], serial[has_metric]
            alone = some[np.bincount(outcome, minlength=len(rows))[some] == 0]
            yield np.sort(np.concatenate([outcome << _SERIAL_BITS | serial + 1, alone << _SERIAL_BITS]))

    def _unsettled_fates(
        self, rows: Rows, drawn: Rows, serial: Rows, metric: Rows, metrics: "_Metrics"
    ) -> Rows:
        """As they are if no close met the pair."""
        alone, dropped = serial < 0, np.zeros(len(rows), bool)
        windows_ms = metrics.window_ms(drawn["experiment"][~alone], metric[~alone])
        dropped[~alone] = windows_ms >= self._units.dropped_from_ms[serial[~alone]]
        is_later = np.zeros(len(rows), bool)
        is_later[~alone] = (
            metrics.first_epoch(drawn["experiment"][~alone], metric[~alone]) > drawn["epoch"][~alone]
        )
        waits = rows["arrival"] >= metrics.waits_from_ms[metric, rows["exact_arrival"].astype(np.intp)]
        rules = {
            "other_metric": metric == metrics.unknown,
            "waiting": alone & waits,
            "unmatched": alone,
            "metric_added_later": is_later,
            "dropped": dropped,
            "too_early": rows["arrival"] < drawn["late_from"],
        }
        return np.select(list(rules.values()), [_CODES[fate] for fate in rules], _CODES["late"])


class _Metrics:
    """Those of all of a shard's experiments, numbered by their hashes."""

    def __init__(self, shard: InspectedShard) -> None:
        windows_ms = {
            (slot, key): (window_ms, config.first_epoch_of(id_))
            for slot, config in enumerate(shard.configs)
            for window_ms, ids in config.windows().items()
            for id_ in ids
            for key in metric_keys(config.metrics[id_].name, config.name)
        }
        keys = sorted({key for _, key in windows_ms})
        self.unknown, index = len(keys), {key: number for number, key in enumerate(keys)}
        self._keys = np.array([*keys, 2**64 - 1], np.uint64)
        cells = sorted((self._cell(slot, index[key]), *own) for (slot, key), own in windows_ms.items())
        self._cells, self._windows_ms, self._first_epochs = np.array([*cells, (NEVER_MS, 0, 0)]).T
        # By metric, and by whether an arrival is exact.
        self.waits_from_ms = np.full((self.unknown + 1, 2), NEVER_MS)
        for slot, key in windows_ms:
            own = [shard.waits_from_ms(slot, exact) for exact in (False, True)]
            self.waits_from_ms[index[key]] = np.minimum(self.waits_from_ms[index[key]], own)

    def indices(self, keys: Rows) -> Rows:
        at = self._keys.searchsorted(keys)
        return np.where(self._keys[at] == keys, at, self.unknown)

    def window_ms(self, slots: Rows, metrics: Rows) -> Rows:
        """0 where the experiment lacks the metric."""
        cells = self._cell(slots.astype(np.int64), metrics)
        at = self._cells.searchsorted(cells)
        return np.where(self._cells[at] == cells, self._windows_ms[at], 0)

    def first_epoch(self, slots: Rows, metrics: Rows) -> Rows:
        """Of metrics that the experiments have."""
        epochs: Rows = self._first_epochs[
            self._cells.searchsorted(self._cell(slots.astype(np.int64), metrics))
        ]
        return epochs

    def _cell(self, slot: Rows | int, metric: Rows | int) -> Rows | int:
        return slot * (self.unknown + 1) + metric


def _without_experiments(metrics: pa.Array) -> pa.Array:
    plain = pc.list_element(pc.split_pattern(metrics.dictionary, ONLY_FOR), 0)
    return metrics if plain == metrics.dictionary else plain.take(metrics.indices).dictionary_encode()


def _places(outcomes: Rows) -> Rows:
    places: Rows = outcomes["position"] << _ROW_BITS | outcomes["row"]
    return places


def _counting_within(sizes: Rows) -> Rows:
    """0, 1, 2 and so on in each of runs that have these sizes."""
    numbers: Rows = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    return numbers
