"""`backup` and `restore` with real workers and a real broker, against the test's own books."""

import itertools
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from stream_app.audit.opening import logs_of
from stream_app.audit.replay import replay
from stream_app.cli.options import Target
from stream_app.errors import ArmstreamError
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.kafka.deployment import KafkaDeployment
from stream_app.upkeep.backing_up import back_up
from stream_app.upkeep.backup_file import reading
from stream_app.upkeep.restoring import restore
from tests.upkeep.backups import DAY_MS, back_up_folder, restore_folder, running
from tests.upkeep.stored import stored_bytes
from tests.upkeep.test_backup_file import future_of, interrupt
from tools.support.rig import Rig, design
from tools.support.shop import run_shop
from tools.support.workers import Worker, armstream, eventually, new_prefix

CONFIG = """
[experiments.shop]
arms = ["control", "green"]
metrics = [{ name = "revenue", kind = "sum", range = [0, 1000] }]
window = "1h"

[experiments.quick]
arms = ["control", "green"]
metrics = [{ name = "click" }]
window = "1s"
grace = "1s"

[sources.orders]
topic = "%s"
[[sources.orders.outcomes]]
unit = "buyer"
metric = "revenue"
value = "total"
"""


def succeed(*arguments):
    done = armstream(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fields_of(flags):
    return {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}


def replayed(flags):
    with Target(**fields_of(flags)).open() as deployment, logs_of(deployment) as logs:
        report = replay(logs)
    assert report.difference is None
    return report


def revenue(worker):
    return sum(arm["so_far"]["revenue"] for arm in worker.status("shop")["arms"])


def produce(kafka, topic, *values):
    with closing(KafkaProducer(bootstrap_servers=kafka.address)) as producer:
        for value, stamp_ms in values:
            producer.send(topic, json.dumps(value).encode(), timestamp_ms=stamp_ms).get(30)


def create(kafka, *topics):
    with closing(KafkaAdminClient(bootstrap_servers=kafka.address)) as admin:
        admin.create_topics({topic: {"num_partitions": 2, "replication_factor": 1} for topic in topics})
        admin.wait_for_topics(list(topics))


@pytest.fixture
def orders(kafka):
    """A source's topic."""
    create(kafka, topic := f"{new_prefix()}-orders")
    return topic


@pytest.fixture
def config(orders, tmp_path):
    (tmp_path / "experiments.toml").write_text(CONFIG % orders)
    return "--shards", 2, "--config", tmp_path / "experiments.toml"


class Books:
    def __init__(self):
        self.arms, self.spent, self.in_doubt = {}, Counter(), []
        self._numbers, self._newest_ids = itertools.count(), {}

    def visit(self, worker, units):
        """Returns their decisions in `shop`. Every decision's id must be above all before it."""
        exposures = [{"experiment": name, "unit": unit} for unit in units for name in ("shop", "quick")]
        code, decisions = worker.request("/v1/assign", exposures)
        assert code == 200, decisions
        for decision in decisions:
            shard, *place = map(int, decision["id"].split("-"))
            assert place > self._newest_ids.get(shard, [])
            self._newest_ids[shard] = place
        return decisions[::2]

    def serve(self, worker, units, **fields):
        self.arms |= {each["unit"]: each["arm"] for each in self.visit(worker, units)}
        self.spend(worker, units, **fields)

    def spend(self, worker, units, **fields):
        outcomes = [{"unit": unit, "metric": "revenue", "value": 3, **fields} for unit in units]
        assert worker.request("/v1/outcomes", outcomes)[0] == 202
        self.spent.update(dict.fromkeys(units, 3))

    def new_units(self, count):
        return [f"unit-{next(self._numbers)}" for _ in range(count)]

    @contextmanager
    def traffic(self, worker):
        """A backup may or may not have it, so its outcomes have ids and are sent again."""
        stopping = threading.Event()

        def send():
            while not stopping.wait(0.03):
                self.in_doubt += (units := self.new_units(5))
                self.serve(worker, units, id="once")

        with ThreadPoolExecutor(1) as pool:
            sending = pool.submit(send)
            try:
                yield
            finally:
                stopping.set()
            sending.result()

    def check(self, worker):
        """Known units keep their arms, their windows are still open, and short windows close."""
        doubted, self.in_doubt = self.in_doubt, []
        for unit in doubted:
            del self.arms[unit], self.spent[unit]
        known = list(self.arms)
        for some in (known[start : start + 400] for start in range(0, len(known), 400)):
            again = [(each["reason"], each["arm"]) for each in self.visit(worker, some)]
            assert again == [("sticky", self.arms[unit]) for unit in some]
        for start in range(0, len(doubted), 400):
            self.serve(worker, doubted[start : start + 400], id="once")
        self.serve(worker, self.new_units(100))
        self.spend(worker, list(self.arms)[:50])
        eventually(
            lambda: revenue(worker) == self.spent.total(), what=lambda: (revenue(worker), worker.log())
        )
        worker.wait_status("quick", units=len(self.arms), closed=len(self.arms))


def test_a_deployment_moves_under_traffic_in_all_four_directions(kafka, config, orders, tmp_path):
    folders = [["--data-dir", tmp_path / name] for name in ("first", "second", "last")]
    clusters = [["--broker", kafka.address, "--topic-prefix", new_prefix()] for _ in range(2)]
    targets, books = [*folders[:2], *clusters, folders[2]], Books()
    flags = [config, ("--retention", "4s"), ("--retention", "6s"), config]
    for number, (target, next_target) in enumerate(itertools.pairwise(targets)):
        with Worker(*target, *flags[number]) as worker:
            if target in clusters:
                produce(kafka, orders, ({"buyer": "unit-0", "total": 7}, None))
                books.spent["unit-0"] += 7
            books.check(worker)
            if "--retention" in flags[number]:
                eventually(lambda: "cut the logs" in worker.log(), what=worker.log)
            with books.traffic(worker):
                succeed("backup", *target, "--out", tmp_path / f"{number}.backup")
        assert books.in_doubt
        assert bool(replayed(target).savepoint) == bool(number)
        succeed("restore", tmp_path / f"{number}.backup", *next_target)
    with Worker(*targets[-1]) as worker:
        books.check(worker)
    with running(tmp_path / "last") as pipeline:
        pipeline.advance(wall_ms() + DAY_MS)
        row = pipeline.table.experiments["shop"]
    for index, arm in enumerate(row.config.arms):
        units = [unit for unit, its_arm in books.arms.items() if its_arm == arm]
        assert (row.closed[index], row.total(0, index)) == (len(units), sum(map(books.spent.get, units)))


def test_inputs_go_on_from_the_backup_in_the_same_topics_and_in_a_mirror(kafka, config, orders, tmp_path):
    old, same, mirrored, books = new_prefix(), new_prefix(), new_prefix(), Books()

    def on(prefix):
        return "--broker", kafka.address, "--topic-prefix", prefix

    def spending(value):
        return {"unit": "ann", "metric": "revenue", "value": value}

    with Worker(*on(old), *config) as worker:
        books.visit(worker, ["ann"])
        before = [(spending(1), wall_ms()), ("nonsense", wall_ms())]
        produce(kafka, f"{old}.outcomes", *before)
        produce(kafka, orders, ({"buyer": "ann", "total": 2}, None))
        eventually(lambda: revenue(worker) == 3)
    with Target(kafka.address, topic_prefix=old).open() as deployment:
        contents = back_up(deployment, tmp_path / "backup")
        unread = deployment.read_until_ms({}, 0)
        assert unread < deployment.read_until_ms(contents.input_offsets, 0) <= contents.read_until_ms
    after = spending(10), wall_ms()
    produce(kafka, f"{old}.outcomes", after)
    produce(kafka, orders, ({"buyer": "ann", "total": 20}, None))
    create(kafka, f"{mirrored}.outcomes")
    produce(kafka, f"{mirrored}.outcomes", *before, after)

    shared = "--outcomes-topic", f"{old}.outcomes", "--decisions-topic", f"{old}.decisions"
    for target in ((*on(same), *shared), on(mirrored)):
        restore_to(tmp_path / "backup", Target(**fields_of(target)))
        with Worker(*target) as worker:
            assert books.visit(worker, ["ann"])[0]["reason"] == "sticky"
            books.visit(worker, ["bob"])
            worker.wait_status("quick", closed=2)  # so every input is read to its end
            eventually(lambda: revenue(worker) >= 33)
            assert revenue(worker) == 33
        assert stored_bytes(target)[f"{target[3]}.dead-letters"] == b""
    assert replayed((*on(same), *shared)).counts.decisions.matched == 4
    with pytest.raises(ArmstreamError, match=f"this deployment has --outcomes-topic {old}.outcomes"):
        Target(kafka.address, topic_prefix=same).open()


def test_the_time_until_a_restore_costs_no_unit_its_window(target, tmp_path):
    rig = Rig(design(window="1h"))  # whose clock is far behind
    rig.expose("ann")
    rig.advance(at=1_000)
    back_up(EmbeddedDeployment(rig.store), tmp_path / "backup")
    restore_to(tmp_path / "backup", Target(**fields_of(target)))
    with Worker(*target) as worker:
        Books().spend(worker, ["ann"])
        eventually(lambda: revenue(worker) == 3, what=lambda: worker.status("shop"))
        assert worker.status("shop")["closed"] == 0


def restore_to(path, target, **options):
    with reading(path) as backup, closing(target.destination(None)) as destination:
        restore(backup, destination, wall_ms(), **options)


def test_an_interrupted_restore_keeps_workers_out_until_it_is_run_again(kafka, tmp_path, monkeypatch):
    shop, target = tmp_path / "shop", Target(kafka.address, topic_prefix=new_prefix())
    run_shop(shop)
    for name in ("backup", "other"):
        back_up_folder(shop, tmp_path / name)
    write = KafkaDeployment.write

    def write_all_but_the_checkpoint(self, partition, messages):
        if partition[0].endswith(".policies"):
            write(self, partition, messages[:-1])
            raise KeyboardInterrupt
        write(self, partition, messages)

    with monkeypatch.context() as patched:
        patched.setattr(KafkaDeployment, "write", write_all_but_the_checkpoint)
        for options in ({"progress": interrupt}, {}):
            with pytest.raises(KeyboardInterrupt):
                restore_to(tmp_path / "backup", target, **options)
            with pytest.raises(ArmstreamError, match="has not finished"):
                target.open(create=True)
    with pytest.raises(ArmstreamError, match="part of another backup"):
        restore_to(tmp_path / "other", target)
    restore_to(tmp_path / "backup", target)
    with pytest.raises(ArmstreamError, match="hold a deployment"):
        restore_to(tmp_path / "backup", target)
    with target.open() as deployment:
        back_up(deployment, tmp_path / "again")
    assert future_of(restore_folder(tmp_path / "again", tmp_path / "new")) == future_of(shop)


def test_nothing_is_written_while_a_sources_topic_is_missing(kafka, tmp_path):
    prefix = new_prefix()
    (tmp_path / "experiments.toml").write_text(CONFIG % f"{prefix}-orders")
    succeed("experiment", "apply", tmp_path / "experiments.toml", "--data-dir", tmp_path / "data")
    back_up_folder(tmp_path / "data", tmp_path / "backup")
    with pytest.raises(ArmstreamError, match=f"topic {prefix}-orders does not exist"):
        restore_to(tmp_path / "backup", Target(kafka.address, topic_prefix=prefix))
    with closing(KafkaAdminClient(bootstrap_servers=kafka.address)) as admin:
        assert not [topic for topic in admin.list_topics() if topic.startswith(prefix)]
