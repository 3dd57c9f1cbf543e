"""Abuses two workers and three brokers under load and commands, then has the verifier recount everything.

python -m tools.kafka.chaos
python -m tools.kafka.chaos --faults 30 freeze_a_broker
"""

import argparse
import json
import logging
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack

import msgspec
from kafka.admin import ConfigResource, OffsetSpec

from stream_app.audit.explain import explain
from stream_app.cli.options import Target
from stream_app.cli.replay import live_logs
from tools.kafka.cluster import Cluster
from tools.kafka.faults import NAMES, Faults
from tools.kafka.fleet import STAMPED, Fleet
from tools.kafka.follower import Follower
from tools.kafka.operating import NAME, OVERRIDDEN, Operator
from tools.kafka.traffic import CAP_CENTS, EXPERIMENTS, GRACE_MS, TOPICS, WINDOW_MS, Traffic, now_ms
from tools.kafka.verifier import Recount, Rules
from tools.support.workers import armstream, eventually

FIRST_RESULTS_S, LONGEST_WINDOW_S = 180, 8
EXPLAINED_RUNS, EXPLAINED_UNITS = 5, [OVERRIDDEN, *(f"regular-{number}" for number in (1, 2, 3, 4))]
BROKER_PROPERTIES = {"log.cleaner.backoff.ms": 500, "leader.imbalance.check.interval.seconds": 1}
FOLLOWED = [*TOPICS, "decisions", "dead-letters"]
CUT = ["shards", "tallies", "exposures", "outcomes", "decisions", "dead-letters"]


class Chaos:
    def __init__(self, fleet, traffic, follower, recount, operator, stall_s):
        self._fleet, self._traffic, self._follower, self._recount = fleet, traffic, follower, recount
        self.recoveries_s, self.faults_with_a_cut = defaultdict(list), 0
        self._operator, self._stall_s, self._calm_moments_ms = operator, stall_s, []

    def suffer(self, fault):
        """Returns the longest wait for results."""
        fleet, first_offsets = self._fleet, self._fleet.offsets(["shards"], OffsetSpec.EARLIEST)
        waits_s = [fleet.wait_for_results(self._stall_s) for _ in fault()]
        fleet.cluster.wait_until_whole()
        waits_s.append(fleet.wait_for_results(self._stall_s))
        self._note_calm()
        self.faults_with_a_cut += fleet.offsets(["shards"], OffsetSpec.EARLIEST) != first_offsets
        self.recoveries_s[fault.__name__].append(max(waits_s))
        return max(waits_s)

    def verify(self):
        fleet, recount = self._fleet, self._recount
        self._operator.finish()
        self._traffic.finish()
        fleet.wait_for_results(self._stall_s)
        self._note_calm()
        statuses = [
            fleet.workers[0].wait_status(name, closed=len(recount.units[name])) for name in EXPERIMENTS
        ]
        periods, books = self._operator.periods, recount.operated
        # Its appended metric has the longer window, and no count in the status says that this has closed.
        time.sleep(LONGEST_WINDOW_S)
        fleet.wait_for_results(self._stall_s)
        self._note_calm()
        operated = fleet.workers[0].wait_status(NAME, closed=books.units_since(periods))
        assert [worker.stop() for worker in fleet.workers] == [0, 0]
        self._follower.reach(fleet.offsets(FOLLOWED))
        figures = recount.check(statuses, self._calm_moments_ms)
        replay = armstream("replay", *fleet.target, timeout=1200)
        assert replay.returncode == 0, replay.stdout + replay.stderr
        return figures | {
            "epochs": sum(status["epoch"] for status in statuses),
            "replayed": replay.stdout.splitlines()[:2],
            "commands": len(periods) - 1,
            "commands_retried": self._operator.retries,
            "operated_decisions": dict(books.check(periods, operated)),
            "explained_decisions": check_stories(target_of(fleet), books.in_order()),
        }

    def _note_calm(self):
        self._calm_moments_ms.append(now_ms())
        self._traffic.plan_late_outcomes(self._calm_moments_ms[-1])
        self._follower.reach(self._fleet.offsets(FOLLOWED))
        if self._traffic.error:
            raise self._traffic.error
        if self._operator.error:
            raise self._operator.error


def target_of(fleet):
    return Target(broker=",".join(fleet.cluster.brokers), topic_prefix=fleet.prefix)


