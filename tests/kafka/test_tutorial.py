"""The tutorial's commands, as they stand, in an empty folder."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tools.kafka.local import REPO, free_ports
from tools.support.workers import new_prefix

PATIENCE_S = 400


def test_it_leads_from_a_topic_to_a_shipped_winner(kafka, tmp_path):
    steps = re.findall(
        r"```sh\n(.*?)```\n(?:```text\n(.*?)\n```)?", (REPO / "docs/tutorial.md").read_text(), re.S
    )
    port, prefix = str(free_ports(1)[0]), new_prefix()
    script = "\necho NEXT STEP\n".join(commands for commands, _ in steps)
    # The broker and the machine's ports are shared.
    for shared, own in {
        "localhost:9092": kafka.address,
        "6066": port,
        "analytics.track": new_prefix(),
    }.items():
        script = script.replace(shared, own)
    settings = {
        "ARMSTREAM_PORT": port,
        "ARMSTREAM_TOPIC_PREFIX": prefix,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    with subprocess.Popen(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed, _ = shell.communicate(timeout=PATIENCE_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0, printed
    for (_, shown), output in zip(steps, printed.split("NEXT STEP"), strict=True):
        assert shown in " ".join(output.split())
    assert (tmp_path / "archive/units.parquet").exists()
