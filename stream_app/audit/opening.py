"""Chooses the reader for a deployment."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, cast

from stream_app.audit.folder import FolderLogs
from stream_app.audit.logs import Entry, Logs, Progress, no_progress
from stream_app.audit.spool import Spool
from stream_app.engine.log.rows import RETENTION_KEY
from stream_app.runtime.deployment import Deployment
from stream_app.runtime.embedded.deployment import EmbeddedDeployment

if TYPE_CHECKING:
    from stream_app.runtime.kafka.deployment import KafkaDeployment


@contextmanager
def logs_of(deployment: Deployment, sorting: Progress = no_progress, *, cuts: bool = False) -> Iterator[Logs]:
    """The deployment's logs as they are now. Workers may go on writing.

    `sorting` follows the reading of a decisions topic. A caller that `cuts` the logs need not outlast a cut.
    """
    if isinstance(deployment, EmbeddedDeployment):
        store = deployment.store
        # One transaction outlasts any cut. It is not held without need, since the write-ahead log then grows.
        with (
            store.transaction(write=False)
            if not cuts and store.has_policy_row(RETENTION_KEY)
            else nullcontext()
        ):
            yield FolderLogs(store)
        return
    from stream_app.audit.broker import BrokerLogs  # a folder should not wait for Kafka's clients to load

    with closing(Spool(Entry)) as spool:
        yield BrokerLogs(cast("KafkaDeployment", deployment), spool, sorting)
