"""Cells as units, which are told apart as the engine tells them."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_app.analysis.reading.file_columns import Column, FileColumns
from stream_app.analysis.reading.numbers import MISSING, as_text
from stream_app.engine.uuids import all_folded
from stream_app.stats.arrays import Ints

NOBODY = -1
_SHORTEST_UUID = 32
_PLACEHOLDERS = pa.concat_arrays([MISSING, pa.array(["undefined"])])


def read_units(file: FileColumns, name: str) -> Ints:
    """A number for each row's unit, or NOBODY where the id is a placeholder."""
    column = file.columns[name]
    if isinstance(column.type, pa.BaseExtensionType):  # such as Parquet's UUID
        column = column.cast(column.type.storage_type)
    if pa.types.is_floating(column.type):  # as pandas saves whole numbers with gaps
        with suppress(pa.ArrowInvalid):
            whole = pc.if_else(pc.is_nan(column), None, column).cast(pa.int64())
            whole.cast(column.type)  # fails unless the type could tell them from their neighbours
            column = whole
    if pa.types.is_integer(column.type) or pa.types.is_fixed_size_binary(column.type):
        return _numbered(column)
    ids = pc.utf8_trim_whitespace(as_text(file, name))
    ids = pc.if_else(pc.is_in(pc.ascii_lower(ids), _PLACEHOLDERS), None, ids)
    if pc.any(pc.match_substring(ids, "+")).as_py():
        # A spreadsheet or a float has rounded these, so that one may stand for many units.
        ids = pc.if_else(pc.match_substring_regex(ids, r"^\d(\.\d+)?[eE]\+\d+$"), None, ids)
    if pc.any(pc.ends_with(ids, ".0")).as_py():
        ids = pc.replace_substring_regex(ids, r"^(-?\d+)\.0$", r"\1")
    if (pc.max(pc.binary_length(ids)).as_py() or 0) >= _SHORTEST_UUID:
        ids = pa.chunked_array([_with_uuids_folded(chunk) for chunk in ids.chunks], pa.binary())
    return _numbered(ids)


def _with_uuids_folded(ids: Column) -> Column:
    folded = all_folded(ids.fill_null("").cast(pa.binary()).to_pylist())
    return pc.if_else(ids.is_null(), None, pa.array(folded, pa.binary()))


def _numbered(ids: Column) -> Ints:
    chunks = ids.dictionary_encode().chunks
    return np.concatenate([chunk.indices.fill_null(NOBODY).to_numpy() for chunk in chunks], dtype=np.int64)
