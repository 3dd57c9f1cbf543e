"""Backlogs on Kafka in which every event has an unusual form, beside the same in the usual forms.

One worker drains them in turn. Rates are of events a CPU-second, and the usual one is taken twice.
"""

import codecs
import itertools
import json
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

from tools.benchmarks import draining, recount, sources
from tools.benchmarks.backlog import PARTITIONS, Backlog, Shape, create_topics, load, pack_batch
from tools.benchmarks.contestants import CONTESTANTS, PREFIX, Arena
from tools.benchmarks.figures import run_chosen
from tools.benchmarks.meter import Meter
from tools.kafka import segment
from tools.kafka.local import LocalKafka
from tools.support.workers import Worker, eventually

EVENTS = 600_000
SOURCE_RECORDS = 100_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
TIME_OF_FORM = {
    "seconds": lambda at: at.timestamp(),
    "postgres": lambda at: f"{at:%F %T.%f}+00",
    "go": lambda at: f"{at:%F %T.%f}000 +0000 UTC",
    "http_date": lambda at: format_datetime(at, usegmt=True),
}
# Those with a time of their own also have amounts as text. "marked" has a byte-order mark and a newline.
FORMS = ["usual", "rare", "marked", *TIME_OF_FORM, "usual_again"]
RARE_EVERY = 2_000


def rewriter(form):
    """A function from an event or a Segment call in the usual forms to the same in this one."""
    numbers = itertools.count()

    def rewrite(record):
        if form == "marked":
            return codecs.BOM_UTF8 + record + b"\n"
        if form.startswith("usual") or (form == "rare" and next(numbers) % RARE_EVERY):
            return record
        event, write_time = json.loads(record), TIME_OF_FORM.get(form, TIME_OF_FORM["postgres"])
        if "ts" in event:
            event["ts"] = write_time(EPOCH + timedelta(milliseconds=event["ts"]))
        else:
            event["timestamp"] = write_time(datetime.fromisoformat(event["timestamp"]))
        for holder, key in ((event, "value"), (event.get("properties", {}), "total")):
            if key in holder:
                holder[key] = str(holder[key])
        return json.dumps(event, separators=(",", ":")).encode()

    return rewrite


class RewrittenBacklog(Backlog):
    def __init__(self, form, seed):
        self._rewrite = rewriter(form)
        super().__init__(EVENTS, Shape(), seed)

    def _exposure_records(self, units, times):
        return ((key, self._rewrite(value)) for key, value in super()._exposure_records(units, times))

    def _outcome_records(self, rows):
        return ((key, self._rewrite(value)) for key, value in super()._outcome_records(rows))


def _with_shares(rates):
    usual = (rates["usual"] + rates["usual_again"]) / 2
    return {form: {"rate": round(rate), "of_usual": round(rate / usual, 2)} for form, rate in rates.items()}


def events():
    """The job of `throughput`, with its recount. That goes by the millisecond, which an HTTP date lacks."""
    contestant, drained, rates = CONTESTANTS["armstream"], [], {}
    with LocalKafka() as kafka:
        create_topics(kafka.address, PREFIX, ["exposures", "outcomes", "decisions"])
        arena = Arena(kafka.address, kafka.directory / "worker", Shape(), contestant.tunings["backlog"])
        arena.directory.mkdir()

        def drain(form):
            backlog = RewrittenBacklog(form, seed=len(drained))
            rates[form] = draining.drain(running, kafka.address, backlog, drained)["events_per_cpu_second"]
            drained.append(backlog)

        with contestant.start(arena) as running:
            for form in ["usual", *(each for each in FORMS if each != "http_date")]:  # the first warms up
                drain(form)
            recount.check(
                drained, recount.read_decisions(kafka.address, f"{PREFIX}.decisions"), running.totals()
            )
            drain("http_date")
    return _with_shares(rates)


def _source_rates(kafka, matching):
    topic, rates, sent = f"track-{matching}", {}, {"records": 0, "units": 0}
    create_topics(kafka.address, PREFIX, [topic])
    config = kafka.directory / f"{topic}.toml"
    config.write_text(segment.config(f"{PREFIX}.{topic}", 1))

    def is_drained():
        time.sleep(0.05)
        lines = worker.request("/metrics")[1].splitlines()
        counts = [line for line in lines if line.startswith("armstream_source_records_total")]
        assert all(line.endswith(" 0.0") for line in counts if "refused" in line), counts
        read = sum(float(line.split()[1]) for line in counts)
        return (read, worker.status("checkout")["units"]) == (sent["records"], sent["units"])

    options = "--topic-prefix", topic, "--config", config, "--session-timeout", 120
    with Worker("--broker", kafka.address, *options) as worker:
        meter = Meter(worker.process.pid)
        for turn, form in enumerate(["usual", *FORMS]):  # the first warms up
            rewrite, packed = rewriter(form), []
            # The count seeds the units, so each turn has its own.
            for number, batch in enumerate(sources.batches(SOURCE_RECORDS + turn, matching)):
                packed.append(
                    pack_batch(topic, number % PARTITIONS, [(None, rewrite(each)) for each in batch])
                )
                sent["records"] += len(batch)
                sent["units"] += sum(b"Checkout Started" in each for each in batch)
            with meter.frozen():
                load(kafka.address, PREFIX, packed)
                cpu_s = meter.cpu_seconds()
            eventually(is_drained, timed=True)
            rates[form] = SOURCE_RECORDS / (meter.cpu_seconds() - cpu_s)
    return _with_shares(rates)


def source():
    with LocalKafka() as kafka:
        return {f"{matching:.0%} matching": _source_rates(kafka, matching) for matching in (0.05, 1)}


if __name__ == "__main__":
    run_chosen("forms.json", events, source)
