"""Sources on a real broker."""

import json
import time
from contextlib import closing, contextmanager

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from tools.kafka import segment
from tools.kafka.local import LocalKafka
from tools.kafka.verifier import read_all
from tools.support.workers import Worker, armstream, eventually, new_prefix

EXPERIMENT = """
[experiments.shop]
arms = ["a", "b"]
metrics = [{ name = "spend", kind = "sum", range = [0, 100] }, { name = "tip", kind = "sum", range = [0, 9] }]
window = "2s"
grace = "%s"
"""
SOURCE = """
[sources.web]
topic = "%s"
start = "%s"
exposures = [{ where = { event = "seen" }, unit = "user", experiment = "test" }]

[[sources.web.outcomes]]
where = { event = "paid" }
unit = "user"
metric = "spend"
value = "order.total"
"""
TIP_RULE = '[[sources.web.outcomes]]\nwhere = { event = "paid" }\nunit = "user"\nmetric = "tip"\n'


class Team:
    """A topic that was there before armstream."""

    def __init__(self, kafka, folder, admin, producer):
        self.broker, self.prefix, self.topic = kafka.address, new_prefix(), new_prefix()
        self.admin, self.producer, self._file = admin, producer, folder / "experiments.toml"
        self.target = "--broker", self.broker, "--topic-prefix", self.prefix
        admin.create_topics({self.topic: {"num_partitions": 4}}, wait_for_metadata=True)

    def file(self, text):
        self._file.write_text(text)
        return self._file

    def command(self, *words):
        return armstream(*words, *self.target)

    def apply(self, text):
        applied = self.command("experiment", "apply", self.file(text))
        assert (applied.returncode, applied.stderr) == (0, "")

    def send(self, records, **how):
        for record in records:
            self.producer.send(
                self.topic, json.dumps(record).encode() if isinstance(record, dict) else record, **how
            )
        self.producer.flush()

    def visit(self, users, **how):
        for user in users:
            paid = {"event": "paid", "user": user, "order": {"total": 2}}
            self.send(
                [{"event": "seen", "user": user, "test": "shop"}, {"event": "scrolled", "mail": "x@y"}, paid],
                **how,
            )


@pytest.fixture
def team(kafka, tmp_path):
    with team_on(kafka, tmp_path) as team:
        yield team


@contextmanager
def team_on(kafka, tmp_path):
    with (
        KafkaAdminClient(bootstrap_servers=kafka.address) as admin,
        closing(KafkaProducer(bootstrap_servers=kafka.address, metadata_max_age_ms=500)) as producer,
    ):
        yield Team(kafka, tmp_path, admin, producer)


def total(status, metric):
    return sum(arm["totals"][metric] for arm in status["arms"])


def test_two_workers_run_an_experiment_from_segments_calls(kafka, tmp_path):
    segment.run(kafka.address, 100_000, tmp_path, grace_s=8)


def test_a_source_is_added_changed_and_removed_while_two_workers_run(team):
    team.visit(["before"])
    arguments = *team.target, "--shards", 2, "--config", team.file(EXPERIMENT % "1s")
    with Worker(*arguments) as first, Worker(*arguments) as second:
        team.apply(SOURCE % (team.topic, "latest"))
        team.visit(range(20))
        assert total(second.wait_status("shop", closed=20), "spend") == 40
        eventually(lambda: all(team.topic in worker.request("/metrics")[1] for worker in (first, second)))

        team.admin.create_partitions({team.topic: 7})
        team.apply(SOURCE % (team.topic, "latest") + TIP_RULE)
        time.sleep(2)  # the documented bound
        team.visit(range(20, 50), partition=6)
        status = first.wait_status("shop", closed=50)
        assert (total(status, "spend"), total(status, "tip")) == (100, 30)

        assert team.command("sources", "remove", "web").stdout == "There are no sources.\n"
        team.visit(["after"])
        eventually(lambda: first.request("/v1/assign", {"experiment": "shop", "unit": "last"})[0] == 200)
        assert first.wait_status("shop", closed=51)["units"] == 51
    assert team.command("replay").returncode == 0
    for topic in (name for name in team.admin.list_topics() if name.startswith(team.prefix)):
        assert not any(b"x@y" in (record.value or b"") for record in read_all(team.broker, topic)), topic


