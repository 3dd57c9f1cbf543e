"""Real worker processes, started as users start them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
import uuid
import weakref
from pathlib import Path

from tools.kafka.local import free_ports

ARMSTREAM = [sys.executable, "-m", "stream_app"]
# Loopback requests must not go to a proxy that the environment names.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def eventually(condition, timeout_s=90.0, what=None, *, timed=False):
    """Poll until `condition` returns something true, and return that.

    In a long wait asking would be most of the work, so it asks less often, unless the wait is `timed`.
    """
    started_s = time.monotonic()
    while not (result := condition()):
        if (waited_s := time.monotonic() - started_s) > timeout_s:
            raise TimeoutError(f"gave up waiting for {what() if callable(what) else what or condition}")
        time.sleep(0.05 if timed else min(0.05 + waited_s / 20, 0.5))
    return result


def armstream(*arguments, **options):
    """Run a command to its end."""
    command = [*ARMSTREAM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **{"timeout": 180, **options})


def new_prefix():
    return f"t{uuid.uuid4().hex[:10]}"


class Worker:
    """`arguments` follow `armstream worker`. As a context manager it waits until ready, and stops on exit."""

    def __init__(self, *arguments, env=None, port=None, **popen):
        self.port = port or free_ports(1)[0]
        self.url = f"http://127.0.0.1:{self.port}"
        self._log_file = Path(tempfile.mkdtemp(prefix="armstream-worker-"), "log")
        weakref.finalize(self, shutil.rmtree, self._log_file.parent)  # the log is read after the worker ends
        command = [*ARMSTREAM, "worker", "--port", str(self.port), *map(str, arguments)]
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=os.environ | (env or {}), **popen
            )

    def __enter__(self):
        try:
            return self.wait_ready()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, error_type, *_):
        self.stop()
        if error_type:
            print(self.log())

    def log(self):
        return self._log_file.read_text()

    def is_ready(self):
        assert self.process.poll() is None, f"the worker exited with {self.process.returncode}:\n{self.log()}"
        try:
            return self.request("/readyz")[0] == 200
        except OSError:
            return False

    def wait_ready(self):
        eventually(self.is_ready, what=lambda: f"the worker to be ready:\n{self.log()}")
        return self

    def request(self, path, body=None, headers=None, method=None):
        """The status and the body, decoded if it is JSON. A `body` makes it a POST."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json", **(headers or {})}, method=method
        )
        try:
            response = _OPENER.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
        return response.status, json.loads(
            text
        ) if response.headers.get_content_type() == "application/json" else text

    def status(self, experiment):
        code, body = self.request(f"/v1/experiments/{urllib.parse.quote(experiment)}")
        assert code == 200, body
        return body

    def wait_status(self, experiment, timeout_s=90.0, **expected):
        """The first status whose fields have these values."""

        def matching():
            status = self.status(experiment)
            return all(status[field] == value for field, value in expected.items()) and status

        return eventually(
            matching, timeout_s, lambda: f"{expected} in {self.status(experiment)}\n{self.log()}"
        )

    def stop(self):
        """SIGTERM, and return the exit code."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
