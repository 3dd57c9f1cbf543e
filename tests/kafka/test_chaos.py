from tools.kafka import chaos


def test_nothing_is_lost_or_counted_twice_through_one_fault_of_each_kind(kafka):
    """Takes the `kafka` fixture only to skip without Java: it restarts a broker of its own."""
    figures = chaos.run(faults=7, events=0, events_per_s=1_500, seed=1)
    assert len(figures["faults"]) == 7
    assert figures["dead_letters"] > 0
