"""An experiment's settings, as short phrases."""

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric, Ratio
from stream_app.model.segments import OTHER
from stream_app.model.status import Status


def experiment_settings(config: ExperimentConfig) -> list[str]:
    return [
        f"policy {config.policy}",
        *([f"weights {' / '.join(map(wording.setting_percent, config.weights))}"] if config.weights else []),
        f"cycle {wording.duration(config.cycle_ms)}" if config.cycle_ms else "no cycle",
        f"tolerance {wording.setting_percent(config.tolerance)}",
        f"grace {wording.duration(config.grace_ms)}",
    ]


def audience_settings(config: ExperimentConfig) -> list[str]:
    """Who takes part, and until when. Overrides are only counted, since they name units."""
    return [
        *([f"traffic {wording.setting_percent(config.traffic)}"] if config.traffic < 1 else []),
        *([str(config.layer)] if config.layer else []),
        *(f"excludes {name} = {wording.names(values)}" for name, values in config.exclude.items() if values),
        *([wording.count(len(config.overrides), "override")] if config.overrides else []),
        *([f"ends {wording.date_and_time(config.ends_ms)}"] if config.ends_ms else []),
    ]


def segment_settings(config: ExperimentConfig) -> list[str]:
    if not config.segments:
        return []
    by = "; ".join(f"{name} ({wording.names([*values, OTHER])})" for name, values in config.segments.items())
    return [f"{config.segment_count} segments by {by}", *(["personalised"] if config.personalise else [])]


def late_arms(status: Status) -> list[str]:
    by_time: dict[int, list[str]] = {}
    for arm in status.arms:
        if arm.joined_ms is not None:
            by_time.setdefault(arm.joined_ms, []).append(arm.arm)
    return [
        f"{wording.names(arms)} joined at {wording.date_and_time(at_ms)}, "
        f"and {'is' if len(arms) == 1 else 'are'} compared only with units drawn since."
        for at_ms, arms in by_time.items()
    ]


def late_metrics(status: Status) -> list[str]:
    return [
        f"{each.metric} joined at {wording.date_and_time(each.joined_ms)}, "
        f"and counts only the {wording.count(sum(each.units.values()), 'unit')} drawn since."
        for each in status.appended_metrics
    ]


def unlike_units(config: ExperimentConfig) -> list[str]:
    """Beside plain means, which then say more of an arm's segments than of the arm."""
    remark = "Each arm has its own mix of segments, so these figures do not compare arms. The effects do."
    return [remark] if config.personalise else []


def metric_settings(config: ExperimentConfig, metric: Metric) -> list[str]:
    return [
        "optimised" if metric == config.metrics[0] else "watched",
        *(
            [f"{config.metrics[metric.of].name} per {config.metrics[metric.per].name}"]
            if isinstance(metric, Ratio)
            else []
        ),
        f"{metric.better} is better",
        f"window {wording.duration(config.window_of(metric))}",
        *([] if metric.guardrail is None else [f"guardrail {wording.setting_percent(metric.guardrail)}"]),
        *([f"covariate {config.covariates[metric.name]}"] if metric.name in config.covariates else []),
    ]
