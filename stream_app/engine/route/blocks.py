"""Columns of events in, blocks for each shard out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream_app.engine.compiled import compiled, inlined
from stream_app.engine.log.records import Exposures, InputId, Outcomes, PackedTexts, Rows
from stream_app.engine.route.columns import Columns, Shards
from stream_app.engine.texts import Bytes, Integers, bounds_of, copy_bytes

MAX_BLOCK_ROWS = 8_192
MAX_BLOCK_BYTES = 800_000
# The most that a row takes beside its texts and its covariates.
_ROW_BYTES = Outcomes.row_dtype.itemsize + 3 + 3 * 2

# A block's shard, where its rows start and stop among all, its inputs, its rows and its texts.
_Cut = tuple[int, int, int, list[InputId], bytes, list[PackedTexts]]


@dataclass(slots=True)
class Routed:
    shard: int
    block: Exposures | Outcomes
    picked: NDArray[np.intp]  # each row's place among the decoded events


def split_into_blocks(
    parts: Sequence[Columns], inputs: list[InputId], *, may_lag: bool = False
) -> list[Routed]:
    """Blocks that fit a Kafka record, with each shard's rows in the order that they came in.

    The rows that one input record gave a shard stay in one block.
    """
    whole = parts[0] if len(parts) == 1 else _joined(parts)
    if not len(whole.rows):
        return []
    order, cuts = _cut(whole, inputs)
    flags, arms, segments = (
        _bytes(whole.flags, order),
        _bytes(whole.arms, order),
        _bytes(whole.segments, order),
    )
    covariates = b"" if whole.covariates is None else whole.covariates.take(order, axis=0).tobytes()
    routed, width = [], len(covariates) // len(order)
    for shard, start, stop, own_inputs, rows, texts in cuts:
        block: Exposures | Outcomes
        if whole.kind is Exposures:
            block = Exposures(own_inputs, rows, texts, may_lag=may_lag, packed_arms=arms[start:stop])
            block.packed_segments = segments[start:stop]
            block.packed_covariates = covariates[start * width : stop * width]
        else:
            block = Outcomes(own_inputs, rows, texts[:2], texts[2], whole.exact_arrivals)
        block.packed_flags = flags[start:stop]
        routed.append(Routed(shard, block, order[start:stop]))
    return routed


def _cut(whole: Columns, inputs: list[InputId]) -> tuple[Integers, Iterator[_Cut]]:
    """The rows' order by shard, and the blocks."""
    if len(whole.rows) == len(inputs) == 1:  # as most requests are
        only = whole.shard_of.item(), 0, 1, inputs, whole.rows.tobytes(), whole.texts
        return np.zeros(1, np.int64), iter([only])
    order, rows, ends, used = _by_shard(whole.rows, whole.shard_of, _most_rows(whole), len(inputs))
    columns = [_reordered(each.joined, each.packed_lengths, order, ends) for each in whole.texts]

    def cuts() -> Iterator[_Cut]:
        texts = [(text.tobytes(), lengths.tobytes(), bounds.tolist()) for text, lengths, bounds in columns]
        data, size, named = rows.data.cast("B"), whole.rows.itemsize, [inputs[each] for each in used.tolist()]
        start = first_named = 0
        for number, (shard, stop, named_stop) in enumerate(ends.tolist()):
            own = [
                PackedTexts(text[bounds[number] : bounds[number + 1]], lengths[2 * start : 2 * stop])
                for text, lengths, bounds in texts
            ]
            own_inputs = named[first_named:named_stop]
            yield shard, start, stop, own_inputs, bytes(data[start * size : stop * size]), own
            start, first_named = stop, named_stop

    return order, cuts()


