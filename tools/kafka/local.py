"""One real Apache Kafka node on loopback, for the tests, the benchmarks and the demo.

`python -m tools.kafka.local -- CMD ARGS...` runs a command with `{broker}` replaced by the
broker's address. With no command, it prints the address and serves until interrupted.
"""

import base64
import contextlib
import fcntl
import hashlib
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from typing import Self

from kafka import KafkaAdminClient
from kafka.errors import KafkaError

REPO = Path(__file__).resolve().parents[2]
BUILD = REPO / "build"
POM = REPO / "deploy/kafka/pom.xml"
START_TIMEOUT_S = 120
STOP_TIMEOUT_S = 30
HOW_TO = (
    "A local Kafka needs Java 17 or later and Maven: "
    "`apt install default-jdk-headless maven` or `brew install openjdk maven`."
)
TUNING: dict[str, object] = {
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": 1,
    "transaction.state.log.num.partitions": 1,
    "group.initial.rebalance.delay.ms": 0,
    # Lets a test choose a short session timeout.
    "group.min.session.timeout.ms": 1000,
    # The default of 128 MB would take a quarter of the heap.
    "log.cleaner.dedupe.buffer.size": 16 << 20,
}


class KafkaUnavailable(Exception):
    """Java, Maven or the jars cannot be had on this machine."""


def free_ports(count: int) -> list[int]:
    """Distinct loopback ports that nothing listens on now."""
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


def classpath(pom: Path = POM, jars: Path = BUILD / "kafka-jars") -> str:
    """The Java class path of a pom's dependencies, which Maven fetches once per version of the pom."""
    _require_java()
    version = hashlib.sha256(pom.read_bytes()).hexdigest()
    stamp = jars / "pom.sha256"
    jars.parent.mkdir(parents=True, exist_ok=True)
    with jars.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != version:
            _fetch_jars(pom, jars)
            stamp.write_text(version)
    return str(jars / "*")


def classpath_of(release: str) -> str:
    """That of another release of Kafka."""
    pom = BUILD / f"kafka-{release}.xml"
    BUILD.mkdir(exist_ok=True)
    pom.write_text(re.sub(r"(kafka_2.13</artifactId>\s*<version>)[^<]+", rf"\g<1>{release}", POM.read_text()))
    return classpath(pom, BUILD / f"kafka-{release}-jars")


def _require_java() -> None:
    if shutil.which("java") is None:
        raise KafkaUnavailable(f"`java` is not on the PATH. {HOW_TO}")
    banner = subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
    release = re.search(r'version "(\d+)', banner)
    if release is None or int(release[1]) < 17:
        raise KafkaUnavailable(f"`java` is too old or does not run. {HOW_TO}")


def _fetch_jars(pom: Path, jars: Path) -> None:
    if shutil.which("mvn") is None:
        raise KafkaUnavailable(f"`mvn` is not on the PATH. {HOW_TO}")
    shutil.rmtree(jars, ignore_errors=True)
    command = ["mvn", "-q", "-B", "-f", str(pom), "dependency:copy-dependencies", f"-DoutputDirectory={jars}"]
    maven = subprocess.run(command, capture_output=True, text=True)
    if maven.returncode:
        raise KafkaUnavailable(f"Maven could not fetch the jars of {pom}. {HOW_TO}\n{maven.stdout[:2000]}")


