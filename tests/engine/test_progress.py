"""An input's mark is a promise that nothing older is still to come."""

from stream_app.engine.route.progress import REPLICATION_MARGIN_MS, InputProgress


def test_an_input_that_is_read_to_its_end_follows_the_clock_and_never_goes_back():
    progress = InputProgress(5)
    for asked_at_ms in (9_000, 8_000):
        progress.advance(5, asked_at_ms)
        assert progress.mark_ms == 9_000 - REPLICATION_MARGIN_MS


def test_an_open_transaction_is_not_the_end():
    progress = InputProgress(5)
    progress.advance(6, 9_000)
    progress.advance(6, 99_000)
    assert progress.mark_ms == 0


def test_an_input_that_never_catches_up_still_moves_on():
    progress = InputProgress(0)
    for step in range(1, 10):
        progress.position = 10 * step
        progress.advance(10 * step + 15, 1_000 * step)
    assert 5_000 < progress.mark_ms <= 7_000


def test_records_that_a_slow_replica_hides_hold_the_mark():
    progress = InputProgress(5)
    progress.fetched(5, 5, 9_000, 0)
    progress.advance(6, 9_000)
    assert progress.mark_ms == 0


def test_no_record_can_be_dated_before_the_last_empty_fetch():
    progress = InputProgress(5, mark_ms=1_000)
    progress.fetched(5, 5, 9_000, 0)
    assert progress.earliest_arrival_ms == 9_000 - REPLICATION_MARGIN_MS
