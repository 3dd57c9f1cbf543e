"""Cells as units."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_app.analysis.reading.file_columns import Column, FileColumns
from stream_app.analysis.reading.numbers import as_text
from stream_app.engine.uuids import folded
from stream_app.model.placeholders import is_placeholder
from stream_app.stats.arrays import Ints

_SHORTEST_UUID = 32
# A spreadsheet or a float has dropped its last digits.
_ROUNDED = re.compile(r"\d(\.\d+)?[eE]\+\d+")


class Units(NamedTuple):
    of_row: Ints
    ids: Column  # each once


def read_units(file: FileColumns, name: str) -> Units:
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
    text = pc.utf8_trim_whitespace(as_text(file, name).fill_null(""))
    if pc.any(pc.ends_with(text, ".0")).as_py():
        text = pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1")
    if pc.max(pc.binary_length(text)).as_py() >= _SHORTEST_UUID:
        chunks = (list(map(folded, chunk.cast(pa.binary()).to_pylist())) for chunk in text.chunks)
        text = pa.chunked_array([pa.array(chunk, pa.string()) for chunk in chunks])
    return _numbered(text)


def is_nobody(id_: str | bytes | int | None) -> bool:
    """Whether any number of units may have this id."""
    if isinstance(id_, str):
        return is_placeholder(id_) or _ROUNDED.fullmatch(id_) is not None
    return id_ is None or (isinstance(id_, bytes) and not any(id_))


def _numbered(ids: Column) -> Units:
    chunks = ids.dictionary_encode(null_encoding="encode").chunks
    of_row = np.concatenate([chunk.indices.to_numpy() for chunk in chunks], dtype=np.int64)
    return Units(of_row, chunks[-1].dictionary)
