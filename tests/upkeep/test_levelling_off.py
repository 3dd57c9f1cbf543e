from stream_app.audit.replay import replay
from stream_app.upkeep.retention import Retention
from tools.benchmarks.years import disk_bytes, live
from tools.support.shop import folder_logs


def test_a_folder_stops_growing_while_experiments_come_and_go(tmp_path):
    sizes = {day: disk_bytes(tmp_path) for day in live(tmp_path, 80, 2_000, Retention.parse("20d"))}
    early, late = (max(sizes[day] for day in days) for days in (range(31, 41), range(71, 81)))
    assert late < 1.15 * early
    with folder_logs(tmp_path) as logs:
        report = replay(logs)
    assert report.difference is None
    assert sum(status.units for status in report.experiments) == 80 * 2_000
    assert 15 * 2_000 <= report.counts.exposures <= 18 * 2_000