class LocalKafka:
    """A single KRaft node. As a context manager it starts on entry and stops on exit.

    `directory` holds its data and log; without one, a temporary folder is removed on exit.
    `properties` override the broker's settings. `listeners` adds listeners beside the plain one, as
    {name: security protocol}, reachable at `addresses[name]`. `scram_users` is {user: password}.
    `java_path` replaces the class path, for another release or a plug-in. Unless `tuned`, the node
    keeps Kafka's own defaults.
    """

    def __init__(
        self,
        directory: Path | None = None,
        properties: dict[str, object] | None = None,
        *,
        listeners: dict[str, str] | None = None,
        scram_users: dict[str, str] | None = None,
        java_path: str | None = None,
        tuned: bool = True,
    ) -> None:
        self._classpath = java_path or classpath()
        self._scratch = contextlib.ExitStack()
        self.directory = directory or Path(
            self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="armstream-kafka-"))
        )
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        ports = free_ports(len(self._protocols))
        self.addresses = {
            name: f"127.0.0.1:{port}" for name, port in zip(self._protocols, ports, strict=True)
        }
        self.address = self.addresses["PLAINTEXT"]
        self.log_file = self.directory / "kafka.log"
        self._properties = self._default_properties() | (TUNING if tuned else {}) | (properties or {})
        self._scram_users = scram_users or {}
        self._cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._scratch.close()

    def join(self, other: "LocalKafka", properties: dict[str, object]) -> None:
        """Be a node of the other's cluster, from the first start."""
        self._cluster_id = other._cluster_id
        self._properties |= properties

    def start(self) -> None:
        """Start the node, and return once it serves clients and leads all of its partitions."""
        if self._process is not None:
            raise RuntimeError(f"Kafka at {self.address} is already running")
        self.directory.mkdir(parents=True, exist_ok=True)
        config = self.directory / "server.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in self._properties.items()))
        if not (self.directory / "data/meta.properties").exists():
            self._format(config)
        with self.log_file.open("ab") as log:
            self._process = subprocess.Popen(self._java("kafka.Kafka", str(config)), stdout=log, stderr=log)
        try:
            self._wait_until_ready(self._process)
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        """Shut down cleanly, keeping the data."""
        if self._process is not None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_TIMEOUT_S)
        self.kill()

    def kill(self) -> None:
        """Crash the node, keeping the data."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def send_signal(self, number: int) -> None:
        assert self._process is not None
        self._process.send_signal(number)

    def restart(self) -> None:
        """Stop the node if it runs, and start it on the same ports and data."""
        self.stop()
        self.start()

    def _default_properties(self) -> dict[str, object]:
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "listeners": ",".join(f"{name}://{address}" for name, address in self.addresses.items()),
            "listener.security.protocol.map": ",".join(map(":".join, self._protocols.items())),
            "log.dirs": self.directory.resolve() / "data",
            # As in the file that Kafka ships: one node cannot hold three replicas.
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
        }

    def _java(self, *arguments: str) -> list[str]:
        # The quick compiler and the serial collector leave most of a small machine to the clients.
        options = ["-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Dlog4j2.level=WARN"]
        return ["java", *options, "-cp", self._classpath, *arguments]

    def _format(self, config: Path) -> None:
        users = [
            f"--add-scram={mechanism}=[name={user},password={password}]"
            for user, password in self._scram_users.items()
            for mechanism in ("SCRAM-SHA-256", "SCRAM-SHA-512")
        ]
        arguments = ["format", f"--cluster-id={self._cluster_id}", f"--config={config}", *users]
        tool = subprocess.run(
            self._java("kafka.tools.StorageTool", *arguments), capture_output=True, text=True
        )
        if tool.returncode:
            raise RuntimeError(f"Kafka's storage could not be formatted:\n{tool.stdout}{tool.stderr}")

    def _wait_until_ready(self, process: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self._is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Kafka did not start. Its log ends:\n{self.log_file.read_text()[-3000:]}")
            time.sleep(0.1)

    def _is_ready(self) -> bool:
        host, port = self.address.split(":")
        try:
            # A bare connection first: the client logs an error for each one that is refused.
            socket.create_connection((host, int(port))).close()
            with KafkaAdminClient(bootstrap_servers=self.address) as admin:
                admin.wait_for_topics(admin.list_topics())
        except (OSError, KafkaError):
            return False
        return True


class ZooKeeperKafka(LocalKafka):
    """A node of a release from before KRaft. Its ZooKeeper takes the controller's port."""

    _zookeeper: subprocess.Popen[bytes] | None = None

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._stop_zookeeper()
        super().__exit__()

    def start(self) -> None:
        try:
            super().start()
        except BaseException:
            self._stop_zookeeper()
            raise

    def _stop_zookeeper(self) -> None:
        if self._zookeeper is not None:
            self._zookeeper.kill()
            self._zookeeper.wait()

    def _default_properties(self) -> dict[str, object]:
        kraft = ("process.roles", "node.id", "controller.")
        return {
            **{
                key: value
                for key, value in super()._default_properties().items()
                if not key.startswith(kraft)
            },
            "listeners": f"PLAINTEXT://{self.address}",
            "zookeeper.connect": self.addresses["CONTROLLER"],
        }

    def _format(self, config: Path) -> None:
        host, port = self.addresses["CONTROLLER"].split(":")
        own = self.directory / "zookeeper.properties"
        own.write_text(
            f"dataDir={self.directory / 'zookeeper'}\nclientPortAddress={host}\nclientPort={port}\n"
            "admin.enableServer=false\n"
        )
        command = self._java("org.apache.zookeeper.server.ZooKeeperServerMain", str(own))
        with self.log_file.open("ab") as log:
            self._zookeeper = subprocess.Popen(command, stdout=log, stderr=log)


def main(arguments: list[str]) -> int:
    command = arguments[1:] if arguments[:1] == ["--"] else arguments
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with LocalKafka() as kafka:
            if command:
                return subprocess.call([word.replace("{broker}", kafka.address) for word in command])
            print(kafka.address, flush=True)
            signal.pause()
    except (KafkaUnavailable, FileNotFoundError) as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130 if command else 0
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
