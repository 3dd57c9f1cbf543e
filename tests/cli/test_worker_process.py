"""The worker as a supervisor sees it: signals, exit codes and its log."""

import json
import logging
import os
from contextlib import suppress

import pytest

from stream_app.cli import logs
from tools.support.workers import Worker, armstream, eventually, new_prefix


def test_sigterm_before_the_port_opens_exits_0(tmp_path):
    config = tmp_path / "experiments.toml"
    os.mkfifo(config)
    worker = Worker("--data-dir", tmp_path / "data", "--config", config)
    with config.open("w"):  # returns once the worker is reading it
        worker.process.terminate()
    # Python may handle a signal only once the read returns. Without the signal, the empty file would exit 2.
    assert worker.process.wait(30) == 0
    assert worker.log() == ""


def test_sigterm_while_joining_the_group_exits_0_with_a_clean_log(kafka):
    worker = Worker("--broker", kafka.address, "--topic-prefix", new_prefix(), "--log-format", "json")

    def is_listening():
        with suppress(OSError):
            return worker.request("/healthz")[0] == 200

    try:
        eventually(is_listening, what=worker.log)
    finally:
        assert worker.stop() == 0, worker.log()
    assert {json.loads(line)["level"] for line in worker.log().splitlines()} == {"info"}, worker.log()


@pytest.mark.parametrize("runtime", ["embedded", "kafka"])
def test_a_restart_with_an_older_file_undoes_nothing_and_says_so(runtime, tmp_path, request):
    design = '[experiments.%s]\narms = ["a", "b"]\nmetrics = [{ name = "m" }]\nwindow = "1h"\n'
    config = tmp_path / "experiments.toml"
    config.write_text("".join(design % name for name in ("ramped", "deleted", "returned", "same")))
    target = "--data-dir", tmp_path / "data"
    if runtime == "kafka":
        target = "--broker", request.getfixturevalue("kafka").address, "--topic-prefix", new_prefix()
    options = *target, "--shards", 1, "--config", config, "--admin-token", "key"
    keys = {"arms": ["a", "b"], "metrics": [{"name": "m"}], "window": "1h"}
    with Worker(*options) as first:
        for method, path, body in [
            ("PUT", "ramped", keys | {"traffic": 0.5}),
            ("PUT", "returned", keys | {"traffic": 0.5}),
            ("PUT", "returned", keys),
            ("POST", "deleted/stop", {}),
            ("DELETE", "deleted", {}),
        ]:
            assert (
                first.request(f"/v1/experiments/{path}", body, {"Authorization": "Bearer key"}, method)[0]
                == 200
            )
    with Worker(*options) as second:
        assert second.status("ramped")["traffic"] == 0.5
        assert second.request("/v1/experiments/deleted")[0] == 404
    assert "passes over" not in first.log()
    (warning,) = (line for line in second.log().splitlines() if "passes over" in line)
    assert "has replaced: 'ramped' and 'deleted'." in warning


def test_a_json_log_holds_the_error_that_ends_the_worker(tmp_path):
    result = armstream("worker", "--config", tmp_path / "absent.toml", "--log-format", "json")
    entry = json.loads(result.stderr)
    assert (result.returncode, entry["level"]) == (2, "error")
    assert entry["message"].endswith("absent.toml: No such file or directory")
    assert "exception" not in entry


def test_a_crash_is_one_json_line_with_its_traceback(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with pytest.raises(SystemExit, match="1"), logs.configured("info", as_json=True):
        raise ValueError("two\nlines")
    logging.captureWarnings(False)
    (line,) = capsys.readouterr().err.splitlines()
    assert json.loads(line)["exception"].endswith("ValueError: two\nlines")
