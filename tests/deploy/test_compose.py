"""docker-compose.yml as Compose reads it, and its services run without containers."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.programs import require
from tests.support.prometheus import Prometheus
from tools.kafka.local import REPO, LocalKafka, free_ports
from tools.support.workers import ARMSTREAM, armstream, eventually

TOKEN = "a-token-for-this-test"


def compose_config(**variables):
    program = require("docker-compose", "install conda-forge's docker-compose")
    command = [program, "--env-file", os.devnull, "config", "--format", "json"]
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, cwd=REPO, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    result = compose_config(ARMSTREAM_TOKEN=TOKEN)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_there_is_no_default_token():
    result = compose_config()
    assert result.returncode != 0
    assert "ARMSTREAM_TOKEN" in result.stderr


def test_ports_are_on_loopback_images_are_pinned_and_mounts_exist(services):
    for name, service in services.items():
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}, name
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"]), name
        assert ("healthcheck" in service) == ("ports" in service), name
        for mount in service.get("volumes", ()):
            assert mount["type"] == "volume" or (mount["read_only"] and Path(mount["source"]).exists()), name
    tested_kafka = re.search(
        r"kafka_2.13.*?<version>(.*?)<", (REPO / "deploy/kafka/pom.xml").read_text(), re.S
    )
    assert services["kafka"]["image"] == f"apache/kafka:{tested_kafka[1]}"


def test_grafana_finds_its_dashboard_and_its_prometheus(services):
    grafana = services["grafana"]
    mounts = {mount["target"]: Path(mount["source"]) for mount in grafana["volumes"]}
    provided = "".join(file.read_text() for file in mounts["/etc/grafana/provisioning"].glob("*/*.yml"))
    home = Path(grafana["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert (mounts[str(home.parent)] / home.name).exists()
    assert f"path: {home.parent}\n" in provided
    assert f"url: http://prometheus:{services['prometheus']['ports'][0]['target']}\n" in provided


class Native:
    """Moves the services' addresses to free loopback ports, and their mounts to folders of this machine."""

    def __init__(self, services, folder):
        self.services, self.folder = services, folder
        listening = [(name, port["target"]) for name in services for port in services[name].get("ports", ())]
        listening += [("kafka", 19092), ("kafka", 9093)]
        self.ports = dict(zip(listening, free_ports(len(listening)), strict=True))
        (folder / "armstream-token").write_text(TOKEN)

    def translate(self, name, text):
        """`text` as service `name` would have it here."""

        def address(match):
            host = match[1] if match[1] in self.services else name
            return f"127.0.0.1{match[2]}{self.ports[host, int(match[3])]}"

        hosts = "|".join(map(re.escape, [*self.services, "0.0.0.0", "127.0.0.1"]))
        text = re.sub(rf"({hosts})([:/])(\d+)", address, text).replace("0.0.0.0", "127.0.0.1")
        service = self.services[name]
        paths = {secret["target"]: secret["source"] for secret in service.get("secrets", ())}
        paths |= {mount["target"]: mount["source"] for mount in service.get("volumes", ())}
        for target, source in paths.items():
            text = re.sub(rf"(?<!\S){re.escape(target)}", str(self.folder / source), text)
        return text

    def environment(self, name):
        env = {key: self.translate(name, text) for key, text in self.services[name]["environment"].items()}
        if "ARMSTREAM_PORT" in env:
            env["ARMSTREAM_PORT"] = str(self.ports[name, int(env["ARMSTREAM_PORT"])])
        return os.environ | env

    def start(self, name, cleanup):
        command = [*ARMSTREAM, *(self.translate(name, word) for word in self.services[name]["command"])]
        process = cleanup.enter_context(subprocess.Popen(command, env=self.environment(name)))
        cleanup.callback(process.kill)
        return process

    def is_healthy(self, name):
        _, program, *words = (
            self.translate(name, word) for word in self.services[name]["healthcheck"]["test"]
        )
        command = [sys.executable if program == "python" else program, *words]
        return (
            subprocess.run(command, capture_output=True, env=os.environ | {"no_proxy": "*"}).returncode == 0
        )


class ComposedKafka(LocalKafka):
    """Configured and formatted by the program that Kafka's image runs for that."""

    def __init__(self, native):
        super().__init__(native.folder / "broker")
        defaults, final = native.folder / "defaults", native.folder / "final"
        for folder in (defaults, final):
            folder.mkdir()
        for name in ("server.properties", "log4j2.yaml", "tools-log4j2.yaml"):
            (defaults / name).touch()
        folders = {"default": defaults, "mounted": defaults, "final": final}
        arguments = [f"--{role}-configs-dir={folder}" for role, folder in folders.items()]
        setup = self._java("kafka.docker.KafkaDockerWrapper", "setup", *arguments)
        subprocess.run(setup, env=native.environment("kafka"), check=True)
        self._properties = dict(
            line.split("=", 1) for line in (final / "server.properties").read_text().split()
        )
        self.address = native.translate("kafka", "127.0.0.1:9092")

    def _format(self, config):
        """Done already."""


def test_the_services_run_together_and_stop_cleanly(kafka, services, tmp_path):
    """Takes the `kafka` fixture only to skip without Java."""
    native = Native(services, tmp_path)
    config = tmp_path / "prometheus.yml"
    config.write_text(native.translate("prometheus", (REPO / "deploy/prometheus/prometheus.yml").read_text()))
    assert not native.is_healthy("kafka")
    assert not native.is_healthy("worker-1")
    with ExitStack() as cleanup:
        broker = cleanup.enter_context(ComposedKafka(native))
        assert native.is_healthy("kafka")
        processes = [native.start(name, cleanup) for name in ("worker-1", "worker-2")]
        prometheus = cleanup.enter_context(Prometheus(config, native.ports["prometheus", 9090]))
        require("wget", "install Debian's wget")
        assert native.is_healthy("prometheus")
        assert prometheus.api("rules")["groups"]
        eventually(lambda: native.is_healthy("worker-1") and native.is_healthy("worker-2"))
        processes.append(native.start("traffic", cleanup))

        def values(query):
            return [value for _, value in prometheus.query(query)]

        eventually(lambda: values('up{job="armstream"}') == [1, 1])
        eventually(lambda: values('sum(armstream_events_total{kind="exposure"}) > 0'))
        # The worker that learns may not have been scraped since it took that over.
        eventually(lambda: len(values('armstream_propensity{experiment="checkout"}')) == 3)
        eventually(lambda: values("sum(armstream_units_total) > 0"))
        from_the_host = armstream("status", "checkout", "--json", "--broker", broker.address)
        assert json.loads(from_the_host.stdout)["units"] > 0, from_the_host.stderr
        for process in reversed(processes):
            process.terminate()
            assert process.wait(30) == 0
