"""A real Prometheus server, and its promtool."""

import json
import subprocess
import tempfile
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

from tests.support.programs import require
from tools.kafka.local import REPO, free_ports
from tools.support.workers import eventually

HOW_TO_GET = "install Debian's prometheus package"
RULES = REPO / "deploy/prometheus/rules.yml"
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def promtool(*arguments, **options):
    """Run promtool to its end."""
    command = [require("promtool", HOW_TO_GET), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def scraping(*ports):
    """A configuration that scrapes workers on these loopback ports twice a second, with the alert rules."""
    return {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "armstream", "static_configs": [{"targets": [f"127.0.0.1:{p}" for p in ports]}]}
        ],
    }


class Prometheus:
    """`config` is a file's path, or a configuration as a dict. Serves on loopback within a `with` block."""

    def __init__(self, config, port=None):
        self._program = require("prometheus", HOW_TO_GET)
        self._config = config
        self.port = port or free_ports(1)[0]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="armstream-prometheus-")
        folder, config = Path(self._folder.name), self._config
        if isinstance(config, dict):
            config = folder / "prometheus.yml"
            config.write_text(json.dumps(self._config))  # JSON is YAML
        self._log_file = folder / "log"
        command = [
            self._program,
            f"--config.file={config}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address=127.0.0.1:{self.port}",
        ]
        with self._log_file.open("wb") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            eventually(self._is_ready, what=lambda: f"Prometheus to be ready:\n{self.log()}")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def log(self):
        return self._log_file.read_text()

    def api(self, path, **parameters):
        """The `data` of GET /api/v1/PATH."""
        url = f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        try:
            with _OPENER.open(url, timeout=30) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None

    def query(self, expression):
        """The labels and the value of each series, now."""
        series = self.api("query", query=expression)["result"]
        return [(each["metric"], float(each["value"][1])) for each in series]

    def _is_ready(self):
        assert self.process.poll() is None, f"Prometheus exited:\n{self.log()}"
        try:
            _OPENER.open(f"{self.url}/-/ready", timeout=5).close()
        except OSError:
            return False
        return True
