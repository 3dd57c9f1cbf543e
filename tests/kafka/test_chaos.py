import pytest

from tools.kafka import chaos

KINDS = [
    "kill_a_worker",
    "freeze_a_worker",
    "kill_all_workers_for_two_windows",
    "restart_from_compacted_topics",
    "add_a_partition",
    "freeze_a_broker",
    "cut_a_broker_from_the_controller",
]
QUICK_TO_DROP_A_BROKER = {"broker.session.timeout.ms": 4_000, "broker.heartbeat.interval.ms": 500}


@pytest.mark.long
def test_nothing_is_lost_or_counted_twice_through_faults_of_workers_and_brokers(kafka):
    """Takes the `kafka` fixture only to skip without Java: it has three brokers of its own."""
    figures = chaos.run(
        KINDS,
        len(KINDS),
        events_per_s=400,
        retention="40s",
        stall_s=180,
        seed=1,
        broker_properties=QUICK_TO_DROP_A_BROKER,
    )
    assert figures["seconds_to_results"].keys() == set(KINDS)
    assert min(figures[name] for name in ("dead_letters", "late", "saved_by_a_second_window")) > 0
    assert figures["operated_decisions"].keys() >= {"new", "excluded", "shipped"}
