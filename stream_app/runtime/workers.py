"""Builds the worker that suits a deployment."""

from typing import TYPE_CHECKING, cast

from stream_app.engine.log.records import Apply
from stream_app.model.config import ExperimentConfig
from stream_app.runtime.clock import wall_ms
from stream_app.runtime.deployment import Deployment
from stream_app.runtime.embedded.deployment import EmbeddedDeployment
from stream_app.runtime.embedded.pipeline import Pipeline
from stream_app.runtime.embedded.worker import EmbeddedWorker
from stream_app.runtime.process import Worker
from stream_app.runtime.warm_up import warm_up

if TYPE_CHECKING:
    from stream_app.runtime.kafka.deployment import KafkaDeployment


def worker_for(
    deployment: Deployment, experiments: list[ExperimentConfig], session_timeout_s: float
) -> Worker:
    warm_up(for_kafka=not isinstance(deployment, EmbeddedDeployment))
    if isinstance(deployment, EmbeddedDeployment):
        pipeline = Pipeline(deployment.store)
        pipeline.execute(Apply(wall_ms(), experiments))
        return EmbeddedWorker(pipeline)
    from stream_app.runtime.kafka.worker import KafkaWorker  # only now, since Faust is slow to import

    return KafkaWorker(cast("KafkaDeployment", deployment), experiments, session_timeout_s)
