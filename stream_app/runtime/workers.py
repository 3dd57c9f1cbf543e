"""Builds the worker that suits a deployment."""

from typing import TYPE_CHECKING, cast

from stream_app.engine.log.records import Apply
from stream_app.runtime.deployment import Deployment
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.worker import EmbeddedWorker
from stream_app.runtime.notify.webhook import Webhook
from stream_app.runtime.process import Worker
from stream_app.runtime.start_file import warn_of_older_definitions
from stream_app.runtime.warm_up import warm_up

if TYPE_CHECKING:
    from stream_app.runtime.kafka.deployment import KafkaDeployment


def worker_for(
    deployment: Deployment, command: Apply | None, session_timeout_s: float, webhook: Webhook | None = None
) -> Worker:
    warm_up()
    if isinstance(deployment, EmbeddedDeployment):
        pipeline = Pipeline(deployment.store)
        if command:
            warn_of_older_definitions(command, pipeline.table)
            pipeline.execute(command)
        return EmbeddedWorker(pipeline, webhook)
    from stream_app.runtime.kafka.worker import KafkaWorker  # only now, since Faust is slow to import

    return KafkaWorker(cast("KafkaDeployment", deployment), command, session_timeout_s, webhook)