def test_days_of_history_count_from_the_earliest_record_and_a_restart_repeats_nothing(team):
    for day in (6, 3, 1):
        team.visit(range(10 * day, 10 * day + 10), timestamp_ms=int(time.time() - day * 86_400) * 1000)
    arguments = *team.target, "--config", team.file(EXPERIMENT % "1s" + SOURCE % (team.topic, "earliest"))
    with Worker(*arguments) as worker:
        assert total(worker.wait_status("shop", closed=30), "spend") == 60
    team.visit(["while it was down"])
    with Worker(*arguments) as worker:
        assert total(worker.wait_status("shop", closed=31), "spend") == 62
    assert len(read_all(team.broker, f"{team.prefix}.decisions")) == 31


def test_a_record_that_lacks_a_field_is_a_dead_letter_that_can_be_corrected(team, tmp_path):
    text = (EXPERIMENT % "15s").replace('"2s"', '"5s"') + SOURCE % (team.topic, "latest") + TIP_RULE
    with Worker(*team.target, "--shards", 1, "--config", team.file(text)) as worker:
        lacking = {"event": "paid", "user": "u", "order": {"sum": 7}}
        team.send([{"event": "seen", "user": "u", "test": "shop"}, lacking, None], key=b"u")
        (letter,) = eventually(lambda: read_all(team.broker, f"{team.prefix}.dead-letters"))
        headers = {name: value.decode() for name, value in letter.headers}
        assert (json.loads(letter.value), headers["armstream.source"]) == (lacking, "web")
        assert (
            headers["armstream.error"]
            == "order.total: this field is missing (outcomes rule 1 of source 'web')"
        )
        corrected = tmp_path / "corrected.jsonl"
        corrected.write_text(team.command("dead-letters").stdout.replace('"sum"', '"total"') * 2)
        assert team.command("dead-letters", "--resend", corrected).returncode == 0
        status = worker.wait_status("shop", closed=1)
    assert (total(status, "spend"), total(status, "tip")) == (7, 1)
    assert len(read_all(team.broker, team.topic)) == 3, "nothing is written to the team's topic"


def test_a_deleted_topic_holds_windows_open_but_not_decisions_until_it_is_back(kafka, tmp_path):
    """On a broker that makes up topics, as Kafka does by default. `kafka` only skips without Java."""

    def assigns(worker, unit):
        return worker.request("/v1/assign", {"experiment": "shop", "unit": unit})[0] == 200

    with LocalKafka(properties={"auto.create.topics.enable": "true"}) as own, team_on(own, tmp_path) as team:
        arguments = (
            *team.target,
            "--shards",
            2,
            "--config",
            team.file(EXPERIMENT % "1s" + SOURCE % (team.topic, "latest")),
        )
        with Worker(*arguments) as first, Worker(*arguments) as second:
            team.visit(range(20))
            first.wait_status("shop", closed=20)
            team.producer.close()  # or it would have the topic made anew
            team.admin.delete_topics([team.topic])
            eventually(lambda: f"topic {team.topic} cannot be seen" in first.log(), what=first.log)
            eventually(lambda: assigns(first, "a") and assigns(second, "b"))
            assert second.stop() == 0
            with Worker(*arguments) as third:
                eventually(lambda: assigns(third, "c"))
                time.sleep(6)  # longer than a window, and than the age of anyone's metadata
                assert (first.status("shop")["closed"], team.topic in team.admin.list_topics()) == (20, False)
                team.admin.create_topics({team.topic: {"num_partitions": 1}}, wait_for_metadata=True)
                third.wait_status("shop", closed=23)
                team.admin.delete_topics([team.topic])
                eventually(lambda: assigns(third, "d"))
                assert team.command("sources", "remove", "web").returncode == 0
                third.wait_status("shop", closed=24)


@pytest.mark.parametrize(
    ("topic", "complaint"),
    [("{prefix}-typo", "does not exist"), ("{prefix}.outcomes", "is one of this deployment's own")],
)
def test_a_topic_that_cannot_be_a_source_is_refused(team, topic, complaint):
    text = EXPERIMENT % "1s" + SOURCE % (topic.format(prefix=team.prefix), "latest")
    refused = team.command("experiment", "apply", team.file(text))
    assert (refused.returncode, complaint in refused.stderr) == (2, True), refused.stderr
