"""armstream worker"""

import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from stream_app.cli.notifying import Notifying
from stream_app.cli.options import Creation, Target, setting, with_option_groups
from stream_app.errors import ArmstreamError


@dataclass(frozen=True)
class Access:
    """The token of the HTTP API."""

    token: Annotated[str | None, setting("token", "The API's bearer token. Prefer ARMSTREAM_TOKEN.")] = field(
        default=None, repr=False
    )
    token_file: Annotated[Path | None, setting("token-file", "A file that holds the token.", "FILE")] = None

    def read(self) -> str | None:
        return _read_token("--token", self.token, self.token_file)


@dataclass(frozen=True)
class AdminAccess:
    """The token of the admin API, which is off without one."""

    admin_token: Annotated[
        str | None, setting("admin-token", "Turns the admin API on. Prefer ARMSTREAM_ADMIN_TOKEN.")
    ] = field(default=None, repr=False)
    admin_token_file: Annotated[
        Path | None, setting("admin-token-file", "A file that holds the admin token.", "FILE")
    ] = None

    def read(self) -> str | None:
        return _read_token("--admin-token", self.admin_token, self.admin_token_file)


def _read_token(option: str, token: str | None, file: Path | None) -> str | None:
    if file is None:
        # A secret that was made with echo ends in a newline.
        return token and token.strip()
    if token is not None:
        raise ArmstreamError(f"give {option} or {option}-file, not both (ARMSTREAM_ variables count too)")
    try:
        return file.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise ArmstreamError(f"{option}-file {file}: {error.strerror}") from None


@with_option_groups
def worker(
    target: Target,
    creation: Creation,
    access: Access,
    admin_access: AdminAccess,
    notifying: Notifying,
    config: Annotated[
        Path | None, setting("config", "Experiments and sources to apply at start.", "FILE")
    ] = None,
    host: Annotated[
        str, setting("host", "Address to serve on. Off loopback it needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, setting("port", "Port to serve HTTP on.", min=1, max=65535)] = 6066,
    session_timeout: Annotated[
        float, setting("session-timeout", "Seconds of silence before a worker's shards move.", min=6, max=300)
    ] = 10,
    retention: Annotated[
        str | None,
        setting("retention", 'Delete logged events before they are this old, such as "30d".', "DURATION"),
    ] = None,
    change_topics: Annotated[
        bool, setting("change-topics", "Move a stopped deployment to the topics that are named now.")
    ] = False,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], setting("log-level", "")] = "info",
    log_format: Annotated[Literal["text", "json"], setting("log-format", "")] = "text",
) -> None:
    """Run the service: on Kafka with --broker, or else embedded."""
    for number in (signal.SIGTERM, signal.SIGINT):
        # Until the worker serves there is nothing to drain, and numba's compiler can swallow an exception.
        signal.signal(number, lambda *_: os._exit(0))
    from stream_app.cli import logs
    from stream_app.cli.experiment import read_definitions
    from stream_app.engine.log.records import Apply
    from stream_app.runtime.clock import wall_ms
    from stream_app.runtime.process import run_until_signalled
    from stream_app.runtime.workers import worker_for
    from stream_app.service.server import HttpSettings
    from stream_app.upkeep.retention import Keeper, Retention

    with logs.configured(log_level, log_format == "json"):
        http = HttpSettings(host, port, access.read(), admin_access.read())
        kept = Retention.parse(retention)
        webhook = notifying.read()
        defined = read_definitions(config) if config else None
        command = Apply(wall_ms(), defined.experiments, defined.sources, by="--config") if defined else None
        for caution in defined.cautions() if defined else ():
            logs.log.warning("%s", caution)
        if target.broker:
            from stream_app.runtime.kafka.registry.catalog import refuse_unreadable

            refuse_unreadable(defined.sources if defined else (), target.kafka().registry)
        with target.open(
            create=True,
            shards=creation.shards,
            replicas=creation.replication_factor,
            change_topics=change_topics,
        ) as found:
            built = worker_for(found, command, session_timeout, webhook)
            run_until_signalled(built, http, Keeper(kept, built, target.open).run)
