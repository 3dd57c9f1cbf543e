"""A table holds the same rows wherever its memory is, and however it came to its size."""

import numpy as np
import pytest

from stream_app.engine.assign import tables


def rows_with(keys):
    rows = np.zeros(len(keys), tables.TOTAL)
    rows["key"], rows["parts"] = keys, 1
    return rows


def chained_keys(table):
    found = []
    for link in table.heads.tolist():
        while link:
            found.append(int(table.rows["key"][link - 1]))
            link = table.rows["next"][link - 1]
    return sorted(found)


@pytest.fixture(autouse=True, params=["heap", "mapped"])
def memory(request, monkeypatch):
    if request.param == "mapped":
        monkeypatch.setattr(tables, "MIN_MAPPED_BYTES", 10_000)
        monkeypatch.setattr(tables, "MIN_ROOM_BYTES", 100_000)


def test_rows_and_chains_outlast_growth():
    table = tables.KeyedTable(tables.TOTAL)
    table.replace(rows_with(range(200)))
    for extra in (100, 1_000, 2_000, 3_000, 20_000):
        table.reserve(extra)
        assert len(table.store) >= table.size + extra
        assert table.rows["key"].tolist() == chained_keys(table) == list(range(200))


@pytest.mark.parametrize("kept", [0, 300, 1_500, 2_999, 5_000])
def test_spare_rows_are_zero_after_a_replacement(kept):
    table = tables.KeyedTable(tables.TOTAL)
    table.replace(rows_with(range(10_000, 13_000)))
    table.replace(rows_with(range(kept)))
    table.reserve(1_000)
    assert table.rows["key"].tolist() == chained_keys(table) == list(range(kept))
    assert not table.store[kept:].view(np.uint8).any()


def test_a_table_that_shrinks_by_steps_gives_its_memory_back():
    table = tables.Table(tables.TOTAL)
    for size in (4_000, 2_000, 1_000, 500, 250):
        table.replace(rows_with(range(size)))
    assert len(table.store) <= 2 * tables.SEGMENT_ROWS