def _most_rows(whole: Columns) -> int:
    widest = (
        _ROW_BYTES + whole.payload_bytes + (0 if whole.covariates is None else whole.covariates[0].nbytes)
    )
    if len(whole.rows) * widest + sum([len(column.joined) for column in whole.texts]) > MAX_BLOCK_BYTES:
        widest += sum(int(column.lengths.max()) for column in whole.texts)
    return min(MAX_BLOCK_ROWS, MAX_BLOCK_BYTES // widest)


def _bytes(column: Bytes | None, order: Integers) -> bytes:
    """Empty if all are 0."""
    taken = b"" if column is None else column.take(order).tobytes()
    return taken if taken.strip(b"\0") else b""


def _joined(parts: Sequence[Columns]) -> Columns:
    def bytes_of(columns: list[Bytes | None]) -> Bytes | None:
        if all(column is None for column in columns):
            return None
        sized = zip(columns, parts, strict=True)
        return np.concatenate(
            [np.zeros(len(part.rows), np.uint8) if own is None else own for own, part in sized]
        )

    def texts_of(column: int) -> PackedTexts:
        # Exposures that are spelt as they are hashed have one column for both.
        own = [part.texts[min(column, len(part.texts) - 1)] for part in parts]
        return PackedTexts(
            b"".join(each.joined for each in own), b"".join(each.packed_lengths for each in own)
        )

    kind = parts[0].kind
    return Columns(
        kind,
        np.concatenate([part.rows.view(np.uint8) for part in parts]).view(kind.row_dtype),
        np.concatenate([part.shard_of for part in parts]),
        list(map(texts_of, range(max(len(part.texts) for part in parts)))),
        all(part.exact_arrivals for part in parts),
        bytes_of([part.flags for part in parts]),
        bytes_of([part.arms for part in parts]),
        max(part.payload_bytes for part in parts),
        bytes_of([part.segments for part in parts]),
        _joined_covariates(parts),
    )


def _joined_covariates(parts: Sequence[Columns]) -> NDArray[np.float32] | None:
    width = max(0 if part.covariates is None else part.covariates.shape[1] for part in parts)
    if not width:
        return None
    joined, start = np.full((sum(len(part.rows) for part in parts), width), np.nan, "<f4"), 0
    for part in parts:
        if part.covariates is not None:
            joined[start : start + len(part.rows), : part.covariates.shape[1]] = part.covariates
        start += len(part.rows)
    return joined


@compiled
def _by_shard(
    rows: Rows, shard_of: Shards, most_rows: int, inputs: int
) -> tuple[Integers, Bytes, Integers, Integers]:
    """The rows' order, and their bytes in it; then for each block its shard, and where its rows and its
    inputs stop; and those inputs."""
    places = np.zeros(np.int64(shard_of.max()) + 2, np.int64)
    for shard in shard_of:
        places[shard + 1] += 1
    places = places.cumsum()
    order, ordered = np.empty(len(rows), np.int64), np.empty_like(rows)
    for number in range(len(rows)):
        place = places[shard_of[number]]
        order[place], ordered[place], places[shard_of[number]] = number, rows[number], place + 1
    ends, used = np.empty((len(places) + len(rows) // most_rows, 3), np.int64), np.empty(len(rows), np.int64)
    blocks = start = used_count = 0
    for shard in range(len(places) - 1):
        while start < places[shard]:
            stop = min(start + most_rows, places[shard])
            while stop < places[shard] and _is_of_one_record(ordered[stop - 1], ordered[stop]):
                stop += 1
            used_count = _renumber_inputs(ordered[start:stop], inputs, used, used_count)
            ends[blocks, 0], ends[blocks, 1], ends[blocks, 2] = shard, stop, used_count
            blocks, start = blocks + 1, stop
    return order, ordered.view(np.uint8), ends[:blocks], used[:used_count]


@inlined
def _is_of_one_record(row: Rows, following: Rows) -> bool:
    return bool(
        following["index"] and row["input"] == following["input"] and row["offset"] == following["offset"]
    )


@inlined
def _renumber_inputs(rows: Rows, inputs: int, used: Integers, first: int) -> int:
    """An input's name is about as large as a row, so a block names only those that it has."""
    own, count = np.full(inputs, -1), first
    for number in range(len(rows)):
        row = rows[number]
        if own[row["input"]] < 0:
            own[row["input"]], used[count] = count - first, row["input"]
            count += 1
        row["input"] = own[row["input"]]
    return count


@compiled
def _reordered(
    joined: bytes, packed_lengths: bytes, order: Integers, ends: Integers
) -> tuple[Bytes, NDArray[np.uint16], Integers]:
    """The texts and their lengths, and where each block's start."""
    text, bounds = np.frombuffer(joined, np.uint8), bounds_of(joined, packed_lengths)
    out, lengths = np.empty(len(text), np.uint8), np.empty(len(order), np.uint16)
    starts, at, row = np.zeros(len(ends) + 1, np.int64), 0, 0
    for block in range(len(ends)):
        while row < ends[block, 1]:
            start, stop = bounds[order[row]], bounds[order[row] + 1]
            at, lengths[row] = copy_bytes(out, at, text, start, stop), stop - start
            row += 1
        starts[block + 1] = at
    return out, lengths, starts
