"""An experiment's settings, as short phrases."""

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric


def experiment_settings(config: ExperimentConfig) -> list[str]:
    return [
        f"policy {config.policy}",
        *([f"weights {' / '.join(map(wording.setting_percent, config.weights))}"] if config.weights else []),
        f"cycle {wording.duration(config.cycle_ms)}" if config.cycle_ms else "no cycle",
        f"tolerance {wording.setting_percent(config.tolerance)}",
        f"grace {wording.duration(config.grace_ms)}",
    ]


def metric_settings(config: ExperimentConfig, metric: Metric) -> list[str]:
    return [
        "optimised" if metric == config.metrics[0] else "watched",
        f"{metric.better} is better",
        f"window {wording.duration(config.window_of(metric))}",
        *([] if metric.guardrail is None else [f"guardrail {wording.setting_percent(metric.guardrail)}"]),
    ]
