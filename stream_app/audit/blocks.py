"""Reads a shard's log, and checks that what route derived from each event's texts follows from them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stream_app.audit.findings import UNUSABLE, Difference, decoded, quoted
from stream_app.audit.forgotten import Forgotten
from stream_app.audit.logs import Entry, pages
from stream_app.engine import hashing, uuids
from stream_app.engine.keys import draw_tickets, id_keys, locate
from stream_app.engine.log.records import Block, Exposures, Outcomes, Rows, ShardRecord, read_shard_record

# Few enough that their objects stay in the processor's cache.
HASHED_ROWS = 2_048
# A field's name, and by row what the log has and what the texts give.
_Derived = tuple[str, NDArray[Any], NDArray[Any]]


def record_of(entry: Entry, shard: int) -> ShardRecord:
    return decoded(entry.data, lambda data: read_shard_record(data, shard, entry.position))


def checked_records(
    entries: Iterable[Entry], shard: int, shards: int, forgotten: Forgotten
) -> Iterator[tuple[int, ShardRecord]]:
    for page in pages(entries):
        records = [record_of(entry, shard) for entry in page]
        # Hashing a page at once spares small blocks their overhead. Only a bad page is looked into.
        try:
            sound = all(
                np.array_equal(logged, made)
                for _, logged, made in _derived(records, shard, shards, forgotten, HASHED_ROWS)
            )
        except (ValueError, IndexError):
            sound = False
        for entry, record in zip(page, records, strict=True):
            if not sound and isinstance(record, Block):
                check_block(entry.position, record, shard, shards, forgotten)
            yield entry.position, record


@contextmanager
def taking(position: int, shard: int) -> Iterator[None]:
    """A record that assign cannot take is a difference."""
    try:
        yield
    except UNUSABLE as error:
        raise Difference(f"assign cannot take record {position} of shard {shard}: {error}") from None


def check_block(
    position: int, block: Exposures | Outcomes, shard: int, shards: int, forgotten: Forgotten
) -> None:
    try:
        fields = list(_derived([block], shard, shards, forgotten, at_once=max(len(block.rows), 1)))
    except (ValueError, IndexError) as error:
        raise Difference(f"record {position} of shard {shard} has malformed texts: {error}") from None
    for field, logged, made in fields:
        for row in np.flatnonzero(logged != made)[:1]:
            where, unit = f"row {row} of record {position} of shard {shard}", block.units[row]
            is_forgotten = forgotten.has_key(int(block.rows["key"][row])) or forgotten.has_id(unit)
            if not unit and not is_forgotten:
                raise Difference(f"{where} has a blank unit, which no command has forgotten")
            raise Difference(
                f"{where}, for {'a forgotten unit' if is_forgotten else f'unit {quoted(unit)}'}, "
                f"has {field} {logged[row]}, and its text gives {made[row]}"
            )


def strings(offsets: Rows, text: Rows | bytes) -> pa.Array:
    """A view, not a copy."""
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))


def _derived(
    records: Sequence[ShardRecord], shard: int, shards: int, forgotten: Forgotten, at_once: int
) -> Iterator[_Derived]:
    for kind in (Exposures, Outcomes):
        blocks: list[Block] = [record for record in records if isinstance(record, kind)]
        if not blocks:
            continue
        rows = np.frombuffer(b"".join([block.packed_rows for block in blocks]), kind.row_dtype)
        columns = [_column(blocks, index) for index in range(1 if kind is Exposures else 3)]
        is_external = np.concatenate([_external_rows(block) for block in blocks])
        for start in range(0, len(rows), at_once):
            some = slice(start, start + at_once)
            texts = [column[some] for column in columns]
            yield from _hashed(rows[some], is_external[some], texts, shard, shards, forgotten)
        for block in blocks if kind is Exposures else ():
            if len(block.raw_ids) > 1:
                spelt = (uuids.folded(unit) for unit in block.raw_ids[1].split())
                agrees = np.array(
                    [each == uuids.folded(unit) for each, unit in zip(spelt, block.units, strict=True)]
                )
                yield "one id in both spellings:", np.ones(len(agrees), bool), agrees


def _external_rows(block: Block) -> NDArray[np.bool_]:
    has_any = isinstance(block, Exposures) and block.packed_arms
    return np.frombuffer(has_any or bytes(len(block.rows)), np.uint8) > 0


def _hashed(
    rows: Rows, is_external: Rows, columns: list[pa.Array], shard: int, shards: int, forgotten: Forgotten
) -> Iterator[_Derived]:
    units = _as_bytes(columns[0])
    ids = _as_bytes(columns[1]) if rows.dtype == Outcomes.row_dtype else []
    blanks = [n for n, unit in enumerate(units) if not unit] if forgotten and not all(units) else []
    excused = [n for n in blanks if forgotten.has_key(int(rows["key"][n])) and not (ids and ids[n])]

    def field(name: str, logged: Rows, made: Rows) -> _Derived:
        """Nothing can be derived from a forgotten id, so its row is taken as logged."""
        made[excused] = logged[excused]
        return name, logged, made

    shard_of, keys = locate(units, shards)
    yield field("key", rows["key"], keys)
    yield field("shard", np.full(len(rows), shard, shard_of.dtype), shard_of)
    if rows.dtype == Exposures.row_dtype:
        drawn = draw_tickets(units, rows["salt"])
        yield field("ticket", rows["ticket"], np.where(is_external, rows["ticket"], drawn))
        return
    metrics = columns[2].dictionary_encode()
    metric_keys = np.array(list(map(hashing.name_hash, metrics.dictionary.to_pylist())), np.uint64)
    yield "metric key", rows["metric"], metric_keys[metrics.indices.to_numpy()]
    yield field("id key", rows["id"], id_keys(ids))


def _column(blocks: Sequence[Block], index: int) -> pa.Array:
    """One column of texts, over all the blocks."""
    parts = [block.texts[index] for block in blocks]
    offsets = np.append(0, np.frombuffer(b"".join([part.packed_lengths for part in parts]), "<u2"))
    offsets = offsets.cumsum(dtype=np.int64)
    block_ends = offsets[np.cumsum([len(part.packed_lengths) // 2 for part in parts])]
    if not np.array_equal(block_ends, np.cumsum([len(part.joined) for part in parts])):
        raise ValueError("their lengths do not add up")
    column = strings(offsets, b"".join([part.joined for part in parts]))
    column.validate(full=True)  # as UTF-8
    return column


def _as_bytes(column: pa.Array) -> list[bytes]:
    return column.view(pa.large_binary()).to_pylist()  # type: ignore[no-any-return]
