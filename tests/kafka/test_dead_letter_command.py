import json
import time
from contextlib import closing

import pytest
from kafka import KafkaConsumer, KafkaProducer

from stream_app.client.kafka import DecisionReader
from stream_app.errors import ArmstreamError
from stream_app.model.definitions import parse_definitions
from stream_app.runtime.kafka.resending import corrected_events
from stream_app.runtime.kafka.settings import Topics
from tools.support.rig import Rig
from tools.support.workers import Worker, armstream, eventually, new_prefix

NOW_MS = 1767225600000
CONFIG = """
[experiments.checkout]
arms = ["control", "green"]
metrics = [{ name = "revenue", kind = "sum", range = [0, 100] }]
window = "1h"
"""
BAD = [
    ("exposures", b'{\n"experiment": "chekout", "unit": 12345678901234567890123, "page": "\xc3\xa9"}'),
    ("outcomes", b'\0\0\0\0\7{"unit": 1, "metric": "revenue", "value": "19,9"}'),
    ("outcomes", b'{"unit": 2, "metric": "revenue",}'),
    ("outcomes", b'{"unit": "\xff", "metric": "revenue"}'),
    ("outcomes", None),
]


def records_of(kafka, topic, count):
    records = []
    consumer = KafkaConsumer(topic, bootstrap_servers=kafka.address, auto_offset_reset="earliest")
    with closing(consumer):
        while len(records) < count:
            [polled] = eventually(lambda: consumer.poll(100)).values()
            records += polled
    return records


def test_letters_are_listed_corrected_and_sent_again(kafka, tmp_path):
    prefix = new_prefix()
    (tmp_path / "experiments.toml").write_text(CONFIG)
    target = "--broker", kafka.address, "--topic-prefix", prefix
    with (
        Worker(*target, "--shards", 1, "--config", tmp_path / "experiments.toml"),
        closing(KafkaProducer(bootstrap_servers=kafka.address)) as producer,
    ):
        stamps = [producer.send(f"{prefix}.{role}", value, b"key").get().timestamp for role, value in BAD]
        first = records_of(kafka, f"{prefix}.dead-letters", len(BAD))[0]
        producer.send(first.topic, first.value, headers=first.headers).get()  # as after a worker's restart

        listing = armstream("dead-letters", *target).stdout
        letters = [json.loads(line) for line in listing.splitlines()]
        assert [letter["event"] for letter in letters] == [
            {"experiment": "chekout", "unit": 12345678901234567890123, "page": "é"},
            {"unit": 1, "metric": "revenue", "value": "19,9"},
            '{"unit": 2, "metric": "revenue",}',
            '{"unit": "\\xff", "metric": "revenue"}',
            "",
        ]
        assert letters[0]["error"] == "experiment: there is no experiment 'chekout'"
        later = json.loads(armstream("dead-letters", *target, "--from-offset", 3, "--json").stdout)
        assert later[:2] == letters[3:]

        corrected = listing.replace('"chekout"', '"checkout"').replace('"19,9"', "19.9").replace(",}", "}")
        refused = armstream("dead-letters", *target, "--resend", "-", input=corrected)
        assert refused.returncode == 2
        assert [line[:7] for line in refused.stderr.splitlines()[1:]] == ["line 4:", "line 5:"]
        (tmp_path / "fixed").write_text("\r\n".join(corrected.splitlines()[:3]), "utf-8-sig")
        result = armstream("dead-letters", *target, "--resend", tmp_path / "fixed", "--dry-run")
        assert result.stdout == "Checked 3 and sent 0.\n"
        before_ms = time.time() * 1000
        result = armstream("dead-letters", *target, "--resend", tmp_path / "fixed", "--json")
        assert json.loads(result.stdout) == {"checked": 3, "sent": 3}

        with DecisionReader(kafka.address, topic_prefix=prefix) as reader:
            [decision] = eventually(reader.poll)
    assert (decision.unit, decision.ts) == ("12345678901234567890123", stamps[0])
    resent = records_of(kafka, f"{prefix}.outcomes", 6)[4:]
    assert all(record.timestamp > before_ms for record in resent), "nothing was sent before"
    events = [json.loads(record.value) for record in resent]
    assert [(each["unit"], each.get("value"), each["ts"]) for each in events] == [
        (1, 19.9, stamps[1]),
        (2, None, stamps[2]),
    ]


def corrected(role, event, offset=0, **changes):
    source = {"topic": f"armstream.{role}", "partition": 0, "offset": offset, "timestamp": NOW_MS - 1000}
    letter = {"version": 1, "offset": 0, "reason": "invalid", "error": "", "event": event, "source": source}
    table = Rig(*parse_definitions(CONFIG).experiments).pipeline.table
    [(_, sent)] = corrected_events([json.dumps(letter | changes).encode()], Topics.named(), table, NOW_MS)
    return json.loads(sent)


def test_an_event_keeps_its_own_time_id_and_unknown_fields():
    event = {"unit": 1, "metric": "revenue", "id": 0, "ts": "2025-01-01T00:00:00Z", "cart": [1, {"a": 2}]}
    assert corrected("outcomes", event) == event


@pytest.mark.parametrize("absent", [{}, {"id": None, "ts": None}, {"id": ""}, {"id": "undefined"}])
def test_an_outcome_gets_its_first_time_and_the_same_id_on_every_sending(absent):
    event = {"unit": 1, "metric": "revenue"} | absent
    once, twice, neighbour = (corrected("outcomes", event, offset) for offset in (0, 0, 1))
    assert once["ts"] == NOW_MS - 1000
    assert once["id"] == twice["id"] != neighbour["id"]


@pytest.mark.parametrize(
    ("role", "event", "changes", "cause"),
    [
        ("exposures", {"experiment": "absent", "unit": 1}, {}, "no experiment 'absent'"),
        ("exposures", {"experiment": "checkout", "unit": 1, "ts": NOW_MS - 3_600_000}, {}, "window is over"),
        ("outcomes", {"unit": 1, "metric": "m", "ts": "2026-01-01"}, {}, "not a date with a time"),
        ("outcomes", {"unit": 1, "metric": "m", "timestamp": NOW_MS}, {}, "'timestamp' is not read"),
        ("outcomes", [], {}, "not a JSON object"),
        ("outcomes", {"unit": 1, "metric": "m"}, {"version": 2}, "version"),
        ("shards", {"unit": 1, "metric": "m"}, {}, "not an input of this deployment"),
    ],
)
def test_a_line_that_cannot_be_sent_is_named(role, event, changes, cause):
    with pytest.raises(ArmstreamError, match=f"line 1: .*{cause}"):
        corrected(role, event, **changes)


def test_the_embedded_runtime_says_that_it_has_none(tmp_path):
    result = armstream("dead-letters", "--data-dir", tmp_path)
    assert (result.returncode, "only Kafka has dead letters" in result.stderr) == (2, True)
