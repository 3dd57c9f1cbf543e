"""How one definition differs from another, in the words of the experiments file."""

from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from stream_app.model import wording
from stream_app.model.config import ExperimentConfig, Metric, Ratio
from stream_app.model.sources import Source, rule_name

MAX_VALUE_CHARS = 120
_STAMPS = ("rules", "run", "first_arms", "first_epochs")


def differences(old: ExperimentConfig, new: ExperimentConfig) -> list[str]:
    return _lines(_settings(old), _settings(new))


def source_differences(old: Source, new: Source) -> list[str]:
    return _lines(_source_settings(old), _source_settings(new))


def _lines(before: dict[str, str], after: dict[str, str]) -> list[str]:
    return [
        f"{key}: {_short(before.get(key, 'none'))} -> {_short(after.get(key, 'none'))}"
        for key in after | before
        if before.get(key) != after.get(key)
    ]


def fingerprint(definition: ExperimentConfig | Source) -> int:
    """Of what is not a default, so that a release which adds a key changes none."""
    given = {
        field.name: value
        for field in msgspec.structs.fields(definition)
        if (value := getattr(definition, field.name)) not in (field.default, {}) and field.name not in _STAMPS
    }
    return xxh3_64_intdigest(msgspec.json.encode(given, order="deterministic"))


def _settings(config: ExperimentConfig) -> dict[str, str]:
    settings = {
        "arms": ", ".join(config.arms),
        **{f"metric {metric.name}": _metric(config, metric) for metric in config.reported},
        **{key: wording.duration(getattr(config, f"{key}_ms")) for key in ("window", "grace", "skew")},
        "cycle": config.cycle_ms and wording.duration(config.cycle_ms),
        "weights": " / ".join(map(wording.setting_percent, config.weights)),
        "layer": config.layer,
        **{f"overrides.{unit}": arm for unit, arm in config.overrides.items()},
        **{f"exclude.{name}": ", ".join(map(repr, values)) for name, values in config.exclude.items()},
        **{f"payloads.{arm}": text for arm, text in config.payloads.items()},
        **{f"segments.{name}": ", ".join(values) for name, values in config.segments.items()},
        "personalise": config.personalise and "true",
        **{f"covariates.{metric}": name for metric, name in config.covariates.items()},
        "ends": config.ends_ms and wording.date_and_time(config.ends_ms),
    }
    plain = (
        "policy",
        "tolerance",
        "exploration_decay",
        "confidence",
        "planned_units",
        "traffic",
        "description",
    )
    others: dict[str, Any] = {key: getattr(config, key) for key in plain}
    return {key: str(value) for key, value in settings.items() if value} | {
        key: str(value) for key, value in others.items() if value not in (None, "")
    }


def _source_settings(source: Source) -> dict[str, str]:
    settings = msgspec.to_builtins(source)
    for section in ("exposures", "outcomes"):
        for number, rule in enumerate(settings.pop(section), 1):
            settings |= {f"{rule_name(section, number)}, {key}": value for key, value in rule.items()}
    return {key: msgspec.json.encode(value).decode() for key, value in settings.items() if value}


def _metric(config: ExperimentConfig, metric: Metric) -> str:
    kind = "sum in [{:g}, {:g}]".format(*metric.range) if metric.kind == "sum" else metric.kind
    if isinstance(metric, Ratio):
        kind = f"{config.metrics[metric.of].name} per {config.metrics[metric.per].name}"
    guardrail = "" if metric.guardrail is None else f", guardrail {metric.guardrail:g}"
    return (
        f"{kind}, {metric.better} is better, window {wording.duration(config.window_of(metric))}{guardrail}"
    )


def _short(text: str) -> str:
    return text if len(text) <= MAX_VALUE_CHARS else text[: MAX_VALUE_CHARS - 1] + "…"
