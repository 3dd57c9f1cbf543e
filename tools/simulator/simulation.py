"""One seeded run: traffic and faults in a random order, then a healthy cluster that has to settle."""

import random
from functools import partial
from unittest.mock import patch

from stream_app.engine.assign import snapshots
from stream_app.engine.assign.stage import AssignStage
from stream_app.engine.learn.learning import Learn
from stream_app.engine.policy_table import PolicyTable
from tools.simulator import workers
from tools.simulator.cluster import GRAIN_MS, Cluster
from tools.simulator.traffic import Traffic, encode

TOPICS = ("exposures", "outcomes", "tracks")  # the last is a source's
MAX_SETTLING_STEPS = 100_000
LONGER_THAN_ANY_WINDOW_MS = 60_000


class Simulation:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        shards, routers, assigners = rng.randint(1, 3), rng.randint(1, 2), rng.randint(1, 2)
        self.cluster = cluster = Cluster([[] for _ in range(shards)], [[] for _ in range(shards)])
        for name in TOPICS:
            cluster.create_topic(name, rng.randint(1, 3), stamped_by_broker=rng.random() < 0.7)
        self.traffic = Traffic(cluster, rng)
        self.faults, self._assigners = cluster.cases, assigners
        self._starters = {("learn", 0): partial(workers.learn, cluster, rng)}
        self._starters |= {
            ("assign", n): partial(self._assign, n, range(shards)[n::assigners]) for n in range(assigners)
        }
        self._starters |= {
            ("route", n): partial(workers.route, cluster, rng, n, routers, self._published)
            for n in range(routers)
        }
        self._owners = {role: start() for role, start in self._starters.items()}
        self._frozen, self._strays, self._open, self._table = [], [], [], PolicyTable()

    def run(self, steps):
        with patch.object(snapshots, "MIN_WORK_BETWEEN_SNAPSHOTS", self.rng.choice([200, 1_000, 5_000])):
            return self._run(steps)

    def _assign(self, worker, numbers):
        stage = self.cluster.assign_stages.setdefault(worker, AssignStage())
        return workers.assign(self.cluster, self.rng, stage, numbers)

    def _published(self, shard):
        stage = self.cluster.assign_stages.get(shard % self._assigners)
        return stage and stage.published(shard)

    def _run(self, steps):
        rng = self.rng
        for _ in range(rng.choice([0, 0, 60])):  # a backlog that waits for the first start
            self._produce()
            self._pass_time()
        actions = {
            self._work: 60,
            self._stray: 8,
            self._produce: 16,
            self._pass_time: 8,
            self._request: 1,
            self._end_transaction: 1,
            self.traffic.operator.command: rng.choice([0.4, 1.5, 3, 5]),
        }
        faults = {
            self._crash: 1.2,
            self._fail: 0.6,
            self._freeze: 0.8,
            self._stall: 0.15,
            self._revive_zombie: 0.6,
            self._land_straggler: 0.5,
            self._add_partition: 0.1,
            self._recreate_topic: 0.04,
        }
        # Each run has its own mix, so that a rare fault is common in some of them.
        actions |= {fault: weight * rng.choice([0, 1, 1, 3]) for fault, weight in faults.items()}
        chosen, upgrade_step = (
            rng.choices(list(actions), list(actions.values()), k=steps),
            rng.randrange(steps),
        )
        # As under an earlier release, experiments with the first rules keep them for a while.
        with patch.object(Learn, "own_commands", return_value=[]):
            for action in chosen[:upgrade_step]:
                action()
        for action in chosen[upgrade_step:]:
            action()
        self._heal()
        return self.cluster

    def _produce(self):
        entry = self.traffic.produce(self.rng.choice(TOPICS))
        if entry.state == "open":
            self._open.append(entry)

    def _pass_time(self):
        self.cluster.now_ms += GRAIN_MS * self.rng.choice([1, 1, 1, 2, 2, 4, 10])

    def _request(self):
        if self.traffic.operator.first <= dict(self.cluster.policies).keys():
            events = [self.traffic.exposure() for _ in range(self.rng.randint(1, 4))]
            values = [encode(event, self.rng) for event in events]
            self._strays.append(workers.gateway(self.cluster, self._table, events, values))

    def _end_transaction(self):
        if self._open:
            self._take(self._open).state = self.rng.choice(["committed", "aborted"])
            self.faults["transaction held open"] += 1

    def _work(self):
        self._step(self.rng.choice(list(self._owners)))

    def _step(self, role):
        try:
            return next(self._owners[role])
        except StopIteration:
            self._owners[role] = self._starters[role]()

    def _stray(self):
        """A step of a zombie or of a request. Sooner or later it is fenced, or gives up."""
        if self._strays:
            stray = self._take(self._strays)
            if next(stray, "ended") != "ended" and self.rng.random() < 0.95:
                self._strays.append(stray)

    def _crash(self):
        self.faults[f"{self._replace_owner()[0]} crashed"] += 1

    def _fail(self):
        """After an error or a rebalance, assign starts again with what it has in memory."""
        role = self.rng.choice([role for role in self._owners if role[0] == "assign"])
        self._owners[role] = self._starters[role]()
        self.faults["assign resumed"] += 1

    def _freeze(self):
        self._frozen.append(self._replace_owner())

    def _stall(self):
        """No worker runs for a while, but users go on. What they send by HTTP fails, and comes afterwards."""
        failed = [self.traffic.outcome() for _ in range(self.rng.randint(0, 4))]
        for _ in range(self.rng.randint(3, 12)):
            self.cluster.now_ms += 500
            self._produce()
        for event in failed:
            self.traffic.retry(event)
        self.faults["all workers stalled"] += 1

    def _replace_owner(self):
        role = self.rng.choice(list(self._owners))
        if role[0] == "assign":
            del self.cluster.assign_stages[role[1]]
        elif role[0] == "route" and self.rng.random() < 0.5:  # or else it is only route that starts again
            self.cluster.pacers.pop(role[1], None)
        old, self._owners[role] = self._owners[role], self._starters[role]()
        return role[0], old

    def _revive_zombie(self):
        if self._frozen:
            stage, zombie = self._take(self._frozen)
            self._strays.append(zombie)
            self.faults[f"{stage} zombie revived"] += 1

    def _land_straggler(self):
        if self.cluster.stragglers:
            log, batch = self._take(self.cluster.stragglers)
            log += batch
            self.faults["old write landed again"] += 1

    def _add_partition(self):
        self.cluster.inputs[self.rng.choice(TOPICS)].partitions.append([])
        self.faults["partition added"] += 1

    def _recreate_topic(self):
        self._pass_time()
        self.cluster.create_topic(self.rng.choice(TOPICS), self.rng.randint(1, 3), self.rng.random() < 0.7)
        self.faults["topic recreated"] += 1

    def _take(self, items):
        return items.pop(self.rng.randrange(len(items)))

    def _heal(self):
        cluster = self.cluster
        cluster.healthy = True
        while self._open:
            self._end_transaction()
        # A rebalance hands out the partitions that were added.
        self._owners |= {role: start() for role, start in self._starters.items() if role[0] == "route"}
        for _ in range(4):
            self._wait()
            self._settle()
        # Last words, when no new traffic will come to cover them.
        while self._frozen:
            self._revive_zombie()
        while cluster.stragglers:
            self._land_straggler()
        for _ in range(self.rng.choice([0, 10, 40])):
            self._stray()
        if self.rng.random() < 0.5:
            self.cluster.assign_stages.clear()
            self._owners = {role: start() for role, start in self._starters.items()}
        for _ in range(2):
            self._settle()
            self._wait()
        self._settle()

    def _wait(self):
        """As if the workers had been running all the while."""
        self.cluster.now_ms += LONGER_THAN_ANY_WINDOW_MS
        for pacer in self.cluster.pacers.values():
            pacer.note_attendance(self.cluster.now_ms)

    def _settle(self):
        steps, writes = 0, None
        while writes != self.cluster.writes:
            writes = self.cluster.writes
            for role in [*self._owners] * 2:
                while self._step(role) != workers.IDLE:
                    steps += 1
                    assert steps < MAX_SETTLING_STEPS, f"{role} never comes to rest"
