"""What notifications cost /v1/assign, and how long they take, among busy experiments."""

import argparse
import asyncio
import json
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp

from tools.benchmarks.figures import percentiles_ms
from tools.kafka.local import LocalKafka
from tools.support.receiver import Receiver
from tools.support.workers import Worker, eventually, new_prefix

REQUESTS_PER_S, WARM_UP_S, MEASURED_S = 100, 15, 20
PROBES = 3
ANSWERS = {"none": 204, "hangs": "hang", "dead": "close", "answers": 204}
DESIGN = 'arms = ["control", "green"]\nmetrics = [{ name = "purchase" }]\nwindow = "2s"\ngrace = "1s"\n'


async def assign_delays(worker, experiments, probing):
    """The load is open-loop, and goes on until `probing` ends, which begins after the measured time."""
    delays, requests, probes = [], set(), None

    async def ask(step, due):
        exposure = {"experiment": f"busy{step % experiments}", "unit": step}
        async with session.post("/v1/assign", json=exposure) as answer:
            answer.raise_for_status()
            await answer.read()
        if WARM_UP_S <= step / REQUESTS_PER_S < WARM_UP_S + MEASURED_S:
            delays.append(time.perf_counter() - due)

    async with aiohttp.ClientSession(worker.url) as session:
        started, step = time.perf_counter(), 0
        while not (probes and probes.done()):
            due = started + step / REQUESTS_PER_S
            await asyncio.sleep(due - time.perf_counter())
            requests.add(asyncio.create_task(ask(step, due)))
            if (step := step + 1) == (WARM_UP_S + MEASURED_S) * REQUESTS_PER_S:
                probes = asyncio.gather(*map(asyncio.to_thread, probing))
        await asyncio.gather(*requests)
    return delays, probes.result()


def probe(worker, receiver, name):
    """Seconds from the status showing each verdict to its post."""

    def lag_s(kind):
        eventually(lambda: worker.status(name)["verdict"]["kind"] == kind, 300, timed=True)
        shown_s = time.time()

        def posts():
            told = [(post.record, post.at_s) for post in receiver.posts]
            return [at for each, at in told if (each["experiment"], each["verdict"]["kind"]) == (name, kind)]

        return round(eventually(posts, 600)[0] - shown_s, 2)

    worker.request("/v1/assign", {"experiment": name, "unit": name})
    racing_s = lag_s("racing")
    decisions = worker.request(
        "/v1/assign", [{"experiment": name, "unit": f"{name}{n}"} for n in range(600)]
    )[1]
    buyers = [d["unit"] for n, d in enumerate(decisions) if d["arm"] == "green" or n % 10 == 0]
    worker.request("/v1/outcomes", [{"unit": unit, "metric": "purchase"} for unit in buyers])
    return {"racing_s": racing_s, "ship_s": lag_s("ship")}


def measure(target, experiments, webhook):
    probes = [f"probe{n}" for n in range(PROBES)]
    with tempfile.TemporaryDirectory() as folder, Receiver(ANSWERS[webhook]) as receiver:
        config, names = Path(folder, "experiments.toml"), [*probes, *(f"busy{n}" for n in range(experiments))]
        config.write_text("".join(f"[experiments.{name}]\n{DESIGN}" for name in names))
        options = *(target or ("--data-dir", Path(folder, "data"))), "--config", config, "--shards", 1
        with Worker(*options, env={} if webhook == "none" else receiver.env) as worker:
            probing = [lambda name=name: probe(worker, receiver, name) for name in probes]
            delays, lags = asyncio.run(assign_delays(worker, experiments, probing * (webhook == "answers")))
    return {"webhook": webhook, "posts": len(receiver.posts), "assign": percentiles_ms(delays), "lags": lags}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("webhooks", nargs="+", choices=ANSWERS)
    parser.add_argument("--experiments", type=int, default=300)
    parser.add_argument("--kafka", action="store_true")
    options = parser.parse_args()
    with ExitStack() as held:
        kafka = held.enter_context(LocalKafka()) if options.kafka else None
        for webhook in options.webhooks:
            target = kafka and ("--broker", kafka.address, "--topic-prefix", new_prefix())
            print(json.dumps(measure(target, options.experiments, webhook)), flush=True)


if __name__ == "__main__":
    main()
