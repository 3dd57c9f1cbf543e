"""Chooses the reader for a deployment."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, cast

from stream_app.audit.folder import FolderLogs
from stream_app.audit.logs import Entry, Logs, Progress, no_progress
from stream_app.audit.spool import Spool
from stream_app.runtime.deployment import Deployment
from stream_app.runtime.embedded.deployment import EmbeddedDeployment

if TYPE_CHECKING:
    from stream_app.runtime.kafka.deployment import KafkaDeployment


@contextmanager
def logs_of(deployment: Deployment, sorting: Progress = no_progress) -> Iterator[Logs]:
    """The deployment's logs as they are now. Workers may go on writing.

    `sorting` follows the reading of a decisions topic.
    """
    if isinstance(deployment, EmbeddedDeployment):
        yield FolderLogs(deployment.store)
        return
    from stream_app.audit.broker import BrokerLogs  # a folder should not wait for Kafka's clients to load

    with closing(Spool(Entry)) as spool:
        yield BrokerLogs(cast("KafkaDeployment", deployment), spool, sorting)
