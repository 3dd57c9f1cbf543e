"""A worker that exists only for one demo: its own port, folder or topics, all removed afterwards."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import ExitStack, closing, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from stream_app.cli.options import Target
from stream_app.demo.shop import CONFIG
from stream_app.errors import ArmstreamError

START_TIMEOUT_S = 120
STOP_TIMEOUT_S = 8
SHARDS_ON_KAFKA = 2


class OwnWorker:
    """`cleanup` stops it and removes what it made."""

    def __init__(self, given: Target, cleanup: ExitStack) -> None:
        self.started_s = time.monotonic()
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="armstream-demo-")))
        self.target = _apart_from(given, folder)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._log_file = f"http://127.0.0.1:{port}", folder / "worker.log"
        (folder / "experiments.toml").write_text(CONFIG)
        options = ["--config=experiments.toml", f"--port={port}"]
        if given.broker:
            _delete_from_kafka_later(self.target, cleanup)
            options.append(f"--shards={SHARDS_ON_KAFKA}")
        with self._log_file.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "stream_app", "worker", *options],
                cwd=folder,
                env=_environment(self.target),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        cleanup.callback(self._stop)

    def wait_until_ready(self) -> None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while time.monotonic() < self.started_s + START_TIMEOUT_S:
            self.check_alive()
            with suppress(OSError), opener.open(f"{self.url}/readyz", timeout=5):
                return
            time.sleep(0.1)
        raise ArmstreamError(f"the demo's worker was not ready after {START_TIMEOUT_S} s:\n{self._log_end()}")

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise ArmstreamError(
                f"the demo's worker ended with code {self._process.returncode}:\n{self._log_end()}"
            )

    def _log_end(self) -> str:
        return "\n".join(self._log_file.read_text(errors="replace").splitlines()[-10:])

    def _stop(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(STOP_TIMEOUT_S)
        self._process.kill()
        self._process.wait()


def _apart_from(given: Target, folder: Path) -> Target:
    """The same broker and credentials, but never the topics or data of a real deployment."""
    if given.broker:
        named: dict[str, Any] = {field.name: None for field in fields(given) if field.name.endswith("_topic")}
        return replace(given, topic_prefix=f"{given.topic_prefix}-demo-{secrets.token_hex(4)}", **named)
    if given.data_dir and given.data_dir.exists():
        raise ArmstreamError(
            f"--data-dir {given.data_dir} exists; the demo keeps its data only in a new folder"
        )
    return replace(given, data_dir=given.data_dir or folder / "data")


def _environment(target: Target) -> dict[str, str]:
    """Settings go by variable, so that no password shows in the list of processes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ARMSTREAM_")}
    for field in fields(target):
        if (value := getattr(target, field.name)) is not None:
            text = str(value.resolve() if isinstance(value, Path) else value)
            environment[f"ARMSTREAM_{field.name.upper()}"] = text
    return environment


def _delete_from_kafka_later(target: Target, cleanup: ExitStack) -> None:
    from kafka import KafkaAdminClient
    from kafka.errors import KafkaError

    from stream_app.runtime.kafka.admin import Admin
    from stream_app.runtime.kafka.wire.probe import CONNECT_TIMEOUT_MS

    settings = target.kafka()
    Admin(settings).close()  # says so now if the broker cannot be reached

    def delete() -> None:
        try:
            admin = KafkaAdminClient(**settings.connection(), bootstrap_timeout_ms=CONNECT_TIMEOUT_MS)
            with closing(admin):
                if own := [topic for topic in admin.list_topics() if topic.startswith(target.topic_prefix)]:
                    admin.delete_topics(own)
                admin.delete_groups([settings.group])
        except KafkaError as error:
            print(f"armstream: could not delete the topics {target.topic_prefix}.*: {error}", file=sys.stderr)

    cleanup.callback(delete)
