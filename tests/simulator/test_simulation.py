"""The guarantees hold under faults, and the checker notices when they do not."""

from collections import Counter

import pytest

from stream_app.engine.assign import snapshots
from stream_app.engine.assign.tables import SEGMENT_ROWS
from stream_app.engine.learn import learning as learn
from stream_app.engine.log.rows import PolicyTable
from stream_app.engine.route.progress import InputProgress
from tools.simulator import stages
from tools.simulator.__main__ import run_seed
from tools.simulator.cluster import Topic
from tools.simulator.oracle import Violation
from tools.simulator.simulation import Simulation

EXERCISED = {
    *(
        f"{stage} {fault}"
        for stage in ("route", "assign", "learn")
        for fault in ("crashed", "zombie revived")
    ),
    *("old write landed again", "partition added", "topic recreated", "transaction held open"),
    *("future stamp", "past stamp", "HTTP exposure", "repeated row"),
    *("new", "sticky", "paused", "stopped", "shipped", "window dropped"),
    *("counted", "capped", "repeated id", "outside the window", "late", "waited too long", "unmatched"),
}


def test_results_are_exact_whatever_fails():
    totals = sum(map(run_seed, range(60)), Counter())
    assert totals.keys() == EXERCISED


def test_a_run_so_long_that_a_shards_tables_have_to_grow():
    assert len(Simulation(1).cluster.shard_logs) == 1
    assert run_seed(1, steps=10_000)["new"] > SEGMENT_ROWS


def count_repeated_tallies(patch):
    patch.setattr(learn, "_is_news", lambda row, record: True)


def skip_a_row(patch):
    fetch = Topic.fetch

    def fetch_all_but_one(*arguments):
        entries, position, end = fetch(*arguments)
        entries.pop(7, None)
        return entries, position, end

    patch.setattr(Topic, "fetch", fetch_all_but_one)


def forget_arms_on_recovery(patch):
    def recover(number, stored):
        durable = snapshots.DurableShard(number, stored)
        durable.shard.units.heads[:] = 0
        return durable

    patch.setattr(stages, "DurableShard", recover)


def take_any_fetch_for_the_end(patch):
    advance = InputProgress.advance
    patch.setattr(InputProgress, "advance", lambda self, at, _, asked_ms: advance(self, at, at, asked_ms))


def believe_every_stamp(patch):
    arrivals = InputProgress.arrivals
    patch.setattr(InputProgress, "arrivals", lambda self, stamps, _, now: arrivals(self, stamps, True, now))


def trust_a_zombies_row(patch):
    def start(table: PolicyTable):
        table.checkpoint.rows = {}
        return learn.Learn(table)

    patch.setattr(stages, "Learn", start)


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (count_repeated_tallies, "results for entered differ"),
        (skip_a_row, "a row was lost"),
        (forget_arms_on_recovery, "decisions differ|repeated with other bytes"),
        (take_any_fetch_for_the_end, "wrong arrival"),
        (believe_every_stamp, "wrong arrival"),
        (trust_a_zombies_row, "results for|an epoch was repeated|not what the log gives"),
    ],
)
def test_the_checker_catches_a_planted_fault(plant, complaint, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=complaint) as caught:
        list(map(run_seed, range(80)))
    assert "--first" in caught.value.__notes__[0]
