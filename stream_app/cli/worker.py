"""armstream worker"""

from pathlib import Path
from typing import Annotated, Literal

from stream_app.cli.options import Creation, Target, setting, with_option_groups


@with_option_groups
def worker(
    target: Target,
    creation: Creation,
    config: Annotated[Path | None, setting("config", "Experiments to apply at start.", "FILE")] = None,
    host: Annotated[str, setting("host", "Address to serve HTTP on.")] = "127.0.0.1",
    port: Annotated[int, setting("port", "Port to serve HTTP on.", min=1, max=65535)] = 6066,
    session_timeout: Annotated[
        float, setting("session-timeout", "Seconds of silence before a worker's shards move.", min=6, max=300)
    ] = 10,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], setting("log-level", "")] = "info",
    log_format: Annotated[Literal["text", "json"], setting("log-format", "")] = "text",
) -> None:
    """Run the service: on Kafka with --broker, or else embedded."""
    from stream_app.cli import logs
    from stream_app.cli.experiment import read_experiments
    from stream_app.runtime.process import run_until_signalled
    from stream_app.runtime.workers import worker_for
    from stream_app.service.server import HttpSettings

    logs.configure(log_level, log_format == "json")
    experiments = read_experiments(config) if config else []
    http = HttpSettings(host, port)
    with target.open(create=True, shards=creation.shards, replicas=creation.replication_factor) as deployment:
        run_until_signalled(worker_for(deployment, experiments, session_timeout), http)
