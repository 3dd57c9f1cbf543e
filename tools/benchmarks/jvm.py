"""Build the peers that run on the JVM, with the newest JDK that can be found."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tools.kafka.local import BUILD, HOW_TO, KafkaUnavailable, classpath

PEERS = Path(__file__).parent / "peers"
OPTIONS = [
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    # A compiler thread that ended would take its CPU time out of `jit_share`.
    "-XX:-UseDynamicNumberOfCompilerThreads",
]
OPTIONS_SINCE_25 = ["-XX:+UseCompactObjectHeaders"]


class Jdk(NamedTuple):
    version: tuple[int, ...]
    name: str
    home: Path


@functools.cache
def newest_jdk() -> Jdk:
    """Of JAVA_HOME, the one on the PATH, and those installed beside either."""
    homes = [Path(javac).resolve().parents[1] for javac in [shutil.which("javac")] if javac]
    homes += [Path(home) for home in [os.environ.get("JAVA_HOME")] if home]
    releases = [release for home in homes for release in home.parent.glob("*/release")]
    found = [
        _described_by(release) for release in releases if release.with_name("bin").joinpath("javac").exists()
    ]
    if not found:
        raise KafkaUnavailable(f"No JDK was found, by JAVA_HOME or by `javac` on the PATH. {HOW_TO}")
    return max(found)


def _described_by(release: Path) -> Jdk:
    facts = dict(re.findall(r'(\w+)="(.*)"', release.read_text()))
    version = facts["JAVA_VERSION"]
    name = f"{facts.get('IMPLEMENTOR', 'Java')} {version}"
    return Jdk(tuple(map(int, re.findall(r"\d+", version))), name, release.parent)


def build(peer: str, main_class: str, directory: Path, options: str) -> list[str]:
    """Compile a peer and the shared job into `directory`, and return the command that runs it."""
    jdk, folders = newest_jdk(), [PEERS / "jvm", PEERS / peer]
    jars = [classpath(folder / "pom.xml", BUILD / f"peer-{folder.name}-jars") for folder in folders]
    sources = [source for folder in folders for source in folder.glob("*.java")]
    path = os.pathsep.join([str(directory), *jars])
    subprocess.run([jdk.home / "bin/javac", "-proc:none", "-cp", path, "-d", directory, *sources], check=True)
    fixed = OPTIONS + (OPTIONS_SINCE_25 if jdk.version >= (25,) else [])
    return [str(jdk.home / "bin/java"), *fixed, *options.split(), "-cp", path, main_class]