def check_stories(target, decisions):
    """Over its runs, `explain` must give those of a unit's decisions that retention has left in the logs.

    Returns their number by reason.
    """
    explained = Counter()
    with live_logs(target) as logs:
        for unit in EXPLAINED_UNITS:
            latest = explain(logs, NAME, unit)
            stories = [
                *(explain(logs, NAME, unit, run=run) for run in latest.runs[-EXPLAINED_RUNS:-1]),
                latest,
            ]
            told = [msgspec.to_builtins(each) for story in stories for each in story.decisions]
            published = [each for each in decisions if each["unit"] == unit]
            kept = logs.extent.shard_positions(latest.shard)
            published = [each for each in published if int(each["id"].split("-")[1]) in kept]
            if len(latest.runs) > EXPLAINED_RUNS:
                published = published[len(published) - len(told) :]
            assert told == published, unit
            explained.update(each["reason"] for each in told)
    return dict(explained)


def check_replication(fleet):
    with fleet.cluster.admin() as admin:
        names = [name for name in admin.list_topics() if name.startswith(fleet.prefix)]
        names.remove(fleet.topic("tracks"))
        partitions = [each for topic in admin.describe_topics(names) for each in topic["partitions"]]
        configs = admin.describe_configs([ConfigResource("topic", name) for name in names])["topic"].values()
    assert {len(partition["replica_nodes"]) for partition in partitions} == {3}
    assert {config["min.insync.replicas"]["value"] for config in configs} == {"2"}


def wait_for_cuts(fleet):
    def uncut():
        first_offsets = fleet.offsets(CUT, OffsetSpec.EARLIEST)
        return {fleet.topic(role) for role in CUT} - {each.topic for each, at in first_offsets.items() if at}

    eventually(lambda: not uncut(), 300, lambda: f"retention to cut {uncut()}")


def shuffled_rounds(kinds, count, rng):
    """Every kind once before any comes again."""
    return [kind for _ in range(0, count, len(kinds)) for kind in rng.sample(kinds, len(kinds))][:count]


def run(kinds, faults, events_per_s, retention, stall_s, seed, broker_properties=None):
    print(f"seed {seed}", flush=True)
    rng, started_s = random.Random(seed), time.monotonic()
    with ExitStack() as running:
        cluster = running.enter_context(Cluster(BROKER_PROPERTIES | (broker_properties or {})))
        folder = running.enter_context(tempfile.TemporaryDirectory())
        fleet = running.enter_context(Fleet(cluster, folder, retention))
        fleet.wait_for_results(FIRST_RESULTS_S)
        check_replication(fleet)
        fleet.configure(["decisions"], STAMPED)
        traffic = Traffic(cluster.brokers, fleet.prefix, events_per_s, seed)
        recount = Recount(Rules(list(EXPERIMENTS), WINDOW_MS, GRACE_MS, CAP_CENTS), traffic.on_first_decision)
        follower = Follower(cluster.brokers, [fleet.topic(role) for role in FOLLOWED], recount.take)
        running.enter_context(traffic)
        running.enter_context(follower)
        eventually(lambda: fleet.workers[0].status("steady")["closed"], what="the first window to close")
        operator = running.enter_context(Operator(target_of(fleet)))
        chaos, menu = Chaos(fleet, traffic, follower, recount, operator, stall_s), Faults(fleet, traffic, rng)
        for kind in shuffled_rounds(kinds, faults, rng):
            print(f"{time.monotonic() - started_s:5.0f} s  {kind:40}", end="", flush=True)
            print(f"results after {chaos.suffer(getattr(menu, kind)):4.1f} s", flush=True)
        if retention:
            wait_for_cuts(fleet)
        figures = chaos.verify()
    return {
        "seconds_to_results": {
            kind: {"faults": len(each), "median": round(statistics.median(each)), "most": round(max(each))}
            for kind, each in chaos.recoveries_s.items()
        },
        "faults_with_a_cut": chaos.faults_with_a_cut,
        **figures,
        "seconds": round(time.monotonic() - started_s),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kinds", nargs="*", metavar="FAULT", help=f"all, or some of: {', '.join(NAMES)}")
    parser.add_argument("--faults", type=int, default=20, help="how many, in all")
    parser.add_argument("--events-per-s", type=int, default=1_000)
    parser.add_argument("--retention", default="60s", help="the workers'; '' keeps everything")
    parser.add_argument(
        "--stall-s", type=int, default=60, help="the longest wait for new results, in a fault and after it"
    )
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    arguments = parser.parse_args()
    if unknown := set(arguments.kinds) - set(NAMES):
        parser.error(f"no such fault: {', '.join(unknown)}")
    logging.disable()  # this program's own clients report every lost connection
    print(json.dumps(run(**vars(arguments) | {"kinds": arguments.kinds or NAMES}), indent=1))
