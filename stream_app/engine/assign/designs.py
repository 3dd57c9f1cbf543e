"""An experiment's design as a row that compiled loops can read, and the check of its epochs."""

from stream_app.engine.hashing import TICKETS, metric_keys, name_hash
from stream_app.engine.log.records import Epoch, Rows
from stream_app.errors import FormatError
from stream_app.model.config import MAX_ARMS, MAX_WINDOWS, ExperimentConfig, frozen_field_changed


def spans_of(config: ExperimentConfig) -> list[tuple[int, list[int]]]:
    """Each length of window with its metrics' ids, the longest first. A *span* is a place in this list."""
    return sorted(config.windows().items(), reverse=True)


def describe(row: Rows, config: ExperimentConfig) -> None:
    """Fills the columns that follow from its configuration."""
    spans = spans_of(config)
    if not 1 <= len(spans) <= MAX_WINDOWS:
        raise FormatError(f"{config.name!r} has {len(spans)} lengths of window")
    row["salt"], row["metrics"], row["spans"] = name_hash(config.name), len(config.metrics), len(spans)
    row["external_arms"], row["least_wait"] = len(config.arms) * config.is_external, config.least_wait_ms
    row["run_salt"] = config.run and name_hash(f"run/{config.run}/{config.name}")
    row["overrides"], row["traffic"] = len(config.overrides), round(config.traffic * TICKETS)
    row["traffic_salt"] = name_hash(f"traffic/{config.name}")
    row["layer"] = [round(end * TICKETS) for end in (config.layer.range if config.layer else (0, 1))]
    row["layer_salt"] = name_hash(f"layer/{config.layer.name}") if config.layer else 0
    row["segments"], row["segment_stride"] = config.segment_count, len(config.arms) * config.personalise
    row["covariates"] = len(config.covariates)
    row["covariate_of"][: len(config.covariates)] = config.covariate_ids
    for span, (window_ms, ids) in enumerate(spans):
        row["window"][span], row["span_of"][ids] = window_ms, span
    for index, metric in enumerate(config.metrics):
        row["metric"][index], row["own_metric"][index] = metric_keys(metric.name, config.name)
        row["is_sum"][index], row["first_epoch"][index] = metric.kind == "sum", config.first_epoch_of(index)
        row["low"][index], row["high"][index] = metric.range
        row["steps"][index] = metric.steps_per_unit


def check_fit(epoch: Epoch, design: ExperimentConfig) -> None:
    """The loop that writes decisions trusts an epoch to fit its experiment."""
    config = epoch.config or design
    arms = len(config.arms)
    if config.name != epoch.experiment or frozen_field_changed(design, config):
        raise FormatError(f"epoch {epoch.number} is of no earlier design of {design.name!r}")
    segments = config.segment_count
    if len(epoch.segment_tickets) != segments * config.personalise or len(epoch.segment_arms) not in (
        0,
        segments,
    ):
        raise FormatError(f"epoch {epoch.number} is not of the {segments} segments of {design.name!r}")
    for tickets in (epoch.tickets, *epoch.segment_tickets):
        # The control cannot be disabled.
        if len(tickets) != arms or sum(tickets) != TICKETS or min(tickets) < 0 or not tickets[0]:
            raise FormatError(f"tickets {tickets[:MAX_ARMS]} are not a draw among {arms} arms")
    for arm in (epoch.shipped_arm, *epoch.segment_arms):
        if not 0 <= arm < arms:
            raise FormatError(f"{design.name!r} has no arm {arm}")


def epoch_rows(config: ExperimentConfig) -> int:
    """How many epoch arms one epoch has."""
    return len(config.arms) * (config.segment_count if config.personalise else 1)
