"""The notifier and its webhook, against receivers that behave badly."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager

import pytest
import trustme
from msgspec import convert
from msgspec.structs import replace
from standardwebhooks import Webhook as Oracle
from standardwebhooks.webhooks import WebhookVerificationError

from stream_app.cli.notifying import Notifying
from stream_app.engine.log.records import Delete
from stream_app.errors import ArmstreamError
from stream_app.model.notification import Notification
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.embedded.notifying import FolderLedger
from stream_app.runtime.notify import courier, notifier
from stream_app.runtime.notify.courier import Courier, DeliveryError
from stream_app.runtime.notify.webhook import Webhook, posting_to
from stream_app.service.health import Health
from stream_app.service.schemas import EXAMPLES
from tools.support.receiver import PATH, SECRET, Receiver
from tools.support.rig import T0, WINDOW, Rig, design


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(courier, "FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(courier, "LONGEST_PAUSE_S", 0.01)
    monkeypatch.setattr(notifier, "POLL_S", 0.01)
    monkeypatch.setattr(notifier, "FIRST_RESTART_PAUSE_S", 0.01)


@pytest.fixture
def receiver():
    with Receiver() as started:
        yield started


def notification(id_, experiment="shop", age_ms=0):
    example = convert(EXAMPLES[Notification][0], Notification)
    return replace(example, id=id_, experiment=experiment, ts=wall_ms() - age_ms)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def running(job):
    task = asyncio.create_task(job)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def deliver(receiver, notifications):
    """Until each is delivered or given up. Returns the counts of the metric."""
    health, done = Health(), []

    async def main():
        async with posting_to(Webhook.parse(receiver.url, SECRET)) as sink:
            sender = Courier(sink, health, lambda _, each: done.append(each))
            for each in notifications:
                sender.add(each)
            async with running(sender.run()):
                await until(lambda: len(done) == len(notifications))

    asyncio.run(main())
    return {
        fate: health.registry.get_sample_value(
            "armstream_notifications_total", {"sink": "webhook", "fate": fate}
        )
        for fate in ("delivered", "failed", "given_up")
    }


def failure_of(url):
    async def main():
        async with posting_to(Webhook.parse(url, SECRET)) as sink:
            await sink.send(notification("a"))

    with pytest.raises(DeliveryError) as raised:
        asyncio.run(main())
    return raised.value


def test_the_standard_library_of_receivers_accepts_the_signature(receiver):
    deliver(receiver, [notification("a", "Zoë")])
    (post,) = receiver.posts
    assert Oracle(SECRET).verify(post.body, post.headers)["id"] == post.headers["webhook-id"] == "a"
    with pytest.raises(WebhookVerificationError):
        Oracle(SECRET).verify(post.body.replace(b"racing", b"ship"), post.headers)


def test_failures_are_retried_in_order_while_other_experiments_go_on(receiver):
    def answer(record):
        is_held = len(receiver.posts) < 2 * courier.MOST_REFUSALS or not receiver.accepted()
        return 503 if record["id"] == "a" and is_held else 204

    receiver.answer = answer
    counts = deliver(receiver, [notification("a"), notification("b"), notification("c", "other")])
    assert [each["id"] for each in receiver.accepted()] == ["c", "a", "b"]
    assert counts == {"delivered": 3, "failed": len(receiver.posts) - 3, "given_up": 0}


@pytest.mark.parametrize("status", [307, 400, 410])
def test_a_refusal_is_given_up_and_a_redirect_is_not_followed(receiver, caplog, status):
    receiver.answer = lambda record: status if record["id"] == "a" else 204
    receiver.answer_headers = {"location": f"{receiver.url}/elsewhere"}
    counts = deliver(receiver, [notification("a"), notification("b")])
    assert counts == {"delivered": 1, "failed": courier.MOST_REFUSALS, "given_up": 1}
    assert {post.path for post in receiver.posts} == {PATH}
    assert f"notification a of experiment 'shop' to the webhook: it answered {status}" in caplog.text
    assert PATH not in caplog.text


def test_a_hanging_receiver_is_timed_out_and_after_a_day_given_up(receiver, caplog, monkeypatch):
    monkeypatch.setattr(courier, "TIMEOUT_S", 0.1)
    receiver.answer = "hang"
    counts = deliver(receiver, [notification("a", age_ms=courier.GIVE_UP_AFTER_MS)])
    assert counts == {"delivered": 0, "failed": 1, "given_up": 1}
    assert "no answer in 0.1 s" in caplog.text


def test_an_endless_answer_is_not_read(receiver):
    receiver.answer = "endless"
    assert deliver(receiver, [notification("a")])["delivered"] == 1
    assert receiver.endless_bytes < 64 * 2**20


def test_a_backlog_is_bounded_and_keeps_the_newest(receiver, monkeypatch):
    monkeypatch.setattr(courier, "MOST_WAITING", 3)
    assert deliver(receiver, [notification(id_) for id_ in "abcdef"])["given_up"] == 3
    assert [each["id"] for each in receiver.accepted()] == ["a", "e", "f"]


def test_a_failure_has_its_cause_and_not_the_address():
    with Receiver("garbage") as receiver:
        assert str(failure_of(receiver.url)) == "its answer is not HTTP"
        receiver.answer = "close"
        assert str(failure_of(receiver.url)) == "it closed the connection without an answer"
        receiver.answer, receiver.answer_headers = 429, {"retry-after": "120"}
        busy = failure_of(receiver.url)
        assert (str(busy), busy.is_refusal, busy.retry_after_s) == ("it answered 429", False, 120)
    assert str(failure_of(receiver.url)) == "Connection refused"
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with Receiver(tls=tls) as receiver:
        assert "its certificate is not trusted" in str(failure_of(receiver.url))


@pytest.mark.parametrize(
    ("url", "secret", "complaint"),
    [
        ("https://hidden.example/hidden", None, "needs a secret"),
        (None, SECRET, "needs --webhook"),
        ("hidden.example/hidden", SECRET, "is one URL"),
        ("https://hidden.example:hidden/", SECRET, "is one URL"),
        ("https://[hidden/", SECRET, "is one URL"),
        ("https://hidden.example/", "whsec_hidden==", "24 bytes or more"),
        ("https://hidden.example/", "hidden, and not in base64: é" * 3, "24 bytes or more"),
    ],
)
def test_bad_options_are_refused_without_being_quoted(url, secret, complaint):
    with pytest.raises(ArmstreamError, match=complaint) as raised:
        Notifying(url, secret).read()
    assert "hidden" not in str(raised.value) + repr(Notifying(url, secret))


def test_the_secret_may_be_in_a_file(tmp_path):
    url, file = "https://hidden.example/", tmp_path / "secret"
    with pytest.raises(ArmstreamError, match="No such file"):
        Notifying(url, None, file).read()
    file.write_text(f"{SECRET}\n")
    assert Notifying(url, None, file).read() == Notifying(url, SECRET).read()
    with pytest.raises(ArmstreamError, match="not both"):
        Notifying(url, SECRET, file).read()


def notifying(rig, receiver, ledger=None):
    opening, webhook = (ledger or FolderLedger(rig.store)).opening, Webhook.parse(receiver.url, SECRET)
    return running(notifier.keep_notifying(opening, webhook, lambda: rig.pipeline.table, Health()))


def entries(rig):
    return {name: json.loads(data) for name, data in rig.store.ledger_entries().items()}


def start_racing(rig):
    rig.expose_all(range(10))
    rig.advance(2 * WINDOW)


def test_a_deleted_experiment_has_its_last_news_delivered_and_is_then_forgotten(receiver):
    rig, receiver.answer = Rig(), 503

    async def main():
        async with notifying(rig, receiver):
            await until(lambda: entries(rig))
            start_racing(rig)
            await until(lambda: receiver.posts)
        rig.change("stopped", at=2 * WINDOW)
        rig.pipeline.execute(Delete(T0 + 2 * WINDOW, "shop"))
        receiver.answer = 204
        async with notifying(rig, receiver):
            await until(lambda: not entries(rig))

    asyncio.run(main())
    assert receiver.accepted() == [receiver.posts[0].record]


def test_nothing_is_sent_before_it_is_stored_and_nothing_is_lost_by_a_failed_save(receiver, caplog):
    rig = Rig()

    class Failing(FolderLedger):
        failures = 0

        async def save(self, entries):
            if self.failures:
                self.failures -= 1
                assert not receiver.posts
                raise ArmstreamError("the disk is full")
            await super().save(entries)

    async def main():
        async with notifying(rig, receiver, ledger := Failing(rig.store)):
            await until(lambda: entries(rig))
            ledger.failures = 3
            start_racing(rig)
            await until(lambda: receiver.posts and not entries(rig)["shop"]["outbox"])

    asyncio.run(main())
    assert [each["verdict"]["kind"] for each in receiver.accepted()] == ["racing"]
    assert caplog.text.count("will start again: the disk is full") == 3


def test_a_damaged_entry_is_begun_again_and_a_newer_one_is_left_alone(receiver, caplog):
    rig = Rig(design(), design("old"))
    rig.change("stopped")

    async def main():
        assert entries(rig) == {}
        rig.store.put_ledger_entry("old", b'{"version": 2}')
        async with notifying(rig, receiver):
            await until(lambda: "has format version 2" in caplog.text)
            assert entries(rig) == {"old": {"version": 2}}
            rig.store.put_ledger_entry("old", b"[]")
            await until(lambda: entries(rig)["old"])

    asyncio.run(main())
    assert "entry for 'old' is damaged" in caplog.text
    assert list(entries(rig)) == ["old"], "one that had ended is not followed"
