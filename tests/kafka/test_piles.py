"""The warning that dead letters are piling up."""

import json
from contextlib import closing

import pytest
from kafka import KafkaProducer

from stream_app.cli.options import Target
from stream_app.engine.writes import DeadLetter
from stream_app.model.events import Problem
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.kafka import piles
from stream_app.runtime.kafka.dead_letters import letter_for
from stream_app.runtime.kafka.wire.records import KafkaRecord, pack_headers
from tools.support.workers import Worker, armstream, eventually, new_prefix

CONFIG = '[experiments.shop]\narms = ["a", "b"]\nmetrics = [{ name = "purchase" }]\nwindow = "1h"\n'
EMAIL = "someone@example.com"
SEGMENT = {
    "type": "identify",
    "anonymousId": "a-1",
    "userId": "u-9",
    "messageId": "m3",
    "timestamp": "2027-01-02T10:01:00.000Z",
    "traits": {"email": EMAIL},
}
NO_UNIT = Problem(0, "invalid", "unit", "this field is required")


def test_a_segment_topic_taken_for_outcomes_is_warned_of_everywhere(kafka, tmp_path):
    prefix, config, page = new_prefix(), tmp_path / "experiments.toml", tmp_path / "page.html"
    config.write_text(CONFIG)
    target = "--broker", kafka.address, "--topic-prefix", prefix
    renamed = *target, "--outcomes-topic", f"{prefix}.track", "--dead-letters-topic", f"{prefix}.refused"
    words = f"piling up: 30 records of topic {prefix}.track were refused"
    with (
        Worker(*renamed, "--shards", 1) as first,
        closing(KafkaProducer(bootstrap_servers=kafka.address)) as producer,
    ):
        for _ in range(30):
            producer.send(f"{prefix}.track", json.dumps(SEGMENT).encode())
        eventually(lambda: words in first.request("/")[1])
        series = f'armstream_piled_dead_letters{{cause="they lack the field unit",topic="{prefix}.track"}} 30'
        assert series in first.request("/metrics")[1]
        assert words in armstream("status", *target).stdout

    with Worker(*renamed, "--config", config) as second:
        (warning,) = eventually(lambda: second.status("shop")["warnings"])
        assert (warning["code"], warning["holds_back"]) == ("dead_letters", False)
        for part in (words, "they lack the field unit", "armstream dead-letters", "with a source"):
            assert part in warning["text"]
        assert json.loads(armstream("status", "shop", *target, "--json").stdout)["warnings"] == [warning]
        assert 'armstream_warning{code="dead_letters",experiment="shop"} 1' in second.request("/metrics")[1]
        armstream("report", "shop", *target, "--out", page)
        for shown in (second.request("/")[1], page.read_text(), armstream("status", *target).stdout):
            assert words in " ".join(shown.split())
            assert EMAIL not in shown


@pytest.fixture
def deployment(kafka):
    with Target(kafka.address, topic_prefix=new_prefix()).open(create=True, shards=1) as opened:
        yield opened


def refuse(deployment, count, problem=NO_UNIT, *, after=0, source=None, copies=1, value=b"{}"):
    """As route would, of `count` outcomes that follow `after` good ones."""
    topics, record = deployment.settings.topics, KafkaRecord(0, wall_ms(), None, value, pack_headers([]))
    partition = topics.outcomes, 0
    deployment.write(partition, [(None, b"{}", [])] * (after + count))
    offsets = deployment.admin.offset_ranges([partition])[partition][-count:]
    letters = [letter_for(DeadLetter(partition, at, problem, source), record, 2**23) for at in offsets]
    deployment.write((topics.dead_letters, 0), letters * copies)


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (4, {"copies": 2}, []),
        (5, {"copies": 2}, [(5, False)]),
        (20, {"after": 2_000}, []),
        (60, {"after": 2_000}, [(60, False)]),
        (100, {"after": 20_000, "source": "web"}, [(100, False)]),
        (1_200, {"after": 70_000}, [(1_200, True)]),
        (20, {"value": bytes(3_000_000)}, [(20, True)]),
    ],
)
def test_strays_are_no_pile(deployment, count, options, expected):
    refuse(deployment, count, **options)
    assert [(pile.letters, pile.is_estimate) for pile in deployment.piles()] == expected


def test_it_clears_once_they_have_stopped_and_a_later_stray_does_not_bring_it_back(deployment, monkeypatch):
    refuse(deployment, 50)
    (pile,) = deployment.piles()
    monkeypatch.setattr(piles, "wall_ms", lambda: pile.latest_ms + 29 * 60_000)
    assert deployment.piles() == [pile]
    monkeypatch.setattr(piles, "wall_ms", lambda: pile.latest_ms + 30 * 60_000 + 1)
    assert deployment.piles() == []
    refuse(deployment, 1)
    assert deployment.piles() == []


@pytest.mark.parametrize(
    ("problem", "source", "cause", "needs_source"),
    [
        (("invalid", "value", f"{EMAIL!r} is no number"), None, "their field value is not valid", False),
        (("invalid", "someone", "is not known"), None, "they do not have the fields of an event", True),
        (("unknown_experiment", "experiment", f"there is no {EMAIL!r}"), None, "does not exist", False),
        (("malformed", None, f"not valid JSON: {EMAIL}"), None, "they cannot be decoded", True),
        (("invalid", "a.b or c", "this field is missing"), "web", "they lack the field a.b or c", False),
    ],
)
def test_the_commonest_cause_is_given_without_quoting_a_record(
    deployment, problem, source, cause, needs_source
):
    refuse(deployment, 6, Problem(0, *problem), source=source)
    refuse(deployment, 2, Problem(0, "oversized", None, "too large"), source=source)
    deployment.write((deployment.settings.topics.dead_letters, 0), [(None, b"not a letter", [])])
    (pile,) = deployment.piles()
    text = pile.warning().text
    assert (pile.letters, cause in text, "someone" in text) == (8, True, False)
    assert ("with a source" in text, "(source web)" in text) == (needs_source, bool(source))
