"""A source's mark is a promise that nothing older is still to come."""

import numpy as np

from stream_app.engine.route.progress import REPLICATION_MARGIN_MS, InputProgress


def test_a_source_that_is_read_to_its_end_follows_the_clock_and_never_goes_back():
    source = InputProgress(5)
    for asked_at_ms in (9_000, 8_000):
        source.advance(5, 5, asked_at_ms)
        assert source.mark_ms == 9_000 - REPLICATION_MARGIN_MS


def test_an_open_transaction_is_not_the_end():
    source = InputProgress(5)
    source.advance(5, 6, 9_000)
    source.advance(5, 6, 99_000)
    assert source.mark_ms == 0


def test_a_source_that_never_catches_up_still_moves_on():
    source = InputProgress(0)
    for step in range(1, 10):
        source.advance(10 * step, 10 * step + 15, 1_000 * step)
    assert 5_000 < source.mark_ms <= 7_000


def test_a_producers_stamp_moves_neither_the_mark_nor_its_neighbours():
    source = InputProgress(0, mark_ms=5_000)
    assert source.arrivals(np.array([1, 5_500, 10**9]), False, 6_000).tolist() == [5_000, 5_500, 6_000]
    assert source.mark_ms == 5_000


def test_records_that_a_slow_replica_hides_hold_the_mark():
    source = InputProgress(5)
    source.fetched(5, 5, 9_000)
    source.advance(5, 6, 9_000)
    assert source.mark_ms == 0


def test_a_past_stamp_cannot_date_a_record_before_the_last_empty_fetch():
    source = InputProgress(5, mark_ms=1_000)
    source.fetched(5, 5, 9_000)
    assert source.arrivals(np.array([2_000]), False, 9_500).tolist() == [9_000 - REPLICATION_MARGIN_MS]
