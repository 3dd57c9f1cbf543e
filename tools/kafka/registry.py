"""A real Apicurio schema registry on loopback, which keeps its schemas in memory."""

import subprocess
import tarfile
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import urllib3

from tools.kafka.local import BUILD, classpath, free_ports
from tools.support.workers import eventually

POM = Path(__file__).with_name("apicurio.xml")


class LocalRegistry:
    """A context manager. `url` is where it serves Confluent's API."""

    def __init__(self):
        (self._archive,) = Path(classpath(POM, BUILD / "apicurio")).parent.glob("*.tar.gz")
        (self._port,) = free_ports(1)
        self.url = f"http://127.0.0.1:{self._port}/apis/ccompat/v6"

    def __enter__(self):
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="armstream-registry-")))
            with tarfile.open(self._archive) as archive:
                archive.extraction_filter = getattr(tarfile, "data_filter", None)
                archive.extractall(folder)
            (jar,) = folder.glob("*-runner.jar")
            options = ["-Xmx300m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
            options += ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self._port}"]
            with (folder / "log").open("wb") as log:
                process = subprocess.Popen(
                    ["java", *options, "-jar", jar], cwd=folder, stdout=log, stderr=log
                )
            cleanup.callback(process.wait)
            cleanup.callback(process.kill)
            eventually(self._is_ready, what=lambda: f"the registry:\n{(folder / 'log').read_text()[-3000:]}")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def _is_ready(self):
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"{self.url}/subjects", retries=False).status == 200
        return False
